"""DequantizeLinear of constant weights, before a product with floats or a lookup.

The weights stay integers. Each function gives None where that cannot be, and they are then folded.
"""

from collections.abc import Callable

import numpy as np

from pipeline.importer.block_weights import PackedMatrix, QuantizedArray, times_packed
from pipeline.importer.operators.tensor.indexing import checked_indices
from pipeline.importer.tensors.elementwise import narrowed
from pipeline.importer.tensors.kernels import compute
from pipeline.importer.tensors.layout import replaced, with_shape
from pipeline.importer.tensors.reductions import matmul, total
from pipeline.importer.tensors.tensor import Quantization, Tensor
from targets.ir.rounding import ceil_div
from targets.tir.procedures import Index
from targets.tir.scalars import Scalar, converted

_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}
# Fewer weights than this are not worth unpacking in every run.
_FEWEST_TO_UNPACK = 1 << 12


def _are_weights(quantization: Quantization) -> bool:
    integers = quantization.integers
    parts = integers, quantization.scale, quantization.zero
    is_constant = all(part is None or part.is_constant for part in parts)
    return is_constant and integers.dtype in _BITS and integers.rank > 0 and not integers.is_empty


def _as_array(weights: Quantization, axis: int) -> QuantizedArray | None:
    """With its blocks along this axis, if no scale or zero point varies inside them."""
    integers = np.asarray(weights.integers.constant)
    scales, zeros = (np.asarray(x.constant if x else 0) for x in (weights.scale, weights.zero))
    size = integers.shape[axis]
    if weights.block_size and weights.axis != axis:
        return None
    block = weights.block_size or size
    count = ceil_div(size, block)
    if not weights.block_size and any(x.ndim and x.shape[axis] > 1 for x in (scales, zeros)):
        return None
    shape = replaced(integers.shape, axis, count)
    scales, zeros = (
        np.broadcast_to(x.take(range(count), axis) if x.ndim else x, shape) for x in (scales, zeros)
    )
    return QuantizedArray(integers, scales, zeros, _BITS[weights.integers.dtype], axis, block)


def _elements(weights: Quantization) -> Callable[[Index], Scalar]:
    integers, scale, zero = weights.integers, weights.scale, weights.zero
    plain_bytes = sum(np.asarray(x.constant).nbytes for x in (integers, scale, zero) if x)
    arrays = (_as_array(weights, axis) for axis in reversed(range(integers.rank)))
    if (array := next(filter(None, arrays), None)) and (
        packed := array.as_table(integers.builder, plain_bytes)
    ):
        return packed

    def element(index: Index) -> Scalar:
        axis, size = weights.axis, weights.block_size
        block = replaced(index, axis, index[axis] // size) if size else index

        def at(parameter: Tensor) -> Scalar:
            sizes = zip(block, parameter.shape, strict=False)
            return converted(parameter[tuple(0 if n == 1 else i for i, n in sizes)], "float32")

        value = converted(integers[tuple(index)], "float32")
        return (value - at(zero) if zero else value) * at(scale)

    return element


def weight_only_gather(table: Tensor, indices: Tensor, axis: int) -> Tensor | None:
    if indices.is_constant or not table.quantization or not _are_weights(table.quantization):
        return None
    axis, read = table.axis(axis), _elements(table.quantization)
    position, end = checked_indices(indices, [table.shape[axis]]), axis + indices.rank

    def element(*index: Scalar) -> Scalar:
        return read((*index[:axis], position(index[axis:end]), *index[end:]))

    shape = replaced(table.shape, axis, *indices.shape)
    return narrowed(compute(table.builder, "gather", shape, element, "float32"), table.dtype)


def weight_only_matmul(x: Tensor, weights: Quantization | None) -> Tensor | None:
    """`x` times the dequantized weights."""
    if not weights or not _are_weights(weights) or x.dtype != "float32" or not x.rank:
        return None
    builder, integers = x.builder, weights.integers
    if integers.rank == 2:
        array = _as_array(weights, 0)
        if array and (packed := array.packed()):
            return times_packed(x, PackedMatrix.of(builder, packed))
        if array is None and not weights.block_size:
            return _scaled_by_channel(x, weights)
    if np.asarray(integers.constant).size < _FEWEST_TO_UNPACK:
        return None
    read = _elements(weights)
    return matmul(x, compute(builder, "unpack", integers.shape, lambda *i: read(i), "float32"))


def _scaled_by_channel(x: Tensor, weights: Quantization) -> Tensor | None:
    """x @ ((q - zero) * scale) = (x * scale) @ (q - middle) - (x * scale) . (zero - middle)"""
    builder, depth = x.builder, weights.integers.shape[0]
    scales, zeros = (
        np.asarray(part.constant if part else 0).astype(np.float32).ravel()
        for part in (weights.scale, weights.zero)
    )
    middle = np.rint(zeros.mean())
    unscaled = Quantization(weights.integers, builder.known(np.float32(1)), builder.known(middle))
    scaled = with_shape(x, (*x.shape[:-1], depth), "the first factor") * builder.known(scales)
    result = weight_only_matmul(scaled, unscaled)
    if result is None or (zeros == middle).all():
        return result
    return result - total(scaled * builder.known(zeros - middle), [x.rank - 1])
