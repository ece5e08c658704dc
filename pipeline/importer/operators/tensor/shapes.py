"""Constants, shapes, and the operators that only rearrange."""

from typing import Any, Literal

import numpy as np

from pipeline.importer.node import Node, dtype_named
from pipeline.importer.tensors.elementwise import apply, cast, where
from pipeline.importer.tensors.failures import Contradiction, Unsupported
from pipeline.importer.tensors.kernels import compute, integer, integers, procedure
from pipeline.importer.tensors.layout import (
    along,
    arange,
    broadcast_shape,
    can_fold,
    checked_reshape,
    concat,
    expand,
    flatten,
    reshape,
    transpose,
)
from pipeline.importer.tensors.reductions import axis_flags
from pipeline.importer.tensors.sizes import (
    Size,
    is_static,
    product,
    without_common_factors,
)
from pipeline.importer.tensors.tensor import Tensor
from targets.ir.rounding import ceil_div
from targets.tir.loops import loop, when
from targets.tir.procedures import Array, parallel
from targets.tir.scalars import (
    all_of,
    any_of,
    choose,
    equal,
    is_float,
    is_symbolic,
    larger,
    negated,
    select,
    within,
)

# A larger one is quicker to compute than to copy.
_LARGEST_STORED_EYE = 1 << 16


