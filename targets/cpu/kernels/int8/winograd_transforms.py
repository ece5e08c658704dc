"""Winograd's transforms in integers, which lose nothing.

Inputs and weights stay within 16 bits. The outputs come out as a multiple of the true ones, modulo
2**32. Its odd factor has an inverse, and its power of two costs that many of the 32 bits. The usual
points 0, 1, -1, 2, -2 and infinity would cost six. With 1/2 in place of 2, they cost only two.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.primitives.vectors import Vectors
from targets.ir.expressions import Expr
from targets.tir.arithmetic import element_type

Transform = Callable[[Sequence[Expr]], list[Expr]]
# The most channels for which four times any sum of nine taps fits 32 bits.
MAX_CHANNELS = 2**29 // (9 * 255 * 128)


@dataclass(frozen=True)
class IntegerTransforms:
    """Along one axis, for this many `outputs`. They come out `scale` times too large."""

    outputs: int
    scale: int
    of_weights: Transform
    of_input: Transform
    of_output: Transform

    @property
    def side(self) -> int:
        return self.outputs + 2

    def unscaled(self, value: Expr, vectors: Vectors) -> Expr:
        """The true output, from one that is scaled along both axes."""
        inverse = np.uint32(pow((self.scale // 2) ** 2, -1, 2**32)).astype(np.int32)
        return _times(int(inverse), value) >> vectors.constant(2, "int32")


def _times(factor: int, value: Expr) -> Expr:
    return value * tirx.const(factor, element_type(value))


def _weights_for_two(g: Sequence[Expr]) -> list[Expr]:
    ends = T.bind(g[0] + g[2])
    return [g[0] + g[0], ends + g[1], ends - g[1], g[2] + g[2]]


def _input_for_two(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _output_for_two(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]


def _weights_for_four(g: Sequence[Expr]) -> list[Expr]:
    """At the points 0, 1, -1, -2, 1/2 and infinity. Each row's sizes add up to at most 15."""
    ends, middle = T.bind(_times(5, g[0] + g[2])), T.bind(_times(5, g[1]))
    return [
        _times(15, g[0]),
        ends + middle,
        middle - ends,
        g[0] - _times(2, g[1]) + _times(4, g[2]),
        _times(-4, g[0]) - _times(2, g[1]) - g[2],
        _times(15, g[2]),
    ]


def _input_for_four(d: Sequence[Expr]) -> list[Expr]:
    """Each row's sizes add up to at most 14, and only the second row's own sum is not 0."""
    e = [T.bind(d[i + 2] - d[i]) for i in range(4)]
    low, high = (T.bind(_times(2, e[i]) + _times(3, d[i + 1])) for i in (1, 2))
    return [
        _times(2, e[2] - e[0]) + _times(3, e[1]),
        high + low,
        high - low,
        _times(2, e[2]) - e[1],
        _times(2, e[1]) + e[2],
        _times(2, e[3] - e[1]) + _times(3, e[2]),
    ]


def _output_for_four(m: Sequence[Expr]) -> list[Expr]:
    even, odd = T.bind(m[1] + m[2]), T.bind(m[1] - m[2])
    return [
        m[0] + even + m[3] + _times(8, m[4]),
        odd - _times(2, m[3]) + _times(4, m[4]),
        even + _times(4, m[3]) + _times(2, m[4]),
        odd - _times(8, m[3]) + m[4] + m[5],
    ]


TRANSFORMS = {
    2: IntegerTransforms(2, 2, _weights_for_two, _input_for_two, _output_for_two),
    4: IntegerTransforms(4, 30, _weights_for_four, _input_for_four, _output_for_four),
}
