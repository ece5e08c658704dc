"""Weights in a few bits as the right matrix of a product. They are unpacked as a tile is filled.

So they cross global memory packed, in the layout that every target reads.
"""

from dataclasses import dataclass

import numpy as np

from targets.cuda.device import call, named, pointer
from targets.cuda.gemm.loading import Loader
from targets.cuda.tiling.feeds import BlockFeed
from targets.ir.blocks.format import PANEL, WORD, BlockLayout
from targets.ir.blocks.weights import BlockWeights
from targets.ir.expressions import Buffer, Expr
from targets.ir.formula_task import Parameter
from targets.tir.scalars import smaller

_CPP_TYPES = {"float16": named("Half"), "float32": "float", "uint8": "unsigned char"}


def panel_type(layout: BlockLayout) -> str:
    """The `Panel` of blocks.h."""
    kind = layout.format
    return named(
        "Panel", kind.bits, layout.block_lines, layout.lines, layout.zeros_start,
        layout.codes_start, _CPP_TYPES[kind.scale_type], _CPP_TYPES[kind.zero_type or "uint8"],
    )  # fmt: skip


@dataclass(frozen=True)
class Panels:
    """It stands where `PackedWeights` would."""

    layout: BlockLayout

    @property
    def size(self) -> int:
        return self.layout.words

    @property
    def parameter(self) -> Parameter:
        return Parameter(WORD, (self.size,))

    def pack(self, weights: BlockWeights) -> np.ndarray:
        return weights.words


@dataclass(frozen=True)
class PanelRows:
    """The source of a block's right tiles. Rows beyond the last filter repeat it."""

    layout: BlockLayout
    buffer: Buffer
    first_filter: Expr

    stride = 1

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        """Where the filter's panel starts, and its place in it."""
        filter_ = smaller(self.first_filter + row, self.layout.filters - 1)
        return filter_ // PANEL * self.layout.panel_words, filter_ % PANEL

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        """Only the panel. The device's code finds the line and the block in it."""
        return row[0], True


class UnpackingLoader(Loader):
    _feed: BlockFeed

    @property
    def _chunk(self) -> str:
        return named("PackedChunk", named(self._feed.operand.name), panel_type(self._feed.layout))

    def fetch(self, step: Expr, slot: Expr) -> None:
        with self._each_turn() as (turn, _, chunk):
            described = tuple(array[turn] for array in self._described)
            panel, _ = self._source.locate(described, chunk, step)
            depth = (step * self._tiles.chunks + chunk) * self._feed.length
            held, start = self._held_for(turn), pointer(self._source.buffer, panel)
            call(f"{self._chunk}::fetch", held, start, described[1], depth)

    def _publish_chunk(self, slot: Expr, turn: Expr, row: Expr, chunk: Expr) -> None:
        function = f"{self._chunk}::publish<{self._tiles.layout}>"
        call(function, self._tiles.at(slot), row, chunk, self._held_for(turn))

    def _held_for(self, turn: Expr) -> Expr:
        return pointer(self._held, turn * self._feed.held_per_chunk)
