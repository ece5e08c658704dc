"""Builds for Arm and for old systems: their targets' names, their checks and their bundles."""

import dataclasses
import re
import shutil
import subprocess
import zipfile

import numpy as np
import pytest

import pipeline
from pipeline.building.options import name_with_chips
from pipeline.loading import model_from
from pipeline.runtime.format.artifact import read_artifact
from pipeline.runtime.model import artifact_of
from pipeline.target_names import resolve_target
from pipeline.verification.host_twin import has_same_kernels
from pipeline.workers.qemu import QemuExecutor
from targets.options import BuildOptions
from tests.support.artifacts import needs_x86
from tests.support.commands import tvm_pipeline
from tests.support.models import parse_model, small_upscaler

pytestmark = needs_x86
needs_qemu = pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")

EVERY_CPU_KERNEL = """g (float[2,3,21,18] x, int64[2] picks) => (y, picked, is_large)
    <int64[3] rows = {0, 0, -1}, float one = {1}> {
    a = Conv <pads = [1,1,1,1], strides = [2,2]> (x, first)  b = Relu(a)
    c = Conv <pads = [1,1,1,1]> (b, wide)  d = Erf(c)
    e = Conv <pads = [1,1,1,1], group = 32> (d, thin)
    f = MaxPool <kernel_shape = [2,2], strides = [2,2]> (e)
    k = Reshape(f, rows)  t = Transpose <perm = [0,2,1]> (k)  q = LayerNormalization(t, gain)
    s = MatMul(q, k)  p = Softmax(s)  m = MatMul(p, q)  gram = MatMul(k, m)
    y = LSTM <hidden_size = 8> (gram, gates, loop)
    [pick] picked = Gather(gain, picks)  is_large = Greater(x, one) }"""
WEIGHTS = {
    "first": (32, 3, 3, 3), "wide": (32, 32, 3, 3), "thin": (32, 1, 3, 3), "gain": (32,),
    "gates": (1, 32, 32), "loop": (1, 32, 8),
}  # fmt: skip
# The newest that a manylinux_2_28 wheel may need.
NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


@pytest.fixture(scope="module")
def arm_runtime():
    assert tvm_pipeline("fetch", "raspberry-pi").stdout.count(".so\n") == 3


@pytest.fixture(scope="module")
def for_pi(tmp_path_factory):
    rng = np.random.default_rng(0)
    weights = {
        name: rng.standard_normal(shape, "f") / np.float32(np.prod(shape[1:]) ** 0.5)
        for name, shape in WEIGHTS.items()
    }
    path, graph = tmp_path_factory.mktemp("pi") / "m.tvmp", parse_model(EVERY_CPU_KERNEL, **weights)
    pipeline.compile(graph, target="raspberry-pi-4", verify=False).save(path)
    return path


@pytest.fixture(scope="module")
def for_jetson(tmp_path_factory):
    path = tmp_path_factory.mktemp("jetson") / "m.tvmp"
    pipeline.compile(small_upscaler(), target="jetson-orin").save(path)
    return path


def with_other_weights(path):
    artifact = read_artifact(path)
    doubled = np.frombuffer(artifact.weights, np.float32) * 2
    return model_from(dataclasses.replace(artifact, weights=doubled.view(np.uint8).data))


