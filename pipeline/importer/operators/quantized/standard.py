"""ONNX's own quantized operators: the QDQ pair, and the QLinear and integer forms."""

from typing import Any, Literal

from pipeline.importer.node import Node, dtype_named
from pipeline.importer.operators.nn.convolution import biased, checked_windows, conv
from pipeline.importer.operators.nn.windows import AutoPad, Ints
from pipeline.importer.operators.quantized.layers import integer_conv, integer_matmul, suits_kernels
from pipeline.importer.tensors.elementwise import apply, cast, where, widened
from pipeline.importer.tensors.layout import along, reshape, unsqueeze
from pipeline.importer.tensors.quantized import (
    centered,
    dequantized,
    for_each_element,
    quantized,
    rounded,
    unless_zero,
)
from pipeline.importer.tensors.reductions import largest, smallest
from pipeline.importer.tensors.sizes import alike
from pipeline.importer.tensors.tensor import Quantization, Tensor


def _is_single(parameter: Tensor) -> bool:
    return alike(parameter.shape, [1] * parameter.rank)


def _placed(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, with no axes, or else with those of `x`."""
    if _is_single(parameter):
        return reshape(parameter, ())
    axis = x.axis(axis)
    if not block_size:
        vector = along(parameter, axis, x.rank)
        return reshape(vector, (*[1] * axis, *vector.shape))
    x.builder.require(parameter.rank == x.rank, "its scale and its input differ in rank")
    x.builder.require(parameter.shape[axis] * block_size >= x.shape[axis], "it has too few blocks")
    return parameter


def _has_blocks(scale: Tensor, axis: int, block_size: int) -> bool:
    """One block along the axis is no different from broadcasting."""
    return bool(block_size and scale.rank) and not alike([scale.shape[axis]], [1])


def quantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero else dtype_named(output_dtype) if output_dtype else "uint8"

    def spread(parameter: Tensor) -> Tensor:
        parameter = _placed(parameter, x, axis, block_size)
        if not _has_blocks(parameter, axis, block_size):
            return parameter
        return for_each_element(parameter, x.axis(axis), block_size, x.shape[axis])

    return quantized(
        cast(x, "float32"), spread(cast(scale, "float32")), zero and spread(zero), dtype
    )


def dequantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = _placed(cast(scale, "float32"), x, axis, block_size)
    zero = unless_zero(zero and _placed(zero, x, axis, block_size))
    blocks = (x.axis(axis), block_size) if _has_blocks(steps, axis, block_size) else ()
    dtype = dtype_named(output_dtype) if output_dtype else scale.dtype
    return dequantized(Quantization(x, steps, zero, *blocks), dtype)


def dynamic_quantize(node: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = reshape(apply("minimum", smallest(x, range(x.rank)), 0), ())
    high = reshape(apply("maximum", largest(x, range(x.rank)), 0), ())
    scale = where(high > low, (high - low) / 255, 1)
    zero = rounded(-low / scale, None, "uint8")
    return rounded(x / scale, zero, "uint8"), scale, zero


def for_rows(parameter: Tensor) -> Tensor:
    return unsqueeze(parameter, 1) if parameter.rank == 1 and parameter.shape[0] != 1 else parameter


def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero, b_zero = (z and (reshape(z, ()) if _is_single(z) else z) for z in (a_zero, b_zero))
    return integer_matmul(a, b, a_zero and for_rows(a_zero), b_zero)


def _qlinear_matmul(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    factor = for_rows(widened(a_scale)) * widened(b_scale) / widened(scale)
    return rounded(
        cast(matmul_integer(node, a, b, a_zero, b_zero), "float32") * factor, zero, zero.dtype
    )


def _conv_integer(
    node: Node,
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    attributes: dict[str, Any] = {
        "auto_pad": auto_pad, "dilations": dilations, "group": group,
        "kernel_shape": kernel_shape, "pads": pads, "strides": strides,
    }  # fmt: skip
    x_zero, weight_zero = (
        x_zero and _placed(x_zero, x, 1),
        weight_zero and _placed(weight_zero, weights, 0),
    )
    if suits_kernels(x, weights, weight_zero) and not (x_zero and x_zero.rank):
        x, windows = checked_windows(x, weights, **attributes)
        return integer_conv(x, weights, x_zero, weight_zero, windows, group)
    dtype = "int32" if node.builder.on_gpu else "int16"
    return conv(
        node, centered(x, x_zero, dtype), centered(weights, weight_zero, dtype), **attributes
    )


def _qlinear_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    sums = _conv_integer(
        node, x, weights, x_zero, weight_zero,
        auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape,
        pads=pads, strides=strides,
    )  # fmt: skip
    factor = _placed(x_scale * weight_scale / scale, sums, 1)
    return rounded(cast(biased(sums, bias), "float32") * factor, zero, zero.dtype)


OPERATORS = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "MatMulInteger": matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": quantize,
}
