"""Emit the TIR that computes a term, for one position or for a vector of them along an axis."""

import copy
import functools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.ir.dtypes import BF16, FP32, INDEX
from targets.ir.expressions import Buffer, Expr, in_kernel, type_of
from targets.ir.indexing import split, stride_along
from targets.ir.terms import (
    MATH_OPS,
    Axis,
    Binary,
    Branch,
    Call,
    Cast,
    Constant,
    Load,
    Op,
    Placeholder,
    Polynomial,
    Reduce,
    Select,
    Symbol,
    Term,
    Unary,
    Value,
    axes_of,
    dtype_of,
)
from targets.ir.traversal import Kind, find_all
from targets.tir.arithmetic import Arithmetic, Cell, at_least, at_most, ramp
from targets.tir.intrinsics import from_stored, opaque, to_stored, unfused_difference
from targets.tir.parsing import TIR_NODES, sigmoid_argument
from targets.tir.scalars import literal

# TVM's intrinsics that LLVM takes on whole vectors.
_VECTOR_INTRINSICS = frozenset(
    {"fabs", "floor", "ceil", "nearbyint", "sqrt", "isnan", "reinterpret"}
)


def as_index(value: Expr) -> Expr:
    if isinstance(value, int):
        return literal((value + 2**63) % 2**64 - 2**63, INDEX)
    return value if type_of(value) == INDEX else tirx.Cast(INDEX, value)


def can_vectorize(value: Value, along: Axis) -> bool:
    """A value cannot be vectorized if the lanes would disagree on a branch."""
    return all(along not in branch.condition.axes for branch in find_all(Branch, value))


