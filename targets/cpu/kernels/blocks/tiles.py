"""The inner loop: a register tile's products over one span, scaled and added to its totals."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.blocks.activations import Activations
from targets.cpu.kernels.blocks.panels import FilterVector
from targets.cpu.kernels.blocks.products import NARROW_STEPS
from targets.cpu.kernels.blocks.spans import in_runs
from targets.cpu.primitives.vectors import Vectors
from targets.ir.expressions import Buffer, Expr, type_of
from targets.tir.arithmetic import Cell
from targets.tir.loops import let

# Unrolled, a larger tile of integers would be summed one register after the other, and spill.
_MOST_UNROLLED = 2


@dataclass(frozen=True)
class Codes:
    """A span's codes, in groups of this many `steps`. `read(group)` gives each step's vectors."""

    steps: int
    read: Callable[[Expr], Iterable[Sequence[Expr]]]


@dataclass(frozen=True)
class Totals:
    """A job's float sums, in memory. A tile's first is at `start`, and rows are `width` apart."""

    buffer: Buffer
    start: Expr
    width: int


class TileProducts:
    """The tile has `rows` of the activations, from number `first` on, and these `filters`."""

    def __init__(
        self,
        vectors: Vectors,
        activations: Activations,
        first: Expr,
        rows: int,
        filters: Sequence[FilterVector],
    ) -> None:
        self._vectors, self._activations, self._filters = vectors, activations, filters
        self._spans, self._product = activations.spans, activations.product
        self._records = rows * activations.digits
        self._first = let(first * (activations.digits * activations.record_words))

    def add_span(self, span: Expr, lines: int, codes: Codes, totals: Totals) -> None:
        """total += (sum(code * step) - zero * sum(step)) * the two scales"""
        vectors, activations, block = self._vectors, self._activations, self._spans.starts(span)[0]
        sums, is_float = self._sums(span, lines, codes), self._product.is_float
        scales = [each.scales(block) for each in self._filters]
        has_zeros = not is_float and self._spans.layout.format.zero_type is not None
        zeros = [each.zeros(block) for each in self._filters] if has_zeros else []
        for record, values in enumerate(sums):
            factors = scales
            if not is_float:
                scale, offset = map(vectors.splat, activations.header(self._start(record), span))
                offsets = [zero * offset for zero in zeros] or [offset] * len(values)
                floats = (tirx.Cast(f"float32x{vectors.lanes}", value) for value in values)
                values = [*map(operator.add, offsets, floats)]
                factors = [each * scale for each in scales]
            start = totals.start + record // activations.digits * totals.width
            for v, (value, factor) in enumerate(zip(values, factors, strict=True)):
                at = start + v * vectors.lanes
                vectors.store(totals.buffer, at, value * factor + vectors.load(totals.buffer, at))

    def add_weighted(self, span: Expr, lines: Expr, weights: Codes, totals: Totals) -> None:
        """For floats that are already scaled: any number of lines, from the start of this span."""
        vectors, sums, line_steps = self._vectors, self._cleared(), self._activations.line_steps
        first = let(span * (self._spans.lines * line_steps))
        with T.serial(lines * (line_steps // weights.steps)) as group:
            for step, factors in enumerate(weights.read(group)):
                self._step(sums, factors, first + group * weights.steps + step)
        for row, cells in enumerate(sums):
            for v, cell in enumerate(cells):
                at = totals.start + row * totals.width + v * vectors.lanes
                vectors.store(totals.buffer, at, cell.get() + vectors.load(totals.buffer, at))

    def _start(self, record: int) -> Expr:
        return self._first + record * self._activations.record_words

    def _cleared(self) -> list[list[Cell]]:
        dtype = self._product.dtype
        cells = [[self._vectors.cell(dtype) for _ in self._filters] for _ in range(self._records)]
        for cell in (cell for row in cells for cell in row):
            cell.set(self._vectors.constant(0, dtype))
        return cells

    def _sums(self, span: Expr, lines: int, codes: Codes) -> list[list[Expr]]:
        """A small tile has several chains of sums, which take the steps in turns."""
        product, line_steps = self._product, self._activations.line_steps
        size = self._records * len(self._filters)
        chains = [self._cleared() for _ in range(max(1, product.sums_in_flight // size))]
        groups, run_groups = lines * line_steps // codes.steps, max(1, NARROW_STEPS // codes.steps)
        is_unrolled = product.is_float or size <= _MOST_UNROLLED

        def add_group(sums: list[list[list[Cell]]], group: Expr, turn: int) -> None:
            first = span * (self._spans.lines * line_steps) + group * codes.steps
            for step, vectors in enumerate(codes.read(group)):
                self._step(sums[(turn * codes.steps + step) % len(sums)], vectors, first + step)

        def add_run(number: Expr, length: int) -> None:
            sums = [self._cleared()] if product.widened else chains
            if is_unrolled or length == 1:
                for i in range(length):
                    add_group(sums, number * run_groups + i, i)
            else:
                with T.serial(hidden_count(length)) as i:
                    add_group(sums, number * run_groups + i, 0)
            if product.widened:
                for wide_row, narrow_row in zip(chains[0], sums[0], strict=True):
                    for wide, narrow in zip(wide_row, narrow_row, strict=True):
                        wide.set(wide.get() + product.widened(narrow.get()))

        in_runs(groups, run_groups if is_unrolled or product.widened else groups, add_run)
        return [
            [
                functools.reduce(operator.add, map(Cell.get, cells))
                for cells in zip(*rows, strict=True)
            ]
            for rows in zip(*chains, strict=True)
        ]

    def _step(self, sums: list[list[Cell]], codes: Sequence[Expr], step: Expr) -> None:
        for record, cells in enumerate(sums):
            value = T.bind(self._vectors.splat(self._activations.step(self._start(record), step)))
            for cell, factor in zip(cells, codes, strict=True):
                total = self._product.multiply_add(factor, value, cell.get())
                cell.set(total if self._product.is_float else _in_order(total))


def _fenced(floats: Expr) -> Expr:
    """The same value, which LLVM's optimizer cannot see through."""
    return tirx.call_llvm_pure_intrin(type_of(floats), "llvm.arithmetic.fence", floats)


def _in_order(integers: Expr) -> Expr:
    """LLVM would regroup a chain of integer sums, and run out of registers."""
    floats = tirx.reinterpret(type_of(integers).replace("int", "float"), integers)
    return tirx.reinterpret(type_of(integers), _fenced(floats))


def hidden_count(count: int) -> Expr:
    """A loop of this many iterations is not unrolled."""
    return tirx.max(tirx.Cast("int32", _fenced(T.float32(count))), 1) if count > 1 else count
