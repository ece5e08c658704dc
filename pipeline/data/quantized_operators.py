"""The ONNX operators that make or read quantized integers."""

import onnx

from frontends.graph.traversal import model_nodes

# The position of the scale that an operator divides by before it rounds.
OUTPUT_SCALES = {
    "QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6, "QLinearAdd": 6, "QLinearMul": 6,
    "QLinearSigmoid": 3, "QLinearLeakyRelu": 3, "QLinearSoftmax": 3, "QLinearAveragePool": 3,
    "QLinearGlobalAveragePool": 3, "QLinearConcat": 0, "QLinearWhere": 7, "QGemm": 7,
}  # fmt: skip
# These round their input, with a scale that they choose.
DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul")
_READERS = (
    "ConvInteger", "DequantizeLinear", "GatherBlockQuantized", "MatMulInteger",
    "MatMulIntegerToFloat", "MatMulNBits", "QAttention", "QEmbedLayerNormalization",
)  # fmt: skip
QUANTIZED = frozenset({*OUTPUT_SCALES, *DYNAMIC, *_READERS})


def is_quantized(model: onnx.ModelProto) -> bool:
    return any(node.op_type in QUANTIZED for node in model_nodes(model))
