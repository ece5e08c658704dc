"""Ask the NVIDIA driver what GPUs there are, and whether one can run an artifact."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from pipeline.errors import DeviceError
from pipeline.runtime.manifest import TargetInfo

# CUDA 13.0, which came with driver 580.
OLDEST_DRIVER = 13000
DRIVER_REMEDY = "Install NVIDIA driver 580 or later."

_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76
_EMULATOR_NAME = "PTX emulator"
_NO_DEVICE = 100


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    architecture: int
    multiprocessors: int
    memory_bytes: int

    @property
    def is_emulated(self) -> bool:
        return self.name == _EMULATOR_NAME

    @property
    def device(self) -> str:
        return "emulator" if self.is_emulated else f"cuda:{self.index}"


@dataclass(frozen=True)
class Driver:
    """`version` is the CUDA version, such as 13000, or None. `problem` says why there is no GPU."""

    version: int | None
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None

    @property
    def cuda_version(self) -> str:
        return f"{self.version // 1000}.{self.version % 1000 // 10}" if self.version else "none"

    @property
    def is_too_old(self) -> bool:
        return self.version is not None and self.version < OLDEST_DRIVER


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if not hasattr(_library(), name):
        raise DeviceError(
            f"the libcuda.so.1 in this process lacks {name}, so it is no working driver "
            "(under the emulator, do not import a CUDA build of PyTorch: it displaces the stand-in)"
        )
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        reason = (text.value or b"error %d" % status).decode()
        if status == _NO_DEVICE:
            reason += " (is CUDA_VISIBLE_DEVICES hiding it?)"
        raise DeviceError(f"the NVIDIA driver reports: {reason}")


def _ask(name: str, *arguments: object, kind: type = ctypes.c_int) -> int:
    answer = kind()
    _call(name, ctypes.byref(answer), *arguments)
    return int(answer.value or 0)


def query_driver() -> Driver:
    """Creates no context, so it takes none of any GPU's memory."""
    try:
        _library()
    except OSError:
        return Driver(None, problem="no NVIDIA driver is installed")
    version = None
    try:
        version = _ask("cuDriverGetVersion")
        _call("cuInit", 0)
        gpus = tuple(map(_describe, range(_ask("cuDeviceGetCount"))))
    except DeviceError as error:
        return Driver(version, problem=str(error))
    return Driver(version, gpus, None if gpus else "the NVIDIA driver finds no GPU")


def _describe(index: int) -> Gpu:
    handle, name = _ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), handle)
    major, minor, multiprocessors = (
        _ask("cuDeviceGetAttribute", attribute, handle)
        for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS)
    )
    memory = _ask("cuDeviceTotalMem_v2", handle, kind=ctypes.c_size_t)
    return Gpu(index, name.value.decode(), 10 * major + minor, multiprocessors, memory)


def choose_gpu(driver: Driver, target: TargetInfo, index: int | None) -> Gpu:
    """The GPU with this index, or else the first that can run the target's code."""
    if not driver.gpus:
        raise DeviceError(
            f"the model is built for CUDA, but {driver.problem}.\n"
            "Run it on a machine with a GPU, compile it with --target cpu, "
            'or check it slowly with --device emulator (device="emulator").'
        )
    if driver.is_too_old:
        raise DeviceError(
            f"the NVIDIA driver is too old: it supports CUDA {driver.cuda_version}, and the model "
            f"needs 13.0.\n{DRIVER_REMEDY}"
        )
    if index is not None and index >= len(driver.gpus):
        present = ", ".join(f"cuda:{gpu.index} ({gpu.name})" for gpu in driver.gpus)
        raise DeviceError(f"there is no cuda:{index}.\nChoose from {present}.")
    candidates = driver.gpus if index is None else driver.gpus[index : index + 1]
    # The driver compiles the oldest architecture's PTX for any later GPU that has no cubin.
    for gpu in candidates:
        if gpu.architecture >= min(target.architectures):
            return gpu
    gpu = candidates[0]
    raise DeviceError(
        f"the model is built for {target.name}, which cuda:{gpu.index} ({gpu.name}, "
        f"sm_{gpu.architecture}) is too old to run.\n"
        f"Compile it with --target cuda:sm_{gpu.architecture}."
    )


@contextmanager
def current_context_kept() -> Iterator[None]:
    """TVM makes its GPU the thread's current one. The caller may be using another."""
    context = _ask("cuCtxGetCurrent", kind=ctypes.c_void_p)
    try:
        yield
    finally:
        if context:
            _library().cuCtxSetCurrent(ctypes.c_void_p(context))
