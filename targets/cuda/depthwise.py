"""Depthwise convolution. A thread has a chunk of channels at a few neighbouring columns.

Neighbouring threads have neighbouring chunks, so a channels-last input is read in whole sectors,
and a thread's columns share the inputs under them.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
from tvm.tirx.script import builder as T

from targets.arithmetic import Expr
from targets.convolution import ConvShape, ConvTask, ceil_div
from targets.cuda.addressing import Pixel, channel_width, common_factor
from targets.cuda.device import call, named, pointer, registers
from targets.cuda.launch import launch
from targets.cuda.matrix.feeds import chunk_length, tile_type
from targets.cuda.results import conv_results
from targets.cuda.spec import CudaSpec
from targets.loops import Candidate, Kernel, all_of, bound, digits, kernel_function, when
from targets.stages import Parameter
from targets.symbols import in_kernel
from targets.terms import nominal
from targets.views import CHANNEL

THREADS = 128
# Below this many threads for each multiprocessor, latency counts for more than shared inputs.
THREADS_TO_FILL = 512
# Inputs that a thread holds for one row of the filter.
MAX_HELD = 96
MAX_UNROLLED_TAPS = 9


def is_depthwise(shape: ConvShape) -> bool:
    return shape.channels == shape.filters == shape.groups > 1


def depthwise_candidates(task: ConvTask, gpu: CudaSpec) -> Iterator[Candidate]:
    shape, taps = task.shape, task.shape.columns.taps
    widest = common_factor(chunk_length(task.precision), shape.channels)
    choices = [
        (count, columns)
        for count, columns in itertools.product((8, 4, 2, 1), (4, 2, 1))
        if count <= widest and count * min(shape.columns.span(columns), columns * taps) <= MAX_HELD
    ]

    def rank(choice: tuple[int, int]) -> tuple[int, int]:
        threads = nominal(shape.pixels) * shape.channels // math.prod(choice)
        is_enough = threads >= gpu.multiprocessors * THREADS_TO_FILL
        return -choice[0], -choice[1] if is_enough else choice[1]

    for count, columns in sorted(choices, key=rank)[:6]:
        build = functools.partial(_kernel, task, count, columns)
        yield Candidate(f"{count} channels {columns} columns", build)


def _kernel(task: ConvTask, count: int, columns: int) -> Kernel:
    shape, dtype = task.shape, tile_type(task.precision)
    extents = (
        shape.channels // count,
        ceil_div(in_kernel(shape.columns.outputs), columns),
        in_kernel(shape.rows.outputs),
        in_kernel(shape.planes.outputs),
    )
    threads = in_kernel(shape.batch) * math.prod(extents)

    def emit(buffers: list[Expr]) -> None:
        source, *operands, weights, result = buffers
        with launch(ceil_div(threads, THREADS), THREADS) as place:
            index = bound(place.block * THREADS + place.thread)
            with when(index < threads):
                chunk, run, row, plane, image = digits(index, *extents)
                channel, first = bound(chunk * count), Pixel(image, plane, row, run * columns)
                sums = _sums(task, source, weights, first, channel, count, columns)
                results = conv_results(task, [*operands, result], count, 1)
                with T.serial(columns, unroll=True) as i:
                    pixel = Pixel(image, plane, row, first.column + i)
                    with when(pixel.column < in_kernel(shape.columns.outputs)):
                        results.fetch(0, pixel, channel)
                        results.store(0, pixel, channel, sums, i * count)

    def pack(weights: np.ndarray) -> np.ndarray:
        return weights.reshape(shape.channels, -1).T.astype(dtype).ravel()

    extra = [Parameter(dtype, (shape.channels * shape.taps,))]
    return Kernel("depthwise", kernel_function(task, emit, extra=extra), pack)


def _sums(
    task: ConvTask,
    source: Expr,
    weights: Expr,
    first: Pixel,
    channel: Expr,
    count: int,
    columns: int,
) -> Expr:
    shape, placement, across = task.shape, task.source.placement, task.shape.columns
    width, sums = channel_width(placement, count), registers(columns * count, fill=0)
    pairs = itertools.product(range(columns), range(across.taps))
    offsets = sorted({column * across.stride + tap * across.dilation for column, tap in pairs})
    lines = shape.planes.taps * shape.rows.taps
    with T.serial(lines, unroll=shape.taps <= MAX_UNROLLED_TAPS) as line:
        taps = (*reversed(digits(line, shape.rows.taps)), 0)
        indices = zip((first.plane, first.row, first.column), shape.windows, taps, strict=True)
        z, y, left = (bound(i * w.stride - w.pad_before + t * w.dilation) for i, w, t in indices)
        inputs = registers(len(offsets) * count)
        for slot, offset in enumerate(offsets):
            position = z, y, left + offset
            inside = (
                all_of(i >= 0, i < in_kernel(w.size))
                for i, w in zip(position, shape.windows, strict=True)
            )
            pixel, present = placement.pixel_offset(first.image, y, position[2], z), all_of(*inside)
            with T.serial(count // width, unroll=True) as part:
                at = pointer(source, pixel + placement.offset(CHANNEL, channel + part * width))
                held = pointer(inputs, slot * count + part * width)
                call(named("load_floats", width), held, at, present)
        for tap in range(across.taps):
            factors, at = registers(count), (line * across.taps + tap) * shape.channels + channel
            call(named("load_floats", count), pointer(factors), pointer(weights, at), True)
            with T.serial(count, unroll=True) as i:
                for column in range(columns):
                    slot = offsets.index(column * across.stride + tap * across.dilation)
                    total = sums[column * count + i] + inputs[slot * count + i] * factors[i]
                    T.buffer_store(sums, total, [column * count + i])
    return sums
