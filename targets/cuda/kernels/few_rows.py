"""A product with too few rows for a fragment, such as a classifier's at batch 1.

It is all in reading the weights, so a team of threads streams each filter's, in chunks.
"""

import functools
from collections.abc import Iterator

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers
from targets.cuda.gemm.weights import PackedWeights
from targets.cuda.gemm.zero_points import offset_buffers, with_offsets
from targets.cuda.primitives.addressing import Pixel, channel_width, common_factor
from targets.cuda.primitives.launch import THREADS, launch
from targets.cuda.primitives.results import conv_results
from targets.cuda.spec import WARP
from targets.cuda.tiling.feeds import chunk_length
from targets.ir.conv_task import ConvShape, ConvTask
from targets.ir.dtypes import FP16, INT8, stored_as
from targets.ir.expressions import Buffer, Expr
from targets.ir.formula_task import Parameter
from targets.ir.indexing import MAX_ELEMENTS
from targets.ir.rounding import ceil_div, round_up
from targets.ir.views import CHANNEL
from targets.tir.kernels import Candidate, Kernel
from targets.tir.loops import kernel_function, let, when
from targets.tir.scalars import all_of, smaller

MAX_ROWS = 4
# Loads that each thread has in flight.
DEPTH = 4


def has_few_rows(shape: ConvShape) -> bool:
    is_few = isinstance(shape.pixels, int) and shape.pixels <= MAX_ROWS
    is_few &= shape.filters * round_up(shape.channels, chunk_length(FP16)) <= MAX_ELEMENTS
    return is_few and shape.groups == 1 and shape.is_pointwise


def few_rows_candidates(task: ConvTask) -> Iterator[Candidate]:
    chunks = ceil_div(task.shape.channels, chunk_length(task.types.operand))
    teams = [team for team in (WARP, 16, 8, 4, 2) if team < 2 * chunks] or [1]
    for team in teams[:3]:
        yield Candidate(f"{team} threads per filter", functools.partial(_kernel, task, team))


def _kernel(task: ConvTask, team: int) -> Kernel:
    shape, placement, dtype = task.shape.hinted, task.source.placement, task.types.operand.dtype
    length, is_int8 = chunk_length(task.types.operand), task.types.operand == INT8
    pitch, width = round_up(shape.channels, length), common_factor(length, shape.channels)
    # In int8 they lie as the tiled kernel has them, so that the two can share one copy.
    in_int8 = PackedWeights(1, shape.filters, shape.channels, INT8, task.source_zero)
    width, turns = channel_width(placement, width), ceil_div(pitch // length, team)
    unrolled = min(DEPTH, turns)

    def emit(buffers: list[Buffer]) -> None:
        source, *operands, weights, result = buffers
        with launch(ceil_div(shape.filters * team, THREADS), THREADS) as place:
            own, member = let((place.block * THREADS + place.thread) // team), place.thread % team
            first, sums = (
                in_int8.start + smaller(own, shape.filters - 1) * pitch,
                registers(shape.pixels, task.types.accumulator, fill=0),
            )
            with T.serial(ceil_div(turns, unrolled), unroll=False) as lot:
                with T.serial(unrolled, unroll=True) as turn:
                    channel = let(((lot * unrolled + turn) * team + member) * length)
                    factors = registers(length, dtype if is_int8 else "float32")
                    load(
                        length, pointer(factors), pointer(weights, first + channel), channel < pitch
                    )
                    with T.serial(shape.pixels, unroll=True) as row:
                        accumulate(source, row, channel, factors, sums)
            results = conv_results(
                with_offsets(task), [*operands, *offset_buffers(task, weights), result], 1, 1
            )
            with T.serial(shape.pixels, unroll=True) as row:
                total = tirx.call_extern(task.types.accumulator, named("team_sum", team), sums[row])
                T.buffer_store(sums, total, [row])
                with when(all_of(member == 0, own < shape.filters)):
                    pixel = Pixel.numbered(row, shape)
                    results.fetch(0, pixel, own)
                    results.store(0, pixel, own, sums, row)

    def load(count: int, held: Expr, place: Expr, present: Expr) -> None:
        if is_int8:
            return call(named("fetch", count, count), held, place, 0, present)
        call(named("load_floats", count), held, place, present)

    def accumulate(source: Buffer, row: Expr, channel: Expr, factors: Buffer, sums: Buffer) -> None:
        start = Pixel.numbered(row, shape).offset(placement)
        inputs = registers(length, str(source.dtype) if is_int8 else "float32")
        with T.serial(length // width, unroll=True) as part:
            first = channel + part * width
            at = pointer(source, start + placement.offset(CHANNEL, first))
            load(width, pointer(inputs, part * width), at, first < shape.channels)
        if is_int8:
            add, both = named("add_products", length), (pointer(inputs), pointer(factors))
            return T.buffer_store(sums, tirx.call_extern("int32", add, sums[row], *both), [row])
        with T.serial(length, unroll=True) as i:
            T.buffer_store(sums, sums[row] + inputs[i] * factors[i], [row])

    def pack(weights: np.ndarray) -> np.ndarray:
        if is_int8:
            return in_int8.pack(weights.reshape(1, shape.filters, -1))
        matrix = stored_as(weights.reshape(shape.filters, -1), dtype)
        return np.pad(matrix, [(0, 0), (0, pitch - shape.channels)]).ravel()

    extra = [Parameter(dtype, (in_int8.start + shape.filters * pitch,))]
    return Kernel(
        "int8_few_rows" if is_int8 else "few_rows", kernel_function(task, emit, extra=extra), pack
    )
