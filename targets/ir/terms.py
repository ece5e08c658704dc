"""The planner's IR: every kind of expression, with its fields.

A term is a scalar expression for one element of a tensor. A row-wise softmax, for one, is

    exp(x[i, j] - peak) / Reduce(ADD, 0, (k,), exp(x[i, k] - peak))
    where peak = Reduce(MAX, -inf, (m,), x[i, m])

with an `Axis` for each of i, j, k and m. While the planner fuses nodes, `x[...]` is an `Element`
of a node's input. Once layouts are chosen, it is a `Load` from a kernel's flat buffer.

Terms are interned: equal ones are one object, so they are cheap to compare and to share.
An int64 constant is a plain Python number, and int64 sums and products are kept as a `Polynomial`.
So two sizes are equal exactly if they are the same object, and a stride can be read off an address.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

from targets.ir.dtypes import INDEX, DType


class Op(Enum):
    """The operations of `Unary`, `Binary` and `Reduce`. The values are part of tuning keys."""

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    # On integers, these two round towards zero, and the next two downwards.
    DIVIDE = "divide"
    REMAINDER = "remainder"
    FLOOR_DIVIDE = "floordiv"
    FLOOR_MOD = "floormod"
    # These two may drop a NaN. The next two return it.
    MIN = "min"
    MAX = "max"
    MINIMUM = "minimum"
    MAXIMUM = "maximum"

    EQUAL = "equal"
    UNEQUAL = "unequal"
    LESS = "less"
    LESS_EQUAL = "less_equal"
    GREATER = "greater"
    GREATER_EQUAL = "greater_equal"
    AND = "and"
    OR = "or"
    NOT = "not"

    BIT_AND = "bit_and"
    BIT_OR = "bit_or"
    BIT_XOR = "bit_xor"
    BIT_NOT = "bit_not"
    SHIFT_LEFT = "shift_left"
    SHIFT_RIGHT = "shift_right"

    ERF = "erf"
    EXP = "exp"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    TANH = "tanh"


# Each target has its own forms of these, as the methods of `Arithmetic` with the same names.
MATH_OPS = frozenset({Op.ERF, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH})
DIVISION_OPS = frozenset({Op.DIVIDE, Op.REMAINDER, Op.FLOOR_DIVIDE, Op.FLOOR_MOD})
REDUCTION_OPS = frozenset({Op.ADD, Op.MULTIPLY, Op.MAX, Op.MIN})


_existing: weakref.WeakValueDictionary[tuple[Any, ...], Term] = weakref.WeakValueDictionary()
_serials = itertools.count()


class _Interned(type):
    """Constructing a term that already exists gives the existing one."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        term = super().__call__(*arguments, **keywords)
        fields = tuple(vars(term).values())
        if (existing := _existing.setdefault((cls, *fields), term)) is term:
            operands = tuple(terms_in(fields))
            vars(term).update(operands=operands, serial=next(_serials))
            vars(term).update(axes=term.free_axes())
        return existing


class Term(metaclass=_Interned):
    dtype: DType
    # The terms among its fields, in order.
    operands: tuple[Term, ...]
    # The loop variables that it depends on.
    axes: frozenset[Axis]
    # Orders the factors of a polynomial.
    serial: int

    def free_axes(self) -> frozenset[Axis]:
        return frozenset().union(*(operand.axes for operand in self.operands))

    # The operators are for int64 values: sizes, indices and addresses.
    def __add__(self, other: Value) -> Value:
        return polynomial([*monomials(self), *monomials(other)])

    def __sub__(self, other: Value) -> Value:
        return self + other * -1

    def __rsub__(self, other: Value) -> Value:
        return self * -1 + other

    def __mul__(self, other: Value) -> Value:
        left, right = monomials(self), monomials(other)
        if min(len(left), len(right)) > 1:  # Expanding every product could take exponential time.
            return Binary(Op.MULTIPLY, INDEX, self, other)
        return polynomial((a * b, (*x, *y)) for a, x in left for b, y in right)

    __radd__, __rmul__ = __add__, __mul__


Value: TypeAlias = int | Term
# A number times some symbols.
Size: TypeAlias = int | Term
Shape: TypeAlias = tuple[Size, ...]
# A coefficient, and the factors that it multiplies.
Monomial: TypeAlias = tuple[int, tuple[Term, ...]]


class _IndexTerm(Term):
    dtype = INDEX


# Leaves.


@dataclass(frozen=True, eq=False)
class Constant(Term):
    """A number of any type but int64. As text, NaN equals itself and the two zeros differ."""

    dtype: DType
    text: str

    @property
    def number(self) -> float:
        return float(self.text) if "float" in self.dtype else int(self.text)


@dataclass(frozen=True, eq=False)
class Symbol(_IndexTerm):
    """A dynamic size, which only the run fixes. Kernels are planned for its `hint`."""

    number: int
    hint: int


