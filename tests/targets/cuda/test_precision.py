"""What tf32, fp16 and bf16 round, and what they leave alone."""

import numpy as np
import pytest

import pipeline
from tests.support.cuda.choosing import DEVICE, eighths
from tests.support.models import assert_close, parse_model, random_inputs, run_onnxruntime

IDENTITY = np.eye(16, dtype=np.float32)


def build(model, precision="fp16", **options):
    options = {"target": "cuda:sm_80", "device": DEVICE, "verify": False, **options}
    return pipeline.compile(model, precision=precision, **options)


def chain(middle, **weights):
    """Two layers that change nothing, from x to a and from b to y."""
    text = f"g (float[8,16] x) => (y) {{ a = MatMul(x, one)  {middle}  y = MatMul(b, one) }}"
    return parse_model(text, one=IDENTITY, **weights)


@pytest.mark.parametrize(
    ("target", "precision", "options", "message"),
    [
        ("cpu", "fp16", {}, "has no fp16 mode"),
        ("cpu", "tf32", {}, "has no tf32 mode"),
        ("cuda:t4", "bf16", {}, "sm_75 has no bf16 mode"),
        ("cuda:t4,a100", "tf32", {}, "sm_75 has no tf32 mode"),
        ("cuda:sm_80", "fp16", {"opt_level": 1}, "--opt-level 1 has no fp16 mode"),
        ("cuda:sm_80", "fp16", {"keep_fp32": ["MatMul0"]}, 'Did you mean "MatMul_0"'),
    ],
)
def test_a_mode_that_is_not_there_is_refused(target, precision, options, message):
    with pytest.raises(pipeline.UsageError, match=message):
        pipeline.compile(chain("b = Relu(a)"), target=target, precision=precision, **options)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_factors_are_rounded_to_nearest_and_sums_are_not(precision):
    model = parse_model(
        "g (float[8,4096] x) => (y) { y = MatMul(x, w) }", w=np.full((4096, 8), 1 + 3 / 4096, "f")
    )
    x = np.full((8, 4096), 1 + 7 / 4096, np.float32)
    y = build(model, precision).run({"x": x})["y"]
    assert y.dtype == np.float32
    # Cutting the low bits off would be wrong by 2e-3, and adding in halves by far more.
    np.testing.assert_allclose(y, 4096 * (1 + 1 / 1024) * (1 + 2 / 1024), rtol=2e-5)


def test_casts_are_no_kernels_and_weights_are_halves():
    model = parse_model(
        """g (int64[40] ids) => (y) {
            e = Gather(table, ids)  a = MatMul(e, w)  r = Relu(a)  y = MatMul(r, w) }""",
        table=(2048, 64),
        w=(64, 64),
    )
    full, half = (build(model, precision) for precision in ("fp32", "fp16"))
    assert [k.nodes for k in half.kernels] == [k.nodes for k in full.kernels]
    weights = pipeline.runtime.model.artifact_of(half).manifest.weights
    assert {weight.dtype for weight in weights} == {"float16"}
    inputs = {"ids": np.arange(40) * 50}
    assert_close(half.run(inputs), run_onnxruntime(model, inputs), 2e-3)


def test_overflow_gives_infinity_unless_the_nodes_are_kept():
    model, x = chain("b = Mul(a, k)", k=np.float32(1000)), np.full((8, 16), 100, np.float32)
    assert not np.isfinite(build(model).run({"x": x})["y"]).any()
    kept = build(model, keep_fp32=["Mul_1", "MatMul_2"])
    np.testing.assert_array_equal(kept.run({"x": x})["y"], x * 1000)
    assert pipeline.rebuild(kept, verify=False, device=DEVICE).run({"x": x})["y"][0, 0] == 1e5


