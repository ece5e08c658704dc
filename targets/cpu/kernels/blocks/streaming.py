"""Few rows: each word is unpacked in registers as it arrives, at the speed of the memory."""

from collections.abc import Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.blocks.activations import Activations
from targets.cpu.kernels.blocks.layer import Layer
from targets.cpu.kernels.blocks.plans import FEW_ROWS, Streaming
from targets.cpu.kernels.blocks.spans import in_runs
from targets.cpu.kernels.blocks.tiles import TileProducts, Totals
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK, jobs
from targets.cpu.primitives.microkernel import RegisterTile
from targets.ir.blocks.format import PANEL
from targets.ir.expressions import Buffer, Expr
from targets.ir.rounding import ceil_div, round_up
from targets.tir.arithmetic import Arithmetic
from targets.tir.loops import either, let


def stream(layer: Layer, plan: Streaming) -> None:
    rows, width, (*others, largest) = layer.rows, plan.panels * PANEL, plan.tiles
    most = round_up(rows if isinstance(rows, int) else FEW_ROWS, largest.rows)
    filled = round_up(rows, largest.rows)
    for tile in reversed(others):
        filled = tirx.Select(rows <= tile.rows, T.int64(tile.rows), filled)
    activations, filled = Activations(layer.spans, plan.product, plan.digits, most), let(filled)
    with T.serial(filled) as row:
        layer.prepare(activations, row)

    is_worth_threads = layer.layout.words >= 4 * MIN_PARALLEL_WORK
    with jobs(ceil_div(layer.layout.panels, plan.panels), is_worth_threads) as job:
        totals = Arithmetic("local").array("float32", most * width)
        layer.clear(totals, most * width)

        def by_size(tiles: Sequence[RegisterTile]) -> None:
            tile, *larger = tiles

            def multiply() -> None:
                with T.serial(1 if larger or tile.rows == most else filled // tile.rows) as number:
                    _multiply(layer, plan, tile, activations, totals, job, number * tile.rows)

            either(not larger or rows <= tile.rows, multiply, lambda: by_size(larger))

        by_size(plan.tiles)
        layer.write(totals, 0, rows, job * width, width)


def _multiply(
    layer: Layer,
    plan: Streaming,
    tile: RegisterTile,
    activations: Activations,
    totals: Buffer,
    job: Expr,
    row: Expr,
) -> None:
    """One tile of rows by a job's panels. The next job's are fetched meanwhile."""
    lanes, width = layer.vectors.lanes, plan.panels * PANEL
    with T.serial(width // (tile.vectors * lanes)) as part:
        first = part * tile.vectors
        filters = layer.filters(plan.product, job * (width // lanes) + first, tile.vectors)
        products = TileProducts(layer.vectors, activations, row, tile.rows, filters)

        def add(span: Expr, lines: int) -> None:
            for line in range(layer.span_cache_lines):
                layer.fetch(filters, plan.panels, span, line)
            codes = layer.codes(plan.product, filters, span)
            products.add_span(
                span, lines, codes, Totals(totals, row * width + first * lanes, width)
            )

        in_runs(layer.layout.lines, layer.spans.lines, add)
