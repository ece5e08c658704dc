from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline.importer.random_graphs import random_graph


@given(seed=st.integers(0, 2**32))
def test_random_graphs_match_onnxruntime(assert_matches_onnxruntime, seed):
    assert_matches_onnxruntime(*random_graph(seed))
