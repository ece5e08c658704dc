"""Run a graph whose custom operators are defined in numpy. onnxruntime runs the parts between."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from frontends.custom.definitions import (
    Definitions,
    TensorExpression,
    attributes_of,
    key_of,
    keywords_for,
    label,
)
from frontends.frameworks import explained, quietly
from frontends.naming import tensor_type
from frontends.traversal import names_read
from pipeline.errors import UsageError

Arrays = dict[str, np.ndarray]


def run_in_parts(
    model: onnx.ModelProto,
    definitions: Definitions,
    inputs: Arrays,
    run_part: Callable[[onnx.ModelProto, Arrays], Sequence[np.ndarray]],
) -> list[np.ndarray]:
    values, nodes, start = dict(inputs), list(model.graph.node), 0
    outputs = [value.name for value in model.graph.output]

    def run_until(end: int, wanted: Sequence[str]) -> None:
        """Compute `wanted`, and whatever else later nodes need of the nodes before `end`."""
        part = nodes[start:end]
        later = {*outputs, *(name for node in nodes[end:] for name in names_read(node))}
        made = [name for node in part for name in node.output if name in later]
        names = [name for name in dict.fromkeys([*made, *wanted]) if name and name not in values]
        if names:
            read = {*names, *(name for node in part for name in names_read(node))}
            feeds = {name: array for name, array in values.items() if name in read}
            weights = [t for t in model.graph.initializer if t.name in read - feeds.keys()]
            results = run_part(_part(model, part, feeds, names, weights), feeds)
            values.update(zip(names, results, strict=True))

    for index, node in enumerate(nodes):
        if isinstance(definition := definitions.get(key_of(node)), TensorExpression):
            run_until(index, node.input)
            results = _call(definition, node, [values.get(name) for name in node.input])
            values.update((n, array) for n, array in zip(node.output, results, strict=False) if n)
            start = index + 1
    run_until(len(nodes), outputs)
    return [values[name] for name in outputs]


def _part(
    model: onnx.ModelProto,
    nodes: list[onnx.NodeProto],
    feeds: Arrays,
    outputs: list[str],
    weights: list[onnx.TensorProto],
) -> onnx.ModelProto:
    inputs = [tensor_type(name, array.dtype, array.shape) for name, array in feeds.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    return onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "part", inputs, results, weights),
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def _call(
    definition: TensorExpression, node: onnx.NodeProto, inputs: list[Any]
) -> list[np.ndarray]:
    what = f'the numpy reference of "{label(key_of(node))}" failed at node "{node.name}"'
    copies = [array if array is None else array.copy() for array in inputs]  # It may write to them.
    with explained(what, "Mend its definition.", UsageError), quietly():
        keywords = keywords_for(definition.reference, attributes_of(node))
        result = definition.reference(*copies, **keywords)
        arrays = [*map(np.asarray, result if isinstance(result, tuple | list) else [result])]
        if len(arrays) < len(node.output) or any(array.dtype == object for array in arrays):
            raise ValueError(f"it must return {len(node.output)} array(s)")
    # numpy drifts into float64 at the first chance, which the definition does not mean.
    floats = [array.dtype for array in inputs if array is not None and array.dtype.kind == "f"]
    widest = np.result_type(*floats) if floats else np.dtype(np.float32)
    return [array.astype(widest) if array.dtype == np.float64 else array for array in arrays]
