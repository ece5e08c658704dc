"""Drive tf2onnx, and mend what it gets wrong."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import constants, optimizer, tf_utils, tfonnx, utils

from frontends.frameworks import explained
from frontends.graph.naming import name_output_axes, set_signature, tensor_type
from frontends.graph.storage import DATA_FILE, point_at
from frontends.graph.traversal import all_nodes
from frontends.normalize.bfloat16 import BFLOAT16
from frontends.protocol import ExportRequest
from frontends.tensorflow.missing_operators import write_missing_operators
from frontends.tensorflow.transposes import TransposeMover
from frontends.tracing.declared import DeclaredInput
from pipeline.errors import UnsupportedModelError

FRAMEWORK = f"TensorFlow {tf.__version__}"
_NEWEST_OPSET = max(constants.OPSET_TO_IR_VERSION)
_INLINE_BYTES = 64 * 1024


def as_array(value: Any) -> np.ndarray | None:
    return np.asarray(value) if tf.is_tensor(value) else None


def declared(name: str, spec: Any, batch: str | None) -> DeclaredInput:
    """Declares an input from a tensor or its description. `batch` names a dynamic first axis."""
    shape, dtype = tf.TensorShape(spec.shape), tf.as_dtype(spec.dtype)
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise UnsupportedModelError(
            f'the type of input "{name}" is {dtype.name}.\n'
            "Export the part of the model that takes tensors of bool, integers or floats."
        )
    sizes = None if shape.rank is None else shape.as_list()
    if sizes and sizes[0] is None:
        sizes[0] = batch
    return DeclaredInput(name, np.dtype(dtype.as_numpy_dtype), sizes)


def known_sizes(shape: Sequence[Any]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


def convert(
    source: Any,
    inputs: Mapping[str, DeclaredInput],
    outputs: Mapping[str, str],
    request: ExportRequest,
) -> Path:
    """Converts a frozen `GraphDef` or a `.tflite` file to ONNX.

    `inputs` are by their tensors' names, and `outputs` maps each new name to its tensor's.
    """
    options = {
        "opset": min(request.opset or _NEWEST_OPSET, _NEWEST_OPSET),
        "custom_rewriter": [write_missing_operators],
    }
    remedy = "Rewrite that step with other operations."
    if request.opset:
        remedy += " A later --opset may have it."
    with explained("tf2onnx cannot convert the model", remedy, UnsupportedModelError):
        with tf.device("/cpu:0"), tf.Graph().as_default() as graph, _keeping_bfloat16():
            if isinstance(source, Path):
                options["tflite_path"] = str(source)
            else:
                # The weights travel beside the graph, which could not hold 2 GB.
                options["const_node_values"] = tf_utils.compress_graph_def(source)
                options["input_names"] = list(inputs)
                options["output_names"] = list(dict.fromkeys(outputs.values()))
                tf.import_graph_def(source, name="")
            converted = tfonnx.process_tf_graph(graph, **options)
            _keep_float_biases(converted)
            with (request.folder / DATA_FILE).open("wb") as file:
                optimized, storage = _optimized(converted, request), _WeightFile(file)
                model = optimized.make_model("", external_tensor_storage=storage)
    types = {old: tensor_type(i.name, i.dtype, i.shape) for old, i in inputs.items()}
    set_signature(model.graph, types, outputs)
    name_output_axes(model)
    _drop_unused_domains(model)
    (path := request.folder / "converted.onnx").write_bytes(model.SerializeToString())
    return path


@contextlib.contextmanager
def _keeping_bfloat16() -> Iterator[None]:
    """tf2onnx's tables call it float16, which has another range."""
    kind = onnx.TensorProto.BFLOAT16
    entries = (
        (tf_utils.TF_TO_ONNX_DTYPE, tf.bfloat16.as_datatype_enum, kind),
        (utils.ONNX_TO_NUMPY_DTYPE, kind, BFLOAT16.type),
        (utils.ONNX_DTYPE_NAMES, kind, "bfloat16"),
    )
    with contextlib.ExitStack() as stack:
        for table, key, value in entries:
            stack.callback(table.update, dict(table))
            stack.callback(table.clear)
            table[key] = value
        yield


class _WeightFile:
    """Stands in for tf2onnx's `ExternalTensorStorage`, whose code path fails under numpy 2.

    tf2onnx first asks whether a constant is stored already. Here each is, as soon as it asks.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.node_to_modified_value_attr = self

    def __contains__(self, _node: Any) -> bool:
        return True

    def __getitem__(self, node: Any) -> onnx.AttributeProto:
        value = node.attr["value"]
        if len(content := value.t.raw_data) <= _INLINE_BYTES:
            return value
        tensor = onnx.TensorProto(name=value.t.name, data_type=value.t.data_type, dims=value.t.dims)
        point_at(tensor, DATA_FILE, self._file.tell(), len(content))
        self._file.write(content)
        return onnx.helper.make_attribute("value", tensor)


def _keep_float_biases(graph: Any) -> None:
    """tf2onnx rounds all inputs of a dynamic-range layer to 8 bits, but TFLite spares the bias."""
    for node in graph.get_nodes():
        if node.type == "DequantizeLinear":
            rounding = node.inputs[0]
            if rounding.type == "DynamicQuantizeLinear" and rounding.inputs[0].is_const():
                graph.replace_all_inputs(node.output[0], rounding.input[0])


def _optimized(graph: Any, request: ExportRequest) -> Any:
    """Runs tf2onnx's optimizers, which cancel the transposes that it put around convolutions."""
    chosen = {
        name: TransposeMover if each is optimizer.TransposeOptimizer else each
        for name, each in optimizer._get_optimizers().items()
        if request.constant_folding or name != "fold_constants"
    }
    return optimizer.optimize_graph(graph, catch_errors=True, optimizers=chosen)


def _drop_unused_domains(model: onnx.ModelProto) -> None:
    used = {"", *(node.domain for node in all_nodes(model.graph))}
    for entry in [entry for entry in model.opset_import if entry.domain not in used]:
        model.opset_import.remove(entry)