def _constant(
    node: Node,
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    forms = {
        None: (value, sparse_value),
        "float32": (value_float, value_floats),
        "int64": (value_int, value_ints),
    }
    for dtype, candidates in forms.items():
        for given in candidates:
            if given is not None:
                return node.builder.known(np.asarray(given, dtype))
    raise Contradiction("it has no value")


def sizes_from(tensor: Tensor, role: str) -> list[Size]:
    sizes = integers(tensor, role)
    tensor.builder.require(all_of(*(size >= 0 for size in sizes)), f"{role} is negative")
    return [tensor.builder.size(size) for size in sizes]


def _constant_of_shape(node: Node, shape: Tensor, *, value: Any = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return expand(node.builder.known(fill), sizes_from(shape, "the shape"))


def _identity(node: Node, x: Tensor) -> Tensor:
    return x


def _shape(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return node.builder.known(x.shape[start:end])


def _size(node: Node, x: Tensor) -> Tensor:
    return node.builder.known(product(x.shape))


def _reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    """0 copies the input's size, and -1 takes what is left."""
    builder, sizes = node.builder, integers(shape, "the shape")
    for axis, size in enumerate([] if allowzero else sizes[: x.rank]):
        if not is_symbolic(size) or not builder.sizes.proves(size >= 0):
            sizes[axis] = select(equal(size, 0), x.shape[axis], size)
        elif not builder.sizes.same(size, x.shape[axis]):
            # Keeping the size as it is written keeps it comparable with the others.
            builder.require(any_of(size > 0, x.shape[axis] < 1), "an empty axis cannot be moved")
    is_open = [builder.sizes.decided(size < 0) for size in sizes]
    given = builder.shape(
        [select(flag, 1, size) for flag, size in zip(is_open, sizes, strict=True)]
    )
    if all(flag is False for flag in is_open):
        return checked_reshape(x, given)
    top, bottom = without_common_factors(x.shape, given)
    rest = builder.size(top // larger(bottom, 1))
    return checked_reshape(
        x, [select(flag, rest, size) for flag, size in zip(is_open, given, strict=True)]
    )


def _flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return flatten(x, axis if axis == x.rank else x.axis(axis))


def without_axes(x: Tensor, axes: list[Size]) -> Tensor:
    """Drop axes that the caller knows to have a size of 1."""
    flags = axis_flags(x, axes)
    if not any(map(is_symbolic, flags)):
        return reshape(x, [size for size, flag in zip(x.shape, flags, strict=True) if not flag])
    shape: list[Size] = [1] * (x.rank - len(axes))
    position: Size = 0
    for size, flag in zip(x.shape, flags, strict=True):
        shape = [
            select(all_of(negated(flag), equal(position, i)), size, s) for i, s in enumerate(shape)
        ]
        position = position + select(flag, 0, 1)
    return checked_reshape(x, shape)


def _squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    builder = node.builder
    if axes is not None and not axes.is_empty:
        named = integers(axes, "the axes")
    else:
        # The rank must be known, so a dynamic axis is kept or dropped for good.
        drops = any(map(is_symbolic, x.shape)) and not node.choose()
        builder.has_chosen |= any(map(is_symbolic, x.shape))
        named = [
            axis for axis, size in enumerate(x.shape) if (drops if is_symbolic(size) else size == 1)
        ]
        for size in filter(is_symbolic, [] if drops else x.shape):
            builder.require(
                negated(equal(size, 1)),
                "with no axes given, a size of 1 would change the rank; compile for that size",
            )
    for size, flag in zip(x.shape, axis_flags(x, named), strict=True):
        builder.require(
            any_of(negated(flag), equal(size, 1)), "it squeezes an axis whose size is not 1"
        )
    return without_axes(x, named)


def _unsqueeze(node: Node, x: Tensor, axes: Tensor) -> Tensor:
    named, shape = integers(axes, "the axes"), []
    position: Size = 0
    for flag in axis_flags(x, named, extra=len(named)):
        shape.append(select(flag, 1, choose(position, [*x.shape, *[1] * len(named)])))
        position = position + select(flag, 0, 1)
    node.builder.require(equal(position, x.rank), "an axis is given twice")
    return reshape(x, shape)


def _transpose(node: Node, x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return transpose(x, range(x.rank)[::-1] if perm is None else perm)


def _concat(node: Node, first: Tensor, *others: Tensor, axis: int) -> Tensor:
    return concat([first, *others], axis)


def _expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return expand(x, broadcast_shape(node.builder, [x.shape, sizes_from(shape, "the shape")]))


def _tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes_from(repeats, "the repeats")
    node.builder.require(len(counts) == x.rank, "it needs one repeat for each axis")
    shape = [product(pair) for pair in zip(counts, x.shape, strict=True)]
    if x.known is not None and can_fold([x], shape) and not any(map(is_symbolic, counts)):
        return node.builder.known(np.tile(x.known, counts), x.dtype)

    def element(*index: Size) -> Size:
        return x[
            tuple(
                i if count == 1 else i % larger(size, 1)
                for i, count, size in zip(index, counts, x.shape, strict=True)
            )
        ]

    return compute(node.builder, "tile", shape, element, x.dtype)


def _range(
    node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1] = 1
) -> Tensor:
    builder, dtype = node.builder, start.dtype
    if is_float(dtype):
        first, last, step = (reshape(cast(x, "float64"), ()) for x in (start, limit, delta))
        count = integer(cast(apply("ceil", (last - first) / step), "int64"), "the length")
    else:
        low, high, stride = (integer(x, "a bound") for x in (start, limit, delta))
        builder.require(negated(equal(stride, 0)), "its step is zero")
        distance = select(stride > 0, high - low, low - high)
        count = ceil_div(distance, larger(larger(stride, -stride), 1))
    wide = "int64" if not is_float(dtype) else "float64" if dtype == "float64" else "float32"
    first, step = (reshape(cast(x, wide), ()) for x in (start, delta))
    return cast(arange(builder, larger(count, 0), wide) * step + first, dtype)


def _diagonals(x: Tensor) -> Tensor:
    """Column minus row."""
    return arange(x.builder, x.shape[-1]) - along(arange(x.builder, x.shape[-2]), 0, 2)


def _eye_like(node: Node, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    kind = dtype_named(dtype) if dtype else x.dtype
    node.builder.require(x.rank == 2, "its input is not a matrix")
    if node.builder.on_gpu or not is_static(x.shape) or product(x.shape) <= _LARGEST_STORED_EYE:
        return cast(apply("equal", _diagonals(x), k), kind)

    def write(result: Array) -> None:
        with parallel(x.shape[0]) as (row,):
            with loop(x.shape[1]) as column:
                result[row, column] = 0
            with when(within(row + k, x.shape[1])):
                result[row, row + k] = 1

    return procedure(node.builder, "eye", [(kind, x.shape)], write)[0]


def _trilu(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    offset = 0 if k is None else reshape(k, ())
    return where(_diagonals(x) >= offset if upper else _diagonals(x) <= offset, x, 0)


def _depth_to_space(
    node: Node, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    batch, depth, height, width = _image_shape(x)
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    split, order = (
        ((*block, channels), (0, 3, 4, 1, 5, 2))
        if mode == "DCR"
        else ((channels, *block), (0, 1, 4, 2, 5, 3))
    )
    blocks = transpose(checked_reshape(x, (batch, *split, height, width)), order)
    return reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


def _space_to_depth(
    node: Node, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    batch, channels, height, width = _image_shape(x)
    rows, columns = height // blocksize, width // blocksize
    blocks = checked_reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(transpose(blocks, order), (batch, channels * blocksize**2, rows, columns))


def _image_shape(x: Tensor) -> tuple[Size, ...]:
    if x.rank != 4:
        raise Unsupported(
            f"its input has {x.rank} dimensions, not 4", "Reshape it to an image first."
        )
    return x.shape


OPERATORS = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Identity": _identity,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": _size,
    "SpaceToDepth": _space_to_depth,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
