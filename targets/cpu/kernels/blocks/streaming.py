"""Few rows: each word is unpacked in registers as it arrives, at the speed of the memory."""

from collections.abc import Iterable, Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.blocks.activations import Activations
from targets.cpu.kernels.blocks.layer import Layer
from targets.cpu.kernels.blocks.plans import FEW_ROWS, Streaming
from targets.cpu.kernels.blocks.spans import in_runs
from targets.cpu.kernels.blocks.tiles import Codes, TileProducts, Totals
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK, jobs
from targets.cpu.primitives.microkernel import RegisterTile
from targets.ir.blocks.format import PANEL
from targets.ir.expressions import Buffer, Expr
from targets.ir.rounding import ceil_div, round_up
from targets.tir.arithmetic import Arithmetic
from targets.tir.loops import either, let
from targets.tir.scalars import as_expression, select

# How far ahead of its use a word is asked for.
_FETCH_WORDS = 1024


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
    """One tile of rows by a job's panels."""
    lanes, width = layer.vectors.lanes, plan.panels * PANEL
    with T.serial(width // (tile.vectors * lanes)) as part:
        first = part * tile.vectors
        filters = layer.filters(plan.product, job * (width // lanes) + first, tile.vectors)
        products = TileProducts(layer.vectors, activations, row, tile.rows, filters)

        def add(span: Expr, lines: int) -> None:
            ahead = _fetched_word(layer, plan, span)

            def read(line: Expr) -> Iterable[Sequence[Expr]]:
                layer.fetch(filters, ahead + line * PANEL)
                return unpacked.read(line)

            for line in range(lines, lines + layer.header_lines):
                layer.fetch(filters, ahead + line * PANEL)
            unpacked = layer.codes(plan.product, filters, span)
            codes = Codes(unpacked.steps, read)
            products.add_span(
                span, lines, codes, Totals(totals, row * width + first * lanes, width)
            )

        in_runs(layer.layout.lines, layer.spans.lines, add)


def _fetched_word(layer: Layer, plan: Streaming, span: Expr) -> Expr:
    """Counted from a panel's start. Past its end comes the same panel of the next job."""
    size = layer.layout.panel_words
    word = as_expression(layer.spans.starts(span)[1], "int32") + min(_FETCH_WORDS, size)
    return let(select(word < size, word, word + (plan.panels - 1) * size))
