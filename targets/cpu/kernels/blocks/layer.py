"""A layer's tensors inside its kernel: the rows that it reads, its weights and its results."""

from collections.abc import Iterable, Sequence

from tvm.tirx.script import builder as T

from targets.cpu.kernels.blocks.activations import Activations
from targets.cpu.kernels.blocks.panels import FilterVector
from targets.cpu.kernels.blocks.products import Product
from targets.cpu.kernels.blocks.spans import Spans
from targets.cpu.kernels.blocks.tiles import Codes, Totals
from targets.cpu.primitives.tensors import ResultWriter, channels_last_source, flat_offset
from targets.cpu.primitives.vectors import Vectors, prefetch
from targets.cpu.spec import CpuSpec
from targets.ir.blocks.format import PANEL
from targets.ir.conv_task import ConvTask
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.rounding import ceil_div
from targets.tir.loops import ConvBuffers, let, when
from targets.tir.scalars import smaller


class Layer:
    def __init__(self, task: ConvTask, buffers: ConvBuffers, cpu: CpuSpec) -> None:
        self._task, self._buffers, self._cpu, self.vectors = task, buffers, cpu, Vectors(cpu.lanes)
        self.layout, self.spans = task.layout, Spans(task.layout)
        self._source, self._placement = channels_last_source(task, buffers)
        self.rows = in_kernel(task.shape.pixels)

    def prepare(self, activations: Activations, row: Expr) -> None:
        """Rows past the last repeat it, so that all tiles have the same size."""
        own = let(smaller(row, self.rows - 1))
        activations.write(row, self._source, let(flat_offset(self._task, self._placement, own)))

    def filters(self, product: Product, first: Expr, count: int) -> list[FilterVector]:
        """Neighbouring vectors, from number `first` on."""
        words, cpu = self._buffers.weights, self._cpu
        return [FilterVector(self.layout, words, cpu, product, first + v) for v in range(count)]

    def codes(
        self,
        product: Product,
        filters: Sequence[FilterVector],
        span: Expr,
        ahead: Expr | None = None,
    ) -> Codes:
        """A span's codes, unpacked line by line. As many lines are fetched, from word `ahead`."""
        block, first = self.spans.starts(span)
        zeros = [each.zeros(block) if product.is_float else None for each in filters]

        def read(line: Expr) -> Iterable[Sequence[Expr]]:
            if ahead is not None:
                self.fetch(filters, ahead + line * PANEL)
            steps = (f.steps(first + line * PANEL, z) for f, z in zip(filters, zeros, strict=True))
            return zip(*steps, strict=True)

        return Codes(self.layout.format.codes_per_word // product.depth, read)

    @property
    def header_lines(self) -> int:
        """The cache lines that a block's scales and zeros take."""
        return ceil_div(self.layout.codes_start, PANEL)

    def fetch(self, filters: Sequence[FilterVector], word: Expr) -> None:
        """Ask for the cache line that is this far from the start of each of the filters' panels."""
        for each in filters[:: PANEL // self.vectors.lanes]:
            prefetch(self._buffers.weights, each.panel + word)

    def clear(self, totals: Buffer, count: Expr) -> None:
        vectors = self.vectors
        with T.serial(count // vectors.lanes) as i:
            vectors.store(totals, i * vectors.lanes, vectors.constant(0))

    def write(self, totals: Totals, first_row: Expr, rows: Expr, first_filter: Expr) -> None:
        """Each row's whole vectors of totals, and then any left at the layer's end."""
        vectors, lanes, filters = self.vectors, self.vectors.lanes, self.layout.filters
        writer = ResultWriter(self._task, self._buffers, vectors, filters)
        first_filter, width = let(first_filter), totals.width
        count = width // lanes
        whole = let(smaller((filters - first_filter) // lanes, count)) if filters % width else count
        with T.serial(rows) as row:
            pixel = writer.flat_pixel(let(first_row + row))
            if filters >= lanes:
                with T.serial(whole) as v:
                    value = vectors.load(totals.buffer, totals.start + row * width + v * lanes)
                    writer.write(value, pixel, let(first_filter + v * lanes))
            if rest := filters % lanes:
                with when(first_filter + width > filters):
                    value = vectors.load(totals.buffer, totals.start + row * width + whole * lanes)
                    last = ResultWriter(self._task, self._buffers, vectors, rest)
                    last.write(value, pixel, filters - rest)
