import numpy as np
import onnx
import pytest

import pipeline
from pipeline.progress import silent
from pipeline.quantizing.decoders.choosing import quantize_decoder
from pipeline.quantizing.request import Request
from pipeline.settings import SourceSettings
from pipeline.source.preparing import prepare_source
from pipeline.verification.generation.divergence import distances
from tests.support.decoders import tiny_model


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    pytest.importorskip("transformers")
    source, settings = tiny_model("bart", decoder_layers=1), SourceSettings(task="generate")
    graph = prepare_source(source, tmp_path_factory.mktemp("bart"), None, silent, settings).source

    def quantize(bound, calibration=None, precision="int4"):
        request = Request(precision, bound, calibration, 0)
        packed, yardstick = quantize_decoder(graph, request, tmp_path_factory.mktemp("q"), silent)
        return packed.model, yardstick.found

    return quantize


def test_layers_get_more_bits_until_the_bound_holds(quantized):
    model, loose = quantized(10.0)
    assert [*loose.weights] == ["int4"] and loose.kl > 0
    states = [value for value in model.graph.input if value.name.startswith("cache.")]
    assert {value.type.tensor_type.elem_type for value in states} == {onnx.TensorProto.FLOAT16}
    _, tight = quantized(0.8 * loose.error)
    assert tight.error <= tight.max_error and tight.kl < loose.kl
    assert tight.weights["int4"] and tight.weights["int8"]


def test_eight_bits_are_close_with_smoothed_channels(quantized):
    model, found = quantized(10.0, precision="int8")
    assert any("smoothing" in tensor.name for tensor in model.graph.initializer)
    assert found.error < 0.02


def test_calibration_takes_token_ids(quantized):
    assert quantized(10.0, [[*range(3, 90)]])[1].text == "the calibration text"
    with pytest.raises(pipeline.InputError, match="has 3 tokens"):
        quantized(10.0, [[3, 4, 5]])
    with pytest.raises(pipeline.InputError, match="no tokenizer"):
        quantized(10.0, ["Some text."])


def test_distances_between_known_probabilities():
    found = distances(np.log([[0.25, 0.75], [0.9, 0.1]]) + 7, np.log([[0.6, 0.4], [0.9, 0.1]]))
    kl = (0.6 * np.log(0.6 / 0.25) + 0.4 * np.log(0.4 / 0.75)) / 2
    error = np.sqrt(2 * 0.35**2 / (0.52 + 0.82))
    assert found == pytest.approx({"kl": kl, "top_token_agreement": 0.5, "error": error})
    assert distances(np.full((1, 2), np.nan), np.zeros((1, 2)))["error"] > 1
