"""Evaluate terms for a few neighbouring positions in one thread, so that its accesses are wide.

TVM's CUDA code gets vectors of bools wrong. So a term that varies is a tuple of scalars here.
"""

from typing import Any, Self

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers
from targets.cuda.primitives.addressing import common_factor
from targets.ir.dtypes import BYTE_TYPES, FP32
from targets.ir.expressions import Buffer, Expr
from targets.ir.indexing import split, stride_along
from targets.ir.terms import Axis, Branch, Load, Reduce, Term, Value, dtype_of
from targets.tir.arithmetic import Cell
from targets.tir.evaluation import Evaluator, accumulate, as_index

# One scalar, or a tuple with one for each lane. `varies` tells which.
Lanes = Any


def is_aligned(address: Value, along: Axis, count: int) -> bool:
    """Whether one access reaches `count` positions, from any multiple of that on."""
    rest = split(address, along)[1]
    return stride_along(address, along) == 1 and common_factor(count, rest, along.extent) == count


class LaneEvaluator(Evaluator):
    count = 1

    def spread(self, along: Axis, start: Expr, count: int) -> Self:
        """For `count` positions from `start` on, which is a multiple of it."""
        inner = self.at({along: start})
        if count > 1:
            inner._along, inner._start, inner.count = along, as_index(start), count
            positions: Lanes = tuple(inner._start + lane for lane in range(count))
            inner._known[along] = positions
        return inner

    def each(self, term: Value) -> tuple[Expr, ...]:
        lanes = self.lanes_of(term)
        return lanes if self.varies(term) else lanes * self.count

    def lanes_of(self, term: Value) -> tuple[Expr, ...]:
        """Just one, if it does not vary."""
        value: Lanes = self.value(term)
        return value if self.varies(term) else (value,)

    def store(self, buffer: Buffer, address: Value, value: Value) -> None:
        if not self.varies(address):
            return super().store(buffer, address, value)
        if (place := self._wide(buffer, address, dtype_of(value))) is None:
            for lane in range(self.count):
                self._alone(lane, address, value).store(buffer, address, value)
            return
        values = registers(self.count, dtype_of(value))
        for lane, each in enumerate(self.each(value)):
            T.buffer_store(values, each, [lane])
        call(named("store", self.count, True), place, pointer(values))

    def _wide(self, buffer: Buffer, address: Value, dtype: str) -> Expr | None:
        """A pointer for one access, or None."""
        assert self._along is not None
        if dtype not in (FP32.dtype, *BYTE_TYPES) or not is_aligned(
            address, self._along, self.count
        ):
            return None
        return pointer(buffer, self.value(split(address, self._along)[1]) + self._start)

    def _alone(self, lane: int, *terms: Value) -> Evaluator:
        """An evaluator of scalars that knows these terms in one lane."""
        known = {term: self.each(term)[lane] for term in terms if isinstance(term, Term)}
        return Evaluator(self.scalars, self.buffers).with_bindings(known)

    def _computed(self, term: Term) -> Lanes:
        if isinstance(term, Reduce):
            return self.reduce(term)
        if not self.varies(term):
            return super()._computed(term)
        if isinstance(term, Branch):
            return self._branch_lanes(term)
        if isinstance(term, Load):
            buffer = self.buffers[term.parameter]
            if (place := self._wide(buffer, term.address, term.dtype)) is not None:
                values = registers(self.count, term.dtype)
                load = named(
                    "load_bytes" if term.dtype in BYTE_TYPES else "load_floats", self.count
                )
                call(load, pointer(values), place, True)
                return tuple(values[lane] for lane in range(self.count))
        return tuple(self._alone(lane, *term.operands).value(term) for lane in range(self.count))

    def _branch_lanes(self, term: Branch) -> tuple[Expr, ...]:
        """The lanes agree on the condition."""
        choices, is_bool = (term.if_true, term.if_false), term.dtype == "bool"
        cells = [self.scalars.cell("int8" if is_bool else term.dtype) for _ in range(self.count)]
        one, zero = (tirx.const(n, "int8") for n in (1, 0))
        with T.If(self.value(term.condition)):
            for branch, choice in zip((T.Then, T.Else), choices, strict=True):
                with branch():
                    for cell, value in zip(cells, self.with_bindings({}).each(choice), strict=True):
                        cell.set(tirx.Select(value, one, zero) if is_bool else value)
        return tuple(tirx.NE(cell.get(), zero) if is_bool else cell.get() for cell in cells)

    def totals_for(self, reduction: Reduce) -> list[Cell]:
        start = self.value(reduction.init)
        lanes = self.count if self.varies(reduction) else 1
        totals = [self.scalars.cell(reduction.dtype) for _ in range(lanes)]
        for total in totals:
            total.set(start)
        return totals

    def add_to(self, totals: list[Cell], reduction: Reduce) -> None:
        """One step. Lanes that run along the reduction itself share a total."""
        body = reduction.body
        values = self.each(body) if len(totals) > 1 else self.lanes_of(body)
        for lane, value in enumerate(values):
            accumulate(totals[lane % len(totals)], reduction, value)

    def result_of(self, totals: list[Cell]) -> Lanes:
        return tuple(total.get() for total in totals) if len(totals) > 1 else totals[0].get()

    def reduce(self, term: Reduce) -> Expr:
        totals = self.totals_for(term)
        self.loop_over(term.over, term.body, lambda inner: inner.add_to(totals, term))
        return self.result_of(totals)
