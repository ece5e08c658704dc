"""The nodes that `from_onnx` has right but for a rounding or a check. Our converters redo them.

It counts a negative index from the end without a check, so one below -n arrives as a valid one.
It never reads the last size of a Split. And it finds a Resize's samples with the reciprocal of the
scale, which tips those that lie halfway between two pixels.
"""

import functools
from collections.abc import Callable, Mapping

import onnx
from tvm import relax

from pipeline.importer.from_relax.call import Call, Value
from pipeline.importer.from_relax.translating import NodeNames, Replacements
from pipeline.importer.tensors.tensor import Builder

REDONE = ("Gather", "GatherElements", "GatherND", "Resize", "ScatterND", "Split", "SplitToSequence")


def corrections(
    graph: onnx.GraphProto, imported: Mapping[str, relax.Expr], names: NodeNames, builder: Builder
) -> Replacements:
    """A result that it folded to a constant or a size was checked then, and is left."""

    def redone(node: onnx.NodeProto, position: int, read: Callable[[relax.Expr], Value]) -> Value:
        def convert() -> tuple[Value, ...]:
            inputs = (read(imported[name]) if name else None for name in node.input)
            call, attributes = Call(builder, None, None), dict(map(_decoded, node.attribute))
            return call.onnx_outputs(len(node.output), node.op_type, *inputs, **attributes)

        result = builder.once(("redone", *node.output), convert)[position]
        return tuple(result) if isinstance(result, list) else result

    return {
        var: functools.partial(redone, node, position)
        for node in graph.node
        if node.op_type in REDONE
        for position, var in enumerate(map(imported.get, node.output))
        if isinstance(var, relax.Var) and isinstance(var.ty, relax.TensorType | relax.TupleType)
        if names.get(var) == (node.name, node.op_type)
    }


def _decoded(attribute: onnx.AttributeProto) -> tuple[str, Value]:
    value = onnx.helper.get_attribute_value(attribute)
    return attribute.name, value.decode() if isinstance(value, bytes) else value
