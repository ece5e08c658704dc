"""Raise a model to one recent opset, since TVM's converters for older ones have gaps."""

import onnx
from onnx import version_converter

from frontends.normalize.container import standard_opset
from frontends.normalize.editing import NodeEditor, apply_rules
from frontends.traversal import all_nodes
from pipeline.errors import UnsupportedModelError

WORKING_OPSET = 18
_WORKING_IR_VERSION = 8
# Until this opset, Upsample and Resize had one fixed way to map coordinates.
_RESIZE_MODES_OPSET = 11


def raise_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = standard_opset(model).version
    if opset >= WORKING_OPSET:
        return model
    if any(not n.domain and not onnx.defs.has(n.op_type) for n in all_nodes(model.graph)):
        return model  # The converter would stop here; the importer names every unknown operator.
    try:
        raised = version_converter.convert_version(model, WORKING_OPSET)
    except (
        RuntimeError,
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise UnsupportedModelError(
            f"cannot upgrade the model from opset {opset}: {error}\n"
            f"Export it again with opset {WORKING_OPSET} or later."
        ) from error
    if opset < _RESIZE_MODES_OPSET:
        apply_rules(raised, WORKING_OPSET, {"Resize": _keep_old_sampling})
    raised.ir_version = max(raised.ir_version, _WORKING_IR_VERSION)
    return raised


def _keep_old_sampling(edit: NodeEditor) -> None:
    edit.put("coordinate_transformation_mode", "asymmetric")
    edit.put("nearest_mode", "floor")
