import numpy as np
import onnx
import pytest
from onnx import TensorProto

import pipeline
from tests.support.models import parse_model

rng = np.random.default_rng(0)


def steps(*shape, dtype=np.uint8):
    # Small enough for onnxruntime's 16-bit sums not to saturate on a CPU without VNNI.
    return rng.integers(0, 60, shape).astype(dtype)


def number(value, dtype=np.float32):
    return np.array(value, dtype)


def test_fused_products_and_activations(check):
    check(
        """g (float[2,3,4,4] x, float[3,4] m) => (a, b, c, d, e, f) {
            a = com.microsoft.FusedConv <activation = "HardSigmoid", activation_params = [0.3, 0.4]> (x, w, p, x)
            b = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.2, transB = 1> (m, m, p)
            c = com.microsoft.FusedMatMul <alpha = 0.5, transA = 1, transBatchA = 1, transBatchB = 1> (x, x)
            d = com.microsoft.BiasGelu(x, q)
            e = com.microsoft.FastGelu(x, q)
            f = com.microsoft.QuickGelu(x) }""",
        w=(3, 3, 1, 1),
        p=(3,),
        q=(4,),
    )


def test_an_optimised_encoder_layer(check):
    check(
        """g (int32[b,s] ids, int32[b,s] mask) => (y, sum, z, counts) {
            x, counts = com.microsoft.EmbedLayerNormalization(ids, mask, table, table, table, p, p, mask)
            a = com.microsoft.Attention <num_heads = 2> (x, w, bias, counts)
            y, "", "", sum = com.microsoft.SkipLayerNormalization(a, x, p, p, p)
            c = com.microsoft.Attention <num_heads = 4, unidirectional = 1> (y, w, bias, mask)
            z = com.microsoft.SkipSimplifiedLayerNormalization(c, y, p) }""",
        {"ids": [[1, 5, 2], [7, 0, 0]], "mask": [[1, 1, 1], [1, 0, 0]]},
        {"ids": [[4]], "mask": [[1]]},
        table=(9, 8),
        p=(8,),
        w=(8, 24),
        bias=(24,),
    )


def test_attention_with_a_past(check):
    check(
        """g (float[2,s,8] x, float[2,2,p,4] past, int32[2,t] mask, int64[1] start) => (y, keys, values, turned, z, present) {
            y, keys, values = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, x, x, bias, mask, , past, past)
            turned = com.microsoft.RotaryEmbedding <interleaved = 1> (x, start, cos, sin)
            zero = Constant <value_ints = [0]> ()
            one = Unsqueeze(past, zero)
            both = Concat <axis = 0> (one, one)
            z, present = com.microsoft.Attention <num_heads = 2> (x, w, bias, mask, both) }""",
        {"x": (2, 2, 8), "past": (2, 2, 3, 4), "mask": [[1, 1, 1, 1, 1], [0, 1, 1, 1, 1]], "start": [3]},
        bias=(24,),
        w=(8, 24),
        cos=(9, 2),
        sin=(9, 2),
    )  # fmt: skip


@pytest.mark.parametrize("options", ["do_rotary = 1", "local_window_size = 2, softcap = 1.5, smooth_softmax = 1"])  # fmt: skip
def test_group_query_attention_on_a_prompt_and_then_a_token(check, options):
    check(
        f"""g (float[2,s,64] q, float[2,s,32] k, float[2,2,p,16] past, int32[2] last, int32 total) => (y, keys, values) {{
            y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, {options}>
                (q, k, k, past, past, last, total, cos, sin) }}""",
        {"q": (2, 4, 64), "k": (2, 4, 32), "past": (2, 2, 0, 16), "last": [3, 3], "total": 4},
        {"q": (2, 1, 64), "k": (2, 1, 32), "past": (2, 2, 4, 16), "last": [4, 4], "total": 5},
        cos=(9, 8),
        sin=(9, 8),
    )


def test_quantized_products(check):
    check(
        """g (float[3,40] x, uint8[3,40] q) => (a, b, c, d, e) {
            a = com.microsoft.DynamicQuantizeMatMul(x, m, scales, z, scales)
            b = com.microsoft.MatMulIntegerToFloat(q, m, s, scales, z, z)
            c = com.microsoft.QGemm(q, s, z, m, s, z, sums)
            d = com.microsoft.MatMulNBits <K = 40, N = 5, bits = 4, block_size = 16> (x, packed, block_scales, zeros)
            e = com.microsoft.MatMulNBits <K = 40, N = 5, bits = 4, block_size = 16> (x, packed, block_scales) }""",
        {"q": steps(3, 40)},
        m=steps(40, 5),
        scales=(5,),
        s=number(0.1),
        z=number(7, np.uint8),
        sums=steps(5, dtype=np.int32),
        packed=steps(5, 3, 8) * 4 + 1,
        block_scales=(5, 3),
        zeros=steps(5, 2) * 3,
    )


