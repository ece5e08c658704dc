"""Choose how an int8 convolution or matmul multiplies, and how its work is cut into jobs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from targets.cpu.instructions import (
    CpuInstruction,
    instruction_for,
    multiplies_byte_pairs,
    pair_products_for,
)
from targets.cpu.kernels.int8.bounded import MAX_BOUNDED_DEPTH
from targets.cpu.kernels.int8.products import WORD_BYTES
from targets.cpu.kernels.int8.windows import Windows
from targets.cpu.kernels.int8.winograd_transforms import MAX_CHANNELS, TRANSFORMS
from targets.cpu.primitives.microkernel import MAX_ROWS, MAX_VECTORS, ChannelVectors, RegisterTile
from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.tensors import REGISTERS_TOGETHER
from targets.cpu.primitives.vectors import Vectors
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import FEW_WIDE_PAIRS, RARE_WIDE_PAIRS, ConvShape, ConvTask
from targets.ir.dtypes import FIXED_MATMUL_TYPES
from targets.ir.expressions import Expr
from targets.ir.rounding import ceil_div
from targets.tir.loops import let

PAIRS = FIXED_MATMUL_TYPES["int16"]
WANTED_JOBS = 16
# A panel of weights passes over at most this many pixels, whose results' lines stay in cache.
MAX_CHUNK_PIXELS = 128
# Threads that share a row of bytes each write at least a cache line of it, if they can.
LINE_FILTERS = 64
# Tiles for a dynamic number of pixels suit this many. Small multiples of 8 are the usual ones.
DYNAMIC_PIXELS = 24
# From this many filters and this depth on, centering a row pays even if its values spread widely.
MIN_CENTERED_FILTERS, MIN_CENTERED_DEPTH = 128, 24
# A word of weights is wide if it is so for any filter of its panel, so those panels are narrow.
MAX_BOUNDED_VECTORS = 2
# Winograd's weights take memory, so its estimate must be under this share of the direct kernel's.
WINOGRAD_MARGIN = 0.85


@dataclass(frozen=True)
class Way:
    """If it `gathers`, each window is first staged as a row.

    With `centered_words`, a step takes up to that many words of centered bytes. If it `is_bounded`,
    the weights prove that the bytes need no centering.
    """

    gathers: bool
    centered_words: int = 0
    is_bounded: bool = False

    @property
    def byte_words(self) -> int:
        """How many words a step of `pmaddubsw` takes, or 0 if another instruction multiplies."""
        return 2 if self.is_bounded else self.centered_words

    def __str__(self) -> str:
        if self.centered_words:
            return f" centered={self.centered_words}"
        return (" bounded" if self.is_bounded else "") + (" gathered" if self.gathers else "")


_PLAIN = Way(gathers=False)


@dataclass(frozen=True)
class DensePlan:
    """One job computes up to `blocks` register tiles of pixels by `panels`."""

    tile: RegisterTile
    way: Way
    blocks: int
    panels: int

    def __str__(self) -> str:
        return f"int8 {self.tile}{self.way} blocks={self.blocks} panels={self.panels}"


@dataclass(frozen=True)
class WinogradPlan:
    """Squares of `outputs` by `outputs` pixels are the rows. The rest is as in a `DensePlan`."""

    outputs: int
    tile: RegisterTile
    blocks: int
    panels: int

    def __str__(self) -> str:
        return (
            f"int8-winograd F{self.outputs} {self.tile} blocks={self.blocks} panels={self.panels}"
        )


Plan = TypeVar("Plan", DensePlan, WinogradPlan)


class FilterPanels:
    """Covers a group's filters with `count` panels that are one register tile wide.

    A panel is finished in `across` `wide` vectors, since several registers make one of bytes.
    """

    def __init__(self, filters: int, lanes: int, vectors: int) -> None:
        most = min(max(16, 2 * lanes), filters)
        widths = (n * lanes for n in (2, 4) if vectors % n == 0 and n * lanes <= most)
        self.wide, self.width = Vectors(max(widths, default=lanes)), vectors * lanes
        self._cover, self.across = (
            ChannelVectors(filters, self.wide.lanes),
            self.width // self.wide.lanes,
        )
        self.pixels_together = REGISTERS_TOGETHER * lanes // self.wide.lanes
        self.count = ceil_div(self._cover.count, self.across)

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        """[..., depth, filters] as [panels, depth, width]."""
        panels = self._cover.pack(matrices, self.across, "int8")
        return panels.reshape(-1, matrices.shape[-2], self.width)

    def channel(self, panel: Expr, vector: Expr) -> Expr:
        """The first filter of a panel's wide vector. Panels are counted through all the groups."""
        index = panel % self.count * self.across + vector
        start = self._cover.start(index, may_exceed=self._cover.count % self.across != 0)
        return let(panel // self.count * self._cover.channels + start)


def dense_plans(task: ConvTask, cpu: CpuSpec) -> Iterator[DensePlan]:
    """The rule's plan, and then its neighbours, the most promising first. Some may be equal."""
    shape, instruction = task.shape, instruction_for(task.types, cpu)
    pixels = shape.pixels if isinstance(shape.pixels, int) else DYNAMIC_PIXELS
    ways = _ways(task, cpu, instruction)
    rules = [
        [
            _cut_into_jobs(shape, cpu, instruction, tile, way)
            for tile in _ranked_tiles(shape, cpu, instruction, pixels, way)
        ]
        for way in ways
    ]
    yield from (plans[0] for plans in rules)
    rule, *others = rules[0]
    yield from others[:2]
    yield from _with_other_jobs(rule, _panel_count(shape, cpu, rule.tile))
    yield from (plan for plans in rules[1:] for plan in plans[1:3])


def _with_other_jobs(rule: Plan, panel_count: int) -> Iterator[Plan]:
    for factor in (2, 0.5, 4, 0.25):
        yield replace(rule, blocks=max(1, int(rule.blocks * factor)))
        yield replace(rule, panels=min(panel_count, max(1, int(rule.panels * factor))))
    yield replace(rule, blocks=min(rule.blocks, 4), panels=panel_count)


def _ways(task: ConvTask, cpu: CpuSpec, instruction: CpuInstruction) -> list[Way]:
    """The rule's comes first."""
    shape, depth = task.shape, task.shape.taps * task.shape.group_channels
    if shape.groups > 1:
        return [Way(gathers=False)]
    recoding = Recoding(task, instruction.left_bytes or "int16")
    # Staging a row is the quicker way to convert it, unless its neighbours share its bytes.
    gathers = shape.taps == 1 and Windows(task, recoding, instruction.depth).is_copied
    # A small window of a picture wastes less of its pairs as one row.
    gathers = gathers or (depth <= 32 and not instruction.left_bytes)
    plain = [Way(gathers), Way(not gathers)]
    if not multiplies_byte_pairs(cpu):
        return plain
    centered = [Way(gathers=True, centered_words=words) for words in (2, 1)]
    pays = shape.filters >= MIN_CENTERED_FILTERS and depth >= MIN_CENTERED_DEPTH
    others = [*centered, *plain] if pays else [*plain, *centered]
    if task.wide_pairs > FEW_WIDE_PAIRS or depth > MAX_BOUNDED_DEPTH:
        return others
    windows = Windows(task, Recoding(task, "uint8"), WORD_BYTES)
    bounded = Way(windows.runs > 1 or (shape.taps == 1 and windows.is_copied), is_bounded=True)
    # Wide words are slower than centered ones, and about as quick as the plain way's.
    others.insert(1 if pays and task.wide_pairs > RARE_WIDE_PAIRS else 0, bounded)
    return others


def _ranked_tiles(
    shape: ConvShape, cpu: CpuSpec, instruction: CpuInstruction, pixels: int, way: Way = _PLAIN
) -> list[RegisterTile]:
    """The first one's width does not depend on the pixels, and so neither does the packing."""
    words = way.byte_words

    def fits(tile: RegisterTile) -> bool:
        if not words:
            return tile.fits(cpu, instruction.temporaries)
        # The sums, the weights, the inputs and a product. The constant can stay in memory.
        return (tile.rows + words) * tile.vectors + words + 2 <= cpu.vector_registers

    def cost(tile: RegisterTile, rows: int) -> float:
        panels = _panel_count(shape, cpu, tile)
        # A low tile reads its weights faster than the second level of cache gives them.
        loads = 0.4 * (tile.rows + tile.vectors) * ceil_div(rows, tile.rows) * panels
        return tile.cost(instruction, rows, panels * tile.vectors) + loads

    most = MAX_BOUNDED_VECTORS if way.is_bounded else MAX_VECTORS
    vectors = min(ceil_div(shape.group_filters, cpu.lanes), most)
    tiles = [RegisterTile(r + 1, v + 1) for r in range(MAX_ROWS) for v in range(vectors)]
    tiles = [tile for tile in tiles if fits(tile)]
    # Widths that are powers of two make whole registers of bytes.
    width = min(tiles, key=lambda t: cost(t, 840) * (1 if t.vectors in (1, 2, 4) else 1.1)).vectors
    return sorted(tiles, key=lambda tile: (tile.vectors != width, cost(tile, pixels)))


def _panel_count(shape: ConvShape, cpu: CpuSpec, tile: RegisterTile) -> int:
    return shape.groups * ceil_div(shape.group_filters, tile.vectors * cpu.lanes)


def _cut_into_jobs(
    shape: ConvShape, cpu: CpuSpec, instruction: CpuInstruction, tile: RegisterTile, way: Way
) -> DensePlan:
    depth, count = shape.taps * shape.group_channels, _panel_count(shape, cpu, tile)
    tile_bytes = tile.rows * depth * (1 if way.byte_words else WORD_BYTES // instruction.depth)
    # A dynamic size may be as small as 1.
    sizes = shape.batch, *(window.outputs for window in shape.windows)
    least = ceil_div(math.prod(size for size in sizes if isinstance(size, int)), tile.rows)
    is_image = shape.taps > 1 and not isinstance(shape.pixels, int)
    tiles = max(least, ceil_div(shape.hinted.pixels, tile.rows)) if is_image else least
    if depth * shape.filters <= cpu.l2_bytes // 2 and (tiles >= 2 * WANTED_JOBS or count == 1):
        # The weights stay in cache, so each job finishes a few pixels that stay in the first level.
        most = min(cpu.l1_bytes // 3 // tile_bytes, MAX_CHUNK_PIXELS // 4 // tile.rows)
        blocks = max(2, min(most, tiles // (2 * WANTED_JOBS)))
        return DensePlan(tile, way, blocks, count)
    blocks = max(2, min(cpu.l2_bytes // 3 // tile_bytes, MAX_CHUNK_PIXELS // tile.rows))
    panels = max(1, min(LINE_FILTERS // (tile.vectors * cpu.lanes), count // WANTED_JOBS))
    if isinstance(shape.pixels, int):
        chunks = ceil_div(tiles, blocks)
        passes = ceil_div(count, panels)
        if passes * chunks < WANTED_JOBS:  # So few jobs could not be dealt out evenly.
            chunks = 2 * ceil_div(WANTED_JOBS // 2, passes) if passes % 2 else ceil_div(8, passes)
        blocks = min(blocks, ceil_div(tiles, chunks))
    return DensePlan(tile, way, blocks, panels)


def suits_winograd(shape: ConvShape) -> bool:
    windows = {(w.taps, w.stride, w.dilation) for w in (shape.rows, shape.columns)}
    is_plain = windows == {(3, 1, 1)} and shape.groups == 1 and shape.is_flat
    # The transformed weights are four times as many, and are indexed with 32 bits.
    fits = 64 * shape.channels * shape.filters < 2**31
    return is_plain and fits and shape.channels % 2 == 0 and 16 <= shape.channels <= MAX_CHANNELS


def prefers_winograd(task: ConvTask, cpu: CpuSpec) -> bool:
    return min((0, *TRANSFORMS), key=lambda size: _estimated_cycles(task, cpu, size)) != 0


def winograd_plans(task: ConvTask, cpu: CpuSpec) -> Iterator[WinogradPlan]:
    """The rule's plan, and then its neighbours, the most promising first. Some may be equal."""
    shape = task.shape.hinted

    def plan(outputs: int, rank: int = 0) -> WinogradPlan:
        squares, positions = _square_count(shape, outputs), (outputs + 2) ** 2
        tile = _ranked_tiles(shape, cpu, instruction_for(PAIRS, cpu), squares)[: rank + 1][-1]
        tiles, count = ceil_div(squares, tile.rows), _panel_count(shape, cpu, tile)
        weight_bytes = 2 * positions * shape.channels * shape.filters
        if weight_bytes <= 3 * cpu.l2_bytes // 4 and tiles >= WANTED_JOBS:
            return WinogradPlan(outputs, tile, 1 + (tiles >= 2 * WANTED_JOBS), count)
        # Each job reads all of its tiles' inputs, and writes their products.
        tile_bytes = positions * tile.rows * (2 * shape.channels + 4 * tile.vectors * cpu.lanes)
        chunks = ceil_div(tiles, max(2, 3 * cpu.l2_bytes // 4 // tile_bytes))
        chunks = max(chunks, ceil_div(WANTED_JOBS // 2, count))
        return WinogradPlan(outputs, tile, ceil_div(tiles, chunks), 1)

    best, second = sorted(TRANSFORMS, key=lambda size: _estimated_cycles(task, cpu, size))
    yield from (rule := plan(best), plan(second), plan(best, 1))
    yield from _with_other_jobs(rule, _panel_count(shape, cpu, rule.tile))


def _square_count(shape: ConvShape[int], outputs: int) -> int:
    per_image = ceil_div(shape.rows.outputs, outputs) * ceil_div(shape.columns.outputs, outputs)
    return shape.batch * per_image


def _estimated_cycles(task: ConvTask, cpu: CpuSpec, outputs: int) -> float:
    """`outputs` 0 is the direct kernel. Larger squares save arithmetic but inflate the weights."""
    shape, has_dot_product = task.shape.hinted, instruction_for(task.types, cpu).left_bytes
    weight_vectors = shape.channels * ceil_div(shape.filters, cpu.lanes)
    # Cycles for a vector of products of bytes, and of 16-bit integers.
    of_bytes, of_halves = (1 / 8, 1 / 4) if has_dot_product else (1 / 4, 3 / 8)
    if not pair_products_for(cpu):  # NEON multiplies only one 16-bit integer in each lane.
        of_bytes, of_halves = of_bytes if has_dot_product else 1 / 2, 1 / 2
    # About four bytes of weights a cycle come from memory.
    if outputs == 0:
        return WINOGRAD_MARGIN * 9 * weight_vectors * max(shape.pixels * of_bytes, cpu.lanes / 4)
    squares = _square_count(shape, outputs)
    transformed = ceil_div(shape.channels, cpu.lanes) + ceil_div(shape.filters, cpu.lanes)
    multiplying = weight_vectors * max(squares * of_halves, cpu.lanes / 2)
    return (outputs + 2) ** 2 * (multiplying + 3 * squares * transformed)
