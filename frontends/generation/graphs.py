"""A graph as a table of definitions, from which any part can be run or cut out as a model."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frontends.generation.decoder import UnrecognisedError
from frontends.graph.onnx_runtime import onnxruntime, safe_threads
from frontends.graph.storage import INLINE_BYTES, StoredModel, byte_size
from frontends.graph.traversal import names_read, nested_graphs, unused_name, value_names


class Graph:
    def __init__(self, stored: StoredModel) -> None:
        self.folder, self._header = stored.folder, onnx.ModelProto()
        self._header.ir_version = stored.model.ir_version
        self.producers: dict[str, onnx.NodeProto] = {}
        self.weights: dict[str, onnx.TensorProto] = {}
        self._taken: set[str] = set()
        self.include(stored.model)

    def include(self, model: onnx.ModelProto) -> None:
        """Its names must be new to this graph."""
        model, header = copy.deepcopy(model), self._header
        domains = {opset.domain for opset in header.opset_import}
        header.opset_import.extend(o for o in model.opset_import if o.domain not in domains)
        header.functions.extend(model.functions)
        self._taken |= value_names(model.graph) | {node.name for node in model.graph.node}
        self.weights |= {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                node.attribute[0].t.name = node.output[0]
                self.weights[node.output[0]] = node.attribute[0].t
            else:
                self.producers |= dict.fromkeys(filter(None, node.output), node)

    def add(self, op_type: str, *inputs: str, named: str = "", **attributes: Any) -> str:
        """The name of the new node's output."""
        name = self.new_name(named or f"{op_type}_{len(self._taken)}")
        self.producers[name] = helper.make_node(op_type, inputs, [name], name, **attributes)
        return name

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        name = self.new_name(f"constant_{len(self._taken)}")
        self.weights[name] = numpy_helper.from_array(np.array(values, dtype), name)
        return name

    def new_name(self, wanted: str) -> str:
        return unused_name(wanted, self._taken)

    def define(self, name: str, value: str) -> None:
        """From now on, whatever reads `name` gets `value`."""
        if (old := self.producers.get(name)) is not None:
            old.output[[*old.output].index(name)] = unused = self.new_name(name)
            self.producers[unused] = old
        self.producers[name] = helper.make_node("Identity", [value], [name], name)

    def producer(self, name: str) -> onnx.NodeProto | None:
        """Past any Identity."""
        node = self.producers.get(name)
        while node is not None and node.op_type == "Identity":
            node = self.producers.get(node.input[0])
        return node

    def nodes(self, outputs: Iterable[str], given: Collection[str] = ()) -> list[onnx.NodeProto]:
        """Those that compute `outputs` from the `given` tensors, in an order that can run."""
        order, seen = [], set()
        stack: list[str | onnx.NodeProto] = [*outputs][::-1]
        while stack:
            if not isinstance(item := stack.pop(), str):
                order.append(item)
            elif item not in given and (node := self.producers.get(item)) and id(node) not in seen:
                seen.add(id(node))
                stack += [node, *reversed(names_read(node))]
        return order

    def dependents(self, sources: Iterable[str], outputs: Iterable[str]) -> set[str]:
        """The `sources`, and what is computed from them on the way to `outputs`."""
        found = set(sources)
        for node in self.nodes(outputs):
            if not found.isdisjoint(names_read(node)):
                found.update(filter(None, node.output))
        return found

    def model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        names, given = [value.name for value in outputs], {value.name for value in inputs}
        nodes = self.nodes(names, given)
        read = dict.fromkeys([*(name for node in nodes for name in names_read(node)), *names])
        missing = read.keys() - given - self.producers.keys() - self.weights.keys() - {""}
        if missing:
            raise UnrecognisedError(f'it reads "{min(missing)}" outside its attention')
        model = copy.deepcopy(self._header)
        weights = [self.weights[name] for name in read if name in self.weights]
        model.graph.CopyFrom(helper.make_graph(nodes, "generation", inputs, outputs, weights))
        return model

    def run(self, outputs: Sequence[str], feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self.run_each(outputs, [feeds])[0]

    def run_each(
        self, outputs: Sequence[str], calls: Sequence[Mapping[str, np.ndarray]]
    ) -> list[dict[str, np.ndarray]]:
        """With onnxruntime. Each call feeds the same names."""
        if not (outputs := [*dict.fromkeys(outputs)]):
            return [{} for _ in calls]
        inputs = [value_info(name, array.dtype, None) for name, array in calls[0].items()]
        copies = [self.add("Identity", name) for name in outputs]  # Inputs may be asked for too.
        model = self.model(inputs, [onnx.ValueInfoProto(name=name) for name in copies])
        session = plain_session(StoredModel(model, self.folder))
        return [dict(zip(outputs, session.run(None, dict(feeds)), strict=True)) for feeds in calls]


def plain_session(stored: StoredModel, packs: bool = False) -> Any:
    """It maps the weights from their file, and runs the graph as it is.

    If it `packs`, it keeps a copy of quantized weights, which it would otherwise widen in each run.
    """
    packs = packs and any(node.op_type == "MatMulNBits" for node in stored.model.graph.node)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    options.intra_op_num_threads = safe_threads(stored.model)
    for key, value in (
        ("model_external_initializers_file_folder_path", str(stored.folder)),
        ("disable_prepacking", str(int(not packs))),
        ("intra_op.allow_spinning", "0"),
    ):
        options.add_session_config_entry(f"session.{key}", value)
    content = stored.model.SerializeToString()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def value_info(name: str, dtype: Any, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def merge_repeats(graph: onnx.GraphProto) -> None:
    """Drop Identity nodes, and keep one of equal nodes and of equal small constants.

    Every layer repeats its arithmetic on sizes and positions, which is most of a traced graph.
    """
    outputs = [value.name for value in graph.output]
    nested = {n for node in graph.node if [*nested_graphs(node)] for n in names_read(node)}
    kept, same, first = {*outputs, *nested}, dict[str, str](), dict[object, Any]()
    weights, nodes = [], []
    for tensor in graph.initializer:
        if byte_size(tensor) <= INLINE_BYTES and tensor.raw_data and tensor.name not in kept:
            key: object = (tensor.data_type, (*tensor.dims,), tensor.raw_data)
            same[tensor.name] = first.setdefault(key, tensor.name)
        if same.get(tensor.name, tensor.name) == tensor.name:
            weights.append(tensor)
    for node in graph.node:
        node.input[:] = [same.get(name, name) for name in node.input]
        attributes = (attribute.SerializeToString() for attribute in node.attribute)
        key = (node.domain, node.op_type, (*node.input,), (*map(bool, node.output),), *attributes)
        equal = node.input if node.op_type == "Identity" else first.setdefault(key, [*node.output])
        if [*equal] == [*node.output] or kept.intersection(node.output):
            nodes.append(node)
        else:
            same |= zip(node.output, equal, strict=True)
    nodes = _with_outputs_named(nodes, outputs, nested)
    merged = helper.make_graph(nodes, graph.name, graph.input, graph.output, weights)
    graph.CopyFrom(merged)


def _with_outputs_named(
    nodes: list[onnx.NodeProto], outputs: Collection[str], nested: Collection[str]
) -> list[onnx.NodeProto]:
    """An output is written by the node that computes it, so that a cache is updated in place."""
    computed = {name for node in nodes for name in node.output}.difference(outputs, nested)
    copies = {
        node.input[0]: node
        for node in nodes
        if node.op_type == "Identity" and node.output[0] in outputs and node.input[0] in computed
    }
    names = {old: node.output[0] for old, node in copies.items()}
    dropped = {*map(id, copies.values())}
    nodes = [node for node in nodes if id(node) not in dropped]
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return nodes
