"""The CPU compares floats where the importer wrote integer keys."""

import pickle

import numpy as np
import pytest

import pipeline
from pipeline.building.options import build_options
from pipeline.settings import BuildSettings
from targets.cpu.primitives.key_terms import without_keys
from targets.ir.terms import Call
from targets.ir.traversal import find_all
from tests.support.candidates import tasks_of
from tests.support.models import parse_model

MODEL = parse_model(
    """g (float[1,8,3,n] x) => (top, bottom, first, last, down, pooled) <int64[1] axis = {3}> {
        top = ReduceMax(x, axis)  bottom = ReduceMin(x, axis)
        first = ArgMax <axis = 3> (x)  last = ArgMin <axis = 3, select_last_index = 1> (x)
        down = ArgMax <axis = 1> (x)
        pooled = MaxPool <kernel_shape = [1,3], pads = [0,1,0,1]> (x) }"""
)


def test_no_key_is_left():
    tasks = tasks_of(MODEL, build_options("cpu", BuildSettings()), [{"x": (1, 8, 3, 1024)}])
    stages = [stage for task in tasks.values() for stage in pickle.loads(task.packed).stages]

    def reads_bits(value):
        return any("reinterpret" in call.function for call in find_all(Call, value))

    assert sum(reads_bits(stage.value) for stage in stages) >= 6
    assert not any(reads_bits(without_keys(stage.value)) for stage in stages)


@pytest.fixture(scope="module")
def compiled():
    return pipeline.compile(MODEL, target="cpu", verify=False)


@pytest.mark.parametrize("length", [1, 7, 37])
def test_nan_infinity_and_ties(compiled, length):
    rng = np.random.default_rng(length)
    x = rng.choice(np.array([-np.inf, -2, -0.0, 0, 1, np.inf], "f"), (1, 8, 3, length))
    x[0, 0], x[0, 1, 0, 0], x[0, 1, 1, -1], x[0, 2, :, ::5] = -np.inf, np.nan, -np.nan, np.nan
    padded = np.pad(x, [(0, 0)] * 3 + [(1, 1)], constant_values=-np.inf)
    expected = {
        "top": x.max(3, keepdims=True),
        "bottom": x.min(3, keepdims=True),
        "first": x.argmax(3, keepdims=True),
        "last": length - 1 - x[..., ::-1].argmin(3, keepdims=True),
        "down": x.argmax(1, keepdims=True),
        "pooled": np.lib.stride_tricks.sliding_window_view(padded, 3, 3).max(-1),
    }
    for name, found in compiled.run({"x": x}).items():
        np.testing.assert_array_equal(found, expected[name], name)
