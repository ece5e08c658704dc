"""Write a graph again with some nodes replaced, and keep new weights in a file beside it."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frontends.graph.storage import (
    ALIGNMENT,
    DATA_FILE,
    INLINE_BYTES,
    StoredModel,
    point_at,
    store_model,
)
from frontends.graph.traversal import all_nodes, names_read, unused_name, value_names
from pipeline.quantizing.graphs.layers import Layer, attribute

MICROSOFT = "com.microsoft"


class WeightFile:
    """It lies beside a graph's own data, so that many trial graphs can share both."""

    def __init__(self, folder: Path) -> None:
        descriptor, path = tempfile.mkstemp(".data", "quantized-", folder)
        os.close(descriptor)
        self._path = Path(path)

    def __enter__(self) -> "WeightFile":
        return self

    def __exit__(self, *_failure: object) -> None:
        self._path.unlink()

    def add(self, array: np.ndarray) -> onnx.TensorProto:
        """A tensor without a name, which refers to the file unless it is small."""
        tensor = numpy_helper.from_array(array)
        if len(content := tensor.raw_data) <= INLINE_BYTES:
            return tensor
        reference = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims)
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            point_at(reference, self._path.name, file.tell(), len(content))
            file.write(content)
        return reference


def standing_alone(graph: StoredModel, folder: Path) -> StoredModel:
    """A copy in `folder`, with one file of only those weights that it uses."""
    return store_model(graph.model, folder, graph.folder / DATA_FILE)


class GraphWriter:
    """New nodes and values are named after the node that they help to replace."""

    def __init__(self, source: onnx.ModelProto) -> None:
        self._source, self._owner = source, ""
        self.opset = next(each.version for each in source.opset_import if not each.domain)
        self._taken = value_names(source.graph) | {node.name for node in all_nodes(source.graph)}
        self._nodes: list[onnx.NodeProto] = []
        self._tensors: dict[int, tuple[onnx.TensorProto, str]] = {}

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Appends a node, and returns the name of its result."""
        name = unused_name(f"{self._owner}/{op_type}", self._taken)
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_like(self, node: onnx.NodeProto, *inputs: str) -> str:
        """Appends the same operator with the same attributes, on other inputs."""
        name = self.add(node.op_type, *inputs, domain=node.domain)
        self._nodes[-1].attribute.extend(node.attribute)
        return name

    def name_last(self, name: str) -> None:
        """Gives the latest node the name of the one that it stands for."""
        self._nodes[-1].name = name

    def tensor(self, tensor: onnx.TensorProto, role: str) -> str:
        """One that is given twice is in the graph once."""
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor, unused_name(f"{self._owner}/{role}", self._taken)
        return self._tensors[id(tensor)][1]

    def constant(self, values: Any, role: str, dtype: Any = np.float32) -> str:
        return self.tensor(numpy_helper.from_array(np.asarray(values, dtype)), role)

    def cast(self, name: str, source: Any, target: Any) -> str:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(target))
        return name if np.dtype(source) == target else self.add("Cast", name, to=kind)

    def rewritten(self, replacements: Mapping[str, Callable[[], str]]) -> onnx.ModelProto:
        """Each replacement writes the nodes for the value of that name, and returns their result.

        Whatever is no longer read is left out.
        """
        for node in self._source.graph.node:
            replace = replacements.get(node.output[0]) if node.output else None
            if replace is None:
                self._nodes.append(node)
                continue
            self._owner = node.name or node.output[0]
            result = replace()
            assert self._nodes[-1].output[0] == result
            self._nodes[-1].output[0] = node.output[0]
        return self._model()

    def _model(self) -> onnx.ModelProto:
        model = copy.deepcopy(self._source)
        graph, nodes = model.graph, []
        needed = {value.name for value in graph.output}
        for node in reversed(self._nodes):
            if needed.intersection(filter(None, node.output)):
                nodes.append(node)
                needed.update(names_read(node))
        # What nothing read before is there for another reason, such as a state's first value.
        read = {name for node in graph.node for name in names_read(node)}
        needed.update(each.name for each in graph.initializer if each.name not in read)
        for tensor, name in self._tensors.values():
            graph.initializer.append(tensor)
            graph.initializer[-1].name = name
        _replace(graph.node, nodes[::-1])
        _replace(graph.initializer, [each for each in graph.initializer if each.name in needed])
        _replace(graph.value_info, [each for each in graph.value_info if each.name in needed])
        known = {entry.domain for entry in model.opset_import}
        if MICROSOFT not in known and any(node.domain == MICROSOFT for node in nodes):
            model.opset_import.add(domain=MICROSOFT, version=1)
        return model


def _replace(items: Any, new: Sequence[Any]) -> None:
    del items[:]
    items.extend(new)


def finish_matmul(write: GraphWriter, layer: Layer, product: str) -> str:
    """What a Gemm does after its product, which is in float32, and the layer's own type."""
    node = layer.node
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        product = write.add("Mul", product, write.constant(alpha, "alpha"))
    if any(node.input[2:]) and (beta := attribute(node, "beta", 1.0)):
        bias = write.cast(node.input[2], layer.dtype, np.float32)
        bias = bias if beta == 1 else write.add("Mul", bias, write.constant(beta, "beta"))
        product = write.add("Add", product, bias)
    return write.cast(product, np.float32, layer.dtype)
