"""An int8 convolution or matmul as a matrix product, with a row for each pixel."""

from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import instruction_for, pair_products_for
from targets.cpu.kernels.int8.centered import CenteredProducts
from targets.cpu.kernels.int8.dense_plans import DensePlan, epilogue_lanes
from targets.cpu.kernels.int8.products import WORD_BYTES, DirectProducts, Pixels, Products, Slot
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK, jobs
from targets.cpu.primitives.microkernel import ChannelVectors
from targets.cpu.primitives.tensors import ResultWriter, flat_offset, unsimplified
from targets.cpu.primitives.vectors import CACHE_LINE_BYTES, Vectors, prefetch
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvTask
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.rounding import ceil_div
from targets.ir.views import CHANNEL
from targets.tir.arithmetic import Arithmetic
from targets.tir.kernels import Kernel
from targets.tir.loops import ConvBuffers, conv_function, let, unravel_index
from targets.tir.scalars import as_expression, smaller

# Rows that several jobs read are staged beforehand, in bands of at most this size.
BAND_BYTES = 2**21
# A job of that staging takes at least this much, so that a few rows stay on one thread.
STAGING_JOB_BYTES = 2**12


def dense_kernel(task: ConvTask, plan: DensePlan, cpu: CpuSpec) -> Kernel:
    kernel = _DenseKernel(task, plan, cpu)
    return Kernel("int8_conv", conv_function(task, kernel.weight_count, kernel.emit), kernel.pack)


def _products_for(task: ConvTask, plan: DensePlan, cpu: CpuSpec) -> Products:
    if plan.centered_words and (pairs := pair_products_for(cpu)):
        return CenteredProducts(task, pairs, cpu.lanes, plan.tile, plan.centered_words)
    return DirectProducts(task, instruction_for(task.types, cpu), plan.tile, plan.gathers)


