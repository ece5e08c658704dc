"""Transposed convolution, and Col2Im, which scatters windows in the same way."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.importer.node import Node, all_in_float32
from pipeline.importer.operators.nn.convolution import biased, conv, filter_taps
from pipeline.importer.operators.nn.windows import (
    AutoPad,
    Ints,
    Window,
    per_axis,
    sliding_windows,
    split_padding,
)
from pipeline.importer.operators.tensor.shapes import sizes_from
from pipeline.importer.operators.tensor.slicing import padded
from pipeline.importer.tensors.kernels import compute, integers, reduce
from pipeline.importer.tensors.layout import (
    flatten,
    move_axis,
    replaced,
    reshape,
    transpose,
    with_shape,
)
from pipeline.importer.tensors.reductions import matmul
from pipeline.importer.tensors.sizes import Size, product
from pipeline.importer.tensors.tensor import Tensor
from targets.tir.procedures import Index
from targets.tir.scalars import (
    Scalar,
    all_of,
    choose,
    equal,
    flat_index,
    guarded,
    is_symbolic,
    larger,
    within,
)

# With fewer channels, a matmul's result costs more to store than to compute.
_MIN_MATMUL_DEPTH = 4

# Convolves the input with these filters. Its keywords are the attributes of a Conv.
Convolve = Callable[..., Tensor]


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
    x, windows = transposed_windows(
        x, weights, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape,
        output_padding=output_padding, output_shape=output_shape, pads=pads, strides=strides,
    )  # fmt: skip
    # The phases pad the input with zeros, which would make NaN of an infinite weight.
    if weights.constant is None or not np.isfinite(weights.constant).all():
        return biased(_by_gathering(x, weights, windows, group), bias)

    def convolve(filters: np.ndarray, **attributes: Any) -> Tensor:
        return conv(node, x, node.builder.known(filters), **attributes)

    return by_phases(convolve, weights.constant, bias, windows, group)


def transposed_windows(
    x: Tensor,
    weights: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> tuple[Tensor, list[Window]]:
    """The input, with as many channels as the weights expect, and the windows on the result."""
    builder, taps = x.builder, filter_taps(x, weights, kernel_shape)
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
    return x, windows


def by_phases(
    convolve: Convolve,
    weights: np.ndarray,
    bias: Tensor | None,
    windows: Sequence[Window],
    group: int,
) -> Tensor:
    """The transposed convolution, made of plain ones."""
    if all(w.stride == 1 or (w.dilation == 1 and w.taps % w.stride == 0) for w in windows):
        return _by_equal_phases(convolve, weights, bias, windows, group)
    return biased(_by_unequal_phases(convolve, weights, windows, group), bias)


@dataclass(frozen=True)
class _Phase:
    """Along one axis, output `(q + delay) * stride + number` is a plain convolution's output q.

    That convolution has these `taps` of the filter.
    """

    number: int
    taps: tuple[int, ...]
    delay: int


def _phases(window: Window) -> list[_Phase]:
    phases = []
    for number in range(window.stride):
        taps = [t for t in range(window.taps) if t * window.dilation % window.stride == number]
        delay = taps[0] * window.dilation // window.stride if taps else 0
        phases.append(_Phase(number, tuple(taps), delay))
    return phases


def _convolved(
    convolve: Convolve,
    weights: np.ndarray,
    windows: Sequence[Window],
    group: int,
    phases: Sequence[Sequence[_Phase]],
) -> Tensor:
    """Its channels are [group, a phase for each axis, filter]. An axis's phases are equally long.

    So a phase's filters lie side by side, as they will in a channels-last result.
    """
    rank, channels = len(windows), weights.shape[0] // group
    weights = weights.reshape(group, channels, *weights.shape[1:])
    for axis, own in enumerate(phases):
        weights = np.take(weights, [phase.taps[::-1] for phase in own], 3 + 2 * axis)
    ordered = weights.transpose(0, *range(3, 3 + 2 * rank, 2), 2, 1, *range(4, 3 + 2 * rank, 2))
    taps = ordered.shape[-rank:]
    dilations = tuple(w.dilation // math.gcd(w.dilation, w.stride) for w in windows)
    pads = tuple((n - 1) * dilation for n, dilation in zip(taps, dilations, strict=True))
    filters = ordered.reshape(-1, channels, *taps)
    return convolve(filters, dilations=dilations, group=group, pads=pads * 2)


def _by_unequal_phases(
    convolve: Convolve, weights: np.ndarray, windows: Sequence[Window], group: int
) -> Tensor:
    """One convolution for each size of filter that the phases have, and then they are interleaved.

    Filling the short filters with zeros would multiply a NaN or an infinity that they never see.
    """
    phases, filters = [_phases(window) for window in windows], weights.shape[1]
    by_length = [
        [[p for p in own if len(p.taps) == n] for n in sorted({len(p.taps) for p in own} - {0})]
        for own in phases
    ]
    parts = [
        (chosen, _convolved(convolve, weights, windows, group, chosen))
        for chosen in itertools.product(*by_length)
    ]

    def element(image: Scalar, channel: Scalar, *positions: Scalar) -> Scalar:
        value: Scalar = 0
        for chosen, part in parts:
            block, at, is_here = channel // filters if group > 1 else 0, [], []
            for axis, (window, own) in enumerate(zip(windows, chosen, strict=True)):
                position = positions[axis] + window.before
                number = position % window.stride
                slots = [own.index(p) if p in own else -1 for p in phases[axis]]
                slot = _entry(slots, number)
                at.append(
                    position // window.stride - _entry([p.delay for p in phases[axis]], number)
                )
                block = block * len(own) + (slot if len(own) > 1 else 0)
                is_here += [slot >= 0, within(at[-1], part.shape[2 + axis])]
            own_channel = block * filters + (channel % filters if group > 1 else channel)
            value = guarded(all_of(*is_here), part[(image, own_channel, *at)], value)
        return value

    _, first = parts[0]
    shape = (first.shape[0], filters * group, *(w.size for w in windows))
    return compute(first.builder, "interleave", shape, element, first.dtype)


def _entry(table: list[int], position: Scalar) -> Scalar:
    return table[0] if len(set(table)) == 1 else choose(position, list(table))


def _by_equal_phases(
    convolve: Convolve,
    weights: np.ndarray,
    bias: Tensor | None,
    windows: Sequence[Window],
    group: int,
) -> Tensor:
    """One convolution computes every phase, and its kernel can interleave them as it writes."""
    rank, strides, filters = len(windows), [w.stride for w in windows], weights.shape[1]
    y = _convolved(convolve, weights, windows, group, [_phases(window) for window in windows])
    builder, batch, sizes = y.builder, y.shape[0], y.shape[2:]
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


def _by_matmul(x: Tensor, weights: Tensor, windows: Sequence[Window]) -> Tensor:
    """A matmul gives what each input adds through each tap, and each output then sums its own."""
    batch, filters, taps = x.shape[0], weights.shape[1], [w.taps for w in windows]
    pixels, sizes = move_axis(flatten(x, 1, 2), 1, 2), [w.size for w in windows]
    shares = matmul(pixels, flatten(move_axis(weights, 1, -1), 1))

    def term(index: Index, tap: Index) -> Scalar:
        contributes, at = _contributions(windows, index[1:-1], tap)
        column = flat_index(tap, taps) * filters + index[-1]
        return guarded(contributes, shares[index[0], flat_index(at, x.shape[2:]), column], 0)

    sums = reduce(x.builder, "conv_transpose", (batch, *sizes, filters), taps, term)
    return reshape(move_axis(flatten(sums, 1, x.rank - 1), 2, 1), (batch, filters, *sizes))


def _by_gathering(x: Tensor, weights: Tensor, windows: Sequence[Window], group: int) -> Tensor:
    channels, filters = weights.shape[0] // group, weights.shape[1]
    if group == 1 and x.builder.sizes.proves(channels >= _MIN_MATMUL_DEPTH):
        return _by_matmul(x, weights, windows)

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


OPERATORS = all_in_float32({"Col2Im": _col2im, "ConvTranspose": _conv_transpose})
