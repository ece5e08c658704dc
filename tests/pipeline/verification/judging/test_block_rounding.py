import numpy as np
import pytest

import pipeline
from pipeline.runtime.executors import CpuExecutor
from tests.support.block_weights import BlockLayer, side_by_side
from tests.support.models import parse_model


@pytest.fixture(scope="module")
def one_layer():
    """onnxruntime does not round where the zero points are floats."""
    layer = BlockLayer(100, 64, zeros="float", level=4)
    return layer, pipeline.compile(side_by_side([layer], 16), target="cpu", verify=False)


def test_rounding_is_allowed_where_onnxruntime_does_not_round(one_layer):
    assert pipeline.verify(one_layer[1]).status == "passed"


@pytest.mark.parametrize("fault", [lambda y: y * 1.005, lambda y: y + 0.005 * y.std()])
def test_an_error_as_small_as_the_rounding_is_found_if_it_leans(monkeypatch, one_layer, fault):
    run = CpuExecutor.run
    monkeypatch.setattr(CpuExecutor, "run", lambda *given: [*map(fault, run(*given))])
    with pytest.raises(pipeline.VerificationError, match="systematic"):
        pipeline.verify(one_layer[1])


def test_a_deep_model_is_compared_in_pieces():
    """Its layers amplify the rounding, so that its outputs alone show nothing."""
    layer = BlockLayer(64, 64, zeros="float", level=4)
    layer.scales *= np.float32(4)
    nodes = "".join(f"{layer.node(f'm{i}', f'x{i}')} x{i + 1} = Tanh(m{i}) " for i in range(16))
    weights = {name: x for i in range(16) for name, x in layer.weights(f"m{i}").items()}
    model = parse_model(f"g (float[4,64] x0) => (x16) {{ {nodes} }}", **weights)
    (output,) = pipeline.compile(model, target="cpu").verification.outputs
    assert output.passed and "in pieces" in output.note and output.max_abs_error < 1e-4
