"""What the layers of mobile networks rely on: long epilogues, pools, and the threads' shares."""

import numpy as np
import pytest

import pipeline
from pipeline.building.options import build_options
from pipeline.runtime.binding import native_executor
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.model import artifact_of
from tests.support import oracle
from tests.support.candidates import built_with, tasks_of
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model, run_onnxruntime


@pytest.mark.parametrize("order", ["", "by-channels"])
def test_depthwise_layers_of_any_size_with_a_long_epilogue_or_a_channels_first_result(order):
    model = parse_model(
        """g (float[n,19,h,w] x) => (y) {
            a = Conv <group = 19, pads = [2,1,2,3], dilations = [2,1]> (x, first, b)
            s = Sigmoid(a)  m = Mul(a, s)
            y = Conv <group = 19, pads = [1,1,1,1], strides = [1,2]> (m, second, b) }""",
        first=(19, 1, 3, 5), second=(19, 1, 3, 3), b=(19,),
    )  # fmt: skip
    options = build_options("cpu")
    picks = [
        (task, next(name for name in task.candidates if name.endswith("channels") == bool(order)))
        for task in tasks_of(model, options).values()
    ]
    compiled, rng = built_with(model, options, picks), np.random.default_rng(0)
    assert [kernel.origin for kernel in compiled.kernels] == ["tuned", "tuned"]
    for batch, height, width in ((1, 1, 1), (2, 2, 16), (1, 7, 37), (3, 17, 5), (1, 35, 64)):
        inputs = {"x": rng.standard_normal((batch, 19, height, width), np.float32)}
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs))


def test_squeeze_and_excitation_at_any_batch():
    """No register tile divides the pixels, and the pool sums them in 13 runs."""
    compiled = oracle.check(
        "cpu",
        """g (float[n,12,13,13] x) => (y) {
            a = Conv(x, expand)  s = Sigmoid(a)  m = Mul(a, s)
            p = GlobalAveragePool(m)  g = Sigmoid(p)  e = Mul(m, g)  y = Conv(e, project) }""",
        *({"x": (batch, 12, 13, 13)} for batch in (1, 5)),
        expand=(203, 12, 1, 1),
        project=(40, 203, 1, 1),
    )
    assert kinds(compiled).count("direct_conv") == 2


def test_a_pool_of_many_equal_pixels_keeps_its_digits():
    sizes = {"a": "112,112", "b": "5,3199", "c": "200,200"}
    inputs = ",".join(f"float[1,{size},8] {name}" for name, size in sizes.items())
    nodes = " ".join(f"y{n} = ReduceMean <axes = [1,2]> ({n})" for n in sizes)
    model = parse_model(f"g ({inputs}) => (ya, yb, yc) {{ {nodes} }}", 13)
    compiled = pipeline.compile(model, target="cpu", verify=False)
    results = compiled.run({each.name: np.full(each.shape, 0.1, "f") for each in compiled.inputs})
    np.testing.assert_allclose([*results.values()], 0.1, rtol=3e-6)


def test_results_that_share_a_buffer_meet_in_its_middle():
    model = parse_model(
        """g (float[1,8,32,32] x) => (y) {
            a = Conv(x, w1)  b = Conv(a, w2)  c = Conv(b, w3)  y = Conv(c, w4) }""",
        w1=(64, 8, 1, 1), w2=(8, 64, 1, 1), w3=(24, 8, 1, 1), w4=(8, 24, 1, 1),
    )  # fmt: skip
    artifact = artifact_of(pipeline.compile(model, target="cpu", verify=False))
    executor, middles = native_executor(artifact, DeviceChoice("cpu")), []

    def note(_function, name, is_before, _result, *arguments):
        if is_before and name.startswith("direct_conv"):
            result = np.from_dlpack(arguments[-1])
            middles.append(result.ctypes.data + result.nbytes // 2)

    executor.instrument(note)
    inputs = {"x": np.random.default_rng(0).standard_normal((1, 8, 32, 32), np.float32)}
    (y,) = executor.run([inputs["x"]], [None])
    assert_close({"y": y}, run_onnxruntime(model, inputs))
    assert middles[0] == middles[2] != middles[1]
