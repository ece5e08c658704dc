"""The nodes that `from_onnx` takes without complaint, and then computes something else for.

Verification would miss those that go wrong only on some values, so all that are known are refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import tvm
from tvm import relax

from pipeline.importer.from_onnx.corrections import REDONE
from pipeline.importer.tensors.sizes import alike, is_static
from targets.graph.nodes import array_of
from targets.tir.scalars import is_symbolic, plain

# It goes by an operator's name alone. These are the ones of onnxruntime that it has right.
_MICROSOFT = ("BiasGelu", "FastGelu", "Gelu", "SkipLayerNormalization")

# By operator, the attributes that it does not read, each with the value that it assumes.
_IGNORED: dict[str, dict[str, Any]] = {
    "ConvTranspose": {"output_shape": None},
    "DequantizeLinear": {"block_size": 0},
    "IsInf": {"detect_negative": 1, "detect_positive": 1},
    "QuantizeLinear": {"block_size": 0},
    "Resize": {"antialias": 0, "axes": None, "keep_aspect_ratio_policy": b"stretch"},
    "SpaceToDepth": {"mode": b"DCR"},
}

# The node's inputs as they were imported. Those of a node inside a branch are not known.
Inputs = Sequence[relax.Expr | None]


def foreign_operator(node: onnx.NodeProto) -> str | None:
    if (node.domain, node.op_type) == ("", "Attention"):
        return "it takes this for onnxruntime's operator of the same name"
    if not node.domain or (node.domain == "com.microsoft" and node.op_type in _MICROSOFT):
        return None
    return "it knows no operator of this domain"


def known_fault(node: onnx.NodeProto, inputs: Inputs, opset: int) -> str | None:
    attributes = _attributes(node, opset)
    for name, assumed in _IGNORED.get(node.op_type, {}).items():
        if attributes.get(name, assumed) != assumed:
            return f"it ignores the attribute {name}"
    forms = (form for form in _FORMS if form[0] == node.op_type)
    return next((why for _, is_wrong, why in forms if is_wrong(node, attributes, inputs)), None)


def fault_in_a_branch(node: onnx.NodeProto, inputs: Inputs) -> str | None:
    """Corrections and checks cannot reach a node there, since its tensors are not known."""
    if node.op_type in REDONE:
        indices = _values(inputs[1]) if node.op_type.startswith(("Gather", "Scatter")) else None
        is_right = indices and is_static(indices) and min(indices) >= 0
    else:
        is_right = not _reflects(node)
    return None if is_right else "inside a branch, it does not check indices and sizes"


def _reflects(node: onnx.NodeProto) -> bool:
    return node.op_type == "Pad" and any(a.s == b"reflect" for a in node.attribute)


def _attributes(node: onnx.NodeProto, opset: int) -> dict[str, Any]:
    """With the defaults, some of which depend on the opset."""
    declared = {} if node.domain else onnx.defs.get_schema(node.op_type, opset).attributes
    defaults = (each.default_value for each in declared.values() if each.default_value.type)
    return {a.name: onnx.helper.get_attribute_value(a) for a in (*defaults, *node.attribute)}


def reflected_widths(node: onnx.NodeProto, inputs: Inputs) -> list[tuple[int, int]]:
    """Each axis that a Pad reflects, and by how much. TVM reads outside an axis that short."""
    if not _reflects(node) or not (pads := _values(inputs[1])):
        return []
    axes = _values(inputs[3]) if _is_given(node, 3) else None
    pairs = zip([*(axes or range(len(pads) // 2))] * 2, pads, strict=True)
    return [(axis, width) for axis, width in pairs if width > 0]


def wrong_type(imported: relax.Expr, declared: onnx.TypeProto) -> str | None:
    """Compares an output with what ONNX's own shape inference gives for it."""
    kind, tensor = imported.ty, declared.tensor_type
    if not isinstance(kind, relax.TensorType) or not tensor.elem_type:
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    if kind.dtype is not None and str(kind.dtype) != dtype:
        return f"it gives {kind.dtype} where ONNX defines {dtype}"
    if not tensor.HasField("shape") or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    theirs = ["?" if is_symbolic(size) else size for size in map(plain, kind.shape.values)]
    right = [d.dim_value if d.HasField("dim_value") else "?" for d in tensor.shape.dim]
    pairs = zip(theirs, right, strict=False)
    if len(theirs) == len(right) and all("?" in pair or pair[0] == pair[1] for pair in pairs):
        return None
    return f"it gives the shape {theirs} where ONNX defines {right}".replace("'", "")