def test_quantized_layers(check):
    check(
        """g (uint8[1,2,3,3] x, uint8[1,2,3,3] y) => (a, b, c, d, e, f, h, i) {
            a = com.microsoft.QLinearAdd(x, s, z, y, t, z, u, z)
            b = com.microsoft.QLinearMul(x, s, z, y, t, z, u, z)
            c = com.microsoft.QLinearSigmoid(x, s, z, t, z)
            d = com.microsoft.QLinearLeakyRelu <alpha = 0.3> (x, s, z, u, z)
            e = com.microsoft.QLinearConcat <axis = 1> (u, z, x, s, z, y, t, z)
            f = com.microsoft.QLinearGlobalAveragePool(x, s, z, u, z)
            h = com.microsoft.QLinearAveragePool <kernel_shape = [2, 2]> (x, s, z, u, z)
            i = com.microsoft.QLinearGlobalAveragePool <channels_last = 1> (x, s, z, u, z) }""",
        {"x": steps(1, 2, 3, 3), "y": steps(1, 2, 3, 3)},
        s=number(0.113),
        t=number(0.0171),
        u=number(0.0937),
        z=number(30, np.uint8),
    )


def test_a_quantized_encoder(check):
    check(
        """g (int32[2,3] ids, int32[2,3] mask, uint8[2,3,8] q) => (x, counts, y, chosen, shares) {
            x, counts = com.microsoft.QEmbedLayerNormalization(ids, mask, table, table, table, p, p, mask, s, s, s, s, s, z, z, z, z, z)
            y = com.microsoft.QAttention <num_heads = 2> (q, w, bias, t, t, mask, z, z)
            low = Less(q, p)
            chosen = com.microsoft.QLinearWhere(low, q, s, z, p, t, z, u, z)
            shares = com.microsoft.QLinearSoftmax <opset = 13> (q, s, z, fine, none) }""",
        {"ids": [[1, 5, 2], [7, 0, 0]], "mask": [[1, 1, 1], [1, 0, 0]], "q": steps(2, 3, 8)},
        table=steps(9, 8), p=steps(8), w=steps(8, 24), bias=(24,), s=number(0.113), t=number(0.0171),
        u=number(0.0937), z=number(30, np.uint8), fine=number(1 / 256), none=number(0, np.uint8),
    )  # fmt: skip


def test_a_quantized_lstm_differs_only_by_onnxruntime_s_rounding_of_the_states():
    model = parse_model(
        """g (float[5,2,8] x) => (y) {
            y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 4> (x, w, r, b, , , , , s, z, s, z) }""",
        w=steps(1, 8, 16), r=steps(1, 4, 16), b=(1, 32), s=number([0.02]), z=number([30], np.uint8),
    )  # fmt: skip
    (output,) = pipeline.compile(model, target="cpu").verification.outputs
    assert output.passed and output.max_abs_error < output.scale / 50


def test_lookups_in_quantized_tables(check):
    int4, uint4 = map(onnx.helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4))
    check(
        """g (int64[n,2] ids) => (signed, unsigned, packed, crumbs, bytes) {
            signed = com.microsoft.GatherBlockQuantized <block_size = 16, gather_axis = 1, quantize_axis = 0> (int4s, ids, halves, int4_zeros)
            unsigned = com.microsoft.GatherBlockQuantized <block_size = 16> (uint4s, ids, three)
            packed = com.microsoft.GatherBlockQuantized <block_size = 16> (table, ids, three, zeros)
            crumbs = com.microsoft.GatherBlockQuantized <block_size = 32, bits = 2> (table, ids, three)
            bytes = com.microsoft.GatherBlockQuantized <block_size = 16, bits = 8> (table, ids, two, zeros) }""",
        {"ids": [[0, 6], [-1, 3], [-7, 2]]},
        {"ids": [[7, -8]]},
        fraction=1e-3,
        int4s=rng.integers(-8, 8, (20, 7)).astype(int4),
        int4_zeros=rng.integers(-8, 8, (2, 7)).astype(int4),
        halves=rng.standard_normal((2, 7)).astype(np.float16),
        uint4s=rng.integers(0, 16, (7, 40)).astype(uint4),
        table=rng.integers(0, 256, (7, 24), np.uint8),
        zeros=rng.integers(0, 256, (7, 2), np.uint8),
        two=(7, 2),
        three=(7, 3),
    )
