"""`--precision bf16` on the CPU. Small whole numbers are exact in it, so sums must be equal."""

import numpy as np
import pytest

import pipeline
from pipeline.building import options as build_options
from pipeline.runtime.model import artifact_of
from targets.cpu.spec import BF16_LEVEL, CPU_LEVELS, with_fast_bf16
from tests.support.candidates import built_with, tasks_of
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model, run_onnxruntime
from tests.support.other_processors import with_bf16

RNG = np.random.default_rng(0)


@pytest.fixture
def build(monkeypatch):
    cpu = with_bf16(build_options.resolve_target("cpu"))
    monkeypatch.setattr(build_options, "resolve_target", lambda *_: cpu)
    return lambda model, **options: pipeline.compile(
        model, target="cpu", precision="bf16", **{"verify": False, **options}
    )


def signs(*shape):
    """Mostly zeros, so that sums stay under 256."""
    return RNG.choice(np.array([-1, 0, 1], "f"), shape, p=[0.1, 0.8, 0.1])


def layers():
    return parse_model(
        """g (float[n,3,9,11] x) => (y) {
            a = Conv <pads = [1,2,1,0], strides = [1,2]> (x, stem)  r = Relu(a)
            d = Conv <group = 20, pads = [1,1,1,1]> (r, own)  s = Add(d, r)
            p = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (s)
            e = Conv <group = 2> (p, grouped)  k = Clip(e, low, high)
            odd = Slice(k, one, end, one)
            y = Conv(odd, last) }""",
        stem=signs(20, 3, 3, 3), own=signs(20, 1, 3, 3), grouped=signs(38, 10, 1, 1),
        last=signs(5, 37, 2, 2), low=np.float32(-99), high=np.float32(99),
        one=np.array([1]), end=np.array([38]),
    )  # fmt: skip


def test_layers_of_every_kind_keep_their_tensors_in_16_bits(build):
    compiled = build(model := layers())
    assert {w.dtype for w in artifact_of(compiled).manifest.weights} == {"uint16"}
    for batch in (1, 3):
        inputs = {"x": RNG.integers(-2, 3, (batch, 3, 9, 11)).astype("f")}
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 0)


def test_a_picture_s_planes_are_rounded_as_they_are_interleaved(build):
    model = parse_model(
        "g (float[1,4,9,11] x) => (y) { n = Sub(x, mean)  y = Conv(n, w) }",
        mean=np.arange(4, dtype="f").reshape(4, 1, 1),
        w=signs(16, 4, 3, 3),
    )
    inputs = {"x": RNG.integers(-2, 3, (1, 4, 9, 11)).astype("f")}
    assert_close(build(model).run(inputs), run_onnxruntime(model, inputs), 0)


def test_factors_are_rounded_to_the_nearest_and_sums_are_not(build):
    model = parse_model(
        "g (float[4,512] x) => (y) { y = MatMul(x, w) }", w=np.full((512, 8), 1 + 3 / 512, "f")
    )
    x = np.full((4, 512), 2.0**100 * (1 + 7 / 512), np.float32)
    x[2, 7], x[3, 8] = np.uint32(0x7FFFFFFF).view(np.float32), -np.inf
    y = build(model).run({"x": x})["y"]
    np.testing.assert_allclose(y[:2], 2.0**109 * (1 + 1 / 128) * (1 + 2 / 128), rtol=1e-5)
    assert np.isnan(y[2]).all() and np.isneginf(y[3]).all()


@pytest.mark.parametrize("width", [32, 7])
def test_attention_and_matmul_at_odd_and_even_lengths(build, width):
    model = parse_model(
        f"""g (float[2,t,{width}] x) => (y, z) {{
            q = MatMul(x, w)  k = MatMul(x, v)  turned = Transpose <perm = [0,2,1]> (k)
            scores = MatMul(q, turned)  shares = Softmax(scores)  mixed = MatMul(shares, k)
            y = MatMul(mixed, w)
            across = Transpose <perm = [0,2,1]> (x)  z = MatMul(across, q) }}""",
        w=signs(width, width),
        v=signs(width, width),
    )
    compiled = build(model)
    assert {"attention", "matmul"} <= set(kinds(compiled))
    for length in (1, 70, 33):
        inputs = {"x": RNG.integers(-1, 2, (2, length, width)).astype("f")}
        outputs, expected = compiled.run(inputs), run_onnxruntime(model, inputs)
        assert_close(outputs, expected, 1e-2)
        np.testing.assert_array_equal(outputs["z"], expected["z"])


