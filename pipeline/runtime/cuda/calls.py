"""The calls of CUDA's runtime library that TVM does not offer: streams, events, graphs, copies."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

# CUDA's legacy default stream.
DEFAULT_STREAM = 0
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
_NON_BLOCKING, _DISABLE_TIMING, _RELAXED_CAPTURE = 1, 2, 2

_NEW = POINTER(c_void_p)
# As in cuda_runtime_api.h. Each returns a status.
PARAMETERS: dict[str, list[Any]] = {
    "cudaEventCreateWithFlags": [_NEW, c_uint],
    "cudaEventDestroy": [c_void_p],
    "cudaEventRecord": [c_void_p, c_void_p],
    "cudaEventSynchronize": [c_void_p],
    "cudaFreeHost": [c_void_p],
    "cudaGetLastError": [],
    "cudaGraphDestroy": [c_void_p],
    "cudaGraphExecDestroy": [c_void_p],
    "cudaGraphInstantiate": [_NEW, c_void_p, c_ulonglong],
    "cudaGraphLaunch": [c_void_p, c_void_p],
    "cudaMallocHost": [_NEW, c_size_t],
    "cudaMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_int, c_void_p],
    "cudaSetDevice": [c_int],
    "cudaStreamBeginCapture": [c_void_p, c_int],
    "cudaStreamCreateWithFlags": [_NEW, c_uint],
    "cudaStreamDestroy": [c_void_p],
    "cudaStreamEndCapture": [c_void_p, _NEW],
    "cudaStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cudaStreamSynchronize": [c_void_p],
    "cudaStreamWaitEvent": [c_void_p, c_void_p, c_uint],
}


class CudaError(RuntimeError):
    """A call failed. The executor explains it, as it does TVM's errors."""


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcudart.so.13")  # TVM's runtime has loaded it.
    for name, parameters in PARAMETERS.items():
        getattr(library, name).argtypes = parameters
    library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        forget_last_error()
        raise CudaError(f"{name}: {_library().cudaGetErrorString(status).decode()}")


def call_quietly(name: str, *arguments: object) -> None:
    """For cleaning up. After a kernel's fault every call fails, and the first has said why."""
    with suppress(CudaError):
        call(name, *arguments)


def forget_last_error() -> None:
    """PyTorch may share this library, and would take the error for its own next launch's."""
    _library().cudaGetLastError()


def create(name: str, *arguments: object) -> int:
    handle = c_void_p()
    call(name, handle, *arguments)
    return handle.value or 0


def new_stream() -> int:
    return create("cudaStreamCreateWithFlags", _NON_BLOCKING)


def new_event() -> int:
    return create("cudaEventCreateWithFlags", _DISABLE_TIMING)


def is_capturing(stream: int) -> bool:
    status = c_int()
    if stream != DEFAULT_STREAM:
        call("cudaStreamIsCapturing", stream, status)
    return bool(status.value)


def capture(stream: int, launch: Callable[[], None]) -> int:
    """An executable graph of what `launch` puts in the stream. None of it runs now."""
    # Only launches are made, so no unsafe call needs catching. The stricter modes would fail
    # whatever frees memory meanwhile, and Python's collector can do that at any time.
    call("cudaStreamBeginCapture", stream, _RELAXED_CAPTURE)
    graph = c_void_p()
    try:
        try:
            launch()
        finally:
            call("cudaStreamEndCapture", stream, graph)
        return create("cudaGraphInstantiate", graph, 0)
    finally:
        if graph:
            call_quietly("cudaGraphDestroy", graph)
