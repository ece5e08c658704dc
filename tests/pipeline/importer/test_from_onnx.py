"""The route through TVM's own importer ends in our kernels, or in a refusal that names the node."""

import numpy as np
import pytest

import pipeline
from pipeline.importer.from_onnx.importing import import_through_tvm
from tests.support.models import assert_close, parse_model, run_onnxruntime, small_upscaler
from tests.support.relax_modules import kernel_kinds


def kernels_of(model):
    return [(kernel.name, kernel.nodes) for kernel in pipeline.inspect(model).build.kernels]


def test_it_gets_the_same_kernels_for_the_same_nodes(assert_matches_onnxruntime):
    options = {"importer": "from_onnx"}
    theirs = assert_matches_onnxruntime(small_upscaler(batch="batch"), options=options)
    ours = assert_matches_onnxruntime(small_upscaler(batch="batch"))
    assert kernels_of(theirs) == kernels_of(ours)


def test_an_attention_of_an_old_opset_is_one_kernel_and_a_rebuild_keeps_the_importer():
    model = parse_model(
        """g (float[batch,length,32] x) => (float[batch,4,length,8] y) <int64[4] split = {0,0,4,8}>
        { projected = MatMul(x, w)  parts = Reshape(projected, split)
          heads = Transpose <perm = [0,2,1,3]> (parts)  keys = Transpose <perm = [0,2,3,1]> (parts)
          scores = MatMul(heads, keys)  shares = Softmax <axis = 3> (scores)
          y = MatMul(shares, heads) }""",
        opset=11,
        w=(32, 32),
    )
    built = pipeline.rebuild(
        pipeline.compile(model, target="cpu", importer="from_onnx", verify=False)
    )
    assert built.verification.status == "passed"
    assert kernel_kinds(built) == ["direct_conv", "attention"]
    assert pipeline.inspect(built).build.options["importer"] == "from_onnx"


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        # Random inputs have no infinity, so a verification would pass.
        ("(bool[n,4] y) { y = IsInf <detect_positive = 0> (x) }", 'IsInf in "IsInf_0": it ignores'),
        ("(bool[n,4] y) { a, y = Dropout(x) }", "it gives float32 where ONNX defines bool"),
        (
            "(bool[2] y) <int64[2] k = {3,4}> { s = Shape(x)  y = Equal(s, k) }",
            'Equal in "Equal_1": it takes a dynamic size',
        ),
        ("(int64[2] y) { a = Relu(x)  s = Shape(a)  y = Neg(s) }", 'Neg in "Neg_2"'),
        ("(float[n,4] y) { y = Celu(x) }", "not supported for frontend ONNX: Celu"),
    ],
)
def test_what_it_gets_wrong_is_refused_although_the_other_importer_takes_it(graph, complaint):
    model = parse_model(f"g (float[n,4] x) => {graph}")
    with pytest.raises(pipeline.UnsupportedModelError, match=complaint) as refusal:
        pipeline.compile(model, target="cpu", importer="from_onnx")
    assert "Leave out --importer from_onnx" in str(refusal.value)
    assert pipeline.inspect(model, importer="from_onnx").unsupported == str(refusal.value)
    assert pipeline.inspect(model).unsupported is None


