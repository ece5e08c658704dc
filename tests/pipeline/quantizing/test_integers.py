"""The quantized graphs, as onnxruntime runs them. Nothing is built."""

import numpy as np
import onnx
import pytest

import pipeline
from frontends.graph.onnx_runtime import onnxruntime
from pipeline.errors import ModelWarning
from tests.support.models import parse_model, run_onnxruntime
from tests.support.quantizing import (
    error_of,
    exported,
    kept,
    perceptron,
    residual_network,
    samples,
)

ROWS = next(samples(1, 200, 128, seed=1))


def error_on(inputs, quantized, model):
    return error_of(run_onnxruntime(quantized, inputs), model, inputs)


def test_an_export_is_standard_qdq_with_8_bits_between_its_layers():
    model, inputs = residual_network(), next(samples(1, 32, 3, 16, 16, seed=1))
    quantized, verdict = exported(model, calibration=samples(40, 1, 3, 16, 16))
    onnx.checker.check_model(quantized, full_check=True)
    assert {node.domain for node in quantized.graph.node} == {""}
    assert verdict.layers == {"int8": 4}
    assert kept(verdict) == dict.fromkeys(("last", "classes"), ("fp32", "speed"))
    assert (verdict.calibration_samples, verdict.held_out_samples) == (30, 10)
    assert verdict.max_error == 0.025  # It is a classifier.
    assert error_on(inputs, quantized, model) == pytest.approx(verdict.outputs[0].error, rel=0.3)
    makers = {node.output[0]: node.op_type for node in quantized.graph.node}
    read = {x.name: [*map(makers.get, x.input)] for x in quantized.graph.node}
    assert read["residual"] == ["Conv", "DequantizeLinear"]
    pooling = next(node for node in quantized.graph.node if node.op_type == "MaxPool")
    assert makers[pooling.input[0]] == "DequantizeLinear"


@pytest.mark.parametrize(
    ("layer", "weights", "is_quicker"),
    [
        ("<group = 64>", (64, 1, 3, 3), False),
        ("<group = 16>", (64, 4, 3, 3), False),
        ("", (32, 64, 1, 1), False),
        ("", (32, 64, 3, 3), True),
    ],
)
@pytest.mark.filterwarnings("ignore:no layer of the model gains")
def test_a_layer_that_int8_would_slow_stays_float(layer, weights, is_quicker):
    text = f"g (float[1,64,6,6] x) => (y) {{ [only] y = Conv {layer} (x, w) }}"
    _, verdict = exported(parse_model(text, w=weights), calibration=samples(16, 1, 64, 6, 6))
    assert kept(verdict) == ({} if is_quicker else {"only": ("fp32", "speed")})


def test_onnxruntimes_own_int8_kernels_cannot_saturate_on_an_export():
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.9, 1, (128, 128)).astype(np.float32)
    model = parse_model("g (float[n,128] x) => (float[n,128] y) { y = MatMul(x, w) }", w=weights)
    inputs = {"x": rng.uniform(0.9, 1, (128, 128)).astype(np.float32)}
    quantized, _ = exported(model, calibration=inputs)
    steps = next(x for x in quantized.graph.initializer if x.name.endswith("weights"))
    assert onnx.numpy_helper.to_array(steps).astype(int).reshape(64, 2, 128).sum(1).max() <= 128
    (found,) = onnxruntime.InferenceSession(quantized.SerializeToString()).run(None, inputs)
    assert error_of({"y": found}, model, inputs) < 0.005


def test_outlier_channels_do_not_cost_a_layer():
    gain = np.where(np.arange(128) < 2, 200, 1).astype(np.float32)
    weights = np.random.default_rng(0).standard_normal((128, 128), np.float32) / 11 / gain[:, None]
    model = perceptron(gain=gain, w1=weights)
    quantized, verdict = exported(model, calibration=samples(40, 8, 128))
    assert verdict.layers == {"int8": 3}
    assert error_on(ROWS, quantized, model) < 0.03


def cancelling():
    """The second layer's terms nearly cancel, so it magnifies the rounding of its input."""
    rng = np.random.default_rng(0)
    half, large = rng.standard_normal((2, 64, 128), np.float32) / 11
    large *= 40
    first = np.hstack([half.T, half.T * 1.37])
    return perceptron(w0=first, w1=np.vstack([large + half, -large / 1.37]))


def test_the_costliest_layers_go_back_until_the_bound_holds():
    model = cancelling()
    loose, _ = exported(model, calibration=samples(40, 8, 128), max_error=5)
    assert error_on(ROWS, loose, model) > 0.1
    quantized, verdict = exported(model, calibration=samples(40, 8, 128), max_error=0.02)
    assert kept(verdict)["second"] == ("fp32", "error") and "third" not in kept(verdict)
    assert 0 < error_on(ROWS, quantized, model) < 0.02
    with pytest.warns(ModelWarning, match="no lower precision keeps the error"):
        same, verdict = exported(model, calibration=samples(40, 8, 128), max_error=1e-5)
    assert not verdict.layers and error_on(ROWS, same, model) == 0


