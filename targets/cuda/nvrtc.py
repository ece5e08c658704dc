"""CUDA source to a fatbin, with NVIDIA's compiler libraries from pip. No toolkit is needed."""

import ctypes
import importlib.util
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pipeline.errors import InternalError, MachineError

_REINSTALL = "Reinstall the package with its dependencies: pip install --force-reinstall ."


@dataclass(frozen=True)
class KernelResources:
    registers: int
    spill_bytes: int


@dataclass(frozen=True)
class Fatbin:
    """`resources` has, for each kernel, the worst figures among the architectures."""

    image: bytes
    ptx: str
    resources: dict[str, KernelResources]


@dataclass(frozen=True)
class _Compiled:
    cubin: bytes
    ptx: bytes
    log: str


def cuda_file(pattern: str) -> Path:
    """A file from NVIDIA's CUDA 13 wheels, such as `lib/libnvrtc.so.13`."""
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        if found := sorted(Path(folder, "cu13").glob(pattern)):
            return found[0]
    raise MachineError(f"CUDA's {Path(pattern).name} is not installed.\n{_REINSTALL}")


@cache
def _nvrtc() -> ctypes.CDLL:
    # NVRTC opens its builtins by name, and the wheel's folder is not on the loader's path.
    ctypes.CDLL(str(cuda_file("lib/libnvrtc-builtins.so.13.*")))
    return ctypes.CDLL(str(cuda_file("lib/libnvrtc.so.13")))


def nvrtc_version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compile_fatbin(source: str, architectures: tuple[int, ...]) -> Fatbin:
    """A cubin for each architecture, and the first one's PTX for newer GPUs and the emulator."""
    _nvrtc()
    source = _without_unused_headers(source)
    with ThreadPoolExecutor() as pool:
        compiled = list(
            pool.map(lambda architecture: _compile(source, architecture), architectures)
        )
    resources: dict[str, KernelResources] = {}
    for result in compiled:
        for name, found in _parse_resources(result.log).items():
            known = resources.get(name, found)
            resources[name] = KernelResources(
                max(known.registers, found.registers), max(known.spill_bytes, found.spill_bytes)
            )
    ptx = compiled[0].ptx.rstrip(b"\0").decode()
    return Fatbin(_bundle(architectures, compiled), ptx, resources)


def _without_unused_headers(source: str) -> str:
    """TVM always includes CUDA's C++ library, which takes a second to parse, for eight typedefs."""
    preamble = re.search(r"#ifdef __CUDACC_RTC__.*?#include <cuda.h>\s*#endif", source, re.DOTALL)
    if not preamble or re.search(
        r"std::|#include <cuda/|__asm__", body := source[preamble.end() :]
    ):
        return source
    widths = {8: "char", 16: "short", 32: "int", 64: "long"}
    typedefs = (
        f"typedef signed {c} int{n}_t; typedef unsigned {c} uint{n}_t;" for n, c in widths.items()
    )
    return "\n".join([source[: preamble.start()], *typedefs, body])


def _compile(source: str, architecture: int) -> _Compiled:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    include = cuda_file("include/cuda_fp16.h").parent
    # No fast-math: it flushes subnormals and approximates division, exp and the like.
    options = [
        f"-arch=sm_{architecture}",
        f"-I{include}",
        f"-I{cuda_file('include/cccl')}",
        "-default-device",
        "--ptxas-options=-v",
    ]

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    try:
        encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            errors = [line for line in log.splitlines() if "error" in line] or [log]
            raise InternalError(f"NVRTC failed for sm_{architecture}:\n" + "\n".join(errors[:10]))
        return _Compiled(fetch("CUBIN"), fetch("PTX"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _parse_resources(log: str) -> dict[str, KernelResources]:
    report = (
        r"entry function '(\w+)'.*?(\d+) bytes spill stores, (\d+) bytes spill loads"
        r".*?Used (\d+) registers"
    )
    return {
        name: KernelResources(int(registers), int(stores) + int(loads))
        for name, stores, loads, registers in re.findall(report, log, re.DOTALL)
    }


def _bundle(architectures: tuple[int, ...], compiled: list[_Compiled]) -> bytes:
    library = ctypes.CDLL(str(cuda_file("lib/libnvfatbin.so.13")))
    handle, size = ctypes.c_void_p(), ctypes.c_size_t()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, f"nvFatbin{name}")(*arguments):
            raise InternalError(f"nvFatbin{name} failed with status {status}")

    def add(kind: str, code: bytes, architecture: int, *rest: bytes) -> None:
        call(
            f"Add{kind}",
            handle,
            code,
            ctypes.c_size_t(len(code)),
            b"%d" % architecture,
            b"kernels",
            *rest,
        )

    # Uncompressed, so that the emulator reads the very bytes that a GPU would load.
    options = (ctypes.c_char_p * 1)(b"-compress=false")
    call("Create", ctypes.byref(handle), options, ctypes.c_size_t(1))
    try:
        for architecture, result in zip(architectures, compiled, strict=True):
            add("Cubin", result.cubin, architecture)
        add("PTX", compiled[0].ptx, architectures[0], b"")
        call("Size", handle, ctypes.byref(size))
        image = ctypes.create_string_buffer(size.value)
        call("Get", handle, image)
        return image.raw
    finally:
        call("Destroy", ctypes.byref(handle))
