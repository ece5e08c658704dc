"""Compile the emulator's C++: the driver, and each translated kernel."""

import platform
import re
from functools import cache
from pathlib import Path

from targets.toolchain import compile_cached

_NATIVE = Path(__file__).with_name("native")


@cache
def _native_sources() -> tuple[str, ...]:
    return tuple(path.read_text() for path in sorted(_NATIVE.iterdir()))


@cache
def _processor_flags() -> str:
    """Part of the cache key for `-march=native` code, since machines may share a cache."""
    found = re.search(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[0] if found else ""


def build_driver() -> list[Path]:
    """The stand-ins for `libcuda.so.1` and `libcudart.so.13`.

    All the code is in the second, because TVM asks for its symbols under that version name.
    """
    flags = ["-shared", "-O2", "-pthread", "-fno-semantic-interposition", f"-I{_NATIVE}"]
    runtime = compile_cached(
        "libcudart.so.13",
        '#include "driver.cc"\n',
        [*flags, "-Wl,-soname,libcudart.so.13,--default-symver", "-ldl"],
        _native_sources(),
    )
    needs_runtime = ["-shared", "-Wl,-soname,libcuda.so.1,--no-as-needed", "-xnone", str(runtime)]
    return [compile_cached("libcuda.so.1", "", needs_runtime), runtime]


def build_kernel(source: str, checked: bool, driver: Path) -> Path:
    # Each PTX instruction must round by itself, so the compiler may not contract any.
    flags = [
        "-shared",
        "-O1",
        "-w",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-fno-plt",
    ]
    if platform.machine() == "x86_64":
        flags.append("-march=native")  # For fused multiply-add, which aarch64 always has.
    flags += [f"-I{_NATIVE}", f"-DEMULATOR_CHECKED={checked:d}", "-xnone", str(driver)]
    return compile_cached("kernel.so", source, flags, (*_native_sources(), _processor_flags()))
