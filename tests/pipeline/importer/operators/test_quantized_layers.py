"""However a quantized layer is spelt, it multiplies integers, and its sums are exact."""

import numpy as np
import pytest

from tests.support import oracle
from tests.support.kernels import kinds

RNG = np.random.default_rng(0)


def steps(dtype, *shape):
    limits = np.iinfo(dtype)
    return RNG.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def powers_of_two(*shape):
    """With such scales, float arithmetic is exact, so the results must be equal."""
    return (2.0 ** -RNG.integers(7, 10, shape)).astype(np.float32)


def layers(model):
    return [kind for kind in kinds(model) if not kind.startswith("fused")]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_every_zero_point_is_taken_out_of_the_sums(check, dtype):
    check(
        f"""g ({dtype}[n,6,7,5] x, {dtype} z, {dtype}[n,9,20] t) =>
              (int32[n,4,7,5] a, int32[n,6,4,3] b, int32[n,9,5] c, int32[n,9,5] d) {{
            a = ConvInteger <pads = [1, 1, 1, 1]> (x, dense, z, one)
            b = ConvInteger <group = 6, auto_pad = "SAME_UPPER", strides = [2, 2]> (x, own, k, one)
            c = MatMulInteger(t, m, z, each)
            d = MatMulInteger(t, m, k, one) }}""",
        {"x": steps(dtype, 2, 6, 7, 5), "z": 77, "t": steps(dtype, 2, 9, 20)},
        fraction=0,
        dense=steps(dtype, 4, 6, 3, 3), own=steps(dtype, 6, 1, 3, 3), m=steps(dtype, 20, 5),
        one=np.array(101, dtype), k=np.array(19, dtype), each=steps(dtype, 5),
    )  # fmt: skip


def test_a_residual_block_stays_in_bytes(check):
    scales = powers_of_two(16)
    model = check(
        """g (uint8[1,16,9,9] q) => (uint8[1,32,3,3] y) {
            x = DequantizeLinear(q, s, z)
            w = DequantizeLinear <axis = 0> (filters, scales)
            b = DequantizeLinear <axis = 0> (bias, products)
            c = Conv <pads = [1, 1, 1, 1]> (x, w, b)
            r = Clip(c, nothing, six)
            rq = QuantizeLinear(r, s, z)
            rd = DequantizeLinear(rq, s, z)
            v = DequantizeLinear <axis = 0> (points, scales)
            e = Conv(rd, v, scales)
            sum = Add(e, x)
            sq = QuantizeLinear(sum, wide, z)
            sd = DequantizeLinear(sq, wide, z)
            left = Conv <strides = [2, 2]> (sd, v)
            right = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (sd, w)
            both = Concat <axis = 1> (left, right)
            bq = QuantizeLinear(both, wide, z)
            bd = DequantizeLinear(bq, wide, z)
            p = MaxPool <kernel_shape = [3, 3]> (bd)
            y = QuantizeLinear(p, wide, z) }""",
        {"q": steps("uint8", 1, 16, 9, 9)},
        fraction=0,
        s=np.float32(2**-4), wide=np.float32(2**-2), z=np.uint8(90), scales=scales,
        filters=steps("int8", 16, 16, 3, 3) // 2, points=steps("int8", 16, 16, 1, 1) // 2,
        bias=steps("int8", 16).astype(np.int32) * 9, products=scales / 16,
        nothing=np.float32(0), six=np.float32(6),
    )  # fmt: skip
    assert len(layers(model)) == 4
    assert len(kinds(model)) <= 7  # Two copies change the layout, and one kernel pools.


def test_projections_of_one_dynamically_quantized_tensor_are_one_kernel(check):
    def projection(name):
        return f"""
            {name}_sums = MatMulInteger(q, {name}_weights, zero)
            {name}_floats = Cast <to = 1> ({name}_sums)
            {name}_scales = Mul(scale, scales)
            {name}_scaled = Mul({name}_floats, {name}_scales)
            {name}_biased = Add(scales, {name}_scaled)"""

    model = check(
        f"""g (float[n,t,32] x) => (float[n,t,24] a, float[n,t,24] b) {{
            q, scale, zero = DynamicQuantizeLinear(x) {projection("a")} {projection("b")}
            a = Softmax(a_biased)  b = Softmax(b_biased) }}""",
        {"x": (2, 5, 32)},
        {"x": (1, 1, 32)},
        a_weights=steps("int8", 32, 24) // 2, b_weights=steps("int8", 32, 24) // 2,
        scales=powers_of_two(24),
    )  # fmt: skip
    assert len(layers(model)) == 1


