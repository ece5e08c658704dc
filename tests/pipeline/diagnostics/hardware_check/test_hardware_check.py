"""The hardware check, as a command and packed, with small networks on the emulator."""

import ast
import contextlib
import dataclasses
import importlib
import json
import re
import subprocess
import sys
import types
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import pipeline
from pipeline.runtime.format.manifest import WeightInfo
from pipeline.runtime.gpus import Driver, Gpu
from targets.cuda.emulator.environment import EmulatedGpu, emulator_environment
from tests.support.commands import tvm_pipeline
from tests.support.devices import HAS_GPU, needs_gpu

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[4] / "scripts")
        names = ("contents", "networks", "packed", "palette", "running", "trial")
        modules = {
            n: importlib.import_module(f"pipeline.diagnostics.hardware_check.{n}") for n in names
        }
        small = modules["networks"].Network(
            lambda: torch.nn.Conv2d(96, 50, 1), {"x": ("batch", 96, 1, 2)}, ({"batch": 3},), batch=4
        )
        patch.setitem(modules["networks"].NETWORKS, "small", small)
        yield types.SimpleNamespace(
            packer=importlib.import_module("pack_hardware_check"), **modules
        )


@pytest.fixture(scope="module")
def pack(scripts, tmp_path_factory):
    path = tmp_path_factory.mktemp("a pack") / "check.pyz"
    python = "{}.{}".format(*sys.version_info)
    words = ["-o", str(path), "--python", python, "--models", "small", "--target", "cuda:t4"]
    assert scripts.packer.main(words) == 1  # One network leaves families out.
    return path


def run_pack(pack, folder, gpu):
    """In a Python that has only numpy, and a PyTorch that the emulator could not live with."""
    (site := folder / "site").mkdir()
    (site / "torch.py").write_text("raise SystemExit('it needs a real driver')")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (site / part.name).symlink_to(part)
    environment = (emulator_environment(gpu) if gpu else {}) | {"PYTHONPATH": str(site)}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-S", pack, "--models", "small"], timeout=600, **options)


def results_in(folder):
    assert sorted(path.name for path in folder.glob("hardware-check/*")) == [
        "results.json",
        "results.md",
    ]
    return json.loads((folder / "hardware-check/results.json").read_text())["results"]


def test_the_pack_checks_results_and_times_nothing_on_the_emulator(pack, tmp_path):
    done = run_pack(pack, tmp_path, EmulatedGpu(architecture=75))
    assert done.returncode == 0, done.stdout + done.stderr
    fp32, fp16 = results_in(tmp_path)
    assert (fp32["error"] < 1e-5, 0 < fp16["error"] < 1e-2) == (True, True)
    assert f"| small | fp16 | passed | {fp16['error']:.1e} | yes | - | - | - | - |" in done.stdout


def test_it_reports_a_failure_and_a_wrong_result_and_goes_on(scripts, pack, tmp_path):
    with zipfile.ZipFile(pack) as old, zipfile.ZipFile(tmp_path / "bad.pyz", "w") as new:
        damaged = scripts.contents.read_builds(old)[0].weights_member
        for name in old.namelist():
            with new.open(name, "w") as member:
                if name.startswith("small/expected"):
                    np.savez(member, np.load(old.open(name))["arr_0"] * 1.02)
                else:
                    member.write(old.read(name)[:: -1 if name == damaged else 1])
    done = run_pack(tmp_path / "bad.pyz", tmp_path, EmulatedGpu(architecture=75))
    assert [row["status"] for row in results_in(tmp_path)] == ["failed", "wrong"]
    assert (done.returncode, "were not restored" in done.stdout) == (1, True)


@pytest.mark.skipif(HAS_GPU, reason="has a GPU")
def test_it_says_that_it_needs_a_gpu(pack, tmp_path):
    done = run_pack(pack, tmp_path, None)
    assert (done.returncode, "no NVIDIA driver" in done.stderr) == (3, True)


def test_coverage_and_the_choice_of_builds(scripts, pack):
    fp32, fp16 = scripts.contents.read_builds(zipfile.ZipFile(pack))
    assert "mma f16" in fp16.families and "mma f16" not in fp32.families
    families = [*scripts.packer.FAMILIES, *scripts.packer.INT8_FAMILIES, "mma s8", "mma u8"]
    whole = dataclasses.replace(fp16, families=[*families, "mma f16"])
    assert scripts.packer.uncovered([fp16, whole]) == []
    assert scripts.packer.uncovered([dataclasses.replace(whole, precision="fp32"), whole]) == [
        "cuda:t4 in fp32 lacks direct_conv"
    ]
    on_hopper = dataclasses.replace(whole, target="cuda:h100")
    assert scripts.packer.uncovered([on_hopper]) == ["cuda:h100 in fp16 lacks wgmma f16"]
    later = dataclasses.replace(fp32, target="cuda:a100", architectures=[80])
    chosen = [scripts.packed.builds_for([fp32, later], each) for each in (70, 75, 89)]
    assert chosen == [[], [fp32], [later]]
    hoppers = [
        dataclasses.replace(fp16, target=target, architectures=[90], runs_on_later=False)
        for target, _ in scripts.packer.variants_of(["cuda:h100", "cuda:h200"], ["fp16"])
    ]
    chosen = scripts.packed.builds_for([later, *hoppers], 90)
    assert [(b.target, b.mode) for b in chosen] == [
        ("cuda:h100", "fp16"),
        ("cuda:sm_90+tma", "fp16 with TMA"),
    ]


