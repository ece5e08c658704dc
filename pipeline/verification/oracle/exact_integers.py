"""Keep onnxruntime's integer sums exact, so that it judges alike on every processor.

Without VNNI, x86 multiplies unsigned by signed bytes in pairs, whose sum saturates at 16 bits. With
unsigned weights onnxruntime takes a slower way, which does not. Adding 128 to the weights and to
their zero point changes nothing else.
"""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from frontends.graph.traversal import (
    all_graphs,
    element_types,
    model_nodes,
    unused_name,
    value_names,
)

# The positions of each factor that may be signed, with its zero point. Then those of the inputs
# that tell the activations' type, if the sums are exact where those are signed too.
_PRODUCTS: dict[str, tuple[list[tuple[int, int]], tuple[int, ...]]] = {
    "ConvInteger": ([(0, 2), (1, 3)], ()),
    "DynamicQuantizeLSTM": ([(1, 9), (2, 11)], ()),
    "DynamicQuantizeMatMul": ([(1, 3)], ()),
    "MatMulInteger": ([(1, 3)], (0, 2)),
    "MatMulIntegerToFloat": ([(1, 5)], (0, 4)),
    "QAttention": ([(1, 7)], (0, 6)),
    "QGemm": ([(3, 5)], (0, 2)),
    "QLinearConv": ([(3, 5)], (0, 2)),
    "QLinearMatMul": ([(3, 5)], (0, 2)),
}


def without_saturation(model: onnx.ModelProto) -> onnx.ModelProto:
    if not any(node.op_type in _PRODUCTS for node in model_nodes(model)):
        return model
    model = copy.deepcopy(model)
    types, taken = element_types(model), value_names(model.graph)
    for graph in reversed(list(all_graphs(model.graph))):
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            for weights, zero in _signed_factors(node, types):
                node.input.extend([""] * (zero + 1 - len(node.input)))
                for position in weights, zero:
                    node.input[position] = _unsigned(node.input[position], nodes, taken)
            nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def _signed_factors(node: onnx.NodeProto, types: dict[str, int]) -> list[tuple[int, int]]:
    factors, activations = _PRODUCTS.get(node.op_type, ([], ()))
    signed = {i for i, name in enumerate(node.input) if types.get(name) == TensorProto.INT8}
    return [pair for pair in factors if pair[0] in signed and signed.isdisjoint(activations)]


def _unsigned(name: str, nodes: list[onnx.NodeProto], taken: set[str]) -> str:
    """The int8 tensor plus 128, as uint8. One that is left out counts as zero."""

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        output = unused_name("unsigned", taken)
        nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    shifted = add("Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
    if name:
        shifted = add("Add", add("Cast", name, to=TensorProto.INT32), shifted)
    return add("Cast", shifted, to=TensorProto.UINT8)
