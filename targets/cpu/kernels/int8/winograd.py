"""An int8 3x3 convolution by Winograd's algorithm, in 16-bit integers. Its sums are exact.

The image is cut into squares. Each is transformed into one row of a matrix for each position in it.
A panel of filters is multiplied at all the positions, and then transformed back.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import instruction_for
from targets.cpu.kernels.int8.panel_jobs import Chunk, PanelJobs, Slot
from targets.cpu.kernels.int8.plans import PAIRS, FilterPanels, WinogradPlan
from targets.cpu.kernels.int8.products import WORD_BYTES
from targets.cpu.kernels.int8.winograd_transforms import TRANSFORMS
from targets.cpu.primitives.microkernel import multiply_tile
from targets.cpu.primitives.pairs import word_at
from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.tensors import (
    ResultWriter,
    clampable_source,
    each_span,
    unsimplified,
)
from targets.cpu.primitives.vectors import CACHE_LINE_BYTES, Vectors, prefetch, viewed_as
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvTask
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.formula_task import Parameter
from targets.ir.rounding import ceil_div
from targets.tir.arithmetic import Arithmetic
from targets.tir.kernels import Derivation, Kernel
from targets.tir.loops import (
    ConvBuffers,
    conv_function,
    deriving_function,
    either,
    let,
    unravel_index,
)
from targets.tir.scalars import all_of, clamp, equal, smaller


def winograd_kernel(task: ConvTask, plan: WinogradPlan, cpu: CpuSpec) -> Kernel:
    kernel = _WinogradKernel(task, plan, cpu)
    stored, derived = Parameter("int8", (kernel.stored_count,)), kernel.transformed
    function = conv_function(task, kernel.stored_count, kernel.emit, derived)
    derivation = Derivation(deriving_function(stored, derived, kernel.transform_weights), derived)
    return Kernel("int8_winograd", function, kernel.pack, derived=derivation)


def _off_the_same_sets(size: int, dtype: str) -> int:
    """At least `size` elements, in an odd number of cache lines."""
    line = CACHE_LINE_BYTES // np.dtype(dtype).itemsize
    return (ceil_div(size, line) | 1) * line


class _WinogradKernel:
    def __init__(self, task: ConvTask, plan: WinogradPlan, cpu: CpuSpec) -> None:
        self._task, self._shape, self._plan, self._cpu = task, task.shape, plan, cpu
        self._transforms, self._instruction = TRANSFORMS[plan.outputs], instruction_for(PAIRS, cpu)
        self._filters = FilterPanels(task.shape.filters, cpu.lanes, plan.tile.vectors)
        self._vectors, self._halves = Vectors(cpu.lanes), Vectors(2 * cpu.lanes)
        self._side, self._channels = self._transforms.side, task.shape.channels
        self._across, self._down = (
            ceil_div(in_kernel(window.outputs), plan.outputs)
            for window in (task.shape.columns, task.shape.rows)
        )
        # One panel's weights at one position, and one tile's inputs there.
        self._matrix_size = self._channels * self._filters.width
        self._pitch = _off_the_same_sets(plan.tile.rows * self._channels, "int16")
        self.tile_bytes = 2 * self._side**2 * self._pitch
        each = self._filters.count * self._matrix_size
        self.stored_count, self.transformed = 9 * each, Parameter("int16", (self._side**2 * each,))

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """As [panel, tap, pair of channels, filter, channel in the pair]."""
        panels = self._filters.pack(
            weights.reshape(len(weights), self._channels, 9).T.reshape(-1, len(weights))
        )
        return panels.reshape(-1, 2, self._filters.width).swapaxes(1, 2).ravel()

    def transform_weights(self, stored: Buffer, transformed: Buffer) -> None:
        """Into the same order, with positions in place of taps."""
        halves, size, side = self._halves, self._matrix_size, self._side
        with T.serial(self._filters.count) as panel, T.serial(size // halves.lanes) as v:

            def tap(i: int, j: int) -> Expr:
                value = halves.load(stored, (panel * 9 + i * 3 + j) * size + v * halves.lanes)
                return T.bind(tirx.Cast(f"int16x{halves.lanes}", value))

            half_done = halves.allocate(3 * side, "int16")
            for j in range(3):
                for i, value in enumerate(
                    self._transforms.of_weights([tap(i, j) for i in range(3)])
                ):
                    halves.store(half_done, (i * 3 + j) * halves.lanes, value)
            with T.serial(side) as i:
                row = [T.bind(halves.load(half_done, (i * 3 + j) * halves.lanes)) for j in range(3)]
                for j, value in enumerate(self._transforms.of_weights(row)):
                    position = (panel * side + i) * side + j
                    halves.store(transformed, position * size + v * halves.lanes, value)

    def emit(self, buffers: ConvBuffers) -> None:
        plan, self._buffers = self._plan, buffers
        self._writer = ResultWriter(
            self._task, buffers, self._filters.wide, self._shape.filters, self._cpu
        )
        self._source, self._placement = clampable_source(self._task, buffers)
        self._squares = buffers.batch * self._down * self._across
        dealer = PanelJobs(self, self._compute, self._filters.count, plan.panels, plan.blocks)
        dealer.emit(ceil_div(self._squares, plan.tile.rows))

    def _corner(self, square: Expr) -> tuple[Expr, Expr, Expr]:
        """The image of a square, and its first output row and column."""
        column, row, image = unravel_index(square, self._across, self._down)
        size = self._plan.outputs
        return unsimplified(image), unsimplified(row * size), unsimplified(column * size)

    def allocate(self, tiles: Expr) -> Sequence[Buffer]:
        return [T.alloc_buffer((tiles * (self.tile_bytes // 2),), "int16")]

    def _row_start(self, slot: Slot, position: Expr, row: Expr) -> Expr:
        return (slot.index * self._side**2 + position) * self._pitch + row * self._channels

    def stage(self, index: Expr, slot: Slot) -> None:
        side, rows = self._side, self._plan.tile.rows
        pitch = _off_the_same_sets(self._channels, "int16")
        half_done = T.alloc_buffer((side**2 * pitch,), "int16")
        with T.serial(rows) as row:
            # Rows beyond the last square repeat it.
            image, y, x = self._corner(unsimplified(smaller(index * rows + row, self._squares - 1)))
            top = unsimplified(y - self._shape.rows.pad_before)
            left = unsimplified(x - self._shape.columns.pad_before)

            def down_the_columns(at_border: bool) -> None:
                with T.serial(side) as j:
                    reads = [self._reader(image, top + i, left + j, at_border) for i in range(side)]

                    def column(channel: Expr, vectors: Vectors) -> None:
                        values = self._transforms.of_input([r(channel, vectors) for r in reads])
                        for i, value in enumerate(values):
                            vectors.store(half_done, (i * side + j) * pitch + channel, value)

                    each_span(self._channels, self._halves.lanes, column)

            height, width = in_kernel(self._shape.rows.size), in_kernel(self._shape.columns.size)
            is_inside = all_of(top >= 0, left >= 0, top + side <= height, left + side <= width)
            either(is_inside, lambda: down_the_columns(False), lambda: down_the_columns(True))
            with T.serial(side) as i:
                start = unsimplified(self._row_start(slot, i * side, row))

                def along_a_row(channel: Expr, vectors: Vectors) -> None:
                    places = [(i * side + j) * pitch + channel for j in range(side)]
                    values = [T.bind(vectors.load(half_done, at)) for at in places]
                    for j, value in enumerate(self._transforms.of_input(values)):
                        vectors.store(slot.buffers[0], start + j * self._pitch + channel, value)

                each_span(self._channels, self._halves.lanes, along_a_row)

    def _reader(
        self, image: Expr, y: Expr, x: Expr, at_border: bool
    ) -> Callable[[Expr, Vectors], Expr]:
        """A function from a channel to the centered values there, which are 0 outside the image."""
        recoding, mask = Recoding(self._task, "int16"), None
        if at_border:
            near_y, near_x = (
                unsimplified(clamp(at, 0, in_kernel(window.size) - 1))
                for at, window in ((y, self._shape.rows), (x, self._shape.columns))
            )
            is_inside = all_of(equal(near_y, y), equal(near_x, x))
            mask, y, x = T.bind(-tirx.Cast("int16", is_inside)), near_y, near_x
        start = let(self._placement.pixel_offset(image, y, x))

        def read(channel: Expr, vectors: Vectors) -> Expr:
            value = recoding(vectors.load(self._source, start + channel))
            return T.bind(value if mask is None else value & vectors.splat(mask))

        return read

    def _compute(self, panel: Expr, chunk: Chunk) -> None:
        tile, vectors, width = self._plan.tile, self._vectors, self._filters.width
        pitch = _off_the_same_sets(self._plan.blocks * tile.rows * width, "int32")
        products = T.alloc_buffer((self._side**2 * pitch,), "int32")
        assert self._buffers.derived is not None
        weights, steps = viewed_as("int32", self._buffers.derived), self._channels // 2
        # Over its tiles, each matrix fetches one that is a few cache lines ahead, evenly.
        pace = unsimplified(tirx.truncdiv(width + chunk.count - 1, chunk.count))
        lines = ceil_div(WORD_BYTES * width, CACHE_LINE_BYTES * self._plan.blocks)
        with T.serial(self._side**2) as position, T.serial(chunk.count) as block:
            start = let((panel * self._side**2 + position) * steps * width)
            first = unsimplified(self._row_start(chunk.slot(block), position, 0))
            ahead = unsimplified(start + steps * (width + block * pace))

            def input_at(row: int, _run: Expr, step: Expr) -> Expr:
                return word_at(chunk.start.buffers[0], first + row * self._channels + 2 * step)

            def fetch(step: Expr, _steps: int) -> None:
                for line in range(lines):
                    prefetch(weights, ahead + step * pace + line * CACHE_LINE_BYTES // WORD_BYTES)

            sums = multiply_tile(
                self._instruction, tile, (1, steps), input_at, weights, start, fetch
            )
            for i, value in enumerate(value for row in sums for value in row):
                at = position * pitch + block * tile.rows * width + i * vectors.lanes
                vectors.store(products, at, value)
        first = unsimplified(chunk.first * tile.rows)
        with T.serial(smaller(self._squares - first, chunk.count * tile.rows)) as row:
            self._finish(first + row, panel, products, let(row * width), pitch)

    def _finish(self, square: Expr, panel: Expr, products: Buffer, start: Expr, pitch: int) -> None:
        """Transform one square's products back, and write those pixels that the image has."""
        vectors, filters, side, size = self._vectors, self._filters, self._side, self._plan.outputs
        image, top, left = self._corner(square)
        height, width = (
            unsimplified(smaller(in_kernel(window.outputs) - at, size))
            for window, at in ((self._shape.rows, top), (self._shape.columns, left))
        )
        done = Arithmetic("local").array("int32", size * side * filters.width)

        def at(i: Expr, j: Expr, column: Expr) -> Expr:
            return (i * side + j) * filters.width + column

        with T.serial(side) as j, T.serial(self._plan.tile.vectors) as v:
            places = [(i * side + j) * pitch + start + v * vectors.lanes for i in range(side)]
            column = [T.bind(vectors.load(products, place)) for place in places]
            for i, value in enumerate(self._transforms.of_output(column)):
                vectors.store(done, at(i, j, v * vectors.lanes), value)
        with T.serial(height) as i, T.serial(self._plan.tile.vectors) as v:
            row = [T.bind(vectors.load(done, at(i, j, v * vectors.lanes))) for j in range(side)]
            for j, value in enumerate(self._transforms.of_output(row)):
                true = self._transforms.unscaled(vectors.materialize(value), vectors)
                vectors.store(done, at(i, j, v * vectors.lanes), true)
        with T.serial(filters.across) as v, T.serial(height) as i:
            self._writer.write_run(
                width,
                lambda j: filters.wide.load(done, at(i, j, v * filters.wide.lanes)),
                lambda j: self._writer.pixel(image, top + i, left + j),
                filters.channel(panel, v),
                min(size, filters.pixels_together),
            )
