import dataclasses
import functools
import itertools
import math
import platform
import shutil
import subprocess

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pipeline
from pipeline.building import options as build_options
from pipeline.building.custom_kernels import pack_expressions
from pipeline.workers.pool import borrowed_worker
from targets.cpu.spec import CPU_LEVELS, best_level
from targets.options import BuildOptions
from tests.support import oracle
from tests.support.candidates import built_with, tasks_of
from tests.support.models import (
    assert_close,
    parse_model,
    random_inputs,
    run_onnxruntime,
    small_upscaler,
)

check = functools.partial(oracle.assert_matches_onnxruntime, "cpu", fraction=5e-5)


def conv3x3(shape, filters, pads="1,1,1,1"):
    text = f"""g (float[{",".join(map(str, shape))}] x) => (float[?,?,?,?] y) {{
        a = Conv <pads = [{pads}]> (x, w, b)  y = Relu(a) }}"""
    return parse_model(text, w=(filters, shape[1], 3, 3), b=(filters,))


@pytest.mark.parametrize(
    ("shape", "filters", "pads"),
    [
        ((1, 32, 131, 140), 40, "1,1,1,1"),
        ((2, 35, 23, 17), 41, "0,2,1,0"),
        (("n", 32, 20, 20), 9, "1,1,1,1"),
        ((1, 96, 14, 14), 96, "0,0,0,0"),
    ],
)
def test_winograd(shape, filters, pads):
    assert check(conv3x3(shape, filters, pads)).kernels[0].name.startswith("winograd")


def assert_right_beside(compiled, model, x, is_odd):
    """Outputs whose windows hold no odd pixel are judged by their own scale."""
    ours, wanted = compiled.run({"x": x})["y"], run_onnxruntime(model, {"x": x})["y"]
    assert_close({"y": ours}, {"y": wanted}, 1e-4)
    is_blind = ~sliding_window_view(np.pad(is_odd, 1), (3, 3)).any((2, 3))
    assert_close({"y": ours[..., is_blind]}, {"y": wanted[..., is_blind]}, 1e-4)


@pytest.mark.parametrize("outputs", [2, 4, 6])
def test_winograd_keeps_an_outlier_from_the_outputs_that_do_not_see_it(outputs):
    # Elu is too long an epilogue to be applied in registers.
    text = f"""g (float[1,19,27,26] x) => (y) {{
        a = Conv <pads = [1,1,1,1]> (x, w, b)  y = {"Elu" if outputs == 4 else "Neg"}(a) }}"""
    model, options = (
        parse_model(text, w=(21, 19, 3, 3), b=(21,)),
        build_options.build_options("cpu"),
    )
    (task,) = tasks_of(model, options).values()
    name = next(name for name in task.candidates if name.startswith(f"winograd F{outputs}"))
    compiled, rng = built_with(model, options, [(task, name)]), np.random.default_rng(0)
    places = [np.s_[0, 0], np.s_[26, 25], np.s_[:, 13:], *(np.s_[6 + i, 8 + i] for i in range(6))]
    values = [20, 30, 100, 1000, -9999, 65535, 1e30, np.inf, np.nan]
    for place, value, channels in itertools.product(places, values, (np.s_[:], np.s_[5:6])):
        x, is_odd = rng.uniform(0.5, 1.5, (1, 19, 27, 26)).astype("f4"), np.zeros((27, 26), bool)
        is_odd[place] = True
        x[0, channels][:, is_odd] = value
        assert_right_beside(compiled, model, x, is_odd)


def test_a_channel_of_large_numbers_does_not_hide_an_outlier_from_winograd():
    rng, is_odd = np.random.default_rng(0), np.zeros((40, 40), bool)
    weights = (rng.standard_normal((32, 32, 3, 3)) / 17).astype("f4")
    x = rng.uniform(0.5, 1.5, (1, 32, 40, 40)).astype("f4")
    weights[:, 0], x[:, 0] = weights[:, 0] / 1e5, x[:, 0] * 1e5
    is_odd[14, 15], x[0, 1, 14, 15] = True, 65535
    text = "g (float[1,32,40,40] x) => (y) { y = Conv <pads = [1,1,1,1]> (x, w) }"
    compiled = check(model := parse_model(text, w=weights))
    assert compiled.kernels[0].name.startswith("winograd")
    assert_right_beside(compiled, model, x, is_odd)


