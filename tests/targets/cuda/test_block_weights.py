"""Weights in blocks stay packed on CUDA, whatever the precision and the number of rows."""

import numpy as np
import pytest

import pipeline
from pipeline.runtime.model import artifact_of
from targets.ir.blocks.weights import packed_codes
from tests.support.cuda.choosing import device_for, eighths
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model


def packed_layer(rng, rows, depth, filters, bits, block, zeros=None, scales="float16"):
    """A MatMulNBits with a bias, and the function that it computes, in float64.

    With `scales` of float16 they are powers of two, so that every weight is exact in any precision.
    """
    blocks = -(-depth // block)
    codes = rng.integers(2**bits, size=(filters, blocks, block))
    factors = 2.0 ** -rng.integers(4, 7, (filters, blocks))
    factors = (factors if scales == "float16" else factors * rng.uniform(1, 2)).astype("f")
    zero = rng.integers(2**bits, size=factors.shape) if zeros else np.full(1, 2 ** (bits - 1))
    zero = zero / 2 if zeros == "float" else zero
    given = {"z": zero.astype("f") if zeros == "float" else packed_codes(zero, bits)}
    model = parse_model(
        f"""g (float[{rows},{depth}] x) => (y) {{
            p = com.microsoft.MatMulNBits
                <K = {depth}, N = {filters}, bits = {bits}, block_size = {block}>
                (x, codes, scales{", z" if zeros else ""})
            y = Add(p, bias) }}""",
        codes=packed_codes(codes, bits), scales=factors, bias=(bias := eighths(rng, filters)),
        **(given if zeros else {}),
    )  # fmt: skip
    weights = ((codes - zero[..., None]) * factors[..., None]).reshape(filters, -1)[:, :depth]
    return model, lambda x: {"y": (x.astype("d") @ weights.T + bias).astype("f")}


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
