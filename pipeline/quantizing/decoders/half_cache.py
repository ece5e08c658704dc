"""Keep a decoder's keys and values in float16, which halves what each step reads of them."""

import copy

import onnx
from onnx import TensorProto, helper

from frontends.graph.entries import read_entries
from frontends.graph.traversal import unused_name, value_names


def with_half_cache(source: onnx.ModelProto) -> onnx.ModelProto:
    model = copy.deepcopy(source)
    graph, taken, nodes = model.graph, value_names(model.graph), list[onnx.NodeProto]()
    states = [state for entry in read_entries(model) for state in entry.states]
    names, halves = {name for state in states for name in (state.input, state.output)}, set()
    for value in (*graph.input, *graph.output):
        if value.name in names and value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
            halves.add(value.name)

    def cast(name: str, kind: int, result: str = "") -> str:
        own = unused_name(f"{name}/Cast", taken)
        nodes.append(helper.make_node("Cast", [name], [result or own], own, to=kind))
        return result or own

    for node in graph.node:
        if node.op_type == "TensorScatter" and node.output[0] in halves:
            node.input[1] = cast(node.input[1], TensorProto.FLOAT16)
            nodes.append(node)
            continue
        if node.op_type != "Shape":
            node.input[:] = [cast(n, TensorProto.FLOAT) if n in halves else n for n in node.input]
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                node.output[index] = unused_name(f"{name}/float", taken)
                cast(node.output[index], TensorProto.FLOAT16, name)
    del graph.node[:]
    graph.node.extend(nodes)
    return model
