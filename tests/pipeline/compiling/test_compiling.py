import subprocess
import sys

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.target_names import resolve_target
from pipeline.workers.pool import borrowed_worker
from tests.support.devices import CUDA, HAS_GPU
from tests.support.models import parse_model, small_upscaler


def test_names_are_the_model_s_own_and_stay_out_of_generated_code(tmp_path):
    names = ["0", 'a"; } */ b', "输出/x:0", "main"]
    model = parse_model(
        "g (float[2] a, float[2] b) => (float[2] z, float[2] y) { y = Sub(a, b)  z = Add(a, b) }"
    )
    renamed = dict(zip("abzy", names, strict=True))
    for value in (*model.graph.input, *model.graph.output):
        value.name = renamed[value.name]
    for node in model.graph.node:
        node.name = names[1]
        node.input[:], node.output[:] = (
            map(renamed.get, list(node.input)),
            map(renamed.get, list(node.output)),
        )
    device = "cuda" if HAS_GPU else "emulator"
    compiled = pipeline.compile(model, target=CUDA, device=device, emit=tmp_path)
    assert [spec.name for spec in (*compiled.inputs, *compiled.outputs)] == names
    outputs = compiled.run({names[1]: [1.0, 2.0], names[0]: [5.0, 5.0]})
    assert [(name, array.tolist()) for name, array in outputs.items()] == [
        (names[2], [6, 7]),
        (names[3], [4, 3]),
    ]
    assert names[1] not in (tmp_path / "5-kernels.cu").read_text()


def test_emit_writes_each_stage(tmp_path):
    pipeline.compile(small_upscaler(), target=CUDA, verify=False, emit=tmp_path / "new folder")
    stages = sorted((tmp_path / "new folder").iterdir())
    stages.remove(tmp_path / "new folder" / "3-declined.txt")
    onnx.checker.check_model(stages[0], full_check=True)
    marks = ["R.nn.conv2d", "R.call_tir", "T.prim_func", "__global__", ".entry"]
    assert [mark in path.read_text() for mark, path in zip(marks, stages[1:], strict=True)] == [
        True
    ] * 5


def test_all_unknown_operators_are_refused_at_once():
    model = parse_model(
        "g (float[2] x) => (float[2] y) { a = my.Relu(x)  b = Mystery(a)  y = Relu(b) }"
    )
    with pytest.raises(pipeline.UnsupportedModelError) as refusal:
        pipeline.compile(model, target="cpu")
    assert 'my::Relu (opset 1) in "Relu_0"' in str(refusal.value)
    assert 'Mystery (opset 18) in "Mystery_1"' in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("cuda:sm_90", "cuda:sm_90"),
        ("CUDA:A100", "cuda:sm_80"),
        ("cuda:sm_90,sm_80", "cuda:sm_80,sm_90"),
        ("cuda:rtx-4090,t4", "cuda:sm_75,sm_89"),
    ],
)
def test_target_names(name, label):
    assert resolve_target(name).label == label


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_defaults_without_a_gpu(cuda_artifact):
    assert resolve_target("auto") == resolve_target("cpu") == resolve_target("llvm")
    assert resolve_target("cuda").architectures == (75, 80, 86, 90, 100, 120)
    model = pipeline.load(cuda_artifact)
    assert model.verification.device == "emulator"
    with pytest.raises(pipeline.DeviceError, match="--device emulator"):
        model.run({"x": np.ones((1, 1, 12, 10))})


@pytest.mark.parametrize(
    "options",
    [
        {"target": "tpu"}, {"target": "cuda:sm_50"}, {"target": "cpu:pentium"}, {"opt_level": 4},
        {"precision": "int3"}, {"threads": 0}, {"device": "gpu0"}, {"atol": -1}, {"seed": -1},
        {"target": "cpu", "device": "emulator"}, {"target": "cuda", "device": "cpu"},
    ],
    ids=str,
)  # fmt: skip
def test_bad_options_are_refused(options):
    with pytest.raises(pipeline.UsageError):
        pipeline.compile(small_upscaler(), **options)


def test_a_build_needs_no_compiler_on_the_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TVM_PIPELINE_CACHE", str(tmp_path))
    assert pipeline.compile(small_upscaler(), target="cpu").verification.passed


def test_a_native_crash_names_its_stage_and_the_next_build_works():
    with borrowed_worker("pipeline.building.job") as worker:
        with pytest.raises(pipeline.InternalError, match=r"folding the frobnicator \(Segm"):
            worker.call("starting", "tests.support.crashing:crash")
    assert pipeline.compile(small_upscaler(), target="cpu").verification.passed


def test_stand_in_libraries_and_the_compiler_stay_out_of_the_user_s_process(tmp_path):
    onnx.save(small_upscaler(), tmp_path / "m.onnx")
    program = f"""
import os, sys, numpy, pipeline
model = pipeline.compile(sys.argv[1], target="{CUDA}", device="emulator")
model.run({{"x": numpy.ones((1, 1, 12, 10))}})
assert model.verification.passed and model.device == "emulator"
native = os.path.realpath(os.environ["TVM_PIPELINE_CACHE"] + "/native")
assert native not in open("/proc/self/maps").read()
assert "tvm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "m.onnx"], check=True)


def test_every_public_name_resolves():
    assert all(getattr(pipeline, name).__doc__ for name in pipeline.__all__)
    assert not hasattr(pipeline, "nonsense")
