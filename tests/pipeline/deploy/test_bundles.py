"""The shipping guide's commands, and the bundle and the C++ programs that they make."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from shlex import quote

import numpy as np
import pytest

import pipeline
from pipeline.diagnostics.hardware_check.generation import network
from pipeline.runtime.format.artifact import read_artifact, write_artifact
from targets.cuda.emulator.environment import EmulatedGpu, emulator_environment
from tests.support import stateful
from tests.support.artifacts import (
    CUDA_FORMAT_1,
    MEMBERS,
    damaged,
    needs_x86,
    repacked,
    structure_offsets,
)
from tests.support.commands import tvm_pipeline
from tests.support.cuda.emulated import FAULTY_HOPPER, faulty_emulator
from tests.support.devices import HAS_GPU, needs_gpu, target_for
from tests.support.generating import chat_model
from tests.support.guarded import EVERY_OPERATOR, guarded_model
from tests.support.manual import ROOT, examples_of
from tests.support.models import (
    assert_close,
    parse_model,
    random_inputs,
    run_onnxruntime,
    small_upscaler,
    tied_embedding,
    wide_convolution,
    winograd_layers,
)

PROGRAMS = Path(__file__).parents[2] / "support" / "cpp"
X = np.random.default_rng(0).standard_normal((3, 1, 12, 10), "f")
GPUS = ["emulator", pytest.param("cuda:0", marks=needs_gpu)]


def expected(x=X):
    return run_onnxruntime(small_upscaler(batch="batch"), {"x": x})


def execute(*command, exits=0, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == exits, done.stdout + done.stderr
    return done.stdout + done.stderr


def environment_for(device):
    return emulator_environment(EmulatedGpu(checked=True)) if device == "emulator" else {}


def page_code(language):
    steps = ["Make a bundle", "Run it from Python", "Or run it from C++", "Update it"]
    examples = [each for step in steps for each in examples_of("guides/shipping.md", step)]
    return "".join(each.code for each in examples if each.language == language)


@pytest.fixture(scope="module")
def site(cpu_artifact, tmp_path_factory):
    """A folder in which the page's commands have run."""
    folder = tmp_path_factory.mktemp("a site")
    shutil.copy(cpu_artifact, folder / "model.tvmp")
    np.savez(folder / "in.npz", x=X)
    np.save(folder / "x.npy", X)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"PATH": path}
    environment["PIP_COMPILE"] = "0"  # Most of numpy's bytecode would never be used.
    # An installed script may be another checkout's.
    command = f"PYTHONPATH={quote(str(ROOT))} {quote(sys.executable)} -m pipeline"
    script = f'tvm-pipeline() {{ {command} "$@"; }}\n{page_code("sh")}'
    log = execute("bash", "-ec", script, cwd=folder, env=environment)
    (folder / "log").write_text(log)
    return folder


@pytest.fixture(scope="module")
def cuda_bundle(site, cuda_artifact):
    folder = pipeline.bundle(cuda_artifact, site / "cuda")
    # The sources are the same, and the program finds the libraries of whichever bundle it is in.
    (folder / "build").mkdir()
    shutil.copy(site / "service/build/example", folder / "build")
    return folder


def example(site, model, *arguments, exits=0):
    """With an empty environment, and so with no Python to be found."""
    return execute(site / "service/build/example", model, *arguments, exits=exits, env={})


def linked(site, source, program):
    bundle = site / "service"
    libraries = [bundle / "build/libtvmp.a", bundle / "lib/libtvm_ffi.so", "-pthread", "-ldl"]
    flags = ["-std=c++17", f"-I{bundle}/cpp/include", f"-Wl,-rpath,{bundle}/lib"]
    execute("c++", *flags, "-xc++", "-", "-xnone", *libraries, "-o", program, input=source)
    return program


def test_a_bundle_matches_onnxruntime_with_only_its_requirements(site):
    assert_close(dict(np.load(site / "out.npz")), expected())
    installed = {path.name.split("-")[0] for path in site.glob("env/lib/*/*/*.dist-info")}
    assert installed - {"pip", "setuptools"} == {
        "apache_tvm_ffi",
        "numpy",
        "pillow",
        "typing_extensions",
    }


