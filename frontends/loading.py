"""From what the user has to the two graphs that the pipeline needs: the reference and the clean one."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import inliner

from frontends.normalize.container import modernize_container
from frontends.normalize.folding import fold_constants
from frontends.normalize.legacy_operators import upgrade_legacy_operators
from frontends.normalize.opset import raise_opset
from frontends.normalize.shapes import Shape, pin_input_shapes
from frontends.onnx_file import read_onnx
from frontends.traversal import all_nodes
from pipeline.errors import ModelError, UnsupportedModelError

Source = str | os.PathLike[str] | onnx.ModelProto

# Protocol Buffers cannot hold more.
MAX_MODEL_BYTES = 2**31 - 1


def load_source(source: Source) -> onnx.ModelProto:
    """The user's graph, unchanged."""
    if isinstance(source, str | os.PathLike):
        model = read_onnx(Path(source))
    elif isinstance(source, onnx.ModelProto):
        model = source
    else:
        raise UnsupportedModelError(
            f"cannot compile a {type(source).__name__}.\n"
            "Export it to ONNX, and pass the file's path or the onnx.ModelProto."
        )
    if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
        raise ModelError("the model's external data is not loaded.\nPass its path instead.")
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) >= MAX_MODEL_BYTES:
        raise UnsupportedModelError("the model's weights exceed 2 GB.\nCompile it in parts.")
    return model


def reference_graph(source: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> onnx.ModelProto:
    """A copy of the user's graph, changed only as far as onnxruntime needs to run it."""
    model = copy.deepcopy(source)
    modernize_container(model)
    upgrade_legacy_operators(model)
    pin_input_shapes(model, input_shapes)
    return model


def clean_graph(reference: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in one recent opset, with functions inlined and constants folded."""
    _check(reference)
    model = (
        inliner.inline_local_functions(reference)
        if reference.functions
        else copy.deepcopy(reference)
    )
    model = fold_constants(raise_opset(model))
    modernize_container(model)
    return model


def _check(model: onnx.ModelProto) -> None:
    """Find contradictions here, where ONNX can name the node, rather than deep inside TVM."""
    defined = {value.name for value in (*model.graph.input, *model.graph.initializer)} | {""}
    defined.update(name for node in all_nodes(model.graph) for name in node.output)
    used = [name for node in model.graph.node for name in node.input]
    for name in (*used, *(value.name for value in model.graph.output)):
        if name not in defined:
            raise ModelError(f'the model uses "{name}", which nothing defines.\nExport it again.')
    try:
        onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"the model's shapes or types contradict each other: {str(error).strip().splitlines()[0]}\n"
            "If you gave --input-shapes, check that the model allows those sizes."
        ) from error
