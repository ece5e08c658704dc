"""Many rows: a slice of the weights is unpacked into the first cache, and all rows pass over it."""

from collections.abc import Iterator, Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.blocks.activations import Activations
from targets.cpu.kernels.blocks.layer import Layer
from targets.cpu.kernels.blocks.plans import Staging
from targets.cpu.kernels.blocks.tiles import Codes, TileProducts, Totals
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK, jobs
from targets.ir.blocks.format import PANEL
from targets.ir.expressions import Expr
from targets.ir.rounding import ceil_div
from targets.tir.evaluation import as_index
from targets.tir.loops import let, unravel_index
from targets.tir.scalars import smaller

_UNROLLED_FLOAT_STEPS = 4


def stage(layer: Layer, plan: Staging) -> None:
    tile, layout, lanes = plan.tile, layer.layout, layer.vectors.lanes
    tiles, width = let(ceil_div(layer.rows, tile.rows)), tile.vectors * lanes
    size = layer.rows * layout.depth // lanes if isinstance(tiles, int) else MIN_PARALLEL_WORK
    activations = Activations(layer.spans, plan.product, 1, as_index(tiles) * tile.rows)
    with jobs(as_index(tiles), size >= MIN_PARALLEL_WORK) as number, T.serial(tile.rows) as row:
        layer.prepare(activations, let(number * tile.rows + row))

    chunks, parts = let(ceil_div(tiles, plan.chunk_tiles)), ceil_div(layout.filters, width)
    with jobs(as_index(chunks * parts), size * parts >= MIN_PARALLEL_WORK) as number:
        part, chunk = unravel_index(number, parts)
        top, bottom = (let((chunk + end) * tiles // chunks) for end in (0, 1))
        job = _Job(layer, plan, activations, part, top, let(bottom - top))
        whole, rest = divmod(layout.lines, layer.spans.lines)
        with T.serial(ceil_div(whole, job.slice_spans)) as each:
            first = let(each * job.slice_spans)
            job.add_slice(first, let(smaller(whole - first, job.slice_spans)), layer.spans.lines)
        if rest:
            job.add_slice(whole, 1, rest)
        rows = smaller(bottom * tile.rows, layer.rows) - top * tile.rows
        layer.write(Totals(job.totals, 0, width), let(top * tile.rows), rows, part * width)


class _Job:
    """The filters of one `part` of the layer, by `tiles` of rows from number `top` on."""

    def __init__(
        self,
        layer: Layer,
        plan: Staging,
        activations: Activations,
        part: Expr,
        top: Expr,
        tiles: Expr,
    ) -> None:
        self._layer, self._plan, self._activations = layer, plan, activations
        self._top, self._tiles, tile, spans = top, tiles, plan.tile, layer.spans
        self._width = tile.vectors * layer.vectors.lanes
        self._span_words = spans.lines * activations.line_steps * self._width
        slices = ceil_div(spans.count, max(1, plan.slice_bytes // 4 // self._span_words))
        self.slice_spans = ceil_div(spans.count, slices)
        self._unpacked = T.alloc_buffer((self.slice_spans * self._span_words,), plan.product.dtype)
        self.totals = layer.vectors.allocate(plan.chunk_tiles * tile.rows * tile.vectors)
        layer.clear(self.totals, tiles * (tile.rows * self._width))
        self._filters = layer.filters(plan.product, part * tile.vectors, tile.vectors)

    def add_slice(self, first: Expr, count: Expr, lines: int) -> None:
        """`count` spans of this many lines, from number `first` on."""
        layer, height = self._layer, self._plan.tile.rows
        with T.serial(count) as span:
            self._unpack(let(first + span), lines, span)
        with T.serial(self._tiles) as number:
            row = let((self._top + number) * height)
            products = TileProducts(layer.vectors, self._activations, row, height, self._filters)
            totals = Totals(self.totals, let(number * (height * self._width)), self._width)
            self._fetch(first, count, number)
            if self._plan.product.is_float:
                products.add_weighted(first, count * lines, self._staged(0), totals)
            else:
                with T.serial(count) as span:
                    products.add_span(let(first + span), lines, self._staged(span), totals)

    def _unpack(self, span: Expr, lines: int, place: Expr) -> None:
        """Floats are scaled too, so that their sums can run on through the whole slice."""
        layer, product = self._layer, self._plan.product
        codes, block = layer.codes(product, self._filters, span), layer.spans.starts(span)[0]
        scales = [each.scales(block) for each in self._filters] if product.is_float else []
        with T.serial(lines) as line:
            for step, values in enumerate(codes.read(line)):
                for v, at in enumerate(self._places(place, line * codes.steps + step)):
                    value = values[v] * scales[v] if scales else values[v]
                    layer.vectors.store(self._unpacked, at, value)

    def _places(self, span: Expr, step: Expr) -> list[Expr]:
        start, lanes = span * self._span_words + step * self._width, self._layer.vectors.lanes
        return [start + lane for lane in range(0, self._width, lanes)]

    def _staged(self, span: Expr) -> Codes:
        steps = _UNROLLED_FLOAT_STEPS if self._plan.product.is_float else 1

        def read(group: Expr) -> Iterator[Sequence[Expr]]:
            for step in range(steps):
                places = self._places(span, group * steps + step)
                yield [T.bind(self._layer.vectors.load(self._unpacked, at)) for at in places]

        return Codes(steps, read)

    def _fetch(self, first: Expr, count: Expr, turn: Expr) -> None:
        """Each tile of rows asks for its share of this slice of the next job's weights."""
        layer = self._layer
        lines = count * (layer.spans.lines + layer.header_lines)
        share = let(tirx.truncdiv(lines + self._tiles - 1, self._tiles))
        ahead = ceil_div(self._width, PANEL) * layer.layout.panel_words
        start = let(ahead + layer.spans.starts(first)[1] + turn * share * PANEL)
        with T.serial(share) as line:
            layer.fetch(self._filters, start + line * PANEL)
