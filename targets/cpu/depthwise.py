"""Depthwise convolution: a channel in each lane, and a strip of one row's pixels in registers."""

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.arithmetic import Cell, Expr
from targets.convolution import ConvShape, ConvTask, ceil_div
from targets.cpu.jobs import jobs
from targets.cpu.microkernel import ChannelVectors
from targets.cpu.spec import CpuSpec
from targets.cpu.tensors import ResultWriter, channels_last_source
from targets.cpu.vectors import Vectors
from targets.loops import (
    ConvBuffers,
    Kernel,
    all_of,
    bound,
    conv_function,
    digits,
    either,
    larger,
    smaller,
    when,
)
from targets.symbols import in_kernel
from targets.views import COLUMN

MAX_STRIP = 8
# A row of the filter is unrolled, and stays in registers.
MAX_TAPS_IN_A_ROW = 33


def is_depthwise(shape: ConvShape) -> bool:
    is_one_to_one = shape.groups == shape.channels == shape.filters >= 4
    return is_one_to_one and shape.is_flat and shape.columns.taps <= MAX_TAPS_IN_A_ROW


def depthwise_kernel(task: ConvTask, cpu: CpuSpec) -> Kernel:
    kernel = _DepthwiseKernel(task, min(cpu.lanes, 1 << task.shape.channels.bit_length() - 1))
    return Kernel(
        "depthwise_conv", conv_function(task, kernel.weight_count, kernel.emit), kernel.pack
    )


class _DepthwiseKernel:
    def __init__(self, task: ConvTask, lanes: int) -> None:
        self._task, self._shape, self._vectors = task, task.shape, Vectors(lanes)
        self._channels = ChannelVectors(task.shape.channels, lanes)
        self.weight_count = self._channels.count * task.shape.taps * lanes
        width = task.shape.columns.usual.outputs
        self._strip = ceil_div(width, ceil_div(width, MAX_STRIP))

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return self._channels.pack(weights.reshape(self._shape.channels, -1).T, 1)

    def emit(self, buffers: ConvBuffers) -> None:
        rows, columns = self._shape.rows, self._shape.columns
        self._buffers = buffers
        self._writer = ResultWriter(self._task, buffers, self._vectors, self._shape.channels)
        self._source, self._placement = channels_last_source(self._task, buffers)
        height, strips = in_kernel(rows.outputs), ceil_div(in_kernel(columns.outputs), self._strip)
        with jobs(buffers.batch * height * strips) as job:
            strip, y, image = digits(job, strips, height)
            x = bound(strip * self._strip)
            left = bound(x * columns.stride - columns.pad_before)
            is_inside = all_of(
                left >= 0, left + columns.span(self._strip) <= in_kernel(columns.size)
            )
            with T.serial(self._channels.count) as vector:
                channel = bound(self._channels.start(vector))
                sums = [self._vectors.cell("float32") for _ in range(self._strip)]
                for cell in sums:
                    cell.set(self._vectors.constant(0))
                self._accumulate(sums, image, y, left, vector, channel, is_inside)
                self._write(sums, image, y, x, channel)

    def _accumulate(
        self,
        sums: list[Cell],
        image: Expr,
        y: Expr,
        left: Expr,
        vector: Expr,
        channel: Expr,
        is_inside: Expr,
    ) -> None:
        rows, columns, vectors = self._shape.rows, self._shape.columns, self._vectors
        width = in_kernel(columns.size)
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel, tap in np.ndindex(self._strip, columns.taps):
            uses.setdefault(pixel * columns.stride + tap * columns.dilation, []).append(
                (pixel, tap)
            )

        def all_rows(at_border: bool) -> None:
            with T.serial(rows.taps) as tap_row:
                row = bound(y * rows.stride - rows.pad_before + tap_row * rows.dilation)
                with when(all_of(row >= 0, row < in_kernel(rows.size))):
                    start = bound(self._placement.pixel_offset(image, row, 0) + channel)
                    first = (vector * rows.taps + tap_row) * columns.taps
                    weights = [
                        T.bind(vectors.load(self._buffers.weights, (first + tap) * vectors.lanes))
                        for tap in range(columns.taps)
                    ]
                    for offset, readers in sorted(uses.items()):
                        x = left + offset
                        near = bound(larger(smaller(x, width - 1), 0)) if at_border else x
                        value = T.bind(
                            vectors.load(self._source, start + self._placement.offset(COLUMN, near))
                        )
                        if at_border:
                            value = vectors.held(tirx.Select(near == x, value, vectors.constant(0)))
                        for pixel, tap in readers:
                            sums[pixel].set(value * weights[tap] + sums[pixel].get())

        either(is_inside, lambda: all_rows(at_border=False), lambda: all_rows(at_border=True))

    def _write(self, sums: list[Cell], image: Expr, y: Expr, x: Expr, channel: Expr) -> None:
        width, vectors, writer = in_kernel(self._shape.columns.outputs), self._vectors, self._writer
        is_even = isinstance(width, int) and width % self._strip == 0
        if writer.is_brief:
            for i, cell in enumerate(sums):
                with when(is_even or i == 0 or x + i < width):
                    writer.write(cell.get(), writer.pixel(image, y, x + i), channel)
            return
        spilled = vectors.allocate(self._strip)
        for i, cell in enumerate(sums):
            vectors.store(spilled, i * vectors.lanes, cell.get())
        with T.serial(smaller(width - x, self._strip)) as i:
            writer.write(
                vectors.load(spilled, i * vectors.lanes), writer.pixel(image, y, x + i), channel
            )