def test_the_page_s_python_runs_on_the_bundle_alone(site, cuda_bundle):
    program = f"""{page_code("python")}
np.savez("page.npz", y=y, same=same)
for call in (lambda: pipeline.InferenceSession("x.npy"),
             lambda: pipeline.load("cuda/model.tvmp", device="emulator").device):
    try:
        call()
    except pipeline.PipelineError as error:
        print(error)
"""
    log = execute(site / "env/bin/python", "-c", program, cwd=site, env={"PYTHONPATH": "service"})
    assert_close(dict(np.load(site / "page.npz")), dict.fromkeys(["y", "same"], expected()["y"]))
    assert "the compiler is not installed" in log
    assert "the emulator is not part of a bundle" in log


def test_the_stand_in_for_onnxruntime_runs_on_the_bundle_alone(site):
    program = """
import numpy as np, pipeline as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
session = ort.InferenceSession("service/model.tvmp", options, ort.get_available_providers())
binding = session.io_binding()
binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(np.load("x.npy")))
binding.bind_output("y")
session.run_with_iobinding(binding)
np.savez("bound.npz", y=binding.copy_outputs_to_cpu()[0])
print(ort.__version__, session.get_modelmeta().graph_name)
"""
    log = execute(site / "env/bin/python", "-c", program, cwd=site, env={"PYTHONPATH": "service"})
    assert log == f"{pipeline.__version__} g\n"
    assert_close(dict(np.load(site / "bound.npz")), expected())


def test_the_dockerfile_copies_all_that_its_entry_point_needs(site, tmp_path):
    """Its COPY lines are followed by hand, since the tests have no Docker engine."""
    lines = (site / "service/Dockerfile").read_text().splitlines()
    for *sources, target in (line.split()[1:] for line in lines if line.startswith("COPY ")):
        place = tmp_path / target.lstrip("/")
        place.parent.mkdir(exist_ok=True)
        if target.endswith("/"):
            place.mkdir(exist_ok=True)
        execute("cp", "-r", *sources, place, cwd=site / "service")
    (entry,) = (line for line in lines if line.startswith("ENTRYPOINT "))
    _, script = json.loads(entry.removeprefix("ENTRYPOINT "))
    command = [f"{tmp_path}{script}", "--inputs", site / "in.npz", "-o", "out.npz"]
    execute(site / "env/bin/python", *command, cwd=tmp_path, env={})
    assert_close(dict(np.load(tmp_path / "out.npz")), expected())


def test_the_cpp_example_lists_runs_times_and_matches_onnxruntime(site):
    assert_close({"y": np.load(site / "y.npy")}, expected())
    listing = 'input  "x" float32[batch, 1, 12, 10]\noutput "y" float32[batch, 1, 24, 20]\n'
    assert f"{listing}ran on cpu\nmedian " in (site / "log").read_text()


def test_the_page_s_cpp_runs(site):
    printed = execute(linked(site, page_code("cpp"), site / "page"), cwd=site, env={})
    assert float(printed) == pytest.approx(expected(np.full_like(X, 0.5))["y"].flat[0], rel=1e-4)


@pytest.mark.parametrize("device", GPUS)
def test_a_cuda_bundle_matches_onnxruntime_from_python_and_cpp(site, cuda_bundle, device):
    options = {"cwd": site, "env": environment_for(device)}
    command = [cuda_bundle / "run.py", "--inputs", "in.npz", "-o", "gpu.npz"]
    assert f"Ran on {device}" in execute(site / "env/bin/python", *command, **options)
    assert_close(dict(np.load(site / "gpu.npz")), expected())
    command = ["cuda/model.tvmp", "--device", "cuda:0", "--input", "x.npy", "--output", "gpu.npy"]
    assert f"ran on {device}" in execute("cuda/build/example", *command, "--runs", 1, **options)
    assert_close({"y": np.load(site / "gpu.npy")}, expected())


@pytest.mark.skipif(HAS_GPU, reason="a build that a GPU has verified has no probe")
def test_a_faulty_instruction_fails_the_probe_of_both_programs(site, cuda_bundle):
    shutil.rmtree(Path(os.environ["TVM_PIPELINE_CACHE"], "probes"), ignore_errors=True)
    python = site / "env/bin/python", "run.py", "--inputs", site / "in.npz"
    options = {"cwd": cuda_bundle, "env": faulty_emulator()}
    for command in (python, ("build/example", "model.tvmp", "--runs", 0)):
        complaint = execute(*command, **options, exits=3)
        assert re.search('failed its probe.*in its first call, its output "y"', complaint)
        # A driver on which it has passed is not tried again.
        execute(*command, cwd=cuda_bundle, env=emulator_environment(EmulatedGpu()))
        execute(*command, **options)


