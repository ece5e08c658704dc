"""Store a block's sums so that neighbouring threads store neighbours.

A thread does so from its registers where it can. Otherwise the sums pass through shared memory.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers, synchronize
from targets.cuda.gemm.loading import Source, shared_view
from targets.cuda.instructions import FRAGMENT
from targets.cuda.primitives.addressing import common_factor
from targets.cuda.primitives.results import Access, Results
from targets.cuda.spec import WARP
from targets.cuda.tiling.gemm import (
    OPERAND_REGISTERS,
    BlockShape,
    Tiling,
)
from targets.ir.conv_task import epilogue_sum
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.indexing import MAX_ELEMENTS
from targets.ir.matmul_tasks import Matrix
from targets.ir.rounding import ceil_div
from targets.ir.terms import Size
from targets.tir.evaluation import as_index
from targets.tir.loops import let, when
from targets.tir.scalars import all_of

# A thread that read more sums at once would meet its neighbours in the banks.
COLUMNS_AT_ONCE = 4
SLOTS = 4


@dataclass(frozen=True)
class Destination:
    """`results` takes the most columns to finish at once, and the number of slots.

    `row` tells where a row of the tile goes, in the form that the results take, and if it does.
    The tile starts at `first_column`. Columns from `limit` on, if there is one, are dropped.
    """

    results: Callable[[int, int], Results]
    row: Callable[[Expr], tuple[Any, Expr]]
    first_column: Expr
    limit: Expr | None
    along_rows: bool = False


def strides_in(matrix: Matrix, buffer: Buffer) -> tuple[Expr, Expr]:
    """Of 64 bits, unless the buffer is known to be small enough for addresses of 32."""
    size, strides = buffer.shape[0], (in_kernel(matrix.row_stride), in_kernel(matrix.column_stride))
    if isinstance(size, tirx.IntImm) and int(size) <= MAX_ELEMENTS:
        return strides
    return as_index(strides[0]), as_index(strides[1])


def run_in(matrix: Matrix, columns: Size, most: int) -> int:
    """How many columns one access reaches, or 0 if they are no neighbours."""
    is_last = matrix.column_stride == 1
    return common_factor(most, columns, matrix.start, matrix.row_stride) if is_last else 0


def matrix_results(
    matrix: Matrix, buffer: Buffer, start: Expr, columns: Size, most: int, slots: int
) -> Results:
    count, (down, across) = max(run_in(matrix, columns, most), 1), strides_in(matrix, buffer)

    def address(row: Expr, column: Expr) -> Expr:
        return start + row * down + column * across

    return Results(
        epilogue_sum(FRAGMENT.accumulator), (), Access(buffer, address, count), count, slots
    )


def warp_corner(shape: BlockShape, thread: Expr) -> tuple[Expr, Expr]:
    """The first row and column of the tile that are this thread's warp's.

    Warps count down the tile first, since a warpgroup's must have the same columns.
    """
    warp = thread // WARP
    return (
        let(warp % shape.warps_down * shape.down * FRAGMENT.rows),
        let(warp // shape.warps_down * shape.across * FRAGMENT.columns),
    )


def write_sums(
    shape: BlockShape, sums: Buffer, memory: Buffer, thread: Expr, to: Destination
) -> None:
    """It takes over the shared memory."""
    results = to.results(1 if to.along_rows else COLUMNS_AT_ONCE, SLOTS)
    matrix, pitch = shared_view(memory, dtype := str(sums.dtype)), shape.pitch(to.along_rows)
    synchronize()
    lay_out = named("lay_out", shape.down, shape.across, pitch, to.along_rows)
    call(lay_out, pointer(matrix), pointer(sums), *warp_corner(shape, thread))
    synchronize()

    across = shape.columns // results.count
    turns = ceil_div(shape.rows * across, shape.threads)
    slots = min(results.slots, turns)

    def place(turn: Expr) -> tuple[Any, Expr, Expr, Expr, Expr]:
        item = turn * shape.threads + thread
        if to.along_rows:
            row, column = item % shape.rows, item // shape.rows
            within = column * pitch + row
        else:
            row, column = item // across, item % across * results.count
            within = row * pitch + column
        target, exists = to.row(let(row))
        column = let(to.first_column + column)
        is_item, has_column = item < shape.rows * across, to.limit is None or column < to.limit
        has_column = all_of(has_column, not to.along_rows or is_item)
        return target, column, within, all_of(is_item, exists), has_column

    with T.serial(ceil_div(turns, slots), unroll=False) as lot:
        with T.serial(slots, unroll=True) as slot:
            target, column, _, has_row, has_column = place(lot * slots + slot)
            results.fetch(slot, target, column, has_row, has_column)
        with T.serial(slots, unroll=True) as slot:
            target, column, within, *conditions = place(lot * slots + slot)
            with when(all_of(*conditions)):
                values = registers(results.count, dtype)
                load = named("fetch", results.count, results.count)
                call(load, pointer(values), pointer(matrix, within), 0, True)
                results.store(slot, target, column, values)


@dataclass(frozen=True)
class _SharedWriter:
    shape: BlockShape
    memory: Buffer
    thread: Expr
    to: Destination

    def arranged(self, right: Source) -> Source:
        return right

    def fetch_early(self) -> None:
        pass

    def write(self, sums: Buffer) -> None:
        write_sums(self.shape, sums, self.memory, self.thread, self.to)


@dataclass(frozen=True)
class _Interleaved:
    """A right matrix whose columns are dealt out over each `joined` fragments.

    A lane has two columns of each fragment. In this order, all its columns are neighbours.
    """

    source: Source
    joined: int

    @property
    def buffer(self) -> Buffer:
        return self.source.buffer

    @property
    def stride(self) -> Expr:
        return self.source.stride

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        span = self.joined * FRAGMENT.columns
        fragment, lane = row % span // FRAGMENT.columns, row % FRAGMENT.columns // 2
        column = row // span * span + (lane * self.joined + fragment) * 2 + row % 2
        return self.source.describe(column)

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        return self.source.locate(row, column, step)


class _RegisterWriter:
    """An item is as many neighbouring columns of one row as the results take at once."""

    def __init__(self, tiling: Tiling, thread: Expr, to: Destination) -> None:
        self._tiling, self._thread, self._to = tiling, thread, to
        self._joined, self._rows = tiling.joined_fragments, 2 * tiling.shape.down
        # The compiler keeps only the slots that are in use.
        self._results = to.results(2 * self._joined, tiling.shape.sums)
        self._items = tiling.shape.sums // self._results.count

    def arranged(self, right: Source) -> Source:
        return _Interleaved(right, self._joined)

    def fetch_early(self) -> None:
        self._fetch(0, self._items, self._tiling.early_operands)

    def write(self, sums: Buffer) -> None:
        tiling = self._tiling
        late = set(range(len(tiling.problem.epilogue.operands))) - set(tiling.early_operands)
        needed = ceil_div(sum(map(tiling.operand_registers, late)), OPERAND_REGISTERS)
        lots = next((n for n in range(max(needed, 1), self._items) if not self._items % n), 1)
        with T.serial(lots, unroll=True) as lot:
            count = self._items // lots
            self._fetch(lot * count, count, late)
            with T.serial(count, unroll=True) as item:
                self._store(sums, lot * count + item)

    def _place(self, item: Expr) -> tuple[Any, Expr, Expr, Expr]:
        """Its row as the results take it, its column, and whether each exists."""
        to, lane, each = self._to, self._thread % WARP, 2 * self._joined
        top, first = warp_corner(self._tiling.shape, self._thread)
        row, own = item % self._rows, item // self._rows * self._results.count
        target, has_row = to.row(let(top + 8 * row + lane // 4))
        column = let(to.first_column + first + (own // each * 4 + lane % 4) * each + own % each)
        return target, column, has_row, to.limit is None or column < to.limit

    def _fetch(self, first: Expr, count: int, operands: Collection[int]) -> None:
        if operands:
            with T.serial(count, unroll=True) as item:
                self._results.fetch(first + item, *self._place(first + item), operands, self._rows)

    def _store(self, sums: Buffer, item: Expr) -> None:
        count, across = self._results.count, self._tiling.shape.across
        target, column, *conditions = self._place(item)
        with when(all_of(*conditions)):
            values, row = registers(count, str(sums.dtype)), item % self._rows
            with T.serial(count, unroll=True) as i:
                own = item // self._rows * count + i
                at = 4 * (row // 2 * across + own // 2) + 2 * (row % 2) + own % 2
                T.buffer_store(values, sums[at], [i])
            self._results.store(item, target, column, values, rows=self._rows)


def writer_for(
    tiling: Tiling, memory: Buffer, thread: Expr, to: Destination
) -> _SharedWriter | _RegisterWriter:
    if tiling.joined_fragments:
        return _RegisterWriter(tiling, thread, to)
    return _SharedWriter(tiling.shape, memory, thread, to)
