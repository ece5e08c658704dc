"""Depthwise convolution, and groups too narrow for a fragment.

A thread has a chunk of filters at a few neighbouring columns, which share the inputs under them.
Neighbouring threads have neighbouring chunks, so a channels-last input is read in whole sectors.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers
from targets.cuda.primitives.addressing import Pixel, channel_width, common_factor
from targets.cuda.primitives.launch import ONE_LAUNCH, THREADS, THREADS_TO_FILL, launch
from targets.cuda.primitives.results import conv_results
from targets.cuda.spec import CudaSpec
from targets.cuda.tiling.feeds import chunk_length
from targets.ir.conv_task import ConvShape, ConvTask
from targets.ir.dtypes import FP16, INT8, stored_as
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.formula_task import Parameter
from targets.ir.indexing import size_hint
from targets.ir.rounding import ceil_div
from targets.ir.views import CHANNEL
from targets.tir.kernels import Candidate, Kernel
from targets.tir.loops import either, kernel_function, let, unravel_index, when
from targets.tir.scalars import all_of

MAX_GROUP_CHANNELS = 4
# Inputs that a thread holds for one row of the filter.
MAX_HELD = 96
MAX_UNROLLED_DEPTH = 9
CANDIDATES = 6
COLUMNS = (4, 2, 1)


@dataclass(frozen=True)
class _Share:
    """A thread's: some whole groups of `filters`, or a part of one, at `columns` columns."""

    shape: ConvShape
    filters: int
    columns: int

    @property
    def channels(self) -> int:
        return max(self.filters // self.shape.group_filters, 1) * self.shape.group_channels

    @property
    def offsets(self) -> list[int]:
        """The input's columns that it reads, from the first."""
        across = self.shape.columns
        pairs = itertools.product(range(self.columns), range(across.taps))
        return sorted({column * across.stride + tap * across.dilation for column, tap in pairs})

    @property
    def is_possible(self) -> bool:
        group = self.shape.group_filters
        is_even = self.shape.filters % self.filters == 0
        is_even &= self.filters % group == 0 or group % self.filters == 0
        return is_even and self.channels * len(self.offsets) <= MAX_HELD


def depthwise_candidates(task: ConvTask, gpu: CudaSpec) -> Iterator[Candidate]:
    shape = task.shape
    if shape.groups == 1 or shape.group_channels > MAX_GROUP_CHANNELS:
        return
    counts = (n for n in (8, 4, 2, 1) if n <= chunk_length(task.types.operand))
    shares = (_Share(shape, *pair) for pair in itertools.product(counts, COLUMNS))

    def rank(share: _Share) -> tuple[int, int]:
        """With too few threads, latency counts for more than shared inputs."""
        threads = size_hint(shape.pixels) * shape.filters // (share.filters * share.columns)
        is_enough = threads >= gpu.multiprocessors * THREADS_TO_FILL
        return -share.filters, -share.columns if is_enough else share.columns

    for share in sorted((each for each in shares if each.is_possible), key=rank)[:CANDIDATES]:
        name = f"{share.filters} filters {share.columns} columns"
        yield Candidate(name, functools.partial(_kernel, task, share, gpu))


def _extents(share: _Share) -> tuple[Expr, ...]:
    """What the threads of one image count through, the fastest first."""
    shape = share.shape
    return (
        shape.filters // share.filters,
        ceil_div(in_kernel(shape.columns.outputs), share.columns),
        in_kernel(shape.rows.outputs),
        in_kernel(shape.planes.outputs),
    )


def _threads(share: _Share) -> Expr:
    return in_kernel(share.shape.batch) * math.prod(_extents(share))


def _emit_launch(task: ConvTask, share: _Share, buffers: list[Buffer]) -> None:
    (source, *operands, weights, result), threads = buffers, _threads(share)
    with launch(ceil_div(threads, THREADS), THREADS) as place:
        index = let(place.block * THREADS + place.thread)
        with when(index < threads):
            chunk, run, row, plane, image = unravel_index(index, *_extents(share))
            filter_ = let(chunk * share.filters)
            first = Pixel(image, plane, row, run * share.columns)
            sums = _sums(task, share, source, weights, first, filter_)
            results = conv_results(task, [*operands, result], share.filters, 1)
            with T.serial(share.columns, unroll=True) as i:
                pixel = Pixel(image, plane, row, first.column + i)
                with when(pixel.column < in_kernel(task.shape.columns.outputs)):
                    results.fetch(0, pixel, filter_)
                    results.store(0, pixel, filter_, sums, i * share.filters)


def _kernel(task: ConvTask, share: _Share, gpu: CudaSpec) -> Kernel:
    shape = task.shape
    # A depthwise layer has so few weights that rounding them would only add error and conversions.
    stays_wide = shape.group_channels == 1 and task.types.operand != INT8
    dtype = task.types.accumulator if stays_wide else task.types.operand.dtype
    shares = (_Share(shape, share.filters, columns) for columns in COLUMNS)
    widest = next(each for each in shares if each.is_possible)

    def emit(buffers: list[Buffer]) -> None:
        """A run that is far larger than planned has threads enough for the widest share."""
        planned = size_hint(shape.pixels) * shape.filters // (widest.filters * widest.columns)
        enough = max(gpu.multiprocessors * THREADS_TO_FILL, 2 * planned)
        is_large = widest != share and not isinstance(shape.pixels, int)
        wide, own = (functools.partial(_emit_launch, task, s, buffers) for s in (widest, share))
        either(is_large and _threads(widest) >= enough, wide, own)

    def pack(weights: np.ndarray) -> np.ndarray:
        """As [tap, channel, filter]."""
        return stored_as(weights.reshape(shape.filters, shape.group_channels, -1).T, dtype).ravel()

    extra = [Parameter(dtype, (shape.filters * shape.group_channels * shape.taps,))]
    function = kernel_function(task, emit, extra=extra).with_attr(ONE_LAUNCH, True)
    return Kernel("int8_depthwise" if task.types.operand == INT8 else "depthwise", function, pack)


def _load(task: ConvTask, count: int, zero: int = 0) -> str:
    """The function that reads so many factors, as the type that they are summed in."""
    is_int8 = task.types.operand == INT8
    return named("load_bytes", count, zero) if is_int8 else named("load_floats", count)


def _sums(
    task: ConvTask, share: _Share, source: Buffer, weights: Buffer, first: Pixel, filter_: Expr
) -> Buffer:
    shape, across, count = task.shape, task.shape.columns, share.filters
    dtype, depth = task.types.accumulator, shape.group_channels
    sums = registers(share.columns * count, dtype, fill=0)
    channel = let(filter_ // shape.group_filters * depth)
    lines = shape.planes.taps * shape.rows.taps
    with T.serial(lines, unroll=shape.taps * depth <= MAX_UNROLLED_DEPTH) as line:
        inputs = _line_of_inputs(task, share, source, first, channel, line)
        for tap in range(across.taps):
            with T.serial(depth, unroll=True) as c:
                at = ((line * across.taps + tap) * depth + c) * shape.filters + filter_
                factors = registers(count, dtype)
                call(_load(task, count), pointer(factors), pointer(weights, at), True)
                with T.serial(count, unroll=True) as i:
                    for column in range(share.columns):
                        slot = share.offsets.index(column * across.stride + tap * across.dilation)
                        x = inputs[slot * share.channels + i // shape.group_filters * depth + c]
                        total = sums[column * count + i] + x * factors[i]
                        T.buffer_store(sums, total, [column * count + i])
    return sums


def _line_of_inputs(
    task: ConvTask, share: _Share, source: Buffer, first: Pixel, channel: Expr, line: Expr
) -> Buffer:
    """Those under one row of the filter, as [offset, channel]."""
    shape, placement = task.shape, task.source.placement
    width = channel_width(placement, common_factor(chunk_length(FP16), share.channels))
    taps = (*reversed(unravel_index(line, shape.rows.taps)), 0)
    indices = zip((first.plane, first.row, first.column), shape.windows, taps, strict=True)
    z, y, left = (let(i * w.stride - w.pad_before + t * w.dilation) for i, w, t in indices)
    inputs = registers(len(share.offsets) * share.channels, task.types.accumulator)
    for slot, offset in enumerate(share.offsets):
        pairs = zip((z, y, left + offset), shape.windows, strict=True)
        present = all_of(*(all_of(i >= 0, i < in_kernel(w.size)) for i, w in pairs))
        pixel = placement.pixel_offset(first.image, y, left + offset, z)
        with T.serial(share.channels // width, unroll=True) as part:
            at = pointer(source, pixel + placement.offset(CHANNEL, channel + part * width))
            held = pointer(inputs, slot * share.channels + part * width)
            call(_load(task, width, task.source_zero), held, at, present)
    return inputs