@dataclass(frozen=True, eq=False)
class Axis(_IndexTerm):
    """A loop variable, from 0 up to `extent`."""

    name: Hashable
    extent: Size

    def free_axes(self) -> frozenset[Axis]:
        return super().free_axes() | {self}


@dataclass(frozen=True, eq=False)
class Placeholder(Term):
    """A value that the kernel itself supplies, such as a matmul's sum in its epilogue."""

    dtype: DType
    name: Hashable
    varies_along: tuple[Axis, ...] = ()


# Reads.


@dataclass(frozen=True, eq=False)
class Element(Term):
    """One element of a formula's input number `source`, whose layout is not chosen yet."""

    dtype: DType
    source: int
    index: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Load(Term):
    """One element of a kernel's buffer number `parameter`, converted to `dtype`."""

    dtype: DType
    parameter: int
    address: Value


# Operations.


@dataclass(frozen=True, eq=False)
class Polynomial(_IndexTerm):
    """A sum of products, in the normal form that `polynomial` gives."""

    parts: tuple[Monomial, ...]


@dataclass(frozen=True, eq=False)
class Unary(Term):
    op: Op
    dtype: DType
    value: Value


@dataclass(frozen=True, eq=False)
class Binary(Term):
    op: Op
    dtype: DType
    left: Value
    right: Value


@dataclass(frozen=True, eq=False)
class Cast(Term):
    dtype: DType
    value: Value


@dataclass(frozen=True, eq=False)
class Select(Term):
    """Computes both choices, and takes one. So it needs no branch, and can be vectorized."""

    dtype: DType
    condition: Term
    if_true: Value
    if_false: Value


@dataclass(frozen=True, eq=False)
class Branch(Term):
    """Computes only the choice that it takes. The other may read out of bounds, as padding does."""

    dtype: DType
    condition: Term
    if_true: Value
    if_false: Value


@dataclass(frozen=True, eq=False)
class Call(Term):
    """A pure function: an intrinsic of TVM's, such as `tirx.sqrt`, or else one of the C library."""

    dtype: DType
    function: str
    arguments: tuple[Value, ...]
    is_intrinsic: bool = True


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    """Starts from `init`, and combines it by `op` with `body` at each position on `over`."""

    op: Op
    dtype: DType
    init: Value
    over: tuple[Axis, ...]
    body: Value

    def free_axes(self) -> frozenset[Axis]:
        return super().free_axes() - set(self.over)


# Shorter ways to make terms, and to read a `Value` whether it is a number or a term.


def constant(number: float, dtype: DType) -> Value:
    if dtype == INDEX:
        return int(number)
    return Constant(dtype, repr(float(number) if "float" in dtype else int(number)))


def unary(op: Op, value: Value) -> Unary:
    return Unary(op, dtype_of(value), value)


def binary(op: Op, left: Value, right: Value) -> Binary:
    """An operation whose result has the type of its operands."""
    return Binary(op, dtype_of(left), left, right)


def clamped(index: Value, most: Value) -> Binary:
    """An int64 value, kept between 0 and `most`."""
    return Binary(Op.MAX, INDEX, Binary(Op.MIN, INDEX, index, most), 0)


def reduce(op: Op, init: Value, over: Iterable[Axis], body: Value) -> Reduce:
    return Reduce(op, dtype_of(body), init, tuple(over), body)


def polynomial(parts: Iterable[Monomial]) -> Value:
    """The sum of these monomials: a number, a lone factor, or else a `Polynomial`."""
    total = Counter[tuple[Term, ...]]()
    for coefficient, factors in parts:
        total[tuple(sorted(factors, key=lambda factor: factor.serial))] += coefficient
    kept = sorted(
        ((coefficient, factors) for factors, coefficient in total.items() if coefficient),
        key=lambda part: [factor.serial for factor in part[1]],
    )
    match kept:
        case []:
            return 0
        case [(number, ())]:
            return number
        case [(1, (factor,))]:
            return factor
    return Polynomial(tuple(kept))


def monomials(value: Value) -> tuple[Monomial, ...]:
    """The parts of an int64 value, as if it were a `Polynomial`."""
    if not isinstance(value, Term):
        return ((value, ()),) if value else ()
    return value.parts if isinstance(value, Polynomial) else ((1, (value,)),)


def dtype_of(value: Value) -> DType:
    return value.dtype if isinstance(value, Term) else INDEX


def axes_of(value: Value) -> frozenset[Axis]:
    return value.axes if isinstance(value, Term) else frozenset()


def is_slow(term: Term) -> bool:
    """Whether it takes many instructions, as exp does."""
    if isinstance(term, Call):
        return not term.is_intrinsic
    return isinstance(term, Unary) and term.op in MATH_OPS


def terms_in(holder: object) -> Iterator[Term]:
    """The terms in nested tuples and dataclasses, such as a task. It does not look inside terms."""
    if isinstance(holder, Term):
        yield holder
    elif isinstance(holder, tuple) or dataclasses.is_dataclass(holder):
        for part in holder if isinstance(holder, tuple) else vars(holder).values():
            yield from terms_in(part)
