"""Matrices in flat buffers, and the packed panels that the micro-kernel multiplies them by."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm.tirx.script import builder as T

from targets.cpu.instructions import CpuInstruction
from targets.cpu.primitives.microkernel import (
    MAX_ROWS,
    MAX_VECTORS,
    RegisterTile,
    multiply_tile,
)
from targets.cpu.primitives.pairs import (
    Address,
    in_even_rows,
    in_pairs,
    interleave,
    interleaved,
    word_at,
)
from targets.cpu.primitives.vectors import CACHE_LINE_FLOATS, Vectors, prefetch, unpacked, viewed_as
from targets.ir.dtypes import BF16, FP32, INT16, DType
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.indexing import MAX_ELEMENTS, product, size_hint
from targets.ir.matmul_tasks import AttentionTask, MatmulTask, Matrix
from targets.ir.rounding import ceil_div, round_up
from targets.ir.terms import Size
from targets.tir.evaluation import Evaluator, as_index
from targets.tir.intrinsics import from_stored, to_stored
from targets.tir.loops import either, let
from targets.tir.scalars import smaller

MAX_PANEL_WIDTH = 16 * MAX_VECTORS


@dataclass(frozen=True)
class Block:
    """A matrix in a flat buffer. Its strides are numbers or expressions."""

    buffer: Buffer
    start: Expr
    row_stride: Expr
    column_stride: Expr

    @staticmethod
    def of(matrix: Matrix, evaluator: Evaluator, row: Expr = 0, column: Expr = 0) -> "Block":
        down, across = in_kernel(matrix.row_stride), in_kernel(matrix.column_stride)
        start = let(evaluator.value(matrix.start) + row * down + column * across)
        return Block(evaluator.buffers[matrix.parameter], start, down, across)

    def at(self, row: Expr, column: Expr) -> Expr:
        return self.start + row * self.row_stride + column * self.column_stride

    def moved(self, rows: Expr) -> "Block":
        """The matrix that starts this many rows further down."""
        return Block(self.buffer, self.at(rows, 0), self.row_stride, self.column_stride)

    def floats(self, vectors: Vectors, row: Expr, column: Expr) -> Expr:
        """A vector of float32 from a dense row, which may be of halves."""
        return from_stored(vectors.load(self.buffer, self.at(row, column)), FP32.dtype)

    def prefetch(self, row: Expr, first: Expr, count: int) -> None:
        """Ask for these columns of a dense row, which need not exist."""
        for column in range(0, count, CACHE_LINE_FLOATS * 32 // self.buffer.dtype.bits):
            prefetch(self.buffer, self.at(row, first + column))

    @property
    def transposed(self) -> "Block":
        return Block(self.buffer, self.start, self.column_stride, self.row_stride)

    @property
    def has_dense_columns(self) -> bool:
        return isinstance(self.row_stride, int) and self.row_stride == 1

    @property
    def has_dense_rows(self) -> bool:
        return isinstance(self.column_stride, int) and self.column_stride == 1

    def as_pairs(self) -> "Block":
        """Dense rows of 16-bit elements, as half as many words."""
        return Block(viewed_as("int32", self.buffer), self.start // 2, self.row_stride // 2, 1)


class Panels:
    """Scratch matrices that are one register tile wide."""

    def __init__(self, tile: RegisterTile, instruction: CpuInstruction) -> None:
        self.tile, self._instruction = tile, instruction
        self.is_bf16 = instruction.operand == BF16
        self.vectors, self.width = Vectors(instruction.columns), tile.vectors * instruction.columns

    def new(self, rows: Expr, dtype: DType | None = None) -> Block:
        # With room for the last tile's spare rows.
        size, dtype = (rows + MAX_ROWS) * self.width, dtype or self._instruction.accumulator
        return Block(T.alloc_buffer((size,), dtype), 0, self.width, 1)

    def as_factor(self, panel: Block, rows: Expr) -> Block:
        """A panel of floats as `multiply` takes it. In bfloat16 it is a copy, in pairs of rows."""
        if not self.is_bf16:
            return panel
        pairs = interleaved(panel.buffer, panel.at, rows, self.width, self.vectors.lanes)
        return Block(pairs, 0, self.width, 1)

    def factor_beside(self, panel: Block, rows: Expr) -> Block:
        """Room for `store_factor` to put values that are computed from the panel's own."""
        if not self.is_bf16:
            return panel
        return self.new(rows, BF16.dtype)

    def store_factor(self, factor: Block, row: Expr, column: int, values: Sequence[Expr]) -> None:
        """A vector for each of an even number of rows, from an even one on."""
        if not self.is_bf16:
            for i, value in enumerate(values):
                self.vectors.store(factor.buffer, factor.at(row + i, column), value)
            return
        halves = [T.bind(to_stored(self.vectors.materialize(x), BF16.dtype)) for x in values]
        for i in range(0, len(halves), 2):
            at, both = factor.at(row + i, 2 * column), in_pairs(*halves[i : i + 2])
            Vectors(2 * self.vectors.lanes).store(factor.buffer, at, both)

    def copy(self, source: Block, target: Block, rows: Expr, columns: Expr, fills: bool) -> None:
        """Into a panel if it `fills` one, with the last column repeated; else out of one."""

        def by_vectors() -> None:
            with T.serial(rows) as row:
                for column in range(0, self.width, self.vectors.lanes):
                    value = unpacked(self.vectors.load(source.buffer, source.at(row, column)))
                    self.vectors.store(target.buffer, target.at(row, column), value)

        def by_elements() -> None:
            with T.serial(self.width if fills else columns) as column, T.serial(rows) as row:
                value = unpacked(source.buffer[source.at(row, smaller(column, columns - 1))])
                Vectors(1).store(target.buffer, target.at(row, column), value)

        def by_squares() -> None:
            lanes, last = self.vectors.lanes, columns - 1
            count = self.tile.vectors if fills else ceil_div(columns, lanes)
            with T.serial(count) as across, T.serial(rows // lanes) as down:
                top, left = down * lanes, across * lanes
                # A column beyond the last stands for the last.
                by_row = [(top + i, left) for i in range(lanes)]
                by_column = [(top, smaller(left + i, last)) for i in range(lanes)]
                reads, writes = (by_column, by_row) if fills else (by_row, by_column)
                loaded = (self.vectors.load(source.buffer, source.at(*at)) for at in reads)
                square = [T.bind(unpacked(value)) for value in loaded]
                for at, value in reversed(
                    list(zip(writes, self.vectors.transposed(square), strict=True))
                ):
                    self.vectors.store(target.buffer, target.at(*at), value)

        outside = source if fills else target
        if outside.has_dense_columns and isinstance(rows, int) and rows % self.vectors.lanes == 0:
            return by_squares()
        is_dense = source.has_dense_rows and target.has_dense_rows
        either(is_dense and columns >= self.width, by_vectors, by_elements)

    def of_pairs(self, source: Block, rows: Expr, columns: Expr) -> Block:
        """A panel whose words each hold the 16-bit integers of two neighbouring rows."""
        halves = T.alloc_buffer((round_up(rows, 2) * self.width,), INT16.dtype)

        def repeating_the_last(row: Expr, column: Expr) -> Expr:
            return source.at(row, smaller(column, columns - 1))

        def fill(at: Address, lanes: int) -> Callable[[], None]:
            return lambda: interleave(source.buffer, at, halves, rows, self.width, lanes)

        is_whole = source.has_dense_rows and columns >= self.width
        either(is_whole, fill(source.at, self.vectors.lanes), fill(repeating_the_last, 1))
        return Block(viewed_as("int32", halves), 0, self.width, 1)

    def gathered(self, source: Block, rows: Expr, columns: Expr) -> Block:
        """With its rows side by side. A head's rows lie far apart, and would crowd the caches."""
        lanes = self.vectors.lanes
        if not source.has_dense_rows or not isinstance(columns, int) or columns % lanes:
            return source
        target = Block(T.alloc_buffer((rows * columns,), str(source.buffer.dtype)), 0, columns, 1)
        with T.serial(rows) as row, T.serial(columns // lanes) as v:
            value = self.vectors.load(source.buffer, source.at(row, v * lanes))
            self.vectors.store(target.buffer, target.at(row, v * lanes), value)
        return target

    def multiply(
        self,
        left: Block,
        rows: Expr,
        depth: Expr,
        factor: Block,
        result: Block,
        kept: Sequence[Expr] = (),
        each_row: Callable[[Expr], None] = lambda _: None,
        scales: Sequence[Expr] = (),
    ) -> None:
        """`kept` has a factor for each vector of columns, for what the result held before.

        `scales` has one for the product. `each_row` may add prefetches.
        """
        tile, lanes, right = self.tile, self.vectors.lanes, factor.buffer
        if self.is_bf16:
            left, right = self._left_in_pairs(left, rows, depth), viewed_as("int32", right)
            depth = ceil_div(depth, 2)
        with T.serial(ceil_div(rows, tile.rows)) as block:
            first = block * tile.rows
            for row in range(tile.rows):
                each_row(first + row)
            starts = [let(left.at(smaller(first + row, rows - 1), 0)) for row in range(tile.rows)]

            def input_at(row: int, _run: Expr, step: Expr) -> Expr:
                at = starts[row] + step * left.column_stride
                return word_at(left.buffer, at) if self.is_bf16 else unpacked(left.buffer[at])

            sums = multiply_tile(self._instruction, tile, (1, depth), input_at, right, 0)
            for row, row_sums in enumerate(sums):
                for v, value in enumerate(row_sums):
                    at = result.at(first + row, v * lanes)
                    value = value * scales[v] if scales else value
                    value = (
                        self.vectors.load(result.buffer, at) * kept[v] + value if kept else value
                    )
                    self.vectors.store(result.buffer, at, value)

    def _left_in_pairs(self, left: Block, rows: Expr, depth: Expr) -> Block:
        """In bfloat16, with a column for each pair. A pair's two elements lie side by side."""
        is_even = isinstance(depth, int) and depth % 2 == 0
        if left.has_dense_rows and is_even and str(left.buffer.dtype) == BF16.dtype:
            return Block(left.buffer, left.start, left.row_stride, 2)
        source, at = left.buffer, left.transposed.at
        if left.has_dense_columns:
            return Block(interleaved(source, at, depth, rows, self._lanes_in(rows)), 0, 2, 2 * rows)
        lanes = self._lanes_in(depth) if left.has_dense_rows else 1
        return Block(in_even_rows(source, at, depth, rows, lanes), 0, 2 * ceil_div(depth, 2), 2)

    def _lanes_in(self, length: Expr) -> int:
        return math.gcd(length, self.vectors.lanes) if isinstance(length, int) else 1


def planned(size: Size) -> int:
    return size_hint(size, least=64)


def loop_extents(task: MatmulTask | AttentionTask, *sizes: Size) -> list[Expr]:
    """Loops count in their extent's type. That is 32 bits, unless an offset could overflow."""
    largest = max(size_hint(product(parameter.shape)) for parameter in task.parameters)
    is_wide = max(largest, MAX_PANEL_WIDTH * max(map(size_hint, sizes))) > MAX_ELEMENTS
    return [as_index(in_kernel(size)) if is_wide else in_kernel(size) for size in sizes]
