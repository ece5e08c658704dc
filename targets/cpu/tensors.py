"""How a CPU kernel reads its source and writes its result, whatever their layouts."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.convolution import ConvTask, Window
from targets.cpu.vectors import Vectors
from targets.epilogue import Expr, apply_steps
from targets.loops import ConvBuffers
from targets.views import BATCH, CHANNEL, COLUMN, ROW, Placement, View, broadcast_strides


def channels_last_copy(
    task: ConvTask, buffers: ConvBuffers, padded: bool
) -> tuple[Expr, Placement]:
    """Emit a dense channels-last copy of the source, with the zeros around it if `padded`."""
    shape, placement = task.shape, task.source.placement

    def frame(window: Window) -> tuple[int, int]:
        return (window.span(window.outputs), window.pad_before) if padded else (window.size, 0)

    (height, top), (width, left) = frame(shape.rows), frame(shape.columns)
    channels = shape.channels
    copy = T.alloc_buffer((buffers.batch * height * width * channels,))
    with T.parallel(buffers.batch * height) as line:
        start, y = T.bind(line * width * channels), T.bind(line % height - top)
        if padded:
            with T.serial(width * channels) as i:
                T.buffer_store(copy, tirx.const(0, "float32"), [start + i])
        with T.If(tirx.all(y >= 0, y < shape.rows.size)), T.Then():
            with T.serial(max(0, min(shape.columns.size, width - left))) as x:
                with T.serial(channels) as c:
                    at = placement.pixel_offset(line // height, y, x) + placement.offset(CHANNEL, c)
                    T.buffer_store(copy, buffers.source[at], [start + (x + left) * channels + c])
    extents = (task.source.extents.shape[0], channels, height, width)
    view = View.of((BATCH, CHANNEL, ROW, COLUMN), extents)
    return copy, view.placement(broadcast_strides(extents, 4, channels_last=True))


@dataclass(frozen=True)
class Pixel:
    """One output pixel's offset in the result and in each operand."""

    result: Expr
    operands: Sequence[Expr]


class ResultWriter:
    """Applies the epilogue to a vector of channels, and stores it."""

    def __init__(self, task: ConvTask, buffers: ConvBuffers, vectors: Vectors) -> None:
        self._task, self._buffers, self._vectors = task, buffers, vectors
        self._used_lanes = min(task.shape.group_filters, vectors.lanes)

    @property
    def is_brief(self) -> bool:
        """Whether a write is so few instructions that it is worth repeating for each register."""
        slow_steps = {"exp", "tanh", "erf", "sigmoid", "nn.gelu"}
        tensors = (self._task.result, *self._task.operands)
        return not slow_steps.intersection(step.op for step in self._task.steps) and all(
            self._is_contiguous(t.placement) or t.placement.stride(CHANNEL) == 0 for t in tensors
        )

    def pixel(self, image: Expr, row: Expr, column: Expr) -> Pixel:
        result, *operands = (
            _bound(t.placement.pixel_offset(image, row, column))
            for t in (self._task.result, *self._task.operands)
        )
        return Pixel(result, operands)

    def flat_pixel(self, index: Expr) -> Pixel:
        """The pixel with this number, counting through rows and images."""
        result, *operands = (
            _bound(flat_offset(self._task, t.placement, index))
            for t in (self._task.result, *self._task.operands)
        )
        return Pixel(result, operands)

    def write(self, value: Expr, pixel: Pixel, channel: Expr, first_lane: int = 0) -> None:
        """Lanes before `first_lane` are already written, and are skipped where that saves work."""
        task, vectors = self._task, self._vectors
        operands = [
            T.bind(self._gather(buffer, stored.placement, offset, channel))
            for buffer, stored, offset in zip(
                self._buffers.operands, task.operands, pixel.operands, strict=True
            )
        ]
        value = apply_steps(task.steps, value, operands, vectors)
        placement, result = task.result.placement, self._buffers.result
        if self._is_contiguous(placement):
            vectors.store(result, pixel.result + channel, value)
            return
        for lane in range(first_lane, self._used_lanes):
            at = pixel.result + placement.offset(CHANNEL, channel + lane)
            T.buffer_store(result, tirx.Shuffle([value], [lane]), [at])

    def _is_contiguous(self, placement: Placement) -> bool:
        return placement.stride(CHANNEL) == 1 and self._used_lanes == self._vectors.lanes

    def _gather(self, buffer: Expr, placement: Placement, offset: Expr, channel: Expr) -> Expr:
        if self._is_contiguous(placement):
            return self._vectors.load(buffer, offset + channel)
        if placement.stride(CHANNEL) == 0:
            return self._vectors.splat(buffer[offset])
        lanes = range(self._vectors.lanes)
        channels = [channel + min(lane, self._used_lanes - 1) for lane in lanes]
        values = [buffer[offset + placement.offset(CHANNEL, c)] for c in channels]
        return tirx.Shuffle(values, list(lanes))


def flat_offset(task: ConvTask, placement: Placement, index: Expr) -> Expr:
    if (stride := placement.pixel_stride()) is not None:
        return index * stride
    return placement.pixel_offset(*unflatten(task, index))


def unflatten(task: ConvTask, index: Expr) -> tuple[Expr, Expr, Expr]:
    """The image, row and column of an output pixel."""
    height, width = task.shape.rows.outputs, task.shape.columns.outputs
    return index // (height * width), index // width % height, index % width


def _bound(offset: Expr) -> Expr:
    return offset if isinstance(offset, int) else T.bind(offset)
