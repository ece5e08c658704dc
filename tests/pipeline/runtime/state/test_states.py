"""Models with states and entry points, on each device."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pipeline
from frontends.graph.entries import Entry, State, join_entries
from pipeline.runtime.model import artifact_of
from targets.cuda.emulator.driver_calls import take_calls
from tests.support.commands import tvm_pipeline
from tests.support.cuda.emulated import on_emulator
from tests.support.cuda.gpu_libraries import calls_made, fetched, stand_in_torch
from tests.support.devices import CUDA, target_for
from tests.support.stateful import (
    VOCABULARY,
    WIDTH,
    decoder_logits,
    parsed,
    saved_build,
    swapping_model,
    tiny_decoder,
)

SOURCE, TOKENS = np.array([[1, 2, 3], [4, 5, 6]]), np.array([[7, 8, 9, 1, 5], [3, 3, 2, 0, 39]])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return lambda target: saved_build(tiny_decoder, target, tmp_path_factory.mktemp("states"))


@pytest.fixture(scope="module")
def decoder(built):
    return pipeline.load(built("cpu"))


def started(model, count=3, **sizes):
    state = model.new_state(**{"capacity": 4} | sizes)
    assert state.run({"input_ids": SOURCE}, entry="encode") == {}
    assert_logits(state(TOKENS[:, :count], [0, 0]), SOURCE, TOKENS[:, :count])
    return state


def assert_logits(found, source, tokens):
    np.testing.assert_allclose(found, decoder_logits(source, tokens), atol=1e-4)


def follow_a_sequence(model):
    state = started(model)
    assert state.sizes == {"capacity": 4, "batch": 2, "source": 3}
    other = state.copy()
    assert_logits(state(TOKENS[:, 3:4], [3, 3], entry="step"), SOURCE, TOKENS[:, :4])
    state.resize(capacity=9)
    state.select(rows := [1, 0, 1])
    assert_logits(state(TOKENS[rows, 4:], [4] * 3, entry="step"), SOURCE[rows], TOKENS[rows])
    assert_logits(other(TOKENS[:, 4:], [3, 3]), SOURCE, TOKENS[:, [0, 1, 2, 4]])
    other["cache"] = state["cache"][1:, :4]
    assert_logits(other(TOKENS[:, 3:4], [3, 3]), SOURCE, TOKENS[:, :4])

    with pytest.raises(pipeline.InputError, match=r'"batch" has size 1 .* but 2 in the state'):
        other(TOKENS[:1, :1], [0])
    assert other["cache"].any()
    with pytest.raises(pipeline.InputError, match="out of range for the cache"):
        other(TOKENS[:, :1], [0, 4])
    with pytest.raises(pipeline.UsageError, match=r"not valid.*for the cache.*\n.*reset"):
        other(TOKENS[:, :1], [0, 0])
    other.reset()
    other(SOURCE[:1, :2], entry="encode")
    assert_logits(other(TOKENS[:1, :2], [0]), SOURCE[:1, :2], TOKENS[:1, :2])


def test_a_state_follows_its_calls_and_can_be_copied_grown_and_reset(built, device):
    follow_a_sequence(pipeline.load(built(target_for(device)), device=device))


def replay_steps(_progress, path):
    model = pipeline.load(path)
    follow_a_sequence(model)
    state = started(model, 1, capacity=64)
    state(TOKENS[:, 1:2], [1, 1], entry="step")
    take_calls()
    for position in (2, 3, 4):
        logits = state(TOKENS[:, [position]], [position] * 2, entry="step")
    made = calls_made()
    assert_logits(logits, SOURCE, TOKENS)
    executors = model.state._store.entries.executors
    return made, [{weight.data_ptr() for weight in each._weights} for each in executors]


def test_on_a_gpu_a_step_is_one_graph_and_only_its_own_tensors_travel(built):
    calls, (decode, step, encode) = on_emulator(replay_steps, built(CUDA))
    assert calls == {"uploads": 6, "graph_launches": 3, "downloads": 3, "waits": 3}
    assert decode == step >= encode


def count_up(_progress, path):
    model = pipeline.load(path)
    # The third call leaves the graph that the second has made, and starts again without one.
    found = [model(count).tolist() for count in (2, 2, 3, 1)]
    with stand_in_torch() as torch:
        found.append(fetched(model(torch.tensor(np.array(2)))).tolist())
    return found


def test_a_gpu_call_that_starts_again_updates_its_state_once(tmp_path):
    graph = parsed("""
        g (int64 n, int64 total) => (int64[k] y, int64 z) <int64 one = {1}, int64 zero = {0}> {
            z = Add(total, n)  steps = Range(zero, n, one)  y = Add(steps, z) }""")
    model = pipeline.compile(graph, target="cuda:sm_75,sm_80", states={"total": "z"})
    assert [plan.status for plan in model.verification.plans] == ["passed"] * 2
    assert artifact_of(model).entry(0).probe_data
    model.save(path := tmp_path / "model.tvmp")
    assert on_emulator(count_up, path) == [[2, 3], [4, 5], [7, 8, 9], [8], [10, 11]]


@pytest.mark.parametrize("opt_level", [1, 3])
def test_no_reader_sees_a_state_s_next_value_early(opt_level):
    model = pipeline.compile(swapping_model(), target="cpu", opt_level=opt_level)
    x, a, b = np.float32([[10, 20, 30]]), np.float32([[1, 2, 3]]), np.zeros((1, 3), "f")
    results, expected = [], []
    for _ in range(3):
        results.append(model(x))
        expected.append((a - b, b))
        a, b = b + x, a
    np.testing.assert_array_equal(results, expected)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model.state)):
        np.testing.assert_array_equal(twin(x), (a - b, b))
    model.reset()
    np.testing.assert_array_equal(model(x), expected[0])


def test_a_cache_whose_old_value_has_another_reader_is_not_written_in_place():
    graph = parsed("""
        g (float[1, 1, 2] x, int64[1] at, float[1, 3, 2] kept) => (float[1, 3, 2] y, float[1, 3, 2] z) {
            z = TensorScatter <mode = "circular"> (kept, x, at)
            y = Sub(z, kept) }""")
    model = pipeline.compile(graph, target="cpu", states={"kept": "z"})
    model(np.float32([[[1, 2]]]), [1])
    np.testing.assert_array_equal(model(np.float32([[[5, 7]]]), [4]), [[[0, 0], [4, 5], [0, 0]]])


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_a_cache_is_written_in_place_and_its_unused_capacity_takes_no_memory():
    graph = parsed("""
        g (float[b, 4, t, 64] x, int64[b] at, float[b, 4, capacity, 64] kept) => (y, z)
          <int64[1] zero = {0}, int64[1] two = {2}> {
            z = TensorScatter(kept, x, at)
            y = Slice(z, zero, two, two) }""")
    model = pipeline.compile(graph, target="cpu", states={"kept": "z"}, verify=False)
    x = np.ones((1, 4, 1, 64), "f")
    state, before = model.new_state(capacity=2**17), resident_bytes()
    state(x, [0])
    state.resize(capacity=2**18)
    np.testing.assert_array_equal(state(2 * x, [1]), np.concatenate([x, 2 * x], 2))
    assert resident_bytes() - before < 32 << 20
    state.reset()
    assert not state(x, [2]).any()
    state(np.broadcast_to(x, (1, 4, 2**16, 64)), [0])
    filled = resident_bytes()
    del state
    assert filled - resident_bytes() > 48 << 20


def test_entry_points_share_one_copy_of_the_weights_and_one_pool(decoder):
    artifact = artifact_of(decoder)
    assert not any(w.is_made_at_load for e in decoder.entries.values() for w in e.manifest.weights)
    # The embedding, the other layer, and where each row and column of the embedding is.
    assert len(artifact.weights) <= 4 * (VOCABULARY + WIDTH) * (WIDTH + 1) + 64
    assert len({each._pool.value for each in decoder.state._store.entries.executors}) == 1


def test_entry_points_of_other_sizes_pack_their_weights_alike():
    w = np.random.default_rng(0).normal(size=(64, 192)).astype("f")
    graph = parsed("g (float[n, 64] x) => (float[n, 192] y) { y = MatMul(x, w) }", w=w)
    entries = Entry("many", graph, pinned={"n": 96}), Entry("one", graph, pinned={"n": 1})
    model = pipeline.compile(join_entries(entries), target="cpu", verify=False)
    assert len(artifact_of(model).weights) == w.nbytes
    np.testing.assert_allclose(model.state(w.T[:1], entry="one"), w.T[:1] @ w, atol=1e-4)


def test_layers_of_one_shape_may_each_keep_a_packing_of_their_own():
    w, v = np.random.default_rng(0).normal(size=(2, 64, 192)).astype("f")

    def entry(name, rows, weights):
        graph = parsed(f"g (float[{rows}, 64] x) => (y) {{ y = MatMul(x, w) }}", w=weights)
        return Entry(name, graph)

    entries = entry("a", 96, w), entry("b", 1, v), entry("c", 96, v), entry("d", 1, w)
    model = pipeline.compile(join_entries(entries), target="cpu", verify=False)
    assert len(artifact_of(model).weights) == w.nbytes + v.nbytes


def test_threads_share_a_model_with_a_state_each(decoder):
    def last_logits(tokens):
        state = decoder.new_state(capacity=40)
        state(SOURCE[:1], entry="encode")
        return [state([[token]], [i], entry="step") for i, token in enumerate(tokens)][-1]

    sequences = np.random.default_rng(0).integers(VOCABULARY, size=(6, 40))
    with ThreadPoolExecutor(3) as pool:
        found = np.concatenate([*pool.map(last_logits, sequences)])
    assert_logits(found, SOURCE[:1], sequences)


def test_the_commands_take_such_an_artifact_or_say_that_they_do_not(built, decoder, tmp_path):
    path = built("cpu")
    assert [entry.name for entry in pipeline.inspect(path).entries] == ["decode", "step", "encode"]
    assert '"cache" float32[batch, capacity, 16]' in tvm_pipeline("inspect", path).stdout
    assert pipeline.verify(path, inputs={"input_ids": TOKENS, "position": [0, 1]}).passed
    inputs = {"input_ids": TOKENS[:, :1], "position": [3, 4]}
    profile = pipeline.profile(path, entry="step", inputs=inputs, seconds=0.01)
    assert profile.input_shapes["input_ids"] == (2, 1)
    assert any("TensorScatter" in node for kernel in profile.kernels for node in kernel.nodes)
    started(pipeline.rebuild(path, verify=False))
    for refused in (
        lambda: pipeline.bisect(path),
        lambda: pipeline.InferenceSession(path),
        lambda: pipeline.bundle(path, tmp_path, for_="triton"),
    ):
        with pytest.raises(pipeline.UsageError, match="does not take a model with states"):
            refused()
    with pytest.raises(pipeline.UsageError, match=r'"capacity" .* has no size yet'):
        decoder(TOKENS, [0, 0])


def test_a_state_that_changes_its_shape_is_refused():
    graph = parsed(
        "g (float[2] x, float[3] h) => (y, z) { y = Neg(x)  z = Concat <axis = 0> (h, x) }"
    )
    with pytest.raises(pipeline.UnsupportedModelError, match='"h" does not keep its shape'):
        pipeline.compile(join_entries([Entry("main", graph, [State("h", "h", "z")])]), target="cpu")
