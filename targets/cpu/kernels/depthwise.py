"""Depthwise convolution: a channel in each lane, and a strip of one row's pixels in registers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.primitives.jobs import jobs
from targets.cpu.primitives.microkernel import ChannelVectors
from targets.cpu.primitives.tensors import (
    REGISTERS_TOGETHER,
    ResultWriter,
    channels_last_source,
    unsimplified,
)
from targets.cpu.primitives.vectors import CACHE_LINE_FLOATS, Vectors, unpacked
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvShape, ConvTask
from targets.ir.dtypes import stored_as
from targets.ir.expressions import Expr, in_kernel
from targets.ir.rounding import ceil_div
from targets.ir.views import COLUMN
from targets.tir.arithmetic import Cell
from targets.tir.kernels import Kernel
from targets.tir.loops import ConvBuffers, conv_function, either, let, unravel_index, when
from targets.tir.scalars import all_of, larger, smaller

MAX_STRIP = 8
# Where the registers allow it, this many pay for a wide filter, or for a row that is mostly border.
LONG_STRIP = 14
# Going by channels, a band of at most this many rows is finished before the next.
BAND_ROWS = 8
# A row of the filter is unrolled, and stays in registers.
MAX_TAPS_IN_A_ROW = 33


def is_depthwise(shape: ConvShape) -> bool:
    is_one_to_one = shape.groups == shape.channels == shape.filters >= 4
    return is_one_to_one and shape.is_flat and shape.columns.taps <= MAX_TAPS_IN_A_ROW


@dataclass(frozen=True)
class DepthwisePlan:
    """A job is a `strip` of pixels with all its channels, or `by_channels` one vector of a row."""

    strip: int
    lanes: int
    by_channels: bool = False

    def __str__(self) -> str:
        return f"depthwise strip={self.strip} lanes={self.lanes}" + (
            " by-channels" if self.by_channels else ""
        )


def depthwise_plans(shape: ConvShape, cpu: CpuSpec) -> Iterator[DepthwisePlan]:
    """The rule's plan, and then its neighbours. Some may be equal."""
    columns = shape.columns.hinted
    width, lanes = columns.outputs, min(cpu.lanes, 1 << shape.channels.bit_length() - 1)
    # Beside the sums, the registers hold a row of the filter and one input.
    widest = max(cpu.vector_registers - columns.taps - 2, MAX_STRIP)
    is_wide = columns.taps > 3
    is_short = columns.stride == 1 and width <= 2 * LONG_STRIP
    first = LONG_STRIP if widest >= LONG_STRIP and (is_wide or is_short) else MAX_STRIP
    strips = [
        ceil_div(width, ceil_div(width, min(most, widest)))
        for most in (first, MAX_STRIP, LONG_STRIP, 4, 28, 10, 6)
    ]
    # Going along a row reads each input again while it is near. But it must use whole cache lines,
    # and where two threads' rows meet, they then take lines from each other for each vector.
    is_tall = shape.rows.hinted.outputs > 4 * BAND_ROWS
    by_channels = lanes >= CACHE_LINE_FLOATS and is_tall and (is_wide or columns.stride == 1)
    for strip in strips:
        yield from (DepthwisePlan(strip, lanes, order) for order in (by_channels, not by_channels))
    if lanes > 4:
        yield DepthwisePlan(strips[0], lanes // 2)


def depthwise_kernel(task: ConvTask, plan: DepthwisePlan) -> Kernel:
    kernel = _DepthwiseKernel(task, plan)
    return Kernel(
        "depthwise_conv", conv_function(task, kernel.weight_count, kernel.emit), kernel.pack
    )


class _DepthwiseKernel:
    def __init__(self, task: ConvTask, plan: DepthwisePlan) -> None:
        lanes, self._strip, self._by_channels = plan.lanes, plan.strip, plan.by_channels
        self._task, self._shape, self._vectors = task, task.shape, Vectors(lanes)
        self._channels = ChannelVectors(task.shape.channels, lanes)
        self.weight_count = self._channels.count * task.shape.taps * lanes

    def pack(self, weights: np.ndarray) -> np.ndarray:
        taps, dtype = weights.reshape(self._shape.channels, -1).T, self._task.types.operand.dtype
        return self._channels.pack(stored_as(taps, dtype), 1, dtype)

    def emit(self, buffers: ConvBuffers) -> None:
        rows, columns = self._shape.rows, self._shape.columns
        self._buffers = buffers
        self._writer = ResultWriter(self._task, buffers, self._vectors, self._shape.channels)
        self._source, self._placement = channels_last_source(self._task, buffers)
        height, strips = in_kernel(rows.outputs), ceil_div(in_kernel(columns.outputs), self._strip)
        count = self._channels.count
        if not self._by_channels:
            with jobs(buffers.batch * height * strips) as job, T.serial(count) as vector:
                strip, y, image = unravel_index(job, strips, height)
                self._convolve_strip(image, y, strip, vector)
            return
        # Threads get bands of rows, as in the layers around, and not each a part of the channels.
        bands = unsimplified(smaller(2 * ceil_div(height, 2 * BAND_ROWS), height))
        most_rows = unsimplified(ceil_div(height, bands))
        with jobs(buffers.batch * bands * count * most_rows) as job:
            row, vector, band, image = map(
                unsimplified, unravel_index(job, most_rows, count, bands)
            )
            top, bottom = (
                unsimplified(each * (height // bands) + smaller(each, height % bands))
                for each in (band, band + 1)
            )
            with when((y := unsimplified(top + row)) < bottom), T.serial(strips) as strip:
                self._convolve_strip(image, y, strip, vector)

    def _convolve_strip(self, image: Expr, y: Expr, strip: Expr, vector: Expr) -> None:
        columns, x = self._shape.columns, let(strip * self._strip)
        left = let(x * columns.stride - columns.pad_before)
        is_inside = all_of(left >= 0, left + columns.span(self._strip) <= in_kernel(columns.size))
        channel = let(self._channels.start(vector))
        sums = [self._vectors.cell(self._task.types.accumulator) for _ in range(self._strip)]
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
                row = let(y * rows.stride - rows.pad_before + tap_row * rows.dilation)
                with when(all_of(row >= 0, row < in_kernel(rows.size))):
                    start = let(self._placement.pixel_offset(image, row, 0) + channel)
                    first = (vector * rows.taps + tap_row) * columns.taps
                    weights = [
                        T.bind(
                            unpacked(
                                vectors.load(self._buffers.weights, (first + tap) * vectors.lanes)
                            )
                        )
                        for tap in range(columns.taps)
                    ]
                    for offset, readers in sorted(uses.items()):
                        x = left + offset
                        near = let(larger(smaller(x, width - 1), 0)) if at_border else x
                        value = T.bind(
                            unpacked(
                                vectors.load(
                                    self._source, start + self._placement.offset(COLUMN, near)
                                )
                            )
                        )
                        if at_border:
                            value = vectors.materialize(
                                tirx.Select(near == x, value, vectors.constant(0))
                            )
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

        def in_a_loop() -> None:
            spilled = vectors.allocate(self._strip)
            for i, cell in enumerate(sums):
                vectors.store(spilled, i * vectors.lanes, cell.get())
            writer.write_run(
                smaller(width - x, self._strip),
                lambda i: vectors.load(spilled, i * vectors.lanes),
                lambda i: writer.pixel(image, y, x + i),
                channel,
                together=ceil_div(self._strip, ceil_div(self._strip, REGISTERS_TOGETHER)),
            )

        def as_a_row() -> None:
            pixels = [writer.pixel(image, y, x + i) for i in range(self._strip)]
            writer.write_row([cell.get() for cell in sums], pixels, channel)

        either(writer.writes_rows and (is_even or x + self._strip <= width), as_a_row, in_a_loop)
