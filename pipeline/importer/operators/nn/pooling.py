"""Pooling."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.importer.node import Node, all_in_float32
from pipeline.importer.operators.nn.windows import AutoPad, Ints, Window, sliding_windows
from pipeline.importer.tensors.elementwise import apply
from pipeline.importer.tensors.kernels import Reducer, compute, reduce
from pipeline.importer.tensors.reductions import largest, mean, total
from pipeline.importer.tensors.sizes import Size, is_static, product
from pipeline.importer.tensors.tensor import Tensor
from targets.ir.rounding import ceil_div
from targets.tir.procedures import Index
from targets.tir.scalars import (
    Scalar,
    all_of,
    as_expression,
    dtype_of,
    equal,
    flat_index,
    from_sort_key,
    guarded,
    larger,
    select,
    smaller,
    sort_key,
    unflattened,
    within,
)

_NO_POSITION = 2**62
# A larger table of how many elements each window averages would swell the weights.
_MOST_STORED_COUNTS = 1 << 16


def _pooled(
    x: Tensor,
    windows: Sequence[Window],
    name: str,
    reducer: Reducer,
    term: Callable[[Index, Index], Scalar],
) -> Tensor:
    """`term` gets the index in `x` and in the result. Padding takes no part."""

    def at(index: Index, taps: Index) -> Scalar:
        positions = [w.position(i, tap) for w, i, tap in zip(windows, index[2:], taps, strict=True)]
        value = term((*index[:2], *positions), index)
        nothing = (
            0
            if reducer == "sum"
            else _NO_POSITION
            if reducer == "min"
            else np.iinfo(dtype_of(value)).min
        )
        return guarded(all_of(*map(within, positions, x.shape[2:])), value, nothing)

    shape = (*x.shape[:2], *(w.outputs for w in windows))
    return reduce(x.builder, name, shape, [w.taps for w in windows], at, reducer)


def _combined(
    x: Tensor,
    windows: Sequence[Window],
    name: str,
    reducer: Reducer,
    term: Callable[[Scalar], Scalar],
) -> Tensor:
    """Where windows overlap much, a CPU takes the first axis in a pass of its own."""
    first, *others = windows
    rest = math.prod(w.taps for w in others)
    in_two_passes = first.taps * math.prod(w.stride for w in others) + rest
    if x.builder.on_gpu or 4 * in_two_passes > 3 * first.taps * rest:
        return _pooled(x, windows, name, reducer, lambda i, _: term(x[i]))

    def passing(size: Size) -> Window:
        return Window(size, size, taps=1, stride=1, dilation=1, before=0, after=0)

    rows = _pooled(
        x, [first, *(passing(w.size) for w in others)], name, reducer, lambda i, _: term(x[i])
    )
    return _pooled(rows, [passing(first.outputs), *others], name, reducer, lambda i, _: rows[i])


def _max_pool(
    node: Node,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> tuple[Tensor, ...]:
    builder, sizes = node.builder, x.shape[2:]
    windows = sliding_windows(
        builder, sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )
    keys = _combined(x, windows, "max_pool", "max", sort_key)
    result = compute(
        builder, "max", keys.shape, lambda *i: from_sort_key(keys[i], x.dtype), x.dtype
    )
    if not node.wants(1):
        return (result,)

    def position(index: Index, output: Index) -> Scalar:
        return select(
            equal(sort_key(x[index]), keys[output]),
            as_expression(flat_index(index[2:], sizes)),
            _NO_POSITION,
        )

    def in_whole_tensor(*index: Scalar) -> Scalar:
        place = first[index]
        if storage_order:
            place = flat_index(unflattened(place, sizes)[::-1], sizes[::-1])
        return flat_index(index[:2], x.shape[:2]) * product(sizes) + place

    first = _pooled(x, windows, "position", "min", position)
    return result, compute(builder, "indices", keys.shape, in_whole_tensor)


def average_pool(
    node: Node,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    windows = sliding_windows(
        node.builder, x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )
    sums = _combined(x, windows, "average_pool", "sum", lambda value: value)

    def taps_counted(window: Window, output: Scalar) -> Scalar:
        """What a window overhangs beyond the padding never counts."""
        low, high = (
            (-window.before, window.size + window.after) if count_include_pad else (0, window.size)
        )
        first, last = (
            ceil_div(edge - window.position(output, 0), window.dilation) for edge in (low, high)
        )
        return larger(smaller(last, window.taps) - larger(first, 0), 1)

    def element(*index: Scalar) -> Scalar:
        count = product(map(taps_counted, windows, index[2:]))
        return sums[index] / as_expression(count, x.dtype)

    sizes = [size for w in windows for size in (w.size, w.outputs, w.before, w.after)]
    if not node.builder.on_gpu and is_static(sizes) and not sums.is_empty:
        by_axis = [np.array([taps_counted(w, i) for i in range(w.outputs)]) for w in windows]
        # An axis on which all windows count alike is broadcast.
        by_axis = [counts if np.ptp(counts) else counts[:1] for counts in by_axis]
        if math.prod(map(len, by_axis)) <= _MOST_STORED_COUNTS:
            counts = functools.reduce(np.multiply.outer, by_axis)
            return sums / node.builder.known(counts if counts.size > 1 else counts.max(), x.dtype)
    return compute(node.builder, "average", sums.shape, element)


def _power(x: Tensor, exponent: float) -> Tensor:
    """Of values that are not negative."""
    if exponent in (1, 2):
        return x * x if exponent == 2 else x
    return apply("sqrt", x) if exponent == 0.5 else apply("pow", x, exponent)


def _lp_pool(
    node: Node,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    windows = sliding_windows(
        node.builder, x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )
    powers = _power(apply("abs", x), p)
    return _power(_pooled(x, windows, "lp_pool", "sum", lambda i, _: powers[i]), 1 / p)


def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


def _global_max_pool(node: Node, x: Tensor) -> Tensor:
    return largest(x, range(2, x.rank))


def _global_lp_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    return _power(total(_power(apply("abs", x), p), range(2, x.rank)), 1 / p)


OPERATORS = all_in_float32(
    {
        "AveragePool": average_pool,
        "GlobalAveragePool": global_average_pool,
        "GlobalLpPool": _global_lp_pool,
        "GlobalMaxPool": _global_max_pool,
        "LpPool": _lp_pool,
        "MaxPool": _max_pool,
    }
)
