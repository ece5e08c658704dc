"""The tiles of a matrix product, and the estimate that ranks them.

The estimate is no prediction of time. For a step it takes the slowest of the arithmetic, shared
memory, the traffic from L2, the issue slots and the latency that is left unhidden. Padding shows
as extra arithmetic, and a last wave that leaves multiprocessors idle as a whole one.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from targets.convolution import ConvShape, ceil_div, round_up
from targets.cuda.addressing import CHUNK_BYTES
from targets.cuda.launch import MAX_REGISTERS, REGISTER_MARGIN
from targets.cuda.matrix.feeds import Feed, chunk_length
from targets.cuda.matrix.loading import ASYNC_STAGES
from targets.cuda.matrix.patches import Halo, Patch, Planes
from targets.cuda.spec import WARP, CudaSpec
from targets.stages import Precision

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8
# What the blocks of a split product leave their parts in, and the counters before that.
WORKSPACE_FLOATS, COUNTERS = 1 << 21, 1024
# A shorter part does not repay the wait for the others.
MIN_CHUNKS_PER_SPLIT = 32
MAX_THREADS = 256
SCHEDULERS = 4
SHARED_BYTES_PER_CYCLE = 128
SECTOR_BYTES = 32
# In cycles.
MEMORY_LATENCY, STEP_LATENCY = 600, 80
ADDRESS_REGISTERS = 32
# Padding also costs power, and the room of blocks that could have run beside this one.
PADDING_WEIGHT = 1.0
CANDIDATES = 24


@dataclass(frozen=True)
class BlockShape:
    """Each warp has `down` by `across` fragments of sums."""

    down: int
    across: int
    warps_down: int
    warps_across: int

    @property
    def rows(self) -> int:
        return self.warps_down * self.down * FRAGMENT_ROWS

    @property
    def columns(self) -> int:
        return self.warps_across * self.across * FRAGMENT_COLUMNS

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * WARP

    @property
    def sums(self) -> int:
        return 4 * self.down * self.across

    def pitch(self, transposed: bool) -> int:
        """Of the finished sums in shared memory. It spreads a fragment over all the banks."""
        return self.rows + 4 if transposed else self.columns // 16 * 16 + 8

    @property
    def result_bytes(self) -> int:
        return 4 * max(self.columns * self.pitch(True), self.rows * self.pitch(False))


@dataclass(frozen=True)
class Problem:
    """`count` products of [rows, depth] and [depth, columns], at their usual sizes.

    Rows of the left matrix are `left_pitch` bytes apart. It may come from a `patch` of this kind,
    under this convolution.
    """

    count: int
    rows: int
    columns: int
    depth: int
    left: Feed
    right: Feed
    left_pitch: int = 0
    has_fixed_depth: bool = True
    patch: tuple[type[Patch], ConvShape] | None = None

    @property
    def precision(self) -> Precision:
        return self.left.precision

    def is_async(self, gpu: CudaSpec) -> bool:
        """Whether the steps fetch nothing from global memory into registers."""
        return (self.patch is not None or self.left.is_async(gpu)) and self.right.is_async(gpu)


@dataclass(frozen=True)
class Tiling:
    """A step covers `chunks` of depth, and `stages` steps have room in shared memory at once.

    `splits` blocks share each tile's depth.
    """

    problem: Problem
    shape: BlockShape
    chunks: int
    stages: int = 2
    splits: int = 1

    @property
    def name(self) -> str:
        shape = self.shape
        return (
            f"{shape.rows}x{shape.columns}x{self.depth} warps {shape.warps_down}x"
            f"{shape.warps_across} stages {self.stages} splits {self.splits}"
        )

    @property
    def depth(self) -> int:
        return self.chunks * chunk_length(self.problem.precision)

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.depth, self.depth)

    @cached_property
    def patch(self) -> Patch | None:
        if self.problem.patch is None:
            return None
        kind, shape = self.problem.patch
        return kind.under(shape, self.problem.precision, self.shape.rows)

    @property
    def left_rows(self) -> int:
        """Of a step's left tile. A halo needs none."""
        return 0 if isinstance(self.patch, Halo) else self.shape.rows

    @cached_property
    def tiles(self) -> int:
        problem, shape, patch = self.problem, self.shape, self.patch
        down = patch.usual_count if patch else ceil_div(problem.rows, shape.rows)
        return problem.count * down * ceil_div(problem.columns, shape.columns)

    @property
    def padding(self) -> float:
        """The arithmetic that is done, over that which is needed."""
        problem, shape = self.problem, self.shape
        done = self.tiles * shape.rows * shape.columns * self.steps * self.depth
        return done / (problem.count * problem.rows * problem.columns * problem.depth)

    @property
    def slots(self) -> int:
        """A depth that only the run fixes may take any number of steps."""
        return min(self.stages, self.steps) if self.problem.has_fixed_depth else self.stages

    @property
    def tile_bytes(self) -> int:
        return self.slots * (self.left_rows + self.shape.columns) * self.chunks * CHUNK_BYTES

    @property
    def shared_bytes(self) -> int:
        patch = self.patch
        return max(self.tile_bytes + (patch.size if patch else 0), self.shape.result_bytes)

    @property
    def turns(self) -> tuple[int, int]:
        """How many chunks of the left and the right tile each thread copies."""
        shape = self.shape
        left, right = (
            ceil_div(n * self.chunks, shape.threads) for n in (self.left_rows, shape.columns)
        )
        return left, right

    def registers(self, gpu: CudaSpec) -> int:
        problem, shape, (left, right) = self.problem, self.shape, self.turns
        operands = (
            8 * shape.down + 8 if problem.precision == "fp32" else 4 * shape.down + 2 * shape.across
        )
        held = left * (problem.left.registers_per_chunk(gpu) + 2)
        held += right * problem.right.registers_per_chunk(gpu)
        return shape.sums + operands + held + ADDRESS_REGISTERS

    def fits(self, gpu: CudaSpec) -> bool:
        return (
            self.registers(gpu) + REGISTER_MARGIN <= MAX_REGISTERS
            and self.shared_bytes <= gpu.dynamic_shared_bytes
        )

    def _step_cycles(self, gpu: CudaSpec) -> tuple[float, float]:
        """What one step of one block takes of its multiprocessor, and of one warp's scheduler."""
        problem, shape, (left, right) = self.problem, self.shape, self.turns
        warps, products = shape.threads // WARP, shape.rows * shape.columns * self.depth
        arithmetic = products / gpu.products_per_cycle(problem.precision)
        if problem.precision == "fp32":
            reads = 2.0 * (shape.down + shape.across) * self.chunks
            instructions, read_cycles = products / shape.threads + reads, 2 * reads
        else:
            reads = (shape.down + shape.across / 2) * self.chunks / 2
            instructions, read_cycles = shape.sums * self.chunks / 8 + reads, 4 * reads
            instructions += (problem.precision == "tf32") * 4 * shape.down * self.chunks
        written = (self.left_rows + shape.columns) * self.chunks * CHUNK_BYTES
        fetched, per_load = shape.columns * self.chunks * problem.right.bytes_per_chunk, 6
        if isinstance(self.patch, Planes):
            # A gather's addresses are constants only where a thread keeps to one row.
            per_load = 2 if shape.threads <= shape.rows else 12
            read_cycles += left * problem.left.loads_per_chunk
        elif self.patch:
            instructions += (6 + shape.down) * self.chunks / 2
        else:
            fetched += shape.rows * self._left_row_bytes
        instructions += left * (problem.left.loads_per_chunk * per_load + 3)
        instructions += right * (problem.right.loads_per_chunk + 2) + 20
        parts = (
            arithmetic,
            warps * read_cycles + written / SHARED_BYTES_PER_CYCLE,
            fetched / gpu.l2_bytes,
            warps * instructions / SCHEDULERS,
        )
        return _overlapped(*parts), max(arithmetic * SCHEDULERS / warps, instructions)

    @property
    def _left_row_bytes(self) -> int:
        """In the sectors that a step touches."""
        problem, left = self.problem, self.problem.left
        is_scattered = left.width < left.length and not left.along_rows
        straddled = SECTOR_BYTES * bool(problem.left_pitch % SECTOR_BYTES and self.steps > 1)
        return self.chunks * left.bytes_per_chunk * (2 if is_scattered else 1) + straddled

    def _ends_cycles(self, gpu: CudaSpec) -> float:
        """What a block takes of its multiprocessor before and after its steps."""
        shape, patch = self.shape, self.patch
        # The epilogue is about 10 instructions for each result.
        cycles = shape.rows * shape.columns * 10 / WARP / SCHEDULERS
        cycles += shape.rows * round_up(shape.columns, 16) * 2 / gpu.l2_bytes
        if patch:
            loads = patch.size / CHUNK_BYTES * self.problem.left.loads_per_chunk
            cycles += patch.size / gpu.l2_bytes + 12 * loads / WARP / SCHEDULERS
        return cycles

    def estimated_cycles(self, gpu: CudaSpec) -> float:
        problem, shape = self.problem, self.shape
        blocks = ceil_div(self.tiles * self.splits, gpu.multiprocessors)
        room = gpu.resident_blocks(shape.threads, self.registers(gpu), self.shared_bytes)
        steps, (step, warp_step) = ceil_div(self.steps, self.splits), self._step_cycles(gpu)
        ends, waits = self._ends_cycles(gpu), 2.0 * MEMORY_LATENCY
        if self.splits > 1:
            part = 4 * shape.rows * shape.columns / gpu.l2_bytes
            ends += 2 * part
            waits += 3 * MEMORY_LATENCY + self.splits * part
        ahead = self.stages - 1 if problem.is_async(gpu) else 1
        alone = steps * _overlapped(warp_step + STEP_LATENCY, MEMORY_LATENCY / ahead) + waits + ends
        busy, latency = blocks * (steps * step + ends), ceil_div(blocks, room) * alone
        return _overlapped(busy, latency) * (1 + PADDING_WEIGHT * (self.padding - 1))


