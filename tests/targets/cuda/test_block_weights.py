"""Weights in blocks stay packed on CUDA, whatever the precision and the number of rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.runtime.model import artifact_of
from tests.support.cuda.choosing import compile_in_turns, device_for, eighths
from tests.support.generators.quantized_layers import packed_layer, random_packed_layer
from tests.support.kernels import kinds
from tests.support.models import assert_close


def build(model, target, precision):
    return pipeline.compile(
        model, target=target, precision=precision, device=device_for(target), verify=False
    )


@pytest.mark.parametrize(
    ("target", "precision", "bits", "block", "zeros"),
    [
        ("cuda:sm_80", "fp16", 4, 32, "uint8"),
        ("cuda:sm_75", "fp16", 8, 16, None),
        ("cuda:sm_90", "bf16", 4, 16, "float"),
        ("cuda:sm_80", "tf32", 2, 64, None),
    ],
)
def test_each_run_chooses_its_kernel_by_the_rows(target, precision, bits, block, zeros):
    """The last panel, block and line are all short. Every product is exact."""
    rng = np.random.default_rng(0)
    model, expected = packed_layer(rng, "n", 204, 21, bits, block, zeros)
    compiled = build(model, target, precision)
    assert [kind.removesuffix("_split") for kind in kinds(compiled)] == ["gemm_blocks"]
    for rows in (0, 1, 7, 11, 40):
        x = eighths(rng, rows, 204)
        assert_close(compiled.run({"x": x}), expected(x), fraction=0)


@pytest.mark.parametrize(("rows", "kind"), [(3, "streamed_blocks"), (24, "gemm_blocks")])
def test_an_fp32_build_keeps_its_accuracy_and_the_weights_packed(rows, kind):
    rng = np.random.default_rng(0)
    model, expected = packed_layer(rng, rows, 96, 64, 4, 32, scales="float32")
    compiled, x = build(model, "cuda:sm_86", "fp32"), rng.standard_normal((rows, 96), "f")
    assert_close(compiled.run({"x": x}), expected(x), fraction=1e-6)
    assert kinds(compiled) == [kind]
    in_file = sum(len(each.raw_data) for each in model.graph.initializer)
    assert len(artifact_of(compiled).weights) <= 1.15 * in_file


BUILDS = (
    ("cuda:sm_75", "fp16"), ("cuda:sm_80", "fp16"), ("cuda:sm_90", "fp16"), ("cuda:sm_90", "tf32"),
    ("cuda:sm_89", "bf16"), ("cuda:sm_75", "fp32"), ("cuda:sm_80", "fp32"), ("cuda:sm_90", "fp32"),
)  # fmt: skip


def check_random_layer(seed):
    rng = np.random.default_rng(seed)
    model, expected, inputs = random_packed_layer(rng)
    target, precision = BUILDS[rng.integers(len(BUILDS))]
    compiled = compile_in_turns(model, target, precision, int(rng.integers(2) * rng.integers(30)))
    for x in inputs:
        assert_close(compiled.run({"x": x}), expected(x), 1e-2 if precision == "bf16" else 1e-6)
    assert not any(kernel.spill_bytes for kernel in compiled.kernels)


@settings(max_examples=settings().max_examples // 6)
@given(seed=st.integers(0, 2**32))
def test_random_layers(seed):
    check_random_layer(seed)
