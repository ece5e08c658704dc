"""CUDA source to a fatbin, with NVIDIA's compilers from pip. No toolkit is needed."""

import contextlib
import ctypes
import re
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pipeline.errors import InternalError
from targets.cuda.compiler.cubins import KernelResources, read_resources
from targets.cuda.compiler.toolkit import Assembler, cuda_12_assembler, cuda_file
from targets.cuda.spec import SPECIFIC_ARCHITECTURES


@dataclass(frozen=True)
class Fatbin:
    """`resources` has, for each kernel, the worst figures among the architectures.

    `assembler` is the release of CUDA that made the cubins, such as 12.9.
    """

    image: bytes
    ptx: str
    resources: dict[str, KernelResources]
    assembler: str


@dataclass(frozen=True)
class _Compiled:
    cubin: bytes
    ptx: str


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
    assembler = cuda_12_assembler(architectures)
    suffix = "a" if architectures in SPECIFIC_ARCHITECTURES else ""
    names, compiled = [f"{architecture}{suffix}" for architecture in architectures], None
    if assembler:
        compiled = _assembled(_compile(source, f"compute_{names[0]}").ptx, names, assembler)
    if assembler and compiled:
        version, library = assembler.version, assembler.fatbin_library
    else:
        with ThreadPoolExecutor() as pool:
            compiled = list(pool.map(lambda name: _compile(source, f"sm_{name}"), names))
        version, library = nvrtc_version(), cuda_file("lib/libnvfatbin.so.13")
    resources: dict[str, KernelResources] = {}
    for result in compiled:
        for name, found in read_resources(result.cubin, result.ptx).items():
            known = resources.get(name, found)
            resources[name] = KernelResources(
                max(known.registers, found.registers), max(known.spill_bytes, found.spill_bytes)
            )
    return Fatbin(_bundle(library, names, compiled), compiled[0].ptx, resources, version)


def _assembled(ptx: str, names: Sequence[str], assembler: Assembler) -> list[_Compiled] | None:
    """Under the oldest version of PTX that will do. None if even the assembler's own is too old."""
    with tempfile.TemporaryDirectory(prefix="tvm-pipeline-") as folder:
        source = Path(folder, "kernels.ptx")

        def assemble(name: str) -> _Compiled:
            cubin = Path(folder, f"{name}.cubin")
            command: list[str | Path] = [assembler.program, f"-arch=sm_{name}", source, "-o", cubin]
            subprocess.run(command, capture_output=True, check=True)
            return _Compiled(cubin.read_bytes(), source.read_text())

        # NVRTC has no option for the version, and always declares its own.
        before, directive, rest = ptx.partition("\n.version ")
        for version in assembler.ptx_versions:
            source.write_text(before + directive + version + rest[rest.index("\n") :])
            with contextlib.suppress(subprocess.CalledProcessError), ThreadPoolExecutor() as pool:
                return list(pool.map(assemble, names))
    return None


def _stand_in_headers(source: str) -> dict[str, str]:
    """TVM always includes CUDA's C++ library. Source that does not use it gets a short stand-in."""
    _, _, kernels = source.partition("#include <cuda.h>")
    if "std::" in kernels or "#include <cuda/" in kernels:
        return {}
    text = Path(__file__).with_name("type_traits.h").read_text()
    return {"cuda/std/cstdint": text, "cuda/std/type_traits": ""}


def _strings(texts: Collection[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _compile(source: str, architecture: str) -> _Compiled:
    """For a virtual architecture, such as compute_80, the cubin is empty."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    include = cuda_file("include/cuda_fp16.h").parent
    # No fast-math: it flushes subnormals and approximates division, exp and the like.
    options = [
        f"-arch={architecture}",
        f"-I{include}",
        f"-I{cuda_file('include/cccl')}",
        "--ptxas-options=--fmad=false",  # See `_with_fixed_rounding`.
        "-default-device",
        # The cache is the driver's, so NVRTC would initialise CUDA to reach it.
        "--no-cache",
    ]

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    headers = _stand_in_headers(source)
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"kernels.cu",
        len(headers), _strings(headers.values()), _strings(headers.keys()),
    )  # fmt: skip
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            errors = [line for line in log.splitlines() if "error" in line] or [log]
            raise InternalError(f"NVRTC failed for {architecture}:\n" + "\n".join(errors[:10]))
        return _Compiled(fetch("CUBIN"), _with_fixed_rounding(fetch("PTX").rstrip(b"\0").decode()))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _with_fixed_rounding(ptx: str) -> str:
    """Only the multiply-adds that NVRTC has fused stay fused, so a GPU rounds as the emulator does.

    An assembler, or a driver, may fuse any other product that does not name its rounding.
    """
    return re.sub(r"\bmul(?=\.f(16|32|64))", "mul.rn", ptx)


def _bundle(path: Path, names: Sequence[str], compiled: Sequence[_Compiled]) -> bytes:
    library = ctypes.CDLL(str(path))
    handle, size = ctypes.c_void_p(), ctypes.c_size_t()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, f"nvFatbin{name}")(*arguments):
            raise InternalError(f"nvFatbin{name} failed with status {status}")

    def add(kind: str, code: bytes, name: str, *rest: bytes) -> None:
        length = ctypes.c_size_t(len(code))
        call(f"Add{kind}", handle, code, length, name.encode(), b"kernels", *rest)

    # Uncompressed, so that the emulator reads the very bytes that a GPU would load.
    options = (ctypes.c_char_p * 1)(b"-compress=false")
    call("Create", ctypes.byref(handle), options, ctypes.c_size_t(1))
    try:
        for name, result in zip(names, compiled, strict=True):
            add("Cubin", result.cubin, name)
        add("PTX", compiled[0].ptx.encode() + b"\0", names[0], b"")
        call("Size", handle, ctypes.byref(size))
        image = ctypes.create_string_buffer(size.value)
        call("Get", handle, image)
        return image.raw
    finally:
        call("Destroy", ctypes.byref(handle))
