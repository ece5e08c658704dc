"""The block of a matrix product: the frame that convolutions and plain products share."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from targets.cuda.device import call, named, pointer
from targets.cuda.gemm.block_weights import UnpackingLoader
from targets.cuda.gemm.bulk_loading import BulkLoader, MappedRows
from targets.cuda.gemm.finishing import Destination, writer_for
from targets.cuda.gemm.loading import Loader, SharedTiles, Source, shared_memory
from targets.cuda.gemm.multiplying import Factors, Resident, WarpgroupProducts, WarpProducts
from targets.cuda.gemm.pipelining import Pipeline
from targets.cuda.instructions import FRAGMENT
from targets.cuda.primitives.addressing import as_int32
from targets.cuda.primitives.dependent_launch import AWAIT_EARLIER_KERNELS
from targets.cuda.primitives.launch import Launch, launch
from targets.cuda.spec import CudaSpec
from targets.cuda.tiling.feeds import BlockFeed, Feed
from targets.cuda.tiling.gemm import BARRIER_BYTES, COUNTERS, WORKSPACE_FLOATS, Tiling
from targets.cuda.tiling.patches import Planes
from targets.ir.expressions import Buffer, Expr
from targets.ir.formula_task import Parameter
from targets.ir.rounding import ceil_div
from targets.tir.evaluation import as_index
from targets.tir.kernels import Scratch
from targets.tir.loops import let, unravel_index, when

# A thin layer of no more steps is unrolled, which makes its gather's addresses constants.
MAX_UNROLLED_STEPS = 10
# More would push the inputs out of L2.
MAX_PREFETCHED_BYTES = 20 << 20

# Each split product leaves the counters at zero for the next.
_SCRATCH = Scratch(Parameter(FRAGMENT.accumulator, (COUNTERS + WORKSPACE_FLOATS,)), COUNTERS)


def scratch_for(*tilings: Tiling) -> Scratch | None:
    return _SCRATCH if any(tiling.splits > 1 for tiling in tilings) else None


class Block:
    """It computes tile (`row_tile`, `column_tile`) of product number `item`."""

    def __init__(
        self, tiling: Tiling, gpu: CudaSpec, place: Launch, extents: list[Expr], splits: Expr
    ) -> None:
        self.tiling, self.gpu, self._place, self._splits = tiling, gpu, place, splits
        self.thread, self.memory = place.thread, shared_memory(tiling.shared_bytes)
        self._has_waited = False
        # Those of TMA are taken from the end of the shared memory.
        self._barriers = tiling.shared_bytes
        # Blocks that read the same part of the larger matrix are neighbours, to find it in L2.
        if tiling.problem.columns > tiling.problem.rows:
            self.row_tile, self.column_tile, self.item = unravel_index(place.block, *extents)
        else:
            self.column_tile, self.row_tile, self.item = unravel_index(place.block, *extents[::-1])

    def prefetch(self, weights: Buffer, count: int) -> None:
        """Comes first, so that it overlaps the kernel before this one."""
        size = count * np.dtype(str(weights.dtype)).itemsize
        if self.gpu.has_dependent_launch and size <= MAX_PREFETCHED_BYTES:
            blocks = min(self.tiling.tiles * self.tiling.splits, self.gpu.multiprocessors)
            call(named("prefetch_together", size, blocks), pointer(weights))

    def await_inputs(self) -> None:
        """Comes before any access to global memory, and after as much else as possible."""
        if self.gpu.has_dependent_launch and not self._has_waited:
            call(AWAIT_EARLIER_KERNELS)
            self._has_waited = True

    def compute(
        self, left: Source | Resident | MappedRows, right: Source | MappedRows, depth: Expr,
        scratch: Buffer, to: Destination, right_is_rounded: bool = False,
    ) -> None:  # fmt: skip
        """The right matrix is given transposed, so that depth runs along both tiles' rows."""
        tiling, shape, problem = self.tiling, self.tiling.shape, self.tiling.problem
        writer = writer_for(tiling, self.memory, self.thread, to)
        lefts = SharedTiles(self.memory, 0, tiling.left_rows, tiling.chunks)
        rights = SharedTiles(self.memory, tiling.slots * lefts.size, shape.columns, tiling.chunks)
        loaders = [] if isinstance(left, Resident) else [self._loader(left, problem.left, lefts)]
        right = right if isinstance(right, MappedRows) else writer.arranged(right)
        loaders.append(self._loader(right, problem.right, rights))
        in_shared = left if isinstance(left, Resident) else lefts
        kind = WarpgroupProducts if tiling.instruction.is_for_warpgroups else WarpProducts
        products = kind(
            tiling, Factors(in_shared, rights, loaders[-1], right_is_rounded), self.thread
        )
        unroll = isinstance(tiling.patch, Planes) and tiling.steps <= MAX_UNROLLED_STEPS
        first, steps = self._own_steps(depth)
        self.await_inputs()
        pipeline = Pipeline(loaders, tiling.stages, first, steps, unroll, tiling.lag)
        writer.fetch_early()
        if isinstance(left, Resident) and tiling.uses_tma:
            # The halo comes by `cp.async`, for which a pipeline of TMA alone never waits.
            call(named("commit_copies"))
            call(named("wait_for_copies", 0))
        sums = products.summed(pipeline)
        with when(self._has_whole_sums(sums, scratch)):
            writer.write(sums)

    def _loader(
        self, source: Source | MappedRows, feed: Feed, tiles: SharedTiles
    ) -> Loader | BulkLoader:
        if isinstance(source, MappedRows):
            self._barriers -= self.tiling.slots * BARRIER_BYTES
            return BulkLoader(source, tiles, self.tiling.slots, self._barriers)
        kind = UnpackingLoader if isinstance(feed, BlockFeed) else Loader
        return kind(source, feed, tiles, self.thread, self.tiling.shape.threads, self.gpu)

    def _own_steps(self, depth: Expr) -> tuple[Expr, Expr]:
        """The first, and their number."""
        steps, splits = as_int32(ceil_div(depth, self.tiling.depth)), self._splits
        if self.tiling.splits == 1:
            return 0, steps
        split = as_int32(self._place.layer)
        first = let(split * steps // splits)
        if isinstance(splits, int) and steps % splits == 0:
            return first, steps // splits
        return first, let((split + 1) * steps // splits - first)

    def _has_whole_sums(self, sums: Buffer, scratch: Buffer) -> Expr:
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
    tiles = count * row_tiles * column_tiles
    splits = as_int32(tiling.splits_for(tiles)) if tiling.splits > 1 else 1
    if isinstance(tiles, int) and tiles * tiling.shape.rows * tiling.shape.columns >= 2**31:
        tiles = as_index(tiles)
    with launch(tiles, tiling.shape.threads, splits, tiling.assured_blocks(gpu)) as place:
        yield Block(tiling, gpu, place, [row_tiles, column_tiles], splits)