@pytest.mark.parametrize("has_fault", [False, True])
def test_cpp_rearranges_weights_and_falls_back_from_hopper_s_plan(
    cuda_bundle, everywhere, tmp_path, has_fault
):
    shutil.rmtree(Path(os.environ["TVM_PIPELINE_CACHE"], "probes"), ignore_errors=True)
    inputs = random_inputs(pipeline.load(everywhere).inputs)
    np.save(tmp_path / "x.npy", inputs["x"])
    environment = (
        faulty_emulator(FAULTY_HOPPER) if has_fault else emulator_environment(EmulatedGpu())
    )
    command = [everywhere, "--input", "x.npy", "--output", "y.npy", "--runs", 0]
    log = execute(cuda_bundle / "build/example", *command, cwd=tmp_path, env=environment)
    assert log.count("runs a slower plan") == has_fault
    assert_close({"y": np.load(tmp_path / "y.npy")}, run_onnxruntime(wide_convolution(), inputs))


def test_cpp_leaves_cuda_to_forked_children_and_survives_a_fault(site, cuda_bundle, tmp_path):
    program = linked(site, (PROGRAMS / "forks.cc").read_text(), tmp_path / "forks")
    log = execute(program, cuda_bundle / "model.tvmp", env=emulator_environment(EmulatedGpu()))
    assert log.splitlines() == ["ran", "ran", "context 0", "refused: forked", "refused", "dropped"]


@needs_x86
def test_a_bundle_of_format_1_has_tvm_s_cuda_runtime(site, tmp_path):
    folder = pipeline.bundle(CUDA_FORMAT_1, tmp_path)
    assert (folder / "lib/libcudart.so.13").exists()
    (folder / "build").mkdir()
    shutil.copy(site / "service/build/example", folder / "build")
    command = ["model.tvmp", "--input", site / "x.npy", "--output", "y.npy", "--runs", 2]
    execute("build/example", *command, cwd=folder, env=emulator_environment(EmulatedGpu()))
    assert_close({"y": np.load(folder / "y.npy")}, expected())


def test_a_bundle_is_small_and_has_licences_and_no_source(site, cuda_bundle):
    archive = zipfile.ZipFile(cuda_bundle / "model.tvmp")
    assert archive.namelist() == [*MEMBERS[:3], *["probe.bin"] * (not HAS_GPU)]
    size = sum(path.stat().st_size for path in cuda_bundle.rglob("*") if path.is_file())
    assert size - archive.getinfo("weights.bin").file_size < 15e6
    licensed = {path.parent.name for path in cuda_bundle.glob("licenses/*/*")}
    assert licensed == {"apache-tvm", "apache-tvm-ffi", "libbacktrace"}


