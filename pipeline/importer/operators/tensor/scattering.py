"""Writing by index. Updates that may meet are applied in order, so results are repeatable."""

import operator
from typing import Literal

import numpy as np

from pipeline.importer.algorithms.caches import written
from pipeline.importer.algorithms.scatter import Combine, scattered, unpooled
from pipeline.importer.node import Node, in_float32
from pipeline.importer.operators.tensor.indexing import checked_indices, require_inside
from pipeline.importer.operators.tensor.shapes import sizes_from
from pipeline.importer.tensors.kernels import compute
from pipeline.importer.tensors.layout import flatten, replaced, reshape, unsqueeze, with_shape
from pipeline.importer.tensors.sizes import Shape, is_static, product
from pipeline.importer.tensors.tensor import Tensor
from targets.tir.intrinsics import extreme
from targets.tir.scalars import Scalar, flat_index

Reduction = Literal["none", "add", "mul", "max", "min"]
_COMBINE: dict[str, Combine] = {
    "none": None,
    "add": operator.add,
    "mul": operator.mul,
    "max": lambda a, b: extreme("maximum", a, b),
    "min": lambda a, b: extreme("minimum", a, b),
}


def _scatter_elements(
    node: Node,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Tensor:
    require_inside(x, indices, axis := x.axis(axis))
    updates = with_shape(updates, indices.shape, "the updates")
    position = checked_indices(indices, [x.shape[axis]])

    def address(*index: Scalar) -> Scalar:
        return flat_index(replaced(index, axis, position(index)), x.shape)

    addresses = flatten(
        compute(x.builder, "addresses", indices.shape, address, "int64"), axis, axis + 1
    )
    source, updates = flatten(x), unsqueeze(flatten(updates, axis, axis + 1), 3)
    return reshape(
        scattered(source, source.shape[0], addresses, updates, _COMBINE[reduction]), x.shape
    )


def _scatter_nd(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    depth = indices.static(-1, "the length of an index")
    node.builder.require(depth <= x.rank, "an index is longer than the data's rank")
    updates = with_shape(updates, (*indices.shape[:-1], *x.shape[depth:]), "the updates")
    position = checked_indices(indices, x.shape[:depth] or [1])

    def address(*row: Scalar) -> Scalar:
        return flat_index([position((*row, column)) for column in range(depth)], x.shape[:depth])

    source, steps = flatten(x), product(indices.shape[:-1])
    addresses = compute(node.builder, "addresses", indices.shape[:-1], address, "int64")
    result = scattered(
        source,
        source.shape[0],
        reshape(addresses, (1, steps, 1)),
        reshape(updates, (1, steps, 1, product(x.shape[depth:]))),
        _COMBINE[reduction],
        _are_distinct(indices, x.shape[:depth]),
    )
    return reshape(result, x.shape)


def _are_distinct(indices: Tensor, sizes: Shape) -> bool:
    """Whether it is known that no two name the same place, as in an assignment to a slice."""
    if indices.constant is None or indices.is_empty or not is_static(sizes):
        return False
    places = np.ravel_multi_index(tuple(indices.constant.reshape(-1, len(sizes)).T), sizes, "wrap")
    return len(np.unique(places)) == len(places)


def _max_unpool(
    node: Node,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: tuple[int, ...],
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:
    rank = len(kernel_shape)
    pads, strides = pads or (0,) * 2 * rank, strides or (1,) * rank
    sizes = [
        (x.shape[2 + i] - 1) * strides[i] - pads[i] - pads[rank + i] + kernel_shape[i]
        for i in range(rank)
    ]
    shape = (
        node.builder.shape([*x.shape[:2], *sizes])
        if output_shape is None
        else sizes_from(output_shape, "the shape")
    )
    size = node.builder.size(product(shape))
    places = flatten(with_shape(indices, x.shape, "the indices"))
    position = checked_indices(places, [size])
    return reshape(unpooled(flatten(x), lambda step: position((step,)), size), shape)


def _tensor_scatter(
    node: Node,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    return written(cache, update, starts, axis, circular=mode == "circular")


OPERATORS = {
    "MaxUnpool": _max_unpool,
    "Scatter": _scatter_elements,
    "ScatterElements": in_float32(_scatter_elements),
    "ScatterND": in_float32(_scatter_nd),
    "TensorScatter": _tensor_scatter,
}
