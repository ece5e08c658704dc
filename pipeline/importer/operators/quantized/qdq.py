"""Float operators between DequantizeLinear and QuantizeLinear, computed on the integers.

Their converters are wrapped, so that each first looks for an integer form.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.importer.node import Converter, Node, in_float32
from pipeline.importer.operators.math.linear_algebra import times
from pipeline.importer.operators.nn.convolution import checked_windows
from pipeline.importer.operators.nn.transposed_convolution import by_phases, transposed_windows
from pipeline.importer.operators.quantized.layers import (
    centered_weights,
    integer_conv,
    integer_matmul,
    suits_kernels,
)
from pipeline.importer.operators.quantized.weight_only import weight_only_gather, weight_only_matmul
from pipeline.importer.tensors.layout import along, concat, flatten, reshape, transpose
from pipeline.importer.tensors.quantized import (
    dequantized,
    note_clipped,
    note_joined,
    numbers_of,
    rearranged,
    single_number,
)
from pipeline.importer.tensors.sizes import MAX_INT32, alike
from pipeline.importer.tensors.tensor import Quantization, Tensor
from targets.ir.dtypes import BYTE_TYPES

# A quantizer multiplies two scales in its own precision to get that of a bias.
_SAME_SCALE = 1e-6


def _trying(integer_form: Converter) -> Callable[[Converter], Converter]:
    """`integer_form` takes the float converter and then its arguments. It may give None."""

    def wrap(convert: Converter) -> Converter:
        @functools.wraps(convert)
        def either(node: Node, *inputs: Any, **attributes: Any) -> Any:
            result = integer_form(convert, node, *inputs, **attributes)
            return convert(node, *inputs, **attributes) if result is None else result

        return either

    return wrap


def _plain_bytes(x: Tensor) -> Quantization | None:
    """Its quantization, if that has one scale and one zero point for all its bytes."""
    found = x.quantization if isinstance(x, Tensor) else None
    return found if numbers_of(found) and found and found.integers.dtype in BYTE_TYPES else None


def _moved(convert: Converter, node: Node, x: Tensor, *others: Any, **attributes: Any) -> Any:
    """For an operator that only picks elements of its first input, by their places or order."""
    if not (old := _plain_bytes(x)):
        return None
    moved = convert(node, old.integers, *others, **attributes)
    return tuple(
        dequantized(dataclasses.replace(old, integers=part), x.dtype)
        if part.dtype == old.integers.dtype
        else part
        for part in (moved if isinstance(moved, tuple) else [moved])
    )


def _gathered(convert: Converter, node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    return weight_only_gather(x, indices, axis) or _moved(convert, node, x, indices, axis=axis)


def _transposed(convert: Converter, node: Node, x: Tensor, *, perm: Any = None) -> Tensor | None:
    if not x.quantization or x.quantization.integers.dtype == "int32":
        return None
    order = list(reversed(range(x.rank))) if perm is None else perm
    return dequantized(_in_order(x.quantization, order), x.dtype)


def _in_order(old: Quantization, order: list[int]) -> Quantization:
    new = rearranged(old, lambda part: transpose(part, order))
    if not old.block_size:
        return new
    return dataclasses.replace(new, axis=[*map(old.integers.axis, order)].index(old.axis))


def _resized(convert: Converter, node: Node, *inputs: Any, **attributes: Any) -> Any:
    extrapolates = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    is_nearest = attributes.get("mode", "nearest") == "nearest" and not extrapolates
    return _moved(convert, node, *inputs, **attributes) if is_nearest else None


def _padded(
    convert: Converter, node: Node, x: Tensor, pads: Tensor, value: Any, *others: Any, **mode: Any
) -> Any:
    if not (old := _plain_bytes(x)) or (value is not None and single_number(value) != 0):
        return None
    return _moved(convert, node, x, pads, old.zero, *others, **mode)


def _joined(convert: Converter, node: Node, *parts: Tensor, axis: int) -> Tensor | None:
    kinds = {(part.dtype, numbers_of(_plain_bytes(part))) for part in parts}
    if len(kinds) == 1 and (old := _plain_bytes(parts[0])):
        integers = concat([part.quantization.integers for part in parts if part.quantization], axis)
        return dequantized(dataclasses.replace(old, integers=integers), parts[0].dtype)
    result: Tensor = convert(node, *parts, axis=axis)
    if result.dtype == "float32" and not any(result is part for part in parts):
        note_joined(result, [*parts], axis)
    return result


def _clipped(
    convert: Converter, node: Node, x: Tensor, low: Any = None, high: Any = None
) -> Tensor | None:
    bounds = [
        missing if bound is None else single_number(bound)
        for bound, missing in ((low, -math.inf), (high, math.inf))
    ]
    return _with_note(convert(node, x, low, high), x, *bounds)


def _rectified(convert: Converter, node: Node, x: Tensor) -> Tensor:
    return _with_note(convert(node, x), x, 0, math.inf)


def _with_note(result: Tensor, x: Tensor, low: float | None, high: float | None) -> Tensor:
    """Other floats may hold NaN, which clipping keeps."""
    is_number = x.quantization is not None and x.quantization.scale.is_constant
    is_new = x.dtype == "float32" and result is not x
    if is_number and is_new and low is not None and high is not None and low <= high:
        note_clipped(result, x, low, high)
    return result


def _varies_only_along(quantization: Quantization, *axes: int) -> bool:
    parameters = (x for x in (quantization.scale, quantization.zero) if x is not None)
    return not quantization.block_size and all(
        axis in axes or alike([size], [1]) for x in parameters for axis, size in enumerate(x.shape)
    )


def _largest_sum(x: Quantization, weights: Quantization, filter_axis: int) -> int | None:
    """What the integers' sum cannot pass, or None if they cannot be multiplied as they are."""
    if not suits_kernels(x.integers, weights.integers, weights.zero):
        return None
    if not weights.scale.is_constant or not _varies_only_along(weights, filter_axis):
        return None
    sizes = np.moveaxis(np.abs(centered_weights(weights.integers, weights.zero)), filter_axis, 0)
    largest = 255 * int(sizes.reshape(len(sizes), -1).sum(1, dtype=np.int64).max())
    return largest if largest <= MAX_INT32 else None


