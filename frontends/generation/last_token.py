"""Compute logits for the last token only, and with them all that follows the last attention."""

import copy
from collections.abc import Sequence

import onnx

from frontends.generation.graphs import attributes_of
from frontends.generation.observing import BATCH, TOKENS, Observed
from frontends.graph.traversal import names_read

TO_THE_END = 2**63 - 1
# With inputs and results of [batch, tokens, width], these treat each token alone.
_TOKEN_WISE = {
    "Add", "BiasGelu", "Cast", "Clip", "Div", "Erf", "FastGelu", "Gelu", "Identity",
    "LayerNormalization", "MatMul", "MatMulNBits", "Mul", "Neg", "Pow", "QuickGelu",
    "RMSNormalization", "Reciprocal", "ReduceMean", "Relu", "Sigmoid",
    "SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
    "Slice", "Split", "Sqrt", "Sub", "Tanh",
}  # fmt: skip


def last_logits(observed: Observed, written: Sequence[str]) -> str:
    """[batch, vocabulary]. What the cache's `written` tensors need is computed for every token."""
    graph, logits = observed.graph, observed.decoder.logits
    in_full, shortened = set(written), []
    for node in reversed(graph.nodes([logits, *written])):
        is_idle = node.op_type == "Reshape" and _has_tokens(observed, node.input[0], node.output[0])
        if in_full.isdisjoint(node.output) and (is_idle or _is_token_wise(observed, node)):
            shortened.append(node)
            in_full.update(name for name in node.input if not _has_tokens(observed, name))
        else:
            in_full.update(names_read(node))
    bounds = [graph.constant([number]) for number in (-1, TO_THE_END, 1)]
    names: dict[str, str] = {}

    def last(name: str) -> str:
        return names.get(name) or graph.add("Slice", name, *bounds)

    for node in reversed(shortened):
        if node.op_type == "Reshape":
            names[node.output[0]] = last(node.input[0])
            continue
        short = copy.deepcopy(node)
        short.input[:] = [last(n) if _has_tokens(observed, n) else n for n in node.input]
        short.output[:] = [name and graph.new_name(f"{name}/last") for name in node.output]
        graph.producers |= dict.fromkeys(filter(None, short.output), short)
        names.update(zip(node.output, short.output, strict=True))
    return graph.add("Squeeze", last(logits), graph.constant([1]))


def _has_tokens(observed: Observed, *names: str) -> bool:
    """Whether each is [batch, tokens, width]."""
    shapes = (observed.shape(name) or () for name in names)
    return all(len(s) == 3 and s[:2] == (BATCH, TOKENS) and not s[2].axes for s in shapes)


def _is_token_wise(observed: Observed, node: onnx.NodeProto) -> bool:
    others = [observed.shape(name) or () for name in node.input if not _has_tokens(observed, name)]
    is_norm = node.op_type.endswith("Normalization")
    return (
        node.op_type in _TOKEN_WISE
        and _has_tokens(observed, *filter(None, node.output))
        and len(others) < len(node.input)
        and not any(size.axes for shape in others for size in shape)
        and (not is_norm or attributes_of(node).get("axis", -1) in (-1, 2))
        and (node.op_type != "MatMul" or len(others) == 1)
    )
