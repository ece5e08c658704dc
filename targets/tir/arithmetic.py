"""Scalar arithmetic in TIR, with the target's own math library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.ir.expressions import Buffer, Expr, type_of
from targets.tir.scalars import as_expression, literal


def ramp(start: Expr, lanes: int) -> Expr:
    """The indices from `start` on."""
    start = tirx.const(start, "int32") if isinstance(start, int) else start
    return start if lanes == 1 else tirx.Ramp(start, tirx.const(1, type_of(start)), lanes)


def element_type(value: Expr) -> str:
    return type_of(value).partition("x")[0]


def c_math(name: str, *arguments: Expr) -> Expr:
    """A function of the C library, which CUDA has too. TVM's own forms of these are less exact."""
    dtype = type_of(arguments[0])
    return tirx.call_pure_extern(dtype, f"{name}f" if dtype == "float32" else name, *arguments)


@dataclass(frozen=True)
class Cell:
    """A variable that can be assigned again."""

    buffer: Buffer
    lanes: int

    def get(self) -> Expr:
        return tirx.BufferLoad(self.buffer, [ramp(0, self.lanes)])

    def set(self, value: Expr) -> None:
        """A scalar is converted to the variable's type."""
        value = as_expression(value, str(self.buffer.dtype)) if self.lanes == 1 else value
        T.buffer_store(self.buffer, value, [ramp(0, self.lanes)])


class Arithmetic:
    """`scope` is where variables live: "local" is for code that a GPU may run."""

    lanes = 1

    def __init__(self, scope: str = "global") -> None:
        self._scope = scope

    @property
    def scalars(self) -> "Arithmetic":
        return Arithmetic(self._scope)

    def splat(self, scalar: Expr) -> Expr:
        return scalar if self.lanes == 1 else tirx.Broadcast(scalar, self.lanes)

    def constant(self, value: float, dtype: str = "float32") -> Expr:
        return self.splat(literal(value, dtype))

    def array(self, dtype: str, count: int) -> Buffer:
        # Without this, each local variable would be a call to the heap on the CPU.
        notes = {"disable_lower_builtin": True} if self._scope == "local" else None
        return T.alloc_buffer((count,), dtype, scope=self._scope, annotations=notes)

    def cell(self, dtype: str) -> Cell:
        return Cell(self.array(dtype, self.lanes), self.lanes)

    def materialize(self, value: Expr) -> Expr:
        """Compute a value once, and hide how from TVM's simplifier.

        It looks through bindings, and takes exponential time over a chain of selections. It does
        not look through memory, and the compiler after it turns this cell back into a register.
        """
        if element_type(value) == "bool":
            return T.bind(value) if self.lanes == 1 else value  # TVM cannot bind a vector of them.
        cell = self.cell(element_type(value))
        cell.set(value)
        return cell.get()

    def library_function(
        self, name: str, operands: Sequence[Expr], by_lanes: Callable[[], Expr]
    ) -> Expr:
        """`by_lanes` calls the C library's function for each lane. A target may do better."""
        return by_lanes()

    def exp(self, x: Expr) -> Expr:
        return tirx.exp(x)

    def sigmoid(self, x: Expr, by_steps: Callable[[], Expr]) -> Expr:
        """`by_steps` computes 1 / (1 + exp(-x)) as it is written. A target may do better."""
        return by_steps()

    def tanh(self, x: Expr) -> Expr:
        """TVM's is a quotient of exponentials, which has no correct digit near zero."""
        return c_math("tanh", x)

    def expm1(self, x: Expr) -> Expr:
        return c_math("expm1", x)

    def log(self, x: Expr) -> Expr:
        return tirx.log(x)

    def log1p(self, x: Expr) -> Expr:
        return c_math("log1p", x)

    def erf(self, x: Expr) -> Expr:
        return tirx.erf(x)


# TIR's own max and min drop a NaN on one side on the CPU, and on both sides in CUDA.
def at_least(x: Expr, bound: Expr) -> Expr:
    """The larger of the two; NaN if `x` is."""
    return tirx.Select(x < bound, bound, x)


def at_most(x: Expr, bound: Expr) -> Expr:
    """The smaller of the two; NaN if `x` is."""
    return tirx.Select(bound < x, bound, x)
