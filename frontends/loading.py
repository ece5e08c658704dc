"""From what the user has to the two graphs that a build needs: the reference and the clean one."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import inliner

from frontends.normalize.container import modernize_container, standard_opset
from frontends.normalize.folding import fold_constants
from frontends.normalize.legacy_operators import upgrade_legacy_operators
from frontends.normalize.old_resize import FIRST_EXPLICIT_OPSET, keep_old_sampling
from frontends.normalize.opset import raise_opset
from frontends.normalize.ordering import sort_nodes
from frontends.normalize.shapes import Shape, forget_derived_sizes, pin_input_shapes
from frontends.onnx_file import read_onnx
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
    sort_nodes(model.graph)
    upgrade_legacy_operators(model)
    pin_input_shapes(model, input_shapes)
    return model


def clean_graph(reference: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in one recent opset, with functions inlined and constants folded."""
    model = copy.deepcopy(reference)
    forget_derived_sizes(model.graph)
    _check_consistency(model)
    if model.functions:
        model = inliner.inline_local_functions(model)
    model = fold_constants(raise_opset(model))
    if standard_opset(reference).version < FIRST_EXPLICIT_OPSET <= standard_opset(model).version:
        keep_old_sampling(model, standard_opset(model).version)
    modernize_container(model)
    return model


def _check_consistency(model: onnx.ModelProto) -> None:
    """Find contradictions here, where ONNX can name the node, rather than deep inside TVM."""
    try:
        onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(
            f"the model's shapes or types contradict each other: {reason}\n"
            "If you gave --input-shapes, check that the model allows those sizes."
        ) from error
