"""The int8 kernels give exact sums, with every instruction and for any bytes."""

import dataclasses
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest
import tvm_ffi

import pipeline
from pipeline.target_names import resolve_target
from targets.cpu import instructions
from targets.cpu.kernels.int8 import panel_jobs
from targets.cpu.kernels.int8.winograd_transforms import MAX_CHANNELS
from targets.cpu.spec import CPU_LEVELS
from targets.options import BuildOptions
from tests.support import oracle
from tests.support.candidates import tasks_of
from tests.support.int8_layers import (
    BOUNDED,
    DEPTHWISE,
    FEW_CHANNELS,
    GROUPED,
    MATMUL,
    PICTURE,
    SQUARES,
    STRIDED,
    Layer,
    kernel_for,
    run_kernel,
    write_library,
)
from tests.support.kernels import kinds
from tests.support.models import parse_model, run_onnxruntime


def assert_exact(cases, cpu, folder):
    kernels = [kernel_for(layer, cpu, words) for layer, words in cases]
    write_library(kernels, cpu, path := folder / "library.so")
    library, random = tvm_ffi.load_module(path), np.random.default_rng(0)
    for number, ((layer, words), kernel) in enumerate(zip(cases, kernels, strict=True)):
        for source, weights in layer.samples(random):
            sums = run_kernel(library, number, kernel, layer, source, weights)
            np.testing.assert_array_equal(sums, layer.sums(source, weights), f"{layer} {words}")


def here_with_tiles_of(level):
    """This processor's instructions, and that level's vectors. LLVM splits or joins them."""
    local = resolve_target("cpu")
    plain = CPU_LEVELS[local.base_level]
    lanes = CPU_LEVELS[level].lanes
    narrow = [each for each in CPU_LEVELS.values() if each.machine == plain.machine]
    runs = next(e for e in narrow if "+" not in e.name and e.lanes <= min(lanes, plain.lanes))
    return dataclasses.replace(
        CPU_LEVELS[level], name=runs.name, machine=runs.machine, features=runs.features
    )


def test_this_processor_s_kernels_are_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(panel_jobs, "BAND_BYTES", 1)
    deepest = Layer(MAX_CHANNELS - 1, 8, (5, 6), taps=3, dtype="int8", zero=-128)
    many_rows = dataclasses.replace(MATMUL, batch=25)
    layers = PICTURE, many_rows, STRIDED, GROUPED, DEPTHWISE, FEW_CHANNELS
    cases = [*((each, "") for each in layers), (SQUARES, "F2"), (SQUARES, "F4"), (deepest, "F4")]
    assert_exact(cases, resolve_target("cpu"), tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has pmaddubsw")
@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v4"])
def test_no_sum_saturates_without_a_dot_product(tmp_path, level):
    cases = [(PICTURE, "centered=1"), (MATMUL, "centered=2"), (DEPTHWISE, "")]
    cases += [(each, "bounded") for each in BOUNDED]
    assert_exact(cases, here_with_tiles_of(level), tmp_path)


@pytest.mark.parametrize(
    ("level", "largest", "way"),
    [("x86-64-v3", 64, "bounded"), ("x86-64-v3", 127, "centered=2"), ("x86-64-v3+vnni", 64, "")],
)
def test_small_weights_spare_the_centering(level, largest, way):
    weights = np.random.default_rng(0).integers(-largest, largest, (64, 128), np.int8)
    model = parse_model("g (uint8[9,64] x) => (y) { y = MatMulInteger(x, w) }", w=weights)
    (task,) = tasks_of(model, BuildOptions(CPU_LEVELS[level])).values()
    assert re.fullmatch(rf"int8 \dx\d ?{way} blocks.*", task.candidates[0])


@pytest.mark.parametrize("level", ["x86-64-v4+vnni", "armv8-a+dotprod"])
def test_kernels_with_a_dot_product_are_exact(tmp_path, monkeypatch, level):
    """The level's own rows of the table, with only the instruction spelt in plain arithmetic."""

    def spelt_out(row):
        right = row.operand.dtype
        multiply_add = instructions.dot_product_by_lanes(row.left_bytes or right, right)
        return dataclasses.replace(row, features=frozenset(), multiply_add=multiply_add)

    features = CPU_LEVELS[level].features
    rows = [r for r in instructions.INSTRUCTIONS if r.depth > 1 and r.features.issubset(features)]
    monkeypatch.setattr(instructions, "INSTRUCTIONS", [*map(spelt_out, rows)])
    narrow = dataclasses.replace(DEPTHWISE, sizes=(4, 5))
    cases = [(each, "") for each in (PICTURE, MATMUL, GROUPED, narrow)]
    assert_exact(cases, here_with_tiles_of(level), tmp_path)


def innermost_loops(code):
    lines = re.findall(r"^ +([0-9a-f]+):\t(.*)", code, re.MULTILINE)
    body = {}
    for address, instruction in lines:
        body[address] = instruction
        if jump := re.match(r"j\w+ +([0-9a-f]+)", instruction):
            if jump[1] in body:
                yield "\n".join([*body.values()][[*body].index(jump[1]) :])
            body = {}


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86-64 code"
)
@pytest.mark.parametrize(
    ("level", "product", "sums"),
    [("x86-64-v4+vnni", r"^vpdp\w+ %zmm", 24), ("x86-64-v3+vnni", r"^\{vex\} vpdp\w+ %ymm", 12)],
)
def test_vnni_s_inner_loops_keep_their_sums_in_registers(tmp_path, level, product, sums):
    cpu = CPU_LEVELS[level]
    layers = Layer(256, 256, (600,)), Layer(64, 64, (56, 56), taps=3, pad=1), DEPTHWISE
    write_library([kernel_for(each, cpu) for each in layers], cpu, path := tmp_path / "library.so")
    command = ["objdump", "-d", "--no-show-raw-insn", path]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loops = [loop for loop in innermost_loops(code) if "vpdp" in loop]
    assert {name for loop in loops for name in re.findall(r"vpdp\w+", loop)} == {
        "vpdpbusd",
        "vpdpwssd",
    }
    for loop in loops:
        assert len(re.findall(product, loop, re.MULTILINE)) == sums
        assert not re.search("%rsp|vpaddd|vmovdqa", loop)


