import contextlib
import ctypes
import platform
import shutil
import subprocess

import numpy as np
import pytest

import pipeline
from pipeline.building import options as build_options
from pipeline.building.custom_kernels import pack_expressions
from pipeline.workers.pool import borrowed_worker
from targets.cpu.spec import CPU_LEVELS
from targets.options import BuildOptions
from tests.support.block_weights import BlockLayer, side_by_side
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model
from tests.support.other_processors import Imitation

# Plain Arm has no quicker way than floats, so it does not round.
ROUNDS = build_options.resolve_target("cpu").name != "armv8-a"
LAYERS = [
    BlockLayer(100, 263, block=64, zeros="packed", level=4),
    BlockLayer(300, 16, bits=8, block=512, level=4, scale_type=np.float32),
    BlockLayer(42, 5, block=16, zeros="float"),
]


def inputs_for(layers, rows):
    rng = np.random.default_rng(rows)
    return [rng.standard_normal((rows, each.depth), np.float32) for each in layers]


def run(model, inputs):
    return list(model.run({f"x{i}": x for i, x in enumerate(inputs)}).values())


def assert_right(model, layers, inputs, rounds=ROUNDS):
    for layer, x, y in zip(layers, inputs, run(model, inputs), strict=True):
        assert_close({"y": y}, {"y": layer.result(x, rounds)}, 2e-6)


@pytest.fixture(scope="module")
def dynamic():
    return pipeline.compile(side_by_side(LAYERS), target="cpu", verify=False)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 13, 270])
def test_one_build_serves_any_number_of_rows(dynamic, rows):
    assert kinds(dynamic) == ["block_matmul"] * len(LAYERS)
    assert_right(dynamic, LAYERS, inputs_for(LAYERS, rows))


@pytest.mark.parametrize("size", [0, 1e-25, 1e30])
def test_activations_of_any_magnitude(dynamic, size):
    assert_right(dynamic, LAYERS, [x * np.float32(size) for x in inputs_for(LAYERS, 2)])


@pytest.mark.parametrize("rows", [4, 7])
def test_nan_and_infinity_reach_their_own_rows_only(dynamic, rows):
    inputs = inputs_for(LAYERS, rows)
    for x in inputs:
        x[0, 3], x[1, -1], x[2, 20] = np.nan, np.inf, -np.inf
    for layer, x, y in zip(LAYERS, inputs, run(dynamic, inputs), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(y[:3], (x[:3, None] * layer.floats).sum(-1))
        assert_close({"y": y[3:]}, {"y": layer.result(x[3:], ROUNDS)}, 2e-6)


def at_their_limits():
    """The largest codes in the first filter, which the first row multiplies by the largest steps."""
    layers = [
        BlockLayer(96, 40, block=64, level=4),
        BlockLayer(64, 24, bits=8, block=64, zeros="packed", level=4),
        BlockLayer(48, 16, bits=2, block=32),
        BlockLayer(36, 16, bits=8, block=32),
    ]
    for layer in layers:
        layer.codes[0] = 2**layer.bits - 1
    return layers


@pytest.mark.parametrize("level", ["x86-64-v4+vnni", "x86-64-v4", "x86-64-v2", "armv8-a+dotprod"])
def test_other_processors_kernels_and_sums_that_never_saturate(monkeypatch, level):
    local = build_options.resolve_target("cpu")
    if "+" not in level and local.machine != "x86_64":
        pytest.skip("it needs x86's products of pairs")
    monkeypatch.setattr(
        build_options, "resolve_target", lambda *_: Imitation(**vars(local), level=level)
    )
    layers, rows = at_their_limits(), (9, 9, 1, 2)
    model = pipeline.compile(side_by_side(layers, rows), target="cpu", verify=False)
    inputs = [inputs_for([layer], count)[0] for layer, count in zip(layers, rows, strict=True)]
    for x in inputs:
        x[0] = -1
    assert_right(model, layers, inputs, rounds=True)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86-64 code"
)
@pytest.mark.parametrize(
    ("level", "code"), [("x86-64-v4+vnni", "vpdpbusd %zmm"), ("x86-64-v3+vnni", "vpdpbusd %ymm")]
)
def test_builds_for_vnni_use_it(tmp_path, level, code):
    graph = side_by_side(at_their_limits()[:2], (1, 9))
    options = BuildOptions(CPU_LEVELS[level])
    arguments = graph.SerializeToString(), tmp_path, pack_expressions({}), None, options, tmp_path
    with borrowed_worker("pipeline.building.job") as worker:
        built, _ = worker.call("building", "pipeline.building.job:import_and_build", *arguments)
    listing = subprocess.run(["objdump", "-d", built.library], capture_output=True, text=True)
    assert code in listing.stdout


def test_siblings_merge_and_take_their_epilogues():
    q, k, out = BlockLayer(40, 24), BlockLayer(40, 24, seed=1), BlockLayer(24, 40, bits=8, block=16)
    bias = np.linspace(-1, 1, 24, dtype=np.float32)
    text = f"""g (float[2,40,3] t) => (y) {{
        x = Transpose <perm = [0, 2, 1]> (t)
        {q.node("q", "x", "", "bias")} {k.node("k", "x", "", "bias")}
        a = Softmax(q)  b = Softmax(k)  gated = Mul(a, b)  {out.node("o", "gated")}  y = Add(o, x) }}"""
    weights = {**q.weights("q"), **k.weights("k"), **out.weights("o")}
    model = pipeline.compile(parse_model(text, bias=bias, **weights), target="cpu", verify=False)
    t = np.random.default_rng(0).standard_normal((2, 40, 3), np.float32)
    x = t.transpose(0, 2, 1)
    a, b = (np.exp(layer.result(x) + bias) for layer in (q, k))
    expected = out.result(a * b / (a.sum(-1) * b.sum(-1))[..., None]) + x
    assert_close(model.run({"t": t}), {"y": expected}, 2e-6)
    assert kinds(model).count("block_matmul") == 2


@contextlib.contextmanager
def reading_subnormals_as_zero():
    """As `torch.set_flush_denormal` has it. The last word of the environment is x86's MXCSR."""
    library, before = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    library.fegetenv(before)
    library.fesetenv((ctypes.c_uint32 * 8)(*before[:7], before[7] | 0x8040))
    try:
        yield
    finally:
        library.fesetenv(before)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86-64's flags")
def test_scales_that_are_subnormal_halves_survive_a_thread_that_flushes():
    codes = np.random.default_rng(0).integers(-128, 128, (32, 64), np.int8)
    scales = np.float32([1, -3, 1023, 1024] * 8) * np.float32(2**-24)
    graph = parse_model(
        """g (int64[32] ids, float[1,64] x) => (e, y) {
            table = DequantizeLinear <axis = 0> (codes, scales)
            e = Gather(table, ids)  t = Transpose(table)  y = MatMul(x, t) }""",
        codes=codes, scales=scales,
    )  # fmt: skip
    model = pipeline.compile(graph, target="cpu:x86-64-v2", verify=False)
    with reading_subnormals_as_zero():
        results = model.run({"ids": np.arange(32), "x": np.ones((1, 64), np.float32)})
    table = codes * scales[:, None]
    assert_close(results, {"e": table, "y": table.sum(1)[None]}, 2e-6)