def _overlapped(*parts: float) -> float:
    """They overlap, but not perfectly: the slowest counts in full, and the others in part."""
    return max(parts) + 0.25 * (sum(parts) - max(parts))


def _block_shapes(problem: Problem) -> Iterator[BlockShape]:
    def sides(size: int, unit: int, counts: tuple[int, ...]) -> list[tuple[int, int]]:
        pairs = itertools.product(counts, (1, 2, 4))
        return [(n, warps) for n, warps in pairs if n * warps * unit < 2 * round_up(size, unit)]

    for (down, warps_down), (across, warps_across) in itertools.product(
        sides(problem.rows, FRAGMENT_ROWS, (1, 2, 4)),
        sides(problem.columns, FRAGMENT_COLUMNS, (1, 2, 3, 4, 6, 8)),
    ):
        shape = BlockShape(down, across, warps_down, warps_across)
        if shape.threads <= MAX_THREADS:
            yield shape


def _splits(tiling: Tiling, gpu: CudaSpec) -> Iterator[int]:
    yield 1
    if tiling.problem.has_fixed_depth and not tiling.problem.patch:
        for splits in (2, 3, 4, 6, 8, 12, 16):
            blocks = tiling.tiles * splits
            has_room = blocks * tiling.shape.rows * tiling.shape.columns <= WORKSPACE_FLOATS
            has_room &= blocks <= min(2 * gpu.multiprocessors, COUNTERS)
            if has_room and tiling.steps * tiling.chunks >= MIN_CHUNKS_PER_SPLIT * splits:
                yield splits


