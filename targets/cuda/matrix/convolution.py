"""Convolution as a product of pixels and filters, whose left matrix is never written out.

Depth runs through the channels of each tap in turn, so a channels-last input is read in chunks.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from targets.arithmetic import Expr
from targets.convolution import ConvShape, ConvTask, Window, ceil_div, round_up
from targets.cuda.addressing import Pixel, as_int32, channel_width, common_factor
from targets.cuda.matrix.feeds import Feed, chunk_length, tile_type
from targets.cuda.matrix.finishing import COLUMNS_AT_ONCE, SLOTS, Destination
from targets.cuda.matrix.gemm import Block, blocks, scratch_for
from targets.cuda.matrix.loading import Source, StridedSource, limit_unless_whole, shared_view
from targets.cuda.matrix.patches import Patch, PatchSource
from targets.cuda.matrix.tiling import Problem, Tiling, ranked_tilings
from targets.cuda.results import conv_results
from targets.cuda.spec import CudaSpec
from targets.loops import Candidate, Kernel, all_of, bound, digits, kernel_function, smaller
from targets.stages import Parameter, Precision
from targets.symbols import in_kernel
from targets.terms import nominal
from targets.views import CHANNEL, COLUMN, PLANE, ROW, Placement

# With fewer channels than this a layer is thin.
THIN_CHANNELS = 8
# Channels that lie side by side in a result, below which pixels are the better neighbours.
MIN_CHANNEL_RUN = 4

Rows = Callable[[Expr], tuple[Pixel, Expr]]


def implicit_candidates(task: ConvTask, gpu: CudaSpec) -> Iterator[Candidate]:
    shape = task.shape
    # Where the windows do not overlap, a patch would be no smaller than the tiles.
    overlaps = any(w.taps > w.stride for w in shape.windows)
    is_thin = shape.channels < THIN_CHANNELS and shape.groups == 1 and shape.is_flat and overlaps
    tilings = ranked_tilings(_problem(task, thin=True), gpu) if is_thin else ()
    for tiling in tilings or ranked_tilings(_problem(task, thin=False), gpu):
        family = "thin_conv" if tilings else "gemm" if shape.is_pointwise else "implicit_conv"
        family += "_split" * (tiling.splits > 1)
        yield Candidate(tiling.name, functools.partial(_kernel, family, task, tiling, gpu))


def _problem(task: ConvTask, thin: bool) -> Problem:
    shape, precision, placement = task.shape, task.precision, task.source.placement
    dtype, run = task.source.parameter.dtype, chunk_length(precision)
    if thin:
        left = Feed(tile_type(precision), precision, 1, 1, along_rows=True)
    else:
        run = common_factor(run, shape.group_channels)
        is_last = placement.stride(CHANNEL) in (0, 1) and shape.group_channels > 1
        left = Feed(dtype, precision, run, channel_width(placement, run), along_rows=not is_last)
    return Problem(
        shape.groups,
        nominal(shape.pixels),
        shape.group_filters,
        shape.group_channels * shape.taps,
        left,
        Feed.of_weights(precision),
        left_pitch=shape.group_channels * np.dtype(dtype).itemsize,
        thin=shape if thin else None,
    )


def rounded(weights: np.ndarray, precision: Precision) -> np.ndarray:
    if precision != "tf32":
        return weights.astype(tile_type(precision))
    # As `cvt.rna` does: to 10 bits of mantissa, with ties away from zero.
    bits = (weights.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(weights), bits.view(np.float32), weights)


def _packed(weights: np.ndarray, shape: ConvShape, tiling: Tiling) -> np.ndarray:
    """As [group, tile, step, filter, depth], so that a block's tiles follow each other."""
    columns, depth = tiling.shape.columns, tiling.depth
    taps_last = weights.reshape(shape.groups, shape.group_filters, shape.group_channels, -1)
    matrix = rounded(taps_last, tiling.problem.precision).swapaxes(2, 3)
    matrix = matrix.reshape(shape.groups, shape.group_filters, -1)
    padding = [(0, 0), (0, -matrix.shape[1] % columns), (0, -matrix.shape[2] % depth)]
    return np.pad(matrix, padding).reshape(-1, columns, tiling.steps, depth).swapaxes(1, 2).ravel()


