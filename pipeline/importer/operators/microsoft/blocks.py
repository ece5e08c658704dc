"""Matmuls and lookups whose weights have a few bits each, and a scale for each block."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from pipeline.importer.block_weights import PackedMatrix, QuantizedArray, times_packed
from pipeline.importer.node import Converter, Node, in_float32
from pipeline.importer.operators.tensor.indexing import checked_indices, take
from pipeline.importer.tensors.elementwise import cast, narrowed
from pipeline.importer.tensors.kernels import compute
from pipeline.importer.tensors.layout import checked_reshape, full, replaced, with_shape
from pipeline.importer.tensors.reductions import matmul
from pipeline.importer.tensors.tensor import Tensor
from targets.ir.blocks.weights import BlockWeights, Parts, packed_codes, unpacked_codes
from targets.ir.rounding import ceil_div
from targets.tir.procedures import Index
from targets.tir.scalars import Scalar, all_of, as_expression, clamp, converted, select

# The accuracy level that lets activations be rounded to int8, block by block.
_INT8_LEVEL = 4


def _field(packed: Tensor, index: Index, bits: int) -> Scalar:
    """An element as a float. Bytes hold theirs in fields of `bits`, along the last axis."""
    if packed.dtype != "uint8" or bits == 8:
        return converted(packed[tuple(index)], "float32")
    fields = 8 // bits
    byte = as_expression(packed[(*index[:-1], index[-1] // fields)], "int32")
    shift = as_expression(index[-1] % fields * bits, "int32")
    return converted((byte >> shift) & (2**bits - 1), "float32")


def _constant_zeros(zeros: Tensor | None, default: int, bits: int, blocks: Index) -> np.ndarray:
    """One for each block."""
    if zeros is None:
        return np.broadcast_to(np.int16(default), blocks)
    values = np.asarray(zeros.constant)
    return unpacked_codes(values, bits)[..., : blocks[-1]] if zeros.dtype == "uint8" else values


def _are_constant(*tensors: Tensor | None) -> bool:
    return all(x is None or x.constant is not None for x in tensors)


def _gather_block_quantized(
    node: Node,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """uint8 packs its fields along the last axis. An index outside the table gives zeros."""
    builder, is_bytes = node.builder, table.dtype == "uint8"
    gather_axis, quantize_axis = table.axis(gather_axis), table.axis(quantize_axis)
    fields, middle = (8 // bits, 2 ** (bits - 1)) if is_bytes else (1, 0)
    shape = [table.static(axis, "the table's size") for axis in range(table.rank)]
    shape[-1] *= fields
    rows, block_size = shape[gather_axis], block_size or shape[quantize_axis]
    builder.require(rows > 0 and block_size > 0, "its table or its blocks are empty")
    blocks = replaced(shape, quantize_axis, ceil_div(shape[quantize_axis], block_size))
    pairs = zip(scales.shape, blocks, strict=False)
    builder.require(
        scales.rank == table.rank and all(size in (1, wanted) for size, wanted in pairs),
        "its scales do not fit its blocks",
    )
    builder.require(
        zeros is None or tuple(zeros.shape) == (*blocks[:-1], ceil_div(blocks[-1], fields)),
        "its zero points do not fit its blocks",
    )
    packed: Callable[[Index], Scalar] | None = None
    if "int" not in table.dtype:  # Kernels cannot read float8 or float4.
        table = cast(table, "float32")
    elif _are_constant(table, scales, zeros):
        integers = np.asarray(table.constant)
        array = QuantizedArray(
            unpacked_codes(integers, bits) if is_bytes else integers,
            np.broadcast_to(np.asarray(scales.constant), blocks),
            _constant_zeros(zeros, middle, bits, blocks),
            bits if is_bytes else 4,
            quantize_axis,
            block_size,
        )
        given = (np.asarray(x.constant) for x in (table, scales, zeros) if x)
        packed = array.as_table(builder, sum(x.nbytes for x in given))

    def as_in_the_file(source: Index) -> Scalar:
        block = replaced(source, quantize_axis, source[quantize_axis] // block_size)
        scale = scales[tuple(0 if n == 1 else i for i, n in zip(block, scales.shape, strict=True))]
        zero = _field(zeros, block, bits) if zeros else float(middle)
        return (_field(table, source, bits) - zero) * converted(scale, "float32")

    def element(*index: Scalar) -> Scalar:
        end = gather_axis + indices.rank
        row = as_expression(indices[index[gather_axis:end]], "int64")
        position = clamp(select(row < 0, row + rows, row), 0, rows - 1)
        value = (packed or as_in_the_file)((*index[:gather_axis], position, *index[end:]))
        return select(all_of(row >= -rows, row < rows), value, as_expression(0, "float32"))

    result = replaced(shape, gather_axis, *indices.shape)
    return narrowed(compute(builder, "gather", result, element, "float32"), scales.dtype)


def _matmul_few_bits(
    node: Node,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`groups` has each channel's block. Empty weights stand for zeros."""
    builder = node.builder
    builder.require(
        block_size >= 16 and block_size.bit_count() == 1,
        "its block size is not a power of two from 16 up",
    )
    builder.require(a.rank > 0, "its input is a scalar")
    a, blocks = with_shape(a, (*a.shape[:-1], K), "its input"), ceil_div(K, block_size)
    if b.is_empty:
        result = full(builder, (*a.shape[:-1], N), 0, a.dtype)
        return result + bias if bias else result
    codes = checked_reshape(b, (N, blocks * block_size * bits // 8))
    scales = checked_reshape(scales, (N, blocks))
    if zeros:
        columns = ceil_div(blocks * bits, 8) if zeros.dtype == "uint8" else blocks
        zeros = checked_reshape(zeros, (N, columns))
    if groups:
        builder.require(
            groups.rank == 1 and groups.static(0, "the length of g_idx") >= K,
            "g_idx is shorter than its input",
        )
    order = _in_blocks(groups, K, block_size)
    if order is None or not _are_constant(codes, scales, zeros):
        result = matmul(a, _unpacked_in_the_run(codes, scales, zeros, groups, K, bits, block_size))
        return result + bias if bias else result
    fields = np.asarray(codes.constant)
    if (np.diff(order) < 0).any():
        channels = builder.known(order, "int32")
        a = take(a, a.rank - 1, [K], lambda index: as_expression(channels[index], "int64"))
        fields = packed_codes(unpacked_codes(fields, bits)[:, order], bits)
    each_zero = _constant_zeros(zeros, 2 ** (bits - 1), bits, (N, blocks))
    parts = Parts(fields, np.asarray(scales.constant), each_zero)
    matrix = PackedMatrix.of(builder, BlockWeights.of(parts, bits, block_size, K))
    # onnxruntime never rounds the activations where there is a g_idx.
    result = times_packed(a, matrix, may_round=accuracy_level == _INT8_LEVEL and not groups)
    return result + bias if bias else result


def _in_blocks(groups: Tensor | None, depth: int, block_size: int) -> np.ndarray | None:
    """The channels in an order in which their blocks follow each other, if there is one."""
    if groups is None:
        return np.arange(depth)
    if groups.constant is None:
        return None
    order = np.argsort(groups.constant[:depth], kind="stable")
    return order if np.array_equal(groups.constant[order], np.arange(depth) // block_size) else None


def _unpacked_in_the_run(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    depth: int,
    bits: int,
    block_size: int,
) -> Tensor:
    filters, blocks = scales.shape
    block_of = checked_indices(groups, [blocks]) if groups else lambda k: k[0] // block_size

    def element(channel: Scalar, row: Scalar) -> Scalar:
        block = row, block_of((channel,))
        zero = _field(zeros, block, bits) if zeros else float(2 ** (bits - 1))
        return (_field(codes, (row, channel), bits) - zero) * scales[block]

    return compute(codes.builder, "unpack", (depth, filters), element, "float32")


OPERATORS: dict[str, Converter] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulNBits": in_float32(_matmul_few_bits),
}
