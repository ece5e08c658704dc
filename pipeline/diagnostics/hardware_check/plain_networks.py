"""Networks in ONNX, so that the kernels can be checked where PyTorch is not installed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from pipeline.diagnostics.demo.tour import EMBEDDED_MODEL
from pipeline.diagnostics.hardware_check.contents import DECODER, INDICES
from pipeline.diagnostics.hardware_check.generation.network import tiny_decoder
from pipeline.diagnostics.hardware_check.palette import seeded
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
# Each paragraph reaches code that no usual network does:
# - split products with rows enough for TMA, a first layer too small for direct convolution, and a
#   convolution in 3D with computed weights;
# - infinity and NaN on tensor cores, and scores whose rounding errors would overflow a softmax;
# - an attention with wide heads, one in two passes, and one that must take its hidden tiles too.
_RARE_LAYERS = """
<ir_version: 10, opset_import: ["" : 20]>
rare (float[128,256] x, float[1,256,16,16] image, float[1,8,4,6,6] volume, float[9,8,3,3,3] filters,
      float[1,3,96,96] picture, float[40,256] wide, float[320,32] long)
  => (float[128,64] split, float[1,64,16,16] deep, float[1,9,2,4,4] solid, float[4096,64] special,
      float[1,32768] peaks, float[40,256] attended, float[320,32] gated, float[320,32] skipped,
      float[1,64,48,48] thin)
<int64[2] eightfold = {1, 8}, int64[2] tall = {4096, 64}, int64[2] flat = {1, -1}, float zero = {0},
 float one = {1}, float low = {-3}, float high = {3}, float edge = {0.995}, float huge = {3e10},
 float small = {0.1}>
{
    tiled = Tile(x, eightfold)   bent = Tanh(tiled)   split = MatMul(bent, narrowing)
    positive = Relu(image)       deep = Conv <pads = [1,1,1,1]> (positive, window)
    solid = Conv(volume, filters)
    thin = Conv <pads = [3,3,3,3], strides = [2,2]> (picture, stem)

    many = Reshape(tiled, tall)  is_top = Greater(many, edge)   gaps = Where(is_top, zero, one)
    spiky = Div(many, gaps)      sums = MatMul(spiky, mixing)   is_nan = IsNaN(sums)
    held = Clip(sums, low, high) special = Where(is_nan, zero, held)
    row = Reshape(x, flat)       scores = Mul(row, huge)        peaks = Softmax(scores)

    wt = Transpose(wide)   ws = MatMul(wide, wt)   wl = Mul(ws, small)   wp = Softmax(wl)
    attended = MatMul(wp, wide)
    lt = Transpose(long)   gs = MatMul(long, lt)   gl = Mul(gs, small)   gp = Softmax(gl)
    squared = Mul(gp, gp)  gated = MatMul(squared, long)
    t = Tanh(long)         ms = MatMul(t, lt)      masked = Add(ms, mask)   mp = Softmax(masked)
    skipped = MatMul(mp, long)
}"""
_RARE_WEIGHTS = {
    "narrowing": (2048, 64), "window": (64, 256, 3, 3), "stem": (64, 3, 7, 7), "mixing": (64, 64),
}  # fmt: skip
# The algorithms that take many launches, and sizes that the host reads in the middle of a call.
_SELECTIONS = """
<ir_version: 10, opset_import: ["" : 20]>
selections (float[3000] x, int64[3000] places, float[1,200,4] boxes, float[1,2,200] scores)
  => (float[5] best, float[3000] ranks, float[3000] gathered, float[3000] totals,
      float[1,found] spots, float[kept,3] survivors)
<int64[1] five = {5}, int64[1] all = {3000}, int64 along = {0}, float half = {0.5}>
{
    best, unused = TopK(x, five)
    sorted, order = TopK(x, all)     ranks = Cast <to = 1> (order)
    gathered = ScatterElements <reduction = "add"> (x, places, x)
    sums = CumSum(places, along)     totals = Cast <to = 1> (sums)
    is_high = Greater(x, half)       high = NonZero(is_high)   spots = Cast <to = 1> (high)
    chosen = NonMaxSuppression(boxes, scores, all, half)       survivors = Cast <to = 1> (chosen)
}"""
# Larger weights are from the palette, which keeps a pack small. But its numbers fit tf32, so they
# would leave a float32 product's corrections at zero.
_MOST_RANDOM_WEIGHTS = 60_000


@dataclass(frozen=True)
class PlainNetwork:
    """`sizes` and `limits` are as for a network in PyTorch."""

    build: Callable[[], onnx.ModelProto]
    sizes: tuple[dict[str, int], ...] = ({},)
    limits: dict[str, int] = field(default_factory=dict)


def _with_weights(text: str, shapes: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    model, generator = onnx.parser.parse_model(text), np.random.default_rng(0)
    for seed, (name, shape) in enumerate(shapes.items()):
        summed = shape[0] if len(shape) == 2 else math.prod(shape[1:])
        if math.prod(shape) > _MOST_RANDOM_WEIGHTS:
            values = seeded(shape, seed, -round(math.log2(summed) / 2))
        else:
            values = generator.standard_normal(shape) / math.sqrt(summed)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f"), name))
    return model


def _rare_layers() -> onnx.ModelProto:
    model = _with_weights(_RARE_LAYERS, _RARE_WEIGHTS)
    # The first queries see no key, so every key counts for them.
    mask = np.where(np.tri(320, k=-20), 0, np.finfo("f").min).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(mask, "mask"))
    return model


# PyTorch's networks cover what these two do, so they are checked only where it is missing.
STAND_INS = {
    "demo": PlainNetwork(lambda: onnx.load(EMBEDDED_MODEL)),
    "mixed-layers": PlainNetwork(lambda: _with_weights(_MIXED_LAYERS, _WEIGHTS)),
}
PLAIN_NETWORKS = {
    **STAND_INS,
    "branches": PlainNetwork(
        lambda: _with_weights(_BRANCHES, _BRANCH_WEIGHTS),
        tuple({"sequence": length} for length in (9, 40, 23)),
        {INDICES: 64},
    ),
    "rare-layers": PlainNetwork(_rare_layers),
    "selections": PlainNetwork(
        lambda: onnx.parser.parse_model(_SELECTIONS), limits={"places": 100}
    ),
    "int8-layers": PlainNetwork(int8_layers),
    "block-layers": PlainNetwork(block_layers, tuple({"rows": rows} for rows in BLOCK_ROWS)),
    DECODER: PlainNetwork(tiny_decoder),
}
