"""int8 layers on CUDA. Their sums are exact, so any difference from onnxruntime is a fault."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from tests.support.cuda.choosing import DEVICE, compile_in_turns, compile_with_instruction
from tests.support.generators.quantized_layers import random_int8_layer, steps
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model, run_onnxruntime

RNG = np.random.default_rng(0)


def convolution(dtype, zero, channels, filters, size=(5, 6), groups=1):
    """A padded 3x3 layer on a channels-last input, and that input."""
    model = parse_model(
        f"""g ({dtype}[2,{size[0]},{size[1]},{channels}] x) => (y) {{
            first = Transpose <perm = [0,3,1,2]> (x)
            sums = ConvInteger <pads = [1,1,1,1], group = {groups}> (first, w, zero)
            y = Transpose <perm = [0,2,3,1]> (sums) }}""",
        w=steps(RNG, "int8", filters, channels // groups, 3, 3),
        zero=np.array(zero, dtype),
    )
    return model, {"x": steps(RNG, dtype, 2, *size, channels)}


@pytest.mark.parametrize(
    ("target", "instruction", "dtype", "zero", "channels", "tiling"),
    [
        ("cuda:sm_80", "mma", "uint8", 201, 128, {"patch": False, "splits": 2}),
        ("cuda:sm_80", "mma", "int8", -77, 48, {"patch": True}),
        ("cuda:sm_75", "mma", "uint8", 3, 20, {"patch": False}),
        ("cuda:sm_75", "mma", "int8", -128, 3, {"patch": True}),
        ("cuda:sm_90", "wgmma", "uint8", 255, 32, {"patch": False, "stages": 4}),
        ("cuda:sm_90", "wgmma", "int8", 5, 24, {"patch": True}),
    ],
)
def test_padding_adds_nothing_to_the_sums(target, instruction, dtype, zero, channels, tiling):
    model, inputs = convolution(dtype, zero, channels, 20)
    compiled = compile_with_instruction(model, target, instruction, **tiling)
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs))
    assert [kind.startswith("int8_") for kind in kinds(compiled)] == [True]


def test_a_quantized_network_takes_one_launch_a_layer(tmp_path):
    """The first layer quantizes the input, and the second adds a residual. Scales are powers of 2."""
    model = parse_model(
        """g (float[1,3,9,10] x) => (y) {
            xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
            w1 = DequantizeLinear(thin, small)  a = Conv <pads = [1,1,1,1]> (xd, w1)
            aq = QuantizeLinear(a, s, z)  ad = DequantizeLinear(aq, s, z)
            w2 = DequantizeLinear(dense, small)  b = Conv(ad, w2, bias)  c = Add(b, ad)
            cq = QuantizeLinear(c, s, z)  cd = DequantizeLinear(cq, s, z)
            w3 = DequantizeLinear(own, small)
            d = Conv <group = 32, strides = [2,2], pads = [1,1,1,1]> (cd, w3)
            dq = QuantizeLinear(d, s, z)  dd = DequantizeLinear(dq, s, z)
            p = MaxPool <kernel_shape = [5,5]> (dd)  f = Flatten(p)
            fq = QuantizeLinear(f, s, z)  fd = DequantizeLinear(fq, s, z)
            w4 = DequantizeLinear(last, small)  y = MatMul(fd, w4) }""",
        s=np.float32(2**-5), z=np.uint8(131), small=np.float32(2**-9),
        thin=steps(RNG, "int8", 32, 3, 3, 3), dense=steps(RNG, "int8", 32, 32, 1, 1),
        own=steps(RNG, "int8", 32, 1, 3, 3), last=steps(RNG, "int8", 32, 7),
        bias=steps(RNG, "int8", 32).astype("f") / 64,
    )  # fmt: skip
    inputs = {"x": 3 * RNG.standard_normal((1, 3, 9, 10), "f")}
    compiled = pipeline.compile(
        model, target="cuda:sm_80", device=DEVICE, verify=False, emit=tmp_path
    )
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), fraction=0)
    layers = ("depthwise", "few_rows", "gemm", "thin_conv")
    assert kinds(compiled) == ["fused", *(f"int8_{name}" for name in layers)]
    # Only the quantizing of the input rounds by a conversion, which is slow.
    assert (tmp_path / "5-kernels.cu").read_text().count("nearbyintf(") == 1
    kernels = pipeline.profile(compiled, device="emulator").kernels
    assert (
        sum(k.integer_tensor_core_flops >= k.flops_needed for k in kernels if k.flops_needed) == 2
    )


def check_random_layer(seed):
    rng = np.random.default_rng(seed)
    model, inputs = random_int8_layer(rng)
    target = f"cuda:sm_{rng.choice([75, 80, 89, 90, 90, 120])}"
    compiled = compile_in_turns(model, target, "fp32", int(rng.integers(2) * rng.integers(30)))
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), fraction=0)
    assert any(kind.startswith("int8_") for kind in kinds(compiled))
    assert not any(kernel.spill_bytes for kernel in compiled.kernels)


@settings(max_examples=settings().max_examples // 6)
@given(seed=st.integers(0, 2**32))
def test_random_layers(seed):
    check_random_layer(seed)
