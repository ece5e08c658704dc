"""Fold constants and shape arithmetic, with onnxslim."""

import threading

import onnx

import frontends.onnx_runtime  # noqa: F401  (onnxslim folds with it.)

# onnxslim keeps its settings in a class.
_settings_lock = threading.Lock()
# Its fusions rename nodes and change rounding. Kernels absorb the same patterns later.
_SKIPPED = ["graph_fusion", "dead_node_elimination"]


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """The folded model has the same inputs, even those that it no longer reads."""
    import onnxslim  # Slow to load, and only a build needs it.

    inputs = [onnx.ValueInfoProto.FromString(v.SerializeToString()) for v in model.graph.input]
    with _settings_lock:
        try:
            folded: onnx.ModelProto = onnxslim.slim(model, skip_optimizations=_SKIPPED)
        except Exception:
            # It trips over some valid graphs. The importer folds the simple cases too, and names
            # any node that it then cannot take.
            return onnx.shape_inference.infer_shapes(model)
    del folded.graph.input[:]
    folded.graph.input.extend(inputs)
    return folded
