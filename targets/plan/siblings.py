"""Merge layers that read the same tensor, such as an attention's Q, K and V, into one kernel."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tvm
from tvm import relax

from targets.graph.nodes import array_of
from targets.ir.indexing import product, size_hint
from targets.ir.strided import dense_strides
from targets.ir.terms import Shape, Symbol
from targets.ir.views import CHANNEL, CHANNELS_LAST, Placement, View
from targets.plan.fusion import Fusion, Read, is_indexable
from targets.plan.packing import ComputedWeights, joined_filters

# More large layers than this, such as the keys and values of every cross-attention, stay apart.
# They would gain nothing, and all their results would be in memory at once.
MOST_LARGE_SIBLINGS, LARGE_ELEMENTS = 4, 1 << 22


def sibling_groups(
    fusions: Sequence[Fusion], kind: Callable[[Fusion], Hashable]
) -> list[list[Fusion]]:
    """Group the layers of one `kind` that differ only in their filters and per-filter constants."""
    groups: dict[Hashable, list[Fusion]] = defaultdict(list)
    for fusion in fusions:
        shape = fusion.shape
        can_join = shape.groups == 1 and not isinstance(fusion.weights, ComputedWeights)
        # An int8 layer may also read what is the same for all its filters, such as a row's scale.
        others = tuple(
            (position, read.value, _placement(read))
            for position, read in enumerate(fusion.operands)
            if _per_filter(read, shape.filters) is None
        )
        can_share = fusion.is_int8 and all(place.stride(CHANNEL) == 0 for _, _, place in others)
        if can_join and (can_share or not others) and strides_within(fusion, 2 * shape.filters):
            layer = fusion.source, fusion.source_zero, dataclasses.replace(shape, filters=0)
            groups[layer, fusion.epilogue, others, fusion.blocks, kind(fusion)].append(fusion)
    return [group for group in groups.values() if len(group) > 1 and _fits_together(group)]


def _fits_together(group: Sequence[Fusion]) -> bool:
    filters = sum(fusion.shape.filters for fusion in group)
    weights = (filters, *group[0].weights.shape[1:])
    result = extents_of(group[0], filters)
    is_hoard = len(group) > MOST_LARGE_SIBLINGS and size_hint(product(result)) > LARGE_ELEMENTS
    return not is_hoard and is_indexable(result) and is_indexable(weights)


def _placement(read: Read) -> Placement:
    """Without the channels, if it does not vary along them. A stride stands for a dimension."""
    steps = [0 if d is None else Symbol(-1 - d, 1) for d in read.dimensions]
    axes = read.view.placement(steps).axes
    return Placement(tuple(tuple(pair for pair in axis if pair[1] != 0) for axis in axes))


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
        if _per_filter(reads[0], first.shape.filters) is None:
            operands.append(reads[0])
            continue
        vector = np.concatenate([array_of(read.value).ravel() for read in reads])
        operands.append(Read(relax.const(vector), view, (None, None, None, None, 0)))
    return dataclasses.replace(
        first,
        nodes=tuple(node for fusion in group for node in fusion.nodes),
        shape=dataclasses.replace(first.shape, filters=filters),
        weights=joined_filters([fusion.weights for fusion in group]),
        view=view,
        inlined=tuple(var for fusion in group for var in fusion.inlined),
        operands=tuple(operands),
    )
