"""An int8 depthwise convolution: a channel in each lane, and a strip of pixels in registers.

A lane's word holds one column of as many neighbouring rows as the instruction multiplies at once.
Each such word is put together once, and serves all the windows that lie over its column.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import instruction_for
from targets.cpu.kernels.int8.products import WORD_BYTES, packed_panels, widened_words
from targets.cpu.primitives.jobs import jobs
from targets.cpu.primitives.microkernel import ChannelVectors
from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.tensors import (
    REGISTERS_TOGETHER,
    ResultWriter,
    clampable_source,
    unsimplified,
)
from targets.cpu.primitives.vectors import Vectors, viewed_as
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvShape, ConvTask
from targets.ir.expressions import Expr, in_kernel
from targets.ir.rounding import ceil_div
from targets.ir.views import COLUMN
from targets.tir.arithmetic import Arithmetic, Cell
from targets.tir.kernels import Kernel
from targets.tir.loops import ConvBuffers, conv_function, either, let, unravel_index
from targets.tir.scalars import all_of, clamp, equal, select, smaller

# A job's sums wait for the epilogue in about this many bytes.
SEGMENT_BYTES = 4096


@dataclass(frozen=True)
class StripPlan:
    strip: int
    lanes: int

    def __str__(self) -> str:
        return f"int8-depthwise strip={self.strip} lanes={self.lanes}"


def strip_plans(shape: ConvShape, cpu: CpuSpec) -> Iterator[StripPlan]:
    """The rule's plan, and then its neighbours. Some may be equal."""
    # NEON is slow to shuffle less than a register of bytes, and has the registers for their sums.
    is_roomy = cpu.vector_registers >= 32 and shape.channels >= 16
    lanes, width = 16 if is_roomy else cpu.lanes, shape.hinted.columns.outputs
    # Beside the sums, the registers hold a row of the filter, and a word as it is put together.
    widest = max((cpu.vector_registers - 5) * cpu.lanes // lanes - shape.columns.taps, 4)
    for most in (14, 8, 4):
        yield StripPlan(ceil_div(width, ceil_div(width, min(most, widest))), lanes)


def depthwise_kernel(task: ConvTask, plan: StripPlan, cpu: CpuSpec) -> Kernel:
    kernel = _DepthwiseKernel(task, plan, cpu)
    function = conv_function(task, kernel.weight_count, kernel.emit)
    return Kernel("int8_depthwise", function, kernel.pack)


class _DepthwiseKernel:
    def __init__(self, task: ConvTask, plan: StripPlan, cpu: CpuSpec) -> None:
        self._task, self._shape, self._strip, self._cpu = task, task.shape, plan.strip, cpu
        lanes = plan.lanes
        self._instruction, self._vectors = instruction_for(task.types, cpu), Vectors(lanes)
        self._depth = self._instruction.depth
        self._recoding = Recoding(task, self._instruction.left_bytes)
        self._channels = ChannelVectors(task.shape.channels, lanes)
        # The epilogue takes two registers at a time, where the channels allow it.
        self._across = 2 if lanes < 16 and task.shape.channels % (2 * lanes) == 0 else 1
        self._pixels_together = REGISTERS_TOGETHER * cpu.lanes // (self._across * lanes)
        self._bands = ceil_div(task.shape.rows.taps, self._depth)
        self._step_bytes = self._depth * lanes
        steps = self._bands * task.shape.columns.taps
        self._panel_bytes = WORD_BYTES * lanes + steps * self._step_bytes
        self.weight_count = self._channels.count * self._panel_bytes

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """A vector of channels has what its zero point takes away, and then its bands' columns."""
        shape, count = self._shape, self._channels.count
        taps = weights.reshape(shape.channels, shape.rows.taps, shape.columns.taps)
        filled = np.pad(taps, [(0, 0), (0, -shape.rows.taps % self._depth), (0, 0)])
        bands = filled.reshape(shape.channels, self._bands, self._depth, -1).swapaxes(2, 3)
        panels = self._channels.pack(bands.reshape(shape.channels, -1).T, 1, "int8")
        panels = panels.reshape(count, -1, self._vectors.lanes)
        headers = -self._recoding.zero * panels.sum(1, dtype=np.int64)
        return packed_panels(headers, panels, self._depth, self._depth).ravel()

    def emit(self, buffers: ConvBuffers) -> None:
        shape, strip, across, lanes = self._shape, self._strip, self._across, self._vectors.lanes
        self._weights, wide = buffers.weights, Vectors(across * lanes)
        self._source, self._placement = clampable_source(self._task, buffers)
        writer = ResultWriter(self._task, buffers, wide, shape.channels, self._cpu)
        height, width = in_kernel(shape.rows.outputs), in_kernel(shape.columns.outputs)
        segment = max(1, SEGMENT_BYTES // (WORD_BYTES * wide.lanes * strip)) * strip
        segments = ceil_div(width, segment)
        with jobs(buffers.batch * height * segments) as job:
            part, y, image = map(unsimplified, unravel_index(job, segments, height))
            first, count = part * segment, unsimplified(smaller(width - part * segment, segment))
            sums = Arithmetic("local").array("int32", segment * wide.lanes)
            with T.serial(self._channels.count // across) as group:
                with T.serial(ceil_div(count, strip)) as turn, T.serial(across) as v:
                    totals = self._strip_sums(image, y, first + turn * strip, group * across + v)
                    for i, total in enumerate(totals):
                        self._vectors.store(sums, ((turn * strip + i) * across + v) * lanes, total)
                writer.write_run(
                    count,
                    lambda i: wide.load(sums, i * wide.lanes),
                    lambda i: writer.pixel(image, y, first + i),
                    let(self._channels.start(group * across)),
                    self._pixels_together,
                )

    def _strip_sums(self, image: Expr, y: Expr, x: Expr, vector: Expr) -> list[Expr]:
        rows, columns, vectors = self._shape.rows, self._shape.columns, self._vectors
        top = unsimplified(y * rows.stride - rows.pad_before)
        left = unsimplified(x * columns.stride - columns.pad_before)
        panel, channel = let(vector * self._panel_bytes), let(self._channels.start(vector))
        sums = [vectors.cell("int32") for _ in range(self._strip)]
        header = vectors.load(viewed_as("int32", self._weights), panel // WORD_BYTES)
        for cell in sums:
            cell.set(header if self._recoding.zero else vectors.constant(0, "int32"))

        def all_bands(at_border: bool) -> None:
            def add(band: Expr, count: int) -> None:
                lines = [top + (band * self._depth + i) * rows.dilation for i in range(count)]
                start = panel + WORD_BYTES * vectors.lanes + band * columns.taps * self._step_bytes
                self._add_band(sums, image, lines, left, channel, start, at_border)

            whole, rest = divmod(rows.taps, self._depth)
            if whole:
                with T.serial(whole) as band:
                    add(band, self._depth)
            if rest:
                add(whole, rest)

        fits = (
            top + rows.span(1) <= in_kernel(rows.size),
            left + columns.span(self._strip) <= in_kernel(columns.size),
        )
        either(
            all_of(top >= 0, left >= 0, *fits), lambda: all_bands(False), lambda: all_bands(True)
        )
        return [cell.get() for cell in sums]

    def _add_band(
        self,
        sums: Sequence[Cell],
        image: Expr,
        lines: Sequence[Expr],
        left: Expr,
        channel: Expr,
        start: Expr,
        at_border: bool,
    ) -> None:
        """Add the products with some `lines` of the image, whose weights begin at `start`."""
        columns, vectors = self._shape.columns, self._vectors
        height, width = in_kernel(self._shape.rows.size), in_kernel(columns.size)
        near = [unsimplified(clamp(y, 0, height - 1)) for y in lines] if at_border else lines
        starts = [unsimplified(self._placement.pixel_offset(image, y, 0) + channel) for y in near]
        # The bits of a word that come from lines inside the image.
        bits, inside = 32 // self._depth, tirx.const(0, "int32")
        for i, (y, read) in enumerate(zip(lines, near, strict=True) if at_border else ()):
            own = int(np.uint32((2**bits - 1) << bits * i).astype(np.int32))
            inside = T.bind(inside | select(equal(y, read), tirx.const(own, "int32"), 0))
        factors = [
            T.bind(self._factors(start + tap * self._step_bytes)) for tap in range(columns.taps)
        ]
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel, tap in np.ndindex(self._strip, columns.taps):
            uses.setdefault(pixel * columns.stride + tap * columns.dilation, []).append(
                (pixel, tap)
            )
        for offset, readers in sorted(uses.items()):
            x = unsimplified(clamp(left + offset, 0, width - 1)) if at_border else left + offset
            word = self._word([at + self._placement.offset(COLUMN, x) for at in starts])
            if at_border:
                word = self._padded(word, select(equal(x, left + offset), inside, 0))
            word = vectors.materialize(word)
            for pixel, tap in readers:
                sums[pixel].set(
                    self._instruction.multiply_add(word, factors[tap], sums[pixel].get())
                )

    def _factors(self, start: Expr) -> Expr:
        data = Vectors(self._step_bytes).load(self._weights, start)
        if self._depth == 2:
            return widened_words(data)
        return tirx.reinterpret(f"int32x{self._vectors.lanes}", data)

    def _word(self, places: Sequence[Expr]) -> Expr:
        """A part that no line fills meets zero weights, so it may hold anything."""
        lanes, depth, dtype = self._vectors.lanes, self._depth, f"int32x{self._vectors.lanes}"
        lines = [*map(self._line, places)]
        if len(lines) == 1:
            return tirx.Cast(dtype, self._recoding(lines[0]))
        lines += lines[-1:] * (depth - len(lines))
        order = [i // depth + i % depth * lanes for i in range(depth * lanes)]
        mixed = self._recoding(tirx.Shuffle(lines, order))
        return widened_words(mixed) if depth == 2 else tirx.reinterpret(dtype, mixed)

    def _line(self, at: Expr) -> Expr:
        lanes, used = self._vectors.lanes, self._channels.used_lanes
        line = T.bind(Vectors(used).load(self._source, at))
        repeated = [line] * ceil_div(lanes, used)
        return line if used == lanes else tirx.Shuffle(repeated, [*range(lanes)])

    def _padded(self, word: Expr, inside: Expr) -> Expr:
        """With the zero point in the bits that are not `inside` the image."""
        parts = np.full(self._depth, self._recoding.zero).astype(f"int{32 // self._depth}")
        zeros = self._vectors.constant(parts.view(np.int32).item(), "int32")
        return ((word ^ zeros) & self._vectors.splat(inside)) ^ zeros
