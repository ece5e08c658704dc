"""Where the bytes under each of a convolution's windows lie, and how they become one row."""

from collections.abc import Callable

import numpy as np
from tvm.tirx.script import builder as T

from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.tensors import (
    channels_last_copy,
    each_span,
    flat_offset,
    unflatten,
    unsimplified,
)
from targets.cpu.primitives.vectors import Vectors
from targets.ir.conv_task import ConvTask
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.rounding import round_up
from targets.ir.views import CHANNEL, COLUMN, PLANE, ROW
from targets.tir.loops import ConvBuffers, let
from targets.tir.scalars import smaller


class Windows:
    """A window is `runs` of `length` bytes that lie side by side in a channels-last image.

    That is a copy, if the source is padded or in another layout. With a `recoding`, the instruction
    reads it there, `depth` elements at a time. So a run is rounded up, and meets zero weights.
    """

    def __init__(self, task: ConvTask, recoding: Recoding | None = None, depth: int = 1) -> None:
        self._task, self._recoding = task, recoding
        shape, placement = task.shape, task.source.placement
        self.is_copied = (
            any(window.is_padded for window in shape.windows)
            or (shape.channels > 1 and placement.stride(CHANNEL) != 1)
            or (recoding is not None and (recoding.is_needed or shape.group_channels % depth != 0))
        )
        is_dense = self.is_copied or placement.stride(COLUMN) == shape.channels
        takes_rows = is_dense and shape.groups == shape.columns.dilation == 1
        self._taps = shape.columns.taps if takes_rows else 1
        self.runs = shape.taps // self._taps
        self.length = round_up(self._taps * shape.group_channels, depth)

    def matrices(self, weights: np.ndarray) -> np.ndarray:
        """[groups, depth, filters], with the depth in the order of the runs."""
        shape = self._task.shape
        by_group = weights.reshape(shape.groups, shape.group_filters, shape.group_channels, -1)
        runs = by_group.transpose(0, 3, 2, 1).reshape(
            shape.groups, self.runs, -1, by_group.shape[1]
        )
        filled = np.pad(runs, [(0, 0), (0, 0), (0, self.length - runs.shape[2]), (0, 0)])
        return filled.reshape(shape.groups, -1, shape.group_filters)

    def prepare(self, buffers: ConvBuffers) -> None:
        task = self._task
        self.image, self._placement = buffers.source, task.source.placement
        if self.is_copied:
            self.image, self._placement = channels_last_copy(task, buffers, True, self._recoding)

    def pixel(self, tile: Expr, rows: int, row: Expr) -> Expr:
        """Rows beyond the last pixel repeat it, so that all tiles have the same size."""
        pixels = in_kernel(self._task.shape.pixels)
        if isinstance(pixels, int) and pixels % rows == 0:
            return tile * rows + row
        return unsimplified(smaller(tile * rows + row, pixels - 1))

    def start(self, pixel: Expr) -> Expr:
        shape = self._task.shape
        if shape.is_pointwise:
            return let(flat_offset(self._task, self._placement, pixel))
        image, y, x, z = unflatten(self._task, pixel)
        corner = y * shape.rows.stride, x * shape.columns.stride, z * shape.planes.stride
        return let(self._placement.pixel_offset(image, *corner))

    def offset(self, run: Expr) -> Expr:
        offset: Expr = 0
        tap, windows = run * self._taps, reversed(self._task.shape.windows)
        for axis, window in zip((COLUMN, ROW, PLANE), windows, strict=True):
            offset = offset + self._placement.offset(axis, tap % window.taps * window.dilation)
            tap = tap // window.taps
        return offset

    def gather(
        self, pixel: Expr, row: Buffer, first: Expr, recode: Callable[[Expr], Expr], lanes: int
    ) -> None:
        """Copy a pixel's window to `row[first:]`, up to `lanes` elements at a time."""
        start = self.start(pixel)
        with T.serial(self.runs) as run:
            source, target = let(start + self.offset(run)), let(first + run * self.length)

            def copy(at: Expr, vectors: Vectors) -> None:
                vectors.store(row, target + at, recode(vectors.load(self.image, source + at)))

            each_span(self.length, lanes, copy)
