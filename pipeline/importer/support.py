"""Refuse, in one message and before any build, the operators that have no converter."""

from collections import defaultdict
from collections.abc import Set

import onnx

from frontends.traversal import all_nodes
from pipeline.errors import UnsupportedModelError

# TVM picks a converter by name alone, so it would take `my.domain::Relu` for Relu.
_MICROSOFT_OPERATORS = frozenset(
    {"BiasGelu", "EmbedLayerNormalization", "FastGelu", "Gelu", "SkipLayerNormalization"}
)
# TVM computes these with numpy at run time.
_NOT_COMPILED = frozenset({"Compress", "NonZero", "Unique"})
_NODES_NAMED = 3


def opset_of(model: onnx.ModelProto, domain: str) -> int:
    return next((int(entry.version) for entry in model.opset_import if entry.domain == domain), 1)


def refuse_unsupported(model: onnx.ModelProto, convertible: Set[str]) -> None:
    missing: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in all_nodes(model.graph):
        known = {"": convertible, "com.microsoft": _MICROSOFT_OPERATORS}.get(node.domain, ())
        if node.op_type not in known or node.op_type in _NOT_COMPILED:
            missing[node.domain, node.op_type].append(node.name)
    if not missing:
        return
    lines = []
    for (domain, operator), nodes in missing.items():
        named = ", ".join(f'"{name}"' for name in nodes[:_NODES_NAMED])
        more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
        qualified = f"{domain}::{operator}" if domain else operator
        lines.append(f"  {qualified} (opset {opset_of(model, domain)}) in {named}{more}")
    raise UnsupportedModelError(
        "these operators cannot be compiled:\n"
        + "\n".join(lines)
        + "\nExport the model without them, or express them in other standard ONNX operators."
    )
