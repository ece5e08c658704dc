"""Float32 vectors in TIR, with math functions that stay in vector registers.

TVM would call the C library once for each lane. These keep NaN and infinity right.
"""

import math
from collections.abc import Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.epilogue import Arithmetic, Expr, at_least, at_most
from targets.loops import ramp

# exp is 0 below the first in float32, and infinite above the second.
_EXP_RANGE = (-104.0, 89.0)
# ln 2 in two parts; the first has so few bits that its product with the exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Below this, 1 - exp(...) cancels, and a Taylor series is the more accurate.
_SERIES_LIMIT = 0.4
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075)
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)
]
# Abramowitz and Stegun, formula 7.1.26.
_ERFC_SCALE = 0.3275911
_ERFC_POLYNOMIAL = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


class Vectors(Arithmetic):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes

    def constant(self, value: float) -> Expr:
        return self.splat(tirx.const(float(value), "float32"))

    def splat(self, scalar: Expr) -> Expr:
        return tirx.Broadcast(scalar, self.lanes)

    def load(self, buffer: Expr, index: Expr) -> Expr:
        return tirx.BufferLoad(buffer, [ramp(index, self.lanes)])

    def store(self, buffer: Expr, index: Expr, value: Expr) -> None:
        T.buffer_store(buffer, value, [ramp(index, self.lanes)])

    def allocate(self, vectors: int) -> Expr:
        # The default scope gives a stack slot; scope="local" would call the heap.
        return T.alloc_buffer((vectors * self.lanes,))

    def held(self, value: Expr) -> Expr:
        cell = self.allocate(1)
        self.store(cell, 0, value)
        return self.load(cell, 0)

    def exp(self, x: Expr) -> Expr:
        """2**n * exp(r), where r = x - n ln 2 is small enough for a short series."""
        low, high = map(self.constant, _EXP_RANGE)
        x = self.held(at_most(self.held(at_least(self.held(x), low)), high))
        number = tirx.Select(x > low, x, low)  # NaN must not reach the conversion to integers.
        n = self.held(tirx.floor(number * self.constant(1 / math.log(2)) + self.constant(0.5)))
        r = self.held(n * self.constant(-_LN2_LOW) + self.held(n * self.constant(-_LN2_HIGH) + x))
        series = self._polynomial(r, [1 / math.factorial(i) for i in range(8)])
        # Two factors reach the subnormals and infinity, which one exponent field cannot.
        exponent = T.bind(n.astype(f"int32x{self.lanes}"))
        half = T.bind(exponent >> 1)
        return self.held(series * self._power_of_two(half)) * self._power_of_two(exponent - half)

    def tanh(self, x: Expr) -> Expr:
        one, two = self.constant(1), self.constant(2)
        return self._odd(x, _TANH_SERIES, one - two / (self.exp(tirx.abs(x) * two) + one))

    def erf(self, x: Expr) -> Expr:
        x, one = self.held(x), self.constant(1)
        t = self.held(one / (tirx.abs(x) * self.constant(_ERFC_SCALE) + one))
        tail = self._polynomial(t, _ERFC_POLYNOMIAL) * self.exp(x * x * self.constant(-1))
        return self._odd(x, _ERF_SERIES, one - tail)

    def _odd(self, x: Expr, series: Sequence[float], magnitude: Expr) -> Expr:
        """An odd function, from its series near zero and its absolute value elsewhere."""
        magnitude = self.held(magnitude)
        signed = tirx.Select(x < self.constant(0), magnitude * self.constant(-1), magnitude)
        near_zero = x * self._polynomial(self.held(x * x), series)
        return tirx.Select(tirx.abs(x) < self.constant(_SERIES_LIMIT), near_zero, signed)

    def _power_of_two(self, exponent: Expr) -> Expr:
        return tirx.reinterpret(f"float32x{self.lanes}", (exponent + 127) << 23)

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        total = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * x + self.constant(coefficient)
        return self.held(total)


def prefetch(buffer: Expr, index: Expr) -> None:
    """Ask for a cache line, into the second level. An address past the end is harmless."""
    read, second_level, data = 0, 2, 1
    address = tirx.address_of(buffer[index])
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, second_level, data))
