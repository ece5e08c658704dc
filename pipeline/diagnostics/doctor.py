"""What this machine has and lacks, each with its remedy."""

import importlib.metadata
import platform
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from frontends.frameworks import EXTRAS, upgrade_for
from pipeline.errors import MachineError, PipelineError
from pipeline.runtime.gpus import DRIVER_REMEDY, Driver, query_driver
from pipeline.runtime.host import cpu_features, default_threads
from targets.cpu.spec import local_cpu
from targets.cuda.compiler.nvrtc import nvrtc_version
from targets.cuda.compiler.toolkit import cuda_12_assembler
from targets.cuda.emulator.native_code import emulator_compiler
from targets.cuda.spec import OLDEST_ARCHITECTURE
from targets.link.toolchain import OLDEST_GLIBC, cache_folder, run_tool, zig, zig_version

_FFI_VERSION = "0.1.14.post1"


@dataclass(frozen=True)
class Finding:
    """What is `missing` stops builds. What is `absent` is optional."""

    name: str
    status: Literal["ok", "absent", "missing"]
    detail: str
    remedy: str | None = None


def examine_machine() -> list[Finding]:
    driver = query_driver()
    return [
        Finding("Python", "ok", f"{platform.python_version()} on {platform.machine()}"),
        _required("CPU", lambda: f"{local_cpu(cpu_features()).name}, {default_threads()} threads"),
        _required("C++ compiler", _compiler),
        _required("packages", _packages),
        _required("NVRTC", nvrtc_version),
        _assembler(),
        _required("cache", _cache),
        _driver(driver),
        *_gpus(driver),
        *(_extra(name, packages) for name, packages in EXTRAS.items()),
    ]


def _required(name: str, examine: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", examine())
    except PipelineError as error:
        detail, _, remedy = str(error).partition("\n")
        return Finding(name, "missing", detail, remedy)


def _compiler() -> str:
    """zig builds the libraries. The emulator prefers the system's compiler."""
    found = f"zig {zig_version()}, for glibc {OLDEST_GLIBC} and later"
    if (command := emulator_compiler()) == zig("c++"):
        return found
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "probe.cc")).write_text("#include <string_view>\n")
        try:
            run_tool([*command, "-std=c++17", "-shared", source, "-o", Path(folder, "probe.so")])
        except PipelineError as error:
            raise MachineError(
                f"{command[0]} cannot build a C++17 library, as the emulator is.\n"
                "Install one that can (`apt install g++`), or set CXX to its command."
            ) from error
    return f"{found}; {command[0]} for the emulator"


def _version(package: str) -> str | None:
    # TensorFlow and onnxruntime each come under several names.
    for name in (package, f"{package}-cpu", f"{package}-gpu"):
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def _packages() -> str:
    versions = {
        name: _version(name) for name in ("apache-tvm", "apache-tvm-ffi", "onnx", "onnxruntime")
    }
    if lacking := [name for name, version in versions.items() if version is None]:
        raise MachineError(
            f"{', '.join(lacking)} not installed.\nRun `pip install .` in the checkout."
        )
    if versions["apache-tvm-ffi"] != _FFI_VERSION:
        raise MachineError(
            f"apache-tvm-ffi is {versions['apache-tvm-ffi']}, which crashes TVM 0.27.\n"
            f"Run `pip install apache-tvm-ffi=={_FFI_VERSION}`."
        )
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _assembler() -> Finding:
    if assembler := cuda_12_assembler():
        return Finding("ptxas", "ok", f"{assembler.version}, so builds run from driver 525 on")
    remedy = 'Run `pip install "nvidia-cuda-nvcc-cu12==12.9.*" "nvidia-nvfatbin-cu12==12.9.*"`.'
    return Finding("ptxas", "absent", "not CUDA 12.9's, so builds need driver 580", remedy)


def _cache() -> str:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MachineError(
            f"cannot write to {folder}: {error.strerror}.\n"
            "Set TVM_PIPELINE_CACHE to another folder."
        ) from error
    return str(folder)


def _driver(driver: Driver) -> Finding:
    remedy = f"{DRIVER_REMEDY} Only running on a GPU needs it."
    if driver.version is None:
        return Finding("NVIDIA driver", "absent", "not installed", remedy)
    if driver.is_too_old:
        return Finding(
            "NVIDIA driver", "absent", f"too old: CUDA {driver.cuda_version}, not 12.0", remedy
        )
    return Finding("NVIDIA driver", "ok", f"CUDA {driver.cuda_version}")


def _gpus(driver: Driver) -> list[Finding]:
    findings = []
    for gpu in driver.gpus:
        memory = f"{gpu.memory_bytes / 2**30:.0f} GiB"
        detail = f"cuda:{gpu.index} {gpu.name}, sm_{gpu.architecture}, {memory}"
        if gpu.architecture >= OLDEST_ARCHITECTURE:
            findings.append(Finding("GPU", "ok", detail))
        else:
            findings.append(
                Finding(
                    "GPU",
                    "absent",
                    detail,
                    f"CUDA 13 needs sm_{OLDEST_ARCHITECTURE} or later. Use --target cpu.",
                )
            )
    remedy = (
        "CUDA builds are verified on the emulator. In a container, pass the GPU in (--gpus all)."
    )
    return findings or [Finding("GPU", "absent", str(driver.problem), remedy)]


def _extra(name: str, packages: tuple[str, ...]) -> Finding:
    versions = {package: _version(package) for package in packages}
    if lacking := [package for package, version in versions.items() if version is None]:
        remedy = f'To compile such models, run `pip install ".[{name}]"` in the checkout.'
        return Finding(name, "absent", f"{' and '.join(lacking)} not installed", remedy)
    for package, version in versions.items():
        if version and (upgrade := upgrade_for(package, version)):
            return Finding(name, "absent", f"{package} {version} is too old", upgrade)
    return Finding(name, "ok", ", ".join(f"{package} {v}" for package, v in versions.items()))
