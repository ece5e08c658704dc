"""A build that no GPU has verified checks itself on the first one that it meets."""

import contextlib
import dataclasses
import shutil
import subprocess
import zipfile

import numpy as np
import pytest

import pipeline
from pipeline.runtime.format.artifact import read_artifact, write_artifact
from pipeline.runtime.model import artifact_of
from pipeline.workers.pool import Worker
from targets.cuda.emulator.driver_calls import take_calls
from targets.link.toolchain import run_tool
from tests.support.cuda.emulated import faulty_emulator, in_new_process, on_emulator
from tests.support.devices import CUDA, needs_gpu
from tests.support.models import parse_model, random_inputs, run_onnxruntime

# Its input is too large to store, and its output too large for a checksum to each element.
LARGE = parse_model("g (float[700,40] x) => (y) { y = MatMul(x, w) }", w=(40, 40))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "model.tvmp"
    pipeline.compile(LARGE, target=CUDA, device="emulator").save(path)
    return path


def probe_of(graph, **options):
    artifact = artifact_of(pipeline.compile(graph, target=CUDA, device="emulator", **options))
    return artifact.manifest.probe


def test_a_probe_is_small_and_catches_one_wrong_row_but_not_rounding(large):
    artifact = read_artifact(large)
    probe, data = artifact.manifest.probe, artifact.probe_data
    assert zipfile.ZipFile(large).getinfo("probe.bin").file_size < 80_000
    (made,), (output,) = (each.made_from(data) for each in probe.inputs), probe.outputs
    y = made @ np.frombuffer(LARGE.graph.initializer[0].raw_data, "f").reshape(40, 40)
    right, scale = np.frombuffer(data, "d", output.count, output.offset), np.abs(y).max()
    noise = np.random.default_rng(0).uniform(-1e-4, 1e-4, y.shape) * scale
    assert output.fault_in(y + noise, right) is None
    for wrong in (y[-1] + 0.01 * scale, np.full(40, np.nan)):
        assert "40 of 4093" in output.fault_in(np.vstack([y[:-1], wrong]), right)
    assert output.fault_in(np.roll(y, 1, 0), right)


def test_outputs_that_a_near_tie_may_change_are_judged_leniently_or_not_at_all():
    graph = parse_model("""g (float[9,8] x) => (y, best, top, order) <int64[1] k = {3}>
        { y = Exp(x)  best = ArgMax <axis = 1> (y)  top, order = TopK(y, k) }""")
    assert [(each.position, each.misses) for each in probe_of(graph).outputs] == [(0, 0), (1, 5)]


def test_a_quantized_model_s_probe_allows_steps_but_not_misplaced_values():
    """As with logits, the values lie close together, and far from zero."""
    graph = parse_model(
        """g (float[8,64] x) => (y) {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(v, small)
            p = MatMul(d, w)  y = Add(p, far) }""",
        s=np.float32(0.03), z=np.uint8(128), small=np.float32(0.002), far=np.float32(40),
        v=np.random.default_rng(0).integers(-64, 64, (64, 50), np.int8),
    )  # fmt: skip
    artifact = artifact_of(pipeline.compile(graph, target=CUDA, device="emulator"))
    (given,), (output,) = artifact.manifest.probe.inputs, artifact.manifest.probe.outputs
    right = np.frombuffer(artifact.probe_data, "d", output.count, output.offset)
    y = run_onnxruntime(graph, {"x": given.made_from(artifact.probe_data) + np.float32(0.003)})["y"]
    assert output.fault_in(y, right) is None
    assert output.fault_in(np.roll(y, 1), right)


def first_calls(_progress, path, cache):
    """What the driver is asked in each of two models' first calls, or their errors."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.runtime.cuda.probing._results", {})  # As in a new process.
        patch.setattr("pipeline.runtime.cuda.probing._record", lambda key: cache / "probes" / key)
        for model in (pipeline.load(path), pipeline.load(path)):
            take_calls()
            try:
                model.run(random_inputs(model.inputs))
                made = take_calls()
                found.append((made.downloads, made.graph_launches))
            except pipeline.DeviceError as error:
                found.append(str(error))
    return found


PROBED, PLAIN = (3, 3), (1, 1)


def test_it_runs_once_for_each_kind_of_gpu_and_driver(large, tmp_path):
    assert on_emulator(first_calls, large, tmp_path) == [PROBED, PLAIN]
    assert on_emulator(first_calls, large, tmp_path) == [PLAIN, PLAIN]
    for other in ({"architecture": 89}, {"architecture": 90, "driver_version": 12000}):
        assert on_emulator(first_calls, large, tmp_path, **other) == [PROBED, PLAIN]


def test_it_works_where_nothing_can_be_written(large, tmp_path):
    (file := tmp_path / "file").touch()
    for _ in range(2):
        assert on_emulator(first_calls, large, file) == [PROBED, PLAIN]


def test_a_faulty_instruction_stops_the_model_for_good(large, tmp_path):
    with contextlib.closing(Worker(faulty_emulator())) as worker:
        errors = worker.call("probing", f"{__name__}:first_calls", large, tmp_path)
    assert errors[0] == errors[1]
    assert 'in its first call, its output "y" differs' in errors[0]
    assert "Please report this, with: PTX emulator, sm_90, CUDA 13.0" in errors[0]
    assert list(tmp_path.iterdir()) == []


def first_calls_with_a_bad_second(progress, path, cache):
    from pipeline.runtime.cuda.executor import GpuExecutor

    run, factors = GpuExecutor.run, iter([1, 2])

    def spoiled(*given):
        factor = next(factors)
        return [output * factor for output in run(*given)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GpuExecutor, "run", spoiled)
        return first_calls(progress, path, cache)


def test_a_fault_in_the_second_call_alone_is_caught(large, tmp_path):
    errors = on_emulator(first_calls_with_a_bad_second, large, tmp_path)
    assert "in its second call, its output" in errors[0]


def with_other_checksums(path, destination):
    artifact = read_artifact(path)
    data, (output,) = bytearray(artifact.probe_data), artifact.manifest.probe.outputs
    np.frombuffer(data, "d", output.count, output.offset)[:] *= 1.1
    write_artifact(dataclasses.replace(artifact, probe_data=memoryview(data)), destination)
    return destination


def call_once(_progress, path):
    model = pipeline.load(path)
    model.run(random_inputs(model.inputs))
    return model.device


@needs_gpu
def test_a_real_gpu_passes_and_fails_in_python_and_cpp(large, tmp_path):
    wrong = with_other_checksums(large, tmp_path / "wrong.tvmp")
    assert in_new_process("gpu", call_once, large) == "cuda:0"
    with pytest.raises(pipeline.DeviceError, match="failed its probe"):
        in_new_process("gpu", call_once, wrong)
    bundle = pipeline.bundle(large, tmp_path / "bundle")
    shutil.unpack_archive(bundle / "third_party/include.zip", bundle / "third_party/include")
    flags = ["-std=c++17", f"-I{bundle}/cpp/include", f"-I{bundle}/third_party/include"]
    flags += [bundle / "lib/libtvm_ffi.so", "-pthread", "-ldl", f"-Wl,-rpath,{bundle}/lib"]
    run_tool(["c++", *bundle.glob("cpp/*.cc"), *flags, "-o", program := tmp_path / "example"])
    right, refused = (
        subprocess.run([program, each], capture_output=True, text=True) for each in (large, wrong)
    )
    assert (right.returncode, "ran on cuda:0" in right.stdout) == (0, True), right.stderr
    assert (refused.returncode, "failed its probe" in refused.stderr) == (3, True)
