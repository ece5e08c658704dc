"""Each way in which a right build may differ from the reference, beside faults that look like it."""

import numpy as np
import pytest

import pipeline
from pipeline.runtime.executors import CpuExecutor
from tests.support.models import parse_model


@pytest.fixture
def status_with(monkeypatch):
    run = CpuExecutor.run

    def status(compiled, change):
        def changed(*arguments):
            y, *others = run(*arguments)
            return [np.asarray(change(y), y.dtype), *others]

        monkeypatch.setattr(CpuExecutor, "run", changed)
        try:
            return pipeline.verify(compiled).status
        except pipeline.VerificationError:
            return "failed"

    return status


@pytest.fixture(scope="module")
def quantized():
    layers = "".join(
        f"m{i} = MatMul(x{i}, w{i})  t{i} = Tanh(m{i})  q{i} = QuantizeLinear(t{i}, s, z)"
        f"  x{i + 1} = DequantizeLinear(q{i}, s, z)  "
        for i in range(4)
    )
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.normal(0, 0.17, (64, 64)).astype("f") for i in range(4)}
    text = f"g (float[128,64] x0) => (x4) <float s = {{0.008}}, int8 z = {{0}}> {{ {layers} }}"
    return pipeline.compile(parse_model(text, **weights), target="cpu")


def steps(y, share):
    rng = np.random.default_rng(1)
    return y + 0.008 * rng.choice([-1, 1], y.shape) * (rng.random(y.shape) < share)


@pytest.mark.parametrize(
    ("change", "status"),
    [(lambda y: steps(y, 0.02), "passed"), (lambda y: y * 1.02, "failed"),
     (lambda y: y * 0.995, "failed"), (lambda y: y + 0.004, "failed"),
     (lambda y: y * (1 + 0.02 * (np.arange(64) == 7)), "failed"), (lambda y: steps(y, 0.5) * 1.01, "failed")],
)  # fmt: skip
def test_a_quantized_model_may_step_at_random_but_not_drift(quantized, status_with, change, status):
    assert status_with(quantized, change) == status


def test_a_deep_quantized_model_is_compared_in_pieces(monkeypatch):
    """Its layers amplify a step, so that its outputs alone show nothing."""
    layers = "".join(
        f"m{i} = MatMul(x{i}, w)  t{i} = Tanh(m{i})  q{i} = QuantizeLinear(t{i}, s, z)"
        f"  x{i + 1} = DequantizeLinear(q{i}, s, z)  "
        for i in range(12)
    )
    text = f"g (float[2048,64] x0) => (x12) <float s = {{0.008}}, int8 z = {{0}}> {{ {layers} }}"
    weights = np.random.default_rng(0).normal(0, 0.5, (64, 64)).astype("f")
    compiled = pipeline.compile(parse_model(text, w=weights), target="cpu")
    assert compiled.verification.passed and "in pieces" in compiled.verification.outputs[0].note
    run = CpuExecutor.run

    def with_a_wrong_layer(*arguments):
        y, *inner = run(*arguments)
        return [
            y,
            *(x if i != 5 else (x * 0.99).round().astype(x.dtype) for i, x in enumerate(inner)),
        ]

    monkeypatch.setattr(CpuExecutor, "run", with_a_wrong_layer)
    with pytest.warns(UserWarning):
        assert pipeline.verify(compiled).status == "inconclusive"


def test_a_saturated_sigmoid_is_judged_by_its_input(status_with):
    model = parse_model(
        """g (float[4,64] x) => (y) <float bias = {-18}> {
            a = MatMul(x, w)  z = Add(a, bias)  p = Sigmoid(z)  y = Transpose(p) }""",
        w=(64, 64),
    )
    compiled = pipeline.compile(model, target="cpu")
    assert compiled.verification.passed and "saturated" in compiled.verification.outputs[0].note
    assert status_with(compiled, lambda y: y * 1.001) == "passed"
    for fault in (lambda y: y * 1.01, np.zeros_like, lambda y: y[::-1]):
        assert status_with(compiled, fault) == "failed"


def test_what_follows_from_a_near_tie_is_compared_on_the_build_s_own_choice(monkeypatch):
    """Each score comes twice, but for the rounding of an exponential and a logarithm."""
    model = parse_model(
        """g (float[1,96,256] x) => (y) <int64[1] k = {20}, int64[1] last = {2}, float[1] iou = {0.5}> {
            a = MatMul(x, w)  e = Exp(a)  b = Log(e)
            both = Concat <axis = 1> (a, b)  scores = Transpose <perm = [0,2,1]> (both)
            [choice] kept = NonMaxSuppression(boxes, scores, k, iou)
            which = Gather <axis = 1> (kept, last)  y = Gather <axis = 1> (boxes, which) }""",
        w=np.random.default_rng(0).normal(0, 0.01, (256, 1)).astype("f"),
        boxes=(np.arange(192)[None, :, None] * 2 + [0, 0, 1, 1]).astype("f"),
    )  # fmt: skip
    compiled = pipeline.compile(model, target="cpu")
    (output,) = compiled.verification.outputs
    assert output.conclusive and 'near tie in node "choice"' in output.note
    run = CpuExecutor.run

    def wrong_order(*arguments):
        y, *inner = run(*arguments)
        return [np.roll(y, 1, axis=1), *inner]

    monkeypatch.setattr(CpuExecutor, "run", wrong_order)
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(compiled)


def test_an_exact_tie_has_only_one_right_answer(monkeypatch):
    model = parse_model("g (float[4] x) => (y) { y = Round(x) }")
    compiled = pipeline.compile(model, target="cpu", verify=False)
    monkeypatch.setattr(CpuExecutor, "run", lambda _, x, out: [np.floor(x[0] + np.float32(0.5))])
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(compiled, inputs={"x": [0.5, 1.5, 2.5, 3.5]})


def test_a_size_at_which_the_reference_cannot_repeat_itself_shows_nothing(status_with):
    """The sum of a single row is magnified; that of more is not."""
    model = parse_model(
        """g (float[n,64] x) => (y) <float large = {1e4}, float power = {-14}> {
            rows = Shape <end = 1> (x)  count = Cast <to = 1> (rows)  small = Pow(count, power)
            gain = Mul(small, large)  a = MatMul(x, w)  b = Mul(a, gain)  y = Sin(b) }""",
        w=(64, 64),
    )
    compiled = pipeline.compile(model, target="cpu", verify=False)
    assert status_with(compiled, lambda y: y + 0.1 * (len(y) == 1)) == "failed"
    assert status_with(compiled, lambda y: y + 5e-4 * (len(y) == 1)) == "passed"
    with pytest.raises(pipeline.VerificationError, match=r"^the reference disagrees with itself"):
        pipeline.verify(compiled, inputs={"x": np.random.default_rng(0).normal(size=(1, 64))})
