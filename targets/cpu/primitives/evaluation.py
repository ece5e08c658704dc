"""Evaluate terms on the CPU, with vectors along one axis of a loop or of a reduction."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.primitives.totals import Total
from targets.cpu.primitives.vectors import Vectors, unpacked
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.formula_task import runs_along
from targets.ir.indexing import static, stride_along, volume
from targets.ir.rounding import ceil_div
from targets.ir.terms import (
    DIVISION_OPS,
    Axis,
    Binary,
    Branch,
    Load,
    Op,
    Reduce,
    Size,
    Term,
    Value,
    axes_of,
    monomials,
)
from targets.ir.traversal import find_all, substituted, walk
from targets.tir.arithmetic import Arithmetic, ramp
from targets.tir.evaluation import Evaluator, as_index, combined
from targets.tir.loops import either, let, when
from targets.tir.scalars import all_of, as_expression, smaller, within

_MOST_UNROLLED_STEPS = 9
_ORDERINGS = (Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL)


def can_vectorize(value: Value, along: Axis) -> bool:
    """Where the lanes disagree on a branch, both of its choices must be harmless to compute."""

    def is_harmless(term: Term) -> bool:
        if isinstance(term, Load):
            return isinstance(stride_along(term.address, along), int) and term.dtype != "bool"
        may_trap = isinstance(term, Binary) and term.op in DIVISION_OPS and "int" in term.dtype
        return not may_trap and not isinstance(term, Reduce | Branch)

    divergent = [branch for branch in find_all(Branch, value) if along in branch.condition.axes]
    return all(branch.dtype != "bool" for branch in divergent) and all(
        is_harmless(term) for each in divergent for term in walk(each.if_true, each.if_false)
    )


def _holds_on_an_interval(condition: Value, along: Axis) -> bool:
    """Whether it holds between any two positions at which it holds, as a bounds check does."""
    if along not in axes_of(condition):
        return True
    if not isinstance(condition, Binary):
        return False
    sides = condition.left, condition.right
    if condition.op is Op.AND:
        return all(_holds_on_an_interval(side, along) for side in sides)
    return condition.op in _ORDERINGS and all(stride_along(s, along) is not None for s in sides)


class VectorEvaluator(Evaluator):
    """On a long axis, it takes up to `interleaved` vectors of these `lanes` at a time.

    For each reduction in `saved`, its terms are also stored where the `Load` will find them.
    """

    def __init__(
        self,
        buffers: Sequence[Buffer],
        lanes: int,
        interleaved: int = 1,
        saved: Mapping[Reduce, Load] | None = None,
    ) -> None:
        super().__init__(Arithmetic(), buffers)
        self._lanes, self._interleaved, self._saved = lanes, interleaved, saved or {}
        self._speculates = False

    def lanes_for(self, extent: Size) -> int:
        if not isinstance(extent, int):
            return self._lanes
        wide = self._lanes * self._interleaved
        while wide > self._lanes:
            if extent % wide == 0 or extent >= 8 * wide:
                return wide
            wide //= 2
        return min(self._lanes, 1 << extent.bit_length() - 1)

    def each_vector(
        self,
        along: Axis,
        first: Expr,
        count: Expr,
        body: Callable[["VectorEvaluator", int, Expr | None], None],
    ) -> None:
        """The last vector overlaps its neighbour. `body` also gets the lanes, and which are new."""
        lanes, extent = self.lanes_for(along.extent), in_kernel(along.extent)
        is_even = all(number % lanes == 0 for number, _ in monomials(along.extent))

        def vectors() -> None:
            with T.serial(ceil_div(count, lanes)) as turn:
                wanted = let(first + as_index(turn) * lanes)
                if is_even:
                    return body(self.across(along, wanted, Vectors(lanes)), lanes, None)
                start = self.scalars.materialize(smaller(wanted, extent - lanes))
                skipped = tirx.Broadcast(tirx.Cast("int32", wanted - start), lanes)
                body(self.across(along, start, Vectors(lanes)), lanes, ramp(0, lanes) >= skipped)

        def scalars() -> None:
            with T.serial(count) as i:
                body(self.at({along: first + as_index(i)}), 1, None)

        either(lanes > 1 and (is_even or extent >= lanes), vectors, scalars)

    def reduce(self, term: Reduce) -> Expr:
        start, steps, body = term.init, term.over, term.body
        suitable = [
            s
            for s in steps
            if s in axes_of(body) and runs_along(body, s) and can_vectorize(body, s)
        ]
        if self.varies(term) or not suitable or self.lanes_for(suitable[-1].extent) < 4:
            total = Total(term, self.value(start), self._arithmetic(term))
            if self._unrolls(term):
                for place in itertools.product(*(range(static(step.extent)) for step in steps)):
                    total.add(self.at(dict(zip(steps, place, strict=True)))._term_of(term))
            else:
                self.loop_over(steps, body, lambda inner: total.add(inner._term_of(term)))
            return total.get()
        along, lanes = suitable[-1], self.lanes_for(suitable[-1].extent)
        vectors, nothing = Vectors(lanes), self.value(start)
        totals = {
            1: Total(term, nothing, self.scalars, lanes),
            lanes: Total(term, nothing, vectors, lanes),
        }

        def add(inner: VectorEvaluator, width: int, is_new: Expr | None) -> None:
            value = inner._term_of(term)
            value = value if is_new is None else tirx.Select(is_new, value, vectors.splat(nothing))
            totals[width].add(value)

        def run(inner: VectorEvaluator) -> None:
            inner.hoist(body)
            inner.each_vector(along, 0, in_kernel(along.extent), add)

        self.loop_over([step for step in steps if step is not along], body, run)
        folded = vectors.folded(functools.partial(combined, term), totals[lanes].get())
        return self.scalars.materialize(combined(term, totals[1].get(), folded))

    def _unrolls(self, reduction: Reduce) -> bool:
        """A small window's rows then share the tests of where it hangs over the edge."""
        count = volume(reduction.over)
        diverges = any(self.varies(each.condition) for each in find_all(Branch, reduction.body))
        return diverges and isinstance(count, int) and count <= _MOST_UNROLLED_STEPS

    def _term_of(self, reduction: Reduce) -> Expr:
        if place := self._saved.get(reduction):
            self.store(self.buffers[place.parameter], place.address, reduction.body)
        return self.value(reduction.body)

    def _branch(self, term: Branch, arithmetic: Arithmetic) -> Expr:
        if not self.varies(term.condition):
            return super()._branch(term, arithmetic)
        assert self._along is not None
        result = arithmetic.cell(term.dtype)

        def by_selection() -> None:
            inner = self.with_bindings({})
            condition, inner._speculates = inner.value(term.condition), True
            choices = inner.widened(term.if_true), inner.widened(term.if_false)
            result.set(tirx.Select(condition, *choices))

        holds_throughout = False
        if _holds_on_an_interval(term.condition, self._along):
            ends = (self.at_lane(lane) for lane in (0, arithmetic.lanes - 1))
            holds_throughout = all_of(*(end.value(term.condition) for end in ends))
        whole = self.with_bindings({})
        either(holds_throughout, lambda: result.set(whole.widened(term.if_true)), by_selection)
        return result.get()

    def at_lane(self, lane: int) -> Evaluator:
        """An evaluator of scalars, at one position of the vector."""
        assert self._along is not None
        fixed = {term: value for term, value in self._known.items() if not self.varies(term)}
        inner = Evaluator(self.scalars, self.buffers).with_bindings(fixed)
        return inner.at({self._along: self._start + lane})

    def _load(self, term: Load) -> Expr:
        return self._guarded_load(term) if self._speculates else self._plain_load(term)

    def _plain_load(self, term: Load) -> Expr:
        """Every second element takes two loads and a shuffle, in place of a load for each lane."""
        buffer, along, lanes = self.buffers[term.parameter], self._along, self._vectors.lanes
        if term.dtype == str(buffer.dtype) and (repeats := self._repeats(term.address)):
            first = self.at_lane(0).value(term.address)
            few = T.bind(tirx.BufferLoad(buffer, [ramp(first, lanes // repeats)]))
            return tirx.Shuffle([few] * repeats, [i // repeats for i in range(lanes)])
        is_alternate = along is not None and stride_along(term.address, along) == 2
        if not is_alternate or term.dtype != str(buffer.dtype):
            return super()._load(term)
        first = self.at_lane(0).value(term.address)
        halves = [tirx.BufferLoad(buffer, [ramp(first + at, lanes)]) for at in (0, lanes - 1)]
        return tirx.Shuffle(halves, [2 * i + (2 * i >= lanes) for i in range(lanes)])

    def _repeats(self, address: Value) -> int | None:
        """How many lanes in turn read each element, if those elements are neighbours."""
        along, lanes = self._along, self._vectors.lanes
        for quotient in find_all(Binary, address):
            count = quotient.right
            if quotient.op is Op.FLOOR_DIVIDE and quotient.left is along and isinstance(count, int):
                assert along is not None
                # Then every vector starts with an element's first lane.
                sizes = lanes, *(number for number, _ in monomials(along.extent))
                is_aligned = 1 < count < lanes and all(size % count == 0 for size in sizes)
                coarse = substituted(address, {quotient: (element := Axis("element", 0))})
                if (
                    is_aligned
                    and along not in axes_of(coarse)
                    and stride_along(coarse, element) == 1
                ):
                    return count
        return None

    def _guarded_load(self, term: Load) -> Expr:
        """A lane that a branch leaves out may read any element, but nothing beyond the buffer."""
        buffer, arithmetic = self.buffers[term.parameter], self._arithmetic(term)
        assert self._along is not None
        stride = static(stride_along(term.address, self._along) or 0)
        first, size = self.at_lane(0).value(term.address), as_index(buffer.shape[0])
        reach, result = stride * (arithmetic.lanes - 1), arithmetic.cell(term.dtype)

        def lane_by_lane() -> None:
            lanes = arithmetic.cell(term.dtype)
            lanes.set(arithmetic.constant(0, term.dtype))
            with T.serial(arithmetic.lanes) as lane:
                with when(within(at := first + as_index(lane) * stride, size)):
                    value = unpacked(buffer[at]) if term.dtype == "float32" else buffer[at]
                    T.buffer_store(lanes.buffer, as_expression(value, term.dtype), [lane])
            result.set(lanes.get())

        is_inside = all_of(first + min(reach, 0) >= 0, first + max(reach, 0) < size)
        either(is_inside, lambda: result.set(self._plain_load(term)), lane_by_lane)
        return result.get()
