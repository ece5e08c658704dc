"""Whether int8 makes layers faster, from their shapes and their neighbours.

Times are counted in float multiply-adds. They were measured with AVX2, where int8 gains least.
"""

import math
from collections.abc import Sequence

import onnx

from frontends.graph.traversal import names_read
from pipeline.quantizing.graphs.layers import Layer, attribute

# What int8 saves on each product, in a dense layer and in a depthwise one.
_SAVED, _SAVED_IN_DEPTHWISE = 0.45, 0.2
# What it takes to store a scaled sum as a float, and to quantize a value in a pass of its own.
_FLOAT_RESULT, _PASS = 10, 25
# With fewer channels or filters in a group, most of an integer instruction multiplies padding.
_SMALLEST_GROUP = 8
_LAYERS = ("Conv", "Gemm", "MatMul")
# A layer's kernel does these after its sums, or they work on 8 bits, so they add no pass.
_FUSED = frozenset({
    "Add", "BatchNormalization", "Cast", "Clip", "Concat", "Div", "Erf", "Gelu", "HardSigmoid",
    "HardSwish", "Identity", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Pad", "Relu", "Sigmoid",
    "Sub", "Tanh",
})  # fmt: skip


class Speeds:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._after_a_layer: set[str] = set()
        self._before_a_layer: set[str] = set()
        for node in graph.node:
            is_fused = node.op_type in _FUSED and self._after_a_layer.intersection(names_read(node))
            if is_fused or node.op_type in _LAYERS:
                self._after_a_layer.update(node.output)
        for node in reversed(graph.node):
            if node.op_type in _LAYERS:
                self._before_a_layer.add(node.input[0])
            elif node.op_type in _FUSED and self._before_a_layer.intersection(node.output):
                self._before_a_layer.update(node.input)

    def gains(self, layers: Sequence[Layer], per_row: bool) -> bool:
        """`layers` read the same tensor. A scale for each row always takes a pass."""
        if layers[0].kind == "table":
            return True
        needs_pass = per_row or layers[0].source not in self._after_a_layer
        return sum(map(self._saved, layers)) > (_PASS if needs_pass else 0)

    def _saved(self, layer: Layer) -> float:
        """For each value that it reads."""
        filters, channels = layer.shape[0], layer.shape[1]
        if layer.is_depthwise:
            saved = _SAVED_IN_DEPTHWISE
        else:
            is_padded = (
                layer.groups > 1 and min(channels, filters // layer.groups) < _SMALLEST_GROUP
            )
            saved = -_SAVED if is_padded else _SAVED
        finishing = 0 if layer.result in self._before_a_layer else _FLOAT_RESULT
        values = layer.channels * math.prod(attribute(layer.node, "strides", ()))
        return (saved * layer.size - finishing * filters) / values
