"""A CUDA build that is too large to emulate is compared on a sample of each kernel's blocks."""

import dataclasses

import numpy as np
import pytest

import pipeline
from pipeline.loading import artifact_from, model_from
from pipeline.verification import running
from pipeline.verification.emulated.layouts import Written, place
from tests.support.generators.quantized_layers import steps
from tests.support.models import parse_model

BY_SAMPLE = {"device": "emulator", "emulation_limit": 1e-4}


@pytest.fixture(scope="module")
def network():
    model = parse_model(
        """g (float[3,4,40,36] x) => (y) {
            a = Conv <pads = [1,1,1,1]> (x, first)  b = Relu(a)
            left = Conv(b, one)  right = Conv(b, other)  c = Mul(left, right)
            y = Conv <pads = [1,1,1,1]> (c, last) }""",
        first=(16, 4, 3, 3), one=(16, 16, 1, 1), other=(16, 16, 1, 1), last=(4, 16, 3, 3),
    )  # fmt: skip
    return pipeline.compile(model, target="cuda:t4", **BY_SAMPLE)


def test_a_large_build_is_compared_and_the_verdict_says_how(network):
    verification = network.verification
    assert verification.passed and [size.checked for size in verification.sizes] == ["sample"]
    assert verification.outputs[0].max_abs_error > 0
    whole = pipeline.verify(network, device="emulator", emulation_limit=0)
    assert [size.checked for size in whole.sizes] == ["values"]
    # The elements that the sample left out are the reference's own.
    assert verification.outputs[0].mse < whole.outputs[0].mse / 2


def test_a_wrong_weight_in_any_kernel_is_caught(network):
    artifact = artifact_from(network)
    for weight in artifact.manifest.weights:
        weights = np.frombuffer(artifact.weights, np.float32).copy()
        weights[weight.offset // 4 + 1] += 0.1
        faulty = model_from(dataclasses.replace(artifact, weights=weights.data.cast("B")))
        with pytest.raises(pipeline.VerificationError):
            pipeline.verify(faulty, **BY_SAMPLE)


def test_a_build_too_large_even_for_that_has_its_bounds_checked_and_is_not_passed(
    network, monkeypatch
):
    monkeypatch.setattr(running, "_SAMPLED_BYTES", 1000)
    with pytest.warns(pipeline.VerificationWarning, match="only its kernels' bounds.*limit 0"):
        assert pipeline.verify(network, **BY_SAMPLE).status == "inconclusive"


def test_int8_layers_are_sampled_too_and_a_wrong_weight_is_caught():
    rng = np.random.default_rng(0)
    model = parse_model(
        """g (uint8[2,16,48,48] x) => (y) {
            a = QLinearConv(x, s, z, w, small, none, s, z)
            y = QLinearConv <pads = [1,1,1,1]> (a, s, z, v, small, none, s, z) }""",
        s=np.float32(0.1), z=np.uint8(120), small=np.float32(0.003), none=np.int8(0),
        w=steps(rng, "int8", 16, 16, 1, 1), v=steps(rng, "int8", 8, 16, 3, 3) // 2,
    )  # fmt: skip
    given = {"inputs": {"x": steps(rng, "uint8", 2, 16, 48, 48)}, **BY_SAMPLE}
    built = pipeline.compile(model, target="cuda:t4", verify=False)
    verification = pipeline.verify(built, **given)
    assert verification.passed and [size.checked for size in verification.sizes] == ["sample"]
    artifact = artifact_from(built)
    weights = np.frombuffer(artifact.weights, np.int8).copy()
    weights[artifact.manifest.weights[0].offset + 130] ^= 1
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(
            model_from(dataclasses.replace(artifact, weights=weights.data.cast("B"))), **given
        )


def sample_of(result):
    positions = np.r_[0:40, 500:540, result.size - 40 : result.size]
    return Written(result.shape, positions, result.ravel()[positions])


def test_tensors_are_found_side_by_side_and_with_their_axes_in_any_order():
    a, b = np.random.default_rng(0).normal(size=(2, 2, 8, 8, 8))
    result = np.concatenate([b.transpose(0, 2, 3, 1), a.transpose(0, 3, 2, 1)], axis=3)
    filled = np.zeros_like(result)
    for each in place([a, b], sample_of(result), 1e-4):
        filled[each.region] = each.source.reshape(filled[each.region].shape)
    np.testing.assert_array_equal(filled, result)
    assert place([a, b * 1.01], sample_of(result), 1e-4) == []


def test_a_sample_that_fits_two_layouts_is_not_trusted():
    tensor = np.zeros((40, 40))
    tensor[20, 30] = 1
    assert place([tensor], sample_of(tensor), 1e-4) == []