def _tilings(problem: Problem, gpu: CudaSpec) -> Iterator[Tiling]:
    depths = ASYNC_STAGES if problem.is_async(gpu) else ASYNC_STAGES[:1]
    for shape, chunks, stages in itertools.product(_block_shapes(problem), (8, 4, 2), depths):
        whole = Tiling(problem, shape, chunks, stages)
        if whole.fits(gpu):
            yield from (Tiling(problem, shape, chunks, stages, n) for n in _splits(whole, gpu))


@cache
def ranked_tilings(problems: tuple[Problem, ...], gpu: CudaSpec) -> tuple[Tiling, ...]:
    """For these ways to pose one product, the best first.

    No two of a way have the same block and splits, so that measuring them tells the most.
    """
    best: dict[tuple[int, ...], tuple[float, Tiling]] = {}
    for way, problem in enumerate(problems):
        for tiling in _tilings(problem, gpu):
            kind = way, tiling.shape.rows, tiling.shape.columns, tiling.splits
            cycles = tiling.estimated_cycles(gpu)
            if kind not in best or cycles < best[kind][0]:
                best[kind] = cycles, tiling
    ranked = sorted(best.values(), key=lambda pair: pair[0])
    return tuple(tiling for _, tiling in ranked[:CANDIDATES])
