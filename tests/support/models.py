"""Small models for tests, and onnxruntime as their oracle."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from frontends.graph.onnx_runtime import onnxruntime
from pipeline.verification.oracle.exact_integers import without_saturation

SHARED = Path(__file__).parents[3] / "shared"


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is another project's file, and is not in this checkout")
    return SHARED / name


def parse_model(text, opset=18, **weights):
    """A model from ONNX text. Each keyword is a weight: an array, or a shape to fill at random."""
    domains = "".join(f', "{d}": 1' for d in set(re.findall(r"= ([a-z.]+)\.[A-Z]", text)))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}'
    )
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (rng.standard_normal(value) / np.sqrt(np.prod(value[1:]))).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    return model


def small_upscaler(batch=1):
    """Two convolutions and a pixel shuffle, from 12x10 to 24x20."""
    return parse_model(
        f"""g (float[{batch},1,12,10] x) => (float[{batch},1,24,20] y) {{
            a = Conv <pads = [1,1,1,1]> (x, w1, b1)
            b = Relu(a)
            c = Conv <pads = [1,1,1,1]> (b, w2)
            y = DepthToSpace <blocksize = 2, mode = "CRD"> (c) }}""",
        w1=(16, 1, 3, 3),
        b1=(16,),
        w2=(4, 16, 3, 3),
    )


def winograd_layers():
    """Two layers share their weights, and no count of channels is a whole number of vectors."""
    return parse_model(
        """g (float[1,20,24,24] x) => (float[1,62,24,24] y) {
            a = Conv <pads = [1,1,1,1]> (x, first)
            b = Conv <pads = [1,1,1,1]> (a, twice)
            y = Conv <pads = [1,1,1,1]> (b, twice) }""",
        first=(62, 20, 3, 3),
        twice=(62, 62, 3, 3),
    )


def tied_embedding(words=1003):
    """The last layer's weights are the embedding. No vector divides the number of words."""
    return parse_model(
        """g (int64[n] ids) => (y) {
            e = Gather(table, ids)  h = Tanh(e)  t = Transpose(table)  y = MatMul(h, t) }""",
        table=(words, 128),
    )


def random_inputs(specs, dynamic_size=3, seed=1):
    rng = np.random.default_rng(seed)
    shapes = {s.name: [dynamic_size if isinstance(n, str) else n for n in s.shape] for s in specs}
    return {s.name: np.asarray(rng.standard_normal(shapes[s.name]), s.dtype) for s in specs}


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_onnxruntime(model, inputs):
    outputs = onnxruntime_session(without_saturation(model)).run(None, inputs)
    return dict(zip([o.name for o in model.graph.output], outputs, strict=True))


def assert_close(outputs, expected, fraction=2e-5):
    """Equal names, shapes and types, and errors within a fraction of each output's scale."""
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        scale = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0)
        atol = fraction * scale if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(outputs[name], wanted, 0, atol, err_msg=name, strict=True)


def wide_convolution():
    """A T4 convolves it directly, and so packs its weights otherwise than later GPUs do."""
    graph = "g (float[1,16,52,52] x) => (y) { y = Conv <pads = [1,1,1,1]> (x, w) }"
    return parse_model(graph, w=(64, 16, 3, 3))
