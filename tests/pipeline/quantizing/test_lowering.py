import json

import numpy as np
import onnx
import pytest
from PIL import Image

import pipeline
from pipeline.compiling import lowered_build
from pipeline.errors import ModelWarning
from tests.support.commands import in_process
from tests.support.devices import CUDA
from tests.support.models import parse_model
from tests.support.quantizing import error_of, kept, perceptron, residual_network, samples


def test_one_command_from_pictures_to_an_artifact_that_keeps_its_verdict(tmp_path):
    model, rng = residual_network(), np.random.default_rng(0)
    onnx.save(model, tmp_path / "net.onnx")
    (tmp_path / "photos").mkdir()
    for number in range(24):
        picture = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
        picture.save(tmp_path / "photos" / f"{number}.png")
    done = in_process(
        "compile", tmp_path / "net.onnx", "--target", "cpu", "--precision", "int8",
        "--calibration", tmp_path / "photos", "--mean", "0.5", "--std", "0.25",
        "--max-error", "0.04", "--keep-fp32", "wide", exits=0,
    )  # fmt: skip
    assert "3 layers in int8" in done.stdout and 'fp32 as asked: "wide"' in done.stdout
    assert "at most 0.04 (6 held-out samples, run on cpu)" in done.stdout
    artifact = tmp_path / "net.tvmp"
    inputs = {"x": rng.uniform(-2, 2, (9, 3, 16, 16)).astype(np.float32)}
    assert 0 < error_of((built := pipeline.load(artifact)).run(inputs), model, inputs) < 0.04
    assert "top-1 agreement" in in_process("inspect", artifact, exits=0).stdout
    assert '"precision": "int8"' in json.dumps(
        json.loads(in_process("inspect", artifact, "--json", exits=0).stdout)
    )
    again = pipeline.rebuild(artifact, verify=False)
    assert again.verification.quantization == built.verification.quantization
    assert np.array_equal(again.run(inputs)["logits"], built.run(inputs)["logits"])
    with pytest.raises(pipeline.UsageError, match="not the float weights"):
        pipeline.rebuild(artifact, precision="fp32")


def test_a_batch_reads_a_generator_once_for_all_its_models(tmp_path):
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for path in paths:
        onnx.save(perceptron(), path)
    outcomes = pipeline.compile_many(
        paths, targets=["cpu"], output=tmp_path / "out", jobs=1, precision="int4", max_error=0.3,
        calibration=samples(20, 4, 128), verify=False,
    )  # fmt: skip
    assert [each.verification.quantization.layers for each in outcomes] == [{"int4": 3}] * 2
    assert pipeline.verify(outcomes[1].artifact).status != "failed"


def test_auto_keeps_the_nodes_that_overflow_fp16_without_a_bisection():
    model = parse_model(
        """g (float[4,64] x) => (float[4,64] y) <float large = {3e5}, float small = {3e-6}> {
            [first] a = MatMul(x, w0)  b = Mul(a, large)
            [second] c = MatMul(b, w1)  d = Mul(c, small)  [third] y = MatMul(d, w2) }""",
        w0=(64, 64), w1=(64, 64), w2=(64, 64),
    )  # fmt: skip
    built = pipeline.compile(model, target=CUDA, device="emulator", precision="auto")
    verdict, inputs = built.verification.quantization, next(samples(1, 4, 64))
    assert built.verification.passed and verdict.floats == "fp16"
    assert kept(verdict)["second"] == ("fp32", "error")
    assert not {"first", "third"} & kept(verdict).keys()
    assert error_of(built.run(inputs), model, inputs) == pytest.approx(
        verdict.outputs[0].error, 0.5
    )


def test_auto_learns_from_the_inputs_that_verification_fails_on():
    """Only a long input overflows fp16, and the first choice is made on a short one."""
    model = parse_model(
        """g (float[n,16] x) => (float[n,16] y) {
            [first] a = MatMul(x, w0)  s = Shape <end = 1> (x)  f = Cast <to = 1> (s)
            f2 = Mul(f, f)  f4 = Mul(f2, f2)  [scale] b = Mul(a, f4)
            [second] c = MatMul(b, w1)  y = Div(c, f4) }""",
        w0=(16, 16), w1=(16, 16),
    )  # fmt: skip
    built = pipeline.compile(model, target=CUDA, device="emulator", precision="auto")
    verdict, inputs = built.verification.quantization, next(samples(1, 40, 16))
    assert built.verification.passed and verdict.floats == "fp16"
    assert "second" in kept(verdict) and "first" not in kept(verdict)
    assert error_of(built.run(inputs), model, inputs) < 0.002


def test_a_build_that_misses_the_bound_is_chosen_again(monkeypatch):
    def on_a_worse_device(artifact, check):
        run, device = on_device(artifact, check)
        return lambda inputs: [run(inputs)[0] * np.float32(1.1)], device

    on_device = lowered_build._on_device
    monkeypatch.setattr(lowered_build, "_on_device", on_a_worse_device)
    model = parse_model("g (float[4,128] x) => (hidden) { hidden = MatMul(x, w) }", w=(128, 128))
    with pytest.warns(ModelWarning, match="no lower precision keeps the error"):
        built = pipeline.compile(
            model, target="cpu", precision="int8", calibration=samples(20, 4, 128)
        )
    assert built.verification.passed and not built.verification.quantization.layers


def test_auto_mixes_int8_with_fp16_on_cuda():
    model, inputs = residual_network(), next(samples(1, 4, 3, 16, 16, seed=1))
    built = pipeline.compile(
        model, target=CUDA, device="emulator", precision="auto", input_shapes={"x": (4, 3, 16, 16)},
        calibration=samples(20, 4, 3, 16, 16),
    )  # fmt: skip
    verdict = built.verification.quantization
    assert built.verification.passed and (verdict.layers, verdict.floats) == ({"int8": 4}, "fp16")
    assert kept(verdict)["last"] == ("fp16", "speed")
    assert 0 < error_of(built.run(inputs), model, inputs) < verdict.max_error


def test_a_model_with_states_is_refused():
    text = (
        "g (float[1,128] x, float[1,128] h) => (float[1,128] y) { a = MatMul(x, w)  y = Add(a, h) }"
    )
    with pytest.raises(pipeline.UsageError, match="builds up from call to call"):
        pipeline.export(parse_model(text, w=(128, 128)), precision="int8", states={"h": "y"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0.1}, "for a lower precision"),
        ({"precision": "int8", "max_error": 0.1}, "measured on real samples"),
        ({"precision": "auto", "max_error": 0}, "above 0"),
        ({"precision": "int8", "calibration": "no-such-folder"}, "no samples at"),
        ({"precision": "int8", "calibration": 100}, "iterable"),
        ({"precision": "int8", "opt_level": 1}, "no int8 mode"),
        ({"precision": "auto", "target": "cpu:x86-64-v3"}, "real samples"),
    ],
    ids=str,
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        pipeline.compile(perceptron(), **{"target": "cpu", **options})
