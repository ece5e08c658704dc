"""onnxruntime, with its telemetry off. Import it from here, before anything else that loads it."""

import importlib
import os
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _real_onnxruntime() -> Any:
    """A program may put our stand-in in its place, and the reference must never be ourselves."""
    theirs = sys.modules.pop("onnxruntime", None)
    try:
        names = vars(importlib.import_module("onnxruntime"))
        return SimpleNamespace(**names | {"capi": sys.modules["onnxruntime.capi"]})
    finally:
        if theirs is not None:
            sys.modules["onnxruntime"] = theirs


onnxruntime = _real_onnxruntime()


def safe_threads(model: "onnx.ModelProto", wanted: int = 0) -> int:
    """Its threads lose updates in a ScatterND whose indices repeat. 0 asks for its default."""
    # Not at the top: onnx would count in onnxruntime's memory in a benchmark.
    from frontends.graph.traversal import model_nodes

    reduces = any(
        attribute.name == "reduction" and attribute.s != b"none"
        for node in model_nodes(model)
        if node.op_type == "ScatterND"
        for attribute in node.attribute
    )
    return 1 if reduces else wanted