class Evaluator:
    """Holds what is already computed in the enclosing scopes. `buffers` are flat."""

    def __init__(self, scalars: Arithmetic, buffers: Sequence[Buffer]) -> None:
        self.scalars, self.buffers = scalars, buffers
        self._known = ChainMap[Term, Expr]()
        self._bound: frozenset[Axis] = frozenset()
        self._vectors = scalars
        self._start: Expr = 0
        self._along: Axis | None = None

    def with_bindings(self, values: Mapping[Kind, Expr]) -> Self:
        """An evaluator for an inner scope, in which these terms have these values."""
        inner = copy.copy(self)
        inner._known = self._known.new_child()
        inner._known.update(values.items())
        return inner

    def at(self, positions: Mapping[Axis, Expr]) -> Self:
        inner = self.with_bindings(
            {axis: as_index(position) for axis, position in positions.items()}
        )
        inner._bound = self._bound.union(positions)
        return inner

    def across(self, along: Axis, start: Expr, vectors: Arithmetic) -> Self:
        """An evaluator for a vector of positions, from `start` on."""
        inner = self.at({along: start})
        inner._along, inner._start, inner._vectors = along, as_index(start), vectors
        inner._known[along] = ramp(inner._start, vectors.lanes)
        return inner

    def varies(self, value: Value) -> bool:
        return self._along in axes_of(value)

    def hoist(self, value: Value) -> None:
        """Compute now, before a loop, whatever does not depend on it."""
        seen: set[Term] = set()

        def visit(term: Term) -> None:
            if term in seen or term in self._known or isinstance(term, Placeholder):
                return
            seen.add(term)
            if term.axes <= self._bound and not isinstance(term, Polynomial):
                self.value(term)
                return
            for operand in [term.condition] if isinstance(term, Branch) else term.operands:
                visit(operand)

        if isinstance(value, Term):
            visit(value)

    def value(self, term: Value) -> Expr:
        """A vector if the term varies, and otherwise a scalar."""
        if not isinstance(term, Term):
            return as_index(term)
        if term not in self._known:
            self._known[term] = self._computed(term)
        return self._known[term]

    def widened(self, term: Value) -> Expr:
        """The value as a vector, even if it does not vary."""
        return self.value(term) if self.varies(term) else self._vectors.splat(self.value(term))

    def store(self, buffer: Buffer, address: Value, value: Value) -> None:
        result = self.widened(value) if self.varies(address) else self.value(value)
        arithmetic = self._arithmetic(address)
        if dtype_of(value) == "bool":
            result = tirx.Select(result, *(arithmetic.constant(n, "int8") for n in (1, 0)))
        elif (dtype_of(value), str(buffer.dtype)) == (FP32.dtype, BF16.dtype):
            result = to_stored(result, BF16.dtype)
        elif dtype_of(value) != str(buffer.dtype):  # Kept in a lower precision.
            result = _cast(result, str(buffer.dtype), arithmetic)
        if (index := self._contiguous(address)) is not None:
            return T.buffer_store(buffer, result, [index])
        result = arithmetic.materialize(result)
        for lane, index in enumerate(self._each_address(address)):
            T.buffer_store(buffer, tirx.Shuffle([result], [lane]), [index])

    def _arithmetic(self, term: Value) -> Arithmetic:
        return self._vectors if self.varies(term) else self.scalars

    def _computed(self, term: Term) -> Expr:
        arithmetic = self._arithmetic(term)
        operand = self.widened if self.varies(term) else self.value
        match term:
            case Constant():
                return literal(term.number, term.dtype)
            case Symbol():
                return in_kernel(term)
            case Branch():
                return self._branch(term, arithmetic)
            case Reduce():
                return self.reduce(term)
            case Polynomial():
                value = _polynomial(term, operand)
            case Load():
                value = self._load(term)
            case Call():
                value = _call(term, [*map(operand, term.arguments)], arithmetic)
            case Cast():
                value = _cast(operand(term.value), term.dtype, arithmetic)
            case Select():
                value = tirx.Select(*map(operand, (term.condition, term.if_true, term.if_false)))
            case Unary():
                value = _unary(term, operand(term.value), arithmetic)
            case Binary() if (x := sigmoid_argument(term)) is not None:
                value = arithmetic.sigmoid(operand(x), lambda: _binary(term, operand))
            case Binary():
                value = _binary(term, operand)
            case _:
                raise AssertionError(f"the kernel has not bound {term}")
        return arithmetic.materialize(value)

    def _contiguous(self, address: Value) -> Expr | None:
        if self._along is None or not self.varies(address):
            return self.value(address)
        if stride_along(address, self._along) != 1 and self._vectors.lanes > 1:
            return None
        if self._vectors.lanes == 1:
            return self.value(address)
        return ramp(self.value(split(address, self._along)[1]) + self._start, self._vectors.lanes)

    def _each_address(self, address: Value) -> list[Expr]:
        assert self._along is not None
        (moving, fixed), lanes = split(address, self._along), range(self._vectors.lanes)
        if (stride := stride_along(address, self._along)) is None:
            offsets = self.value(moving)
            return [self.value(fixed) + tirx.Shuffle([offsets], [lane]) for lane in lanes]
        first = self.scalars.materialize(self.value(fixed) + self._start * self.value(stride))
        return [first + self.value(stride) * lane for lane in lanes]

    def _load(self, term: Load) -> Expr:
        buffer, address = self.buffers[term.parameter], term.address
        if (index := self._contiguous(address)) is not None:
            value = tirx.BufferLoad(buffer, [index])
        else:
            value = _joined(
                [tirx.BufferLoad(buffer, [each]) for each in self._each_address(address)]
            )
        arithmetic = self._arithmetic(term)
        if term.dtype == "bool":
            return tirx.NE(value, arithmetic.constant(0, "int8"))
        if (term.dtype, str(buffer.dtype)) == (FP32.dtype, BF16.dtype):
            return from_stored(value, term.dtype)
        return value if term.dtype == str(buffer.dtype) else _cast(value, term.dtype, arithmetic)

    def _branch(self, term: Branch, arithmetic: Arithmetic) -> Expr:
        choices, is_bool = (term.if_true, term.if_false), term.dtype == "bool"
        result = arithmetic.cell("int8" if is_bool else term.dtype)
        with T.If(self.value(term.condition)):
            for branch, choice in zip((T.Then, T.Else), choices, strict=True):
                with branch():
                    inner = self.with_bindings({})
                    value = inner.widened(choice) if self.varies(term) else inner.value(choice)
                    result.set(_cast(value, "int8", arithmetic) if is_bool else value)
        return tirx.NE(result.get(), arithmetic.constant(0, "int8")) if is_bool else result.get()

    def reduce(self, term: Reduce) -> Expr:
        """Take one step after another. A target may have better ways."""
        arithmetic = self._arithmetic(term)
        total = arithmetic.cell(term.dtype)
        total.set(arithmetic.splat(self.value(term.init)))
        body = term.body
        self.loop_over(term.over, body, lambda inner: accumulate(total, term, inner.value(body)))
        return total.get()

    def loop_over(self, axes: Sequence[Axis], value: Value, body: Callable[[Self], None]) -> None:
        """Nest a loop for each axis, with the parts of `value` as far out as they can be."""
        if not axes:
            return body(self)
        self.hoist(value)
        with T.serial(self.value(axes[0].extent)) as position:
            self.at({axes[0]: position}).loop_over(axes[1:], value, body)


def combined(reduction: Reduce, a: Expr, b: Expr) -> Expr:
    if reduction.op is Op.MAXIMUM:
        return tirx.Select(tirx.isnan(b), b, at_least(a, b))
    return TIR_NODES[reduction.op](a, b)