@pytest.mark.parametrize(
    ("gpu", "device", "complaint"),
    [
        (EmulatedGpu(driver_version=11080), "auto", "driver is too old"),
        (EmulatedGpu(architecture=75), "cuda", "--target cuda:sm_75"),
        (EmulatedGpu(devices=2), "cuda:2", "no cuda:2"),
        (EmulatedGpu(memory_bytes=100), "cuda", "out of memory"),
        pytest.param(
            None, "auto", "no NVIDIA driver", marks=pytest.mark.skipif(HAS_GPU, reason="has a GPU")
        ),
    ],
)
def test_cpp_says_why_a_gpu_cannot_run_the_model(cuda_bundle, gpu, device, complaint):
    options = {"cwd": cuda_bundle, "env": emulator_environment(gpu) if gpu else {}, "exits": 3}
    assert complaint in execute("build/example", "model.tvmp", "--device", device, **options)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_cpp_draws_as_python_does_and_reports_the_model_s_checks(
    site, cuda_bundle, device, tmp_path
):
    graph = parse_model("""g (float[n] x, int64[2] sizes) => (y, noise, positive) <float zero = {0}>
        { a = Neg(x)  [fold] y = Reshape(a, sizes)  noise = RandomUniformLike(x)
          positive = Greater(x, zero) }""")
    graph.graph.output[2].name = graph.graph.node[3].output[0] = 'größer "0" 😀'
    target = "cpu" if device == "cpu" else "cuda:sm_75"
    model = pipeline.compile(graph, target=target, device=device, verify=False, seed=7)
    model.save(tmp_path / "m.tvmp")
    x = X.ravel()[:6]
    for name, array in {"x": x, "good": [2, 3], "bad": [2, 4]}.items():
        np.save(tmp_path / name, array)
    command = [cuda_bundle / "build/example", "m.tvmp", "--seed", 7, "--input", "x.npy", "--input"]
    options = {"cwd": tmp_path, "env": environment_for(device)}
    files = [word for i in range(3) for word in ("--output", f"{i}.npy")]
    assert 'größer "0" 😀' in execute(*command, "good.npy", *files, **options)
    outputs = [np.load(tmp_path / f"{i}.npy") for i in range(3)]
    np.testing.assert_equal(outputs, [-x.reshape(2, 3), model(x, [2, 3])[1], x > 0])
    log = execute(*command, "bad.npy", exits=2, **options)
    assert 'error: the inputs do not suit node "fold" (Reshape)' in log
    assert "check>" not in log
    if device == "cpu":
        source = (PROGRAMS / "threads.cc").read_text()
        assert (
            execute(linked(site, source, tmp_path / "threads"), tmp_path / "m.tvmp") == "7920 80\n"
        )


def test_cpp_replays_graphs_and_still_checks_its_inputs(site, cuda_bundle, tmp_path):
    graph = parse_model("g (int64[n] x) => (y) { y = Gather(w, x) }", w=-np.arange(16, dtype="f"))
    pipeline.compile(graph, target="cuda:sm_75", verify=False).save(tmp_path / "m.tvmp")
    source = (PROGRAMS / "replays.cc").read_text()
    environment = emulator_environment(EmulatedGpu())
    environment["LD_LIBRARY_PATH"] += f":{cuda_bundle}/lib"
    log = execute(linked(site, source, tmp_path / "replays"), tmp_path / "m.tvmp", env=environment)
    calls = [
        {name: int(n) for name, n in map(str.split, part.splitlines()) if "live" not in name}
        for part in log.split(";")[:-1]
    ]
    assert [call.pop("last", None) for call in calls] == [-2, -4, -6, None, -8, -9, -10]
    assert calls[2] == calls[6]
    assert [calls[2][name] for name in ("graph_launches", "downloads", "waits")] == [1, 1, 1]


def test_a_cpp_model_outlives_a_write_into_its_file(site, cpu_artifact, tmp_path):
    source = (PROGRAMS / "overwrites.cc").read_text()
    printed = execute(linked(site, source, tmp_path / "run"), shutil.copy(cpu_artifact, tmp_path))
    assert float(printed) == pytest.approx(expected(np.full_like(X, 0.5))["y"].flat[0], rel=1e-4)


def test_cpp_derives_weights_and_shares_them_with_python(site, tmp_path, monkeypatch):
    graph, x = winograd_layers(), np.full((1, 20, 24, 24), 0.5, "f")
    pipeline.compile(graph, target="cpu", verify=False).save(path := tmp_path / "m.tvmp")
    monkeypatch.setenv("TVM_PIPELINE_CACHE", str(tmp_path))
    program = linked(site, (PROGRAMS / "shares.cc").read_text(), tmp_path / "shares")
    expected_sum = pytest.approx(np.abs(run_onnxruntime(graph, {"x": x})["y"]).sum(), rel=1e-4)
    assert [*map(float, execute(program, path).split())] == [expected_sum] * 2
    model = pipeline.load(path, share_weights=True)
    model.run({"x": x})
    (file,) = (tmp_path / "weights").iterdir()
    file.write_bytes(bytes(file.stat().st_size))
    for name in ("best.pt", f"{'0' * 64}-{'1' * 64}"):
        file.with_name(name).touch()
    assert [*map(float, execute(program, path).split())] == [expected_sum, 0]
    assert {each.name for each in file.parent.iterdir()} == {file.name, "best.pt"}


