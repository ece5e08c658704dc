"""What an export would change without a word: state, masked rows, and writes through views."""

import collections
import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest

import pipeline
from frontends.graph.entries import read_entries
from frontends.graph.storage import store_model
from pipeline.verification.entries import ReferenceCalls
from tests.support.models import assert_close, run_onnxruntime

torch = pytest.importorskip("torch")
from frontends.pytorch.eager.aliasing import lost_write  # noqa: E402
from tests.support.networks.pytorch import both_exporters, module_of, scripted  # noqa: E402

X = torch.arange(12.0).reshape(3, 4) - 3


def assert_exports_rightly(module, examples, inputs, **options):
    exported = pipeline.export(module, example_inputs=examples, verify=False, **options)
    feeds = {v.name: x.numpy() for v, x in zip(exported.graph.input, inputs, strict=True)}
    expected = module(*(x.clone() for x in inputs)).detach().numpy()
    assert_close(run_onnxruntime(exported, feeds), {"output": expected})


class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(3, 4))

    def forward(self, x):
        self.level.mul_(0.5).add_(x)
        return self.level * 1


class Delay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.level = torch.zeros(3, 4)

    def forward(self, x):
        y, self.level = self.level + x, x
        return y


def in_a_list(self, x):
    self.level.append(x)
    return sum(self.level[-2:])


def after_a_warm_up(self, x):
    self.level += 1
    return x * 2 if self.level > 100 else x


def from_the_first_input(self, x):
    self.level = x.mean() if self.level is None else self.level
    return x - self.level


def in_a_weight(self, x):
    self.level.data.add_(x)
    return x * self.level


def with_a_hidden_pair(self, x):
    y, self.level = self.lstm(x[:, None], self.level)
    self.last, self.calls = y, self.calls + 1
    if self.calls % 100 == 0:
        self.report = y.mean()
    return y


def through_a_queue(self, x):
    self.level.append(x)
    return x + self.level.pop(0)


def by_the_count(self, x):
    self.level += 1
    return x / self.level


def cleared_now_and_then(self, x):
    self.level += 1
    is_due = self.level > 1 and not self.level % 5000
    self.total = x if is_due else self.total + x
    return self.total * 1


def at_one_call(self, x):
    self.level += 0.5
    return -x if 2 * self.level == 300 else x


