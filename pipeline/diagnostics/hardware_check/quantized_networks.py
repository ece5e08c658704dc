"""The check's networks in int8, and with weights in blocks."""

import math

import numpy as np
import onnx

from targets.ir.blocks.weights import packed_codes

# Its zero points are not 0, so the padding has to be filled. Some layers take signed bytes.
_INT8_LAYERS = """
<ir_version: 10, opset_import: ["" : 20]>
int8_layers (float[2,3,128,128] x)
  => (float[2,16,8,8] features, float[2,10] scores, float[32,16] split)
<float s = {0.015625}, uint8 z = {117}, int8 signed = {-9}, int8 none = {0},
 int64[2] long = {32, 4096}>
{
    q = QuantizeLinear(x, s, z)
    a = QLinearConv <pads = [2,2,2,2]> (q, s, z, stem, stem_scale, none, s, z)
    af = DequantizeLinear(a, s, z)   moved = QuantizeLinear(af, s, signed)
    u = QLinearConv <pads = [1,1,1,1]> (a, s, z, wide, wide_scale, none, s, z)
    v = QLinearConv <pads = [1,1,1,1]> (moved, s, signed, twin, twin_scale, none, s, signed)
    uf = DequantizeLinear(u, s, z)   vf = DequantizeLinear(v, s, signed)   both = Add(uf, vf)
    b = QuantizeLinear(both, s, z)
    c = QLinearConv <pads = [1,1,1,1], strides = [2,2], group = 64>
        (b, s, z, depthwise, depthwise_scale, none, s, z)
    d = QLinearConv(c, s, z, points, points_scale, none, s, z)
    cf = DequantizeLinear(c, s, z)   df = DequantizeLinear(d, s, z)   sum = Add(cf, df)
    e = QuantizeLinear(sum, s, signed)
    f = QLinearConv <pads = [1,1,1,1], strides = [4,4]>
        (e, s, signed, sparse, sparse_scale, none, s, signed)
    g = QLinearConv <pads = [1,1,1,1], strides = [2,2]>
        (f, s, signed, deep, deep_scale, none, s, signed)
    features = DequantizeLinear(g, s, signed)
    p = MaxPool <kernel_shape = [2,2], strides = [2,2]> (g)   rows = Flatten(p)
    sums = MatMulInteger(rows, classes, signed)   scores = Cast <to = 1> (sums)
    lines = Reshape(f, long)   sums2 = MatMulInteger(lines, narrow)   split = Cast <to = 1> (sums2)
}"""
_INT8_WEIGHTS = {
    "stem": (32, 3, 5, 5), "wide": (64, 32, 3, 3), "twin": (64, 32, 3, 3),
    "depthwise": (64, 1, 3, 3), "points": (64, 64, 1, 1), "sparse": (256, 64, 3, 3),
    "deep": (16, 256, 3, 3), "classes": (256, 10), "narrow": (4096, 16),
}  # fmt: skip
# Without VNNI, onnxruntime's sums saturate unless the weights have only 7 bits.
_LARGEST_WEIGHT = 63

# Each number of rows takes another of a layer's launches.
_BLOCK_LAYERS = """
<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
block_layers (float[rows,328] x) => (float[rows,40] y, float[1,72] pooled, float[rows,24] z)
<int64[1] down = {0}, int64[2] sixfold = {1, 6}>
{
    a = com.microsoft.MatMulNBits <K = 328, N = 96, bits = 4, block_size = 32>
        (x, first, first_scales)
    b = Relu(a)
    y = com.microsoft.MatMulNBits <K = 96, N = 40, bits = 8, block_size = 64>
        (b, second, second_scales, second_zeros)
    most = ReduceMax(b, down)
    pooled = com.microsoft.MatMulNBits <K = 96, N = 72, bits = 4, block_size = 16>
        (most, third, third_scales, third_zeros)
    long = Tile(x, sixfold)
    c = com.microsoft.MatMulNBits <K = 1968, N = 32, bits = 2, block_size = 64>
        (long, fourth, fourth_halves)
    d = com.microsoft.MatMulNBits <K = 32, N = 48, bits = 4, block_size = 32>
        (c, fifth, fifth_halves, fifth_zeros)
    z = com.microsoft.MatMulNBits <K = 48, N = 24, bits = 4, block_size = 16>
        (d, sixth, sixth_scales, sixth_fractions)
}"""
# Filters, blocks, the weights of a block, and their bits.
_BLOCK_WEIGHTS = {
    "first": (96, 11, 32, 4), "second": (40, 2, 64, 8), "third": (72, 6, 16, 4),
    "fourth": (32, 31, 64, 2), "fifth": (48, 1, 32, 4), "sixth": (24, 3, 16, 4),
}  # fmt: skip
BLOCK_ROWS = (1, 7, 13, 150)


def _with_arrays(text: str, arrays: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Those that no node reads are left out."""
    model = onnx.parser.parse_model(text)
    read = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name in read
    )
    return model


def int8_layers() -> onnx.ModelProto:
    """Every scale is a power of two, so no result depends on how floats are rounded."""
    generator, arrays = np.random.default_rng(0), {}
    for name, shape in _INT8_WEIGHTS.items():
        arrays[name] = generator.integers(-_LARGEST_WEIGHT, _LARGEST_WEIGHT, shape, np.int8, True)
        growth = arrays[name].std() * math.sqrt(math.prod(shape[1:]))
        arrays[f"{name}_scale"] = np.array(2.0 ** -round(math.log2(growth)), np.float32)
    return _with_arrays(_INT8_LAYERS, arrays)


def block_layers() -> onnx.ModelProto:
    generator, arrays = np.random.default_rng(0), {}
    for name, (filters, blocks, block, bits) in _BLOCK_WEIGHTS.items():
        codes = generator.integers(2**bits, size=(filters, blocks, block))
        scales = generator.uniform(1, 2, (filters, blocks)) / 2**bits / math.sqrt(blocks * block)
        arrays[name], arrays[f"{name}_scales"] = packed_codes(codes, bits), scales.astype("f")
        arrays[f"{name}_zeros"] = packed_codes(generator.integers(2**bits, size=scales.shape), bits)
        # Scales that fit halves, and zero points that are not whole, are each unpacked otherwise.
        arrays[f"{name}_halves"] = scales.astype(np.float16).astype("f")
        arrays[f"{name}_fractions"] = generator.uniform(0, 2**bits, scales.shape).astype("f")
    return _with_arrays(_BLOCK_LAYERS, arrays)
