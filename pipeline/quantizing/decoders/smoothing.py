"""Move part of each outlying channel's size from a layer's inputs into its weights.

x W = (x / s) (s W). Kernels round x to 8 bits in blocks, where one large channel costs all the
others their precision. With 8-bit weights, that is most of the error.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from pipeline.quantizing.graphs.layers import Layer
from pipeline.quantizing.graphs.packed_weights import Packer
from pipeline.quantizing.graphs.writing import GraphWriter

# A few tokens have huge values in some channels, and must not cost the weights too much.
_MOST_FACTOR = 4


def smoothing_factors(
    graph: onnx.GraphProto, layers: Sequence[Layer], squares: Mapping[str, np.ndarray]
) -> dict[object, np.ndarray]:
    """By the key of a layer's weights. The layers that read one tensor get the same array."""
    # There, the division would be a kernel of its own.
    from_attention: set[str] = set()
    for node in graph.node:
        is_view = node.op_type in ("Reshape", "Transpose") and node.input[0] in from_attention
        if is_view or node.op_type == "Attention":
            from_attention.add(node.output[0])
    by_source = {
        name: np.clip((sums / middle) ** 0.25, 1 / _MOST_FACTOR, _MOST_FACTOR).astype(np.float32)
        for name, sums in squares.items()
        if name not in from_attention and np.isfinite(sums).all() and (middle := np.median(sums))
    }
    return {each.weights_key: by_source[each.source] for each in layers if each.source in by_source}


class SmoothingWriter:
    """Writes the layers of one graph. Those with 4 bits are left as they are."""

    def __init__(
        self, write: GraphWriter, packer: Packer, factors: Mapping[object, np.ndarray]
    ) -> None:
        self._write, self._packer, self._factors = write, packer, factors
        self._divided: dict[tuple[str, int], str] = {}

    def layer(self, layer: Layer, bits: int) -> str:
        write, factors = self._write, self._factors.get(layer.weights_key)
        if factors is None or bits != 8:
            return self._packer.write(write, layer, bits)

        def divided(name: str) -> str:
            if (key := (name, id(factors))) not in self._divided:
                inverse = write.constant(1 / factors, "smoothing", layer.dtype)
                self._divided[key] = write.add("Mul", name, inverse)
            return self._divided[key]

        node = copy.deepcopy(layer.node)
        scaled = dataclasses.replace(layer, node=node, weights=lambda: layer.weights() * factors)
        if layer.kind == "table":  # It is tied to a matmul.
            return divided(self._packer.write(write, scaled, bits))
        node.input[0] = divided(layer.source)
        return self._packer.write(write, scaled, bits)
