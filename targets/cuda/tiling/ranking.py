"""The tilings that a product can have, and their order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from targets.cuda.instructions import FRAGMENT, GpuInstruction
from targets.cuda.spec import CudaSpec
from targets.cuda.tiling.estimate import estimated_cycles
from targets.cuda.tiling.feeds import chunk_length
from targets.cuda.tiling.gemm import (
    COUNTERS,
    WORKSPACE_FLOATS,
    BlockShape,
    Problem,
    Tiling,
)
from targets.ir.dtypes import HALF_FORMATS
from targets.ir.rounding import ceil_div, round_up

MAX_THREADS = 256
# A shorter part does not repay the wait for the others.
MIN_CHUNKS_PER_SPLIT = 32
CANDIDATES, REFINED = 24, 24
MIN_TMA_ROWS, MIN_TMA_STEPS = 128, 4
# The most rows that one copy takes.
MAX_TMA_BOX = 256
CHUNKS, STAGES = (8, 4, 2), (2, 3, 4)

# Down and across: the fragments of a warp, and the warps of a block.
_WARPS = ((1, 2, 4), (1, 2, 4)), ((1, 2, 3, 4, 6, 8), (1, 2, 4))
_WARPGROUPS = ((1,), (4, 8)), ((2, 3, 4, 6, 8, 12, 16, 24, 32), (1, 2))


def _block_shapes(problem: Problem, instruction: GpuInstruction) -> Iterator[BlockShape]:
    def sides(size: int, step: int, choices: tuple[tuple[int, ...], ...]) -> list[tuple[int, ...]]:
        pairs = itertools.product(*choices)
        return [(n, warps) for n, warps in pairs if n * warps * step < 2 * round_up(size, step)]

    downs, acrosses = _WARPGROUPS if instruction.is_for_warpgroups else _WARPS
    for (down, warps_down), (across, warps_across) in itertools.product(
        sides(problem.rows, FRAGMENT.rows, downs),
        sides(problem.columns, FRAGMENT.columns, acrosses),
    ):
        shape = BlockShape(down, across, warps_down, warps_across)
        if shape.threads <= MAX_THREADS:
            yield shape


def _splits(tiling: Tiling, gpu: CudaSpec) -> Iterator[int]:
    if tiling.problem.has_fixed_depth and not tiling.problem.patch:
        for splits in (2, 3, 4, 6, 8, 12, 16):
            blocks = tiling.tiles * splits
            has_room = blocks * tiling.shape.rows * tiling.shape.columns <= WORKSPACE_FLOATS
            has_room &= blocks <= min(2 * gpu.multiprocessors, COUNTERS)
            if has_room and tiling.steps * tiling.chunks >= MIN_CHUNKS_PER_SPLIT * splits:
                yield splits


def _pipelines(
    problem: Problem,
    instruction: GpuInstruction,
    shape: BlockShape,
    gpu: CudaSpec,
    chunks: Sequence[int] = CHUNKS,
) -> Iterator[Tiling]:
    """With each depth of a step and number of stages that fits."""
    for each in chunks:
        for stages in STAGES if problem.is_async(gpu) else STAGES[:1]:
            tiling = Tiling(problem, instruction, shape, each, stages)
            if not tiling.fits(gpu):
                break
            yield tiling


def _with_splits(tiling: Tiling, gpu: CudaSpec) -> list[Tiling]:
    return [tiling, *(replace(tiling, splits=splits) for splits in _splits(tiling, gpu))]


def with_tma(tilings: Iterable[Tiling], gpu: CudaSpec) -> Iterator[Tiling]:
    """Those of these tilings that TMA can feed, and that are large enough to repay its set-up."""
    for tiling in tilings:
        problem, other = tiling.problem, replace(tiling, uses_tma=True)
        suits = tiling.instruction.is_for_warpgroups and problem.operand in HALF_FORMATS
        suits &= problem.right.is_as_stored
        is_large = problem.rows >= MIN_TMA_ROWS and tiling.steps >= MIN_TMA_STEPS
        if suits and is_large and tiling.shape.columns <= MAX_TMA_BOX and other.fits(gpu):
            yield other


def all_tilings(problem: Problem, gpu: CudaSpec) -> Iterator[Tiling]:
    for instruction in problem.instructions:
        for shape in _block_shapes(problem, instruction):
            for tiling in _pipelines(problem, instruction, shape, gpu):
                yield from _with_splits(tiling, gpu)


def _promising_tilings(problem: Problem, gpu: CudaSpec) -> Iterator[Tiling]:
    """Each block is tried with one plain pipeline, and only the best blocks with all of them."""
    plain: list[Tiling] = []
    chunks = ceil_div(problem.depth, chunk_length(problem.operand))
    sizes = [n for n in (8, 4) if n < 2 * chunks] + [2]
    for instruction in problem.instructions:
        for shape in _block_shapes(problem, instruction):
            if first := list(
                itertools.islice(_pipelines(problem, instruction, shape, gpu, sizes), 2)
            ):
                plain += _with_splits(max(first, key=lambda each: each.chunks + each.stages), gpu)
    plain.sort(key=lambda tiling: estimated_cycles(tiling, gpu))
    yield from plain[: 4 * CANDIDATES]
    for tiling in plain[:REFINED]:
        for other in _pipelines(problem, tiling.instruction, tiling.shape, gpu):
            if tiling.splits == 1 or tiling.splits in _splits(other, gpu):
                yield replace(other, splits=tiling.splits)


@cache
def ranked_tilings(problems: tuple[Problem, ...], gpu: CudaSpec) -> tuple[Tiling, ...]:
    """For these ways to pose one product, the best first.

    Those of one way differ in instruction, block or splits, so that measuring them tells the most.
    """
    best: dict[tuple[object, ...], tuple[float, Tiling]] = {}
    for way, problem in enumerate(problems):
        for tiling in _promising_tilings(problem, gpu):
            kind = way, tiling.instruction, tiling.shape.rows, tiling.shape.columns, tiling.splits
            cycles = estimated_cycles(tiling, gpu)
            if kind not in best or cycles < best[kind][0]:
                best[kind] = cycles, tiling
    ranked = sorted(best.values(), key=lambda pair: pair[0])
    return tuple(tiling for _, tiling in ranked[:CANDIDATES])
