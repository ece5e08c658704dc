"""Convolution as a matrix product: pixels are the rows, and the window is the depth."""

from dataclasses import dataclass, replace

import numpy as np
from tvm.tirx.script import builder as T

from targets.cpu.instructions import CpuInstruction, instruction_for
from targets.cpu.kernels.direct_plans import DirectPlan, usual_blocks
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK, jobs
from targets.cpu.primitives.microkernel import (
    ChannelVectors,
    multiply_tile,
)
from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.tensors import (
    ResultWriter,
    channels_last_copy,
    flat_offset,
    unflatten,
    unsimplified,
)
from targets.cpu.primitives.vectors import CACHE_LINE_FLOATS, Vectors, prefetch, viewed_as
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvTask
from targets.ir.dtypes import BF16, FP32, stored_as
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.rounding import ceil_div, largest_divisor, round_up
from targets.ir.views import CHANNEL, COLUMN, PLANE, ROW, Placement
from targets.tir.evaluation import as_index
from targets.tir.kernels import Kernel
from targets.tir.loops import ConvBuffers, conv_function, either, let, unravel_index, when
from targets.tir.scalars import all_of, equal, smaller


def direct_kernel(task: ConvTask, plan: DirectPlan, cpu: CpuSpec) -> Kernel:
    kernel = _DirectKernel(task, plan, instruction := instruction_for(task.types, cpu))

    def emit(buffers: ConvBuffers) -> None:
        shape = task.shape
        is_planned_for_one = not isinstance(shape.pixels, int) and shape.hinted.pixels == 1
        if not (is_planned_for_one and plan.streamed and shape.is_pointwise):
            return kernel.emit(buffers)
        # A decoder's step is mostly for one sequence. It reads the same panels.
        single = replace(plan, tile=replace(plan.tile, rows=1), blocks=1)
        lone = _DirectKernel(task, single, instruction, pixels=1)
        is_lone = equal(in_kernel(shape.pixels), 1)
        either(is_lone, lambda: lone.emit(buffers), lambda: kernel.emit(buffers))

    function = conv_function(task, kernel.weight_count * instruction.depth, emit)
    return Kernel("direct_conv", function, kernel.pack)


@dataclass(frozen=True)
class _Depth:
    """The window as `slices` of `runs`, each of `steps` floats that lie side by side.

    A run is `taps` of the window's columns, or else one of `pieces` of a tap's channels.
    """

    slices: int
    runs: int
    steps: int
    taps: int
    pieces: int