def _values(imported: relax.Expr | None) -> list[Any] | None:
    """The numbers of a constant, or the sizes of a shape."""
    if isinstance(imported, tvm.ir.GenericConst):
        return array_of(imported).ravel().tolist()
    return [*map(plain, imported.values)] if isinstance(imported, relax.ShapeExpr) else None


def _shape(imported: relax.Expr | None) -> list[Any] | None:
    return None if imported is None else _values(getattr(imported.ty, "shape", None))


def _is_given(node: onnx.NodeProto, position: int) -> bool:
    return any(node.input[position : position + 1])


def _resamples_unevenly(node: onnx.NodeProto, _: dict[str, Any], inputs: Inputs) -> bool:
    """It samples by the ratio of the sizes, and ONNX by the scale."""
    if not _is_given(node, 2):
        return False
    scales, shape = _values(inputs[2]), _shape(inputs[0])
    if scales is None or shape is None:
        return True
    sizes = (1 if is_symbolic(size) else size for size in shape)
    return any(scale * size % 1 for scale, size in zip(scales, sizes, strict=False))


def _resizes_leading_axes(node: onnx.NodeProto, _: dict[str, Any], inputs: Inputs) -> bool:
    if _is_given(node, 2):
        return (_values(inputs[2]) or [])[:2] != [1, 1]
    sizes, shape = _values(inputs[3]), _shape(inputs[0])
    return sizes is None or shape is None or not alike(sizes[:2], shape[:2])


def _may_broadcast(_: onnx.NodeProto, attributes: dict[str, Any], inputs: Inputs) -> bool:
    """Whether one letter of an Einsum stands for a dynamic size and for another size."""
    terms = attributes["equation"].decode().replace(" ", "").partition("->")[0].split(",")
    sizes: dict[object, Any] = {}
    for term, shape in zip(terms, map(_shape, inputs), strict=True):
        if shape is None:
            return True
        first, dots, last = term.partition("...")
        elided = range(len(shape) - len(first + last), 0, -1) if dots else ()
        for letter, size in zip((*first, *elided, *last), shape, strict=True):
            pair = sizes.setdefault(letter, size), size
            if not is_static(pair) and not alike(pair[:1], pair[1:]):
                return True
    return False


def _broadcasts_its_gain(_: onnx.NodeProto, attributes: dict[str, Any], inputs: Inputs) -> bool:
    shape, gain = map(_shape, inputs[:2])
    return shape is None or gain is None or not alike(shape[attributes["axis"] :], gain)


def _splits_unevenly(node: onnx.NodeProto, attributes: dict[str, Any], inputs: Inputs) -> bool:
    if not _is_given(node, 1):
        return False
    shape, chunks = _shape(inputs[0]), _values(inputs[1])
    if shape is None or chunks is None:
        return True
    return len(chunks) == 1 and shape[attributes["axis"]] % chunks[0] != 0


def _reduces_no_axis(node: onnx.NodeProto, attributes: dict[str, Any], inputs: Inputs) -> bool:
    has_axes = _is_given(node, 1) and _values(inputs[1])
    return bool(attributes.get("noop_with_empty_axes")) and not has_axes


def _pads_for_dilation(_: onnx.NodeProto, attributes: dict[str, Any], __: Inputs) -> bool:
    return b"SAME" in attributes["auto_pad"] and any(d > 1 for d in attributes.get("dilations", ()))


