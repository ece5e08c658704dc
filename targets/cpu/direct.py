"""Convolution as a matrix product: pixels are the rows, and the window is the depth."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.convolution import ConvKernel, ConvShape, ConvTask, ceil_div
from targets.cpu.microkernel import ChannelVectors, RegisterTile, choose_tile, multiply_tile
from targets.cpu.spec import CpuSpec
from targets.cpu.tensors import ResultWriter, channels_last_copy, unflatten
from targets.cpu.vectors import Vectors
from targets.epilogue import Expr
from targets.loops import ConvBuffers, conv_function, when
from targets.views import CHANNEL, COLUMN, ROW


@dataclass(frozen=True)
class DirectPlan:
    """One task of the thread pool computes `blocks` register tiles of pixels by `panels`."""

    tile: RegisterTile
    blocks: int
    panels: int


def plan_direct(shape: ConvShape, cpu: CpuSpec) -> DirectPlan:
    pixels = (shape.batch or 1) * shape.image_pixels
    tile = choose_tile(cpu, pixels, shape.group_filters)
    if 4 * shape.filters * shape.group_channels * shape.taps <= cpu.l2_bytes // 4:
        # The weights stay in cache anyway, so finish each pixel and write memory in order.
        panels = ceil_div(shape.group_filters, tile.vectors * cpu.lanes)
        return DirectPlan(tile, blocks=1, panels=panels * shape.groups)
    # One panel at a time passes over as many pixels as stay in cache.
    block_bytes = 4 * tile.rows * shape.group_channels * shape.rows.stride * shape.columns.stride
    blocks = ceil_div(pixels, tile.rows)
    chunks = ceil_div(blocks, max(1, cpu.l2_bytes // 2 // block_bytes))
    return DirectPlan(tile, blocks=ceil_div(blocks, chunks), panels=1)


def direct_kernel(task: ConvTask, cpu: CpuSpec) -> ConvKernel:
    kernel = _DirectKernel(task, plan_direct(task.shape, cpu), Vectors(cpu.lanes))
    function = conv_function(task, kernel.panel_count * kernel.panel_size, kernel.emit)
    return ConvKernel("direct_conv", function, kernel.pack)


class _DirectKernel:
    def __init__(self, task: ConvTask, plan: DirectPlan, vectors: Vectors) -> None:
        self._task, self._shape, self._plan, self._vectors = task, task.shape, plan, vectors
        self._filters = ChannelVectors(task.shape.group_filters, vectors.lanes)
        self._group_panels = ceil_div(self._filters.count, plan.tile.vectors)
        self.panel_count = task.shape.groups * self._group_panels
        depth = task.shape.taps * task.shape.group_channels
        self.panel_size = depth * plan.tile.vectors * vectors.lanes

    def pack(self, weights: np.ndarray) -> np.ndarray:
        shape = self._shape
        by_group = weights.reshape(shape.groups, shape.group_filters, shape.group_channels, -1)
        matrices = by_group.transpose(0, 3, 2, 1).reshape(shape.groups, -1, shape.group_filters)
        return self._filters.pack(matrices, self._plan.tile.vectors)

    def emit(self, buffers: ConvBuffers) -> None:
        shape, plan = self._shape, self._plan
        self._buffers = buffers
        self._writer = ResultWriter(self._task, buffers, self._vectors)
        self._source, self._placement = buffers.source, self._task.source.placement
        scattered = shape.channels > 1 and self._placement.stride(CHANNEL) != 1
        if scattered or shape.rows.is_padded or shape.columns.is_padded:
            self._source, self._placement = channels_last_copy(self._task, buffers, padded=True)

        rows = plan.tile.rows
        pixels = buffers.batch * shape.image_pixels
        blocks = (pixels + rows - 1) // rows
        passes = self.panel_count // plan.panels
        with T.parallel((blocks + plan.blocks - 1) // plan.blocks * passes) as job:
            with T.serial(plan.blocks) as i:
                block = T.bind(job // passes * plan.blocks + i)
                with when(block < blocks):
                    # The last block overlaps its neighbour, so that all have the same size.
                    first = T.bind(tirx.min(block * rows, pixels - rows))
                    windows = [self._window_start(first + row) for row in range(rows)]
                    with T.serial(plan.panels) as j:
                        self._emit_tile(first, windows, T.bind(job % passes * plan.panels + j))

    def _window_start(self, pixel: Expr) -> Expr:
        shape = self._shape
        is_pointwise = (shape.taps, shape.rows.stride, shape.columns.stride) == (1, 1, 1)
        if is_pointwise and (stride := self._placement.pixel_stride()) is not None:
            return pixel * stride
        image, y, x = unflatten(self._task, pixel)
        offset = self._placement.pixel_offset(
            image, y * shape.rows.stride, x * shape.columns.stride
        )
        return offset if isinstance(offset, int) else T.bind(offset)

    def _emit_tile(self, first_pixel: Expr, windows: list[Expr], panel: Expr) -> None:
        shape, tile, placement = self._shape, self._plan.tile, self._placement
        group = panel // self._group_panels
        # Where it can, one run takes a whole row of the window: it is contiguous in memory.
        whole_rows = shape.groups == 1 and shape.columns.dilation == 1
        whole_rows = whole_rows and placement.stride(COLUMN) == shape.channels
        taps_in_run = shape.columns.taps if whole_rows else 1

        def input_at(row: int, run: Expr, step: Expr) -> Expr:
            y, x = run * taps_in_run // shape.columns.taps, run * taps_in_run % shape.columns.taps
            tap = placement.offset(ROW, y * shape.rows.dilation) + placement.offset(
                COLUMN, x * shape.columns.dilation
            )
            return self._source[windows[row] + tap + group * shape.group_channels + step]

        depth = (shape.taps // taps_in_run, taps_in_run * shape.group_channels)
        weights = self._buffers.weights
        sums = multiply_tile(self._vectors, tile, depth, input_at, weights, panel * self.panel_size)

        def channel(vector: Expr) -> Expr:
            index = panel % self._group_panels * tile.vectors + vector
            start = self._filters.start(index, may_exceed=self._filters.count % tile.vectors != 0)
            return T.bind(group * shape.group_filters + start)

        if self._writer.is_brief:
            channels = [channel(v) for v in range(tile.vectors)]
            for row, row_sums in enumerate(sums):
                pixel = self._writer.flat_pixel(first_pixel + row)
                for value, start in zip(row_sums, channels, strict=True):
                    self._writer.write(value, pixel, start)
            return
        lanes = self._vectors.lanes
        spilled = self._vectors.allocate(tile.rows * tile.vectors)
        for i, value in enumerate(value for row_sums in sums for value in row_sums):
            self._vectors.store(spilled, i * lanes, value)
        with T.serial(tile.vectors) as v:
            start = channel(v)
            with T.serial(tile.rows) as row:
                value = self._vectors.load(spilled, (row * tile.vectors + v) * lanes)
                self._writer.write(value, self._writer.flat_pixel(first_pixel + row), start)
