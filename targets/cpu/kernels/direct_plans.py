"""Decide how a direct convolution is cut into register tiles, slices and jobs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from targets.cpu.instructions import instruction_for
from targets.cpu.primitives.microkernel import (
    RegisterTile,
    best_of_each_width,
    ranked_tiles,
)
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvShape, ConvTask
from targets.ir.rounding import ceil_div

# A panel of weights passes over at most this many pixels, whose partial sums must stay in cache.
MAX_CHUNK_PIXELS = 256
MIN_JOBS = 8
# Plans for a dynamic number of pixels suit at least this many.
MIN_DYNAMIC_PIXELS = 48
# Up to this many pixels, a layer mostly waits for its weights, and short slices shorten the wait.
FEW_PIXELS = 32
# A tile of fewer rows uses weights faster than the second-level cache delivers them.
MIN_ROWS = 3
# Threads keep to their own pixels while a layer has at most this many weights for each activation.
MAX_WEIGHTS_PER_ACTIVATION = 4


@dataclass(frozen=True)
class DirectPlan:
    """One job computes up to `blocks` register tiles of pixels by `panels`.

    Weights that do not stay in cache are `streamed`: taken in slices of at most `slice_bytes`, each
    fetched while the one before it is in use. Tensors that are far larger than the cache are
    fetched one tile ahead. Neighbouring jobs, which go to one thread, share their pixels or else
    `shares_weights`.
    """

    tile: RegisterTile
    blocks: int
    panels: int
    streamed: bool
    slice_bytes: int
    fetches_source: bool
    fetches_results: bool
    shares_weights: bool = False

    def __str__(self) -> str:
        options = {
            f"blocks={self.blocks} slice={self.slice_bytes // 1024}k": self.streamed,
            "shared-weights": self.shares_weights,
            "fetch-source": self.fetches_source,
            "fetch-results": self.fetches_results,
        }
        return " ".join(
            [f"direct {self.tile}", *(word for word, is_on in options.items() if is_on)]
        )


def direct_plans(task: ConvTask, cpu: CpuSpec, each_width: bool = False) -> Iterator[DirectPlan]:
    """The rule's plan, and then its neighbours, the most promising first. Some may be equal.

    With `each_width`, they are the rule's plans for each way to pack the weights instead.
    """
    shape, instruction = task.shape, instruction_for(task.types, cpu)
    pixels, size = shape.hinted.pixels, instruction.operand.bytes
    pixels = pixels if isinstance(shape.pixels, int) else max(pixels, MIN_DYNAMIC_PIXELS)
    source_is_large, result_is_large = (
        size * pixels * n > 2 * cpu.l2_bytes for n in (shape.channels, shape.filters)
    )
    fetches = source_is_large and shape.taps == 1, result_is_large
    weight_bytes = size * shape.filters * shape.group_channels * shape.taps

    def panels(tile: RegisterTile) -> int:
        return ceil_div(shape.group_filters, tile.vectors * cpu.lanes) * shape.groups

    def resident(tile: RegisterTile) -> DirectPlan:
        """The weights stay in cache anyway, so finish each pixel and write memory in order."""
        return DirectPlan(tile, 1, panels(tile), False, cpu.l2_bytes, *fetches)

    def streamed(tile: RegisterTile, chunk: int = MAX_CHUNK_PIXELS, share: int = 12) -> DirectPlan:
        # Few panels cannot be dealt out evenly, so the pixels are cut too.
        parts = 1 if panels(tile) % 2 == 0 or panels(tile) >= MIN_JOBS * 2 else 2
        blocks = min(chunk // tile.rows, ceil_div(ceil_div(pixels, tile.rows), parts))
        panel_bytes = size * shape.group_channels * shape.taps * tile.vectors * cpu.lanes
        # A slice that is larger than the panel would change nothing but the plan's name.
        slice_bytes = min(cpu.l2_bytes // share, panel_bytes)
        # The shortest tile has no loads to spare, and the processor follows its few rows unaided.
        fetches_source = fetches[0] and tile.rows > MIN_ROWS
        return DirectPlan(tile, blocks, 1, True, slice_bytes, fetches_source, fetches[1])

    def by_rule(tile: RegisterTile) -> DirectPlan:
        # Resident weights are not fetched ahead, which takes many pixels to make up for.
        most_bytes = cpu.l2_bytes // (4 if pixels > MAX_CHUNK_PIXELS else 16)
        if weight_bytes <= most_bytes and pixels >= MIN_JOBS * tile.rows:
            return resident(tile)
        return streamed(tile, share=32 if pixels <= FEW_PIXELS else 12)

    if each_width:
        yield from map(by_rule, best_of_each_width(cpu, instruction, pixels, shape.group_filters))
        return
    best, *others = ranked_tiles(cpu, instruction, pixels, shape.group_filters)
    if pixels > FEW_PIXELS and others and best.rows < MIN_ROWS <= others[0].rows:
        yield by_rule(others[0])
    yield (rule := by_rule(best))
    yield from map(by_rule, others[:2])
    for tile in (best, *others[:1]):
        yield streamed(tile)
        if weight_bytes <= cpu.l2_bytes:
            yield resident(tile)
    yield from (streamed(best, share=share) for share in (3, 32))
    yield replace(rule, fetches_results=not rule.fetches_results)
    if shape.taps == 1:
        yield replace(rule, fetches_source=not rule.fetches_source)
    yield from (streamed(best, chunk) for chunk in (128, 512))
    if panels(best) > 1 and (streamed(best).blocks * best.rows < pixels or _is_light(shape.hinted)):
        yield replace(streamed(best), shares_weights=True)
    yield from map(by_rule, others[2:])
    for tile, chunk, share in itertools.product((best, *others[:2]), (64, 256, 1024), (3, 24)):
        yield streamed(tile, chunk, share)


def _is_light(shape: ConvShape[int]) -> bool:
    """Whether each thread had better read all the weights than swap activations with the others."""
    activations = shape.pixels * (shape.channels + shape.filters)
    weights = shape.filters * shape.group_channels * shape.taps
    return shape.pixels > FEW_PIXELS and weights <= MAX_WEIGHTS_PER_ACTIVATION * activations


def usual_blocks(plan: DirectPlan, shape: ConvShape[int]) -> int:
    """A job's blocks at the planned size: fewer than the plan allows, for an even number of chunks.

    Each half of the threads then has the same pixels in every layer, and finds them in its caches.
    """
    blocks = ceil_div(shape.pixels, plan.tile.rows)
    chunks = ceil_div(blocks, plan.blocks)
    if chunks % 2 == 0 or plan.shares_weights or not _is_light(shape):
        return plan.blocks
    return ceil_div(blocks, chunks + 1)
