"""One test for each kind of fault that TVM's own importer has. A model often holds several forms."""

import numpy as np
import pytest

import pipeline
from tests.support.devices import target_for
from tests.support.models import parse_model

NAN, INF = np.nan, np.inf


def test_elementwise_oddities(check):
    check(
        """g (float[6] x, int32[6] n, uint8[6] u, uint8[6] s) => (a, b, c, d, e, f, h, i, j, k, l, m) {
            a = IsInf <detect_positive = 0> (x)
            b = Pow(x, n)
            c = BitShift <direction = "LEFT"> (u, s)
            d = Sub(x, x)
            less = Less(x, d)
            e = Not(less)
            f = Xor(a, e)
            three = Constant <value = int32 {-3}> ()
            h = Mod(n, three)
            i = Div(n, three)
            j = Add(u, u)
            k = Equal(x, x)
            l = Div(x, x)
            zero = Constant <value = float {0}> ()
            m = Mul(x, zero) }""",
        {"x": [-INF, INF, NAN, -2, 0, 1.5], "n": [3, 2, 1, -4, 0, 7], "u": [255, 1, 3, 128, 7, 200], "s": [0, 7, 8, 9, 200, 1]},
    )  # fmt: skip


def test_the_one_quotient_that_overflows_does_not_trap(device):
    model = parse_model("g (int32[2] a, int32[2] b) => (y) { y = Div(a, b) }")
    compiled = pipeline.compile(model, target=target_for(device), device=device, verify=False)
    assert compiled.run({"a": [-(2**31), 7], "b": [-1, -2]})["y"].tolist() == [-(2**31), -3]


def test_optional_outputs(check):
    check(
        """g (float[2,3,5,4] x) => (a, mean, deviation, b, mask, c, indices, d, new_mean, new_variance) {
            a, mean, deviation = LayerNormalization(x, gain)
            b, mask = Dropout(x)
            c, indices = MaxPool <kernel_shape = [2, 2], strides = [2, 1], storage_order = 1> (x)
            spread = Abs(p)
            d, new_mean, new_variance = BatchNormalization <training_mode = 1> (x, p, p, p, spread) }""",
        gain=(4,),
        p=(3,),
    )


def test_normalisations_keep_their_digits_far_from_zero(check):
    check(
        """g (float[2,4,9] x) => (a, b) {
            a = LayerNormalization(x, gain)
            b = InstanceNormalization(x, p, p) }""",
        {"x": np.random.default_rng(0).standard_normal((2, 4, 9)) + 300},
        fraction=2e-4,
        gain=(9,),
        p=(4,),
    )


def test_half_precision_sums_accumulate_in_single(check):
    check(
        """g (float16[2,6000] x, float16[6000,2] y) => (a, b) {
            a = ReduceMean(x, last)
            b = MatMul(x, y) }""",
        {"x": np.full((2, 6000), 1.1), "y": np.full((6000, 2), 0.7)},
        fraction=1e-3,
        last=np.array([1]),
    )


def test_empty_tensors(check):
    check(
        """g (float[n,3] x, int64[0,2] e) => (a, b, c, d, f, h) {
            a = ReduceProd(x, zero)
            b = ReduceMax(x, zero)
            c = Slice(x, zero, two, zero, back)
            d = Concat <axis = 0> (x, x)
            f = Trilu(e)
            h = Exp(x) }""",
        {"x": (0, 3)},
        {"x": (4, 3)},
        zero=np.array([0]),
        two=np.array([2]),
        back=np.array([-1]),
    )


def test_a_reversed_slice_of_a_tile_or_a_reshape(check):
    check(
        """g (float[2,7] x) => (a, b) <int64[2] twice = {1, 2}, int64[1] back = {-1}, int64[1] end = {-99}> {
            tiled = Tile(x, twice)
            a = Slice(tiled, back, end, back, back)
            turned = Transpose(x)
            flat = Reshape(turned, back)
            b = Slice(flat, back, end, back, back) }"""
    )


