import contextlib
import dataclasses
import json

import numpy as np
import pytest

import pipeline
from pipeline.building import options as build_options
from pipeline.cli.commands.profile import profile_report
from pipeline.measuring.timing import profiling
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.artifact import read_artifact
from pipeline.workers.pool import Worker
from targets.cuda.emulator.environment import EmulatedGpu, emulator_environment
from tests.support.commands import in_process
from tests.support.devices import HAS_GPU, needs_gpu
from tests.support.models import parse_model, small_upscaler

BRIEFLY = 0.01
PICTURE = np.ones((1, 1, 12, 10), np.float32)
# Of the small upscaler's two convolutions, on one picture.
FLOPS = [2 * 120 * 9 * 16, 2 * 120 * 9 * 16 * 4]


def test_the_figures_of_a_cpu_profile_agree():
    model = pipeline.compile(small_upscaler(), target="cpu", verify=False)
    profile = pipeline.profile(model, threads=2, seconds=BRIEFLY)
    assert (profile.device, profile.threads) == ("cpu", 2)
    assert [(k.name, k.nodes, k.origin, k.calls, k.flops_needed) for k in profile.kernels] == [
        (k.name, k.nodes, k.origin, k.calls, k.flops_needed) for k in model.kernels
    ]
    total = sum(kernel.ms for kernel in profile.kernels)
    for kernel in profile.kernels:
        assert kernel.ms > 0
        assert kernel.share == pytest.approx(kernel.ms / total)
        assert kernel.gflops * 1e9 == pytest.approx(kernel.flops_needed / (kernel.ms / 1e3))
        assert kernel.fraction_of_peak == pytest.approx(kernel.gflops / profile.peak_gflops)
    rows = [line.split() for line in profile_report(profile)[2:-1]]
    slowest_first = sorted(profile.kernels, key=lambda kernel: -kernel.ms)
    assert [row[0] for row in rows] == [kernel.name for kernel in slowest_first]


@pytest.mark.parametrize("extension", ["vnni", "bf16"])
def test_a_level_with_an_extension_has_a_peak_too(monkeypatch, extension):
    local = build_options.resolve_target("cpu")
    level = dataclasses.replace(local, name=f"{local.base_level}+{extension}", processor="")
    monkeypatch.setattr(build_options, "resolve_target", lambda *_: level)
    model = pipeline.compile(small_upscaler(), target="cpu", verify=False)
    assert model.target.endswith(extension)
    assert pipeline.profile(model, seconds=BRIEFLY).peak_gflops > 0


def test_calls_are_those_that_the_inputs_cause():
    text = """g (int64 count, float[8] x) => (float[8] y) {
        y = Loop(count, , x) <body = b (int64 i, bool c, float[8] a) => (bool d, float[8] next)
            { d = Identity(c)  [step] next = Mul(a, x) }> }"""
    model = pipeline.compile(parse_model(text), target="cpu", verify=False)
    for count in (7, 0):
        inputs = {"count": count, "x": np.ones(8)}
        profile = pipeline.profile(model, inputs=inputs, seconds=BRIEFLY)
        (step,) = (kernel for kernel in profile.kernels if "step" in kernel.nodes)
        assert (step.calls, step.flops_needed, step.ms > 0) == (count, 8 * count, count > 0)


def test_dynamic_sizes_have_a_time_and_a_dash_for_the_rate(cpu_artifact):
    profile = pipeline.profile(cpu_artifact, inputs=[PICTURE.repeat(3, 0)], seconds=BRIEFLY)
    title, header, *rows, _ = profile_report(profile)
    assert "x [3, 1, 12, 10]" in title
    assert header.split()[:6] == ["kernel", "origin", "calls", "ms", "share", "GFLOP/s"]
    assert [row.split()[5:7] for row in rows] == [["-", "-"]] * len(profile.kernels)
    assert all(kernel.ms > 0 and kernel.flops_needed is None for kernel in profile.kernels)


def test_the_command_prints_json(cpu_artifact):
    done = in_process(
        "profile", cpu_artifact, "--threads", 1, "--seconds", BRIEFLY, "--json", exits=0
    )
    result = json.loads(done.stdout)
    assert (result["device"], result["threads"]) == ("cpu", 1)
    assert result["peak_gflops"] > 0
    for kernel in result["kernels"]:
        assert kernel.keys() >= {"name", "nodes", "origin", "calls", "ms", "flops_needed"}
    assert "Conv_0" in result["kernels"][0]["nodes"]


