"""An int8 convolution or matmul as a matrix product, with a row for each pixel."""

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import instruction_for, pair_products_for
from targets.cpu.kernels.int8.bounded import BoundedProducts
from targets.cpu.kernels.int8.centered import AdaptiveProducts, CenteredProducts
from targets.cpu.kernels.int8.panel_jobs import Chunk, PanelJobs
from targets.cpu.kernels.int8.plans import DensePlan, FilterPanels
from targets.cpu.kernels.int8.products import WORD_BYTES, DirectProducts, Products
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK
from targets.cpu.primitives.tensors import ResultWriter, flat_offset, unsimplified
from targets.cpu.primitives.vectors import CACHE_LINE_BYTES, Vectors, prefetch
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvTask
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.rounding import ceil_div
from targets.ir.views import CHANNEL
from targets.tir.arithmetic import Arithmetic
from targets.tir.kernels import Kernel
from targets.tir.loops import ConvBuffers, conv_function, let
from targets.tir.scalars import smaller


def dense_kernel(task: ConvTask, plan: DensePlan, cpu: CpuSpec) -> Kernel:
    kernel = _DenseKernel(task, plan, cpu)
    return Kernel("int8_conv", conv_function(task, kernel.weight_count, kernel.emit), kernel.pack)


def _products_for(task: ConvTask, plan: DensePlan, cpu: CpuSpec) -> Products:
    pairs, way = pair_products_for(cpu), plan.way
    if pairs and way.is_bounded:
        return BoundedProducts(task, pairs, cpu.lanes, plan.tile, way.gathers)
    if pairs and way.centered_words:
        if way.centered_words == 2:
            return AdaptiveProducts(task, pairs, cpu.lanes, plan.tile)
        return CenteredProducts(task, pairs, cpu.lanes, plan.tile, words=1)
    return DirectProducts(task, instruction_for(task.types, cpu), plan.tile, way.gathers)


class _DenseKernel:
    def __init__(self, task: ConvTask, plan: DensePlan, cpu: CpuSpec) -> None:
        self._task, self._shape, self._plan, self._cpu = task, task.shape, plan, cpu
        self._products = products = _products_for(task, plan, cpu)
        self._filters = FilterPanels(task.shape.group_filters, cpu.lanes, plan.tile.vectors)
        self._panel_count = task.shape.groups * self._filters.count
        self._panel_bytes = products.panel_bytes
        self.weight_count = self._panel_count * self._panel_bytes

    def pack(self, weights: np.ndarray) -> np.ndarray:
        matrices = self._products.windows.matrices(weights)
        return self._products.pack(self._filters.pack(matrices)).ravel()

    def emit(self, buffers: ConvBuffers) -> None:
        plan, shape = self._plan, self._shape
        self._buffers, self._pixels = buffers, in_kernel(shape.pixels)
        self._writer = ResultWriter(
            self._task, buffers, self._filters.wide, shape.group_filters, self._cpu
        )
        self._products.windows.prepare(buffers)
        work = shape.hinted.pixels * self.weight_count // (WORD_BYTES * self._cpu.lanes)
        is_worth_threads = work >= 2 * MIN_PARALLEL_WORK or not isinstance(self._pixels, int)
        dealer = PanelJobs(
            self._products, self._compute, self._panel_count, plan.panels, plan.blocks,
            is_worth_threads,
        )  # fmt: skip
        dealer.emit(ceil_div(self._pixels, plan.tile.rows))

    def _compute(self, panel: Expr, chunk: Chunk) -> None:
        plan, products, weights = self._plan, self._products, self._buffers.weights
        rows, width, vectors = plan.tile.rows, self._filters.width, Vectors(self._cpu.lanes)
        start = let(panel * self._panel_bytes)
        group = panel // self._filters.count if self._shape.groups > 1 else 0
        # Over its tiles, a panel fetches the next one evenly, unless they all stay in cache.
        pace = unsimplified(tirx.truncdiv(products.step_bytes + chunk.count - 1, chunk.count))
        tiles = min(ceil_div(self._shape.hinted.pixels, rows), plan.blocks)
        lines = ceil_div(products.step_bytes, CACHE_LINE_BYTES * tiles)
        waiting = Arithmetic("local").array("int32", plan.blocks * rows * width)
        with T.serial(chunk.count) as block:
            index = unsimplified(chunk.first + block)
            ahead = unsimplified(start + self._panel_bytes + block * products.steps * pace)

            def fetch(step: Expr) -> None:
                for line in range(lines if plan.panels < self._panel_count else 0):
                    prefetch(weights, ahead + step * pace + line * CACHE_LINE_BYTES)

            self._fetch_operands(let(index * rows), panel)
            sums = products.multiply(index, chunk.slot(block), group, weights, start, fetch)
            for i, value in enumerate(value for row in sums for value in row):
                vectors.store(waiting, block * rows * width + i * vectors.lanes, value)
        first = unsimplified(chunk.first * rows)
        self._finish(waiting, first, smaller(self._pixels - first, chunk.count * rows), panel)

    def _finish(self, sums: Buffer, first: Expr, count: Expr, panel: Expr) -> None:
        filters, writer = self._filters, self._writer
        together = filters.pixels_together
        together = min(together, self._pixels) if isinstance(self._pixels, int) else together
        with T.serial(filters.across) as v:
            writer.write_run(
                unsimplified(count),
                lambda row: filters.wide.load(sums, row * filters.width + v * filters.wide.lanes),
                lambda row: writer.flat_pixel(first + row),
                filters.channel(panel, v),
                together,
            )

    def _fetch_operands(self, first: Expr, panel: Expr) -> None:
        """The lines of a large result and of its residuals, while the sums hide the wait."""
        task, buffers = self._task, self._buffers
        pairs = zip((task.result, *task.operands), (buffers.result, *buffers.operands), strict=True)
        for tensor, buffer in pairs:
            placement, size = tensor.placement, np.dtype(tensor.parameter.dtype).itemsize
            most_pixels = self._cpu.l2_bytes // (self._shape.filters * size)
            is_small = isinstance(self._pixels, int) and self._pixels <= most_pixels
            if is_small or placement.stride(CHANNEL) != 1 or not placement.pixel_stride():
                continue
            channel = self._filters.channel(panel, 0)
            for row in range(self._plan.tile.rows):
                for lane in range(0, self._filters.width, CACHE_LINE_BYTES // size):
                    prefetch(buffer, flat_offset(task, placement, first + row) + channel + lane)
