"""3x3 convolution by Winograd's algorithm: up to five times fewer multiplications.

The image is cut into tiles. Each is transformed, then one matrix product per position in the tile
sums over the channels, and the results are transformed back. winograd_outliers.py mends the tiles
that this would get wrong, and winograd_plans.py chooses their sizes.

In bfloat16 only the two factors of those products are rounded, each after its transform.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import instruction_for
from targets.cpu.kernels.winograd_outliers import DirectRows, OutputEnergies
from targets.cpu.kernels.winograd_plans import WinogradPlan
from targets.cpu.kernels.winograd_transforms import WinogradTransforms
from targets.cpu.primitives.jobs import jobs
from targets.cpu.primitives.microkernel import (
    ChannelVectors,
    multiply_tile,
)
from targets.cpu.primitives.pairs import in_pairs, word_at
from targets.cpu.primitives.tensors import ResultWriter, clampable_source, unsimplified
from targets.cpu.primitives.vectors import (
    CACHE_LINE_BYTES,
    CACHE_LINE_FLOATS,
    Vectors,
    prefetch,
    unpacked,
    viewed_as,
)
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvTask
from targets.ir.dtypes import BF16, FP32
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.formula_task import Parameter
from targets.ir.indexing import size_hint
from targets.ir.rounding import ceil_div, round_up
from targets.ir.views import CHANNEL, COLUMN, ROW, Placement
from targets.tir.kernels import Derivation, Kernel
from targets.tir.loops import ConvBuffers, conv_function, deriving_function, unravel_index, when
from targets.tir.scalars import smaller


def winograd_kernel(task: ConvTask, plan: WinogradPlan, cpu: CpuSpec) -> Kernel:
    kernel = _WinogradKernel(task, plan, cpu)
    stored = Parameter(FP32.dtype, (kernel.weight_counts[0],))
    transformed = Parameter(task.types.operand.dtype, (kernel.weight_counts[1],))
    function = conv_function(task, kernel.weight_counts[0], kernel.emit, transformed, FP32)
    transform = deriving_function(stored, transformed, kernel.transform_weights)
    return Kernel(
        "winograd_conv", function, kernel.pack, derived=Derivation(transform, transformed)
    )


@dataclass(frozen=True)
class _Strip:
    """`rows` runs of `length` elements, `pitch` apart."""

    buffer: Buffer
    start: Expr
    rows: int
    pitch: Expr
    length: int
    is_written: bool

    def prefetch_part(self, row: Expr, part: Expr, parts: int) -> None:
        in_a_line = 8 * CACHE_LINE_BYTES // self.buffer.dtype.bits
        lines = ceil_div(self.length, in_a_line * parts)
        with when(row < self.rows), T.serial(lines) as line:
            offset = row * self.pitch + (part * lines + line) * in_a_line
            prefetch(self.buffer, self.start + offset, self.is_written)


@dataclass(frozen=True)
class _Matrices:
    """One [tiles, width] matrix for each position, `pitch` elements apart."""

    buffer: Buffer
    start: int
    pitch: int
    width: int

    def at(self, position: Expr, tile: Expr, column: Expr) -> Expr:
        return self.start + position * self.pitch + tile * self.width + column

    def after_the_first(self, positions: int, tiles: int, is_written: bool) -> _Strip:
        start, length = self.at(1, 0, 0), tiles * self.width
        return _Strip(self.buffer, start, positions - 1, self.pitch, length, is_written)


class _WinogradKernel:
    def __init__(self, task: ConvTask, plan: WinogradPlan, cpu: CpuSpec) -> None:
        self._instruction, vectors = instruction_for(task.types, cpu), Vectors(cpu.lanes)
        self._is_bf16 = task.types.operand == BF16
        self._task, self._shape, self._plan, self._vectors = task, task.shape, plan, vectors
        self._transforms = WinogradTransforms(plan.outputs, vectors)
        self._side = self._transforms.inputs
        self._channels = ChannelVectors(task.shape.channels, vectors.lanes)
        self._filters = ChannelVectors(task.shape.filters, vectors.lanes)
        self._panels = ceil_div(self._filters.count, plan.tile.vectors)
        # These two count words of 32 bits, which in bfloat16 hold a pair of channels.
        self._steps = task.shape.channels // self._instruction.depth
        self._panel_size = self._steps * plan.tile.vectors * vectors.lanes
        self._across = ceil_div(in_kernel(task.shape.columns.outputs), plan.outputs)
        self._down = ceil_div(in_kernel(task.shape.rows.outputs), plan.outputs)
        self._height, self._width = (
            in_kernel(task.shape.rows.size),
            in_kernel(task.shape.columns.size),
        )
        exact = instruction_for(replace(task.types, operand=FP32), cpu)
        self._direct = DirectRows(task.shape, plan.outputs, exact)
        self.pack = self._direct.pack
        transformed = self._side**2 * self._panels * self._panel_size * self._instruction.depth
        self.weight_counts = self._direct.weight_count, transformed

    def transform_weights(self, stored: Buffer, transformed: Buffer) -> None:
        """Into [position, panel, channel, filter]. A panel's taps stay in the cache meanwhile."""
        across, lanes = self._plan.tile.vectors, self._vectors.lanes
        depth = self._instruction.depth
        factors_at = self._transforms.weight_factors()
        with T.serial(self._panels) as panel, T.serial(self._side**2) as position:
            factors = factors_at(position)
            start = T.bind((position * self._panels + panel) * self._panel_size)
            with T.serial(self._steps) as step, T.serial(across) as v:
                # The vectors that fill the last panel repeat the last one.
                vector = T.bind(tirx.min(panel * across + v, self._filters.count - 1))
                taps = (self._direct.taps(stored, step * depth + i, vector) for i in range(depth))
                values = [T.bind(self._transforms.of_weights(factors, each)) for each in taps]
                at = (start + (step * across + v) * lanes) * depth
                value = in_pairs(*values) if self._is_bf16 else values[0]
                Vectors(lanes * depth).store(transformed, at, value)

    def emit(self, buffers: ConvBuffers) -> None:
        self._buffers = buffers
        self._writer = ResultWriter(self._task, buffers, self._vectors, self._shape.filters)
        self._source, self._placement = clampable_source(self._task, buffers)
        self._tiles = buffers.batch * self._down * self._across
        plan = self._plan
        outer, inner = (T.serial, jobs) if plan.threads_share_block else (jobs, T.serial)
        with outer((self._tiles + plan.block - 1) // plan.block) as block:
            self._emit_block(T.bind(block * plan.block), inner)

    def _emit_block(
        self, first_tile: Expr, loop: Callable[[Expr], AbstractContextManager[Expr]]
    ) -> None:
        plan, positions = self._plan, self._side**2
        widths = self._shape.channels, self._panels * plan.tile.vectors * self._vectors.lanes
        # An odd number of cache lines, so that the matrices fall into different cache sets.
        pitch = (ceil_div(plan.block * max(widths), CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS
        if self._is_bf16:
            factors, sums = (T.alloc_buffer((positions * pitch,), x.dtype) for x in (BF16, FP32))
            lead = 0
        else:
            # On one thread, each product can overwrite the input of the one before it.
            lead = positions if plan.threads_share_block else 1
            factors = sums = T.alloc_buffer(((positions + lead) * pitch,))
        inputs = _Matrices(factors, lead * pitch, pitch, widths[0])
        products = _Matrices(sums, 0, pitch, widths[1])

        count = unsimplified(smaller(self._tiles - first_tile, plan.block))
        with loop(round_up(count, plan.tile.rows)) as tile:
            # Tiles past the last repeat it: stale memory could hold slow subnormal numbers.
            self._transform_input(
                T.bind(tirx.min(first_tile + tile, self._tiles - 1)), tile, inputs
            )
        if plan.threads_share_block:
            # Other cores hold much of the next matrices, and may be far away.
            strips = [
                inputs.after_the_first(positions, plan.block, is_written=False),
                products.after_the_first(positions, plan.block, is_written=True),
            ]
        else:
            strips = self._strips_needed_next(first_tile)
        with loop(positions) as position:
            self._multiply(position, count, inputs, products, strips)
        with loop(count) as tile:
            self._transform_output(T.bind(first_tile + tile), tile, products)

    def _strips_needed_next(self, first_tile: Expr) -> list[_Strip]:
        """The next block's input and this block's output, to fetch while arithmetic hides the wait.

        A block that wraps round the image's edge is fetched only in part, which does no harm.
        """
        shape, size = self._shape, self._plan.outputs

        def strip(buffer: Buffer, placement: Placement, *corner: Expr, rows: int) -> _Strip:
            length = self._plan.block * size * size_hint(placement.stride(COLUMN) or 0)
            start = T.bind(placement.pixel_offset(*corner))
            pitch = in_kernel(placement.stride(ROW) or 0)
            return _Strip(buffer, start, rows, pitch, length, buffer is self._buffers.result)

        image, top, left = self._corner(first_tile + self._plan.block)
        corner = image, top - shape.rows.pad_before, left
        strips = [strip(self._source, self._placement, *corner, rows=self._side)]
        if (result := self._task.result.placement).stride(CHANNEL) == 1:
            strips.append(strip(self._buffers.result, result, *self._corner(first_tile), rows=size))
        return strips

    def _corner(self, index: Expr) -> tuple[Expr, Expr, Expr]:
        """The image of a tile, and its first output row and column."""
        column, row, image = unravel_index(index, self._across, self._down)
        size = self._plan.outputs
        return unsimplified(image), unsimplified(row * size), unsimplified(column * size)

    def _scratch(self, cover: ChannelVectors) -> tuple[Buffer, Callable[[Expr, Expr, Expr], Expr]]:
        """A buffer for a half-transformed tile, and the offset of (row, column, vector) in it."""
        lanes = self._vectors.lanes
        pitch = (ceil_div(cover.count * lanes, CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS
        buffer = T.alloc_buffer((self._side**2 * pitch,))
        return buffer, lambda i, j, v: (i * self._side + j) * pitch + v * lanes

    def _transform_input(self, index: Expr, tile: Expr, inputs: _Matrices) -> None:
        shape, vectors, side, cover = self._shape, self._vectors, self._side, self._channels
        image, top, left = self._corner(index)
        top, left = T.bind(top - shape.rows.pad_before), T.bind(left - shape.columns.pad_before)
        scratch, at = self._scratch(cover)

        def down_the_columns(at_border: bool) -> None:
            with T.serial(side) as j:
                reads = [
                    self._pixel_reader(image, top + i, left + j, at_border) for i in range(side)
                ]
                with T.serial(cover.count) as v:
                    column = [T.bind(read(cover.start(v))) for read in reads]
                    for i, value in enumerate(self._transforms.of_input(column)):
                        vectors.store(scratch, at(i, j, v), value)

        fits = top + side <= self._height, left + side <= self._width
        with T.If(tirx.all(top >= 0, left >= 0, *fits)):
            with T.Then():
                down_the_columns(at_border=False)
            with T.Else():
                down_the_columns(at_border=True)
        with T.serial(side) as i, T.serial(cover.count) as v:
            row = [T.bind(vectors.load(scratch, at(i, j, v))) for j in range(side)]
            for j, value in enumerate(self._transforms.of_input(row)):
                offset = inputs.at(i * side + j, tile, cover.start(v))
                vectors.store(inputs.buffer, offset, value)
                if self._plan.threads_share_block:
                    prefetch(inputs.buffer, offset + inputs.width, to_write=True)

    def _pixel_reader(
        self, image: Expr, y: Expr, x: Expr, at_border: bool
    ) -> Callable[[Expr], Expr]:
        """A function from a channel to the vector there, which is zero outside the image."""
        vectors, source = self._vectors, self._source
        if not at_border:
            start = self._placement.pixel_offset(image, y, x)
            return lambda channel: unpacked(vectors.load(source, start + channel))
        near_y = T.bind(tirx.max(tirx.min(y, self._height - 1), 0))
        near_x = T.bind(tirx.max(tirx.min(x, self._width - 1), 0))
        inside = T.bind(tirx.all(near_y == y, near_x == x))
        start = self._placement.pixel_offset(image, near_y, near_x)
        return lambda channel: tirx.Select(
            inside, T.bind(unpacked(vectors.load(source, start + channel))), vectors.constant(0)
        )

    def _multiply(
        self,
        position: Expr,
        count: Expr,
        inputs: _Matrices,
        products: _Matrices,
        strips: list[_Strip],
    ) -> None:
        tile, vectors, weights = self._plan.tile, self._vectors, self._buffers.derived
        assert weights is not None
        weights = viewed_as("int32", weights) if self._is_bf16 else weights
        row_groups = self._plan.block // tile.rows
        span = 1 if self._plan.threads_share_block else self._side
        with T.serial(self._panels) as panel, T.serial(ceil_div(count, tile.rows)) as group:
            start = T.bind((position * self._panels + panel) * self._panel_size)

            # A strip's row is fetched bit by bit over a span of positions.
            parts = span * self._panels * row_groups
            part = (position % span * self._panels + panel) * row_groups + group
            for strip in strips:
                strip.prefetch_part(position // span, part, parts)

            def input_at(row: int, _run: Expr, step: Expr) -> Expr:
                at = inputs.at(position, group * tile.rows + row, step * self._instruction.depth)
                return word_at(inputs.buffer, at) if self._is_bf16 else inputs.buffer[at]

            def fetch_next_panel(iteration: Expr, iterations: int) -> None:
                # Each weight is used only a few times, too few to hide the wait for it.
                share = ceil_div(self._panel_size, row_groups * iterations)
                for line in range(0, share, CACHE_LINE_FLOATS):
                    step = group * iterations + iteration
                    prefetch(weights, start + self._panel_size + step * share + line)

            depth = (1, self._steps)
            sums = multiply_tile(
                self._instruction, tile, depth, input_at, weights, start, fetch_next_panel
            )
            for row, row_sums in enumerate(sums):
                for v, value in enumerate(row_sums):
                    column = (panel * tile.vectors + v) * vectors.lanes
                    at = products.at(position, group * tile.rows + row, column)
                    vectors.store(products.buffer, at, value)

    def _transform_output(self, index: Expr, tile: Expr, products: _Matrices) -> None:
        shape, vectors, side, cover = self._shape, self._vectors, self._side, self._filters
        size = self._plan.outputs
        image, top, left = self._corner(index)
        scratch, at = self._scratch(cover)
        with T.serial(side) as i, T.serial(cover.count) as v:
            offsets = [products.at(i * side + j, tile, v * vectors.lanes) for j in range(side)]
            if self._plan.threads_share_block:
                for offset in offsets:
                    prefetch(products.buffer, offset + products.width)
            row = [T.bind(vectors.load(products.buffer, offset)) for offset in offsets]
            for j, value in enumerate(self._transforms.of_output(row)):
                vectors.store(scratch, at(i, j, v), value)

        height, width = (
            unsimplified(tirx.min(size, in_kernel(window.outputs) - start))
            for window, start in ((shape.rows, top), (shape.columns, left))
        )

        def write(value: Expr, i: Expr, j: Expr, channel: Expr) -> None:
            self._writer.write(value, self._writer.pixel(image, top + i, left + j), channel)

        def write_vector(v: Expr, first_lane: int) -> None:
            channel = T.bind(cover.start(v))
            with T.serial(height) as i:
                self._writer.write_run(
                    width,
                    lambda j: vectors.load(scratch, at(i, j, v)),
                    lambda j: self._writer.pixel(image, top + i, left + j),
                    channel,
                    size,
                    first_lane,
                )

        energies = OutputEnergies(size, vectors)
        with T.serial(width) as j:
            energies.start_column()
            with T.serial(cover.count) as v:
                column = [T.bind(vectors.load(scratch, at(i, j, v))) for i in range(side)]
                energies.add(finished := self._transforms.of_output(column))
                for i, value in enumerate(finished):
                    if not self._writer.is_brief:
                        vectors.store(scratch, at(i, j, v), value)
                        continue
                    with when(i == 0 or i < height):
                        write(value, i, j, cover.start(v))
            energies.end_column(height)
        if not self._writer.is_brief:
            with T.serial(cover.count - bool(cover.overlap)) as v:
                write_vector(v, 0)
            if cover.overlap:
                write_vector(cover.count - 1, cover.overlap)

        def read(i: Expr, j: Expr) -> Callable[[Expr], Expr]:
            y, x = top + i - shape.rows.pad_before, left + j - shape.columns.pad_before
            return self._pixel_reader(image, y, x, at_border=True)

        with when(energies.has_faint_pixel()):
            self._direct.recompute_faint(self._buffers.weights, read, write, height, width)
