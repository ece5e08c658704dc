"""Raise a model to one recent opset, since TVM's converters for older ones have gaps."""

import onnx
from onnx import version_converter

from frontends.normalize.container import standard_opset
from frontends.traversal import all_nodes
from pipeline.errors import UnsupportedModelError

WORKING_OPSET = 18
_WORKING_IR_VERSION = 8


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
    raised.ir_version = max(raised.ir_version, _WORKING_IR_VERSION)
    return raised