def _with_bias(sums: Tensor, scale: Tensor, bias: Tensor | None, axis: int, room: int) -> Tensor:
    """A bias in the sums' own steps is added to the integers, if they have `room` for it."""

    def placed(vector: Tensor) -> Tensor:
        return along(vector, axis, sums.rank)

    steps = bias and bias.quantization
    is_by_filter = all(alike([size], [1]) for size in scale.shape[: axis - sums.rank])
    if steps and is_by_filter and _are_steps_of(steps, scale, room):
        return dequantized(Quantization(sums + placed(steps.integers), scale))
    result = dequantized(Quantization(sums, scale))
    return result if bias is None else result + placed(bias)


def _are_steps_of(bias: Quantization, scale: Tensor, room: int) -> bool:
    integers, own, wanted = bias.integers.constant, bias.scale.constant, scale.constant
    if integers is None or own is None or wanted is None or bias.zero or bias.block_size:
        return False
    if integers.dtype != np.int32 or np.abs(integers.astype(np.int64)).max(initial=0) > room:
        return False
    fits = len({own.size, wanted.size, integers.size} - {1}) <= 1
    return fits and np.allclose(own.ravel(), wanted.ravel(), rtol=_SAME_SCALE, atol=0)


def _one_number(x: Tensor) -> Tensor:
    return reshape(x, ())


@in_float32
def _conv(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None, **attributes: Any) -> Any:
    source, filters = x.quantization, weights.quantization
    if not (source and filters and _varies_only_along(source)):
        return None
    if (largest := _largest_sum(source, filters, 0)) is None:
        return None
    integers, windows = checked_windows(source.integers, filters.integers, **attributes)
    zero, group = source.zero and _one_number(source.zero), attributes.get("group", 1)
    sums = integer_conv(integers, filters.integers, zero, filters.zero, windows, group)
    each = along(filters.scale, 1, x.rank) if filters.scale.rank else filters.scale
    return _with_bias(sums, _one_number(source.scale) * each, bias, 1, MAX_INT32 - largest)


