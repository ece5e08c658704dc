"""ONNX's own quantized operators: the QDQ pair, and the QLinear and integer forms."""

from typing import Any, Literal

from tvm import tirx

from pipeline.importer.node import Node, dtype_named
from pipeline.importer.operators.nn.convolution import biased, checked_windows, conv
from pipeline.importer.operators.nn.windows import AutoPad, Ints
from pipeline.importer.operators.quantized.layers import integer_conv, integer_matmul, suits_kernels
from pipeline.importer.tensors.elementwise import cast, widened
from pipeline.importer.tensors.kernels import compute, reduce
from pipeline.importer.tensors.layout import along, reshape, unsqueeze
from pipeline.importer.tensors.quantized import (
    centered,
    dequantized,
    for_each_element,
    quantized,
    rounded,
    unless_zero,
)
from pipeline.importer.tensors.sizes import alike
from pipeline.importer.tensors.tensor import Quantization, Tensor
from targets.tir.intrinsics import opaque
from targets.tir.procedures import Index
from targets.tir.scalars import Scalar, as_expression, equal, larger, select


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


def _reaches(x: Tensor) -> tuple[Tensor, Tensor]:
    """How far the values go above zero and below it. Threads share the rows.

    As integers, positive floats are in order, and NaN is above them all.
    """
    builder, across = x.builder, {1, x.rank - 1} if x.rank > 3 else {x.rank - 1}
    rows = [1 if axis in across else size for axis, size in enumerate(x.shape)]
    extents = [size if axis in across else 1 for axis, size in enumerate(x.shape)]

    def key(index: Index, step: Index) -> Scalar:
        *row, side = index
        value = x[tuple(step[axis] if axis in across else i for axis, i in enumerate(row))]
        return tirx.reinterpret("int32", value) ^ (as_expression(side, "int32") << 31)

    by_row = reduce(builder, "reaches", (*rows, 2), extents, key, "max")

    def reach(side: int) -> Tensor:
        bits = reduce(builder, "reach", (), rows, lambda _, row: by_row[(*row, side)], "max")
        return compute(
            builder, "reach", (), lambda: tirx.reinterpret("float32", larger(bits[()], 0))
        )

    return reach(0), reach(1)


def dynamic_quantize(node: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A NaN makes the scale NaN, so that it is not lost."""
    node.builder.require(x.dtype == "float32", f"it takes float32, not {x.dtype}")
    above, below = _reaches(x)

    def step() -> Scalar:
        span = above[()] + below[()]
        return select(opaque(equal(opaque(span), 0)), 1.0, span / 255)

    scale = compute(node.builder, "scale", (), step)
    zero = rounded(below / scale, None, "uint8")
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
