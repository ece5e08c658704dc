"""How a CPU kernel reads its source and writes its result, whatever their layouts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import AVX2_BYTES, packed_by_avx2, packs_by_avx2
from targets.cpu.primitives.byte_terms import before_saturating, with_quick_bytes
from targets.cpu.primitives.jobs import jobs
from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.vectors import Vectors, prefetch, unpacked
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvTask, KernelOperand
from targets.ir.dtypes import BF16
from targets.ir.expressions import Buffer, Expr, in_kernel, type_of
from targets.ir.indexing import product, static
from targets.ir.rounding import ceil_div, round_up
from targets.ir.strided import dense_strides
from targets.ir.terms import is_slow
from targets.ir.traversal import walk
from targets.ir.views import CHANNEL, CHANNELS_LAST, COLUMN, Digit, Placement
from targets.tir.arithmetic import Arithmetic, ramp
from targets.tir.epilogue import apply_epilogue
from targets.tir.intrinsics import to_stored
from targets.tir.loops import ConvBuffers, either, let, unravel_index
from targets.tir.scalars import all_of, select, smaller

# An epilogue of more terms is written once, in a loop, rather than for each register.
MAX_BRIEF_TERMS = 14
# A long epilogue is evaluated for this many registers at a time.
REGISTERS_TOGETHER = 8
# The side of the blocks in which a channels-first source is transposed.
_SQUARE = 8
# In a channels-first tensor of this many elements, each plane is fetched this many ahead.
_LARGE_TENSOR, _AHEAD = 2**20, 64
# An instruction that takes four bytes at once may read this many elements past a copy's end.
_SLACK = 3


def unsimplified(position: Expr) -> Expr:
    """Bind a position. TVM would take seconds to look through one that has dynamic sizes in it."""
    is_dynamic = not isinstance(position, int) and type_of(position) == "int64"
    return Arithmetic().materialize(position) if is_dynamic else let(position)


def each_span(length: int, most: int, body: Callable[[Expr, Vectors], None]) -> None:
    """Cover a length with vectors of up to `most` lanes. The last overlaps its neighbour."""
    vectors = Vectors(min(most, 1 << length.bit_length() - 1))
    with T.serial(length // vectors.lanes) as turn:
        body(turn * vectors.lanes, vectors)
    if length % vectors.lanes:
        body(length - vectors.lanes, vectors)


def _fetch_plane(task: ConvTask, buffer: Buffer, offset: Expr) -> None:
    """A processor follows only a few planes by itself. A small tensor is in its caches anyway."""
    if task.shape.hinted.pixels * task.shape.channels >= _LARGE_TENSOR:
        prefetch(buffer, offset + _AHEAD)


def channels_last_source(task: ConvTask, buffers: ConvBuffers) -> tuple[Buffer, Placement]:
    if task.source.placement.stride(CHANNEL) == 1:
        return buffers.source, task.source.placement
    return channels_last_copy(task, buffers, padded=False)


def clampable_source(task: ConvTask, buffers: ConvBuffers) -> tuple[Buffer, Placement]:
    """For a kernel that reads the nearest pixel in place of padding, and then discards it.

    With enough padding, even an image with no pixel has results. Its copy has a row of zeros.
    """
    shape = task.shape
    dynamic = (window for window in shape.windows if not isinstance(window.size, int))
    if all(window.pad_before + window.pad_after < window.span(1) for window in dynamic):
        return channels_last_source(task, buffers)
    height, width = in_kernel(shape.rows.size), in_kernel(shape.columns.size)
    spare = let(select(height * width > 0, 0, (width + 1) * shape.channels))
    return channels_last_copy(task, buffers, padded=False, spare=spare)


def channels_last_copy(
    task: ConvTask,
    buffers: ConvBuffers,
    padded: bool,
    recoding: Recoding | None = None,
    multiple: int = 1,
    spare: Expr = 0,
) -> tuple[Buffer, Placement]:
    """Emit a dense channels-last copy of the source, with the zeros around it if `padded`.

    Zeros also fill each pixel's channels up to a `multiple`, which is then the placement's unit.
    Another `spare` zeros follow the copy.
    """
    shape, placement, own_channels = task.shape, task.source.placement, task.shape.channels
    channels = round_up(own_channels, multiple)
    sizes = [w.size + (w.pad_before + w.pad_after) * padded for w in shape.windows]
    slack, recoded = _SLACK if recoding else 0, recoding or Recoding(task)
    zero = tirx.const(recoded.zero, recoded.dtype)
    front, top, left = (window.pad_before * padded for window in shape.windows)
    (depth, height, width), own_width = map(in_kernel, sizes), in_kernel(shape.columns.size)
    size = buffers.batch * in_kernel(product(sizes)) * channels
    copy = T.alloc_buffer((size + slack + spare,), recoded.dtype)
    with T.serial(slack + spare) as i:
        T.buffer_store(copy, zero, [size + i])
    with jobs(buffers.batch * depth * height) as line:
        start, (y, z, image) = let(line * width * channels), unravel_index(line, height, depth)
        y, z = y - top, z - front

        def clear(first: Expr, count: Expr) -> None:
            with T.serial(count * channels) as i:
                T.buffer_store(copy, zero, [start + first * channels + i])

        def source_at(x: Expr, c: Expr) -> Expr:
            return placement.pixel_offset(image, y, x, z) + placement.offset(CHANNEL, c)

        def by_elements() -> None:
            with T.serial(own_width) as x, T.serial(own_channels) as c:
                value = recoded(buffers.source[source_at(x, c)])
                T.buffer_store(copy, value, [start + (x + left) * channels + c])

        def as_one_run() -> None:
            with T.serial(own_width * channels) as i:
                value = recoded(buffers.source[source_at(0, 0) + i])
                T.buffer_store(copy, value, [start + left * channels + i])

        def by_squares() -> None:
            """They are transposed in registers. The last on each axis overlaps its neighbour."""
            side, vectors = _SQUARE, Vectors(_SQUARE)
            with (
                T.serial(ceil_div(own_channels, side)) as i,
                T.serial(ceil_div(own_width, side)) as j,
            ):
                c, x = (
                    let(smaller(i * side, own_channels - side)),
                    let(smaller(j * side, own_width - side)),
                )
                rows = [
                    T.bind(vectors.load(buffers.source, source_at(x, c + k))) for k in range(side)
                ]
                for k in range(side):
                    _fetch_plane(task, buffers.source, source_at(x, c + k))
                for k, pixel in enumerate(vectors.transposed(rows)):
                    vectors.store(copy, start + (x + k + left) * channels + c, recoded(pixel))

        def fill() -> None:
            clear(0, left if channels == own_channels else left + own_width)
            has_squares = placement.stride(COLUMN) == 1 and own_channels >= _SQUARE
            is_dense = (placement.stride(COLUMN), placement.stride(CHANNEL)) == (channels, 1)
            plainly = as_one_run if is_dense and channels == own_channels else by_elements
            either(has_squares and own_width >= _SQUARE, by_squares, plainly)
            clear(left + own_width, shape.columns.pad_after * padded)

        inside = y >= 0, y < in_kernel(shape.rows.size), z >= 0, z < in_kernel(shape.planes.size)
        either(all_of(*inside), fill, lambda: clear(0, width))
    extents = (shape.batch, *sizes, channels // multiple)
    places = zip(
        CHANNELS_LAST,
        extents,
        dense_strides(extents, tuple(range(5))),
        strict=True,
    )
    axes = {
        axis: ((Digit(axis, 1, size), stride),) if size != 1 else ()
        for axis, size, stride in places
    }
    return copy, Placement(tuple(axes[axis] for axis in sorted(axes)))


@dataclass(frozen=True)
class Pixel:
    """One output pixel's offset in the result and in each operand."""

    result: Expr
    operands: Sequence[Expr]


