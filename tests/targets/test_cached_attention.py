"""Attention over a cache, against ONNX's reference. Past each row's length the cache is NaN."""

import numpy as np
import pytest

import pipeline
from pipeline.errors import PipelineError
from tests.support.devices import target_for
from tests.support.kernels import assert_own_kernels, kinds
from tests.support.models import assert_close, parse_model, random_inputs, run_onnxruntime
from tests.support.networks.caches import cached_attention, poisoned_case

# Each row's length, the queries and the capacity: steps, prompts, and rows with no key to see.
RUNS = [([1, 200, 65], 1, 200), ([0, 131], 3, 140), ([150, 37, 20], 37, 160), ([5], 0, 9)]
MODELS = {
    "grouped": (6, 2, 64, 64, "is_causal = 1"),
    "window": (2, 2, 20, 12, "is_causal = 1, left_window_size = 70, softcap = 2.0, scale = 0.5"),
    "bias": (5, 1, 16, 32, "right_window_size = 2", "float[1,5,t,m]"),
    "halves": (2, 1, 16, 16, "", "bool[b,1,1,m]", "float16"),
}


def assert_right_on_all_runs(compiled, model, fraction=2e-5):
    for run in RUNS:
        inputs, expected = poisoned_case(model, *run)
        assert_close(compiled.run(inputs), expected, fraction)


@pytest.mark.parametrize("name", MODELS)
def test_only_the_filled_keys_count(device, name):
    model = cached_attention(*MODELS[name])
    compiled = pipeline.compile(model, target=target_for(device), device=device, verify=False)
    assert_right_on_all_runs(compiled, model, 1e-3 if name == "halves" else 2e-5)
    assert_own_kernels(compiled)
    # The check of the lengths aside, nothing else passes over the cache.
    assert kinds(compiled).count("cached_attention") == 1

    inputs, _ = poisoned_case(model, [4], 1, 4)
    with pytest.raises(PipelineError, match="more than the cache holds"):
        compiled.run(inputs | {"lengths": inputs["lengths"] + 1})


def test_the_plain_loops_agree(device):
    model = cached_attention(4, 2, 3, 5, "is_causal = 1, left_window_size = 9", "float[4,t,m]")
    compiled = pipeline.compile(
        model, target=target_for(device), device=device, verify=False, opt_level=1
    )
    assert_right_on_all_runs(compiled, model)


def test_group_query_attention_with_every_option(check):
    """Packed inputs, a partial rotary embedding, a bias and sinks, over a buffer with room left."""
    prompt = {"x": (2, 21, 256), "last": [20, 20], "total": 21, "bias": (1, 4, 21, 21)}
    step = {"x": (2, 1, 256), "last": [77, 3], "total": 78, "bias": (1, 4, 1, 78)}
    model = check(
        """g (float[2,t,256] x, float[2,2,80,32] past, int32[2] last, int32 total,
              float[1,4,t,n] bias) => (y) {
            y, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = 70>
                (x, , , past, past, last, total, cos, sin, , bias, sinks) }""",
        prompt,
        step,
        cos=(80, 8),
        sin=(80, 8),
        sinks=(4,),
    )
    inputs = {"x": np.ones((2, 1, 256), "f"), "past": np.ones((2, 2, 80, 32), "f")}
    inputs |= {"last": np.int32([9, 3]), "total": np.array(10, np.int32)}
    with pytest.raises(PipelineError, match="attention_bias is shorter"):
        model.run(inputs | {"bias": np.ones((1, 4, 1, 9), "f")})


def test_a_mask_of_one_column_is_broadcast_over_a_past_in_opset_23():
    text = """g (float[1,1,2,4] q, float[1,1,n,4] past, float[2,{}] mask) => (y) {{
        y, keys, values = Attention(q, q, q, mask, past, past) }}"""
    model = pipeline.compile(parse_model(text.format(1), 23), target="cpu", verify=False)
    inputs = random_inputs(model.inputs)
    repeated = inputs | {"mask": inputs["mask"].repeat(5, axis=1)}
    expected = run_onnxruntime(parse_model(text.format(5), 23), repeated)
    assert_close(model.run(inputs), expected, 2e-5)