def test_the_emulator_counts_and_never_times(cuda_artifact):
    device = "emulator" if HAS_GPU else "auto"
    profile = pipeline.profile(cuda_artifact, inputs=[PICTURE], device=device)
    assert (profile.device, profile.ms, profile.peak_gflops) == ("emulator", None, None)
    counts = pipeline.verify(cuda_artifact, inputs=[PICTURE], device="emulator").emulator_counts
    assert sum(kernel.flops_executed for kernel in profile.kernels) == counts.flops
    assert sum(kernel.launches for kernel in profile.kernels) == counts.launches
    assert sum(k.bank_conflicts for k in profile.kernels) == counts.bank_conflicts
    assert sum(k.shared_wavefronts for k in profile.kernels) == counts.shared_wavefronts
    sectors = sum(k.global_sectors for k in profile.kernels)
    assert sectors == counts.sectors_read + counts.sectors_written
    assert sum(32 * k.global_sectors * k.sector_use for k in profile.kernels) == pytest.approx(
        counts.sector_bytes_read + counts.sector_bytes_written
    )
    for kernel, flops in zip(profile.kernels, FLOPS, strict=True):
        assert (kernel.ms, kernel.gflops, kernel.calls) == (None, None, 1)
        assert kernel.flops_executed >= flops
        assert (kernel.tensor_core, kernel.tensor_core_flops) == (False, 0)
        assert kernel.global_bytes > 0 and kernel.registers > 0 and kernel.spill_bytes == 0
    title, header, *_ = profile_report(profile)
    assert "emulator" in title and "spill bytes" in header and "ms" not in header.split()


def test_tensor_cores_are_named_by_the_ptx_and_counted_by_the_emulator():
    text = """g (float[64,64] x, float[64,64] w, float[9] u) => (float[64,64] y, float[9] v) {
        [product] y = MatMul(x, w)  v = Exp(u) }"""
    model = pipeline.compile(parse_model(text), target="cuda:sm_80", precision="fp16", verify=False)
    profile = pipeline.profile(model, device="emulator")
    (product,) = (kernel for kernel in profile.kernels if kernel.tensor_core)
    assert "product" in product.nodes
    assert product.flops_executed >= product.tensor_core_flops >= 2 * 64**3
    assert sum(kernel.tensor_core_flops for kernel in profile.kernels) == product.tensor_core_flops
    assert f"{product.tensor_core_flops:,} on tensor cores" in profile_report(profile)[-1]


def time_as_on_a_gpu(progress, path):
    return profiling._timed(read_artifact(path), DeviceChoice(), [PICTURE], {}, BRIEFLY, progress)


def assert_is_timed_without_a_peak(profile):
    assert all(k.ms > 0 and k.calls == 1 and k.fraction_of_peak is None for k in profile.kernels)
    assert all(k.tensor_core is False and k.bank_conflicts is None for k in profile.kernels)
    header = profile_report(profile)[1]
    assert "ms" in header.split() and "registers" in header and "peak" not in header


def test_the_code_that_times_a_gpu_runs_on_an_emulated_machine(cuda_artifact):
    with contextlib.closing(Worker(emulator_environment(EmulatedGpu()))) as worker:
        profile = worker.call("rehearsing", f"{__name__}:time_as_on_a_gpu", cuda_artifact)
    assert_is_timed_without_a_peak(profile)


@needs_gpu
def test_a_gpu_is_timed(cuda_artifact):
    assert_is_timed_without_a_peak(pipeline.profile(cuda_artifact, device="cuda", seconds=BRIEFLY))


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_gpu_that_was_asked_for_is_not_replaced_by_the_emulator(cuda_artifact):
    with pytest.raises(pipeline.DeviceError, match="--device emulator"):
        pipeline.profile(cuda_artifact, device="cuda")


@pytest.mark.parametrize(
    "options", [{"seconds": 0}, {"seed": -1}, {"threads": 0}, {"device": "emulator"}], ids=str
)
def test_bad_options_are_refused(cpu_artifact, options):
    with pytest.raises(pipeline.UsageError):
        pipeline.profile(cpu_artifact, **options)