def test_bf16_rounds_to_eight_bits_stores_sixteen_and_does_not_overflow():
    model = chain("b = Mul(a, k)", k=np.float32(512))
    compiled = build(model, "bf16", verify=True)
    assert compiled.verification.passed
    artifact = pipeline.runtime.model.artifact_of(compiled)
    assert {weight.dtype for weight in artifact.manifest.weights} == {"uint16"}
    assert artifact.manifest.rounding.results == ("Mul_1",)
    x = np.full((8, 16), 2.0**100 * (1 + 7 / 1024), np.float32)
    np.testing.assert_array_equal(compiled.run({"x": x})["y"], 2.0**109 * (1 + 1 / 128))


def test_a_branch_is_kept_with_all_that_is_in_it():
    model = parse_model(
        """g (float[8,16] x, bool c) => (y) { [choice] y = If(c) <
            then_branch = t () => (float[8,16] p) { p = MatMul(x, one) },
            else_branch = e () => (float[8,16] n) { n = Neg(x) }> }""",
        one=IDENTITY,
    )
    inputs = {"x": np.full((8, 16), 1e5, np.float32), "c": np.array(True)}
    assert not np.isfinite(build(model).run(inputs)["y"]).any()
    np.testing.assert_array_equal(build(model, keep_fp32=["choice"]).run(inputs)["y"], 1e5)


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_a_layer_whose_weights_do_not_fit_stays_in_fp32(scale):
    rng = np.random.default_rng(0)
    model = parse_model(
        "g (float[8,16] x) => (y) { y = MatMul(x, w) }", w=eighths(rng, 16, 16) * scale
    )
    inputs = {"x": rng.standard_normal((8, 16), np.float32)}
    assert_close(build(model).run(inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize(
    "large",
    ["l = Mul(a, a)", "l = Exp(a)", "l = Mul(a, huge)", "l = Add(a, huge)", "l = Div(a, small)"],
)
def test_values_of_any_magnitude_are_not_kept_as_halves(large):
    # Two kernels read `l`, so it is stored.
    model = chain(
        f"{large}  m = ReduceMax <keepdims = 1> (l)  b = Div(l, m)",
        huge=np.float32(1e5),
        small=np.float32(1e-4),
    )
    inputs = {"x": np.full((8, 16), 20 if "Exp" in large else 300, np.float32)}
    assert_close(build(model).run(inputs), run_onnxruntime(model, inputs))


def test_outputs_and_what_follows_the_last_layer_are_not_rounded():
    model = parse_model(
        """g (float[8,16] x) => (a, y, z) {
            a = MatMul(x, w)  y = MatMul(a, one)  p = MatMul(x, v)  z = LogSoftmax <axis = 0> (p) }""",
        w=eighths(np.random.default_rng(0), 16, 16) * 127,
        v=eighths(np.random.default_rng(1), 16, 16) * 127,
        one=IDENTITY,
    )
    inputs = {"x": eighths(np.random.default_rng(2), 8, 16)}
    found, wanted = build(model).run(inputs), run_onnxruntime(model, inputs)
    assert_close({n: found[n] for n in "az"}, {n: wanted[n] for n in "az"}, 1e-6)
    np.testing.assert_array_equal(found["y"], wanted["a"].astype(np.float16))


def test_nodes_that_are_not_ours_get_float32():
    model = chain("r = Relu(a)  s, i = TopK(r, sixteen)  b = Add(s, r)", sixteen=np.array([16]))
    compiled = build(model)
    inputs = random_inputs(compiled.inputs)
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 2e-3)


def test_a_model_that_is_in_halves_itself_uses_tensor_cores():
    weights = (np.random.default_rng(0).standard_normal((32, 32)) / 6).astype(np.float16)
    model = parse_model(
        "g (float16[24,32] x) => (y) { a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, w) }", w=weights
    )
    compiled = build(model, verify=True)
    assert compiled.outputs[0].dtype == "float16"
    assert [k.tensor_core for k in pipeline.profile(compiled).kernels] == [True, True]