@pytest.mark.parametrize("shape", ["1,300", "7,300", "2,5,300", "n,3,300"])
def test_products_with_constant_weights_use_the_micro_kernel(shape):
    rank = ",".join("?" * len(shape.split(",")))
    text = f"g (float[{shape}] x) => (float[{rank}] y) {{ a = MatMul(x, w)  b = Add(a, bias)  y = Gelu(b) }}"
    compiled = check(parse_model(text, opset=20, w=(300, 205), bias=(205,)))
    assert [kernel.origin for kernel in compiled.kernels] == ["rule"]


@pytest.mark.parametrize(
    ("operator", "function"),
    [("Exp", np.exp), ("Tanh", np.tanh), ("Erf", np.vectorize(math.erf)), ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
     ("Log", np.log), ("Softplus", lambda x: np.logaddexp(0, x)), ("Elu", lambda x: np.where(x < 0, np.expm1(x), x))],
)  # fmt: skip
def test_vector_math_is_accurate_and_keeps_special_values(operator, function):
    magnitudes = np.geomspace(1e-20, 200, 2000)
    x = np.array([*magnitudes, *-magnitudes, 0, np.nan, np.inf, -np.inf, 3e38, 1e-42], np.float32)[
        :, None
    ]
    text = f"g (float[{x.size},1] x) => (float[{x.size},1] y) {{ y = {operator}(x) }}"
    compiled = pipeline.compile(parse_model(text), target="cpu", verify=False)
    assert [kernel.origin for kernel in compiled.kernels] == ["rule"]
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(compiled.run({"x": x})["y"], expected, rtol=2e-6, atol=1e-38)


@pytest.mark.parametrize(
    ("dtype", "name", "operators"),
    [
        ("f4", "float", "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Pow"),
        ("f8", "double", "Sin Cos Tan Exp Log Tanh"),
    ],
)
def test_library_functions_on_vectors_are_within_a_few_units_everywhere(dtype, name, operators):
    """Each special value fills whole vectors, so that it is not left to a neighbour's fallback."""
    special = np.repeat([0, 1, 89.4, 699, 720, 1e-40, 3e38, np.inf, np.nan], 32)
    near_zeros = np.arange(1, 2000) * 97 * np.pi / 2
    x = np.concatenate(
        [special, np.geomspace(1e-20, 1e12, 4000), np.linspace(0, 2, 999), near_zeros]
    )
    x = np.concatenate([x, -x]).astype(dtype)
    inputs = {"x": x, "p": np.resize(np.array([-3, 0.5, 2.4, 0, 7], dtype), x.shape)}
    arguments = {each: ["x", "p"] if each == "Pow" else ["x"] for each in operators.split()}
    nodes = " ".join(f"y{each} = {each}({','.join(read)})" for each, read in arguments.items())
    outputs = ",".join(f"y{each}" for each in arguments)
    text = f"g ({name}[{x.size}] x, {name}[{x.size}] p) => ({outputs}) {{ {nodes} }}"
    results = pipeline.compile(parse_model(text, 22), target="cpu", verify=False).run(inputs)
    for each, read in arguments.items():
        with np.errstate(all="ignore"):
            exact = getattr(np, each.lower())(*(inputs[n].astype("f8") for n in read)).astype(dtype)
        ours, is_number = results[f"y{each}"], ~np.isnan(exact)
        np.testing.assert_allclose(ours, exact, 5 * np.finfo(dtype).eps, 1e-44, err_msg=each)
        assert (np.signbit(ours) == np.signbit(exact))[is_number].all(), each


def test_float64_products_and_those_of_computed_bytes_use_the_matmul_kernel():
    rng = np.random.default_rng(0)
    model = parse_model(
        """g (double[n,37] a, uint8[n,37] b, uint8[1,6,9,11] x, uint8[37,43] q,
              uint8[10,3,3,3] k, uint8[6,1,3,3] e) => (y, z, c, d) {
            y = MatMul(a, w)  z = MatMulInteger(b, q, zero)
            c = ConvInteger <pads = [1,0,2,1], strides = [1,2], group = 2> (x, k, zero)
            d = ConvInteger <pads = [1,1,1,1], group = 6> (x, e, zero) }""",
        w=rng.random((37, 43)), zero=np.uint8(255),
    )  # fmt: skip
    compiled = pipeline.compile(model, target="cpu", verify=False)
    assert sum(kernel.name.startswith("matmul") for kernel in compiled.kernels) == 3
    for rows in (1, 29):
        inputs = {"a": rng.random((rows, 37)), "b": rng.integers(0, 256, (rows, 37), "u1")}
        inputs |= {
            each.name: rng.integers(0, 256, each.shape, "u1") for each in compiled.inputs[2:]
        }
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 1e-14)