def test_int4_goes_back_to_8_bits_before_floats():
    model = perceptron()
    quantized, verdict = exported(model, "int4", calibration=samples(40, 8, 128), max_error=0.1)
    onnx.checker.check_model(quantized, full_check=True)
    assert verdict.layers.keys() == {"int4", "int8"} and sum(verdict.layers.values()) == 3
    assert 0.03 < error_on(ROWS, quantized, model) < 0.1


def test_without_samples_only_what_needs_none_is_quantized():
    model = perceptron(opset=11)
    with pytest.warns(ModelWarning, match="no error is bounded"):
        quantized, verdict = exported(model)
    assert (verdict.layers, verdict.max_error, verdict.held_out_samples) == ({"int8": 3}, None, 0)
    for size in (1e-3, 1):  # No scale was fitted to any input.
        assert error_on({"x": ROWS["x"] * np.float32(size)}, quantized, model) < 0.03
    with pytest.raises(pipeline.UsageError, match="real samples"):
        exported(residual_network())
    with pytest.warns(ModelWarning, match="quantized already"):
        assert not exported(quantized, calibration=ROWS)[1].layers


def test_weights_that_layers_share_are_stored_once():
    text = "g (float[n,128] x) => (float[n,128] hidden) { a = MatMul(x, w)  b = Tanh(a)  hidden = MatMul(b, w) }"
    model = parse_model(text, w=(128, 128))
    quantized, verdict = exported(model, calibration=samples(16, 8, 128))
    assert (verdict.layers, verdict.max_error) == ({"int8": 2}, 0.05)
    assert quantized.ByteSize() < 0.35 * model.ByteSize()
    assert error_on(ROWS, quantized, model) < 0.03


def test_integer_and_nan_outputs():
    text = "g (float[n,128] x) => ({}) {{ a = MatMul(x, w)  {} }}"
    classes = parse_model(text.format("int64[n,1] y", "y = ArgMax <axis = 1> (a)"), w=(128, 128))
    _, verdict = exported(classes, calibration=samples(40, 128, 128))
    assert (
        verdict.layers and not verdict.outputs[0].is_float and 0 < verdict.outputs[0].error < 0.05
    )
    # A root is NaN for other elements once their sign has changed.
    roots = parse_model(text.format("float[n,128] y", "y = Sqrt(a)"), w=(128, 128))
    with pytest.warns(ModelWarning, match="no lower precision"):
        assert not exported(roots, calibration=samples(40, 128, 128))[1].layers


def test_a_float16_model_and_a_table():
    model = parse_model(
        """g (int64[n,8] x) => (float16[n,8,128] y) { e = Gather(table, x)  y = MatMul(e, w) }""",
        table=np.random.default_rng(0).standard_normal((1024, 128)).astype(np.float16),
        w=np.random.default_rng(1).standard_normal((128, 128)).astype(np.float16) / 11,
    )
    inputs = {"x": np.arange(-512, 512).reshape(-1, 8)}
    quantized, verdict = exported(model, calibration=inputs)
    onnx.checker.check_model(quantized, full_check=True)
    assert verdict.layers == {"int8": 2} and quantized.ByteSize() < 0.6 * model.ByteSize()
    assert 0 < verdict.outputs[0].error < 0.02


def test_a_nan_is_named_whether_or_not_its_sample_is_held_out():
    for position in range(8):
        given = [*samples(20, 2, 128)]
        given[position]["x"][0, 0] = np.nan
        with pytest.raises(pipeline.InputError, match='NaN or infinity in input "x"'):
            exported(perceptron(), calibration=given)


def test_a_sample_that_the_model_cannot_run_is_blamed():
    model = parse_model("g (int64[n] x) => (y) { y = Gather(table, x) }", table=(1024, 64))
    with pytest.raises(pipeline.InputError, match="on a calibration sample"):
        exported(model, calibration={"x": np.arange(2048)})


def test_a_pooling_that_is_joined_with_itself():
    model = parse_model(
        """g (float[n,16,8,8] x) => (y) { a = Conv(x, w0)  p = MaxPool <kernel_shape = [2,2]> (a)
            c = Concat <axis = 1> (p, p)  y = Conv(c, w1) }""",
        w0=(16, 16, 3, 3), w1=(32, 32, 3, 3),
    )  # fmt: skip
    quantized, verdict = exported(model, calibration=samples(20, 1, 16, 8, 8))
    assert verdict.layers == {"int8": 2}
    assert error_on(next(samples(1, 8, 16, 8, 8, seed=1)), quantized, model) < 0.05
