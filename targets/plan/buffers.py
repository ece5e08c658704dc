"""Decide which values reach memory, and in which layout.

A formula waits until something needs its result in memory. Then it becomes one kernel, with all the
waiting formulas that only it reads. Its layout follows that of its largest input, so a network that
convolutions have made channels-last stays so.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import tvm
from tvm import relax

from targets.graph.nodes import Graph, array_of
from targets.ir.dtypes import stored_as
from targets.ir.formula_task import FormulaTask, Parameter, Stage, with_axes_joined
from targets.ir.indexing import moving, own_axes, product, size_hint
from targets.ir.strided import (
    Order,
    Strided,
    dense_strides,
    index_before_split,
    order_by,
    order_for_merging,
    plain_order,
    reshaped_strides,
)
from targets.ir.tasks import Declined
from targets.ir.terms import Axis, Shape, Value, axes_of
from targets.plan.formulas import Formula, view_formula
from targets.plan.inlining import Deferred, Inliner, NeedsMemory
from targets.plan.kernel_calls import Calls
from targets.plan.precision import Precisions

# Formulas stop waiting at this many terms, which bounds a kernel's size and the search for it.
MAX_DEFERRED_TERMS = 160
# Up to this many formulas go on waiting after a matmul, however many terms they have.
MAX_AFTER_MATMUL = 32


@dataclasses.dataclass
class _Concatenation:
    """A buffer that some parts were written straight into."""

    whole: Strided
    filled: set[int]


class BufferPlanner:
    """`lower_matmul` computes a matmul by a kernel of its own, or raises `Declined`."""

    def __init__(
        self,
        graph: Graph,
        calls: Calls,
        precisions: Precisions,
        lower_matmul: Callable[["BufferPlanner", relax.Var, Order], Strided],
    ) -> None:
        self.calls, self._graph, self._lower_matmul = calls, graph, lower_matmul
        self.precisions = precisions
        self._values: dict[relax.Expr, Strided | Deferred] = {}
        self._copies: dict[tuple[relax.Expr, Order], Strided] = {}
        self._concatenations: dict[relax.Var, _Concatenation] = {}
        self._undefined: set[relax.Var] = set()

    def of(self, value: relax.Expr) -> Strided | Deferred:
        if value not in self._values:
            shape, buffer = self.calls.parameter(value).shape, value
            dtype = self.precisions.stored_type(value)
            if isinstance(value, tvm.ir.GenericConst) and dtype != str(value.ty.dtype):
                buffer = relax.const(stored_as(array_of(value), dtype))
            self._values[value] = Strided.dense(buffer, shape, plain_order(shape))
        return self._values[value]

    def shape(self, value: relax.Expr) -> Shape:
        found = self.of(value)
        return found.shape if isinstance(found, Strided) else found.formula.shape

    def _strides(self, value: relax.Expr) -> Shape:
        """The value's own strides if it is stored, else the ones that storing it would choose."""
        found = self.of(value)
        return (
            found.strides
            if isinstance(found, Strided)
            else dense_strides(found.formula.shape, found.order)
        )

    def narrowed(self) -> set[relax.Expr]:
        """The values that are in memory in a narrower type than the graph gives them."""
        return {
            value
            for value, found in self._values.items()
            if isinstance(found, Strided) and found.buffer.ty.dtype != value.ty.dtype
        }

    def put(self, var: relax.Var, value: Strided | Deferred) -> None:
        self._values[var] = value
        self._undefined.add(var)

    def define(self, var: relax.Var) -> None:
        """Bind the variable itself, in the model's own layout, for a node that is not ours."""
        if var in self._undefined:
            self._undefined.remove(var)
            order = plain_order(self.shape(var))
            buffer = self.stored(var, order).buffer
            if buffer.ty.dtype != var.ty.dtype:
                buffer = self._copy(var, order).buffer
            is_alike = self.calls.parameter(buffer) == self.calls.parameter(var)
            self.calls.bind(var, buffer if is_alike else relax.op.reshape(buffer, var.ty.shape))

    def defer(self, var: relax.Var, formula: Formula, must_wait: bool = False) -> None:
        """With `must_wait` it stays a formula however long it is, for its reader to compute."""
        if formula.is_view and isinstance(source := self.of(formula.inputs[0]), Strided):
            return self.put(var, source.viewed(formula.shape, formula.view_index))
        is_free = self.precisions.is_free_cast(formula)
        if is_free and isinstance(source := self.of(formula.inputs[0]), Strided):
            return self.put(var, source)
        waiting = [found for x in formula.inputs if isinstance(found := self.of(x), Deferred)]
        count = len(formula.terms) + sum(found.term_count for found in waiting)
        self.put(var, Deferred(formula, self._order_for(formula), count))
        if count <= MAX_DEFERRED_TERMS or must_wait or self._awaits_matmul(var):
            return
        moves, before = self.moves_before(var)
        grows = size_hint(product(formula.shape)) > size_hint(product(self.shape(before)))
        if moves and grows and isinstance(self.of(before), Deferred):
            self.stored(before)  # It is smaller, and the repeats may never need storing.
            count = sum(len(each.terms) for _, each in moves)
            return self.put(var, Deferred(formula, self._order_for(formula), count))
        self.stored(var)

    def moves_before(self, var: relax.Expr) -> tuple[list[tuple[relax.Var, Formula]], relax.Expr]:
        """The waiting formulas that only move or scale it, the last first, and their source."""
        moves = []
        while isinstance(found := self.of(var), Deferred):
            if (read := found.formula.moved_read) is None:
                break
            moves.append((var, found.formula))
            var = found.formula.inputs[read.source]
        return moves, var

    def _awaits_matmul(self, var: relax.Var) -> bool:
        """Whether it lies between the two matmuls of an attention, which must stay together."""
        kinds = [found.formula.kind for found in self.waiting_for(var).values()]
        return "matmul" in kinds[:MAX_AFTER_MATMUL] and "matmul" not in kinds[MAX_AFTER_MATMUL:]

    def reshape(self, var: relax.Var, source: relax.Expr, shape: Shape) -> None:
        before, found = self.shape(source), self.of(source)
        if isinstance(found, Deferred) and (index := index_before_split(before, shape)) is not None:
            return self.defer(var, view_formula(source, shape, index))
        stays = reshaped_strides(before, self._strides(source), shape) is not None
        result = self.stored(source).reshaped(shape) if stays else None
        order = order_for_merging(before, self._strides(source), shape)
        result = result or self.stored(source, order).reshaped(shape)
        assert result is not None
        self.put(var, result)

    def _order_for(self, formula: Formula) -> Order:
        """The layout of the input that the formula reads most of."""

        def weight(value: relax.Expr) -> tuple[bool, int]:
            shape = self.shape(value)
            return order_by(self._strides(value)) != plain_order(shape), size_hint(product(shape))

        if formula.kind == "concat":
            return order_by(self._strides(max(formula.inputs, key=weight)))
        if formula.kind == "matmul" or not formula.reads:
            return plain_order(formula.shape)
        read = max(formula.reads, key=lambda r: (len(r.axes), weight(formula.inputs[r.source])))
        pairs = list(zip(read.index, self._strides(formula.inputs[read.source]), strict=True))
        steps = (
            max(
                (abs(size_hint(stride, least=2)) for i, stride in pairs if own in axes_of(i)),
                default=0,
            )
            for own in own_axes(formula.shape)
        )
        return order_by(list(steps))

    def stored(self, value: relax.Expr, order: Order | None = None) -> Strided:
        """The value in memory: dense in this order if one is given."""
        while isinstance(found := self.of(value), Deferred):
            try:
                self._values[value] = self._computed(value, found, order)
            except NeedsMemory as need:
                self.stored(need.var)
        if order is None or found.is_dense(order):
            return found
        if (value, order) not in self._copies:
            self._copies[value, order] = self._copy(value, order)
        return self._copies[value, order]

    def _copy(self, value: relax.Expr, order: Order) -> Strided:
        copy = view_formula(value, self.shape(value), own_axes(self.shape(value)))
        return self._kernel(value, copy, order, may_broadcast=False)

    def _computed(self, var: relax.Var, waiting: Deferred, order: Order | None) -> Strided:
        formula = waiting.formula
        if formula.kind == "concat":
            return self._concatenated(var, formula, order or waiting.order)
        if formula.kind == "matmul":
            with self.calls.declines.catching(var, "computed as a fused reduction"):
                return self._lower_matmul(self, var, order or waiting.order)
        # An attention can clear rows itself, and some targets' matmuls can scale.
        if formula.blanked_rows or (formula.exact_scale and self.calls.library.scales_matmuls):
            with contextlib.suppress(Declined):
                return self._lower_matmul(self, var, order or waiting.order)
        if formula.is_view:
            source, index = formula.inputs[0], formula.view_index
            own = own_axes(formula.shape)
            keeps_all = product(self.shape(source)) == product(formula.shape)
            is_transpose = keeps_all and set(index) - {0} == set(own) - {0}
            if order and is_transpose and source in self.private_to(var):
                moved = [index.index(own[d]) for d in order if own[d] != 0]
                units = [d for d, i in enumerate(index) if i == 0]
                return self.stored(source, (*units, *moved)).viewed(formula.shape, index)
            if order is None or source not in self.private_to(var):
                return self.stored(source).viewed(formula.shape, index)
        return self._kernel(var, formula, order or waiting.order, may_broadcast=order is None)

    def waiting_for(self, var: relax.Var) -> dict[relax.Var, Deferred]:
        """The deferred values that it is computed from, each before those that it reads."""
        found: dict[relax.Var, Deferred] = {}
        pending = [var]
        for each in pending:
            if each not in found and isinstance(value := self.of(each), Deferred):
                found[each] = value
                pending += value.formula.inputs
        return dict(sorted(found.items(), key=lambda item: -self._graph.position(item[0])))

    def private_to(self, var: relax.Var) -> set[relax.Var]:
        """The value itself, and the deferred values that nothing else needs."""
        private = {var}
        for each in self.waiting_for(var):
            if all(user.var in private for user in self._graph.users[each]):
                private.add(each)
        return private

    def inliner(self, var: relax.Var) -> Inliner:
        return Inliner(self.of, self.private_to(var))

    def computed_by(self, inliner: Inliner, *others: relax.Expr) -> list[relax.Var]:
        return sorted({*inliner.inlined, *others}, key=self._graph.position)

    def _kernel(
        self, var: relax.Expr, formula: Formula, order: Order, may_broadcast: bool
    ) -> Strided:
        inliner, axes = self.inliner(var), own_axes(formula.shape)
        value = inliner.formula(formula, axes, _loops(axes, order))
        # Along an axis that it does not depend on, such as a mask's, one element is enough.
        kept = tuple(
            1 if may_broadcast and own not in axes_of(value) else size
            for own, size in zip(axes, formula.shape, strict=True)
        )
        whole = Strided.dense(var, kept, order)
        stage = _stage(own_axes(kept), order, whole, value)
        buffer = self._call(inliner, [stage], var, whole, order)
        return Strided(buffer, formula.shape, whole.strides, is_whole=kept == formula.shape)

    def _call(
        self,
        inliner: Inliner,
        stages: list[Stage],
        var: relax.Expr,
        whole: Strided,
        order: Order,
        into: relax.Var | None = None,
    ) -> relax.Var:
        result = Parameter(self.precisions.stored_type(var), tuple(whole.shape[d] for d in order))
        parameters = (
            *map(self.calls.parameter, inliner.buffers),
            self.calls.parameter(into) if into is not None else result,
        )
        task = FormulaTask(parameters, tuple(stages))
        return self.calls.call(task, inliner.buffers, self.computed_by(inliner, var), into)

    def _parts(self, formula: Formula, whole: Strided) -> Iterator[Strided]:
        offset: Value = 0
        for part in formula.inputs:
            shape = self.calls.parameter(part).shape
            strides = tuple(0 if n == 1 else s for n, s in zip(shape, whole.strides, strict=True))
            yield Strided(whole.buffer, shape, strides, offset, is_whole=False)
            offset += shape[formula.joined_axis] * whole.strides[formula.joined_axis]

    def _concatenated(self, var: relax.Var, formula: Formula, order: Order) -> Strided:
        begun = self._concatenations.get(var)
        whole = begun.whole if begun else Strided.dense(var, formula.shape, order)
        inliner, order, stages = self.inliner(var), order_by(whole.strides) if begun else order, []
        for position, place in enumerate(self._parts(formula, whole)):
            if not begun or position not in begun.filled:
                axes = own_axes(place.shape)
                value = inliner.element(formula.inputs[position], axes, _loops(axes, order))
                stages.append(_stage(axes, order, place, value))
        if not stages:
            return whole
        buffer = self._call(inliner, stages, var, whole, order, whole.buffer if begun else None)
        return dataclasses.replace(whole, buffer=buffer)

    def write_part(
        self,
        var: relax.Var,
        joined: relax.Var,
        formula: Formula,
        order: Order,
        write: Callable[[Strided, Parameter, relax.Var | None], relax.Var],
    ) -> None:
        """Have `var` written straight into its place in the concatenation `joined`."""
        begun, position = (
            self._concatenations.get(joined),
            [x.same_as(var) for x in formula.inputs].index(True),
        )
        state = begun or _Concatenation(Strided.dense(joined, formula.shape, order), set())
        place = list(self._parts(formula, state.whole))[position]
        new = Parameter(self.precisions.stored_type(joined), tuple(formula.shape[d] for d in order))
        buffer = write(
            place,
            self.calls.parameter(place.buffer) if begun else new,
            place.buffer if begun else None,
        )
        state.whole = dataclasses.replace(state.whole, buffer=buffer)
        state.filled.add(position)
        self._concatenations[joined] = state
        self.put(var, dataclasses.replace(place, buffer=buffer))


def _loops(axes: tuple[Axis | int, ...], order: Order) -> tuple[Axis, ...]:
    return moving(axes[dimension] for dimension in order)


def _stage(axes: tuple[Axis | int, ...], order: Order, place: Strided, value: Value) -> Stage:
    loops, value, address = with_axes_joined(_loops(axes, order), value, place.address(axes))
    return Stage(loops, address, value)