def _kernel(family: str, task: ConvTask, tiling: Tiling, gpu: CudaSpec) -> Kernel:
    shape, columns = task.shape, tiling.shape.columns
    column_tiles, per_tile = ceil_div(shape.group_filters, columns), tiling.steps * columns
    count = shape.groups * round_up(shape.group_filters, columns) * tiling.steps * tiling.depth
    scratch = scratch_for(tiling)
    extra = [
        Parameter(tile_type(task.precision), (count,)),
        *(scratch.parameters if scratch else ()),
    ]

    def emit(buffers: list[Expr]) -> None:
        source, *operands, weights = buffers[: len(task.operands) + 2]
        if patch := tiling.patch:
            row_tiles = in_kernel(shape.batch) * patch.grid[0] * patch.grid[1]
        else:
            row_tiles = ceil_div(in_kernel(shape.pixels), tiling.shape.rows)
        with blocks(tiling, gpu, shape.groups, row_tiles, column_tiles) as block:
            group = as_int32(block.item) if shape.groups > 1 else 0
            tile = as_int32(block.column_tile)
            if patch:
                left, rows = _from_patch(task, tiling, patch, block, source)
            else:
                rows = functools.partial(_numbered_row, shape, block.row_tile, tiling.shape.rows)
                left = _Windows(task, source, rows, group, tiling.depth)
            corner = (group * column_tiles + tile) * per_tile, 0
            right = StridedSource(weights, 0, tiling.depth, 1, corner, (columns, 0), (None, None))
            along_rows = _has_pixels_together(task.result.placement)
            at_once = 1 if along_rows else common_factor(COLUMNS_AT_ONCE, shape.group_filters)
            first = group * shape.group_filters
            results = conv_results(task, [*operands, buffers[-1]], at_once, SLOTS, first)
            limit = limit_unless_whole(shape.group_filters, columns)
            to = Destination(results, rows, tile * columns, limit, along_rows)
            block.compute(left, right, tiling.problem.depth, buffers[-2], to, right_is_rounded=True)

    pack = functools.partial(_packed, shape=shape, tiling=tiling)
    return Kernel(family, kernel_function(task, emit, extra=extra), pack, scratch)


def _has_pixels_together(placement: Placement) -> bool:
    if not placement.axes[CHANNEL]:
        return True
    lowest, stride = placement.axes[CHANNEL][-1]
    return stride != 1 or (len(placement.axes[CHANNEL]) > 1 and lowest.extent < MIN_CHANNEL_RUN)


def _numbered_row(shape: ConvShape, tile: Expr, rows: int, row: Expr) -> tuple[Pixel, Expr]:
    """Rows beyond the last pixel repeat it, so that only the store has to know of them."""
    pixels, flat = in_kernel(shape.pixels), bound(tile * rows + row)
    if limit_unless_whole(pixels, rows) is None:
        return Pixel.numbered(flat, shape), True
    return Pixel.numbered(bound(smaller(flat, pixels - 1)), shape), flat < pixels


def _from_patch(
    task: ConvTask, tiling: Tiling, patch: Patch, block: Block, buffer: Expr
) -> tuple[Source, Rows]:
    shape = task.shape
    across, down, image = digits(block.row_tile, *patch.grid[::-1])
    top, left = bound(down * patch.height), bound(across * patch.width)
    start = tiling.tile_bytes // np.dtype(patch.dtype).itemsize
    source = PatchSource(patch, shared_view(block.memory, patch.dtype), start, tiling.depth)
    source.fill(task.source, buffer, (image, top, left), block.thread, tiling.shape.threads)

    def rows(row: Expr) -> tuple[Pixel, Expr]:
        y, x = top + row // patch.width, left + row % patch.width
        inside = all_of(y < in_kernel(shape.rows.outputs), x < in_kernel(shape.columns.outputs))
        return Pixel(image, 0, y, x), inside

    return source, rows


class _Windows:
    """The matrix whose rows are the windows under the block's pixels."""

    def __init__(
        self, task: ConvTask, buffer: Expr, rows: Rows, group: Expr, depth_per_step: int
    ) -> None:
        self._shape, self._placement = task.shape, task.source.placement
        self._rows, self._group, self._depth_per_step = rows, group, depth_per_step
        self.buffer, self.stride = buffer, self._stride(CHANNEL)

    def _stride(self, axis: int) -> Expr:
        stride = self._placement.stride(axis)
        assert stride is not None  # A source's axes are whole dimensions of a strided tensor.
        return in_kernel(stride)

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        """The address of the window's corner, and its position on each axis."""
        shape, (pixel, _) = self._shape, self._rows(row)
        first = self._group * shape.group_channels * self.stride
        if shape.is_pointwise:
            return pixel.offset(self._placement) + first, 0, 0, 0
        plane, y, x = (
            as_int32(index) * window.stride - window.pad_before
            for index, window in zip(
                (pixel.plane, pixel.row, pixel.column), shape.windows, strict=True
            )
        )
        return self._placement.pixel_offset(pixel.image, y, x, plane) + first, plane, y, x

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        shape, (address, *corner) = self._shape, row
        depth, whole = step * self._depth_per_step + column, shape.group_channels * shape.taps
        conditions = [whole % self._depth_per_step == 0 or depth < whole]
        if shape.taps == 1:
            channel, taps = depth, [0, 0, 0]
        else:
            channel, *taps, _ = digits(
                depth, shape.group_channels, *(window.taps for window in shape.windows[::-1])
            )
        offset = channel * self.stride
        axes = zip((PLANE, ROW, COLUMN), shape.windows, corner, reversed(taps), strict=True)
        for axis, window, first, tap in axes:
            offset += tap * window.dilation * self._stride(axis)
            conditions += _within(window, first + tap * window.dilation)
        return address + offset, all_of(*conditions)


def _within(window: Window, position: Expr) -> list[Expr]:
    return [position >= 0] * (window.pad_before > 0) + [
        position < as_int32(in_kernel(window.size))
    ] * (window.pad_after > 0)
