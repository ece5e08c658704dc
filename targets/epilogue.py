"""Element-wise steps that a kernel applies to each result before it stores it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

Expr = Any


@dataclass(frozen=True)
class Earlier:
    """The kernel's own result (0), or the result of step `index - 1`."""

    index: int


@dataclass(frozen=True)
class Operand:
    """The matching element of one of the kernel's extra tensors."""

    index: int


@dataclass(frozen=True)
class Step:
    op: str
    arguments: tuple[Earlier | Operand | float, ...]


class Arithmetic:
    """Scalar float32 arithmetic with the target's own math library."""

    def constant(self, value: float) -> Expr:
        return tirx.const(value, "float32")

    def held(self, value: Expr) -> Expr:
        """Compute a value once, and hide how from TVM's simplifier.

        It looks through bindings, and takes exponential time over a chain of selections. It does
        not look through memory, and the compiler after it turns this cell back into a register.
        """
        cell = T.alloc_buffer((1,), scope="local")
        T.buffer_store(cell, value, [0])
        return cell[0]

    def exp(self, x: Expr) -> Expr:
        return tirx.exp(x)

    def tanh(self, x: Expr) -> Expr:
        return tirx.tanh(x)

    def erf(self, x: Expr) -> Expr:
        return tirx.erf(x)


# TIR's own max and min drop a NaN on one side on the CPU, and on both sides in CUDA.
def at_least(x: Expr, bound: Expr) -> Expr:
    """The larger of the two; NaN if `x` is."""
    return tirx.Select(x < bound, bound, x)


def at_most(x: Expr, bound: Expr) -> Expr:
    """The smaller of the two; NaN if `x` is."""
    return tirx.Select(bound < x, bound, x)


def maximum(a: Expr, b: Expr) -> Expr:
    """The larger of the two; NaN if either is."""
    return tirx.Select(tirx.isnan(b), b, at_least(a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    """The smaller of the two; NaN if either is."""
    return tirx.Select(tirx.isnan(b), b, at_most(a, b))


def _leaky(m: Arithmetic, x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x < m.constant(0), x * slope, x)


def _gelu(m: Arithmetic, x: Expr) -> Expr:
    return x * m.constant(0.5) * (m.constant(1) + m.erf(x * m.constant(math.sqrt(0.5))))


# By Relax operator name.
ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "add": lambda m, a, b: a + b,
    "subtract": lambda m, a, b: a - b,
    "multiply": lambda m, a, b: a * b,
    "divide": lambda m, a, b: a / b,
    "maximum": lambda m, a, b: maximum(a, b),
    "minimum": lambda m, a, b: minimum(a, b),
    "negative": lambda m, x: x * m.constant(-1),
    "abs": lambda m, x: tirx.abs(x),
    "sqrt": lambda m, x: tirx.sqrt(x),
    "clip": lambda m, x, low, high: at_most(m.held(at_least(x, low)), high),
    "nn.relu": lambda m, x: at_least(x, m.constant(0)),
    "nn.leakyrelu": _leaky,
    "nn.prelu": _leaky,
    "nn.gelu": _gelu,
    "exp": lambda m, x: m.exp(x),
    "tanh": lambda m, x: m.tanh(x),
    "erf": lambda m, x: m.erf(x),
    "sigmoid": lambda m, x: m.constant(1) / (m.constant(1) + m.exp(x * m.constant(-1))),
}


def apply_steps(
    steps: Sequence[Step], value: Expr, operands: Sequence[Expr], arithmetic: Arithmetic
) -> Expr:
    """Emit the steps, and return the last one's value."""
    values = [arithmetic.held(value) if steps else value]

    def resolve(argument: Earlier | Operand | float) -> Expr:
        if isinstance(argument, Earlier):
            return values[argument.index]
        if isinstance(argument, Operand):
            return operands[argument.index]
        return arithmetic.constant(argument)

    for step in steps:
        values.append(
            arithmetic.held(ELEMENTWISE[step.op](arithmetic, *map(resolve, step.arguments)))
        )
    return values[-1]