def accumulate(total: Cell, reduction: Reduce, value: Expr) -> None:
    total.set(combined(reduction, total.get(), value))


def _joined(lanes: list[Expr]) -> Expr:
    return tirx.Shuffle(lanes, list(range(len(lanes))))


def _with_lanes(dtype: str, arithmetic: Arithmetic) -> str:
    return dtype if arithmetic.lanes == 1 else f"{dtype}x{arithmetic.lanes}"


def _lane_by_lane(function: Callable[..., Expr], operands: list[Expr], lanes: int) -> Expr:
    if lanes == 1:
        return function(*operands)
    return _joined(
        [function(*(tirx.Shuffle([x], [lane]) for x in operands)) for lane in range(lanes)]
    )


def _from_library(
    name: str, scalar: Callable[..., Expr], operands: list[Expr], arithmetic: Arithmetic
) -> Expr:
    by_lanes = functools.partial(_lane_by_lane, scalar, operands, arithmetic.lanes)
    return arithmetic.library_function(name, operands, by_lanes)


def _polynomial(term: Polynomial, operand: Callable[[Value], Expr]) -> Expr:
    def product(number: int, factors: tuple[Term, ...]) -> Expr:
        values: Sequence[Value] = [*factors, number] if number != 1 or not factors else factors
        return functools.reduce(tirx.Mul, map(operand, values))

    return functools.reduce(tirx.Add, (product(*part) for part in term.parts))


def _call(term: Call, operands: list[Expr], arithmetic: Arithmetic) -> Expr:
    call, name = tirx.call_intrin if term.is_intrinsic else tirx.call_pure_extern, term.function
    operands = [*map(arithmetic.materialize, operands)]  # CUDA reinterprets only a variable.
    if term.is_intrinsic and name.rpartition(".")[2] in _VECTOR_INTRINSICS:
        return call(_with_lanes(term.dtype, arithmetic), name, *operands)
    scalar = functools.partial(call, term.dtype, name)
    return _from_library(name.rpartition(".")[2].removesuffix("f"), scalar, operands, arithmetic)


def _cast(value: Expr, dtype: str, arithmetic: Arithmetic) -> Expr:
    if type_of(value).startswith("bool"):
        return tirx.Select(value, *(arithmetic.constant(n, dtype) for n in (1, 0)))
    if dtype.startswith("uint") and not type_of(value).startswith("uint"):
        value = arithmetic.materialize(
            value
        )  # TVM fails when it folds a cast of a negative number.
    return tirx.Cast(_with_lanes(dtype, arithmetic), value)


def _unary(term: Unary, value: Expr, arithmetic: Arithmetic) -> Expr:
    if term.op not in MATH_OPS:
        return TIR_NODES[term.op](value)
    if term.dtype == "float32":
        return getattr(arithmetic, term.op.value)(value)
    name = term.op.value
    return _from_library(name, getattr(arithmetic.scalars, name), [value], arithmetic)


def _binary(term: Binary, operand: Callable[[Value], Expr]) -> Expr:
    left, right = operand(term.left), operand(term.right)
    if term.op in (Op.MAXIMUM, Op.MINIMUM):
        bounded = (at_least if term.op is Op.MAXIMUM else at_most)(left, right)
        is_number = isinstance(term.right, Constant) and not math.isnan(term.right.number)
        return bounded if is_number else tirx.Select(tirx.isnan(right), right, bounded)
    if term.op is Op.SUBTRACT and term.dtype in ("float32", "float64") and _has_product(term):
        # Fused, the largest of some products less their maximum would be its rounding error, and
        # not 0. A softmax of large scores then overflows, and a square root may be NaN.
        return unfused_difference(left, right)
    if "float" in dtype_of(term.left) and _could_be_simplified(term):
        # TVM would take `x - x` and `x * 0` for 0, `-0 + 0` for -0, and `not a < b` for
        # `b <= a`. The two operands are hidden unalike, in case they are the same.
        result = TIR_NODES[term.op](opaque(left), opaque(opaque(right)))
        return opaque(result) if term.dtype == "bool" else result
    return TIR_NODES[term.op](left, right)


def _has_product(term: Term) -> bool:
    """Whether an operand is a product, or chooses one."""
    return any(
        _has_product(x) if isinstance(x, Select) else isinstance(x, Binary) and x.op is Op.MULTIPLY
        for x in term.operands
    )


def _could_be_simplified(term: Binary) -> bool:
    """Other products and sums are left as they are, so that the two can be fused."""
    if term.op in (Op.MULTIPLY, Op.ADD):
        return any(isinstance(x, Constant) and x.number == 0 for x in term.operands)
    return term.op not in (Op.MAX, Op.MIN)