@pytest.mark.parametrize(
    ("names", "label", "machine"),
    [
        ("cpu:armv8-a cpu:aarch64 arm64 rpi4 Raspberry_Pi cpu:jetson", "cpu:armv8-a", "aarch64"),
        ("cpu:armv8-a+dotprod cpu:Graviton3 rpi5", "cpu:armv8-a+dotprod", "aarch64"),
        ("jetson jetson-orin-nano cuda:orin cuda:sm_87 cuda:jetson-agx-orin", "cuda:sm_87@aarch64", "aarch64"),
        ("cuda:orin@x86-64", "cuda:sm_87@x86_64", "x86_64"),
        ("gh200 cuda:h100@arm64", "cuda:sm_90@aarch64", "aarch64"),
        ("jetson-thor cuda:sm_110", "cuda:sm_110@aarch64", "aarch64"),
        ("cuda:t4,h100@aarch64", "cuda:sm_75,sm_90@aarch64", "aarch64"),
        ("cuda:sm_80,sm_87 cuda:a100,orin@amd64", "cuda:sm_80,sm_87", "x86_64"),
    ],
)  # fmt: skip
def test_names_of_arm_computers(names, label, machine):
    for name in (*names.split(), label):
        spec = resolve_target(name)
        assert (spec.label, spec.machine) == (label, machine)
        assert {plan.target.machine for plan in BuildOptions(spec).plans()} == {machine}


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("jetson-nano", "older than sm_75"),
        ("cpu:armv7", "32-bit"),
        ("cuda:sm_80@riscv", "unknown host"),
        ("cpu:m68k", "raspberry-pi-5"),
    ],
)
def test_computers_that_cannot_be_built_for(name, complaint):
    with pytest.raises(pipeline.UsageError, match=complaint):
        resolve_target(name)


@needs_qemu
def test_every_kind_of_kernel_is_right_under_qemu(for_pi, arm_runtime):
    kinds = {kernel.name.rstrip("_0123456789") for kernel in pipeline.load(for_pi).kernels}
    assert kinds >= {"direct_conv", "winograd_conv", "depthwise_conv", "attention", "recurrence"}
    verification = pipeline.verify(for_pi, threads=2)
    assert (verification.status, verification.device) == ("passed", "qemu")
    assert [output.compared for output in verification.outputs] == [True] * 3


@needs_qemu
def test_qemu_finds_a_wrong_build_and_keeps_to_its_time(for_pi, arm_runtime):
    with pytest.raises(pipeline.VerificationError, match="on qemu differ"):
        pipeline.verify(with_other_weights(for_pi))
    with pytest.warns(pipeline.VerificationWarning, match="too large to emulate: qemu"):
        assert pipeline.verify(for_pi, emulation_limit=1e-6).status == "skipped"


@needs_qemu
def test_a_model_s_own_checks_are_reported_from_qemu(for_pi, arm_runtime):
    executor, x = QemuExecutor(read_artifact(for_pi), threads=1), np.ones((2, 3, 21, 18), "f")
    with pytest.raises(pipeline.InputError, match='do not suit node "pick"'):
        executor.run([x, np.array([0, 99])])
    assert executor.run([x, np.array([0, 1])])[1].shape == (2,)


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [
        ("PATH", "apt install qemu-user"),
        pytest.param("QEMU_LD_PREFIX", "libstdc++6-arm64-cross", marks=needs_qemu),
        pytest.param("TVM_PIPELINE_CACHE", "tvm-pipeline fetch aarch64", marks=needs_qemu),
    ],
)
def test_no_check_is_claimed_where_qemu_cannot_run(for_pi, monkeypatch, tmp_path, variable, remedy):
    monkeypatch.setenv(variable, str(tmp_path))
    with pytest.warns(pipeline.VerificationWarning, match=f"has not run.*{re.escape(remedy)}"):
        verification = pipeline.verify(for_pi)
    assert (verification.status, verification.device, verification.outputs) == ("skipped", None, ())


