"""Which layers int8 would slow, from their shapes and their neighbours."""

import math
from collections.abc import Collection

import onnx

from frontends.graph.traversal import names_read
from pipeline.quantizing.graphs.layers import Layer, attribute

# With fewer channels or filters in a group, most of an integer instruction multiplies padding.
_FEWEST_CHANNELS, _FEWEST_FILTERS = 8, 8
# Quantizing a value in a pass of its own takes about as long as int8 saves on this many products.
_PRODUCTS_FOR_A_PASS = 32
# A layer's kernel does these after its sums, so no pass lies between it and the next layer.
_FUSED = frozenset({
    "Add", "BatchNormalization", "Cast", "Clip", "Concat", "Div", "Erf", "Gelu", "HardSigmoid",
    "HardSwish", "Identity", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Pad", "Relu", "Sigmoid",
    "Sub", "Tanh",
})  # fmt: skip


def slowed_layers(graph: onnx.GraphProto, layers: Collection[Layer]) -> set[Layer]:
    """Those of `layers` that are quicker in floats, if the others become int8."""
    slowed = {layer for layer in layers if _is_narrow(layer)}
    after_a_layer = _following_layers(graph)
    products: dict[str, float] = {}
    for layer in (each for each in layers if each not in slowed):
        products[layer.source] = products.get(layer.source, 0) + _products_per_input(layer)
    for layer in layers:
        is_fused = layer.kind == "table" or layer.source in after_a_layer
        if not is_fused and products.get(layer.source, 0) < _PRODUCTS_FOR_A_PASS:
            slowed.add(layer)
    return slowed


def _is_narrow(layer: Layer) -> bool:
    if layer.kind == "table" or layer.is_depthwise:
        return False
    return layer.shape[1] < _FEWEST_CHANNELS or layer.shape[0] // layer.groups < _FEWEST_FILTERS


def _products_per_input(layer: Layer) -> float:
    return layer.size / layer.channels / math.prod(attribute(layer.node, "strides", ()))


def _following_layers(graph: onnx.GraphProto) -> set[str]:
    """The tensors that the kernel of a convolution or a matmul may write."""
    found: set[str] = set()
    for node in graph.node:
        is_layer = node.op_type in ("Conv", "Gemm", "MatMul")
        if is_layer or (node.op_type in _FUSED and found.intersection(names_read(node))):
            found.update(node.output)
    return found
