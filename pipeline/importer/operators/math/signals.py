"""Fourier transforms, and the mel filter bank."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.importer.node import Node, dtype_named, in_float32
from pipeline.importer.operators.math.reducing import around_axis
from pipeline.importer.operators.tensor.slicing import padded
from pipeline.importer.tensors.elementwise import apply, cast
from pipeline.importer.tensors.kernels import compute, integer, procedure, reduce
from pipeline.importer.tensors.layout import (
    arange,
    flatten,
    move_axis,
    narrow,
    reshape,
    stack,
    transpose,
    unsqueeze,
    with_shape,
)
from pipeline.importer.tensors.reductions import counted_from_front, matmul
from pipeline.importer.tensors.sizes import Size
from pipeline.importer.tensors.tensor import Builder, Tensor
from targets.tir.loops import loop
from targets.tir.procedures import Array, Index, parallel, snapshot
from targets.tir.scalars import Scalar, all_of, as_expression, equal, is_symbolic, larger, select

# Up to this length, a transform is one product with a constant matrix.
_MATRIX_LENGTH = 512


def _turns(builder: Builder, steps: Tensor, length: Size, sign: int, dtype: str) -> Tensor:
    """exp(sign * 2 pi i * steps / length) as [..., 2, 2] matrices: (real, imaginary) @ one."""
    angle = cast(steps % larger(length, 1), "float64") / length * (sign * 2 * math.pi)
    cos, sin = (cast(apply(name, angle), dtype) for name in ("cos", "sin"))
    return stack([stack([cos, sin], -1), stack([-sin, cos], -1)], -2)


def _transform(x: Tensor, count: Size, sign: int) -> Tensor:
    """The first `count` frequencies of [rows, length, 1 or 2], as [rows, count, 2]."""
    builder, (rows, length, parts) = x.builder, x.shape
    if not is_symbolic(length) and length <= _MATRIX_LENGTH:
        steps = unsqueeze(arange(builder, length), 1) * arange(builder, count)
        turns = narrow(_turns(builder, steps, length, sign, x.dtype), 2, 0, parts)
        return reshape(
            matmul(flatten(x, 1), flatten(transpose(turns, (0, 2, 1, 3)), 2)), (rows, count, 2)
        )
    table = _turns(builder, arange(builder, length), length, sign, x.dtype)
    short = (
        1
        if is_symbolic(length)
        else max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    )
    if short == 1:

        def term(index: Index, step: Index) -> Scalar:
            return (
                x[(index[0], *step)]
                * table[index[1] * step[0] % larger(length, 1), step[1], index[2]]
            )

        return reduce(builder, "dft", (rows, count, 2), (length, parts), term)
    # Cooley and Tukey: transform the columns, turn each element, then transform the rows.
    long = length // short
    columns = flatten(transpose(reshape(x, (rows, long, short, parts)), (0, 2, 1, 3)), 2, 3)
    inner = reshape(_transform(columns, long, sign), (rows, short, long, 2))

    def turned(row: Scalar, k: Scalar, n: Scalar, part: Scalar) -> Scalar:
        return (
            inner[row, n, k, 0] * table[n * k, 0, part]
            + inner[row, n, k, 1] * table[n * k, 1, part]
        )

    outer = _transform(
        flatten(compute(builder, "twiddle", (rows, long, short, 2), turned), 2, 3), short, sign
    )
    whole = flatten(transpose(reshape(outer, (rows, long, short, 2)), (0, 2, 1, 3)), 1, 3)
    return narrow(whole, 1, 0, count)


def _fitted(x: Tensor, length: Size) -> Tensor:
    """Cut, or padded with zeros."""
    return x.builder.relabel(
        padded(x, [0, 0, 0], [0, length - x.shape[1], 0]), (x.shape[0], length, x.shape[2])
    )


def _dft(
    node: Node,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    builder, parts = node.builder, x.static(-1, "whether it is complex")
    position = counted_from_front(
        x, (1 if node.opset < 20 else -2) if axis is None else integer(axis, "the axis")
    )
    builder.require(
        all_of(parts in (1, 2), position < x.rank - 1),
        "its last axis must hold the real and imaginary parts",
    )
    before, given, after = around_axis(x, position).shape
    after, to_real = builder.size(after // parts), bool(inverse and onesided)
    rows = flatten(move_axis(reshape(x, (before, given, after, parts)), 1, 2), 2, 3)
    length = (
        (2 * (given - 1) if to_real else given)
        if dft_length is None
        else integer(dft_length, "the length")
    )
    builder.require(length > 0, "its length is not positive")
    length = builder.size(length)
    count = builder.size(length // 2 + 1) if onesided and not inverse else length
    rows = _fitted(rows, length)
    if to_real:  # Each frequency also stands for its mirror image.
        doubled = unsqueeze(arange(builder, length), 1) * 2
        rows = rows * (
            cast(doubled <= length, x.dtype) + cast((doubled > 0) & (doubled < length), x.dtype)
        )
    result = _transform(rows, count, 1 if inverse else -1)
    result = narrow(result / length if inverse else result, 2, 0, 2 - to_real)
    shape = [select(equal(position, i), count, size) for i, size in enumerate(x.shape[:-1])]
    return reshape(
        move_axis(reshape(result, (before, after, count, 2 - to_real)), 2, 1), (*shape, 2 - to_real)
    )


def _stft(
    node: Node,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    builder, signal = node.builder, unsqueeze(signal, 2) if signal.rank == 2 else signal
    (batch, samples, _), parts = signal.shape, signal.static(2, "whether it is complex")
    step = integer(frame_step, "the step")
    length = (
        window.shape[0]
        if window
        else integer(frame_length, "the frame's length")
        if frame_length
        else samples
    )
    builder.require(
        all_of(step > 0, length > 0, length <= samples), "its frames do not fit the signal"
    )
    if window and frame_length:
        builder.require(
            equal(integer(frame_length, "the frame's length"), length),
            "its window is not a frame long",
        )
    length, count = builder.size(length), builder.size((samples - length) // larger(step, 1) + 1)
    frames = compute(
        builder,
        "frames",
        (batch, count, length, parts),
        lambda n, f, i, p: signal[n, f * step + i, p],
    )
    frames = frames * unsqueeze(with_shape(window, [length], "the window"), 1) if window else frames
    bins = builder.size(length // 2 + 1) if onesided else length
    return reshape(_transform(flatten(frames, 2, 3), bins, -1), (batch, count, bins, 2))


def _mel_weight_matrix(
    node: Node,
    bands: Tensor,
    dft_length: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    builder, count, length = (
        node.builder,
        integer(bands, "the number of bands"),
        integer(dft_length, "the length"),
    )
    builder.require(all_of(count >= 0, length >= 0), "a size is negative")
    count = builder.size(count)
    low, high = (apply("log1p", cast(edge, "float64") / 700) for edge in (lowest, highest))
    hertz = (
        apply("expm1", arange(builder, count + 2, "float64") * ((high - low) / (count + 2)) + low)
        * 700
    )
    dtype = "float64" if dtype_named(output_datatype) == "float64" else "float32"
    edges = cast(apply("floor", hertz * (length + 1) / cast(rate, "float64")), dtype)
    bins = builder.size(length // 2 + 1)

    @contextmanager
    def each(extent: Scalar) -> Iterator[Scalar]:
        """On a CPU, threads would take longer to share it than one takes to do it."""
        with (
            parallel(extent if builder.on_gpu else 1) as (own,),
            loop(1 if builder.on_gpu else extent) as i,
        ):
            yield own + i

    def write(result: Array) -> None:
        """Each band is a short triangle, and the rest is zero."""
        with each(bins) as row, loop(count) as band:
            result[row, band] = 0
        with each(count) as band:
            left, peak, right = (snapshot(edges[band + i]) for i in range(3))
            first, last = (as_expression(within_bins(edge), "int64") for edge in (left, right))
            with loop(last - first + 1) as step:
                at = snapshot(as_expression(first + step, dtype))
                rises = at < peak
                slope = select(rises, at - left, right - at) / select(
                    rises, peak - left, right - peak
                )
                result[first + step, band] = select(equal(at, peak), 1, select(slope > 0, slope, 0))

    def within_bins(edge: Scalar) -> Scalar:
        top = as_expression(bins - 1, dtype)
        return select(edge > 0, select(edge < top, edge, top), 0)

    (weights,) = procedure(builder, "mel_weights", [(dtype, (bins, count))], write)
    return cast(weights, dtype_named(output_datatype))


OPERATORS = {
    "DFT": in_float32(_dft),
    "MelWeightMatrix": _mel_weight_matrix,
    "STFT": in_float32(_stft),
}
