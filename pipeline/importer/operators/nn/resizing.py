"""Resize and Upsample, one axis at a time.

Each axis gets a table of source positions and of weights. With static sizes it is a constant.
Coordinates are computed in float32, as onnxruntime does, so that both round at the same pixel.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pipeline.importer.node import Node, in_float32
from pipeline.importer.operators.tensor.shapes import sizes_from
from pipeline.importer.tensors.elementwise import apply, cast, clip, where
from pipeline.importer.tensors.kernels import compute, integer, reduce
from pipeline.importer.tensors.layout import along, arange, pick, replaced, unsqueeze
from pipeline.importer.tensors.reductions import total
from pipeline.importer.tensors.sizes import Size
from pipeline.importer.tensors.tensor import Tensor
from targets.tir.procedures import Index
from targets.tir.scalars import Scalar, equal, integer_range, is_float, select

Mode = Literal["nearest", "linear", "cubic", "bilinear"]
Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@dataclass(frozen=True)
class _Axis:
    """`scale` is a float32 scalar."""

    index: int
    size: Size
    outputs: Size
    scale: Tensor

    def number(self, size: Size) -> Tensor:
        return cast(self.scale.builder.known(size), "float32")


def cubic_weights(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _source_coordinates(axis: _Axis, mode: Coordinates, region: tuple[Tensor, ...]) -> Tensor:
    output = arange(axis.scale.builder, axis.outputs, "float32")
    size, outputs = axis.number(axis.size), axis.number(axis.outputs)
    centered = (output + 0.5) / axis.scale - 0.5
    match mode:
        case "half_pixel":
            return centered
        case "half_pixel_symmetric":
            return (
                size / 2 * (1 - outputs / (axis.scale * size)) + (output + 0.5) / axis.scale - 0.5
            )
        case "pytorch_half_pixel":
            return where(outputs > 1, centered, 0)
        case "align_corners":
            return output * (size - 1) / apply("maximum", outputs - 1, 1)
        case "asymmetric":
            return output / axis.scale
        case "tf_half_pixel_for_nn":
            return (output + 0.5) / axis.scale
    start, end = region
    spread = start * (size - 1) + output * (end - start) * (size - 1) / (outputs - 1)
    return where(outputs > 1, spread, (start + end) * 0.5 * (size - 1))


def _positions(coordinates: Tensor, size: Size) -> Tensor:
    return clip(cast(coordinates, "int64"), 0, size - 1)


def _rounded(coordinates: Tensor, rounding: Rounding) -> Tensor:
    offset = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0.0)
    return apply(
        "ceil" if rounding in ("ceil", "round_prefer_floor") else "floor", coordinates + offset
    )


def _repeats(x: Tensor, axis: int, table: Tensor) -> int | None:
    """How often the table takes each element in turn, if a CPU can do that inside its vectors."""
    for count in (2, 4, 8) if table.constant is not None else ():
        is_whole = x.builder.sizes.same(table.shape[0], x.shape[axis] * count)
        if is_whole and np.array_equal(
            np.asarray(table.constant), np.arange(table.shape[0]) // count
        ):
            return count
    return None


def _looked_up(x: Tensor, tables: dict[int, Tensor]) -> Tensor:
    repeats = {} if x.builder.on_gpu else {axis: _repeats(x, axis, t) for axis, t in tables.items()}

    def position(axis: int, i: Scalar) -> Scalar:
        return i // count if (count := repeats.get(axis)) else tables[axis][i]

    def element(*index: Scalar) -> Scalar:
        return x[tuple(position(axis, i) if axis in tables else i for axis, i in enumerate(index))]

    shape = [tables[axis].shape[0] if axis in tables else size for axis, size in enumerate(x.shape)]
    return compute(x.builder, "resize", shape, element, x.dtype) if tables else x


def _filtered(
    x: Tensor,
    axis: _Axis,
    coordinates: Tensor,
    cubic_a: float | None,
    antialias: int,
    exclude_outside: int,
) -> Tensor:
    builder, reach = x.builder, 1 if cubic_a is None else 2
    squeeze: Any = apply("minimum", axis.scale, 1) if antialias else 1
    if antialias:  # The filter widens as the image shrinks.
        reach = builder.size(
            integer(
                cast(apply("ceil", reach / squeeze), "int64"), "the filter's reach", signed=False
            )
        )
    centers = unsqueeze(coordinates, 1)
    taps = apply("floor", centers) + cast(arange(builder, 2 * reach) - (reach - 1), "float32")
    distance = apply("abs", taps - centers) * squeeze
    weights = (
        apply("maximum", 1 - distance, 0) if cubic_a is None else cubic_weights(distance, cubic_a)
    )
    if exclude_outside:
        weights = where((taps >= 0) & (taps < axis.size), weights, 0)
    if exclude_outside or antialias:
        weights = weights / total(weights, [1])
    weights, positions = cast(weights, x.dtype), _positions(taps, axis.size)

    def term(index: Index, tap: Index) -> Scalar:
        at = (index[axis.index], *tap)
        return select(
            equal(weights[at], 0), 0, weights[at] * x[replaced(index, axis.index, positions[at])]
        )

    return reduce(builder, "resize", replaced(x.shape, axis.index, axis.outputs), [2 * reach], term)


def _axes_from_scales(x: Tensor, named: list[int], scales: Tensor) -> list[_Axis]:
    x.builder.require(equal(scales.shape[0], len(named)), "it needs one scale for each axis")
    axes = []
    for position, index in enumerate(named):
        scale, size = cast(pick(scales, 0, position), "float32"), x.shape[index]
        if scale.constant is not None and scale.constant.item().is_integer():
            outputs = size * int(scale.constant.item())
        else:
            outputs = integer(cast(scale * size, "int64"), "the new size", signed=False)
        x.builder.require(outputs >= 0, "a scale is negative")
        axes.append(_Axis(index, size, x.builder.size(outputs), scale))
    return axes


def _axes_from_sizes(x: Tensor, named: list[int], sizes: Tensor, policy: str) -> list[_Axis]:
    builder, wanted = x.builder, sizes_from(sizes, "the sizes")
    builder.require(len(wanted) == len(named), "it needs one size for each axis")
    scales = [
        builder.known(1, "float32")
        if builder.sizes.same(n, x.shape[i])
        else cast(builder.known(n), "float32") / x.shape[i]
        for i, n in zip(named, wanted, strict=True)
    ]
    if policy != "stretch":
        common = scales[0]
        for scale in scales:
            common = apply("minimum" if policy == "not_larger" else "maximum", common, scale)
        scales = [common] * len(named)
        wanted = [
            integer(cast(common * x.shape[i] + 0.5, "int64"), "the new size", signed=False)
            for i in named
        ]
    return [
        _Axis(i, x.shape[i], builder.size(n), s)
        for i, n, s in zip(named, wanted, scales, strict=True)
    ]


def _resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    builder, is_old = node.builder, node.opset < 11
    if is_old:
        scales, coordinate_transformation_mode = scales or roi, "asymmetric"
    named = [x.axis(axis) for axis in axes] or list(range(x.rank))
    if sizes is not None and not sizes.is_empty:
        resized = _axes_from_sizes(x, named, sizes, keep_aspect_ratio_policy)
    else:
        builder.require(scales is not None and scales.rank == 1, "it has neither scales nor sizes")
        assert scales is not None
        resized = _axes_from_scales(x, named, scales)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    builder.require(
        not crops or (roi is not None and equal(roi.shape[0], 2 * len(named))),
        "it has no region to crop",
    )
    result = x if mode == "nearest" or is_float(x.dtype) else cast(x, "float32")
    tables, outside = {}, []
    for position, axis in reversed(list(enumerate(resized))):
        if not crops and axis.scale.constant is not None and axis.scale.constant.item() == 1:
            continue
        builder.require(select(axis.outputs > 0, axis.size > 0, True), "its input is empty")
        region = (
            tuple(cast(pick(roi, 0, position + end), "float32") for end in (0, len(named)))
            if crops and roi
            else ()
        )
        coordinates = _source_coordinates(axis, coordinate_transformation_mode, region)
        if crops:
            outside.append(
                along((coordinates < 0) | (coordinates > axis.size - 1), axis.index, x.rank)
            )
        else:  # Also where the scale turns out to be 1 only in the run.
            coordinates = where(
                apply("equal", axis.scale, 1), arange(builder, axis.outputs, "float32"), coordinates
            )
        if mode != "nearest":
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            result = _filtered(result, axis, coordinates, cubic_a, antialias, exclude_outside)
        elif is_old:
            nearest = where(axis.scale < 1, _rounded(coordinates, "ceil"), coordinates)
            tables[axis.index] = _positions(nearest, axis.size)
        else:
            tables[axis.index] = _positions(_rounded(coordinates, nearest_mode), axis.size)
    result = _looked_up(result, tables)
    for is_outside in outside:
        result = where(is_outside, extrapolation_value, result)
    if result.dtype != x.dtype and (antialias or mode == "cubic"):
        result = clip(apply("round", result), *integer_range(x.dtype))
    return cast(result, x.dtype)


def _upsample(node: Node, x: Tensor, scales: Tensor, *, mode: Mode = "nearest") -> Tensor:
    rounding: Rounding = "floor"
    return _resize(
        node,
        x,
        None,
        scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode=rounding,
    )


OPERATORS = {"Resize": in_float32(_resize), "Upsample": in_float32(_upsample)}