class _DenseKernel:
    def __init__(self, task: ConvTask, plan: DensePlan, cpu: CpuSpec) -> None:
        self._task, self._shape, self._plan, self._cpu = task, task.shape, plan, cpu
        self._products = products = _products_for(task, plan, cpu)
        filters, self._width = task.shape.group_filters, plan.tile.vectors * cpu.lanes
        self._wide = Vectors(epilogue_lanes(filters, cpu.lanes, plan.tile.vectors))
        self._filters = ChannelVectors(filters, self._wide.lanes)
        self._across = self._width // self._wide.lanes
        self._group_panels = ceil_div(self._filters.count, self._across)
        self._panel_count = task.shape.groups * self._group_panels
        self._panel_bytes = WORD_BYTES * self._width + products.steps * products.step_bytes
        self.weight_count = self._panel_count * self._panel_bytes

    def pack(self, weights: np.ndarray) -> np.ndarray:
        matrices = self._products.windows.matrices(weights)
        panels = self._filters.pack(matrices, self._across, "int8")
        return self._products.pack(panels.reshape(self._panel_count, -1, self._width)).ravel()

    def emit(self, buffers: ConvBuffers) -> None:
        plan, products = self._plan, self._products
        self._buffers, self._pixels = buffers, in_kernel(self._shape.pixels)
        self._writer = ResultWriter(self._task, buffers, self._wide, self._shape.group_filters)
        products.windows.prepare(buffers)
        tiles = ceil_div(self._pixels, plan.tile.rows)
        if not products.tile_bytes or plan.panels >= self._panel_count:
            return self._emit_jobs(0, tiles, None)
        band = max(1, BAND_BYTES // (products.tile_bytes * plan.blocks)) * plan.blocks
        staged = products.allocate(smaller(tiles, band))
        share = ceil_div(STAGING_JOB_BYTES, products.tile_bytes)
        if isinstance(tiles, int) and tiles <= band:
            self._emit_band(0, tiles, staged, share)
            return
        with T.serial(ceil_div(tiles, band)) as turn:
            count = unsimplified(smaller(tiles - turn * band, band))
            self._emit_band(let(turn * band), count, staged, share)

    def _emit_band(self, first: Expr, tiles: Expr, staged: Sequence[Buffer], share: int) -> None:
        with jobs(ceil_div(tiles, share)) as job:
            with T.serial(smaller(tiles - job * share, share)) as i:
                index = unsimplified(job * share + i)
                self._products.stage(self._pixels_of(first + index), Slot(staged, index))
        self._emit_jobs(first, tiles, staged)

    def _emit_jobs(self, first: Expr, tiles: Expr, staged: Sequence[Buffer] | None) -> None:
        """Without rows that are `staged` already, each job stages any that it needs."""
        plan, products = self._plan, self._products
        chunks, passes = ceil_div(tiles, plan.blocks), ceil_div(self._panel_count, plan.panels)
        work = self._shape.hinted.pixels * self.weight_count // (WORD_BYTES * self._cpu.lanes)
        with jobs(
            chunks * passes, work >= 2 * MIN_PARALLEL_WORK or not isinstance(tiles, int)
        ) as job:
            part, chunk = unravel_index(job, passes)
            # In 64 bits, since the product may not fit 32.
            top, bottom = (
                unsimplified(tirx.truncdiv(as_expression(chunk + end, "int64") * tiles, chunks))
                for end in (0, 1)
            )
            blocks, own = unsimplified(bottom - top), staged or []
            if products.tile_bytes and not staged:
                own = products.allocate(plan.blocks)
                with T.serial(blocks) as block:
                    products.stage(self._pixels_of(top + block), Slot(own, block))
            with T.serial(smaller(self._panel_count - part * plan.panels, plan.panels)) as i:
                panel = unsimplified(part * plan.panels + i)
                with T.serial(blocks) as block:
                    slot = Slot(own, top + block if staged else block)
                    self._emit_tile(unsimplified(first + top + block), slot, panel, block, blocks)

    def _pixels_of(self, tile: Expr) -> Pixels:
        """Rows beyond the last pixel repeat it, so that all tiles have the same size."""
        rows, pixels = self._plan.tile.rows, self._pixels
        if isinstance(pixels, int) and pixels % rows == 0:
            return lambda row: tile * rows + row
        return lambda row: unsimplified(smaller(tile * rows + row, pixels - 1))

    def _emit_tile(self, index: Expr, slot: Slot, panel: Expr, block: Expr, blocks: Expr) -> None:
        tile, products, weights = self._plan.tile, self._products, self._buffers.weights
        start, first = let(panel * self._panel_bytes), let(index * tile.rows)
        self._fetch_operands(first, panel)
        # Over its tiles, a panel fetches the next one evenly.
        is_streamed = self._plan.panels < self._panel_count
        pace = unsimplified(tirx.truncdiv(products.step_bytes + blocks - 1, blocks))
        ahead = unsimplified(start + self._panel_bytes + block * products.steps * pace)
        tiles = ceil_div(self._shape.hinted.pixels, tile.rows)
        lines = ceil_div(products.step_bytes, CACHE_LINE_BYTES * min(tiles, self._plan.blocks))

        def fetch(step: Expr) -> None:
            for line in range(lines if is_streamed else 0):
                prefetch(weights, ahead + step * pace + line * CACHE_LINE_BYTES)

        group = panel // self._group_panels if self._shape.groups > 1 else 0
        sums = products.multiply(self._pixels_of(index), slot, group, weights, start, fetch)
        spilled, vectors = (
            Arithmetic("local").array("int32", tile.rows * self._width),
            Vectors(self._cpu.lanes),
        )
        for i, value in enumerate(value for row in sums for value in row):
            vectors.store(spilled, i * vectors.lanes, value)
        with T.serial(smaller(self._pixels - first, tile.rows)) as row:
            pixel = self._writer.flat_pixel(first + row)
            with T.serial(self._across) as v:
                value = self._wide.load(spilled, row * self._width + v * self._wide.lanes)
                self._writer.write(value, pixel, self._channel(panel, v))

    def _fetch_operands(self, first: Expr, panel: Expr) -> None:
        """The lines of a large result and of its residuals, while the sums hide the wait."""
        task, buffers = self._task, self._buffers
        pairs = zip((task.result, *task.operands), (buffers.result, *buffers.operands), strict=True)
        for tensor, buffer in pairs:
            placement, size = tensor.placement, np.dtype(tensor.parameter.dtype).itemsize
            is_small = (
                isinstance(self._pixels, int)
                and self._pixels * self._shape.filters * size <= self._cpu.l2_bytes
            )
            if placement.stride(CHANNEL) == 1 and placement.pixel_stride() and not is_small:
                for row, lane in np.ndindex(
                    self._plan.tile.rows, ceil_div(self._width * size, CACHE_LINE_BYTES)
                ):
                    at = flat_offset(task, placement, first + row) + self._channel(panel, 0)
                    prefetch(buffer, at + lane * CACHE_LINE_BYTES // size)

    def _channel(self, panel: Expr, vector: Expr) -> Expr:
        index = panel % self._group_panels * self._across + vector
        start = self._filters.start(index, may_exceed=self._filters.count % self._across != 0)
        return let(panel // self._group_panels * self._shape.group_filters + start)
