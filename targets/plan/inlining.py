"""Put formulas inside each other, until what is left reads only tensors that are in memory."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import relax

from targets.ir.formula_task import with_axes_joined
from targets.ir.indexing import iterations, own_axes, product, size_hint
from targets.ir.strided import Order, Strided
from targets.ir.terms import (
    Axis,
    Binary,
    Element,
    Load,
    Op,
    Reduce,
    Select,
    Term,
    Value,
    axes_of,
    reduce,
)
from targets.ir.traversal import rebuilt
from targets.plan.formulas import Formula

# A reduction that leaves fewer rows than this cannot share its kernel's threads.
MIN_ROWS = 4
MIN_WORK_FOR_THREADS = 1 << 16

# Names a loop over the equal parts of a concatenation. The next loop is within a part.
PARTS = "parts"

Loops = tuple[Axis, ...]


@dataclass(frozen=True)
class Deferred:
    """A value that no kernel has computed yet. `order` is the layout that it would get."""

    formula: Formula
    order: Order
    # The terms in its formula, and in those of its deferred inputs.
    term_count: int


class NeedsMemory(Exception):
    """This value must be stored before the kernel can be built."""

    def __init__(self, var: relax.Var) -> None:
        self.var = var


class Misread(Exception):
    """A value that the kernel itself supplies is read at another position."""


class Inliner:
    """Builds the terms of one kernel. `private` are the deferred values that only it needs.

    `supplied` holds, for a value that the kernel computes itself, its index and its term.
    """

    def __init__(
        self, lookup: Callable[[relax.Expr], Strided | Deferred], private: set[relax.Var]
    ) -> None:
        self._lookup, self._private = lookup, private
        self.supplied: Mapping[relax.Var, tuple[tuple[Value, ...], Term]] = {}
        self.buffers: dict[relax.Expr, int] = {}
        self.inlined = Counter[relax.Var]()
        self._elements: dict[tuple[relax.Expr, tuple[Value, ...]], Value] = {}
        self._axis_count = 0

    def parameter(self, buffer: relax.Expr) -> int:
        return self.buffers.setdefault(buffer, len(self.buffers))

    def element(self, value: relax.Expr, index: tuple[Value, ...], loops: Loops) -> Value:
        """`loops` are those around the read, outermost first."""
        if value in self.supplied:
            if index != self.supplied[value][0]:
                raise Misread
            return self.supplied[value][1]
        if isinstance(found := self._lookup(value), Strided):
            dtype = str(value.ty.dtype)
            return Load(dtype, self.parameter(found.buffer), found.address(index))
        if value in self._private and (parts := self._of_parts(value, found.formula, index, loops)):
            return parts
        if (value, index) not in self._elements:
            self.inlined[value] += 1
            if not self._is_worth_inlining(value, found.formula, index, loops):
                raise NeedsMemory(value)
            self._elements[value, index] = self.formula(found.formula, index, loops)
        return self._elements[value, index]

    def _of_parts(
        self, var: relax.Var, formula: Formula, index: tuple[Value, ...], loops: Loops
    ) -> Term | None:
        """An element of a concatenation of equal parts, if there is a loop over them."""
        if formula.kind != "concat" or len(loops) < 2 or loops[-2].name != PARTS:
            return None
        (*outer, part, within), axis = loops, formula.joined_axis
        shapes = (self._lookup(x) for x in formula.inputs)
        lengths = {(x if isinstance(x, Strided) else x.formula).shape[axis] for x in shapes}
        if lengths != {within.extent} or part.extent != len(formula.inputs):
            return None
        if index[axis] is not part * within.extent + within:
            return None
        self.inlined[var] += 1
        inner = (*index[:axis], within, *index[axis + 1 :])
        *others, result = (self.element(x, inner, (*outer, within)) for x in formula.inputs)
        for number, value in reversed([*enumerate(others)]):
            result = Select(formula.dtype, Binary(Op.EQUAL, "bool", part, number), value, result)
        assert isinstance(result, Term)
        return result

    def _is_worth_inlining(
        self, var: relax.Var, formula: Formula, index: tuple[Value, ...], loops: Loops
    ) -> bool:
        if formula.is_view or formula.is_cast or formula.is_dequantization:
            return True
        if var not in self._private or formula.kind in ("concat", "matmul"):
            return False
        if self.inlined[var] > (1 if formula.reduces else 2 if formula.is_slow else 3):
            return False
        # A term is computed in the outermost loop that it can be.
        needed = _needed(loops, frozenset().union(*map(axes_of, index)))
        count, rows = (
            size_hint(product(formula.shape), least=2),
            math.prod(size_hint(a.extent, least=2) for a in needed),
        )
        is_narrow = iterations(needed) < MIN_ROWS and iterations(loops) >= MIN_WORK_FOR_THREADS
        return rows <= count and not (formula.reduces and is_narrow)

    def index_of_read(self, formula: Formula, index: Sequence[Value]) -> tuple[Value, ...]:
        """Where a formula that only moves elements reads the one at this index."""
        assert formula.moved_read is not None
        parts = (replace(formula, body=part) for part in formula.moved_read.index)
        return tuple(self.formula(part, index, ()) for part in parts)

    def formula(self, formula: Formula, index: Sequence[Value], loops: Loops) -> Value:
        pairs = zip(own_axes(formula.shape), index, strict=True)
        done: dict[Term, Value] = {own: i for own, i in pairs if isinstance(own, Axis)}

        def convert(value: Value, loops: Loops) -> Value:
            if not isinstance(value, Term):
                return value
            if value not in done:
                done[value] = (
                    reduced(value, loops) if isinstance(value, Reduce) else other(value, loops)
                )
            return done[value]

        def other(term: Term, loops: Loops) -> Value:
            result = rebuilt(term, lambda operand: convert(operand, loops))
            if not isinstance(term, Element):
                return result
            assert isinstance(result, Element)
            return self.element(formula.inputs[result.source], result.index, loops)

        def reduced(term: Reduce, loops: Loops) -> Value:
            outer = _needed(loops, frozenset().union(*(axes_of(done[a]) for a in term.axes)))
            fresh: list[Axis] = []
            for step in term.over:
                self._axis_count += 1
                if step.extent == 1:
                    done[step] = 0
                else:
                    fresh.append(Axis(("step", self._axis_count), step.extent))
                    done[step] = fresh[-1]
            over, body, _ = with_axes_joined(fresh, convert(term.body, (*outer, *fresh)))
            return reduce(term.op, term.init, over, body) if over else body

        return convert(formula.body, loops)


def _needed(loops: Loops, axes: frozenset[Axis]) -> Loops:
    """The loops from the outermost one down to the last of these axes."""
    return loops[: max((i + 1 for i, each in enumerate(loops) if each in axes), default=0)]