def test_cpp_makes_a_tied_embedding_of_the_last_layer_s_weights(site, tmp_path):
    graph, ids = tied_embedding(), np.array([0, 1002, 17])
    pipeline.compile(graph, target="cpu", verify=False).save(path := tmp_path / "m.tvmp")
    np.save(tmp_path / "ids.npy", ids)
    example(site, path, "--input", tmp_path / "ids.npy", "--output", tmp_path / "y.npy")
    assert_close({"y": np.load(tmp_path / "y.npy")}, run_onnxruntime(graph, {"ids": ids}))


def test_cpp_checks_guards_as_python_does(site, tmp_path):
    pipeline.compile(guarded_model(), target="cpu", verify=False).save(built := tmp_path / "m.tvmp")
    paths = [tmp_path / f"{number}.tvmp" for number in range(len(EVERY_OPERATOR))]
    for guard, path in zip(EVERY_OPERATOR, paths, strict=True):
        guards = [dataclasses.asdict(guard)]
        repacked(built, path, lambda m, guards=guards: m["inputs"][0].update(guards=guards))
    program = linked(site, (PROGRAMS / "guards.cc").read_text(), tmp_path / "guards")
    lines = iter(execute(program, *paths).splitlines())
    for guard, path in zip(EVERY_OPERATOR, paths, strict=True):
        assert next(lines) == str(pipeline.load(path).inputs[0])
        for rows, columns in np.ndindex(9, 9):
            if guard.holds({"rows": rows, "columns": columns}):
                assert next(lines) == "ran"
            else:
                refusal = f'axis "rows" has size {rows} in input "x", but the model needs {guard}.'
                assert next(lines).endswith(refusal)


@pytest.mark.parametrize("member", MEMBERS)
def test_cpp_refuses_a_damaged_member(site, cpu_artifact, tmp_path, member):
    path = damaged(cpu_artifact, tmp_path / "m.tvmp", member)
    assert f"{member} does not match its checksum" in example(site, path, exits=2)


@pytest.mark.parametrize("length", [0, 10, 5000, -1])
def test_cpp_refuses_a_truncated_artifact(site, cpu_artifact, tmp_path, length):
    (path := tmp_path / "m.tvmp").write_bytes(cpu_artifact.read_bytes()[:length])
    assert "is damaged" in example(site, path, exits=2)


def test_a_large_cuda_library_is_compressed_and_cpp_reads_such_members(
    site, cuda_artifact, cuda_bundle, tmp_path
):
    artifact = read_artifact(cuda_artifact)
    large = memoryview(bytes(artifact.library) + bytes(2**20))
    write_artifact(dataclasses.replace(artifact, library=large), path := tmp_path / "large.tvmp")
    assert path.stat().st_size < cuda_artifact.stat().st_size
    assert read_artifact(path).library == large
    command = [path, "--input", site / "x.npy", "--output", tmp_path / "y.npy", "--runs", 0]
    execute(cuda_bundle / "build/example", *command, env=emulator_environment(EmulatedGpu()))
    assert_close({"y": np.load(tmp_path / "y.npy")}, expected())


def test_cpp_never_misreads_a_damaged_header(site, tmp_path):
    original, path, y = site / "service/model.tvmp", tmp_path / "m.tvmp", tmp_path / "y.npy"
    command = [site / "service/build/example", path, "--input", site / "x.npy", "--output", y]
    codes = set()
    for offset in structure_offsets(original)[::5]:
        content = bytearray(original.read_bytes())
        content[offset] ^= 0x81
        path.write_bytes(content)
        code = subprocess.run([*command, "--runs", "0"], capture_output=True).returncode
        assert code == 2 or y.read_bytes() == (site / "y.npy").read_bytes()
        codes.add(code)
        y.unlink(missing_ok=True)
    assert codes == {0, 2}


@pytest.mark.parametrize(
    ("edit", "code", "complaint"),
    [
        (lambda m: m.update(format_version=3), 2, "format version 3"),
        (lambda m: m["versions"].update({"apache-tvm": "0.270"}), 2, "tvm-pipeline rebuild"),
        (lambda m: m["target"].update(machine="s390x"), 3, "built for s390x"),
        (lambda m: m["target"].update(cpu_features=["avx9000"]), 3, "lacks avx9000"),
        (lambda m: m["weights"][0].update(offset=1 << 40), 2, "outside weights.bin"),
        (lambda m: m["sha256"].pop("weights.bin"), 2, "is damaged"),
        (lambda m: m.pop("inputs"), 2, "is damaged"),
    ],
)
def test_cpp_refuses_another_release_s_or_machine_s_artifact(
    site, cpu_artifact, tmp_path, edit, code, complaint
):
    assert complaint in example(site, repacked(cpu_artifact, tmp_path / "m.tvmp", edit), exits=code)


