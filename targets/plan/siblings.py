"""Merge layers that read the same tensor, such as an attention's Q, K and V, into one kernel."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tvm
from tvm import relax

from targets.graph.nodes import array_of
from targets.ir.strided import dense_strides
from targets.ir.terms import Shape
from targets.ir.views import CHANNEL, CHANNELS_LAST, View
from targets.plan.fusion import Fusion, Read, is_indexable
from targets.plan.packing import ComputedWeights, joined_filters


def sibling_groups(
    fusions: Sequence[Fusion], kind: Callable[[Fusion], Hashable]
) -> list[list[Fusion]]:
    """Group the layers of one `kind` that differ only in their filters and per-filter constants."""
    groups: dict[Hashable, list[Fusion]] = defaultdict(list)
    for fusion in fusions:
        shape = fusion.shape
        has_vectors = all(_per_filter(read, shape.filters) is not None for read in fusion.operands)
        can_join = shape.groups == 1 and not isinstance(fusion.weights, ComputedWeights)
        if can_join and has_vectors and strides_within(fusion, 2 * shape.filters):
            key = (
                fusion.source,
                dataclasses.replace(shape, filters=0),
                fusion.epilogue,
                fusion.blocks,
                kind(fusion),
            )
            groups[key].append(fusion)
    return [group for group in groups.values() if len(group) > 1 and _fits_together(group)]


def _fits_together(group: Sequence[Fusion]) -> bool:
    filters = sum(fusion.shape.filters for fusion in group)
    weights = (filters, *group[0].weights.shape[1:])
    return is_indexable(extents_of(group[0], filters)) and is_indexable(weights)


def _per_filter(read: Read, filters: int) -> np.ndarray | None:
    if not isinstance(read.value, tvm.ir.GenericConst):
        return None
    values = array_of(read.value)
    own = dense_strides(values.shape, tuple(range(values.ndim)))
    placement = read.view.placement([0 if d is None else own[d] for d in read.dimensions])
    return values.ravel() if values.size == filters and placement.stride(CHANNEL) == 1 else None


def extents_of(fusion: Fusion, filters: int) -> Shape:
    """The shape of the layer's channels-last result, if it had this many filters."""
    return fusion.shape.batch, *(window.outputs for window in fusion.shape.windows), filters


def strides_within(fusion: Fusion, filters: int) -> Shape | None:
    """The strides of the fusion's value inside such a result. None if strides cannot express it."""
    steps = dict(
        zip(CHANNELS_LAST, dense_strides(extents_of(fusion, filters), tuple(range(5))), strict=True)
    )
    return fusion.view.strides(steps)


def merged_fusion(group: Sequence[Fusion]) -> Fusion:
    """Its result is channels-last, with the members' filters side by side."""
    first, filters = group[0], sum(fusion.shape.filters for fusion in group)
    view = View.of(CHANNELS_LAST, extents_of(first, filters))
    operands = []
    for reads in zip(*(fusion.operands for fusion in group), strict=True):
        vector = np.concatenate([array_of(read.value).ravel() for read in reads])
        operands.append(Read(relax.const(vector), view, (None, None, None, None, 0)))
    return dataclasses.replace(
        first,
        nodes=tuple(node for fusion in group for node in fusion.nodes),
        shape=dataclasses.replace(first.shape, filters=filters),
        weights=joined_filters([fusion.weights for fusion in group]),
        view=view,
        operands=tuple(operands),
    )
