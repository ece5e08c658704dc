"""The calls of NVIDIA's driver for contexts, streams, events and copies.

All are in CUDA 12.0. None touches the last error that CUDA's runtime library keeps for PyTorch.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache
from typing import Any

# CUDA's legacy default stream.
DEFAULT_STREAM = 0
TO_DEVICE, TO_HOST = "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2"
ON_DEVICE = "cuMemcpyDtoDAsync_v2"
_NON_BLOCKING, _DISABLE_TIMING = 1, 2

_NEW = POINTER(c_void_p)
# As in cuda.h. Each returns a status.
PARAMETERS: dict[str, list[Any]] = {
    "cuCtxGetCurrent": [_NEW],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [_NEW, c_int],
    "cuEventCreate": [_NEW, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuMemAllocHost_v2": [_NEW, c_size_t],
    "cuMemAlloc_v2": [_NEW, c_size_t],
    "cuMemFree_v2": [c_void_p],
    "cuMemFreeHost": [c_void_p],
    **{copy: [c_void_p, c_void_p, c_size_t, c_void_p] for copy in (TO_DEVICE, TO_HOST, ON_DEVICE)},
    "cuMemsetD8Async": [c_void_p, c_ubyte, c_size_t, c_void_p],
    "cuStreamCreate": [_NEW, c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
}


class CudaError(RuntimeError):
    """A call failed. The executor explains it, as it does TVM's errors."""


@cache
def _function(name: str) -> Any:
    function = ctypes.CDLL("libcuda.so.1")[name]
    function.argtypes = PARAMETERS[name]
    return function


def call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        _function("cuGetErrorString")(status, text := c_char_p())
        raise CudaError(f"CUDA's {name}: {text.value.decode() if text.value else status}")


def call_quietly(name: str, *arguments: object) -> bool:
    """Calls the driver without raising, for cleaning up.

    After a kernel's fault every call fails, and the first has said why.
    """
    return not _function(name)(*arguments)


def create(name: str, *arguments: object) -> int:
    handle = c_void_p()
    call(name, handle, *arguments)
    return handle.value or 0


@cache
def primary_context(index: int) -> int:
    """The one that PyTorch and the device layer use too. It is never released."""
    call("cuDeviceGet", device := c_int(), index)
    return create("cuDevicePrimaryCtxRetain", device)


class InContext:
    """Afterwards the thread has the context that it had before, even if that was none."""

    def __init__(self, context: int) -> None:
        self._context, self._before = context, c_void_p()

    def __enter__(self) -> None:
        call_quietly("cuCtxGetCurrent", self._before)
        if self._before.value != self._context:
            call_quietly("cuCtxSetCurrent", self._context)

    def __exit__(self, *_error: object) -> None:
        if self._before.value != self._context:
            call_quietly("cuCtxSetCurrent", self._before)


def new_stream() -> int:
    return create("cuStreamCreate", _NON_BLOCKING)


def new_event() -> int:
    return create("cuEventCreate", _DISABLE_TIMING)


def is_capturing(stream: int) -> bool:
    status = c_int()
    if stream != DEFAULT_STREAM:
        call("cuStreamIsCapturing", stream, status)
    return bool(status.value)
