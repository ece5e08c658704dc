"""How far a quantized model's outputs may move when a value near a step rounds the other way.

Two right implementations differ in the last bits of a float, so now and then they round it to
different integers, and later layers spread that step. The reference measures this on itself: it is
run again with every value moved slightly up, and then down, just before it is rounded.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frontends.traversal import all_graphs, model_nodes, unused_name, value_names

# A fifth of what verification allows a float32 result.
_NUDGE = 2e-5
# The position of the scale that an operator divides by before it rounds.
_OUTPUT_SCALES = {
    "QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6, "QLinearAdd": 6, "QLinearMul": 6,
    "QLinearSigmoid": 3, "QLinearLeakyRelu": 3, "QLinearSoftmax": 3, "QLinearAveragePool": 3,
    "QLinearGlobalAveragePool": 3, "QLinearConcat": 0, "QLinearWhere": 7, "QGemm": 7,
}  # fmt: skip
# These choose their own scale, so their input is shifted, by this share of its largest value.
# onnxruntime rounds in the last two where we do not, so there the shift is half a step.
_SHIFTS = {
    "DynamicQuantizeLinear": _NUDGE,
    "DynamicQuantizeMatMul": _NUDGE,
    "DynamicQuantizeLSTM": 1 / 255,
    "MatMulNBits": 1 / 255,
}


def _rounds(node: onnx.NodeProto) -> bool:
    if node.op_type == "MatMulNBits":
        return any(a.name == "accuracy_level" and a.i == 4 for a in node.attribute)
    if node.op_type in _OUTPUT_SCALES:
        return any(node.input[_OUTPUT_SCALES[node.op_type] :][:1])
    return node.op_type in _SHIFTS


def nudged_models(model: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """None, unless the model rounds to integers."""
    for sign in (1, -1) if any(map(_rounds, model_nodes(model))) else ():
        nudged = copy.deepcopy(model)
        taken = value_names(nudged.graph)
        for graph in reversed(list(all_graphs(nudged.graph))):
            nodes = [new for node in graph.node for new in (*_nudge(node, sign, taken), node)]
            del graph.node[:]
            graph.node.extend(nodes)
        yield nudged


def _nudge(node: onnx.NodeProto, sign: int, taken: set[str]) -> list[onnx.NodeProto]:
    """The nodes to put before this one, which is changed to read their result."""
    added: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        added.append(helper.make_node(op_type, inputs, [unused_name("nudge", taken)], **attributes))
        return str(added[-1].output[0])

    def number(value: float) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    if _rounds(node) and node.op_type in _OUTPUT_SCALES:
        position = _OUTPUT_SCALES[node.op_type]
        node.input[position] = add("Mul", node.input[position], number(1 + sign * _NUDGE))
    elif _rounds(node):
        largest = add("ReduceMax", add("Abs", node.input[0]), keepdims=0)
        shift = add("Mul", largest, number(sign * _SHIFTS[node.op_type]))
        node.input[0] = add("Add", node.input[0], shift)
    return added