def _compares_dynamic_sizes(_: onnx.NodeProto, __: dict[str, Any], inputs: Inputs) -> bool:
    """It takes a dynamic size to differ from every other size. Only from -1 is that so."""
    left, right = map(_values, inputs)
    return any(
        any(map(is_symbolic, pair)) and not any(not is_symbolic(x) and x < 0 for x in pair)
        for pair in zip(left or (), right or (), strict=False)
    )


def _crops_while_copying(_: onnx.NodeProto, attributes: dict[str, Any], inputs: Inputs) -> bool:
    is_constant = attributes.get("mode", b"constant") == b"constant"
    return not is_constant and any(pad < 0 for pad in _values(inputs[1]) or ())


def _has_late_limits(node: onnx.NodeProto, _: dict[str, Any], inputs: Inputs) -> bool:
    return any(
        name and _values(x) is None for name, x in zip(node.input[2:], inputs[2:], strict=True)
    )


def _always(*_: object) -> bool:
    return True


# An operator, the test for a form of it that goes wrong, and how it does.
_FORMS: list[tuple[str, Callable[[onnx.NodeProto, dict[str, Any], Inputs], object], str]] = [
    *(
        (operator, _pads_for_dilation, "it ignores dilations in auto_pad")
        for operator in ("AveragePool", "LpPool")
    ),
    (
        "BatchNormalization",
        lambda node, attributes, _: attributes.get("training_mode") and any(node.output[1:]),
        "it swaps the weights of the old and the new running statistics",
    ),
    (
        "Dropout",
        lambda node, _, inputs: _is_given(node, 2) and _values(inputs[2]) != [False],
        "it ignores training_mode",
    ),
    ("DynamicQuantizeLinear", _always, "it divides by zero where the input is all zeros"),
    ("Einsum", _may_broadcast, "it reads past an operand whose dynamic size is broadcast"),
    ("Equal", _compares_dynamic_sizes, "it takes a dynamic size to differ from every other"),
    ("LayerNormalization", _broadcasts_its_gain, "it normalises over the axes of the scale"),
    (
        "LpPool",
        lambda _, attributes, __: attributes.get("ceil_mode"),
        "it scales up a window that ceil_mode cuts short",
    ),
    ("NonMaxSuppression", _has_late_limits, "it ignores limits that are not constant"),
    ("Pad", _crops_while_copying, "it copies edges from the part that a negative pad removes"),
    *(
        (f"Reduce{name}", _reduces_no_axis, "it does nothing where there is no axis to reduce")
        for name in ("L1", "L2", "LogSum", "SumSquare")
    ),
    ("ReduceLogSumExp", _always, "it gives NaN where the largest value is infinite"),
    ("Resize", _resamples_unevenly, "it misplaces samples where size times scale is not whole"),
    ("Resize", _resizes_leading_axes, "it leaves the first two axes as they are"),
    (
        "RoiAlign",
        lambda _, attributes, __: (
            attributes.get("coordinate_transformation_mode") == b"half_pixel"
            and attributes["spatial_scale"] != 1
        ),
        "it multiplies the shift of half a pixel by spatial_scale",
    ),
    (
        "RoiAlign",
        lambda _, attributes, __: attributes["mode"] == b"max",
        "it interpolates before it takes the maximum",
    ),
    (
        "SequenceInsert",
        lambda node, _, inputs: _is_given(node, 2) and (_values(inputs[2]) or [-1])[0] < 0,
        "it counts a negative position wrongly",
    ),
    (
        "SkipLayerNormalization",
        lambda node, *_: any(node.output[1:]),
        "it gives 0 for every output but the first",
    ),
    ("SplitToSequence", _splits_unevenly, "it makes the chunks equal where the last is shorter"),
    ("ThresholdedRelu", _always, "it gives NaN for minus infinity"),
    ("TopK", lambda _, __, inputs: _values(inputs[1]) in ([0], None), "it takes k = 0 to mean all"),
]
