"""TVM's own schedule as a candidate: it computes the sums, and a second launch finishes them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tvm import te, tirx
from tvm.tirx.script import builder as T

from targets.cuda.primitives.addressing import Pixel
from targets.cuda.primitives.launch import THREADS, launch
from targets.cuda.primitives.results import conv_results
from targets.ir.conv_task import ConvTask
from targets.ir.dtypes import INT8, DType, stored_as
from targets.ir.expressions import Buffer, Expr
from targets.ir.formula_task import Parameter
from targets.ir.indexing import MAX_ELEMENTS, product, split, static, stride_along
from targets.ir.matmul_tasks import MatmulTask, Matrix
from targets.ir.rounding import ceil_div
from targets.ir.terms import Shape, Symbol
from targets.ir.traversal import find_all
from targets.ir.views import CHANNEL
from targets.tir.intrinsics import from_stored, to_stored
from targets.tir.kernels import Candidate, FirstLaunch, Kernel
from targets.tir.loops import kernel_function, unravel_index, when
from targets.tir.scalars import all_of, plain

# An element of a batch of matrices, from the flat buffers: (buffers, item, row, depth).
Element = Callable[[Sequence[Buffer], Expr, Expr, Expr], Expr]


def tvm_candidates(task: ConvTask | MatmulTask) -> Iterator[Candidate]:
    """Only for plain floats, static sizes, and matrices that lie at equal steps."""
    if find_all(Symbol, task) or task.types.operand == INT8:
        return
    if isinstance(task, ConvTask) and task.blocks:
        return
    if isinstance(task, MatmulTask) and any(
        stride_along(matrix.start, axis) is None
        for matrix, axis in itertools.product((task.left, task.right), task.batch)
    ):
        return
    if all(static(product(parameter.shape)) <= MAX_ELEMENTS for parameter in task.parameters):
        yield Candidate(
            "tvm", lambda: _convolution(task) if isinstance(task, ConvTask) else _matmul(task)
        )


def _unravelled(index: Expr, extents: Sequence[int]) -> list[Expr]:
    return [index // math.prod(extents[i + 1 :]) % extent for i, extent in enumerate(extents)]


def _sums(
    inputs: Sequence[Parameter], sizes: Shape, left: Element, right: Element, accumulator: DType
) -> FirstLaunch:
    count, rows, columns, depth = map(static, sizes)
    buffers = [te.placeholder((product(p.shape),), p.dtype) for p in inputs]

    def matrices(element: Element, length: int) -> te.Tensor:
        return te.compute(
            (count, length, depth),
            lambda n, i, k: from_stored(plain(element(buffers, n, i, k)), accumulator),
        )

    a, b, k = matrices(left, rows), matrices(right, columns), te.reduce_axis((0, depth))
    sums = te.compute((count, rows, columns), lambda n, i, j: te.sum(a[n, i, k] * b[n, j, k], k))
    function = te.create_prim_func([*buffers, sums], "int64").without_attr("global_symbol")
    return FirstLaunch(function, Parameter(accumulator, (count, rows, columns)))


def _for_each_sum(sums: FirstLaunch, body: Callable[[Expr, Expr, Expr, Expr], None]) -> None:
    count, rows, columns = map(static, sums.result.shape)
    total = count * rows * columns
    with launch(ceil_div(total, THREADS), THREADS) as place:
        index = place.block * THREADS + place.thread
        with when(index < total):
            body(index, *reversed(unravel_index(index, columns, rows)))


def _convolution(task: ConvTask) -> Kernel:
    shape, placement, dtype = task.shape.hinted, task.source.placement, task.types.accumulator
    depth = shape.group_channels * shape.taps
    weights = Parameter(task.types.operand.dtype, (shape.filters * depth,))

    def window(buffers: Sequence[Buffer], group: Expr, pixel: Expr, k: Expr) -> Expr:
        image, *outputs = _unravelled(pixel, [shape.batch, *(w.outputs for w in shape.windows)])
        channel, *taps = _unravelled(k, [shape.group_channels, *(w.taps for w in shape.windows)])
        axes = list(zip(shape.windows, outputs, taps, strict=True))
        z, y, x = at = [i * w.stride - w.pad_before + tap * w.dilation for w, i, tap in axes]
        inside = (all_of(i >= 0, i < w.size) for i, w in zip(at, shape.windows, strict=True))
        address = placement.offset(CHANNEL, group * shape.group_channels + channel)
        value = buffers[0][address + placement.pixel_offset(image, y, x, z)]
        return tirx.if_then_else(
            all_of(*inside), from_stored(plain(value), dtype), tirx.const(0, dtype)
        )

    def weight(buffers: Sequence[Buffer], group: Expr, filter_: Expr, k: Expr) -> Expr:
        return buffers[-1][(group * shape.group_filters + filter_) * depth + k]

    sizes = shape.groups, shape.pixels, shape.group_filters, depth
    first = _sums([*task.parameters[:-1], weights], sizes, window, weight, dtype)

    def emit(buffers: list[Buffer]) -> None:
        _, *operands, _, sums, result = buffers

        def finish(index: Expr, group: Expr, row: Expr, column: Expr) -> None:
            results = conv_results(task, [*operands, result], 1, 1, group * shape.group_filters)
            results.fetch(0, pixel := Pixel.numbered(row, shape), column)
            results.store(0, pixel, column, sums, index)

        _for_each_sum(first, finish)

    def pack(array: np.ndarray) -> np.ndarray:
        return stored_as(array, weights.dtype).ravel()

    function = kernel_function(task, emit, extra=[weights, first.result])
    return Kernel("finish", function, pack, first=first)


def _matmul(task: MatmulTask) -> Kernel:
    extents = [static(each.extent) for each in task.batch]

    def address(matrix: Matrix, item: Expr, row: Expr, column: Expr) -> Expr:
        start, total = matrix.start, row * matrix.row_stride + column * matrix.column_stride
        for axis, index in zip(task.batch, _unravelled(item, extents), strict=True):
            total, start = total + index * stride_along(start, axis), split(start, axis)[1]
        return total + start

    def element(matrix: Matrix) -> Element:
        return lambda buffers, *index: buffers[matrix.parameter][address(matrix, *index)]

    sizes = math.prod(extents), task.rows, task.columns, task.depth
    factors = element(task.left), element(task.right.transposed)
    first = _sums(task.parameters[:-1], sizes, *factors, task.types.accumulator)

    def emit(buffers: list[Buffer]) -> None:
        *_, sums, result = buffers

        def finish(index: Expr, *position: Expr) -> None:
            value = to_stored(sums[index], task.types.result)
            T.buffer_store(result, value, [address(task.result, *position)])

        _for_each_sum(first, finish)

    return Kernel("finish", kernel_function(task, emit, extra=[first.result]), first=first)
