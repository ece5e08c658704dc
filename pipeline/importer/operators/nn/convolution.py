"""Convolution."""

from collections.abc import Sequence

from tvm import relax

from pipeline.importer.node import Node, all_in_float32
from pipeline.importer.operators.nn.unfolding import unfolded_conv
from pipeline.importer.operators.nn.windows import (
    AutoPad,
    Ints,
    Window,
    sliding_windows,
)
from pipeline.importer.operators.tensor.slicing import padded
from pipeline.importer.tensors.elementwise import cast
from pipeline.importer.tensors.failures import Unsupported
from pipeline.importer.tensors.layout import (
    along,
    full,
    replaced,
    with_shape,
)
from pipeline.importer.tensors.sizes import is_static
from pipeline.importer.tensors.tensor import Tensor
from targets.tir.scalars import (
    equal,
)

_RELAX_OPERATORS = {1: relax.op.nn.conv1d, 2: relax.op.nn.conv2d, 3: relax.op.nn.conv3d}


def filter_taps(x: Tensor, weights: Tensor, kernel_shape: Ints) -> Ints:
    if x.rank - 2 not in _RELAX_OPERATORS:
        raise Unsupported(
            f"its input has {x.rank} dimensions, not 3 to 5", "Merge or add spatial axes."
        )
    x.builder.require(weights.rank == x.rank, "its weights and its input differ in rank")
    taps = tuple(weights.static(axis, "the filter's size") for axis in range(2, x.rank))
    x.builder.require(kernel_shape in ((), taps), "kernel_shape does not match its weights")
    return taps


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + along(bias, 1, x.rank)


def conv(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    builder = node.builder
    builder.require(x.dtype == weights.dtype, f"its inputs mix {x.dtype} and {weights.dtype}")
    x, windows = checked_windows(
        x, weights, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    unfolds = x.dtype in ("int16", "float64") and not builder.on_gpu and not x.is_empty
    if unfolds and not weights.is_empty:
        return biased(unfolded_conv(x, weights, windows, group), bias)
    if x.dtype == "int16":
        x, weights = cast(x, "int32"), cast(weights, "int32")
    if x.is_empty:
        shape = (x.shape[0], weights.shape[0], *(w.outputs for w in windows))
        return biased(full(builder, shape, 0, x.dtype), bias)
    before, after = [w.before for w in windows], [w.after for w in windows]
    if not is_static([*before, *after]):
        x, windows = padded(x, [0, 0, *before], [0, 0, *after]), [w.unpadded() for w in windows]
    return biased(convolved(x, weights, windows, group), bias)


def checked_windows(
    x: Tensor,
    weights: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> tuple[Tensor, list[Window]]:
    """The input, with as many channels as the weights expect, and the filters' windows on it."""
    builder, taps = x.builder, filter_taps(x, weights, kernel_shape)
    builder.require(
        group > 0 and equal(weights.shape[0] % group, 0),
        "its filters do not divide into its groups",
    )
    x = with_shape(x, replaced(x.shape, 1, weights.shape[1] * group), "the input")
    return x, sliding_windows(builder, x.shape[2:], taps, strides, dilations, pads, auto_pad)


def convolved(
    x: Tensor, weights: Tensor, windows: Sequence[Window], group: int, dtype: str | None = None
) -> Tensor:
    """The windows' padding is static. `dtype` is that of the sums, if it is not the input's."""
    call = _RELAX_OPERATORS[len(windows)](
        x.builder.value(x),
        x.builder.value(weights),
        strides=[w.stride for w in windows],
        padding=[*(w.before for w in windows), *(w.after for w in windows)],
        dilation=[w.dilation for w in windows],
        groups=group,
        out_dtype=dtype,
    )
    return x.builder.emit(call, dtype or x.dtype)


OPERATORS = all_in_float32({"Conv": conv})
