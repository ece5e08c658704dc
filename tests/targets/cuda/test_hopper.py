"""The kernels that only sm_90 has."""

import dataclasses
import re
from unittest import mock

import numpy as np
import pytest

import pipeline
from pipeline.target_names import resolve_target
from tests.support.cuda.choosing import compile_with_instruction, device_for, eighths
from tests.support.models import assert_close, parse_model, run_onnxruntime


@pytest.mark.parametrize(
    ("precision", "tiling"),
    [
        ("fp16", {"patch": False, "chunks": 8, "stages": 4, "warps_down": 8}),
        ("bf16", {"patch": False, "chunks": 4, "stages": 3, "warps_across": 2}),
        ("fp16", {"patch": False, "chunks": 2, "splits": 2}),
        ("fp16", {"patch": True}),
        ("bf16", {"patch": True}),
        ("tf32", {"patch": False, "chunks": 8}),
        ("fp32", {"patch": False, "splits": 3}),
        ("fp32", {"patch": True, "chunks": 4}),
    ],
    ids=str,
)
def test_warpgroups_multiply_in_every_layout_of_their_tiles(precision, tiling):
    """No side of the product fills its last tile."""
    rng = np.random.default_rng(0)
    inputs = {"a": eighths(rng, 1, 11, 13, 72), "z": eighths(rng, 1, 11, 13, 56)}
    model = parse_model(
        """g (float[1,11,13,72] a, float[1,11,13,56] z) => (y) {
            r = Relu(a)  x = Transpose <perm = [0,3,1,2]> (r)
            c = Conv <pads = [1,1,1,1]> (x, w, b)
            t = Transpose <perm = [0,2,3,1]> (c)  y = Add(t, z) }""",
        w=eighths(rng, 56, 72, 3, 3),
        b=eighths(rng, 56),
    )
    compiled = compile_with_instruction(model, "cuda:h100", "wgmma", precision, **tiling)
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 0)


@pytest.mark.parametrize(
    ("precision", "tiling"),
    [
        ("fp16", {"patch": False, "chunks": 8, "stages": 4}),
        ("bf16", {"patch": False, "chunks": 2, "stages": 3, "splits": 2}),
    ],
    ids=str,
)
def test_tma_fills_the_tiles_of_a_convolution_and_of_a_matmul(precision, tiling):
    """Every box overhangs its matrix. The second call of each size is a replay."""
    rng = np.random.default_rng(0)
    model = parse_model(
        """g (float[n,11,13,520] a) => (y, z) {
            r = Relu(a)  y = MatMul(r, m)  x = Transpose <perm = [0,3,1,2]> (r)
            z = Conv <pads = [1,1,1,1], group = 5> (x, w) }""",
        m=eighths(rng, 520, 56),
        w=eighths(rng, 120, 104, 3, 3),
    )
    compiled = compile_with_instruction(model, "cuda:h100+tma", "wgmma", precision, **tiling)
    assert sum("_tma" in kernel.name for kernel in compiled.kernels) == 2
    for batch in (1, 1, 1, 2):
        inputs = {"a": eighths(rng, batch, 11, 13, 520)}
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 0)


def test_a_halo_is_awaited_where_only_the_weights_come_by_tma():
    rng = np.random.default_rng(0)
    model = parse_model(
        """g (float[1,64,16,16] a) => (y) {
            x = Conv <pads = [1,1,1,1]> (a, same)  y = Conv <pads = [1,1,1,1]> (x, w) }""",
        same=np.pad(np.eye(64, dtype="f")[..., None, None], [(0, 0), (0, 0), (1, 1), (1, 1)]),
        w=eighths(rng, 32, 64, 3, 3),
    )
    compiled = compile_with_instruction(model, "cuda:h100+tma", "wgmma", "fp16", patch=True)
    assert sum("halo_conv_tma" in kernel.name for kernel in compiled.kernels) == 2
    inputs = {"a": eighths(rng, 1, 64, 16, 16)}
    assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 0)


def test_every_kernel_waits_for_the_one_before_and_trusts_no_input_to_be_constant(tmp_path):
    model = parse_model(
        """g (float[n,1024] x) => (y) <int64 one = {1}> {
            a = MatMul(x, w)  s = Softmax(a)  y = CumSum(s, one) }""",
        w=(1024, 16),
    )
    device = device_for("cuda:h100")
    spec = dataclasses.replace(resolve_target("cuda:h100"), has_dependent_launch=True)
    with mock.patch("pipeline.building.options.resolve_target", return_value=spec):
        compiled = pipeline.compile(model, device=device, emit=tmp_path)
    assert {kernel.origin for kernel in compiled.kernels} == {"rule", "generic"}
    (ptx,) = (path.read_text() for path in tmp_path.rglob("*.ptx"))
    kernels = re.split(r"\.entry ", ptx)[1:]
    assert len(kernels) >= 3
    assert all(kernel.count("griddepcontrol.wait") == 1 for kernel in kernels)
    assert "ld.global.nc" not in ptx
