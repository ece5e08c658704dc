import numpy as np

import pipeline
from frontends.graph.entries import Entry, State, join_entries
from targets.cuda.emulator.driver_calls import take_calls
from tests.support.cuda.emulated import on_emulator
from tests.support.cuda.gpu_libraries import calls_made
from tests.support.devices import CUDA
from tests.support.models import assert_close, parse_model, run_onnxruntime

CACHES = ("keys", "values")


def decoder():
    return parse_model(
        """g (float[1,1,192] x, int32[1] last, int32 total,
              float[1,1,200,32] keys, float[1,1,200,32] values)
           => (float[1,1,128] y, float[1,1,200,32] new_keys, float[1,1,200,32] new_values) {
            y, new_keys, new_values = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 1, do_rotary = 1>
                (x, , , keys, values, last, total, cos, sin) }""",
        cos=(200, 16),
        sin=(200, 16),
    )


def take_steps(_progress, path):
    """At positions that need one block for a head, and several. The cache's rest is NaN."""
    state, rng, made = pipeline.load(path).new_state(), np.random.default_rng(0), []
    for position in (5, 6, 70, 199):
        caches = {name: rng.standard_normal((1, 1, 200, 32), np.float32) for name in CACHES}
        for name, cache in caches.items():
            state[name] = np.where(np.arange(200)[:, None] < position, cache, np.nan)
        inputs = {"x": rng.standard_normal((1, 1, 192), np.float32)}
        inputs |= {"last": np.int32([position]), "total": np.array(position + 1, np.int32)}
        take_calls()
        outputs = state.run(inputs)
        made.append(calls_made())
        assert_close(outputs, {"y": run_onnxruntime(decoder(), inputs | caches)["y"]}, 2e-5)
    return made


def test_steps_of_group_query_attention_replay_one_graph(tmp_path):
    states = [State(name, name, f"new_{name}") for name in CACHES]
    source = join_entries([Entry("step", decoder(), states)])
    pipeline.compile(source, target=CUDA, verify=False).save(path := tmp_path / "step.tvmp")
    _, *later = on_emulator(take_steps, path)
    assert later == [{"uploads": 3, "graph_launches": 1, "downloads": 1, "waits": 1}] * 3
