"""Judge a quantized model layer by layer, where its outputs alone would show too little.

One value that rounds the other way changes many in the next layer, and soon the difference is as
large as the quantization's own error. So the graph is cut before each layer, and the reference
computes each piece from the build's own integers. Within a piece, a step cannot spread.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from frontends.graph.traversal import names_read
from pipeline.verification.judging.block_rounding import may_round_blocks

# For each kind of layer, the position of its weights. Its activations come first.
_WEIGHTS = {
    "Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1, "QAttention": 1, "QGemm": 3, "QLinearConv": 3, "QLinearMatMul": 3,
}  # fmt: skip
_ON_FLOATS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVES = ("Flatten", "Identity", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# The nudge is far larger than a float's error, so a right build moves fewer elements than it does.
_COUNT_MARGIN, _SIZE_MARGIN = 2, 2
# If the nudge moves more than this share of a piece's elements, the piece shows nothing.
_MOST_MOVED = 0.25


def layer_inputs(model: onnx.ModelProto) -> list[str]:
    """The computed integers that layers with weights read, or the floats that they round.

    A build has them in memory anyway.
    """
    makers = {name: node for node in model.graph.node for name in node.output}
    varying, found = {value.name for value in model.graph.input}, []
    for node in model.graph.node:
        if varying.intersection(names_read(node)):
            varying.update(node.output)
        weights = 1 if may_round_blocks(node) else _WEIGHTS.get(node.op_type)
        if weights is None or node.input[weights] in varying:
            continue
        name = node.input[0]
        if node.op_type in _ON_FLOATS:
            while name in makers and makers[name].op_type in _MOVES:
                name = makers[name].input[0]
            if name not in makers or makers[name].op_type != "DequantizeLinear":
                continue
            name = makers[name].input[0]
        if name in makers and name in varying:
            found.append(name)
    return [*dict.fromkeys(found)]


def differs_only_by_steps(
    ours: np.ndarray, plain: np.ndarray, nudged: Sequence[np.ndarray], fraction: float
) -> bool:
    """Whether no more elements differ, and by no more, than when the rounding is nudged."""
    if any(x.shape != plain.shape for x in (ours, *nudged)):
        return False
    if not np.array_equal(np.isfinite(ours), finite := np.isfinite(plain)):
        return False
    right = plain[finite].astype(np.float64)
    noise = fraction * np.abs(right).max(initial=0) if plain.dtype.kind == "f" else 0

    def steps(values: np.ndarray) -> np.ndarray:
        errors = np.abs(values[finite] - right)
        return errors[~(errors <= noise)]

    own, theirs = steps(ours), [*map(steps, nudged)]
    moved = sum(map(len, theirs))
    if not len(own):
        return True
    largest = max(each.max(initial=0) for each in theirs)
    is_telling = moved <= _MOST_MOVED * len(nudged) * right.size
    return is_telling and len(own) <= _COUNT_MARGIN * moved and own.max() <= _SIZE_MARGIN * largest