@pytest.mark.parametrize(
    "forms",
    [
        ['mode = "linear"', 'mode = "linear", antialias = 1', 'mode = "cubic", exclude_outside = 1', 'mode = "cubic", antialias = 1'],
        [f'mode = "linear", coordinate_transformation_mode = "{mode}"' for mode in ("align_corners", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric")],
        [f'nearest_mode = "{mode}"' for mode in ("floor", "ceil", "round_prefer_ceil", "round_prefer_floor")],
    ],
)  # fmt: skip
def test_resize_samples_with_the_given_scale(check, forms):
    nodes = "\n".join(f"y{i} = Resize <{form}> (x, , scales)" for i, form in enumerate(forms))
    check(
        f"g (float[1,2,9,5] x) => (y0, y1, y2, y3) {{ {nodes} }}",
        scales=np.array([1, 1, 0.6, 1.5], np.float32),
    )


def test_resize_to_sizes_and_old_upsample(check):
    check("""g (float[1,1,h,w] x) => (y) <int64[2] sizes = {6, 6}>
        { y = Resize <axes = [2, 3], keep_aspect_ratio_policy = "not_larger"> (x, , , sizes) }""",
        {"x": (1, 1, 4, 8)}, {"x": (1, 1, 9, 3)},
    )  # fmt: skip
    check(
        """g (float[1,1,3,4] x) => (a, b) <float[4] scales = {1, 1, 2, 1.5}> {
            a = Upsample(x, scales)
            b = Upsample <mode = "linear"> (x, scales) }""",
        opset=9,
    )


def test_padding_rules(check):
    check(
        """g (float[1,2,h,w] x) => (a, b, c, d, e) {
            a = AveragePool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1, count_include_pad = 1> (x)
            b = MaxPool <kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER"> (x)
            c = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, f)
            d = ConvTranspose <strides = [2, 3], auto_pad = "SAME_UPPER"> (x, f)
            e = ConvTranspose <strides = [2, 2], dilations = [2, 1], pads = [1, 0, 0, 1], output_padding = [1, 1]> (x, f) }""",
        {"x": (1, 2, 6, 7)},
        {"x": (1, 2, 5, 4)},
        f=(2, 2, 4, 3),
    )
    check("g (float[1,2,3,3] x) => (y) { y = ConvTranspose <strides = [2, 2], output_shape = [6, 5]> (x, f) }", f=(2, 3, 3, 3))  # fmt: skip


def test_standard_attention_and_rotary_embedding(check):
    check(
        """g (float[b,s,16] q, float[b,s,8] k, int64[b,s] positions) => (y) {
            turned = RotaryEmbedding <num_heads = 4> (q, cos, sin, positions)
            y = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (turned, k, k) }""",
        {"q": (1, 3, 16), "k": (1, 3, 8), "positions": [[0, 1, 2]]},
        {"q": (2, 2, 16), "k": (2, 2, 8), "positions": [[5, 6], [1, 0]]},
        opset=23,
        cos=(8, 2),
        sin=(8, 2),
    )


def test_quantized_forms(check):
    scalars = {"s": np.array(0.05, np.float32), "wide": np.array(1.3, np.float32), "z": np.array(120, np.uint8)}  # fmt: skip
    rng = np.random.default_rng(0)
    check(
        """g (float[1,3,9] x) => (a, b, c, steps, scale, zero, d) {
            q = QuantizeLinear(x, s, z)
            a = QLinearConv <pads = [1, 1]> (q, s, z, f, s, z, wide, z)
            b = QLinearMatMul(q, s, z, m, s, z, wide, z)
            c = DequantizeLinear(q, s, z)
            steps, scale, zero = DynamicQuantizeLinear(x)
            d = MatMulInteger(steps, m, zero, z) }""",
        {},
        {"x": np.zeros((1, 3, 9))},
        f=rng.integers(0, 256, (4, 3, 3), np.uint8),
        m=rng.integers(0, 256, (9, 5), np.uint8),
        **scalars,
    )


def test_detection_tail(check):
    rng = np.random.default_rng(0)
    boxes, scores = np.sort(rng.uniform(0, 8, (1, 40, 4))), rng.uniform(0, 1, (1, 2, 40))
    check(
        """g (float[1,n,4] boxes, float[1,2,n] scores, int64[1] most, float[1] overlap, float[1] least, float[1,2,8,8] x)
            => (kept, top, order, pooled) <int64[1] two = {2}, int64 zero = {0}, int64 third = {2}> {
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
            top, order = TopK(scores, most)
            which = Gather <axis = 1> (kept, third)
            images = Gather <axis = 1> (kept, zero)
            all = Gather(boxes, zero)
            regions = Gather(all, which)
            pooled = RoiAlign <output_height = 2, output_width = 3> (x, regions, images) }""",
        {"boxes": boxes, "scores": scores, "most": [35], "overlap": [0.2], "least": [0.1]},
        {"boxes": boxes[:, :5], "scores": scores[..., :5], "most": [2], "overlap": [0.5], "least": [2]},
        generic="NonMaxSuppression RoiAlign TopK",
    )  # fmt: skip


def test_grid_sample(check):
    check("""g (float[1,2,4,5] x, float[1,3,3,2] grid) => (a, b, c) {
        a = GridSample(x, grid)
        b = GridSample <mode = "cubic", padding_mode = "reflection", align_corners = 1> (x, grid)
        c = GridSample <mode = "nearest", padding_mode = "border"> (x, grid) }""")


def test_results_whose_size_the_data_decides(check):
    check(
        """g (int64[n] x) => (a, values, first, inverse, counts, b) {
            a = NonZero(x)
            values, first, inverse, counts = Unique <sorted = 0> (x)
            flags = Cast <to = 9> (x)
            b = Compress(x, flags) }""",
        {"x": [3, 0, -1, 3, 0, 7, 3]},
        {"x": [0]},
        generic="Compress NonZero Unique",
    )


def test_fourier_transforms(check):
    check(
        """g (float[2,n,1] x, float[1,600,2] long) => (a, b, c) <int64 step = {4}> {
            a = DFT <onesided = 1> (x)
            b = DFT <inverse = 1> (long)
            c = STFT(x, step, window) }""",
        {"x": (2, 30, 1)},
        {"x": (2, 16, 1)},
        fraction=2e-4,  # onnxruntime's own error, at a length that is no power of two.
        window=(16,),
    )


def test_sequences_constants_and_einsum(check):
    check("""g (float[2,3] x, float[2,3] y) => (a, b, c) <int64 one = {1}> {
        pair = SequenceConstruct(x, x)
        three = SequenceInsert(pair, y, one)
        a = SequenceAt(three, one)
        shape = Constant <value_ints = [3, 6]> ()
        joined = ConcatFromSequence <axis = 0> (three)
        b = Reshape(joined, shape)
        c = Einsum <equation = "ij,kj,ik->ki"> (x, y, square) }""", square=(2, 2))  # fmt: skip


def test_a_local_function_may_have_a_standard_operator_s_name(check):
    check("""g (float[4] x) => (y) { y = local.Relu <slope = 0.5> (x) }
        <domain: "local", opset_import: ["": 21]>
        Relu <slope> (v) => (w) { u = LeakyRelu <alpha: float = @slope> (v)  w = Neg(u) }""")
