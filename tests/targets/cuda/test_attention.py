"""The attention kernel leaves out the tiles that masks hide, and no result changes for it."""

import numpy as np
import pytest

import pipeline
from pipeline.target_names import resolve_target
from tests.support.cuda.choosing import DEVICE, compile_for
from tests.support.cuda.taking_turns import TallWarps
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model, random_inputs, run_onnxruntime

LENGTH, LOWEST = 270, np.finfo("f").min
ROWS, COLUMNS = np.ogrid[:LENGTH, :LENGTH]
CAUSAL = COLUMNS <= ROWS


@pytest.fixture(scope="module")
def with_any_mask():
    model = parse_model(
        """g (float[2,n,16] q, float[2,n,16] k, float[2,n,16] v, float[n,n] mask) => (y)
            <float scale = {0.25}> {
            t = Transpose <perm = [0,2,1]> (k)  s = MatMul(q, t)  scaled = Mul(s, scale)
            masked = Add(scaled, mask)  p = Softmax(masked)  y = MatMul(p, v) }"""
    )
    return model, pipeline.compile(model, target="cuda:a100", device=DEVICE, verify=False)


@pytest.mark.parametrize(
    ("visible", "fill", "planted"),
    [
        (CAUSAL, -np.inf, None),
        (CAUSAL & (ROWS - COLUMNS < 40), -1e4, None),
        (CAUSAL & ((ROWS - COLUMNS < 20) | (COLUMNS < 3)), LOWEST, None),
        (CAUSAL & (COLUMNS >= 140), LOWEST, None),
        (CAUSAL & (COLUMNS >= 140), -np.inf, None),
        (CAUSAL, -np.inf, ("k", (1, -1, 5), np.nan)),
        (CAUSAL, LOWEST, ("v", (0, -2, 3), np.inf)),
        (CAUSAL, -1e4, ("k", (0, -1, 0), 1e6)),
        (CAUSAL, -np.inf, ("mask", (3, -1), np.nan)),
        (CAUSAL, -np.inf, ("mask", (200, 9), 4)),
    ],
    ids=[
        "causal", "a window", "a window and a sink", "rows that see every key alike",
        "rows that see no key", "a hidden NaN key", "a hidden infinite value",
        "a logit that outweighs the mask", "a NaN in the mask", "one bias in a visible tile",
    ],
)  # fmt: skip
def test_hidden_keys_count_exactly_where_they_would(with_any_mask, visible, fill, planted):
    model, compiled = with_any_mask
    inputs = random_inputs(compiled.inputs, LENGTH)
    inputs["mask"] = np.where(visible, 0, fill).astype("f")
    if planted:
        name, index, value = planted
        inputs[name][index] = value
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize(
    ("target", "precision", "fraction"),
    [("t4", "fp32", 2e-5), ("a100", "fp32", 2e-5), ("a100", "tf32", 2e-3), ("a100", "bf16", 2e-2)],
)
def test_a_warp_may_keep_32_queries(target, precision, fraction):
    model = parse_model(
        """g (float[150,12] q, float[12,40] k, float[40,20] v, float[150,40] bias) => (y) {
            s = MatMul(q, k)  b = Add(s, bias)  p = Softmax(b)  y = MatMul(p, v) }"""
    )
    spec = TallWarps(**vars(resolve_target(f"cuda:{target}")))
    compiled = compile_for(spec, model, f"cuda:{target}", precision)
    inputs = random_inputs(compiled.inputs)
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), fraction)


def test_two_causal_layers_share_a_summary_and_do_little_over_half_the_arithmetic():
    layers = " ".join(
        f"""t{i} = Transpose <perm = [0,2,1]> (x{i})  s{i} = MatMul(x{i}, t{i})
            m{i} = Where(visible, s{i}, lowest)  p{i} = Softmax(m{i})  y{i} = MatMul(p{i}, x{i})"""
        for i in range(2)
    )
    model = parse_model(
        f"""g (float[1,1024,64] x0, float[1,1024,64] x1, bool[1024] is_word) => (y0, y1)
            <float lowest = {{-3.4e38}}> {{
            visible = And(causal, is_word)  {layers} }}""",
        causal=np.tri(1024, dtype=bool),
    )
    compiled = pipeline.compile(model, target="cuda:a100", precision="fp16", verify=False)
    assert kinds(compiled) == ["attention_skipping", "attention_skipping", "fused", "fused"]
    inputs = random_inputs(compiled.inputs) | {"is_word": np.ones(1024, bool)}
    kernels = pipeline.profile(compiled, device="emulator", inputs=inputs).kernels
    assert sum(kernel.flops_executed for kernel in kernels) < 0.6 * 2 * 4 * 1024 * 1024 * 64


def test_onnx_s_causal_attention_skips_tiles_and_clears_a_row_that_sees_no_key():
    model = parse_model(
        """g (float[1,2,1024,64] q, float[1,1,1024,64] k, bool[1024,1024] mask) => (y) {
            y = Attention <is_causal = 1> (q, k, k, mask) }""",
        opset=23,
    )
    compiled = pipeline.compile(
        model, target="cuda:a100", precision="fp16", device=DEVICE, verify=False
    )
    inputs = random_inputs(compiled.inputs) | {"mask": np.ones((1024, 1024), bool)}
    kernels = pipeline.profile(compiled, device="emulator", inputs=inputs).kernels
    assert sum(kernel.tensor_core_flops for kernel in kernels) < 0.6 * 2 * 4 * 1024 * 1024 * 64
    inputs["mask"][700] = False
    expected = run_onnxruntime(model, inputs)["y"]
    expected[:, :, 700] = 0
    assert_close(compiled.run(inputs), {"y": expected}, 2e-3)
