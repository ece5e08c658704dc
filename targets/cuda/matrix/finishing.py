"""Take a block's sums through shared memory, so that neighbouring threads store neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.arithmetic import Expr
from targets.convolution import ceil_div
from targets.cuda.addressing import common_factor
from targets.cuda.device import call, named, pointer, registers, synchronize
from targets.cuda.matrix.loading import shared_view
from targets.cuda.matrix.tiling import FRAGMENT_COLUMNS, FRAGMENT_ROWS, BlockShape
from targets.cuda.results import Access, Results
from targets.cuda.spec import WARP
from targets.epilogue import RESULT
from targets.evaluation import as_index
from targets.fusion import MAX_ELEMENTS
from targets.loops import all_of, bound, when
from targets.matrix_tasks import Matrix
from targets.symbols import in_kernel
from targets.terms import Size

# A thread that read more sums at once would meet its neighbours in the banks.
COLUMNS_AT_ONCE = 4
SLOTS = 4


@dataclass(frozen=True)
class Destination:
    """`row` tells where a row of the tile goes, in the form that `results` takes, and if it does.

    The tile starts at `first_column`. Columns from `limit` on, if there is one, are dropped.
    """

    results: Results
    row: Callable[[Expr], tuple[Any, Expr]]
    first_column: Expr
    limit: Expr
    along_rows: bool = False


def strides_in(matrix: Matrix, buffer: Expr) -> tuple[Expr, Expr]:
    """Of 64 bits, unless the buffer is known to be small enough for addresses of 32."""
    size, strides = buffer.shape[0], (in_kernel(matrix.row_stride), in_kernel(matrix.column_stride))
    if isinstance(size, tirx.IntImm) and int(size) <= MAX_ELEMENTS:
        return strides
    return as_index(strides[0]), as_index(strides[1])


def matrix_results(matrix: Matrix, buffer: Expr, start: Expr, columns: Size) -> Results:
    count, (down, across) = 1, strides_in(matrix, buffer)
    if matrix.column_stride == 1:
        count = common_factor(COLUMNS_AT_ONCE, columns, matrix.start, matrix.row_stride)

    def address(row: Expr, column: Expr) -> Expr:
        return start + row * down + column * across

    return Results(RESULT, (), Access(buffer, address, count), count, SLOTS)


def warp_corner(shape: BlockShape, thread: Expr) -> tuple[Expr, Expr]:
    """The first row and column of the tile that are this thread's warp's."""
    warp = thread // WARP
    return (
        bound(warp // shape.warps_across * shape.down * FRAGMENT_ROWS),
        bound(warp % shape.warps_across * shape.across * FRAGMENT_COLUMNS),
    )


def write_sums(shape: BlockShape, sums: Expr, memory: Expr, thread: Expr, to: Destination) -> None:
    """It takes over the shared memory."""
    results, matrix, pitch = to.results, shared_view(memory, "float32"), shape.pitch(to.along_rows)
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
        target, exists = to.row(bound(row))
        column = bound(to.first_column + column)
        is_item, has_column = item < shape.rows * across, to.limit is None or column < to.limit
        has_column = all_of(has_column, not to.along_rows or is_item)
        return target, column, within, all_of(is_item, exists), has_column

    with T.serial(ceil_div(turns, slots), unroll=False) as lot:
        with T.serial(slots, unroll=True) as slot:
            target, column, _, *conditions = place(lot * slots + slot)
            results.fetch(slot, target, column, *conditions)
        with T.serial(slots, unroll=True) as slot:
            target, column, within, *conditions = place(lot * slots + slot)
            with when(all_of(*conditions)):
                values = registers(results.count)
                load = named("load_floats", results.count)
                call(load, pointer(values), pointer(matrix, within), True)
                results.store(slot, target, column, values)
