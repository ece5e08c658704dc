"""Float32 vectors in TIR, with math functions that stay in vector registers.

TVM would call the C library once for each lane. These keep NaN and infinity right.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.primitives.elementary import VECTOR_FORMS, Elementary
from targets.ir.dtypes import BF16, FP32, DType
from targets.ir.expressions import Buffer, Expr, type_of
from targets.tir.arithmetic import Arithmetic, at_least, at_most, element_type, ramp
from targets.tir.intrinsics import from_stored, to_stored
from targets.tir.loops import either

CACHE_LINE_BYTES, CACHE_LINE_FLOATS = 64, 16
# What all of AVX-512's registers hold.
_REGISTER_BYTES = 32 * 64

# exp is 0 below the first in float32, and infinite above the second.
_EXP_RANGE = (-104.0, 89.0)
# A sigmoid is subnormal near the first, where it becomes 0, and rounds to 1 long before the second.
_SIGMOID_RANGE = (-88.5, 30.0)
# exp of this is 2e-28, which is still far above the subnormal numbers.
_NEGLIGIBLE = -64.0
# ln 2 in two parts; the first has so few bits that its product with the exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_PARTS = (_LN2_HIGH, math.log(2) - _LN2_HIGH)
# Adding this rounds a float to a whole number, which then stands in its lowest bits.
_ROUNDER = 1.5 * 2**23
_EXPONENT_BIAS = 127
_BITS_OF_ROOT_HALF = 0x3F3504F3
# The coefficients are fitted for the least relative error, which is under 3e-8 before rounding.
_EXP_SERIES = (1, 1, 0.499999886, 0.166665184, 0.0416695337, 0.00836892181, 0.00137514085)
# Within 1e-4, which is a fortieth of a rounding to bfloat16.
_ROUGH_EXP_SERIES = (1, 1.0001959, 0.50413073, 0.1651792)
# Of r coth(r / 2), in powers of r * r.
_COTH_SERIES = (2, 1 / 6, -1 / 360)


@dataclass(frozen=True)
class _Saturating:
    """x P(x * x) / Q(x * x), for an odd function that rounds to 1 from `limit` on."""

    limit: float
    above: tuple[float, ...]
    below: tuple[float, ...]


_TANH = _Saturating(
    9.0,
    (1, 0.13381028, 0.00349559087, 2.06091244e-05, 1.33547138e-08),
    (1, 0.467143436, 0.0258769928, 0.000328563918, 7.77658098e-07),
)
_ERF = _Saturating(
    3.9,
    (1.12837915, 0.189667323, 0.0526681511, 0.00373836802, 0.000285062784, 2.06647072e-06),
    (1, 0.50142107, 0.113819166, 0.0149143211, 0.00115738165, 3.82700249e-05),
)


class Vectors(Arithmetic):
    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.lanes = lanes

    def load(self, buffer: Buffer, index: Expr) -> Expr:
        return tirx.BufferLoad(buffer, [ramp(index, self.lanes)])

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        """Floats are rounded for a buffer of bfloat16."""
        if str(buffer.dtype) == BF16.dtype and element_type(value) == FP32.dtype:
            value = to_stored(self.materialize(value), BF16.dtype)
        T.buffer_store(buffer, value, [ramp(index, self.lanes)])

    def allocate(self, vectors: int, dtype: str = "float32") -> Buffer:
        # From 1 KiB on TVM would call the heap, even for a tile of sums inside a loop.
        count = vectors * self.lanes
        is_small = isinstance(count, int) and count * np.dtype(dtype).itemsize <= _REGISTER_BYTES
        notes = {"disable_lower_builtin": True} if is_small else None
        return T.alloc_buffer((count,), dtype, annotations=notes)

    def transposed(self, rows: Sequence[Expr]) -> Sequence[Expr]:
        """A square block's columns: each round interleaves the top half with the bottom."""
        lanes, half = self.lanes, self.lanes // 2
        orders = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [
                self.materialize(tirx.Shuffle(list(pair), order))
                for pair in pairs
                for order in orders
            ]
        return rows

    def folded(self, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
        """One scalar from all the lanes."""
        lanes = self.lanes
        while (lanes := lanes // 2) > 0:
            halves = (tirx.Shuffle([value], list(range(at, at + lanes))) for at in (0, lanes))
            value = Vectors(lanes).materialize(combine(*halves))
        return value

    def sums_across_lanes(self, values: Sequence[Expr]) -> Sequence[Expr]:
        """Vectors in which each lane is the total of one of `values`, and each total is found.

        Every round merges two vectors into one, which is far cheaper than folding each.
        """
        lanes = self.lanes
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            own = [i + lanes * bool(i & distance) for i in range(lanes)]
            orders = own, [i ^ distance for i in own]
            pairs = zip(values[0::2], [*values[1::2], values[-1]], strict=False)
            values = [
                self.materialize(tirx.Add(*(tirx.Shuffle(list(pair), order) for order in orders)))
                for pair in pairs
            ]
        return values

    def library_function(
        self, name: str, operands: Sequence[Expr], by_lanes: Callable[[], Expr]
    ) -> Expr:
        dtype = element_type(operands[0])
        if self.lanes == 1 or (form := VECTOR_FORMS.get((name, dtype))) is None:
            return by_lanes()
        arguments = Elementary(self, dtype), *map(self.materialize, operands)
        if form.suits is None:
            return form.compute(*arguments)
        result = self.cell(dtype)
        either(
            tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.and", form.suits(*arguments)),
            lambda: result.set(form.compute(*arguments)),
            lambda: result.set(by_lanes()),
        )
        return result.get()

    def exp(self, x: Expr) -> Expr:
        """2**n * exp(r), where r = x - n ln 2 is small enough for a short series."""
        low, high = map(self.constant, _EXP_RANGE)
        x = self.materialize(at_most(self.materialize(at_least(self.materialize(x), low)), high))
        bits, r = self._reduced(x)
        series = self._polynomial(r, _EXP_SERIES)
        # Two factors reach the subnormals and infinity, which one exponent field cannot.
        half = self.materialize(bits >> self.constant(1, "uint32"))
        return self.materialize(series * self._power_of_two(half)) * self._power_of_two(bits - half)

    def small_exp(self, x: Expr, is_rough: bool = False) -> Expr:
        """For x <= 0, as in a softmax. It is 0 where tiny numbers would slow a product.

        A power that will be rounded to bfloat16 may be rough.
        """
        x, negligible = self.materialize(x), self.constant(_NEGLIGIBLE)
        parts = (math.log(2),) if is_rough else _LN2_PARTS
        clamped = self.materialize(at_least(x, negligible))
        exponent, r = self._reduced(clamped, bias=_EXPONENT_BIAS, parts=parts)
        series = self._polynomial(r, _ROUGH_EXP_SERIES if is_rough else _EXP_SERIES)
        power = self.materialize(series * self._with_exponent(exponent))
        return tirx.Select(x < negligible, self.constant(0), power)

    def _reduced(
        self, x: Expr, sign: int = 1, bias: int = 0, parts: Sequence[float] = _LN2_PARTS
    ) -> tuple[Expr, Expr]:
        """x is n ln 2 + r. Gives sign * n + bias in the lowest bits of an integer, and r."""
        rounder = self.constant(_ROUNDER + bias)
        rounded = self.materialize(x * self.constant(sign / math.log(2)) + rounder)
        signed = self.materialize(rounded - rounder)
        for part in parts:
            x = self.materialize(signed * self.constant(-sign * part) + x)
        return tirx.reinterpret(f"uint32x{self.lanes}", rounded), x

    def sigmoid(self, x: Expr, by_steps: Callable[[], Expr]) -> Expr:
        """exp(r) is (c + r) / (c - r), where c = r coth(r / 2). So one division serves twice."""
        low, high = map(self.constant, _SIGMOID_RANGE)
        x = self.materialize(at_most(self.materialize(at_least(self.materialize(x), low)), high))
        exponent, r = self._reduced(x, sign=-1, bias=_EXPONENT_BIAS)
        c = self._polynomial(self.materialize(r * r), _COTH_SERIES)
        above, below = self.materialize(c + r), self.materialize(c - r)
        return tirx.Div(above, below * self._with_exponent(exponent) + above)

    def expm1(self, x: Expr) -> Expr:
        x = self.materialize(x)
        near_zero = x * self._polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])
        elsewhere = self.materialize(self.exp(x)) - self.constant(1)
        return tirx.Select(tirx.abs(x) < self.constant(_LN2_HIGH / 2), near_zero, elsewhere)

    def log(self, x: Expr) -> Expr:
        """x is 2**n * m with m near 1, and log m is the series of 2 atanh((m - 1) / (m + 1))."""
        x, one, integers = self.materialize(x), self.constant(1), f"int32x{self.lanes}"
        is_subnormal, fraction_bits = x < self.constant(2.0**-126), self.constant(23, "int32")
        normal = self.materialize(
            tirx.abs(tirx.Select(is_subnormal, x * self.constant(2.0**23), x))
        )
        bits = self.materialize(tirx.reinterpret(integers, normal))
        n = self.materialize((bits - self.constant(_BITS_OF_ROOT_HALF, "int32")) >> fraction_bits)
        m = self.materialize(tirx.reinterpret(type_of(x), bits - (n << fraction_bits)))
        s = self.materialize(tirx.Div(m - one, m + one))
        series = s * self._polynomial(self.materialize(s * s), [2 / k for k in range(1, 11, 2)])
        power = tirx.Cast(type_of(x), n) - tirx.Select(
            is_subnormal, self.constant(23), self.constant(0)
        )
        value = self.materialize(power * self.constant(math.log(2)) + series)
        value = self.materialize(tirx.Select(x < self.constant(math.inf), value, x))
        value = self.materialize(
            tirx.Select(x <= self.constant(0), self.constant(-math.inf), value)
        )
        return tirx.Select(x < self.constant(0), self.constant(math.nan), value)

    def log1p(self, x: Expr) -> Expr:
        """The last factor makes up for the rounding of 1 + x."""
        x = self.materialize(x)
        whole = self.materialize(x + self.constant(1))
        kept = self.materialize(whole - self.constant(1))
        value = self.materialize(self.materialize(self.log(whole)) * tirx.Div(x, kept))
        value = self.materialize(tirx.Select(x < self.constant(math.inf), value, x))
        return tirx.Select(tirx.abs(kept) <= self.constant(0), x, value)

    def tanh(self, x: Expr) -> Expr:
        return self._saturating(x, _TANH)

    def erf(self, x: Expr) -> Expr:
        return self._saturating(x, _ERF)

    def _saturating(self, x: Expr, form: _Saturating) -> Expr:
        x, one, minus_one = self.materialize(x), self.constant(1), self.constant(-1)
        square = self.materialize(x * x)
        ratio = tirx.Div(
            x * self._polynomial(square, form.above), self._polynomial(square, form.below)
        )
        # Past the limit the ratio soon overflows, and just before it, it may round to over 1.
        near = self.materialize(tirx.Select(square > self.constant(form.limit**2), x, ratio))
        return at_most(self.materialize(at_least(near, minus_one)), one)

    def _power_of_two(self, exponent: Expr) -> Expr:
        """Only the exponent's lowest bits count."""
        return self._with_exponent(exponent + self.constant(_EXPONENT_BIAS, "uint32"))

    def _with_exponent(self, field: Expr) -> Expr:
        return tirx.reinterpret(f"float32x{self.lanes}", field << self.constant(23, "uint32"))

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        return Elementary(self, "float32").polynomial(x, coefficients)


def unpacked(value: Expr) -> Expr:
    """Among a layer's tensors, 16 unsigned bits can only be a bfloat16."""
    return from_stored(value, FP32.dtype) if element_type(value) == BF16.dtype else value


def viewed_as(dtype: DType, buffer: Buffer) -> Buffer:
    """The same memory, in wider elements."""
    count = buffer.shape[0] // (np.dtype(dtype).itemsize // np.dtype(str(buffer.dtype)).itemsize)
    return T.decl_buffer((count,), dtype, data=buffer.data)


def prefetch(buffer: Buffer, index: Expr, to_write: bool = False) -> None:
    """Ask for a cache line, into the second level. An address past the end is harmless."""
    mode, second_level, data = int(to_write), 2, 1
    address = tirx.address_of(buffer[index])
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, mode, second_level, data))
