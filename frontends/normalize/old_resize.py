"""Keep the sampling of Upsample and of opset 10's Resize, which the version converter changes."""

import numpy as np
import onnx
from onnx import numpy_helper

from frontends.normalize.editing import NodeEditor, apply_rules

# From this opset on, Resize says how it samples.
FIRST_EXPLICIT_OPSET = 11
_SCALES = 2


def keep_old_sampling(model: onnx.ModelProto, opset: int) -> None:
    """Run after folding. Nearest sampling rounded down where an axis grew, and otherwise up."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def rule(edit: NodeEditor) -> None:
        mode, inputs = edit.take("mode", b"nearest"), edit.node.input
        shared = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
        tensor = constants.get(inputs[_SCALES])
        scales = np.ones(1) if tensor is None else numpy_helper.to_array(tensor)
        shrinks = mode == b"nearest" and (scales < 1).any()
        if shrinks and (scales > 1).any():
            growth = edit.constant(np.maximum(scales, 1), np.float32)
            inputs[0] = edit.add("Resize", inputs[0], "", growth, nearest_mode="floor", **shared)
            inputs[_SCALES] = edit.constant(np.minimum(scales, 1), np.float32)
        for name, value in {**shared, "nearest_mode": "ceil" if shrinks else "floor"}.items():
            edit.put(name, value)

    apply_rules(model, opset, {"Resize": rule})
