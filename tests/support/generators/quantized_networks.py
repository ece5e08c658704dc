"""Random networks, quantized by onnxruntime in each of its ways."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import pipeline
from pipeline.data.onnx_signature import tensor_spec
from tests.support.generators.random_networks import random_network
from tests.support.kernels import assert_own_kernels
from tests.support.models import random_inputs

_SIGNED, _UNSIGNED = QuantType.QInt8, QuantType.QUInt8
_QDQ, _OPERATORS = QuantFormat.QDQ, QuantFormat.QOperator
# The format, the activations' type and the weights'. Without a format, it is dynamic.
_WAYS = [
    *((kind, _UNSIGNED, weights) for kind in (_QDQ, _OPERATORS, None) for weights in (_SIGNED, _UNSIGNED)),
    (_QDQ, _SIGNED, _SIGNED),
    (_OPERATORS, _SIGNED, _SIGNED),
    (_QDQ, QuantType.QUInt16, _SIGNED),
    (_QDQ, QuantType.QInt16, QuantType.QInt16),
    (_QDQ, _UNSIGNED, QuantType.QInt4),
]  # fmt: skip
_SWITCHES = ("AddQDQPairToWeight", "DedicatedQDQPair", "ForceQuantizeNoInputCheck", "QDQKeepRemovableActivations", "WeightSymmetric")  # fmt: skip


def quantized_by_onnxruntime(model, seed):
    """The seed chooses the way, and its options."""
    (kind, activations, weights), rng = _WAYS[seed % len(_WAYS)], np.random.default_rng(seed)
    switches = {name: bool(rng.integers(2)) for name in _SWITCHES}
    switches["ActivationSymmetric"] = bool(kind and rng.integers(2))
    options = {"per_channel": bool(rng.integers(2)), "weight_type": weights}
    specs = [tensor_spec(value) for value in model.graph.input]
    samples = (random_inputs(specs, seed=each) for each in range(2))
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "floats.onnx"), Path(folder, "integers.onnx")
        onnx.save(model, source)
        if kind is None:
            quantization.quantize_dynamic(source, result, extra_options=switches, **options)
        else:
            reader = SimpleNamespace(get_next=lambda: next(samples, None))
            quantization.quantize_static(
                source, result, reader, kind,
                activation_type=activations, extra_options=switches, **options,
            )  # fmt: skip
        return onnx.load(result)


def random_graph(seed):
    return SimpleNamespace(model=quantized_by_onnxruntime(random_network(seed), seed))


def check_random_graph(seed, target, device):
    """A step of rounding may differ, so the verification judges it. Returns the number of runs."""
    compiled = pipeline.compile(random_graph(seed).model, target=target, device=device)
    # A layer whose windows see only padding gives zeros, which no check can judge.
    assert all(x.conclusive or x.scale == 0 for x in compiled.verification.outputs), "inconclusive"
    assert_own_kernels(compiled)
    return len(compiled.verification.sizes) or 1
