"""The block of a matrix product: the frame that convolutions and plain products share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from targets.arithmetic import Expr
from targets.convolution import ceil_div
from targets.cuda.addressing import as_int32
from targets.cuda.device import call, named, pointer, registers
from targets.cuda.launch import Launch, assured_blocks, launch
from targets.cuda.matrix.finishing import Destination, warp_corner, write_sums
from targets.cuda.matrix.loading import Loader, SharedTiles, Source, pipeline, shared_memory
from targets.cuda.matrix.patches import Planes
from targets.cuda.matrix.tiling import COUNTERS, WORKSPACE_FLOATS, Tiling
from targets.cuda.spec import CudaSpec
from targets.loops import bound, digits, larger, smaller, when
from targets.stages import FormulaTask, Parameter, Stage
from targets.terms import axis, constant

# A thin layer of no more steps is unrolled, which makes its gather's addresses constants.
MAX_UNROLLED_STEPS = 10

_COUNTER = axis(0, COUNTERS)
# Each split product leaves the counters at zero, so one launch per run serves them all.
_SCRATCH = FormulaTask(
    (Parameter("float32", (COUNTERS + WORKSPACE_FLOATS,)),),
    (Stage((_COUNTER,), _COUNTER, constant(0, "float32")),),
)


def scratch_for(tiling: Tiling) -> FormulaTask | None:
    return _SCRATCH if tiling.splits > 1 else None


@dataclass(frozen=True)
class Resident:
    """A left matrix that is in shared memory as a whole. `layout` names its type in C++."""

    layout: str
    start: Expr


class Block:
    """It computes tile (`row_tile`, `column_tile`) of product number `item`."""

    def __init__(
        self, tiling: Tiling, gpu: CudaSpec, place: Launch, extents: list[Expr], splits: Expr
    ) -> None:
        self.tiling, self.gpu, self._place, self._splits = tiling, gpu, place, splits
        self.thread, self.memory = place.thread, shared_memory(tiling.shared_bytes)
        # Blocks that read the same part of the larger matrix are neighbours, to find it in L2.
        if tiling.problem.columns > tiling.problem.rows:
            self.row_tile, self.column_tile, self.item = digits(place.block, *extents)
        else:
            self.column_tile, self.row_tile, self.item = digits(place.block, *extents[::-1])

    def compute(
        self, left: Source | Resident, right: Source, depth: Expr, scratch: Expr, to: Destination,
        right_is_rounded: bool = False,
    ) -> None:  # fmt: skip
        """The right matrix is given transposed, so that depth runs along both tiles' rows."""
        tiling, shape, problem = self.tiling, self.tiling.shape, self.tiling.problem
        lefts = SharedTiles(self.memory, 0, tiling.left_rows, tiling.chunks)
        rights = SharedTiles(self.memory, tiling.slots * lefts.size, shape.columns, tiling.chunks)
        loaders = [
            Loader(source, feed, tiles, self.thread, shape.threads, self.gpu)
            for source, feed, tiles in ((left, problem.left, lefts), (right, problem.right, rights))
            if not isinstance(source, Resident)
        ]
        sums, (top, first) = registers(shape.sums, fill=0), warp_corner(shape, self.thread)
        layout = left.layout if isinstance(left, Resident) else lefts.layout
        multiply = named(
            "multiply", named(problem.precision), shape.down, shape.across, layout, rights.layout,
            right_is_rounded,
        )  # fmt: skip

        def step(number: Expr, slot: Expr) -> None:
            if isinstance(left, Resident):
                matrix, skipped = left.start, number * tiling.chunks
            else:
                matrix, skipped = lefts.at(slot), 0
            call(multiply, pointer(sums), matrix, top, skipped, rights.at(slot), first)

        unroll = isinstance(tiling.patch, Planes) and tiling.steps <= MAX_UNROLLED_STEPS
        pipeline(loaders, tiling.stages, *self._own_steps(depth), step, unroll)
        with when(self._has_whole_sums(sums, scratch)):
            write_sums(shape, sums, self.memory, self.thread, to)

    def _own_steps(self, depth: Expr) -> tuple[Expr, Expr]:
        """The first, and their number."""
        steps, splits = as_int32(ceil_div(depth, self.tiling.depth)), self._splits
        if self.tiling.splits == 1:
            return 0, steps
        split = as_int32(self._place.layer)
        first = bound(split * steps // splits)
        if isinstance(splits, int) and steps % splits == 0:
            return first, steps // splits
        return first, bound((split + 1) * steps // splits - first)

    def _has_whole_sums(self, sums: Expr, scratch: Expr) -> Expr:
        if self.tiling.splits == 1:
            return True
        shape, tile, splits = self.tiling.shape, self._place.block, self._splits
        parts = pointer(scratch, COUNTERS + tile * splits * shape.rows * shape.columns)
        join = named("join_splits", shape.sums, shape.threads)
        counter, split = pointer(scratch, tile), self._place.layer
        return tirx.call_extern("bool", join, pointer(sums), parts, counter, split, splits)


@contextmanager
def blocks(
    tiling: Tiling, gpu: CudaSpec, count: Expr, row_tiles: Expr, column_tiles: Expr
) -> Iterator[Block]:
    tiles, splits = count * row_tiles * column_tiles, tiling.splits
    if splits > 1:  # A run with more tiles than usual has less need of splits, and less room.
        splits = as_int32(larger(smaller(tiling.tiles * splits // larger(tiles, 1), splits), 1))
    threads = tiling.shape.threads
    resident = assured_blocks(gpu, threads, tiling.registers(gpu))
    with launch(tiles, threads, splits, resident) as place:
        yield Block(tiling, gpu, place, [row_tiles, column_tiles], splits)
