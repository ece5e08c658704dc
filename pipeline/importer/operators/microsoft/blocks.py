"""Matmuls and lookups whose weights have a few bits each, and a scale for each block."""

from typing import Literal

import numpy as np

from pipeline.importer.node import Converter, Node, in_float32
from pipeline.importer.operators.nn.quantization import centered
from pipeline.importer.tensors.elementwise import cast, narrowed
from pipeline.importer.tensors.failures import Unsupported
from pipeline.importer.tensors.kernels import compute
from pipeline.importer.tensors.layout import (
    checked_reshape,
    flatten,
    narrow,
    replaced,
    transpose,
    unsqueeze,
)
from pipeline.importer.tensors.reductions import matmul
from pipeline.importer.tensors.tensor import Tensor
from targets.tir.procedures import Index
from targets.tir.scalars import (
    Scalar,
    all_of,
    as_expression,
    clamp,
    converted,
    select,
)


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
    fields = 8 // bits if is_bytes else 1
    shape = [table.static(axis, "the table's size") for axis in range(table.rank)]
    shape[-1] *= fields
    rows, block_size = shape[gather_axis], block_size or shape[quantize_axis]
    builder.require(rows > 0 and block_size > 0, "its table or its blocks are empty")
    blocks = replaced(shape, quantize_axis, -(-shape[quantize_axis] // block_size))
    pairs = zip(scales.shape, blocks, strict=False)
    builder.require(
        scales.rank == table.rank and all(size in (1, wanted) for size, wanted in pairs),
        "its scales do not fit its blocks",
    )
    builder.require(
        zeros is None or tuple(zeros.shape) == (*blocks[:-1], -(-blocks[-1] // fields)),
        "its zero points do not fit its blocks",
    )
    if "int" not in table.dtype:  # Kernels cannot read float8 or float4.
        table = cast(table, "float32")

    def field(packed: Tensor, index: Index) -> Scalar:
        if fields == 1:
            return converted(packed[tuple(index)], "float32")
        byte = as_expression(packed[(*index[:-1], index[-1] // fields)], "int32")
        shift = as_expression(index[-1] % fields * bits, "int32")
        return converted((byte >> shift) & (2**bits - 1), "float32")

    def element(*index: Scalar) -> Scalar:
        end = gather_axis + indices.rank
        row = as_expression(indices[index[gather_axis:end]], "int64")
        position = clamp(select(row < 0, row + rows, row), 0, rows - 1)
        source = (*index[:gather_axis], position, *index[end:])
        block = replaced(source, quantize_axis, source[quantize_axis] // block_size)
        scale = scales[tuple(0 if n == 1 else i for i, n in zip(block, scales.shape, strict=True))]
        zero = field(zeros, block) if zeros else float(2 ** (bits - 1) if is_bytes else 0)
        value = (field(table, source) - zero) * converted(scale, "float32")
        return select(all_of(row >= -rows, row < rows), value, as_expression(0, "float32"))

    result = replaced(shape, gather_axis, *indices.shape)
    return narrowed(compute(builder, "gather", result, element, "float32"), scales.dtype)


def _unpacked(rows: Tensor, bits: int) -> Tensor:
    """The fields of each row's bytes, lowest first."""
    builder, shifts = rows.builder, np.arange(0, 8, bits, dtype=np.uint8)
    if rows.constant is not None:  # However large it grows, since only constants get our kernels.
        return flatten(builder.known(rows.constant[..., None] >> shifts & np.uint8(2**bits - 1)), 1)
    return flatten(
        cast(unsqueeze(rows, 2), "int32") / builder.known(2 ** shifts.astype(np.int32)) % 2**bits, 1
    )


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
    """`accuracy_level` allows less precision for `a`, and does not require it."""
    if groups:
        raise Unsupported(
            "its input g_idx is not supported", "Quantize the model without reordering."
        )
    blocks = -(-K // block_size)
    steps = checked_reshape(
        _unpacked(checked_reshape(b, (N, blocks * block_size * bits // 8)), bits),
        (N, blocks, block_size),
    )
    if zeros is None:
        zeros = node.builder.known(2 ** (bits - 1), "float32")
    else:
        if zeros.dtype == "uint8":
            zeros = narrow(
                _unpacked(checked_reshape(zeros, (N, -(-blocks * bits // 8))), bits), 1, 0, blocks
            )
        zeros = checked_reshape(zeros, (N, blocks, 1))
    weights = flatten(
        centered(steps, zeros, "float32") * checked_reshape(scales, (N, blocks, 1)), 1
    )
    result = matmul(a, transpose(narrow(weights, 1, 0, K), (1, 0)))
    return result + bias if bias else result


OPERATORS: dict[str, Converter] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulNBits": in_float32(_matmul_few_bits),
}
