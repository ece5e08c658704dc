"""Networks in ONNX, so that the kernels can be checked where PyTorch is not installed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from pipeline.diagnostics.demo.tour import EMBEDDED_MODEL
from pipeline.diagnostics.hardware_check.contents import DECODER, INDICES
from pipeline.diagnostics.hardware_check.generation.network import tiny_decoder
from pipeline.diagnostics.hardware_check.quantized_networks import (
    BLOCK_ROWS,
    block_layers,
    int8_layers,
)

_MIXED_LAYERS = """
<ir_version: 10, opset_import: ["" : 20]>
mixed (float[2,3,96,96] x) => (float[2,10] scores, float[2,144,96] tokens)
<int64[3] flat = {2, 96, 144}, int64[4] heads = {2, 144, 3, 32}, int64[3] whole = {2, 144, 96},
 int64[1] positions = {1}, float scale = {0.177}>
{
    a = Conv <pads = [2,2,2,2], strides = [2,2]> (x, stem)   b = Relu(a)
    c = Conv <pads = [1,1,1,1]> (b, wide)                    d = Relu(c)
    e = Conv <pads = [1,1,1,1], strides = [2,2], group = 64> (d, depthwise)
    f = Conv <pads = [1,1,1,1], strides = [2,2]> (e, deep)
    g = Reshape(f, flat)     h = Transpose <perm = [0,2,1]> (g)
    q = MatMul(h, query)     q4 = Reshape(q, heads)   qt = Transpose <perm = [0,2,1,3]> (q4)
    k = MatMul(h, key)       k4 = Reshape(k, heads)   kt = Transpose <perm = [0,2,3,1]> (k4)
    v = MatMul(h, value)     v4 = Reshape(v, heads)   vt = Transpose <perm = [0,2,1,3]> (v4)
    s = MatMul(qt, kt)       t = Mul(s, scale)        p = Softmax(t)
    m = MatMul(p, vt)        n = Transpose <perm = [0,2,1,3]> (m)   o = Reshape(n, whole)
    r = Add(o, h)            tokens = LayerNormalization(r, gain)
    pooled = ReduceMean <keepdims = 0> (tokens, positions)
    scores = MatMul(pooled, classes)
}"""
_WEIGHTS = {
    "stem": (32, 3, 5, 5), "wide": (64, 32, 3, 3), "depthwise": (64, 1, 3, 3),
    "deep": (96, 64, 3, 3), "query": (96, 96), "key": (96, 96), "value": (96, 96), "gain": (96,),
    "classes": (96, 10),
}  # fmt: skip
# Two chains of split products that depend on each other nowhere, after a check of indices.
_BRANCHES = """
<ir_version: 10, opset_import: ["" : 20]>
branches (int64[sequence] tokens) => (float[sequence,48] y)
{
    x = Gather(words, tokens)
    a = MatMul(x, left)      b = Relu(a)      c = MatMul(b, after)
    t = Tanh(x)              d = MatMul(t, right)
    s = Softmax(d)           y = Add(c, s)
}"""
_BRANCH_WEIGHTS = {
    "words": (64, 2048), "left": (2048, 64), "after": (64, 48), "right": (2048, 48),
}  # fmt: skip


@dataclass(frozen=True)
class PlainNetwork:
    """`sizes` and `limits` are as for a network in PyTorch."""

    build: Callable[[], onnx.ModelProto]
    sizes: tuple[dict[str, int], ...] = ({},)
    limits: dict[str, int] = field(default_factory=dict)


def _with_weights(text: str, shapes: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    model, generator = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        summed = shape[0] if len(shape) == 2 else math.prod(shape[1:])
        values = generator.standard_normal(shape) / math.sqrt(summed)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f"), name))
    return model


# They are checked whether PyTorch is installed or not.
QUANTIZED_NETWORKS = {
    "int8-layers": PlainNetwork(int8_layers),
    "block-layers": PlainNetwork(block_layers, tuple({"rows": rows} for rows in BLOCK_ROWS)),
}
PLAIN_NETWORKS = {
    "demo": PlainNetwork(lambda: onnx.load(EMBEDDED_MODEL)),
    "mixed-layers": PlainNetwork(lambda: _with_weights(_MIXED_LAYERS, _WEIGHTS)),
    "branches": PlainNetwork(
        lambda: _with_weights(_BRANCHES, _BRANCH_WEIGHTS),
        tuple({"sequence": length} for length in (9, 40, 23)),
        {INDICES: 64},
    ),
    **QUANTIZED_NETWORKS,
    DECODER: PlainNetwork(tiny_decoder),
}
