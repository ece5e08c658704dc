import numpy as np
import pytest

from frontends.graph.storage import byte_size
from frontends.loading import load_source
from pipeline.data.onnx_output import with_weights
from pipeline.quantizing.graphs.block_rounding import round_in_blocks
from pipeline.quantizing.graphs.packed_weights import quantize_weights
from tests.support.models import parse_model, run_onnxruntime

TIED = """g (int64[2,5] ids) => (float[2,5,1000] y, float[10,9] z) <int64[2] rows = {10, 72}> {
    e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t)
    f = Reshape(e, rows)  z = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (f, w, b) }"""


def relative_error(found, right):
    return np.linalg.norm(found - right) / np.linalg.norm(right)


@pytest.mark.parametrize(("bits", "error", "share"), [(4, 0.13, 0.22), (8, 0.012, 0.48)])
def test_weights_are_packed_and_a_tied_table_is_stored_once(tmp_path, bits, error, share):
    model = parse_model(TIED, table=(1000, 72), w=(9, 72), b=(9,))
    packed = quantize_weights(load_source(model, tmp_path / "a"), tmp_path / "b", bits)
    inputs = {"ids": np.arange(-5, 5).reshape(2, 5)}
    found, right = run_onnxruntime(with_weights(packed), inputs), run_onnxruntime(model, inputs)
    assert all(0 < relative_error(found[name], right[name]) < error for name in right)
    before, after = (sum(map(byte_size, m.graph.initializer)) for m in (model, packed.model))
    assert after < share * before


def test_four_bits_beat_rounding_to_the_largest_weight():
    weights = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    weights[3] = 0
    blocks, right = round_in_blocks(weights, 4, 32), weights.reshape(64, 8, 32)
    found = (blocks.codes - 8.0) * blocks.scales[..., None]
    step = np.abs(right).max(2, keepdims=True) / 7 + 1e-30
    assert relative_error(found, right) < 0.87 * relative_error(np.rint(right / step) * step, right)
    assert np.array_equal(blocks.scales, blocks.scales.astype(np.float16))
