"""Static types for TIR's values, which TVM has none for, and a size as such a value."""

import functools
import math
from typing import Any, Protocol

import tvm
from tvm import tirx

from targets.ir.terms import Binary, Op, Size, Symbol, Term, monomials


class Expr(Protocol):
    """A value inside a kernel: a TIR expression, or a Python number. A `Term` is not one."""

    def __add__(self, other: Any, /) -> "Expr": ...
    def __radd__(self, other: Any, /) -> "Expr": ...
    def __sub__(self, other: Any, /) -> "Expr": ...
    def __rsub__(self, other: Any, /) -> "Expr": ...
    def __mul__(self, other: Any, /) -> "Expr": ...
    def __rmul__(self, other: Any, /) -> "Expr": ...
    def __floordiv__(self, other: Any, /) -> "Expr": ...
    def __rfloordiv__(self, other: Any, /) -> "Expr": ...
    def __mod__(self, other: Any, /) -> "Expr": ...
    def __lshift__(self, other: Any, /) -> "Expr": ...
    def __rshift__(self, other: Any, /) -> "Expr": ...
    def __and__(self, other: Any, /) -> "Expr": ...
    def __or__(self, other: Any, /) -> "Expr": ...
    def __xor__(self, other: Any, /) -> "Expr": ...
    def __neg__(self) -> "Expr": ...
    def __lt__(self, other: Any, /) -> "Expr": ...
    def __le__(self, other: Any, /) -> "Expr": ...
    def __gt__(self, other: Any, /) -> "Expr": ...
    def __ge__(self, other: Any, /) -> "Expr": ...


class Buffer(Protocol):
    """A TIR buffer. Indexing it loads an element."""

    dtype: Any
    data: Any
    shape: Any

    def __getitem__(self, index: Any, /) -> Expr: ...
    def same_as(self, other: object, /) -> bool: ...


def type_of(value: Expr) -> str:
    """The type of a TIR expression, such as `int32`, or `float32x8` for a vector."""
    assert isinstance(value, tvm.ir.Expr)
    return str(value.ty)


def lanes_of(value: Expr) -> int:
    return int(type_of(value).partition("x")[2] or 1)


@functools.cache
def _variable(number: int) -> tvm.ir.Var:
    return tirx.Var(f"size{number}", "int64")


def in_kernel(size: Size) -> Expr:
    """A number, or an expression of the kernel's parameters."""

    def factor(term: Term) -> Expr:
        if isinstance(term, Binary):  # A count of tiles, or a product of two sums.
            left, right = in_kernel(term.left), in_kernel(term.right)
            return left // right if term.op is Op.FLOOR_DIVIDE else left * right
        assert isinstance(term, Symbol)
        return _variable(term.number)

    return sum(math.prod(map(factor, factors), start=n) for n, factors in monomials(size))
