"""What is compared although onnxruntime alone could not do it."""

import numpy as np
import pytest

import pipeline
from frontends.graph.storage import StoredModel
from pipeline.progress import silent
from pipeline.runtime.executors import CpuExecutor
from pipeline.verification.inputs.sampling import Sampler
from pipeline.verification.oracle.reference import Reference
from pipeline.verification.references import in_worker
from tests.support.models import parse_model

PATTERN = np.random.default_rng(0).normal(size=(2, 2, 3, 3))


def assert_fails_with(change, compiled, monkeypatch):
    run = CpuExecutor.run
    with monkeypatch.context() as patch, pytest.raises(pipeline.VerificationError):
        patch.setattr(CpuExecutor, "run", lambda *a: change(run(*a), a[1]))
        pipeline.verify(compiled)


@pytest.mark.parametrize(
    ("body", "lacking"),
    [("a = Neg(x)  b = Conv(a, w)  c = Abs(b)  y = Asinh(c)", "Asinh, Conv"),
     ("""t = Constant <value = bool {1}> ()  y = If(t) <then_branch = a () => (double[] p) { p = Conv(x, w) },
         else_branch = b () => (double[] q) { q = Conv(w, w) }>""", "Conv")],
)  # fmt: skip
def test_an_operator_that_onnxruntime_lacks_has_another_reference(body, lacking, monkeypatch):
    model = parse_model(f"g (double[n,2,5,5] x) => (y) {{ {body} }}", w=PATTERN)
    compiled = pipeline.compile(model, target="cpu")
    assert compiled.verification.passed
    assert compiled.verification.reference.endswith(f"ONNX's reference for {lacking}")
    assert_fails_with(lambda outputs, _: [outputs[0] * (1 + 1e-7)], compiled, monkeypatch)


def test_both_sides_get_the_same_noise(monkeypatch):
    model = parse_model(
        """g (float[n,9] x) => (a, b, c, d, e, f) <float ratio = {0.3}, bool on = {1}> {
            noise = RandomNormalLike <scale = 2.0> (x)  a = Add(x, noise)
            b = RandomUniform <shape = [5], low = -2.0, seed = 3.0, dtype = 11> ()
            p = Abs(x)  c = Bernoulli(p)  d, e = Dropout <seed = 4> (x, ratio, on)
            f = Multinomial <sample_size = 7> (x) }"""
    )
    compiled = pipeline.compile(model, target="cpu", seed=5)
    assert compiled.verification.passed
    assert all(output.conclusive for output in compiled.verification.outputs)
    assert_fails_with(lambda y, _: [y[0] * np.float32(1.01), *y[1:]], compiled, monkeypatch)


def test_noise_that_cannot_be_shared_leaves_the_check_open():
    model = parse_model("""g (float[9] x, bool c) => (y, z) { z = Neg(x)
        y = If(c) <then_branch = a () => (float[9] p) { p = RandomNormalLike(x) },
                   else_branch = b () => (float[9] q) { q = RandomUniformLike(x) }> }""")
    with pytest.warns(pipeline.VerificationWarning, match="disagrees with itself.*random numbers"):
        verification = pipeline.compile(model, target="cpu").verification
    assert verification.status == "inconclusive"
    assert [output.compared for output in verification.outputs] == [False, True]


def test_a_setting_takes_each_value_that_the_graph_compares_it_with(monkeypatch):
    model = parse_model("""g (float[8] x, int64 rate) => (y) <int64 high = {16000}> {
        low = Constant <value_int = 8000> ()  is_high = Equal(rate, high)  is_low = Equal(low, rate)
        a = Abs(x)  b = Neg(x)  c = Where(is_low, a, x)  y = Where(is_high, b, c) }""")
    compiled = pipeline.compile(model, target="cpu")
    for rate in (16000, 8000, 1):
        assert_fails_with(lambda y, x, r=rate: [y[0] + int(x[1] == r)], compiled, monkeypatch)


def test_tokens_include_those_that_the_graph_looks_for_but_stay_in_their_table():
    model = parse_model(
        """g (int64[2,50] ids) => (a, b, c) <int64 pad = {999}, int64 none = {-100}> {
            a = Gather(table, ids)  b = Equal(ids, pad)  c = Equal(ids, none) }""",
        table=(1000, 2),
    )
    specs = [pipeline.TensorSpec("ids", "int64", (2, 50))]
    ids = next(Sampler(model, specs, None, 0).at({}))["ids"]
    assert 5 < (ids == 999).sum() < 50 and ids.min() >= 0


def test_sums_into_one_row_are_not_lost_to_onnxruntime_s_threads(tmp_path):
    model = parse_model(
        """g (float[2,384] x, float[4096,384] u) => (float[2,384] y) {
            y = ScatterND <reduction = "add"> (x, rows, u) }""",
        rows=np.zeros((4096, 1), np.int64),
    )
    inputs = {"x": np.zeros((2, 384), "f"), "u": np.ones((4096, 384), "f")}
    graph = StoredModel(model, tmp_path)
    reference = Reference(graph)
    in_worker.start_onnxruntime(silent, graph, None, False, 2, inputs)
    for run in (reference.run, lambda feeds: in_worker.run_once(silent, feeds)):
        assert all((run(inputs)[0][0] == 4096).all() for _ in range(100))
