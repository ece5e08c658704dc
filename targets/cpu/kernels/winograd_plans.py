"""Decide when a convolution uses Winograd's algorithm, and with which tiles and blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

from targets.cpu.instructions import instruction_for
from targets.cpu.kernels.winograd_transforms import OUTPUT_SIZES
from targets.cpu.primitives.microkernel import (
    RegisterTile,
    ranked_tiles,
)
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvShape, ConvTask
from targets.ir.dtypes import BF16, FP32, NumberFormat
from targets.ir.rounding import ceil_div, round_up

# The direct kernel's padded copy and ragged tiles, as measured on small images.
DIRECT_OVERHEAD = 1.2
# With fewer blocks than this, threads share each block's steps instead of taking a block each.
MIN_BLOCKS_TO_SPREAD = 8
# Each block reads all the weights. If the cache cannot hold them, this many tiles must share that.
MIN_BLOCK_FOR_LARGE_WEIGHTS = 16
# A larger tile takes more memory, and must save this many multiply-adds for each further byte.
PRICE_OF_A_BYTE = 3
# Tiles of 2 have 1.6 times the direct kernel's rounding error. Tiles of 4 would have 9 times.
BF16_OUTPUT_SIZES = (2,)


@dataclass(frozen=True)
class WinogradPlan:
    """Tiles of `outputs` squared pixels, taken through all three steps `block` at a time."""

    outputs: int
    tile: RegisterTile
    block: int
    threads_share_block: bool

    def __str__(self) -> str:
        shared = " shared" if self.threads_share_block else ""
        return f"winograd F{self.outputs} {self.tile} block={self.block}{shared}"


def suits_winograd(shape: ConvShape, cpu: CpuSpec, operand: NumberFormat) -> bool:
    windows = {(w.taps, w.stride, w.dilation) for w in (shape.rows, shape.columns)}
    is_plain = windows == {(3, 1, 1)} and shape.groups == 1 and shape.is_flat
    # The transformed weights are several times as many, and are indexed with 32 bits.
    fits = 128 * shape.channels * round_up(shape.filters, cpu.lanes) < 2**31
    fills_words = shape.channels * operand.bytes % FP32.bytes == 0
    return is_plain and fits and fills_words and shape.channels >= cpu.lanes


def prefers_winograd(shape: ConvShape, cpu: CpuSpec, operand: NumberFormat) -> bool:
    return least_cycles(shape, cpu, operand) < _estimated_cycles(shape.hinted, cpu, 0, operand)


def least_cycles(shape: ConvShape, cpu: CpuSpec, operand: NumberFormat) -> float:
    """The estimate for the quickest kernel in this format, which may be the direct one."""
    sizes = _output_sizes(operand) if suits_winograd(shape, cpu, operand) else ()
    return min(_estimated_cycles(shape.hinted, cpu, size, operand) for size in (0, *sizes))


def _output_sizes(operand: NumberFormat) -> tuple[int, ...]:
    return BF16_OUTPUT_SIZES if operand == BF16 else OUTPUT_SIZES


def winograd_plans(task: ConvTask, cpu: CpuSpec) -> Iterator[WinogradPlan]:
    """The rule's plan, and then its neighbours, the most promising first. Some may be equal."""
    shape, instruction = task.shape.hinted, instruction_for(task.types, cpu)
    operand, size = instruction.operand, instruction.operand.bytes

    def plan(
        outputs: int, rank: int = 0, share: float = 3, shared: bool | None = None
    ) -> WinogradPlan:
        """A block takes a `share` of the cache: the weights and the image stream through it too."""
        tiles = _tile_count(shape, outputs)
        ranked = ranked_tiles(cpu, instruction, tiles, shape.filters)
        weights_are_large = (
            size * (outputs + 2) ** 2 * shape.channels * shape.filters > cpu.l2_bytes
        )
        if weights_are_large and tiles <= MIN_BLOCK_FOR_LARGE_WEIGHTS:
            # They come from memory, and a tall tile reads them at the steadiest pace.
            ranked.insert(0, ranked.pop(ranked.index(max(ranked, key=lambda t: t.rows))))
        tile = ranked[: rank + 1][-1]
        tile_bytes = FP32.bytes * (outputs + 2) ** 2 * max(shape.channels, shape.filters)
        block = max(2, int(cpu.l2_bytes / share) // (tile_bytes * tile.rows)) * tile.rows
        if weights_are_large:
            block = max(block, round_up(MIN_BLOCK_FOR_LARGE_WEIGHTS, tile.rows))
        everything = round_up(tiles, tile.rows)
        if shared is None and tiles < MIN_BLOCKS_TO_SPREAD * block:
            return WinogradPlan(outputs, tile, everything, threads_share_block=True)
        if shared:
            return WinogradPlan(outputs, tile, min(block, everything), threads_share_block=True)
        # At least two blocks, or one thread would do it all.
        half = round_up(ceil_div(tiles, 2), tile.rows)
        return WinogradPlan(outputs, tile, min(block, half), threads_share_block=False)

    def cost(outputs: int) -> float:
        weight_bytes = size * (outputs + 2) ** 2 * shape.channels * shape.filters
        cycles = _estimated_cycles(shape, cpu, outputs, operand)
        return 2 * cpu.lanes * cycles + PRICE_OF_A_BYTE * weight_bytes

    best, second, third = (sorted(_output_sizes(operand), key=cost) * 3)[:3]
    yield from (plan(best), plan(second), plan(best, shared=False), plan(best, 1))
    for outputs in (best, second):
        yield from (plan(outputs, share=share, shared=False) for share in (3, 1.5, 6))
        yield from (plan(outputs, rank) for rank in (1, 2, 3))
        yield from (plan(outputs, share=share, shared=True) for share in (1, 0.25))
    yield from (plan(third), plan(third, shared=False))
    yield from (plan(best, rank, shared=False) for rank in (1, 2, 3))
    yield from (plan(best, rank) for rank in (4, 5))


def _tile_count(shape: ConvShape[int], outputs: int) -> int:
    per_image = ceil_div(shape.rows.outputs, outputs) * ceil_div(shape.columns.outputs, outputs)
    return shape.batch * per_image


def _estimated_cycles(
    shape: ConvShape[int], cpu: CpuSpec, outputs: int, operand: NumberFormat
) -> float:
    """`outputs` 0 is the direct kernel. Larger tiles save arithmetic but inflate the weights."""
    steps = shape.channels * operand.bytes / FP32.bytes
    weight_vectors = steps * ceil_div(shape.filters, cpu.lanes)
    # Two multiply-adds a cycle, or about four bytes of weights a cycle from memory.
    loading = cpu.lanes * (0.75 if operand == BF16 else 1)

    if outputs == 0:
        return 9 * weight_vectors * max(shape.pixels / 2 * DIRECT_OVERHEAD, loading)
    tiles = _tile_count(shape, outputs)
    transformed = ceil_div(shape.channels, cpu.lanes) + ceil_div(shape.filters, cpu.lanes)
    return (outputs + 2) ** 2 * (weight_vectors * max(tiles / 2, loading) + 4 * tiles * transformed)
