"""The tensors that a decoder computes from positions and lengths alone, and then works with."""

from collections.abc import Sequence

import numpy as np

from frontends.generation.caching import POSITION, SOURCE_LENGTH, Caching
from frontends.generation.decoder import POSITIONAL_INPUTS
from frontends.graph.traversal import names_read


def positional_operands(caching: Caching, outputs: Sequence[str]) -> dict[str, str]:
    """What activations read that may depend on a position, each with one such activation."""
    observed, graph = caching.observed, caching.graph
    sources = ["input_ids", POSITION, SOURCE_LENGTH, *caching.states, *observed.activations]
    activations = graph.dependents(sources, outputs)
    lengths = [*POSITIONAL_INPUTS, *(observed.size_names[a] for a in observed.decoder.length_axes)]
    positional = graph.dependents(lengths, outputs) - activations
    return {
        name: node.output[0]
        for node in graph.nodes(outputs)
        if node.output[0] in activations
        for name in names_read(node)
        if name in positional
    }


def is_same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """A vectorized sine may round differently in the tail of an array."""
    if ours.shape != theirs.shape or ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    return np.allclose(
        ours, theirs, rtol=0, atol=8 * np.finfo(ours.dtype).eps * abs(theirs).max(initial=0)
    )
