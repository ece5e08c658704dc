"""Weights in a few bits stay packed, however the file spells them."""

import ml_dtypes
import numpy as np
import pytest

import pipeline
from pipeline.runtime.format.artifact import read_artifact
from tests.support import oracle
from tests.support.block_weights import BlockLayer
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model

rng = np.random.default_rng(0)


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return np.asarray(rng.uniform(0.01, 0.02, shape), np.float32)


def stored_bytes(model, folder):
    model.save(folder / "model.tvmp")
    return len(read_artifact(folder / "model.tvmp").weights)


def file_bytes(weights):
    return sum(x.nbytes // (2 if "int4" in x.dtype.name else 1) for x in weights.values())


def test_dequantized_weights_of_matmuls(tmp_path):
    weights = {
        "w1": integers(ml_dtypes.int4, 72, 48), "s1": scales(3, 48), "z1": integers(ml_dtypes.int4, 3, 48),
        "w2": integers(np.int8, 32, 72), "s2": scales(32),
        "w3": integers(np.uint8, 72, 16), "s3": scales(), "z3": np.array(131, np.uint8),
        "w4": integers(np.uint8, 72, 32), "s4": scales(72), "z4": integers(np.uint8, 72),
        "w5": integers(ml_dtypes.uint4, 72, 64), "s5": scales(72, 2),
    }  # fmt: skip
    model = oracle.check(
        "cpu",
        """g (float[2,72] x) => (by_block, by_filter, whole, by_channel, across) {
            a = DequantizeLinear <axis = 0, block_size = 32> (w1, s1, z1)  by_block = MatMul(x, a)
            b = DequantizeLinear <axis = 0> (w2, s2)
            by_filter = Gemm <transB = 1, alpha = 0.5> (x, b, s2)
            c = DequantizeLinear(w3, s3, z3)  whole = MatMul(x, c)
            d = DequantizeLinear <axis = 0> (w4, s4, z4)  by_channel = MatMul(x, d)
            e = DequantizeLinear <axis = 1, block_size = 32> (w5, s5)  across = MatMul(x, e) }""",
        **weights,
    )
    assert kinds(model).count("block_matmul") == 4
    assert stored_bytes(model, tmp_path) < 1.15 * file_bytes(weights)


TIED = {
    "MatMulNBits": """table = Reshape(y_b, rows)
        e = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, y_s, y_z)  h = Tanh(e)
        y = com.microsoft.MatMulNBits <K = 64, N = 250, bits = 4, block_size = 32> (h, y_b, y_s, y_z)""",
    "DequantizeLinear": """table = DequantizeLinear <axis = 0> (w, s)  e = Gather(table, ids)
        h = Tanh(e)  t = Transpose(table)  y = MatMul(h, t)""",
}


@pytest.mark.parametrize("spelling", TIED)
def test_a_tied_embedding_is_stored_once(tmp_path, device, spelling):
    weights = {"w": integers(np.int8, 250, 64), "s": scales(250)}
    if spelling == "MatMulNBits":
        weights = {**BlockLayer(64, 250, zeros="packed").weights("y"), "rows": np.array([250, 32])}
    text = f"g (int64[3] ids) => (e, y) {{ {TIED[spelling]} }}"
    model = oracle.check(device, text, {"ids": [0, 249, -17]}, **weights)
    assert stored_bytes(model, tmp_path) < 1.15 * file_bytes(weights)


def test_tables_stay_integers(tmp_path):
    weights = {
        "narrow": integers(np.int8, 500, 6), "s": scales(),
        "columns": integers(np.uint8, 200, 16), "t": scales(16), "z": integers(np.uint8, 16),
        "blocks": integers(ml_dtypes.int4, 208, 40), "u": scales(208, 3).astype(np.float16),
    }  # fmt: skip
    model = oracle.check(
        "cpu",
        """g (int64[n] ids) => (a, b, c) {
            x = DequantizeLinear(narrow, s)  a = Gather(x, ids)
            y = DequantizeLinear(columns, t, z)  b = Gather(y, ids)
            w = DequantizeLinear <block_size = 16> (blocks, u)  c = Gather(w, ids) }""",
        {"ids": [0, 199, -3]},
        **weights,
    )
    assert stored_bytes(model, tmp_path) < 1.15 * file_bytes(weights)
    with pytest.raises(pipeline.PipelineError, match="out of range"):
        model.run({"ids": np.array([200])})


def test_reordered_channels_and_weights_from_an_input():
    layer, x = (
        BlockLayer(64, 10, block=16, zeros="packed"),
        rng.standard_normal((2, 64), np.float32),
    )
    orders = {"shuffled": rng.permutation(64) // 16, "uneven": rng.integers(0, 4, 64)}
    given = layer.node("given", "x").replace("given_b", "codes")
    text = f"""g (float[2,64] x, uint8[10,4,8] codes) => (shuffled, uneven, given) {{
        {"".join(layer.node(name, "x", f"{name}_g") for name in orders)} {given} }}"""
    weights = {f"{name}_g": order.astype(np.int32) for name, order in orders.items()}
    weights |= layer.weights("shuffled") | layer.weights("uneven") | layer.weights("given")
    codes = weights.pop("given_b")
    model = pipeline.compile(parse_model(text, **weights), target="cpu", verify=False)
    steps = layer.codes.reshape(10, 64)
    expected = {
        name: (x @ ((steps - layer.each_zero[:, g]) * layer.scales[:, g]).T).astype(np.float32)
        for name, g in orders.items()
    }
    assert_close(model.run({"x": x, "codes": codes}), {**expected, "given": layer.result(x)})


def test_tvm_s_own_kernels_unpack_them_too():
    layer = BlockLayer(40, 5, block=16, zeros="packed")
    model = parse_model(
        f"g (float[2,40] x) => (y) {{ {layer.node('y', 'x')} }}", **layer.weights("y")
    )
    compiled = pipeline.compile(model, target="cpu", opt_level=1)
    assert compiled.verification.passed


def test_halves_a_vector_and_an_omitted_projection():
    layer = BlockLayer(40, 20, block=16, zeros="packed")
    weights = layer.weights("y") | layer.weights("omitted")
    weights |= {"y_s": layer.scales.astype(np.float16), "omitted_b": np.zeros((0, 3, 8), np.uint8)}
    nodes = layer.node("y", "x") + layer.node("omitted", "t", "", "bias")
    text = f"g (float16[40] x, float[2,40] t) => (y, omitted) {{ {nodes} }}"
    oracle.check("cpu", text, fraction=2e-3, bias=(20,), **weights)
