"""Deal out a matrix product whose rows are staged in tiles, and whose weights come in panels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.primitives.jobs import jobs
from targets.cpu.primitives.tensors import unsimplified
from targets.ir.expressions import Buffer, Expr
from targets.ir.rounding import ceil_div
from targets.tir.loops import let, unravel_index
from targets.tir.scalars import as_expression, smaller

# Rows that several jobs read are staged beforehand, in bands of at most this size.
BAND_BYTES = 2**21
# A job of that staging takes at least this much, so that a few rows stay on one thread.
STAGING_JOB_BYTES = 2**12


@dataclass(frozen=True)
class Slot:
    """The place of one tile's rows, in buffers that have room for several tiles."""

    buffers: Sequence[Buffer]
    index: Expr


class Staging(Protocol):
    """It puts each tile's rows into `tile_bytes` of scratch, unless that is 0."""

    tile_bytes: int

    def allocate(self, tiles: Expr) -> Sequence[Buffer]: ...

    def stage(self, index: Expr, slot: Slot) -> None: ...


@dataclass(frozen=True)
class Chunk:
    """The `count` tiles from `first` on, which are staged from `start` on."""

    first: Expr
    count: Expr
    start: Slot

    def slot(self, block: Expr) -> Slot:
        return Slot(self.start.buffers, self.start.index + block)


@dataclass(frozen=True)
class PanelJobs:
    """One job calls `compute(panel, chunk)` for up to `panels` panels, and `blocks` tiles.

    A job that has all the panels stages its own tiles.
    """

    staging: Staging
    compute: Callable[[Expr, Chunk], None]
    panel_count: int
    panels: int
    blocks: int
    is_worth_threads: bool = True

    def emit(self, tiles: Expr) -> None:
        if not self.staging.tile_bytes or self.panels >= self.panel_count:
            return self._emit_jobs(0, tiles, ())
        band = max(1, BAND_BYTES // (self.staging.tile_bytes * self.blocks)) * self.blocks
        staged = self.staging.allocate(smaller(tiles, band))
        if isinstance(tiles, int) and tiles <= band:
            return self._emit_band(0, tiles, staged)
        with T.serial(ceil_div(tiles, band)) as turn:
            count = unsimplified(smaller(tiles - turn * band, band))
            self._emit_band(let(turn * band), count, staged)

    def _emit_band(self, first: Expr, tiles: Expr, staged: Sequence[Buffer]) -> None:
        share = ceil_div(STAGING_JOB_BYTES, self.staging.tile_bytes)
        with (
            jobs(ceil_div(tiles, share)) as job,
            T.serial(smaller(tiles - job * share, share)) as i,
        ):
            index = unsimplified(job * share + i)
            self.staging.stage(first + index, Slot(staged, index))
        self._emit_jobs(first, tiles, staged)

    def _emit_jobs(self, first: Expr, tiles: Expr, staged: Sequence[Buffer]) -> None:
        chunks, passes = ceil_div(tiles, self.blocks), ceil_div(self.panel_count, self.panels)
        with jobs(chunks * passes, self.is_worth_threads) as job:
            part, number = unravel_index(job, passes)
            # In 64 bits, since the product may not fit 32.
            top, bottom = (
                unsimplified(tirx.truncdiv(as_expression(number + end, "int64") * tiles, chunks))
                for end in (0, 1)
            )
            stages_own = self.staging.tile_bytes and not staged
            start = Slot(self.staging.allocate(self.blocks), 0) if stages_own else Slot(staged, top)
            chunk = Chunk(unsimplified(first + top), unsimplified(bottom - top), start)
            if stages_own:
                with T.serial(chunk.count) as block:
                    self.staging.stage(chunk.first + block, chunk.slot(block))
            with T.serial(smaller(self.panel_count - part * self.panels, self.panels)) as i:
                self.compute(unsimplified(part * self.panels + i), chunk)