class _DirectKernel:
    """It counts in words of 32 bits. In bfloat16, a pair of channels is one channel to it.

    `pixels` is their number, where a branch knows it better than the task does.
    """

    def __init__(
        self, task: ConvTask, plan: DirectPlan, instruction: CpuInstruction, pixels: int = 0
    ) -> None:
        self._pixels = pixels or in_kernel(task.shape.pixels)
        # With one tile of pixels each weight is used once, and the time is all in fetching them.
        is_one_tile = isinstance(self._pixels, int) and self._pixels <= plan.tile.rows
        self._reads_once = is_one_tile and plan.streamed and task.shape.is_pointwise
        self._instruction, vectors = instruction, Vectors(instruction.columns)
        self._task, self._plan, self._vectors = task, plan, vectors
        self._usual_blocks = usual_blocks(plan, task.shape.hinted)
        self._shape = replace(task.shape, channels=ceil_div(task.shape.channels, instruction.depth))
        self._filters = ChannelVectors(task.shape.group_filters, vectors.lanes)
        self._group_panels = ceil_div(self._filters.count, plan.tile.vectors)
        self._width = plan.tile.vectors * vectors.lanes
        self.panel_count = task.shape.groups * self._group_panels
        self.panel_size = task.shape.taps * self._shape.group_channels * self._width
        self.weight_count = self.panel_count * self.panel_size

    def pack(self, weights: np.ndarray) -> np.ndarray:
        shape, depth = self._task.shape, self._instruction.depth
        dtype = self._instruction.operand.dtype
        by_group = weights.reshape(shape.groups, shape.group_filters, shape.group_channels, -1)
        if depth > 1:
            filling = (0, 0), (0, 0), (0, -shape.group_channels % depth), (0, 0)
            by_group = np.pad(stored_as(by_group, dtype), filling)
        matrices = by_group.transpose(0, 3, 2, 1).reshape(shape.groups, -1, shape.group_filters)
        panels = self._filters.pack(matrices, self._plan.tile.vectors, dtype)
        return panels.reshape(-1, depth, self._width).swapaxes(1, 2).ravel()

    def _cut_depth(self) -> _Depth:
        shape, step_bytes = self._shape, FP32.bytes * self._width
        most = shape.group_channels if self._reads_once else self._plan.slice_bytes // step_bytes
        # Where it can, one run takes a whole row of the window: it is contiguous in memory.
        is_dense = (
            shape.groups == shape.columns.dilation == 1
            and self._placement.stride(COLUMN) == shape.channels
        )
        taps = shape.columns.taps if is_dense and shape.columns.taps * shape.channels <= most else 1
        steps = largest_divisor(taps * shape.group_channels, most)
        steps = steps if 8 * steps >= most else taps * shape.group_channels
        pieces = taps * shape.group_channels // steps
        runs = largest_divisor(total := shape.taps // taps * pieces, most // steps)
        return _Depth(total // runs, runs, steps, taps, pieces)

    def emit(self, buffers: ConvBuffers) -> None:
        shape, plan = self._shape, self._plan
        self._buffers, self._weights = buffers, buffers.weights
        self._writer = ResultWriter(self._task, buffers, self._vectors, shape.group_filters)
        self._source, self._placement = buffers.source, self._task.source.placement
        scattered = shape.channels > 1 and self._placement.stride(CHANNEL) != 1
        needs_copy = scattered or any(window.is_padded for window in shape.windows)
        if self._instruction.operand == BF16:
            self._weights = viewed_as("int32", buffers.weights)
            self._source, self._placement = self._source_in_pairs(needs_copy)
        elif needs_copy:
            self._source, self._placement = channels_last_copy(self._task, buffers, padded=True)
        self._depth = self._cut_depth()

        blocks, passes = ceil_div(self._pixels, plan.tile.rows), self.panel_count // plan.panels
        chunks = ceil_div(blocks, plan.blocks)
        if self._usual_blocks < plan.blocks:  # A run that is far smaller than planned is not cut.
            chunks = unsimplified(
                smaller(round_up(chunks, 2), ceil_div(blocks, self._usual_blocks))
            )
        work = shape.hinted.pixels * self.panel_count * self.panel_size // self._vectors.lanes
        is_static = isinstance(blocks, int)
        # A job's share of the blocks, and its place in the packed weights, may not fit 32 bits.
        largest = max(chunks * blocks * plan.streamed, self.weight_count) if is_static else 0
        count = as_index(chunks * passes) if largest >= 2**31 else chunks * passes
        with jobs(count, work >= 4 * MIN_PARALLEL_WORK or not is_static) as job:
            panel, chunk = (
                unravel_index(job, chunks)[::-1]
                if plan.shares_weights
                else unravel_index(job, passes)
            )
            if not plan.streamed:
                first = let(chunk * plan.tile.rows)
                windows = self._windows(first)
                with T.serial(plan.panels) as panel:
                    self._finish(self._multiply(first, windows, panel, 0), first, panel)
                return
            top, bottom = (let((chunk + end) * blocks // chunks) for end in (0, 1))
            self._stream(top, let(bottom - top), panel)

    def _source_in_pairs(self, needs_copy: bool) -> tuple[Buffer, Placement]:
        task, source = self._task, self._buffers.source
        recoding, placement = Recoding(task, BF16.dtype), task.source.placement.in_pairs()
        if placement is None or needs_copy or recoding.is_needed or task.shape.channels % 2:
            source, placement = channels_last_copy(task, self._buffers, True, recoding, multiple=2)
        return viewed_as("int32", source), placement

    def _stream(self, first_block: Expr, blocks: Expr, panel: Expr) -> None:
        """One panel, slice by slice, over a chunk of pixels."""
        tile, depth, vectors = self._plan.tile, self._depth, self._vectors
        partial = (
            vectors.allocate(self._plan.blocks * tile.rows * tile.vectors)
            if depth.slices > 1
            else None
        )
        with T.serial(depth.slices) as part, T.serial(blocks) as block:
            first = let((first_block + block) * tile.rows)
            sums = self._multiply(first, self._windows(first), panel, part, block)
            if partial is None:
                return self._finish(sums, first, panel)
            start = let(block * tile.rows * self._width)

            def keep(adds: bool) -> None:
                for i, value in enumerate(value for row in sums for value in row):
                    at = start + i * vectors.lanes
                    vectors.store(partial, at, value + vectors.load(partial, at) if adds else value)

            either(part > 0, lambda: keep(adds=True), lambda: keep(adds=False))
            with when(part >= depth.slices - 1):
                self._write_from(partial, start, first, panel)

    def _fetch_weights(
        self, panel: Expr, part: Expr, block: Expr, iteration: Expr, iterations: int
    ) -> None:
        """A share of the next slice. The last blocks ask for the first ones' shares again."""
        size, blocks = self.panel_size // self._depth.slices, max(self._usual_blocks * 3 // 4, 1)
        lines = ceil_div(size, CACHE_LINE_FLOATS * iterations * blocks)
        start, turn = (
            panel * self.panel_size + (part + 1) * size,
            block % blocks * iterations + iteration,
        )
        for line in range(lines):
            prefetch(self._weights, start + (turn * lines + line) * CACHE_LINE_FLOATS)

    def _fetch_source(self, last_row: Expr, part: Expr, iteration: Expr, iterations: int) -> None:
        """A share of the next tile's rows."""
        rows, length = self._plan.tile.rows, self._depth.runs * self._depth.steps
        step = in_kernel(self._placement.stride(COLUMN) or 0) * self._shape.columns.stride
        lines = ceil_div(rows * length, CACHE_LINE_FLOATS * iterations)
        for line in (iteration * lines + i for i in range(lines)):
            row = last_row + (line % rows + 1) * step
            prefetch(self._source, row + part * length + line // rows * CACHE_LINE_FLOATS)

    def _fetch_results(
        self, first: Expr, panel: Expr, part: Expr, iteration: Expr, iterations: int
    ) -> None:
        """A share of the lines that the next tile will write, and of its residuals'.

        Asked for all at once, they would fill the queue of misses and stall the arithmetic.
        """
        rows, across = self._plan.tile.rows, ceil_div(self._width, CACHE_LINE_FLOATS)
        lines = ceil_div(rows * across, iterations)
        tensors = zip(
            (self._task.result, *self._task.operands),
            (self._buffers.result, *self._buffers.operands),
            strict=True,
        )
        with when(all_of(part >= self._depth.slices - 1, iteration * lines < rows * across)):
            for tensor, buffer in tensors:
                placement = tensor.placement
                if placement.stride(CHANNEL) == 1 and placement.pixel_stride():
                    for line in (iteration * lines + i for i in range(lines)):
                        start = flat_offset(self._task, placement, first + rows + line // across)
                        start += self._channel(panel, 0)
                        prefetch(buffer, start + line % across * CACHE_LINE_FLOATS)

    def _pixel(self, first: Expr, row: Expr) -> Expr:
        """Rows beyond the last pixel repeat it, so that all blocks have the same size."""
        is_even = isinstance(self._pixels, int) and self._pixels % self._plan.tile.rows == 0
        return first + row if is_even else let(smaller(first + row, self._pixels - 1))

    def _windows(self, first: Expr) -> list[Expr]:
        shape, starts = self._shape, []
        for pixel in (self._pixel(first, row) for row in range(self._plan.tile.rows)):
            if all(window.taps == window.stride == 1 for window in shape.windows):
                starts.append(let(flat_offset(self._task, self._placement, pixel)))
                continue
            image, y, x, z = unflatten(self._task, pixel)
            corner = y * shape.rows.stride, x * shape.columns.stride, z * shape.planes.stride
            starts.append(let(self._placement.pixel_offset(image, *corner)))
        return starts

    def _multiply(
        self, first: Expr, windows: list[Expr], panel: Expr, part: Expr, block: Expr = 0
    ) -> list[list[Expr]]:
        shape, depth = self._shape, self._depth
        group = panel // self._group_panels if shape.groups > 1 else 0

        def input_at(row: int, run: Expr, step: Expr) -> Expr:
            run = part * depth.runs + run
            tap, offset = run // depth.pieces * depth.taps, run % depth.pieces * depth.steps
            for axis, window in zip((COLUMN, ROW, PLANE), reversed(shape.windows), strict=True):
                offset = offset + self._placement.offset(axis, tap % window.taps * window.dilation)
                tap = tap // window.taps
            return self._source[windows[row] + offset + group * shape.group_channels + step]

        def fetch(iteration: Expr, iterations: int) -> None:
            if self._plan.streamed and self._plan.blocks > 1:
                self._fetch_weights(panel, part, block, iteration, iterations)
            if self._plan.fetches_source:
                self._fetch_source(windows[-1], part, iteration, iterations)
            if self._plan.fetches_results and shape.taps == 1:
                self._fetch_results(first, panel, part, iteration, iterations)

        if self._plan.fetches_results and shape.taps > 1:
            # A window's loop is long enough to hide the stall, and has no registers to spare.
            self._fetch_results(first, panel, part, iteration=0, iterations=1)
        start = let(panel * self.panel_size + part * (self.panel_size // depth.slices))
        return multiply_tile(
            self._instruction, self._plan.tile, (depth.runs, depth.steps), input_at,
            self._weights, start, fetch, in_streams=self._reads_once,
        )  # fmt: skip

    def _channel(self, panel: Expr, vector: Expr) -> Expr:
        vectors = self._plan.tile.vectors
        index = panel % self._group_panels * vectors + vector
        start = self._filters.start(index, may_exceed=self._filters.count % vectors != 0)
        return let(panel // self._group_panels * self._shape.group_filters + start)

    def _finish(self, sums: list[list[Expr]], first: Expr, panel: Expr) -> None:
        tile = self._plan.tile
        if not self._writer.is_brief:
            spilled = self._vectors.allocate(tile.rows * tile.vectors)
            for i, value in enumerate(value for row in sums for value in row):
                self._vectors.store(spilled, i * self._vectors.lanes, value)
            return self._write_from(spilled, 0, first, panel)
        channels = [self._channel(panel, v) for v in range(tile.vectors)]
        for row, row_sums in enumerate(sums):
            pixel = self._writer.flat_pixel(self._pixel(first, row))
            for value, channel in zip(row_sums, channels, strict=True):
                self._writer.write(value, pixel, channel)

    def _write_from(self, buffer: Buffer, start: Expr, first: Expr, panel: Expr) -> None:
        tile, lanes = self._plan.tile, self._vectors.lanes
        with T.serial(tile.vectors) as v:
            self._writer.write_run(
                smaller(self._pixels - first, tile.rows),
                lambda row: self._vectors.load(buffer, start + (row * tile.vectors + v) * lanes),
                lambda row: self._writer.flat_pixel(first + row),
                self._channel(panel, v),
                together=tile.rows,
            )
