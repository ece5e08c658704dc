"""Convolution and its transpose."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from pipeline.importer.node import Node, all_in_float32
from pipeline.importer.operators.shapes import sizes_from
from pipeline.importer.operators.slicing import padded
from pipeline.importer.operators.windows import (
    AutoPad,
    Ints,
    Window,
    per_axis,
    sliding_windows,
    split_padding,
)
from pipeline.importer.tensors.failures import Unsupported
from pipeline.importer.tensors.kernels import Index, integers, reduce
from pipeline.importer.tensors.layout import (
    along,
    full,
    replaced,
    reshape,
    transpose,
    with_shape,
)
from pipeline.importer.tensors.scalars import (
    Scalar,
    all_of,
    equal,
    flat_index,
    guarded,
    is_symbolic,
    larger,
    within,
)
from pipeline.importer.tensors.sizes import Size, is_static, product
from pipeline.importer.tensors.tensor import Tensor

_RELAX_OPERATORS = {1: relax.op.nn.conv1d, 2: relax.op.nn.conv2d, 3: relax.op.nn.conv3d}


def _taps(x: Tensor, weights: Tensor, kernel_shape: Ints) -> Ints:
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
    builder, taps = node.builder, _taps(x, weights, kernel_shape)
    builder.require(
        group > 0 and equal(weights.shape[0] % group, 0),
        "its filters do not divide into its groups",
    )
    builder.require(x.dtype == weights.dtype, f"its inputs mix {x.dtype} and {weights.dtype}")
    x = with_shape(x, replaced(x.shape, 1, weights.shape[1] * group), "the input")
    windows = sliding_windows(builder, x.shape[2:], taps, strides, dilations, pads, auto_pad)
    if x.is_empty:
        return biased(
            full(
                builder, (x.shape[0], weights.shape[0], *(w.outputs for w in windows)), 0, x.dtype
            ),
            bias,
        )
    before, after = [w.before for w in windows], [w.after for w in windows]
    if not is_static([*before, *after]):
        x, before, after = (
            padded(x, [0, 0, *before], [0, 0, *after]),
            [0] * len(taps),
            [0] * len(taps),
        )
    call = _RELAX_OPERATORS[len(taps)](
        builder.value(x),
        builder.value(weights),
        strides=[w.stride for w in windows],
        padding=[*before, *after],
        dilation=[w.dilation for w in windows],
        groups=group,
    )
    return biased(builder.emit(call, x.dtype), bias)


def _conv_transpose(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    builder, taps = node.builder, _taps(x, weights, kernel_shape)
    rank, windows = len(taps), []
    builder.require(
        group > 0 and equal(weights.shape[0] % group, 0),
        "its channels do not divide into its groups",
    )
    x = with_shape(x, replaced(x.shape, 1, weights.shape[0]), "the input")
    strides, dilations = (
        per_axis(builder, strides, rank, 1, "strides"),
        per_axis(builder, dilations, rank, 1, "dilations"),
    )
    pads = per_axis(builder, () if auto_pad == "VALID" else pads, 2 * rank, 0, "pads")
    extra = per_axis(builder, output_padding, rank, 0, "output paddings")
    for axis, size in enumerate(x.shape[2:]):
        whole = (size - 1) * strides[axis] + (taps[axis] - 1) * dilations[axis] + 1 + extra[axis]
        before, after = pads[axis], pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else size * strides[axis]
            before, after = split_padding(
                builder.sizes.simplified(larger(whole - wanted, 0)), auto_pad
            )
        length = output_shape[axis - rank] if output_shape else whole - before - after
        builder.require(length > 0, "its padding leaves no output")
        # The window of the convolution that this one transposes.
        windows.append(
            Window(
                builder.size(length),
                size,
                taps[axis],
                strides[axis],
                dilations[axis],
                before,
                after,
            )
        )
    if weights.constant is not None:
        return _by_phases(node, x, weights.constant, bias, windows, group)
    return biased(_by_gathering(x, weights, windows, group), bias)


def _by_phases(
    node: Node,
    x: Tensor,
    weights: np.ndarray,
    bias: Tensor | None,
    windows: Sequence[Window],
    group: int,
) -> Tensor:
    """Output q * stride + r is a plain convolution at q, with every stride-th tap from r on."""
    builder, rank, strides = node.builder, len(windows), [w.stride for w in windows]
    channels, filters = weights.shape[0] // group, weights.shape[1]
    taps = [(w.taps - 1) * w.dilation // w.stride + 1 for w in windows]
    # Zeros fill the gaps of a dilation, and make up whole strides.
    spread = np.zeros((*weights.shape[:2], *np.multiply(taps, strides)), weights.dtype)
    spread[
        (slice(None), slice(None), *(slice(0, w.taps * w.dilation, w.dilation) for w in windows))
    ] = weights
    split = spread.reshape(group, channels, filters, *np.ravel([taps, strides], order="F"))
    # A phase's filters lie side by side, as they will in a channels-last result.
    phases = split.transpose(0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2))
    flipped = np.flip(phases.reshape(-1, channels, *taps), tuple(range(2, 2 + rank)))
    y = conv(node, x, builder.known(flipped), group=group, pads=tuple(n - 1 for n in taps) * 2)
    batch, sizes = y.shape[0], y.shape[2:]
    blocks = reshape(y, (batch, group, *strides, filters, *sizes))
    mixed = transpose(
        blocks, (0, 1, 2 + rank, *(a for i in range(rank) for a in (3 + rank + i, 2 + i)))
    )
    whole = reshape(
        mixed, (batch, group * filters, *(n * s for n, s in zip(sizes, strides, strict=True)))
    )
    before = [0, 0, *(-w.before for w in windows)]
    after = [
        0,
        0,
        *(
            builder.sizes.simplified(w.size + w.before - n)
            for w, n in zip(windows, whole.shape[2:], strict=True)
        ),
    ]
    if all(builder.sizes.proves(amount <= 0) for amount in after):  # The kernel can add the bias.
        return padded(biased(whole, bias), before, after)
    return biased(padded(whole, before, after), bias)


def _contributions(
    windows: Sequence[Window], positions: Index, taps: Index
) -> tuple[Scalar, Index]:
    """Whether a window has these taps at these positions, and which one."""
    starts = [
        p + w.before - tap * w.dilation for w, p, tap in zip(windows, positions, taps, strict=True)
    ]
    hits = (
        all_of(equal(s % w.stride, 0), within(s // w.stride, w.outputs))
        for s, w in zip(starts, windows, strict=True)
    )
    return all_of(*hits), tuple(s // w.stride for s, w in zip(starts, windows, strict=True))


def _by_gathering(x: Tensor, weights: Tensor, windows: Sequence[Window], group: int) -> Tensor:
    channels, filters = weights.shape[0] // group, weights.shape[1]

    def term(index: Index, step: Index) -> Scalar:
        taps, channel = step[:-1], index[1] // filters * channels + step[-1]
        contributes, at = _contributions(windows, index[2:], taps)
        return guarded(
            contributes,
            x[(index[0], channel, *at)] * weights[(channel, index[1] % filters, *taps)],
            0,
        )

    shape = (x.shape[0], filters * group, *(w.size for w in windows))
    return reduce(x.builder, "conv_transpose", shape, [*(w.taps for w in windows), channels], term)


def _col2im(
    node: Node,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    builder, sizes, block = (
        node.builder,
        sizes_from(image_shape, "the image's shape"),
        integers(block_shape, "the block"),
    )
    builder.require(all_of(*(size > 0 for size in block)), "its block is empty")
    taps: list[Size] = [builder.size(size) if is_symbolic(size) else size for size in block]
    windows = sliding_windows(builder, sizes, taps, strides, dilations, pads)
    counts, area = [w.outputs for w in windows], product(taps)
    channels = builder.size(x.shape[1] // larger(area, 1))
    x = with_shape(x, (x.shape[0], channels * area, product(counts)), "the input")

    def term(index: Index, step: Index) -> Scalar:
        contributes, at = _contributions(windows, index[2:], step)
        return guarded(
            contributes,
            x[index[0], index[1] * area + flat_index(step, taps), flat_index(at, counts)],
            0,
        )

    return reduce(builder, "col2im", (x.shape[0], channels, *sizes), taps, term)


OPERATORS = all_in_float32({"Col2Im": _col2im, "Conv": conv, "ConvTranspose": _conv_transpose})
