"""Convolution as a product of pixels and filters, whose left matrix is never written out.

Depth runs through the channels of each tap in turn, so a channels-last input is read in chunks.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from targets.cuda.gemm.block import Block, blocks, scratch_for
from targets.cuda.gemm.block_weights import PanelRows, Panels
from targets.cuda.gemm.bulk_loading import MappedRows, tensor_map
from targets.cuda.gemm.finishing import Destination
from targets.cuda.gemm.loading import Source, limit_unless_whole
from targets.cuda.gemm.multiplying import Resident
from targets.cuda.gemm.patch_loading import GatheredPlanes, Region, filled_halo
from targets.cuda.gemm.weights import FilterRows, PackedWeights
from targets.cuda.gemm.zero_points import offset_buffers, padding_byte, with_offsets
from targets.cuda.instructions import FRAGMENT, GpuInstruction, instructions_for
from targets.cuda.kernels.streamed_blocks import rows_for_tiles, stream_if_few
from targets.cuda.primitives.addressing import Pixel, as_int32, channel_width, common_factor
from targets.cuda.primitives.launch import ONE_LAUNCH
from targets.cuda.primitives.limits import require_32_bits
from targets.cuda.primitives.results import Results, conv_results
from targets.cuda.spec import CudaSpec
from targets.cuda.tiling.feeds import BlockFeed, Feed, chunk_length
from targets.cuda.tiling.gemm import Epilogue, Problem, Tiling
from targets.cuda.tiling.patches import Halo, Patch, Planes
from targets.cuda.tiling.ranking import ranked_tilings, with_tma
from targets.cuda.tiling.size_ranges import SizeRange, size_ranges
from targets.ir.conv_task import ConvShape, ConvTask, KernelOperand, Window
from targets.ir.dtypes import FP16, FP32, INT8
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.indexing import size_hint, static
from targets.ir.rounding import ceil_div, round_up
from targets.ir.terms import dtype_of, is_slow
from targets.ir.traversal import walk
from targets.ir.views import CHANNEL, COLUMN, PLANE, ROW, Placement
from targets.tir.evaluation import as_index
from targets.tir.kernels import Candidate, Kernel
from targets.tir.loops import either, kernel_function, let, unravel_index
from targets.tir.scalars import all_of, smaller

# With fewer channels than this a layer is thin.
THIN_CHANNELS = 8
# Channels that lie side by side in a result, below which pixels are the better neighbours.
MIN_CHANNEL_RUN = 4
TMA_CANDIDATES = 4
# Such a layer has no other kernel, so its smallest patch must leave room for the tiles.
MAX_QUANTIZED_PATCH_BYTES = 16 << 10

Rows = Callable[[Expr], tuple[Pixel, Expr]]


def implicit_candidates(task: ConvTask, gpu: CudaSpec) -> Iterator[Candidate]:
    ranked = ranked_tilings(problems_of(task, gpu), gpu)
    by_tma = tuple(itertools.islice(with_tma(ranked, gpu), TMA_CANDIDATES))
    # A fault in an `mbarrier` hangs the GPU, so the probe could not fall back to another plan.
    # TMA is therefore used only where it was measured or asked for.
    for tiling in by_tma + ranked if gpu.prefers_tma else ranked + by_tma:
        yield candidate_for(task, tiling, gpu)


def candidate_for(task: ConvTask, tiling: Tiling, gpu: CudaSpec) -> Candidate:
    name = f"{_family(task, tiling)} {tiling.name}"
    return Candidate(name, functools.partial(_kernel, task, tiling, gpu))


def problems_of(task: ConvTask, gpu: CudaSpec) -> tuple[Problem, ...]:
    """The ways to pose it as a product."""
    shape = task.shape
    kinds: list[type[Patch] | None] = [None]
    if patch := _patch_for(shape):
        kinds = [patch] if task.prologue else [None, patch]
    instructions = instructions_for(task.types, gpu, may_compensate=not task.is_exact)
    if task.blocks and task.types.operand == FP32:
        # `wgmma` would need a tile's corrections before the tile is unpacked.
        instructions = tuple(each for each in instructions if not each.is_for_warpgroups)
    return tuple(_problem(task, kind, instructions) for kind in kinds)


def _patch_for(shape: ConvShape) -> type[Patch] | None:
    # Where the windows do not overlap, a patch would be no smaller than the tiles.
    if not shape.is_flat or all(w.taps <= w.stride for w in shape.windows):
        return None
    return Planes if shape.channels < THIN_CHANNELS and shape.groups == 1 else Halo


def takes_prologue(shape: ConvShape) -> bool:
    """A thin layer reads its input one element at a time anyway, so it can quantize it too."""
    is_thin = _patch_for(shape) is Planes
    return is_thin and Planes.under(shape, INT8, FRAGMENT.rows).size <= MAX_QUANTIZED_PATCH_BYTES


def _family(task: ConvTask, tiling: Tiling) -> str:
    if tiling.patch:
        name = "thin_conv" if isinstance(tiling.patch, Planes) else "halo_conv"
    else:
        name = "gemm" if task.shape.is_pointwise else "implicit_conv"
    name = f"{name}_blocks" if task.blocks else name
    name = f"int8_{name}" if task.types.operand == INT8 else name
    name = f"{name}_tma" if tiling.uses_tma else name
    return f"{name}_split" if tiling.splits > 1 else name


def _problem(
    task: ConvTask, kind: type[Patch] | None, instructions: tuple[GpuInstruction, ...]
) -> Problem:
    shape, operand, placement = task.shape, task.types.operand, task.source.placement
    dtype, length = task.source.parameter.dtype, chunk_length(operand)
    run, is_last = common_factor(length, shape.group_channels), placement.stride(CHANNEL) in (0, 1)
    along_rows = not is_last or shape.group_channels == 1
    left = Feed(dtype, operand, run, channel_width(placement, run), along_rows)
    if kind is Planes:
        dtype = dtype_of(task.prologue) if task.prologue else dtype
        held = dtype if operand == INT8 else operand.dtype
        left = Feed(held, operand, 1, 1, along_rows=True, is_near=True)
    elif kind is None and (width := _tap_width(task)) > 1:
        left = Feed(dtype, operand, common_factor(length, shape.columns.taps), width)
    channels = round_up(shape.group_channels, length if kind is Halo else 1)
    return Problem(
        shape.groups,
        rows_for_tiles(task) if task.blocks else size_hint(shape.pixels),
        shape.group_filters,
        channels * shape.taps,
        dataclasses.replace(left, fill=padding_byte(task)),
        BlockFeed.of(task.layout, operand) if task.blocks else Feed.of_weights(operand),
        _epilogue(with_offsets(task)),
        instructions,
        left_pitch=shape.group_channels * np.dtype(dtype).itemsize,
        patch=None if kind is None else (kind, shape),
        left_spread=shape.columns.stride if left.along_rows else 1,
    )


def _tap_width(task: ConvTask) -> int:
    """How many taps of a row one access reaches, as when an image is cut into squares."""
    across, placement = task.shape.columns, task.source.placement
    if placement.stride(COLUMN) != 1 or across.is_padded or across.dilation > 1:
        return 1
    others = (s for axis, pairs in enumerate(placement.axes) for _, s in pairs if axis != COLUMN)
    steps = across.taps, across.stride, placement.start, *others
    return common_factor(chunk_length(task.types.operand), *steps)


def _depth_order(task: ConvTask, problem: Problem) -> tuple[int, ...]:
    """The axes that depth counts through, slowest first."""
    if problem.patch is None and _tap_width(task) > 1:
        return CHANNEL, PLANE, ROW, COLUMN
    return PLANE, ROW, COLUMN, CHANNEL


def _as_matrix(weights: np.ndarray, task: ConvTask, problem: Problem) -> np.ndarray:
    """As [group, filter, depth]."""
    shape = task.shape
    matrix = weights.reshape(shape.groups, shape.group_filters, shape.group_channels, -1)
    if _depth_order(task, problem)[-1] == CHANNEL:
        spare = problem.depth // shape.taps - shape.group_channels
        matrix = np.pad(matrix.swapaxes(2, 3), [(0, 0), (0, 0), (0, 0), (0, spare)])
    return matrix.reshape(shape.groups, shape.group_filters, -1)


def ranges_of(task: ConvTask, tiling: Tiling, gpu: CudaSpec) -> list[SizeRange]:
    def layout(problem: Problem) -> object:
        return problem.depth, _depth_order(task, problem)

    if isinstance(task.shape.pixels, int):
        return [SizeRange(0, tiling)]
    alike = [each for each in problems_of(task, gpu) if layout(each) == layout(tiling.problem)]
    return size_ranges(tiling, alike, gpu)


def _packed(task: ConvTask, problem: Problem) -> PackedWeights | Panels:
    if task.blocks:
        return Panels(task.layout)
    sizes = task.shape.groups, task.shape.group_filters, problem.depth
    return PackedWeights(*sizes, task.types.operand, task.source_zero)


def _kernel(task: ConvTask, tiling: Tiling, gpu: CudaSpec) -> Kernel:
    shape, ranges = task.shape, ranges_of(task, tiling, gpu)
    pixels, scratch = in_kernel(shape.pixels), scratch_for(*(each.tiling for each in ranges))
    packed = _packed(task, tiling.problem)
    extra = [packed.parameter, *([scratch.parameter] if scratch else ())]

    def emit_from(position: int, buffers: list[Buffer]) -> None:
        own = functools.partial(_emit_launch, task, ranges[position].tiling, gpu, packed, buffers)
        is_own = position + 1 == len(ranges) or pixels < as_index(ranges[position + 1].first_rows)
        either(is_own, own, lambda: emit_from(position + 1, buffers))

    def emit(buffers: list[Buffer]) -> None:
        for window in () if shape.is_pointwise else shape.windows:
            require_32_bits(in_kernel(window.size), "a convolution's axis")
        tiled = functools.partial(emit_from, 0, buffers)
        return stream_if_few(task, gpu, buffers, tiled) if task.blocks else tiled()

    def pack(weights: Any) -> np.ndarray:
        if isinstance(packed, Panels):
            return packed.pack(weights)
        return packed.pack(_as_matrix(weights, task, tiling.problem))

    function = kernel_function(task, emit, extra=extra).with_attr(ONE_LAUNCH, True)
    return Kernel(_family(task, tiling), function, pack, scratch)


def _emit_launch(
    task: ConvTask,
    tiling: Tiling,
    gpu: CudaSpec,
    packed: PackedWeights | Panels,
    buffers: list[Buffer],
) -> None:
    shape, columns = task.shape, tiling.shape.columns
    source, *operands, weights = buffers[: len(task.operands) + 2]
    if patch := tiling.patch:
        row_tiles = in_kernel(shape.batch) * patch.grid[0] * patch.grid[1]
    else:
        row_tiles = ceil_div(in_kernel(shape.pixels), tiling.shape.rows)
    column_tiles = ceil_div(shape.group_filters, columns)
    left_map, right_map = _tensor_maps(task, tiling, packed, source, weights)
    with blocks(tiling, gpu, shape.groups, row_tiles, column_tiles) as block:
        block.prefetch(weights, packed.size)
        group = as_int32(block.item) if shape.groups > 1 else 0
        first = as_int32(block.column_tile) * columns
        left: Source | Resident | MappedRows
        if patch:
            block.await_inputs()
            left, rows = _from_patch(task, patch, block, source, group)
        else:
            rows = functools.partial(_numbered_row, shape, block.row_tile, tiling.shape.rows)
            if left_map is None:
                left = _Windows(task, source, rows, group, tiling)
            else:
                left = MappedRows(left_map, block.row_tile * tiling.shape.rows, tiling.depth)
        right: Source | MappedRows
        if isinstance(packed, Panels):
            right = PanelRows(packed.layout, weights, first)
        elif right_map is None:
            right = FilterRows(packed, weights, group, first, columns, tiling.depth)
        else:
            right = MappedRows(right_map, group * shape.group_filters + first, tiling.depth)

        def results(most: int, slots: int) -> Results:
            count = common_factor(most, shape.group_filters)
            tensors = [*operands, *offset_buffers(task, weights), buffers[-1]]
            return conv_results(
                with_offsets(task), tensors, count, slots, group * shape.group_filters
            )

        limit = limit_unless_whole(shape.group_filters, columns)
        to = Destination(results, rows, first, limit, tiling.problem.epilogue.run == 0)
        block.compute(left, right, tiling.problem.depth, buffers[-2], to, right_is_rounded=True)


def _tensor_maps(
    task: ConvTask, tiling: Tiling, packed: PackedWeights | Panels, source: Buffer, weights: Buffer
) -> tuple[Expr | None, Expr | None]:
    """Those of the left and the right matrix, if TMA copies them."""
    if not tiling.uses_tma or isinstance(packed, Panels):
        return None, None
    shape, placement, tile = task.shape, task.source.placement, tiling.shape
    box = tile.columns, tiling.chunks
    right = tensor_map(weights, 0, (shape.filters, packed.pitch), packed.pitch, box)
    pitch, feed = placement.pixel_stride(), tiling.problem.left
    is_matrix = shape.is_pointwise and shape.groups == 1 and placement.stride(CHANNEL) == 1
    if not (is_matrix and isinstance(pitch, int) and pitch >= shape.channels and feed.is_as_stored):
        return None, right
    require_32_bits(pixels := in_kernel(shape.pixels), "the rows of a matmul")
    start, sizes = in_kernel(placement.start), (pixels, shape.channels)
    return tensor_map(source, start, sizes, pitch, (tile.rows, tiling.chunks)), right


def _epilogue(task: ConvTask) -> Epilogue:
    def size(stored: KernelOperand) -> int:
        return np.dtype(stored.parameter.dtype).itemsize

    placement = task.result.placement
    run = channel_width(placement, common_factor(chunk_length(FP16), task.shape.group_filters))
    return Epilogue(
        np.dtype(task.types.result).itemsize,
        0 if _has_pixels_together(placement) else run,
        tuple((size(each), each.placement.pixel_stride() != 0) for each in task.operands),
        any(map(is_slow, walk(task.epilogue))),
    )


def _has_pixels_together(placement: Placement) -> bool:
    if not placement.axes[CHANNEL]:
        return True
    lowest, stride = placement.axes[CHANNEL][-1]
    is_cut = len(placement.axes[CHANNEL]) > 1
    return stride != 1 or (is_cut and static(lowest.extent) < MIN_CHANNEL_RUN)


def _numbered_row(shape: ConvShape, tile: Expr, rows: int, row: Expr) -> tuple[Pixel, Expr]:
    """Rows beyond the last pixel repeat it, so that only the store has to know of them."""
    pixels, flat = in_kernel(shape.pixels), let(tile * rows + row)
    if limit_unless_whole(pixels, rows) is None:
        return Pixel.numbered(flat, shape), True
    return Pixel.numbered(let(smaller(flat, pixels - 1)), shape), flat < pixels


def _from_patch(
    task: ConvTask, patch: Patch, block: Block, buffer: Buffer, group: Expr
) -> tuple[Source | Resident, Rows]:
    shape = task.shape
    across, down, image = unravel_index(block.row_tile, *patch.grid[::-1])
    top, left = let(down * patch.height), let(across * patch.width)
    region = Region(task.source, buffer, image, (top, left), group * shape.group_channels)

    def rows(row: Expr) -> tuple[Pixel, Expr]:
        y, x = top + row // patch.width, left + row % patch.width
        inside = all_of(y < in_kernel(shape.rows.outputs), x < in_kernel(shape.columns.outputs))
        return Pixel(image, 0, y, x), inside

    if isinstance(patch, Planes):
        return GatheredPlanes(patch, region, block, task.prologue), rows
    assert isinstance(patch, Halo)
    return filled_halo(patch, region, block.tiling.problem.left, block), rows


class _Windows:
    """The matrix whose rows are the windows under the block's pixels."""

    def __init__(
        self, task: ConvTask, buffer: Buffer, rows: Rows, group: Expr, tiling: Tiling
    ) -> None:
        self._shape, self._placement = task.shape, task.source.placement
        self._rows, self._group, self._depth_per_step = rows, group, tiling.depth
        self._order = _depth_order(task, tiling.problem)
        self.buffer, self.stride = buffer, self._stride(self._order[-1])

    def _stride(self, axis: int) -> Expr:
        return in_kernel(self._placement.whole_stride(axis))

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        """The address of the window's corner, and its position on each axis."""
        shape, (pixel, _) = self._shape, self._rows(row)
        first = self._group * shape.group_channels * self._stride(CHANNEL)
        if shape.is_pointwise:
            return pixel.offset(self._placement) + first, 0, 0, 0
        plane, y, x = (
            index * window.stride - window.pad_before
            for index, window in zip(
                (pixel.plane, pixel.row, pixel.column), shape.windows, strict=True
            )
        )
        address = self._placement.pixel_offset(pixel.image, y, x, plane) + first
        return address, *map(as_int32, (plane, y, x))

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        shape, (address, *corner) = self._shape, row
        depth, whole = step * self._depth_per_step + column, shape.group_channels * shape.taps
        conditions = [whole % self._depth_per_step == 0 or depth < whole]
        windows = dict(zip((PLANE, ROW, COLUMN), shape.windows, strict=True))
        extents = {CHANNEL: shape.group_channels} | {a: w.taps for a, w in windows.items()}
        counted = [axis for axis in reversed(self._order) if extents[axis] > 1] or [CHANNEL]
        index = dict(
            zip(counted, unravel_index(depth, *(extents[a] for a in counted[:-1])), strict=True)
        )
        offset = index.get(CHANNEL, 0) * self._stride(CHANNEL)
        for (axis, window), first in zip(windows.items(), corner, strict=True):
            tap = index.get(axis, 0) * window.dilation
            offset += tap * self._stride(axis)
            conditions += _within(window, first + tap)
        return address + offset, all_of(*conditions)


def _within(window: Window, position: Expr) -> list[Expr]:
    """The conditions for a position to lie in the image, and not in its padding."""
    conditions = [position >= 0] if window.pad_before > 0 else []
    if window.pad_after > 0:
        conditions.append(position < as_int32(in_kernel(window.size)))
    return conditions
