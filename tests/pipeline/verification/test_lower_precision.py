"""Verification of builds in fp16 and tf32."""

import numpy as np
import pytest

import pipeline
from pipeline.emulation import EmulatedExecutor
from pipeline.verification.comparison import default_fraction
from tests.commands import in_process
from tests.models import parse_model

ON_EMULATOR = {"target": "cuda:sm_80", "device": "emulator"}


def two_layers():
    return parse_model(
        """g (float[32,32] x) => (float[32,32] y) {
            [first] a = MatMul(x, v)  [act] b = Relu(a)  [second] y = MatMul(b, w) }""",
        v=(32, 32),
        w=(32, 32),
    )


def change_results(monkeypatch, change):
    run = EmulatedExecutor.run_counted

    def changed(*arguments, **options):
        outputs, counts = run(*arguments, **options)
        return [change(y) for y in outputs], counts

    monkeypatch.setattr(EmulatedExecutor, "run_counted", changed)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_the_tolerance_follows_the_build_s_precision(precision, tmp_path, monkeypatch):
    model = pipeline.compile(two_layers(), precision=precision, **ON_EMULATOR)
    (output,) = model.verification.outputs
    assert output.atol == pytest.approx(1e-2 * output.scale)
    assert 1e-4 < output.max_abs_error / output.scale < 2e-3
    model.save(path := tmp_path / "m.tvmp")
    shown = in_process("inspect", path).stdout
    assert f"precision   {precision}\n" in shown
    assert f"Verification passed in {precision} on the emulator" in shown
    change_results(monkeypatch, lambda y: y * np.float32(1.03))
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(path, device="emulator")


def test_a_lower_precision_excuses_nothing_in_float64():
    model = parse_model("g (double[2,2] x) => (double[2,2] y) { y = MatMul(x, x) }")
    assert default_fraction(model, "fp16") == default_fraction(model)