def by_the_epoch(self, x):
    self.level += 1
    return x * (1, 2, 3, 4)[self.level // 10 % 4]


def in_turns(self, x):
    self.level = "even" if self.level == "odd" else "odd"
    return -x if self.level == "odd" else x


def once_it_has(length):
    def forward(self, x):
        if isinstance(self.level, dict):
            self.level[len(self.level)] = x
        else:
            self.level.append(x)
        self.total = self.total + x
        return self.total + (self.level[0] if len(self.level) == length else 0)

    return forward


STATEFUL = {
    "buffer": Smoother,
    "attribute": Delay,
    "first input": lambda: module_of(from_the_first_input, level=None),
    "weight": lambda: module_of(in_a_weight, level=torch.nn.Parameter(torch.ones(3, 4))),
    "long queue": lambda: module_of(through_a_queue, level=[torch.zeros(3, 4)] * 9),
    "count": lambda: module_of(by_the_count, level=2),
}
UNSUPPORTED = {
    "list": lambda: module_of(in_a_list, level=[]),
    "branch": lambda: module_of(after_a_warm_up, level=0),
    "rare branch": lambda: module_of(cleared_now_and_then, level=0, total=torch.zeros(3, 4)),
    "only a rare branch": lambda: module_of(at_one_call, level=0.0),
    "slow index": lambda: module_of(by_the_epoch, level=0),
    "full queue": lambda: module_of(once_it_has(500), level=collections.deque(maxlen=500), total=X),
    "length": lambda: module_of(once_it_has(12), level=[], total=X),
    "dict": lambda: module_of(once_it_has(12), level={}, total=X),
    "text": lambda: module_of(in_turns, level="odd"),
    "script": lambda: scripted(Delay()),
}


def assert_follows(model, module, inputs):
    with torch.no_grad():
        for x in inputs:
            np.testing.assert_allclose(model(x), module(x.clone()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", STATEFUL)
def test_state_is_exported_and_left_as_it_was(kind):
    module = STATEFUL[kind]()
    before = copy.deepcopy(module.level)
    options = {} if kind == "buffer" else {"opset": 17}
    exported = pipeline.export(module, example_inputs=X, **options)
    torch.testing.assert_close([module.level], [before], rtol=0, atol=0)
    with tempfile.TemporaryDirectory() as folder:
        calls = ReferenceCalls(store_model(exported, Path(folder)), {})
        assert_follows(lambda x: calls.run({"x": x.numpy()})["output"], module, [X, 2 - X] * 6)


def test_a_recurrent_module_keeps_only_its_hidden_state_at_any_batch_size():
    lstm = torch.nn.LSTM(4, 5, batch_first=True)
    module = module_of(with_a_hidden_pair, lstm=lstm, level=None, last=None, calls=0)
    model = pipeline.compile(module, input_shapes={"x": ("batch", 4)}, target="cpu")
    assert [str(s) for s in model.states] == [f'"level[{i}]" float32[1, batch, 5]' for i in (0, 1)]
    assert model.verification.passed
    assert model.verification.export.inputs.endswith("4 calls in a row")
    assert_follows(model.new_state(), copy.deepcopy(module), [X[:1], X[1:2], X[2:]])
    assert_follows(model, copy.deepcopy(module), [X, -X])
    model.reset()
    assert_follows(model, module, [X[:2], -X[:2]])


def test_a_program_with_state_is_exported():
    exported = pipeline.export(torch.export.export(Smoother(), (X,)), opset=17)
    assert [state.name for state in read_entries(exported)[0].states] == ["level"]


def test_a_state_that_the_export_misses_fails_the_check_of_consecutive_calls(monkeypatch):
    monkeypatch.setattr("frontends.graph.entries.joining.encoded_initial", lambda _: None)
    with pytest.raises(pipeline.VerificationError, match="call 1 of several"):
        pipeline.export(STATEFUL["count"](), example_inputs=X, opset=17)


@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_state_that_no_tensor_can_hold_is_refused_by_name(kind):
    module = UNSUPPORTED[kind]()
    before = copy.deepcopy(module.level)
    with pytest.raises(pipeline.UnsupportedModelError, match=r'state.*"level.*\n.*as an input'):
        pipeline.export(module, example_inputs=X, verify=False)
    assert repr(module.level) == repr(before)


def test_a_cache_a_log_and_scratch_memory_are_no_state():
    def forward(self, x):
        self.table = torch.arange(4.0) if self.table is None else self.table
        self.log.append(x)
        self.scratch[1:] = x
        return self.scratch * self.table

    module = module_of(forward, table=None, log=[], scratch=torch.ones(4, 4))
    exported = pipeline.export(module, example_inputs=X, opset=17)
    assert (module.table, module.log, module.scratch.sum()) == (None, [], 16)
    assert_close(run_onnxruntime(exported, {"x": 2 * X.numpy()}), {"output": module(2 * X).numpy()})


@both_exporters
def test_a_query_whose_keys_are_all_masked_gives_zero(opset):
    def forward(self, x, allowed, bias):
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(x, x, x, allowed), attend(x, x, x, attn_mask=bias, scale=0.1)])

    x, allowed = X.reshape(1, 1, 3, 4) / 4, torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0]]).bool()
    bias = torch.where(allowed, -1.5, -np.inf)
    examples = (x, torch.ones_like(allowed), torch.zeros_like(bias))
    assert_exports_rightly(module_of(forward), examples, (x, allowed, bias), opset=opset)


def through_a_flat_view(y):
    flat = y.view(-1)
    flat.masked_fill_(flat > 6, 0.0)
    return y


def under_an_earlier_view(y):
    turned = y.t()
    y.clamp_(max=6)
    return turned


def through_a_row(y):
    y[2].clamp_(max=6)
    return y


def by_indexing(y):
    y[:, 0] = y[:, 3] * 2
    y[1] += 1
    y[2, 1:3] = 5
    y[y > 12] = 0
    left, right = y.relu_().chunk(2, 1)
    return left.neg_() + right


@pytest.mark.parametrize("write", [through_a_flat_view, under_an_earlier_view, through_a_row])
def test_a_write_that_the_tracer_would_lose_is_found(write):
    assert "_(" in lost_write(lambda: write(X.clone()))


@pytest.mark.parametrize("write", [through_a_flat_view, by_indexing])
def test_writes_in_place_are_kept(write):
    module = module_of(lambda self, x: write(x.clone()))
    assert_exports_rightly(module, torch.zeros(3, 4), [X], opset=17, simplify=False)
    assert (lost_write(lambda: module(X)) is None) == (write is by_indexing)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN])
def test_what_a_recurrent_layer_writes_inside_itself_is_not_lost(kind):
    layer = kind(4, 3, num_layers=2, bidirectional=True, batch_first=True)
    with torch.no_grad():
        assert lost_write(lambda: layer(X.expand(2, 3, 4))) is None


def test_torchscript_that_writes_through_a_view_is_refused():
    class Clipped(torch.nn.Module):
        def forward(self, x):
            return through_a_flat_view(x.clone())

    with pytest.raises(pipeline.UnsupportedModelError, match="writes through a view"):
        pipeline.export(scripted(Clipped()), example_inputs=torch.zeros(3, 4))
