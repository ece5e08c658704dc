"""Feed a thin layer, whose few channels are no use to a wide load, from a copy of its input.

A block's pixels are a rectangle. It reads the input under them once, in whole rows, and then
gathers each step's tile from shared memory.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.arithmetic import Expr
from targets.convolution import ConvShape, Stored, ceil_div
from targets.cuda.device import synchronize
from targets.cuda.spec import WARP
from targets.loops import all_of, digits, when
from targets.symbols import in_kernel
from targets.views import CHANNEL

_BANK_BYTES = 128


@dataclass(frozen=True)
class Patch:
    """The input under `height` by `width` pixels, as [channel, row, phase, column].

    The columns of each phase of the stride lie together, so that neighbouring pixels read
    neighbouring elements.
    """

    shape: ConvShape
    dtype: str
    height: int
    width: int

    @staticmethod
    def under(shape: ConvShape, dtype: str, pixels: int) -> "Patch":
        """The rectangle that overhangs the image least, and then the one that reads least."""
        widths = {pixels, *(w for w in (WARP // 2, WARP, 2 * WARP) if pixels % w == 0)}
        patches = [Patch(shape, dtype, pixels // width, width) for width in sorted(widths)]
        return min(patches, key=lambda patch: (patch.usual_count, patch.size))

    @property
    def grid(self) -> tuple[Expr, Expr]:
        """Rectangles down and across one image."""
        rows, columns = (in_kernel(w.outputs) for w in (self.shape.rows, self.shape.columns))
        return ceil_div(rows, self.height), ceil_div(columns, self.width)

    @property
    def usual_count(self) -> int:
        usual = Patch(self.shape.usual, self.dtype, self.height, self.width)
        return usual.shape.batch * usual.grid[0] * usual.grid[1]

    @property
    def spans(self) -> tuple[int, int]:
        return self.shape.rows.span(self.height), self.shape.columns.span(self.width)

    @property
    def phase_length(self) -> int:
        return ceil_div(self.spans[1], self.shape.columns.stride)

    @cached_property
    def pitch(self) -> int:
        """A warp that covers two rows of pixels should find them in different banks."""
        least = self.phase_length * self.shape.columns.stride
        step = self.shape.rows.stride * np.dtype(self.dtype).itemsize
        apart = (p for p in range(least, least + 64) if p * step % _BANK_BYTES == _BANK_BYTES // 2)
        return next(apart, least) if self.width < WARP else least

    @property
    def size(self) -> int:
        return self.shape.channels * self.spans[0] * self.pitch * np.dtype(self.dtype).itemsize

    def offset(self, channel: Expr, row: Expr, column: Expr) -> Expr:
        stride = self.shape.columns.stride
        along = column % stride * self.phase_length + column // stride
        return (channel * self.spans[0] + row) * self.pitch + along


class PatchSource:
    """`fill` copies the patch at a pixel, (image, row, column), to `buffer` from `start` on."""

    stride = 0

    def __init__(self, patch: Patch, buffer: Expr, start: int, depth_per_step: int) -> None:
        self.buffer, self._start = buffer, start
        self._patch, self._depth_per_step = patch, depth_per_step

    def fill(
        self, stored: Stored, buffer: Expr, corner: tuple[Expr, ...], thread: Expr, threads: int
    ) -> None:
        patch, shape, placement = self._patch, self._patch.shape, stored.placement
        (image, *pixel), (height, width) = corner, patch.spans
        count = shape.channels * height * width
        turns = ceil_div(count, threads)
        with T.serial(turns, unroll=turns <= 32 or None) as turn:
            item = turn * threads + thread
            if placement.stride(CHANNEL) == 1:
                channel, column, row = digits(item, shape.channels, width)
            else:
                column, row, channel = digits(item, width, height)
            windows = shape.rows, shape.columns
            y, x = (
                first * window.stride - window.pad_before + within
                for first, window, within in zip(pixel, windows, (row, column), strict=True)
            )
            inside = ((i >= 0, i < in_kernel(w.size)) for i, w in zip((y, x), windows, strict=True))
            at = placement.pixel_offset(image, y, x) + placement.offset(CHANNEL, channel)
            value = tirx.if_then_else(
                all_of(item < count, *itertools.chain(*inside)),
                tirx.Cast("float32", buffer[at]),
                tirx.const(0, "float32"),
            )
            with when(item < count):
                place = self._start + patch.offset(channel, row, column)
                T.buffer_store(self.buffer, tirx.Cast(patch.dtype, value), [place])
        synchronize()

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        patch = self._patch
        down = row // patch.width * patch.shape.rows.stride
        return (self._start + down * patch.pitch + row % patch.width,)

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        shape, depth = self._patch.shape, step * self._depth_per_step + column
        channel, across, down = digits(depth, shape.channels, shape.columns.taps)
        tap = down * shape.rows.dilation, across * shape.columns.dilation
        return row[0] + self._patch.offset(channel, *tap), depth < shape.channels * shape.taps