@pytest.mark.parametrize("keys", [21, 301])
@pytest.mark.parametrize("kept", [(), ("softmax",)])
def test_attention_takes_keys_in_16_bits_whether_or_not_it_is_kept_in_fp32(build, keys, kept):
    model = parse_model(
        f"""g (float[2,{keys},24] x) => (y) {{
            q = MatMul(x, w)  k = MatMul(x, v)  turned = Transpose <perm = [0,2,1]> (k)
            scores = MatMul(q, turned)  [softmax] shares = Softmax(scores)  y = MatMul(shares, k) }}""",
        w=signs(24, 24) / 2,
        v=signs(24, 24),
    )
    compiled = build(model, keep_fp32=kept)
    assert "attention" in kinds(compiled)
    inputs = {"x": RNG.integers(-1, 2, (2, keys, 24)).astype("f")}
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 1e-5 if kept else 4e-3)


def winograd_layer(shape, weights):
    text = f"g (float[{shape}] x) => (y) {{ y = Conv <pads = [1,1,0,2]> (x, w) }}"
    return parse_model(text, w=weights)


def test_every_winograd_plan_rounds_nothing_that_bf16_can_hold(build):
    model = winograd_layer("n,258,13,9", signs(133, 258, 3, 3))
    options = build_options.build_options("cpu", pipeline.settings.BuildSettings(precision="bf16"))
    (task,) = tasks_of(model, options).values()
    names = [name for name in task.candidates if name.startswith("winograd")]
    assert {name.split()[1] for name in names} == {"F2"}
    for name in {name.endswith("shared"): name for name in names}.values():
        compiled = built_with(model, options, [(task, name)])
        for batch in (1, 3):
            inputs = {"x": RNG.integers(-9, 10, (batch, 258, 13, 9)).astype("f")}
            assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 0)


def test_winograd_is_nearly_as_accurate_as_direct_convolution_and_confines_infinity(build):
    model = winograd_layer("1,256,14,14", (256, 256, 3, 3))
    quick, direct = build(model), build(model, winograd=False)
    assert kinds(quick) == ["winograd_conv"] != kinds(direct)
    inputs = {"x": np.maximum(RNG.standard_normal((1, 256, 14, 14), "f"), 0)}
    expected = run_onnxruntime(model, inputs)["y"]
    ours, theirs = (np.linalg.norm(each.run(inputs)["y"] - expected) for each in (quick, direct))
    assert theirs < ours < 2 * theirs
    inputs["x"][0, 5, 6, 7] = np.inf
    y, expected = quick.run(inputs)["y"], run_onnxruntime(model, inputs)["y"]
    np.testing.assert_allclose(y, expected, atol=1e-2 * expected[np.isfinite(expected)].max())


@pytest.mark.parametrize("channels", [32, 33])
def test_winograd_s_larger_tiles_stay_in_fp32_beside_layers_in_bf16(build, channels):
    model = parse_model(
        f"""g (float[1,{channels},40,40] x) => (y, z) {{
            y = Conv <pads = [1,1,1,1]> (x, w)  r = Relu(y)  z = Conv(r, v) }}""",
        w=(32, channels, 3, 3),
        v=(16, 32, 1, 1),
    )
    compiled = build(model, verify=True)
    assert compiled.verification.passed and compiled.verification.precision == "bf16"
    assert "winograd_conv" in kinds(compiled)


def test_a_residual_stream_keeps_what_16_bits_would_lose(build):
    """Each layer adds 2⁻¹⁰ to 1, and the last sees only the difference from the first."""
    model = parse_model(
        """g (float[4,32] x) => (y) {
            first = MatMul(x, same)
            a = MatMul(x, small)  s = Add(first, a)
            n = Neg(s)  b = MatMul(n, small)  t = Sub(s, b)
            change = Sub(t, first)  y = MatMul(change, same) }""",
        same=np.eye(32, dtype="f"),
        small=np.eye(32, dtype="f") / 1024,
    )
    y = build(model).run({"x": np.ones((4, 32), "f")})["y"]
    np.testing.assert_array_equal(y, 2 / 1024)


def test_the_real_level_has_the_instructions():
    compiled = pipeline.compile(layers(), target=BF16_LEVEL.label, precision="bf16", verify=False)
    assert "avx512_bf16" in artifact_of(compiled).manifest.target.cpu_features
    library = bytes(artifact_of(compiled).library)
    # In EVEX, with 512 bits: the prefix F3 and the map 0F38, then vdpbf16ps or vcvtneps2bf16.
    for opcode in (0x52, 0x72):
        assert any(
            library[at + 1] & 7 == 2 and library[at + 2] & 0x87 == 6 and library[at + 4] == opcode
            for at in range(len(library) - 4)
            if library[at] == 0x62 and library[at + 3] & 0x60 == 0x40
        )


def test_a_processor_that_would_not_gain_builds_in_fp32_and_says_so():
    level, features = CPU_LEVELS["x86-64-v4"], frozenset(BF16_LEVEL.features)
    assert with_fast_bf16(level, features | {"amx_bf16"}) is level
    assert with_fast_bf16(level, features | {"sse4a"}).has_precision("bf16")
    with pytest.warns(UserWarning, match="building in fp32"):
        options = build_options.build_options(
            "cpu:x86-64-v3", pipeline.settings.BuildSettings(precision="bf16")
        )
    assert options.precision == "fp32"
