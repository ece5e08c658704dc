import numpy as np
import pytest

import pipeline
from frontends.graph.entries import Entry, State, join_entries
from tests.support.devices import target_for
from tests.support.kernels import assert_own_kernels
from tests.support.stateful import parsed


@pytest.mark.parametrize(("mode", "starts"), [("linear", [4, 0]), ("circular", [13, 5])])
def test_rotated_keys_go_straight_into_the_cache(device, mode, starts):
    model = parsed(
        f"""g (float[b,2,t,24] x, float[b,1,t,24] sin, int64[b] starts, float[b,2,n,24] cache)
              => (float[b,2,t,24] same, float[b,2,n,24] present) {{
            low, high = Split <axis = 3, num_outputs = 2> (x)
            minus = Neg(high)
            turned = Concat <axis = 3> (minus, low)
            new = Mul(turned, sin)
            present = TensorScatter <mode = "{mode}"> (cache, new, starts)
            same = Identity(x) }}"""
    )
    source = join_entries([Entry("main", model, [State("cache", "cache", "present")])])
    compiled = pipeline.compile(source, target=target_for(device), device=device, verify=False)
    rng, state = np.random.default_rng(0), compiled.new_state(b=2, n=7)
    x, sin = (rng.standard_normal((2, heads, 3, 24), np.float32) for heads in (2, 1))
    state["cache"] = expected = rng.standard_normal((2, 2, 7, 24), np.float32)
    state.run({"x": x, "sin": sin, "starts": np.array(starts)})

    new = np.concatenate([-x[..., 12:], x[..., :12]], 3) * sin
    for row, start in enumerate(starts):
        expected[row][:, (start + np.arange(3)) % 7] = new[row]
    np.testing.assert_array_equal(state["cache"], expected)
    assert_own_kernels(compiled)
    assert len(compiled.kernels) == 2  # The other one checks the starts.
