import json
import sys

import numpy as np
import pytest

import pipeline
from frontends.graph.onnx_runtime import onnxruntime
from frontends.loading import load_source
from pipeline.cli.reports import bench_report
from pipeline.verification.oracle.reference import CUDA_PROVIDER, fastest_session
from pipeline.verification.references.in_worker import nodes_on_cpu
from pipeline.verification.references.torch_precision import torch_in
from tests.support.commands import in_process
from tests.support.models import random_inputs, run_onnxruntime, small_upscaler

BACKEND = """
from onnx.reference import ReferenceEvaluator

class prepare:
    def __init__(self, model, device):
        print("a back end may print")
        self.evaluator = ReferenceEvaluator(model)

    def run(self, inputs):
        feeds = dict(zip(self.evaluator.input_names, inputs))
        return [output + {offset} for output in self.evaluator.run(None, feeds)]
"""


@pytest.fixture(autouse=True)
def no_pause_between_turns(monkeypatch):
    monkeypatch.setattr("pipeline.measuring.timing.benchmarking.SETTLING_SECONDS", 0)


@pytest.fixture
def saved(cpu_artifact, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = random_inputs(pipeline.load(cpu_artifact).inputs)
    outputs = run_onnxruntime(small_upscaler("batch"), inputs)
    np.savez(tmp_path / "inputs.npz", **inputs)
    np.savez(tmp_path / "right.npz", **outputs)
    np.savez(tmp_path / "wrong.npz", outputs["y"] + 0.5)
    return inputs


def test_each_reference_gets_a_verdict_and_the_worst_decides(cpu_artifact, saved, tmp_path):
    (tmp_path / "plain.py").write_text(BACKEND.format(offset=0))
    references = ["onnxruntime", "right.npz", "wrong.npz", f"plain@{sys.executable}"]
    flags = [f"--reference={each}" for each in references]
    done = in_process("verify", cpu_artifact, "--inputs", "inputs.npz", *flags, "--json")
    result = json.loads(done.stdout)["verification"]
    assert [(each["reference"].split()[0], each["status"]) for each in result["references"]] == [
        ("onnxruntime", "passed"),
        ("right.npz", "passed"),
        ("wrong.npz", "failed"),
        ("plain", "passed"),
    ]
    assert (result["status"], result["reference"]) == ("failed", "wrong.npz")
    assert result["outputs"][0]["mse"] == pytest.approx(0.25)
    assert isinstance(done.exception, pipeline.VerificationError)
    assert "bisect" not in str(done.exception)  # It compares with onnxruntime, which agrees.


def test_bench_measures_errors_against_saved_outputs(cpu_artifact, saved, tmp_path):
    (tmp_path / "shifted.py").write_text(BACKEND.format(offset=2))
    ours, peer = pipeline.bench(
        cpu_artifact,
        inputs=saved,
        reference=["shifted", "right.npz"],
        seconds=0.01,
        report="out.html",
    )
    assert (ours.mse_against, peer.name, peer.threads) == ("right.npz", "shifted", None)
    assert (ours.mse, peer.mse) == pytest.approx((0, 4), abs=1e-5)
    page = (tmp_path / "out.html").read_text()
    assert all(
        text in page
        for text in ("Verification passed", "shifted", f"{peer.median_ms:.3f}", "GFLOP/s")
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_ours_onnxruntime_and_pytorch_side_by_side():
    torch = pytest.importorskip("torch")
    from tests.support.networks.pytorch import scripted

    torch.manual_seed(0)
    # In training mode, which the reference must leave for the comparison and then restore.
    layers = torch.nn.Linear(8, 4), torch.nn.Dropout(), torch.nn.Tanh()
    module = scripted(torch.nn.Sequential(*layers))
    threads = torch.get_num_threads()
    model = pipeline.compile(
        module, target="cpu", example_inputs=(torch.ones(2, 8),), input_names="renamed"
    )
    timings = pipeline.bench(model, reference=["onnxruntime", module], threads=1, seconds=0.01)
    assert [(t.name.split()[0], t.device, t.threads, t.mse_against) for t in timings] == [
        (name, "cpu", 1, "onnxruntime") for name in ("tvm-pipeline", "onnxruntime", "PyTorch")
    ]
    assert all(timing.mse < 1e-12 for timing in timings)
    assert "MSE" in bench_report(timings)[1]
    assert (module.training, torch.get_num_threads()) == (True, threads)

    other = scripted(torch.nn.Linear(8, 4))
    with pytest.raises(pipeline.VerificationError, match="differ from PyTorch"):
        pipeline.verify(model, reference=other)


@pytest.mark.skipif(CUDA_PROVIDER in onnxruntime.get_available_providers(), reason="has CUDA")
def test_a_fall_back_to_the_cpu_is_told(cpu_artifact):
    result = pipeline.verify(cpu_artifact, reference="onnxruntime-gpu")
    assert result.passed
    assert "fell back to the CPU for every node" in result.reference


def test_the_nodes_that_ran_on_the_cpu_are_read_from_a_profile(tmp_path):
    model = small_upscaler()
    model.graph.node[-1].name = "shuffle"
    session, _ = fastest_session(load_source(model, tmp_path), 1, None, profiled=True)
    session.run(None, {"x": np.zeros((1, 1, 12, 10), np.float32)})
    assert "shuffle" in nodes_on_cpu(tmp_path / session.end_profiling())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "outputs.npz"}, "Give those with --inputs"),
        ({"reference": "absent_backend"}, "No module named 'absent_backend'"),
        ({"reference": "json@/absent/python"}, "cannot run /absent/python"),
        ({"reference": "json@/bin/false"}, "ended with status 1"),
        ({"reference": small_upscaler()}, "for ONNX use --reference onnxruntime"),
        ({"model_code": "net.py:Net"}, "--model says how to load a reference"),
    ],
)
def test_a_reference_that_cannot_be_used_is_an_error(cpu_artifact, options, message):
    with pytest.raises(pipeline.UsageError, match=message):
        pipeline.verify(cpu_artifact, **options)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_pytorch_is_put_in_a_precision_and_back(precision):
    torch = pytest.importorskip("torch")

    def state():
        product = torch.ones(2, 2) @ torch.ones(2, 2)
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, product.dtype

    before, is_tf32 = state(), precision == "tf32"
    with torch_in(precision, "cpu"):
        assert state() == (
            is_tf32,
            is_tf32,
            torch.float16 if precision == "fp16" else torch.float32,
        )
    assert state() == before