def test_rounding_in_an_epilogue_equals_rounding_in_a_node_of_its_own():
    """Halves make many ties, and the zero points are odd and even. Infinity makes NaN of 0."""
    random = np.random.default_rng(0)
    model = parse_model(
        """g (float[1,3,5,n] x) => (int8[?,?,?,?] y, float[?,?,?,?] z, uint8[?,?,?,?] u) {
            q = QuantizeLinear(x, half, odd)
            sums = ConvInteger <pads = [1, 1, 1, 1]> (q, w, odd)
            f = Cast <to = 1> (sums)
            a = QuantizeLinear(f, two, signed)
            b = DequantizeLinear(a, half, signed)
            c = QuantizeLinear(b, one, even)
            y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (c)
            others = ConvInteger(q, v, odd)
            g = Cast <to = 1> (others)
            h = Mul(g, wild)
            u = QuantizeLinear(h, one, odd)
            r = QuantizeLinear(x, half, even)
            z = DequantizeLinear(r, two, signed) }""",
        w=random.integers(-1, 2, (32, 3, 3, 3), np.int8), odd=np.uint8(131), signed=np.int8(-7),
        v=random.integers(-1, 2, (16, 3, 1, 1), np.int8),
        wild=np.resize(np.float32([0.5, 1e30, np.inf, 300]), (16, 1, 1)),
        even=np.int8(100), half=np.float32(0.5), one=np.float32(1), two=np.float32(2),
    )  # fmt: skip
    compiled = pipeline.compile(model, target="cpu", verify=False)
    for width in (1, 37):
        x = random.integers(-300, 300, (1, 3, 5, width)).astype(np.float32) / 4
        x.flat[:4] = np.inf, -np.inf, 1e30, -0.25
        expected = run_onnxruntime(model, {"x": x})
        for name, result in compiled.run({"x": x}).items():
            np.testing.assert_array_equal(result, expected[name])


def test_an_image_with_no_pixel_gives_the_sums_of_its_padding():
    random = np.random.default_rng(0)
    model = oracle.check(
        "cpu",
        """g (uint8[1,16,h,w] x, float[1,32,h,w] floats) => (dense, depthwise, y) {
            dense = ConvInteger <pads = [2, 2, 2, 2]> (x, a, zero)
            depthwise = ConvInteger <pads = [2, 2, 2, 2], group = 16> (x, b, zero)
            y = Conv <pads = [2, 2, 2, 2]> (floats, c) }""",
        *({"x": np.ones((1, 16, *sizes)), "floats": (1, 32, *sizes)} for sizes in [(0, 5), (3, 0), (2, 3)]),
        a=random.integers(-9, 9, (32, 16, 3, 3), np.int8),
        b=random.integers(-9, 9, (16, 1, 3, 3), np.int8), c=(32, 32, 3, 3), zero=np.uint8(7),
    )  # fmt: skip
    assert set(kinds(model)) == {"int8_winograd", "int8_depthwise", "winograd_conv"}


def test_computed_bytes_multiply_in_pairs_in_either_layout():
    random = np.random.default_rng(0)
    model = oracle.check(
        "cpu",
        """g (uint8[2,7,10] a, int8[10,n] b, int8[n,10] c) => (y, z) <uint8 zero = {255}> {
            y = MatMulInteger(a, b, zero)  t = Transpose(c)  z = MatMulInteger(a, t, zero) }""",
        {
            "a": random.integers(0, 256, (2, 7, 10)),
            "b": random.integers(-128, 128, (10, 99)),
            "c": random.integers(-128, 128, (99, 10)),
        },
    )
    assert kinds(model).count("matmul") == 2
