"""The operators that onnxruntime's quantizers write."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

from pipeline.importer.node import Converter, Node, in_float32
from pipeline.importer.operators.math.linear_algebra import times
from pipeline.importer.operators.microsoft.attention import attend_projected
from pipeline.importer.operators.microsoft.fused import embed_layer_normalization
from pipeline.importer.operators.nn.activations import leaky_relu, over_rows
from pipeline.importer.operators.nn.pooling import average_pool
from pipeline.importer.operators.nn.recurrent import Direction, lstm
from pipeline.importer.operators.nn.windows import AutoPad, Ints
from pipeline.importer.operators.quantized import standard
from pipeline.importer.operators.quantized.standard import dynamic_quantize, matmul_integer
from pipeline.importer.operators.tensor.indexing import take
from pipeline.importer.tensors.elementwise import apply, cast, where
from pipeline.importer.tensors.layout import (
    checked_reshape,
    concat,
    flatten,
    move_axis,
    transpose,
    unsqueeze,
)
from pipeline.importer.tensors.quantized import (
    dequantized,
    quantized,
    rounded,
    unless_zero,
)
from pipeline.importer.tensors.reductions import mean, softmax, total
from pipeline.importer.tensors.sizes import MAX_INT32
from pipeline.importer.tensors.tensor import Quantization, Tensor
from targets.tir.scalars import as_expression, integer_range

Zero = Tensor | None


def _real(x: Tensor, scale: Tensor, zero: Zero) -> Tensor:
    zero = unless_zero(zero and checked_reshape(zero, ()))
    return dequantized(Quantization(x, checked_reshape(scale, ()), zero))


def _quantized(x: Tensor, scale: Tensor, zero: Zero, like: Tensor) -> Tensor:
    return quantized(x, checked_reshape(scale, ()), zero and checked_reshape(zero, ()), like.dtype)


def _binary(name: str) -> Converter:
    def convert(
        node: Node,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Zero,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Zero,
        scale: Tensor,
        zero: Zero = None,
    ) -> Tensor:
        # The division by the result's scale is made once, on the scales of the inputs.
        a_scale, b_scale = a_scale / scale, b_scale / scale if name == "add" else b_scale
        steps = apply(name, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return rounded(steps, zero and checked_reshape(zero, ()), a.dtype)

    return convert


def _sigmoid(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Zero, scale: Tensor, zero: Zero = None
) -> Tensor:
    """A byte has only 256 values, so a table holds every result."""
    low, high = integer_range(x.dtype)
    every = node.builder.known(np.arange(low, high + 1), x.dtype)
    table = _quantized(apply("sigmoid", _real(every, x_scale, x_zero)), scale, zero, x)
    return take(table, 0, x.shape, lambda i: as_expression(x[i], "int32") - low)


def _leaky_relu(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _quantized(leaky_relu(node, _real(x, x_scale, x_zero), alpha=alpha), scale, zero, x)


def _softmax(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    shares = over_rows(softmax)(
        dataclasses.replace(node, opset=opset), _real(x, x_scale, x_zero), axis=axis
    )
    return _quantized(shares, scale, zero, x)


def _where(
    node: Node,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Zero,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Zero,
    scale: Tensor,
    zero: Zero,
) -> Tensor:
    return _quantized(
        where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a
    )


def _concat(node: Node, scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    node.builder.require(
        len(triples) > 0 and len(triples) % 3 == 0, "each part needs a scale and a zero point"
    )
    parts = [_real(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return concat([_quantized(part, scale, zero, zero) for part in parts], axis)


def _global_average_pool(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero,
    *,
    channels_last: int = 0,
) -> Tensor:
    """The bytes are summed as integers, if those cannot overflow."""
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    count = math.prod(x.shape[axis] for axis in axes)
    if not isinstance(count, int) or not 0 < 255 * count <= MAX_INT32:
        return _quantized(mean(_real(x, x_scale, x_zero), axes), scale, zero, x)
    sums = total(cast(x, "int32"), axes)
    sums = sums - cast(x_zero, "int32") * count if x_zero else sums
    return _quantized(cast(sums, "float32") * (x_scale / count), scale, zero, x)


def _average_pool(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    real = _real(x, x_scale, x_zero)
    pooled = average_pool(
        node, move_axis(real, -1, 1) if channels_last else real, kernel_shape=kernel_shape,
        auto_pad=auto_pad, ceil_mode=ceil_mode, count_include_pad=count_include_pad,
        pads=pads, strides=strides,
    )  # fmt: skip
    return _quantized(move_axis(pooled, 1, -1) if channels_last else pooled, scale, zero, x)


def _gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Zero,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Zero,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = (transpose(x, (1, 0)) if flip else x for x, flip in ((a, transA), (b, transB)))
    sums, factor = matmul_integer(node, a, b, a_zero, b_zero), times(a_scale, alpha) * b_scale
    real = cast(sums + c if c else sums, "float32")
    return rounded(real * (factor / scale), zero, (zero or a).dtype) if scale else real * factor


def _matmul_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Tensor | None = None,
) -> Tensor:
    result = cast(matmul_integer(node, a, b, a_zero, b_zero), "float32") * (a_scale * b_scale)
    return result + bias if bias else result


def _dynamic_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Zero = None,
    bias: Tensor | None = None,
) -> Tensor:
    steps, a_scale, a_zero = dynamic_quantize(node, a)
    return _matmul_to_float(node, steps, b, a_scale, b_scale, a_zero, b_zero, bias)


def _attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Zero = None,
    weight_zero: Zero = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor | None]:
    projected = _matmul_to_float(node, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attend_projected(
        projected, mask, past, None, (), num_heads, scale, mask_filter_value, unidirectional
    )


def _embed_layer_normalization(
    node: Node, tokens: Tensor, segments: Tensor | None, *others: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """Three tables, the gain and the shift; the mask; then five scales and five zero points."""
    node.builder.require(len(others) == 16, "it lacks some of its inputs")
    parts = zip(others[:5], others[6:11], others[11:], strict=True)
    token_table, position_table, segment_table, gain, shift = (
        x and _real(x, s, z) for x, s, z in parts
    )
    return embed_layer_normalization(
        node,
        tokens,
        segments,
        token_table,
        position_table,
        segment_table,
        gain,
        shift,
        others[5],
        epsilon=epsilon,
    )[:2]


def _dynamic_lstm(
    node: Node,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    weight_scale: Tensor,
    weight_zero: Tensor,
    recurrence_scale: Tensor,
    recurrence_zero: Tensor,
    *,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    """Only the weights are quantized. onnxruntime also rounds the states, which is less exact."""

    def real(steps: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        scale, zero = (unsqueeze(flatten(p, 1), 2) for p in (scale, zero))
        return dequantized(Quantization(transpose(steps, (0, 2, 1)), scale, zero))

    return lstm(
        node, x, real(weights, weight_scale, weight_zero),
        real(recurrence, recurrence_scale, recurrence_zero),
        bias, lengths, initial_h, initial_c, peepholes, activation_alpha=activation_alpha,
        activation_beta=activation_beta, activations=activations, clip=clip, direction=direction,
        hidden_size=hidden_size, input_forget=input_forget,
    )  # fmt: skip


OPERATORS: dict[str, Converter] = {
    "DequantizeLinear": standard.dequantize,
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": in_float32(_matmul_to_float),
    "QAttention": in_float32(_attention),
    "QEmbedLayerNormalization": _embed_layer_normalization,
    "QGemm": _gemm,
    "QLinearAdd": _binary("add"),
    "QLinearAveragePool": _average_pool,
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": _global_average_pool,
    "QLinearLeakyRelu": _leaky_relu,
    "QLinearMul": _binary("multiply"),
    "QLinearSigmoid": _sigmoid,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": standard.quantize,
}
