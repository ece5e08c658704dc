"""From what the user has to the two graphs that a build needs: the reference and the clean one."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import inliner

from frontends.files import check_readable
from frontends.limits import check_declared_sizes, check_nesting
from frontends.normalize.container import modernize_container, standard_opset
from frontends.normalize.folding import fold_constants
from frontends.normalize.legacy_operators import upgrade_legacy_operators
from frontends.normalize.old_resize import FIRST_EXPLICIT_OPSET, keep_old_sampling
from frontends.normalize.opset import raise_opset
from frontends.normalize.ordering import sort_nodes
from frontends.normalize.shapes import Shape, forget_derived_sizes, pin_input_shapes
from frontends.onnx_file import read_onnx
from frontends.storage import DATA_FILE, StoredModel, store_model
from pipeline.errors import ModelError, UnsupportedModelError

Source = str | os.PathLike[str] | onnx.ModelProto


def load_source(source: Source, folder: Path) -> StoredModel:
    """The user's graph, unchanged but that its weights are in `folder`."""
    if isinstance(source, str | os.PathLike):
        check_readable(origin := Path(source))
        model = read_onnx(origin)
    elif isinstance(source, onnx.ModelProto):
        model, origin = source, None
    else:
        raise UnsupportedModelError(
            f"cannot compile a {type(source).__name__}.\n"
            "Export it to ONNX, and pass the file's path or the onnx.ModelProto."
        )
    check_nesting(model)
    return store_model(model, folder, origin)


def reference_graph(source: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> onnx.ModelProto:
    """A copy of the user's graph, changed only as far as onnxruntime needs to run it."""
    model = copy.deepcopy(source)
    modernize_container(model)
    sort_nodes(model.graph)
    upgrade_legacy_operators(model)
    pin_input_shapes(model, input_shapes)
    return model


def clean_graph(reference: StoredModel) -> StoredModel:
    """A copy in one recent opset, with functions inlined and constants folded."""
    model = copy.deepcopy(reference.model)
    forget_derived_sizes(model.graph)
    if model.functions:
        model = inliner.inline_local_functions(model)
    model = fold_constants(reference.with_graph(raise_opset(model)))
    before, after = standard_opset(reference.model).version, standard_opset(model).version
    if before < FIRST_EXPLICIT_OPSET <= after:
        keep_old_sampling(model, after)
    modernize_container(model)
    return store_model(model, reference.folder / "clean", reference.folder / DATA_FILE)


def check_consistency(reference: onnx.ModelProto) -> None:
    """Find contradictions here, where ONNX can name the node, rather than deep inside TVM."""
    model = copy.deepcopy(reference)
    forget_derived_sizes(model.graph)
    check_declared_sizes(model.graph)
    try:
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(
            f"the model's shapes or types contradict each other: {reason}\n"
            "If you gave --input-shapes, check that the model allows those sizes."
        ) from error
    check_declared_sizes(inferred.graph)