def parts_of_kernel_names():
    """The words in the back end that a `Kernel` takes as its name, or that a `name` is made of."""
    for path in (Path(__file__).parents[4] / "targets/cuda/kernels").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case (
                    ast.Call(func=ast.Name("Kernel"), args=[name, *_])
                    | ast.Assign(targets=[ast.Name("name")], value=name)
                    | ast.Return(value=ast.IfExp(body=ast.JoinedStr()) as name)
                ):
                    texts = (x.value for x in ast.walk(name) if isinstance(x, ast.Constant))
                    yield from (x for x in texts if re.fullmatch(r"[a-z_]\w+", str(x)))


def test_the_pack_requires_every_family_that_the_back_end_names(scripts):
    packer, parts = scripts.packer, set(parts_of_kernel_names())
    required = packer.FAMILIES | packer.FP32_FAMILIES | packer.INT8_FAMILIES | packer.TMA_FAMILIES
    assert {"cached_attention", "int8_", "_tma", "_split"} <= parts
    # That one follows TVM's own schedule, which only `tune` can choose.
    assert {part for part in parts if not any(part in each for each in required)} == {"finish"}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_weights_shrink_in_any_layout_and_come_back(scripts, dtype):
    padded = np.pad(
        scripts.palette.seeded((200, 300, 3, 3), 1, -6), [(0, 56), (0, 4), (0, 0), (0, 0)]
    )
    tiled = padded.reshape(4, 64, 19, 16, 9).transpose(0, 4, 2, 1, 3).astype(dtype)
    other = np.random.default_rng(0).standard_normal(5000).astype(dtype)
    table = [WeightInfo(dtype, tiled.shape, 0), WeightInfo(dtype, other.shape, tiled.nbytes)]
    original = tiled.tobytes() + other.tobytes()
    weights = memoryview(bytearray(original))
    exponents = scripts.palette.shrink(weights, table)
    assert exponents == [-6, None]
    assert len(zipfile.zlib.compress(weights[: tiled.nbytes])) < tiled.nbytes / 30
    scripts.palette.restore(weights, table, exponents)
    assert weights == original


def test_the_timing_runs_with_the_cpu_in_a_gpus_place(scripts, pack, tmp_path):
    """It shows that the steps fit together, and that PyTorch is given the same weights."""
    archive = zipfile.ZipFile(pack)
    build = scripts.contents.read_builds(archive)[0]
    module = scripts.networks.with_weights("small", build.layer_exponents)
    model = pipeline.compile(module, target="cpu", input_shapes={"input": (4, 96, 1, 2)})
    cuda = mock.MagicMock(is_available=lambda: False)
    cuda.Event().elapsed_time.side_effect = [12.0, 36.0, 24.0] * 16
    trial = scripts.trial.Trial(archive, build, tmp_path / "findings.json", "cpu")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.cudnn.flags())
        stack.enter_context(mock.patch.object(torch, "cuda", cuda))
        trial.time(model, "cpu")
    found = trial._found
    assert (found["ms"], found["pytorch_ms"], found["speedup"], found["problems"]) == (2, 6, 3, [])
    assert max(found["pytorch_error"], found["defaults_error"], *found["errors"].values()) < 1e-5
    row = found | {"network": "small", "precision": "fp32", "status": "passed"}
    report = scripts.running.Report(Driver(12000), Gpu(0, "T4", 75, 40, 1), [row]).markdown()
    assert "| fp32, against PyTorch's defaults | passed | - | - | 2.000 | 4.000 | 2.00 |" in report


@pytest.mark.parametrize("machine", ["stand-in", pytest.param("gpu", marks=needs_gpu)])
def test_the_command_builds_for_the_gpu_and_writes_a_report(machine, tmp_path):
    gpu = EmulatedGpu(architecture=89, driver_version=12000)
    options = {"env": emulator_environment(gpu)} if machine == "stand-in" else {}
    words = (
        "--models",
        "mixed-layers,branches,generation,rare-layers,selections",
        "--precision",
        "fp16",
        "-o",
        tmp_path / "hardware-check",
    )
    printed = tvm_pipeline("hardware-check", *words, **options).stdout
    row, branches, decoder, rare, selections = results_in(tmp_path)
    assert (rare["status"], "attention_skipping" in rare["families"]) == ("passed", True)
    assert (selections["status"], selections["graph"]) == ("passed", "yes")
    assert (decoder["status"], decoder["graph"], len(decoder["errors"])) == ("passed", "yes", 2)
    assert (branches["status"], branches["graph"], branches["problems"]) == ("passed", "yes", [])
    assert "gemm_split" in branches["families"] and "queued call 8" in branches["errors"]
    assert (row["status"], row["graph"], 0 < row["error"] < 1e-2) == ("passed", "yes", True)
    assert {"attention", "depthwise", "few_rows", "thin_conv"} <= {*row["families"]}
    assert (tmp_path / "hardware-check/results.md").read_text() in printed
