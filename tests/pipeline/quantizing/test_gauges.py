import numpy as np

from frontends.graph.storage import store_model
from pipeline.quantizing.gauges import Gauges
from pipeline.quantizing.samples.store import OnDisk, with_some_held_out
from tests.support.models import parse_model


def test_the_ceiling_covers_an_error_that_a_few_samples_hold(tmp_path):
    """A sample is 1 and its own error. These have a long tail, as a text classifier's do."""
    model = parse_model("g (float[2] x) => (y) <int64[1] first = {0}> { y = Gather(x, first) }")
    graph, rng, covered = store_model(model, tmp_path), np.random.default_rng(0), []
    for _ in range(60):
        errors = 0.01 * rng.lognormal(size=112)
        stream = ({"x": np.array([1, error], "f")} for error in errors)
        samples = with_some_held_out(OnDisk.written(stream, tmp_path / "samples"))
        found = Gauges(graph, {}, samples, tmp_path).measure(lambda x: [x["x"].sum(keepdims=True)])
        np.testing.assert_allclose(found.error, np.sqrt(np.mean(errors[::4] ** 2)), 1e-3)
        covered.append(found.ceiling >= 0.01 * np.e)
    assert np.mean(covered) > 0.8