def test_cpp_runs_a_repacked_artifact_with_new_keys(site, cpu_artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)  # Laid out as one of over 4 GB is.
    path = repacked(cpu_artifact, tmp_path / "m.tvmp", lambda m: m.update(later=float("inf")))
    example(site, path, "--input", site / "x.npy", "--output", tmp_path / "y.npy")
    assert_close({"y": np.load(tmp_path / "y.npy")}, expected())


@pytest.mark.parametrize("x", [X.astype("d"), X[0], X[:, :, :5]])
def test_both_programs_refuse_inputs_that_do_not_fit(site, tmp_path, x):
    np.save(path := tmp_path / "x.npy", x)
    assert "does not fit" in example(site, site / "model.tvmp", "--input", path, exits=2)
    np.save(path, x.astype("i"))
    log = execute(site / "env/bin/python", site / "service/run.py", "--inputs", path, exits=2)
    assert log.startswith('error: input "x" has dtype int32')


def test_a_bundle_replaces_only_an_earlier_bundle(cpu_artifact, cuda_artifact, tmp_path):
    (own := tmp_path / "run.py").write_text("mine")
    assert (
        "would be replaced" in tvm_pipeline("bundle", cpu_artifact, "-o", tmp_path, exits=2).stderr
    )
    own = own.rename(tmp_path / "mine.py")
    for artifact in (cpu_artifact, cuda_artifact):
        pipeline.bundle(artifact, tmp_path)
    assert pipeline.load(tmp_path / "model.tvmp").target.startswith("cuda")
    assert (own.read_text(), list(tmp_path.glob(".*"))) == ("mine", [])
    with pytest.raises(pipeline.UsageError, match="would destroy"):
        pipeline.bundle(tmp_path / "model.tvmp", tmp_path)


def test_an_artifact_for_another_platform_is_not_bundled(cpu_artifact, tmp_path):
    path = repacked(
        cpu_artifact, tmp_path / "m.tvmp", lambda m: m["target"].update(machine="s390x")
    )
    with pytest.raises(pipeline.DeviceError, match="built for s390x"):
        pipeline.bundle(path, tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_cpp_keeps_copies_grows_and_resets_states(site, tmp_path, device):
    models = stateful.tiny_decoder, stateful.swapping_model
    paths = [stateful.saved_build(model, target_for(device), tmp_path) for model in models]
    program = linked(site, (PROGRAMS / "states.cc").read_text(), tmp_path / "states")
    lines = execute(program, *paths, env=environment_for(device)).splitlines()
    source = np.array([[1, 2, 3], [4, 5, 6]])
    expected = [
        stateful.decoder_logits(source, [[7, 8], [3, 3]]),
        stateful.decoder_logits(source[[1, 0, 1]], [[3, 3, 2, 0], [7, 8, 9, 1], [3, 3, 4, 4]]),
        stateful.decoder_logits(source, [[7, 8, 5], [3, 3, 6]]),
        *(np.array([row] * 2) for row in ([1, 2, 3], [9, 8, 7], [1, 2, 3])),
    ]
    for line, right in zip(lines, expected, strict=True):
        np.testing.assert_allclose(np.array(line.split(), "f"), right.ravel(), atol=1e-4)


def test_cpp_steps_a_language_model_past_its_first_capacity(site, tmp_path):
    chat_model().save(tmp_path / "m.tvmp")
    prompt = np.random.default_rng(0).integers(260, size=510).tolist()
    command = site / "service/build/step_tokens", tmp_path / "m.tvmp", 5
    expected = network.Reference().greedy(prompt, 5).argmax(1).tolist()
    assert [*map(int, execute(*command, *prompt, env={}).split())] == expected
    assert "do not fit the model's context" in execute(*command, *prompt, *prompt, exits=1, env={})