@in_float32
def _conv_transpose(
    node: Node, x: Tensor, weights: Tensor, bias: Tensor | None, **attributes: Any
) -> Tensor | None:
    source, filters = x.quantization, weights.quantization
    if not (source and filters and _varies_only_along(source)):
        return None
    if (largest := _largest_sum(source, filters, 1)) is None:
        return None
    integers, windows = transposed_windows(source.integers, filters.integers, **attributes)
    zero, group = source.zero and _one_number(source.zero), attributes.get("group", 1)

    def convolve(phases: np.ndarray, **own: Any) -> Tensor:
        steps, own_windows = checked_windows(integers, known := node.builder.known(phases), **own)
        return integer_conv(steps, known, zero, None, own_windows, group)

    whole = centered_weights(filters.integers, filters.zero)
    sums, each = by_phases(convolve, whole, None, windows, group), filters.scale
    if each.rank:  # The groups share their scales.
        each = along(concat([flatten(each)] * group, 0), 1, x.rank)
    return _with_bias(sums, _one_number(source.scale) * each, bias, 1, MAX_INT32 - largest)


def _product(a: Quantization, b: Quantization, bias: Tensor | None = None) -> Tensor | None:
    rank = a.integers.rank
    if rank < 2 or b.integers.rank != 2 or not _varies_only_along(a, *range(rank - 1)):
        return None
    if (largest := _largest_sum(a, b, 1)) is None:
        return None
    sums = integer_matmul(a.integers, b.integers, a.zero, b.zero)
    scale = a.scale * (flatten(b.scale) if b.scale.rank else b.scale)
    if scale.rank:
        scale = reshape(scale, (*[1] * (rank - scale.rank), *scale.shape))
    return _with_bias(sums, scale, bias, rank - 1, MAX_INT32 - largest)


@in_float32
def _matmul(node: Node, a: Tensor, b: Tensor) -> Tensor | None:
    result = a.quantization and b.quantization and _product(a.quantization, b.quantization)
    return result or weight_only_matmul(a, b.quantization)


@in_float32
def _gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor | None:
    if not (b.quantization and a.rank == b.rank == 2):
        return None
    left, right = (
        _in_order(x, [1, 0]) if x and flip else x
        for x, flip in ((a.quantization, transA), (b.quantization, transB))
    )
    is_bias = c is not None and c.rank == 1 and alpha == beta == 1
    if result := left and right and _product(left, right, c if is_bias else None):
        if is_bias:
            return result
    elif not (result := weight_only_matmul(transpose(a, [1, 0]) if transA else a, right)):
        return None
    return times(result, alpha) if c is None or beta == 0 else times(result, alpha) + times(c, beta)


def _layer(integer_form: Converter) -> Converter:
    def attempt(_convert: Converter, node: Node, *inputs: Any, **attributes: Any) -> Any:
        result = integer_form(node, *inputs, **attributes)
        return None if result == (None,) else result

    return attempt


_MOVING = (
    "DepthToSpace", "Expand", "Flatten", "GlobalMaxPool", "MaxPool", "Reshape", "Slice",
    "SpaceToDepth", "Split", "Squeeze", "Tile", "Unsqueeze",
)  # fmt: skip
_INTEGER_FORMS: dict[str, Converter] = {
    **dict.fromkeys(_MOVING, _moved),
    "Clip": _clipped,
    "Concat": _joined,
    "Conv": _layer(_conv),
    "ConvTranspose": _layer(_conv_transpose),
    "Gather": _gathered,
    "Gemm": _layer(_gemm),
    "MatMul": _layer(_matmul),
    "Pad": _padded,
    "Relu": _rectified,
    "Resize": _resized,
    "Transpose": _transposed,
}


def with_integer_forms(
    converters: Mapping[tuple[str, str], Converter],
) -> dict[tuple[str, str], Converter]:
    forms = {("", name): _trying(form) for name, form in _INTEGER_FORMS.items()}
    return {**converters, **{key: wrap(converters[key]) for key, wrap in forms.items()}}
