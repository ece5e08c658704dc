"""Small float models to quantize, samples for them, and their error."""

import numpy as np

from pipeline.source.exporting import ExportSettings, export_and_report
from tests.support.models import parse_model, run_onnxruntime


def residual_network():
    """A narrow first layer, a pooling, a residual block with a depthwise layer, and a classifier."""
    return parse_model(
        """g (float[n,3,16,16] x) => (float[n,10] logits) <int64[2] axes = {2, 3}> {
            [stem] a = Conv <pads = [1,1,1,1]> (x, w0)  b = Relu(a)
            c = MaxPool <kernel_shape = [2,2], strides = [2,2]> (b)
            [wide] d = Conv <pads = [1,1,1,1]> (c, w1, b1)  e = Relu(d)
            [depthwise] f = Conv <pads = [1,1,1,1], group = 32> (e, w2)  h = Relu(f)
            [narrow] i = Conv(h, w3)  [residual] j = Add(i, c)  k = Relu(j)
            [last] l = Conv(k, w4)  m = ReduceMean <keepdims = 0> (l, axes)
            [classes] logits = Gemm <transB = 1> (m, w5, b5) }""",
        w0=(16, 3, 3, 3), w1=(32, 16, 3, 3), b1=(32,), w2=(32, 1, 3, 3), w3=(16, 32, 1, 1),
        w4=(32, 16, 1, 1), w5=(10, 32), b5=(10,),
    )  # fmt: skip


def perceptron(opset=18, **weights):
    """Three matmuls of 128 channels. `gain` multiplies the channels that the second reads."""
    usual = dict.fromkeys(("w0", "w1", "w2"), (128, 128)) | {"gain": np.ones(128, np.float32)}
    return parse_model(
        """g (float[n,128] x) => (float[n,128] y) {
            [first] a = MatMul(x, w0)  b = Relu(a)  c = Mul(b, gain)
            [second] d = MatMul(c, w1)  e = Tanh(d)  [third] y = MatMul(e, w2) }""",
        opset,
        **usual | weights,
    )


def samples(count, *shape, seed=0):
    rng = np.random.default_rng(seed)
    return ({"x": rng.standard_normal(shape, np.float32)} for _ in range(count))


def error_of(found, model, inputs):
    """The largest relative L2 error among the outputs that were `found` for these inputs."""
    expected = run_onnxruntime(model, inputs).items()
    return max(np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in expected)


def exported(model, precision="int8", **options):
    """The quantized ONNX, and the verdict on it."""
    settings = ExportSettings(precision=precision, simplify=False, verify=False, **options)
    report = export_and_report(model, settings)
    return report.model, report.verification.quantization


def kept(verdict):
    return {layer.name: (layer.precision, layer.reason) for layer in verdict.kept}