# The inputs and constants, a node that TVM computes wrongly, and a form of it that it has right.
FORMS = [
    ("float[2,4,4] x, float[4] g", "LayerNormalization <axis = 1> (x, g)", "LayerNormalization(x, g)"),
    ("float[n,4] x, float[m,4] w", 'Einsum <equation = "...j,...j->..."> (x, w)', 'Einsum <equation = "ij,kj->ik"> (x, w)'),
    ("float[n] x", "ReduceL1 <noop_with_empty_axes = 1> (x)", "ReduceL1(x)"),
    ("float[n] x", "ReduceLogSumExp(x)", None),
    ("float[n] x", "ThresholdedRelu(x)", None),
    ("float[n] x", "TopK(x, zero)", "TopK(x, one)"),
    ("float[n,1,2,2] x", "Resize(x, , twice)", "Resize(x, , spatial)"),
    ("float[1,1,n] x", "LpPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x)", "LpPool <kernel_shape = [3]> (x)"),
    ("float[1,1,8,8] x, float[2,4] r, int64[2] b", "RoiAlign <spatial_scale = 0.5> (x, r, b)", "RoiAlign(x, r, b)"),
    ("float[1,1,8,8] x, float[2,4] r, int64[2] b", 'RoiAlign <mode = "max"> (x, r, b)', None),
    ("float[10] x", "SplitToSequence(x, six)", "SplitToSequence(x, five)"),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:Field 'shape'")
@pytest.mark.parametrize(("inputs", "wrong", "right"), FORMS)
def test_only_the_wrong_forms_of_an_operator_are_refused(inputs, wrong, right, tmp_path):
    def imported(node):
        if "Sequence" in node:
            node = f"parts = {node}  y = SequenceAt(parts, first)"
        else:
            node = f"y, i = {node}" if "TopK" in node else f"y = {node}"
        text = f"""g ({inputs}) => (float[] y) <int64[1] zero = {{0}}, int64[1] one = {{1}},
            int64 first = {{0}}, int64 five = {{5}}, int64 six = {{6}},
            float[4] twice = {{2,1,2,2}}, float[4] spatial = {{1,1,2,2}}> {{ {node} }}"""
        return import_through_tvm(parse_model(text), tmp_path)

    with pytest.raises(pipeline.UnsupportedModelError, match=r'in ".*": it (?!fails|gives the)'):
        imported(wrong)
    assert right is None or imported(right)


def built_unchecked(text, **options):
    model = parse_model(text, **options)
    return pipeline.compile(model, target="cpu", importer="from_onnx", verify=False)


def test_samples_between_two_pixels_and_an_unused_infinity_are_as_in_onnxruntime():
    text = """g (float[1,1,6,14] x, float[1,1,n] line, float[2,2] a, float[2] c)
        => (float[1,1,21,6] y, float[1,1,m] z, float[1,1,1,6] corner, float[2,2] product)
        <int64[4] sizes = {1,1,21,6}, float[3] scales = {1,1,41}, int64[4] row = {1,1,1,6}> {
        y = Resize(x, , , sizes)
        z = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (line, , scales)
        corner = Resize <coordinate_transformation_mode = "align_corners", mode = "linear">
            (x, , , row)
        product = Gemm <beta = 0.0> (a, a, c) }"""
    inputs = {
        "x": np.arange(84, dtype="f").reshape(1, 1, 6, 14),
        "line": np.arange(600, dtype="f")[None, None],
        "a": np.eye(2, dtype="f"),
        "c": np.float32([np.inf, np.nan]),
    }
    assert_close(built_unchecked(text).run(inputs), run_onnxruntime(parse_model(text), inputs))


def test_wrong_indices_and_parts_stop_the_run():
    text = """g (float[n] x, int64[1] i, int64[1] j, int64[1,1] k, int64[1,1] l, float[m] whole,
        float[e] even, float[s] listed) => (float[1] a, float[1] b, float[1] c, float[n] d,
        float[] p, float[] q, float[] r) <int64[2] parts = {1,2}, int64 last = {1}> {
        a = Gather(x, i)  b = GatherElements(x, j)  c = GatherND(x, k)  d = ScatterND(x, l, a)
        o, p = Split(whole, parts)  half, q = Split(even)
        items = SplitToSequence(listed, parts)  r = SequenceAt(items, last) }"""
    model, built = parse_model(text, opset=17), built_unchecked(text, opset=17)
    right = {name: np.float32([1, 2, 3]) for name in ("x", "whole", "listed")}
    right |= {
        "i": np.array([-3]),
        "j": np.array([-1]),
        "k": np.array([[-2]]),
        "l": np.array([[-1]]),
    }
    right["even"] = np.float32([1, 2, 3, 4])
    assert_close(built.run(right), run_onnxruntime(model, right))
    for name in "ijkl":
        with pytest.raises(pipeline.InputError, match="out of range"):
            built.run(right | {name: np.full_like(right[name], -4)})
    for name in ("whole", "even", "listed"):
        with pytest.raises(pipeline.InputError, match="do not add up"):
            built.run(right | {name: np.zeros(5, "f")})


@pytest.mark.filterwarnings("ignore:Field 'shape'")
@pytest.mark.parametrize("node", ["Gather(x, back)", 'Pad <mode = "reflect"> (x, pads)'])
def test_what_needs_a_check_is_refused_inside_a_branch(node, tmp_path):
    text = """g (float[n] x, bool c) => (float[] y)
        <int64[1] back = {{-4}}, int64[1] front = {{1}}, int64[2] pads = {{2,1}}> {{ y = If(c) <
        then_branch = t () => (float[] a) {{ a = {} }},
        else_branch = e () => (float[] b) {{ b = Gather(x, front) }}> }}"""
    with pytest.raises(pipeline.UnsupportedModelError, match="inside a branch"):
        import_through_tvm(parse_model(text.format(node)), tmp_path)
    assert import_through_tvm(parse_model(text.format("Gather(x, front)")), tmp_path)


def test_a_reflection_stays_inside_its_tensor():
    text = """g (float[{}] x) => (float[m] y) <int64[2] pads = {{2,1}}>
        {{ y = Pad <mode = "reflect"> (x, pads) }}"""
    options = {"target": "cpu", "importer": "from_onnx", "verify": False}
    built = pipeline.compile(parse_model(text.format("n")), **options)
    assert built(np.float32([1, 2, 3])).tolist() == [3, 2, 1, 2, 3, 2]
    with pytest.raises(pipeline.InputError, match="cannot reflect"):
        built(np.float32([1, 2]))
    with pytest.raises(pipeline.UnsupportedModelError, match="cannot reflect"):
        pipeline.compile(parse_model(text.format(2)), **options)


def test_clip_keeps_a_nan():
    built = built_unchecked(
        "g (float[3] x) => (float[3] y) <float a = {0}, float b = {6}> { y = Clip(x, a, b) }"
    )
    np.testing.assert_array_equal(
        built.run({"x": np.float32([np.nan, -1, 7])})["y"], [np.nan, 0, 6]
    )