class ResultWriter:
    """Applies the epilogue to a vector of channels, and stores it. A vector spans one `run`.

    With the `cpu`, it may use that processor's own instructions to make bytes.
    """

    def __init__(
        self,
        task: ConvTask,
        buffers: ConvBuffers,
        vectors: Vectors,
        run: int,
        cpu: CpuSpec | None = None,
    ) -> None:
        self._task, self._buffers, self._vectors = task, buffers, vectors
        self._run, self._used_lanes = run, min(run, vectors.lanes)
        self._epilogue = with_quick_bytes(task.epilogue)
        self._saturated = before_saturating(task.epilogue) if cpu and packs_by_avx2(cpu) else None

    @property
    def is_brief(self) -> bool:
        """Whether a write is so few instructions that it is worth repeating for each register."""
        terms, tensors = walk(self._epilogue), (self._task.result, *self._task.operands)
        is_short = len(terms) <= MAX_BRIEF_TERMS and not any(map(is_slow, terms))
        return is_short and all(map(self._is_in_one_piece, tensors))

    def _is_in_one_piece(self, tensor: KernelOperand) -> bool:
        return self._is_contiguous(tensor.placement) or tensor.placement.stride(CHANNEL) == 0

    def pixel(self, image: Expr, row: Expr, column: Expr) -> Pixel:
        result, *operands = (
            let(t.placement.pixel_offset(image, row, column))
            for t in (self._task.result, *self._task.operands)
        )
        return Pixel(result, operands)

    def flat_pixel(self, index: Expr) -> Pixel:
        """The pixel with this number, counting through rows and images."""
        result, *operands = (
            let(flat_offset(self._task, t.placement, index))
            for t in (self._task.result, *self._task.operands)
        )
        return Pixel(result, operands)

    def write(self, value: Expr, pixel: Pixel, channel: Expr) -> None:
        self._write_together([value], [pixel], channel)

    @property
    def writes_rows(self) -> bool:
        """Whether the result is channels-first, and `write_row` can fill it a vector at a time."""
        result = self._task.result
        is_across = result.placement.stride(COLUMN) == 1 and not self._is_in_one_piece(result)
        return is_across and all(map(self._is_in_one_piece, self._task.operands))

    def write_row(self, values: Sequence[Expr], pixels: Sequence[Pixel], channel: Expr) -> None:
        """Write the same channels of neighbours in a row, transposed in registers."""
        lanes, placement = self._vectors.lanes, self._task.result.placement
        for first in range(0, len(pixels), lanes):
            count = len(group := pixels[first : first + lanes])
            value = self._finished(values[first : first + lanes], group, channel)
            starts = (min(i, count - 1) * lanes for i in range(lanes))
            square = [tirx.Shuffle([value], [*range(at, at + lanes)]) for at in starts]
            for lane, row in enumerate(self._vectors.transposed(square)[: self._used_lanes]):
                at = group[0].result + placement.offset(CHANNEL, channel + lane)
                part = tirx.Shuffle([row], [*range(count)])
                T.buffer_store(self._buffers.result, part, [ramp(at, count)])
                _fetch_plane(self._task, self._buffers.result, at)

    def write_run(
        self,
        count: Expr,
        value_of: Callable[[Expr], Expr],
        pixel_of: Callable[[Expr], Pixel],
        channel: Expr,
        together: int,
        first_lane: int = 0,
    ) -> None:
        """Write the same channels of `count` pixels, several `together`.

        A long epilogue is one chain of operations, and the others fill the wait for each.
        Lanes before `first_lane` are already written, and are skipped where that saves work.
        """
        tensors = self._task.result, *self._task.operands
        together = together if all(map(self._is_in_one_piece, tensors)) else 1
        with T.serial(ceil_div(count, together)) as turn:
            # Those beyond the last repeat it.
            run = [unsimplified(smaller(turn * together + i, count - 1)) for i in range(together)]
            self._write_together([*map(value_of, run)], [*map(pixel_of, run)], channel, first_lane)

    def _write_together(
        self, values: Sequence[Expr], pixels: Sequence[Pixel], channel: Expr, first_lane: int = 0
    ) -> None:
        value, lanes = self._finished(values, pixels, channel), self._vectors.lanes
        piece = self._side_by_side(placement := self._task.result.placement)
        for number, pixel in enumerate(pixels):
            for lane in range(first_lane // piece * piece, self._used_lanes, piece):
                at = pixel.result + placement.offset(CHANNEL, channel + lane)
                own = [*range(number * lanes + lane, number * lanes + lane + piece)]
                part = value if piece == lanes * len(pixels) else tirx.Shuffle([value], own)
                T.buffer_store(self._buffers.result, part, [ramp(at, piece)])

    def _finished(self, values: Sequence[Expr], pixels: Sequence[Pixel], channel: Expr) -> Expr:
        """What to store for all the pixels, as one vector."""
        task, vectors = self._task, Vectors(self._vectors.lanes * len(pixels))

        def joined(parts: Sequence[Expr]) -> Expr:
            return parts[0] if len(parts) == 1 else tirx.Shuffle(parts, [*range(vectors.lanes)])

        tensors = enumerate(zip(self._buffers.operands, task.operands, strict=True))
        operands = [
            T.bind(
                unpacked(
                    joined(
                        [
                            self._gather(buffer, stored.placement, p.operands[i], channel)
                            for p in pixels
                        ]
                    )
                )
            )
            for i, (buffer, stored) in tensors
        ]
        if self._saturated and vectors.lanes % AVX2_BYTES == 0:
            term, shift = self._saturated
            floats = apply_epilogue(term, joined(values), operands, vectors)
            value = packed_by_avx2(floats, shift, task.result.parameter.dtype)
        else:
            value = apply_epilogue(self._epilogue, joined(values), operands, vectors)
        if task.result.parameter.dtype == BF16.dtype:
            return T.bind(to_stored(vectors.materialize(value), BF16.dtype))
        return value

    def _side_by_side(self, placement: Placement) -> int:
        """How many lanes at a time are neighbours in memory."""
        if not (parts := placement.axes[CHANNEL]) or parts[-1][1] != 1:
            return 1
        if len(parts) == 1:
            return self._used_lanes & -self._used_lanes
        return math.gcd(static(parts[-1][0].extent), self._run, self._vectors.lanes)

    def _is_contiguous(self, placement: Placement) -> bool:
        return self._side_by_side(placement) == self._vectors.lanes

    def _gather(self, buffer: Buffer, placement: Placement, offset: Expr, channel: Expr) -> Expr:
        if self._is_contiguous(placement):
            return self._vectors.load(buffer, offset + placement.offset(CHANNEL, channel))
        if placement.stride(CHANNEL) == 0:
            return self._vectors.splat(buffer[offset])
        lanes = range(self._vectors.lanes)
        channels = [channel + min(lane, self._used_lanes - 1) for lane in lanes]
        values = [buffer[offset + placement.offset(CHANNEL, c)] for c in channels]
        return tirx.Shuffle(values, list(lanes))


def flat_offset(task: ConvTask, placement: Placement, index: Expr) -> Expr:
    if (stride := placement.pixel_stride()) is not None:
        return in_kernel(placement.start) + index * in_kernel(stride)
    return placement.pixel_offset(*unflatten(task, index))


def unflatten(task: ConvTask, index: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """The image, row, column and plane of an output pixel."""
    x, y, z, image = unravel_index(
        index, *(in_kernel(w.outputs) for w in reversed(task.shape.windows))
    )
    return unsimplified(image), unsimplified(y), unsimplified(x), unsimplified(z)
