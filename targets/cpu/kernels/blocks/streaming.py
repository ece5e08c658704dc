"""Few rows: each word is unpacked in registers as it arrives, at the speed of the memory.

Memory is read fastest in several long streams. So the panels are cut into that many runs, and a job
takes one from each. Its panels take turns, span by span.
"""

from collections.abc import Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.blocks.activations import Activations
from targets.cpu.kernels.blocks.layer import Layer
from targets.cpu.kernels.blocks.plans import FEW_ROWS, Streaming
from targets.cpu.kernels.blocks.spans import in_runs
from targets.cpu.kernels.blocks.tiles import TileProducts, Totals, hidden_count
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK, jobs
from targets.cpu.primitives.microkernel import RegisterTile
from targets.ir.blocks.format import PANEL
from targets.ir.expressions import Expr
from targets.ir.rounding import ceil_div, round_up
from targets.tir.arithmetic import Arithmetic
from targets.tir.loops import either, let, unravel_index, when

# How far ahead of its use a word is asked for.
_FETCH_WORDS = 256


def stream(layer: Layer, plan: Streaming) -> None:
    rows, (*others, largest) = layer.rows, plan.tiles
    most = round_up(rows if isinstance(rows, int) else FEW_ROWS, largest.rows)
    filled = round_up(rows, largest.rows)
    for tile in reversed(others):
        filled = tirx.Select(rows <= tile.rows, T.int64(tile.rows), filled)
    activations, filled = Activations(layer.spans, plan.product, plan.digits, most), let(filled)
    with T.serial(filled) as row:
        layer.prepare(activations, row)

    count = ceil_div(layer.layout.panels, plan.streams)
    with jobs(count, layer.layout.words >= 4 * MIN_PARALLEL_WORK) as number:
        job = _Job(layer, plan, activations, number, count, most)

        def by_size(tiles: Sequence[RegisterTile]) -> None:
            tile, *larger = tiles

            def multiply() -> None:
                with T.serial(1 if larger or tile.rows == most else filled // tile.rows) as each:
                    job.multiply(tile, each * tile.rows)

            either(not larger or rows <= tile.rows, multiply, lambda: by_size(larger))

        by_size(plan.tiles)
        job.write()


class _Job:
    """It has panel `number`, and every `count`th after it, and totals for `most` rows."""

    def __init__(
        self,
        layer: Layer,
        plan: Streaming,
        activations: Activations,
        number: Expr,
        count: int,
        most: int,
    ) -> None:
        self._layer, self._plan, self._activations = layer, plan, activations
        self._number, self._count, self._panel_totals = number, count, most * PANEL
        self._totals = Arithmetic("local").array("float32", plan.streams * self._panel_totals)
        layer.clear(self._totals, plan.streams * self._panel_totals)

    def _panel(self, stream: Expr) -> Expr:
        return let(self._number + stream * self._count)

    def multiply(self, tile: RegisterTile, row: Expr) -> None:
        layer, product, lanes = self._layer, self._plan.product, self._layer.vectors.lanes
        parts = PANEL // lanes // tile.vectors

        def add(span: Expr, lines: int) -> None:
            ahead = let(layer.spans.starts(span)[1] + _FETCH_WORDS)
            with T.serial(hidden_count(self._plan.streams * parts)) as turn:
                part, stream = unravel_index(turn, parts)
                vector = self._panel(stream) * (PANEL // lanes) + part * tile.vectors
                filters = layer.filters(product, vector, tile.vectors)
                for line in range(lines, lines + layer.header_lines):
                    layer.fetch(filters, ahead + line * PANEL)
                start = stream * self._panel_totals + row * PANEL + part * tile.vectors * lanes
                codes = layer.codes(product, filters, span, ahead)
                products = TileProducts(layer.vectors, self._activations, row, tile.rows, filters)
                products.add_span(span, lines, codes, Totals(self._totals, start, PANEL))

        in_runs(layer.layout.lines, layer.spans.lines, add)

    def write(self) -> None:
        layer = self._layer
        with T.serial(self._plan.streams) as stream:
            panel = self._panel(stream)
            with when(panel < layer.layout.panels):
                totals = Totals(self._totals, stream * self._panel_totals, PANEL)
                layer.write(totals, 0, layer.rows, panel * PANEL)
