"""Put a graph in the form that `from_onnx` reads best."""

import copy
from pathlib import Path

import onnx
from onnx import helper, inliner
from onnx.external_data_helper import uses_external_data

from frontends.graph.storage import StoredModel, external_tensors, load_tensor
from frontends.graph.traversal import all_graphs, all_nodes
from frontends.normalize.container import modernize_container, standard_opset
from frontends.normalize.folding import fold_constants
from frontends.normalize.opset import convert_opset
from frontends.normalize.shapes import forget_derived_sizes
from pipeline.importer.walking import live_nodes

# For an older opset it takes its oldest converter, which may be for a later form of the operator.
_OLDEST_OPSET = 13


def normalized(
    source: onnx.ModelProto, folder: Path
) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """The graph, with each tensor's type, and the large weights, which have become its last inputs.

    So they stay in their file, and no copy of the graph meets protobuf's limit of 2 GB.
    """
    # It ignores domains, and would take a local function for the operator of the same name.
    model = inliner.inline_local_functions(source) if source.functions else copy.deepcopy(source)
    outputs = [value.name for value in model.graph.output]
    live = [copy.deepcopy(node) for node, _ in live_nodes(model.graph.node, outputs)]
    del model.graph.node[:]
    model.graph.node.extend(live)
    weights = _weights_as_inputs(model.graph)
    for tensor in external_tensors(model):
        load_tensor(tensor, folder)
    forget_derived_sizes(model.graph)
    if standard_opset(model).version < _OLDEST_OPSET:
        model = convert_opset(model, _OLDEST_OPSET)
    # It takes few shapes that are computed, even from constants.
    model = fold_constants(StoredModel(model, folder))
    modernize_container(model)
    _omit_empty_resize_inputs(model.graph)
    _omit_unused_addends(model.graph)
    return onnx.shape_inference.infer_shapes(model), weights


def _weights_as_inputs(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    weights = [copy.deepcopy(tensor) for tensor in graph.initializer if uses_external_data(tensor)]
    for position in reversed(range(len(graph.initializer))):
        if uses_external_data(graph.initializer[position]):
            del graph.initializer[position]
    for position, node in reversed(list(enumerate(graph.node))):
        is_constant = (node.domain, node.op_type, len(node.attribute)) == ("", "Constant", 1)
        if is_constant and uses_external_data(node.attribute[0].t):
            weights.append(copy.deepcopy(node.attribute[0].t))
            weights[-1].name = node.output[0]
            del graph.node[position]
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in weights)
    return weights


def _omit_empty_resize_inputs(graph: onnx.GraphProto) -> None:
    """Up to opset 12, a Resize to given sizes had to have an empty tensor for its scales."""
    empty = {t.name for each in all_graphs(graph) for t in each.initializer if 0 in t.dims}
    for node in all_nodes(graph):
        if (node.domain, node.op_type) == ("", "Resize"):
            node.input[1:] = ["" if name in empty else name for name in node.input[1:]]


def _omit_unused_addends(graph: onnx.GraphProto) -> None:
    """It would multiply a Gemm's C by a beta of 0, which makes NaN of an infinity."""
    for node in all_nodes(graph):
        is_gemm = (node.domain, node.op_type) == ("", "Gemm")
        if is_gemm and any(a.name == "beta" and a.f == 0 for a in node.attribute):
            del node.input[2:]