@pytest.mark.parametrize("width", ["37", "n"])
def test_formulas_at_the_edges_of_vectors(width):
    """Windows that hang over a row, squares that overlap, and softmaxes along either axis."""
    model = parse_model(
        f"""g (float[2,11,9,{width}] x) => (a, b, c, d, e, f) <int64[8] pads = {{0,0,2,3,0,0,1,2}}> {{
            a = MaxPool <kernel_shape = [5,5], pads = [2,2,2,2]> (x)
            b = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1], strides = [2,2]> (x)
            c = Pad <mode = "reflect"> (x, pads)
            d = Transpose <perm = [0,3,2,1]> (x)
            e = Softmax(x)  f = Softmax <axis = 1> (x) }}"""
    )
    compiled = pipeline.compile(model, target="cpu", verify=False)
    for size in (5, 37):
        inputs = random_inputs(compiled.inputs, dynamic_size=size)
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize("level", [name for name in CPU_LEVELS if "+" not in name])
def test_every_level_s_tiles_are_right(monkeypatch, level):
    """LLVM splits or joins the vectors, so any processor can check another's tiles."""
    other, local = CPU_LEVELS[level], build_options.resolve_target("cpu")
    spec = dataclasses.replace(
        other, name=local.name, machine=local.machine, features=local.features
    )
    monkeypatch.setattr(build_options, "resolve_target", lambda *_: spec)
    check(
        parse_model(
            """g (float[1,3,60,50] x) => (float[1,1,180,150] y) {
                a = Conv <pads = [2,2,2,2]> (x, w1)  b = Relu(a)
                c = Conv <pads = [1,1,1,1]> (b, w2)  d = Tanh(c)
                e = Conv <pads = [1,1,1,1]> (d, w3)
                y = DepthToSpace <blocksize = 3, mode = "CRD"> (e) }""",
            w1=(64, 3, 5, 5), w2=(70, 64, 3, 3), w3=(9, 70, 3, 3),
        )
    )  # fmt: skip


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86-64 code"
)
@pytest.mark.parametrize(
    ("level", "widest"), [("x86-64-v2", "xmm"), ("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")]
)
def test_each_level_uses_its_own_vector_registers(tmp_path, level, widest):
    graph = pipeline.export(small_upscaler()).SerializeToString()
    arguments = (
        graph,
        tmp_path,
        pack_expressions({}),
        None,
        BuildOptions(CPU_LEVELS[level]),
        tmp_path,
    )
    with borrowed_worker("pipeline.building.job") as worker:
        built, _ = worker.call("building", "pipeline.building.job:import_and_build", *arguments)
    code = subprocess.run(["objdump", "-d", built.library], capture_output=True, text=True).stdout
    assert max(name for name in ("xmm", "ymm", "zmm") if f"%{name}" in code) == widest


def test_the_level_follows_the_processor_s_flags():
    v4 = frozenset(CPU_LEVELS["x86-64-v4"].features)
    assert best_level("x86_64", v4).name == "x86-64-v4"
    assert best_level("x86_64", v4 | {"avx512_vnni", "avx_vnni"}).name == "x86-64-v4+vnni"
    assert best_level("x86_64", v4 - {"avx512f"} | {"avx_vnni"}).name == "x86-64-v3+vnni"
    assert best_level("aarch64", frozenset({"asimddp"})).name == "armv8-a+dotprod"
    assert best_level("x86_64", v4 - {"avx512bw"}).name == "x86-64-v3"
    assert best_level("x86_64", v4 - {"fma"}).name == "x86-64-v2"
    assert best_level("aarch64", frozenset()).name == "armv8-a"
    with pytest.raises(pipeline.MachineError, match="riscv64"):
        best_level("riscv64", v4)


@pytest.mark.parametrize("width", [3, 4, 13])
def test_elements_that_are_repeated_or_dealt_out(width):
    model = parse_model(
        f"""g (float[1,3,6,{width}] x, float[300,290] wide) => (a, b, c, d, e) {{
            a = Resize <mode = "nearest"> (x, , twice)
            b = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, , more)
            c = SpaceToDepth <blocksize = 2> (a)
            d = AveragePool <kernel_shape = [3,2], pads = [1,1,2,0], ceil_mode = 1, strides = [2,2]> (b)
            e = EyeLike <k = -7> (wide) }}""",
        19,
        twice=np.array([1, 1, 2, 2], "f"),
        more=np.array([1, 1, 3, 4], "f"),
    )
    compiled = pipeline.compile(model, target="cpu", verify=False)
    inputs = random_inputs(compiled.inputs)
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs))