def test_only_fetch_uses_the_network(for_pi, monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_PIPELINE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(pipeline.MachineError, match="tvm-pipeline fetch aarch64"):
        pipeline.bundle(for_pi, tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(
        pipeline.MachineError, match=r"(?s)cannot download apache-tvm==.*FIND_LINKS"
    ):
        pipeline.fetch("arm64")


def test_a_jetson_build_says_what_ran_and_probes_its_gpu(for_jetson):
    manifest = read_artifact(for_jetson).manifest
    assert (manifest.target.machine, len(manifest.probe.outputs)) == ("aarch64", 1)
    for verification in (manifest.verification, pipeline.verify(for_jetson)):
        assert (verification.status, verification.host) == ("passed", "x86_64")
    with pytest.raises(pipeline.DeviceError, match="--target cuda:sm_87@x86_64"):
        pipeline.load(for_jetson, device="emulator").device  # noqa: B018
    with pytest.raises(pipeline.DeviceError, match="has other kernels"):
        pipeline.verify(with_other_weights(for_jetson))


def test_a_saved_build_keeps_its_chip_and_its_sizes(tmp_path):
    graph = parse_model("g (float[n,64] x) => (float[n,512] y) { y = MatMul(x, w) }", w=(64, 512))
    options = {"optimize_for": {"x": (96, 64)}, "verify": False}
    pipeline.compile(graph, target="jetson-orin-nano", **options).save(path := tmp_path / "m.tvmp")
    again = artifact_of(pipeline.rebuild(path, verify=False))
    assert again.manifest.options["target"] == "jetson-orin-nano"
    assert has_same_kernels(read_artifact(path), again)
    typical = pipeline.compile(graph, target=again.manifest.target.name, **options)
    assert not has_same_kernels(artifact_of(typical), again)
    assert pipeline.verify(path, inputs={"x": np.ones((2, 64), "f")}, emulation_limit=1).host


@pytest.mark.parametrize(
    ("label", "named", "wanted"),
    [
        ("cpu:armv8-a+dotprod", "rpi5", "rpi5"),
        ("cuda:sm_89", "cuda:h100,rtx4090", "cuda:rtx4090"),
        ("cuda:sm_89,sm_90@aarch64", "cuda:h100,l40s@arm64", "cuda:h100,l40s@arm64"),
        ("cpu:armv8-a", "cpu", "cpu:armv8-a"),
        ("cuda:sm_86", "cuda", "cuda:sm_86"),
        ("cuda:sm_86", "a-plug-in-that-is-gone", "cuda:sm_86"),
    ],
)
def test_a_target_keeps_its_name_while_that_means_the_same_instructions(label, named, wanted):
    assert name_with_chips(label, named) == wanted


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def symbols_of(library):
    """Those that it defines, and the global ones that it needs, each with its version or None."""
    defined, needed = {}, {}
    listing = output_of("readelf", "--wide", "--dyn-syms", library)
    for binding, section, name, version in re.findall(
        r"(GLOBAL|WEAK|UNIQUE) +\w+ +(\w+) ([^@\s]+)(?:@+(\S+))?", listing
    ):
        if section != "UND":
            defined[name] = version or None
        elif binding == "GLOBAL":
            needed[name] = version or None
    return defined, needed


@pytest.mark.parametrize(
    ("artifact", "machine"),
    [
        ("cpu_artifact", "X86-64"),
        ("cuda_artifact", "X86-64"),
        ("for_pi", "AArch64"),
        ("for_jetson", "AArch64"),
    ],
)
def test_nothing_in_a_bundle_needs_more_than_manylinux_2_28(artifact, machine, request, tmp_path):
    if machine == "AArch64":
        request.getfixturevalue("arm_runtime")
    folder = pipeline.bundle(request.getfixturevalue(artifact), tmp_path)
    zipfile.ZipFile(folder / "model.tvmp").extractall(folder / "members")
    files = [p for p in folder.rglob("*") if p.is_file() and p.read_bytes()[:4] == b"\x7fELF"]
    assert {"library.so", "libtvm_ffi.so", "libtvm_runtime.so"} <= {path.name for path in files}
    symbols = {path: symbols_of(path) for path in files}
    own = {name for defined, _ in symbols.values() for name in defined}
    # What is asked for without a version comes from these, in the version that they give it.
    system = {}
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):
        system |= symbols_of(output_of("c++", f"-print-file-name={name}").strip())[0]
    for path, (_, needed) in symbols.items():
        assert re.search(f"Machine:.*{machine}", output_of("readelf", "--file-header", path))
        assert len(needed) > 10
        for name in needed.keys() - own:
            family, _, number = (needed[name] or system[name]).partition("_")
            assert tuple(map(int, number.split("."))) <= NEWEST[family], (path.name, name)