def test_scales_that_vary_within_the_sum_leave_it_in_floats(check):
    check(
        """g (int8[5,8] q) => (float[5,6] rows, float[5,6] depth, float[5,6] weights) {
            by_row = DequantizeLinear <axis = 0> (q, five, zeros)
            by_depth = DequantizeLinear <axis = 1> (q, eight)
            w = DequantizeLinear <axis = 0> (m, six)
            across = DequantizeLinear <axis = 1> (m, eight)
            rows = Gemm <transB = 1, alpha = 0.5> (by_row, w, six)
            depth = Gemm <transB = 1> (by_depth, w)
            turned = Transpose(across)
            weights = MatMul(by_row, turned) }""",
        {"q": steps("int8", 5, 8)},
        m=steps("int8", 6, 8), zeros=steps("int8", 5),
        five=powers_of_two(5), six=powers_of_two(6), eight=powers_of_two(8),
    )  # fmt: skip


def test_quantizing_saturates_and_rounds_ties_to_even(check):
    values = [-np.inf, -1e30, -4.5, -3.5, -0.5, 0.5, 1.5, 2.5, 251.5, 252.5, 1e30, np.inf]
    check(
        """g (float[12] x) => (uint8[12] a, int8[12] b, int16[12] c) {
            a = QuantizeLinear(x, s, odd)  b = QuantizeLinear(x, s, signed)
            c = QuantizeLinear(x, s, long) }""",
        {"x": values},
        fraction=0,
        s=np.float32(1), odd=np.uint8(3), signed=np.int8(-7), long=np.int16(1001),
    )  # fmt: skip


def test_transposed_convolutions_multiply_integers(check):
    model = check(
        """g (uint8[n,6,3,4] q) => (a, b, c) {
            x = DequantizeLinear(q, s, z)
            even = DequantizeLinear <axis = 1> (twos, scales)
            odd = DequantizeLinear(threes, s, z)
            a = ConvTranspose <strides = [2, 2]> (x, even, scales)
            b = ConvTranspose <strides = [2, 1], group = 2, pads = [1, 0, 0, 1]> (x, even)
            c = ConvTranspose <strides = [2, 1], output_padding = [1, 0]> (x, odd) }""",
        {"q": steps("uint8", 2, 6, 3, 4)},
        fraction=0,
        s=np.float32(2**-4), z=np.uint8(120), scales=powers_of_two(5),
        twos=steps("int8", 6, 5, 2, 2), threes=steps("uint8", 6, 3, 3, 1) // 2 + 64,
    )  # fmt: skip
    assert "direct_conv" not in layers(model)


def test_a_branch_multiplies_bytes_that_a_layer_before_it_read_too(check):
    check(
        """g (uint8[3,8] q, bool flag) => (int32[3,5] a, int32[3,5] b) {
            a = MatMulInteger(q, m, z)
            b = If(flag) <then_branch = t () => (int32[3,5] r) { r = MatMulInteger(q, n, z) },
                          else_branch = e () => (int32[3,5] s) { s = Neg(a) }> }""",
        {"q": steps("uint8", 3, 8), "flag": True},
        m=steps("int8", 8, 5), n=steps("int8", 8, 5), z=np.uint8(9),
    )  # fmt: skip


def test_the_scales_of_rows_are_not_taken_for_those_of_a_bias(check):
    check(
        """g (int8[2,8] q) => (float[2,2] y) {
            x = DequantizeLinear <axis = 0> (q, scales)  w = DequantizeLinear(m, one)
            b = DequantizeLinear <axis = 0> (bias, scales)  y = Gemm(x, w, b) }""",
        {"q": steps("int8", 2, 8)},
        m=steps("int8", 8, 2), bias=np.array([900, -700], np.int32), one=np.float32(1),
        scales=np.array([0.5, 2], np.float32),
    )  # fmt: skip


def test_bytes_with_a_float16_scale_stay_bytes_when_they_are_moved(check):
    model = check(
        """g (uint8[2,4,4] q) => (float16[2,5] y) {
            x = DequantizeLinear(q, s, z)  rows = Flatten(x)
            w = DequantizeLinear(m, s)  y = MatMul(rows, w) }""",
        {"q": steps("uint8", 2, 4, 4)},
        fraction=2e-3,
        m=steps("int8", 16, 5), s=np.float16(2**-5), z=np.uint8(9),
    )  # fmt: skip
    assert not any("block" in kind for kind in layers(model))


def test_recurrent_weights_stay_integers():
    """Less their zero point, the LSTM's fit bytes and the GRU's do not."""
    random = np.random.default_rng(0)
    oracle.check(
        "cpu",
        """g (float[4,3,6] x) => (y, z) {
            a = DequantizeLinear <axis = 1> (signed, by_row)
            y = LSTM <hidden_size = 5, direction = "bidirectional"> (x, w, a, b)
            c = DequantizeLinear(unsigned, scale, zero)
            z = GRU <hidden_size = 5> (x, v, c) }""",
        w=(2, 20, 6), v=(1, 15, 6), b=(2, 40), scale=np.float32(0.003), zero=np.uint8(30),
        signed=random.integers(-128, 128, (2, 20, 5), np.int8),
        unsigned=random.integers(0, 256, (1, 15, 5), np.uint8),
        by_row=random.uniform(0.001, 0.01, 20).astype(np.float32), generic="LSTM GRU",
    )  # fmt: skip
