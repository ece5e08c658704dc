"""MatMulNBits with accuracy_level=4 may round each block of its input to int8, and need not.

onnxruntime does for some formats and processors, our CPU kernels do, and our CUDA kernels do not.
So the reference is told which to do: the rounding is written out before a node that is exact.
"""

import functools

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from frontends.graph.traversal import element_types
from pipeline.verification.judging.perturbation import Edit, Editor

_INT8_LEVEL, _LARGEST_STEP, _LONGEST_BLOCK, _G_IDX = 4, 127, 256, 4


def may_round_blocks(node: onnx.NodeProto) -> bool:
    """No implementation rounds the channels of a node with g_idx."""
    is_allowed = any(a.name == "accuracy_level" and a.i == _INT8_LEVEL for a in node.attribute)
    return node.op_type == "MatMulNBits" and is_allowed and not any(node.input[_G_IDX:][:1])


def block_rounding(model: onnx.ModelProto, rounds: bool | None) -> Edit:
    """If `rounds` is None, the runs with a positive amount do."""
    types = functools.cache(lambda: element_types(model))

    def edit(node: onnx.NodeProto, write: Editor) -> None:
        if not may_round_blocks(node):
            return
        attributes = {attribute.name: attribute for attribute in node.attribute}
        attributes["accuracy_level"].i = 0
        if rounds is False:
            return
        x = write.add("Cast", node.input[0], to=TensorProto.FLOAT)
        block = min(attributes["block_size"].i, _LONGEST_BLOCK)
        result = _rounded(x, attributes["K"].i, block, write)
        if rounds is None:
            is_positive = write.add("Greater", write.amount, write.number(0))
            result = write.add("Where", is_positive, result, x)
        node.input[0] = write.add("Cast", result, to=types().get(node.input[2], TensorProto.FLOAT))

    return edit


def _rounded(x: str, depth: int, block: int, write: Editor) -> str:
    def sizes(*values: int) -> str:
        return write.add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    padding, steps = -depth % block, write.number(_LARGEST_STEP)
    rows = write.add("Pad", write.add("Reshape", x, sizes(-1, depth)), sizes(0, 0, 0, padding))
    blocks = write.add("Reshape", rows, sizes(-1, 1, block))
    largest = write.add("GlobalMaxPool", write.add("Abs", blocks))
    largest = write.add("Max", largest, write.number(2.0**-100))
    whole = write.add("Round", write.add("Mul", blocks, write.add("Div", steps, largest)))
    rounded = write.add("Mul", whole, write.add("Div", largest, steps))
    rows = write.add("Reshape", rounded, sizes(-1, depth + padding))
    rows = write.add("Slice", rows, sizes(0), sizes(depth), sizes(1))
    return write.add("Reshape", rows, write.add("Shape", x))
