"""The counts that stand in for speed, on parts of whole networks."""

import numpy as np
import pytest

import pipeline
from tests.support.cuda.choosing import DEVICE
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model, random_inputs, run_onnxruntime
from tests.support.networks.attention import ATTENTION


def vision_network():
    return parse_model(
        """g (float[4,3,128,128] x) => (y) {
            a = Conv <pads = [3,3,3,3], strides = [2,2]> (x, stem)  r = Relu(a)
            p = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1], strides = [2,2]> (r)
            b = Conv <pads = [1,1,1,1]> (p, w1)  s = Add(b, p)
            c = Conv(s, w2)
            d = Conv <pads = [1,1,1,1], group = 128, strides = [4,4]> (c, w3)
            e = Conv <pads = [1,1,1,1], strides = [2,2]> (d, w4)
            u = ConvTranspose <strides = [2,2]> (e, w5)
            m = GlobalAveragePool(u)  f = Flatten(m)  y = Gemm <transB = 1> (f, w6) }""",
        stem=(32, 3, 7, 7), w1=(32, 32, 3, 3), w2=(128, 32, 1, 1), w3=(128, 1, 3, 3),
        w4=(64, 128, 3, 3), w5=(64, 32, 2, 2), w6=(10, 32),
    )  # fmt: skip


def encoder_layer(shape="1,96"):
    middle = "s = Mul(product, scale)  t = Add(s, keys)  p = Softmax(t)"
    text = ATTENTION.format(shape=shape, heads=3, middle=middle)
    return parse_model(text, 20, b=(48,), **dict.fromkeys(("wq", "wk", "wv"), (48, 48)))


@pytest.mark.parametrize(
    ("model", "target", "expected"),
    [
        (vision_network, "cuda:a100", "depthwise few_rows fused fused gemm gemm halo_conv implicit_conv_split thin_conv"),
        (encoder_layer, "cuda:t4", "attention gemm gemm"),
    ],
)  # fmt: skip
def test_fp16_runs_on_tensor_cores_without_conflicts_or_waste(model, target, expected):
    compiled = pipeline.compile(model(), target=target, precision="fp16", device=DEVICE)
    assert kinds(compiled) == expected.split()
    kernels = pipeline.profile(compiled, device="emulator").kernels
    assert not any(kernel.spill_bytes for kernel in kernels)
    dense = [k for k in kernels if not k.name.startswith(("fused", "depthwise", "few_rows"))]
    assert all(k.tensor_core and k.main_loop_bank_conflicts == 0 for k in dense)
    # These gemms are so shallow that all their tiles are loaded before the main loop.
    streaming = [k for k in dense if not k.name.startswith("gemm")]
    assert min(k.main_loop_sector_use for k in streaming) >= 0.9
    assert {k.main_loop_sector_use for k in dense if k not in streaming} == {None}
    assert 1 <= sum(k.tensor_core_flops for k in dense) / sum(k.flops_needed for k in dense) <= 1.25


def test_an_encoder_layer_takes_any_batch_and_length():
    model = encoder_layer("b,n")
    compiled = pipeline.compile(
        model, target="cuda:sm_80", precision="fp16", device=DEVICE, verify=False
    )
    assert kinds(compiled) == ["attention", "gemm", "gemm"]
    for size in (1, 3, 9):
        inputs = random_inputs(compiled.inputs, size)
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 3e-3)


def test_a_dynamic_batch_splits_the_depth_only_while_the_gpu_would_idle():
    model = parse_model("g (float[n,1024] x) => (y) { y = MatMul(x, w) }", w=(1024, 16))
    compiled = pipeline.compile(model, target="cuda:sm_80", device=DEVICE, verify=False)
    assert kinds(compiled) == ["gemm_split"]
    written = {}
    for batch in (1, 20, 0, 400):
        inputs = random_inputs(compiled.inputs, batch)
        found = compiled.run(inputs)
        assert_close(found, run_onnxruntime(model, inputs))
        np.testing.assert_array_equal(compiled.run(inputs)["y"], found["y"])
        if batch:
            kernel = pipeline.profile(compiled, inputs=inputs, device="emulator").kernels[-1]
            written[batch] = kernel.flops_executed / -(-batch // 16)
    assert written[400] < written[1]


def test_an_attention_over_no_keys_gives_zeros():
    model = parse_model(
        "g (float[5,8] q, float[8,n] k, float[n,8] v) => (y) { s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"
    )
    compiled = pipeline.compile(model, target="cuda:sm_80", device=DEVICE, verify=False)
    assert kinds(compiled) == ["attention"]
    np.testing.assert_array_equal(compiled.run(random_inputs(compiled.inputs, 0))["y"], 0)


def test_a_head_too_wide_for_one_kernel_takes_three():
    model = parse_model(
        "g (float[6,520] q, float[520,7] k, float[7,520] v) => (y) { s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"
    )
    compiled = pipeline.compile(model, target="cuda:sm_80", device=DEVICE)
    assert "attention" not in kinds(compiled)
    assert {"matmul", "fused"} <= set(kinds(compiled))


def test_a_strided_stem_reads_whole_sectors_in_fp32():
    model = parse_model(
        """g (float[1,3,224,224] x) => (y) {
            c = Conv <strides = [2,2], pads = [3,3,3,3]> (x, w)  y = GlobalMaxPool(c) }""",
        w=(64, 3, 7, 7),
    )
    stem, _ = pipeline.profile(
        pipeline.compile(model, target="cuda:a100", verify=False), device="emulator"
    ).kernels
    assert (stem.tensor_core, stem.main_loop_sector_use > 0.9) == (True, True)


def test_an_image_that_is_cut_into_squares_is_read_in_whole_sectors():
    model = parse_model(
        "g (float[1,3,64,64] x) => (y) { y = Conv <strides = [16,16]> (x, w) }", w=(32, 3, 16, 16)
    )
    compiled = pipeline.compile(model, target="cuda:sm_80", precision="tf32", device=DEVICE)
    assert pipeline.profile(compiled, device="emulator").kernels[-1].main_loop_sector_use > 0.9


@pytest.mark.parametrize(("gpu", "depth", "columns"), [("l4", 160, 960), ("t4", 2048, 512)])
def test_a_large_tile_that_overhangs_the_columns_does_not_spill(gpu, depth, columns):
    """The compiler does not merge a bias's loads once they are conditional."""
    model = parse_model(
        """g (float[1568,64] x) => (y) {
            a = MatMul(x, u)  b = MatMul(a, w)  c = Add(b, bias)  r = Relu(c)  y = MatMul(r, v) }""",
        u=(64, depth), w=(depth, columns), bias=(columns,), v=(columns, 16),
    )  # fmt: skip
    compiled = pipeline.compile(model, target=f"cuda:{gpu}", precision="fp16", verify=False)
    assert max(kernel.registers for kernel in compiled.kernels) > 128
    assert not any(kernel.spill_bytes for kernel in compiled.kernels)
