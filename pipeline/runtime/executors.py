"""Run an artifact's library on TVM's virtual machine, on the CPU or on a GPU."""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import numpy as np
import tvm_ffi

from pipeline.errors import (
    CHECK_END,
    CHECK_START,
    DeviceError,
    DeviceMemoryError,
    EmulatorError,
    InputError,
    InternalError,
    MachineError,
    PipelineError,
)
from pipeline.runtime.artifact import Artifact
from pipeline.runtime.gpus import DRIVER_REMEDY, Gpu, current_context_kept
from pipeline.runtime.libraries import load_model_library, load_tvm_runtime

# DLPack's device types, and TVM's allocators.
_CPU, _CUDA = 1, 2
_EXACT, _POOLED = 1, 2
# TVM's pool keeps freed buffers by size, so ever-changing shapes would grow it without end.
_SHAPES_KEPT = 16
# What TVM's C++ exceptions become.
_NATIVE_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, MemoryError)


@dataclass
class _Context:
    """What one call at a time uses: a virtual machine, and buffers for the inputs."""

    machine: tvm_ffi.Module
    main: tvm_ffi.Function
    inputs: dict[int, tvm_ffi.Tensor] = field(default_factory=dict)


def _release(contexts: deque[_Context], release_unused: Callable[[], None]) -> None:
    """A virtual machine holds its last results, so it must go before the pool is emptied."""
    contexts.clear()
    release_unused()


class _MachineExecutor:
    device: str

    def __init__(self, artifact: Artifact, device_type: int, index: int, pooled: bool) -> None:
        load_tvm_runtime(cuda=device_type == _CUDA)
        self._library = load_model_library(artifact.library)
        self._tvm_device = tvm_ffi.device(device_type, index)
        allocator = _POOLED if pooled else _EXACT
        # The last device is the host, for shape arithmetic.
        self._devices = [_CUDA, index, allocator] * (device_type == _CUDA) + [_CPU, 0, _POOLED]
        self._empty, self._upload, self._download = (
            tvm_ffi.get_global_func(f"runtime.TVMTensor{name}")
            for name in ("AllocWithScope", "CopyFromBytes", "CopyToBytes")
        )
        self._release_unused = tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")
        self._idle: deque[_Context] = deque()
        weakref.finalize(self, _release, self._idle, self._release_unused).atexit = False
        self._shapes_seen: set[tuple[tuple[int, ...], ...]] = set()
        self._weights: list[tvm_ffi.Tensor] = []

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        """An output goes into its entry of `out` if that has the right shape, else a new array."""
        with self._explained(), self._on_device():
            try:
                context = self._idle.pop()
            except IndexError:
                context = self._new_context()
            self._limit_pool(inputs)
            staged = [self._staged(context, index, array) for index, array in enumerate(inputs)]
            results = context.main(*staged, *self._weights)
            results = results if len(out) > 1 else [results]
            arrays = [
                self._fetched(result, given) for result, given in zip(results, out, strict=True)
            ]
            self._idle.append(context)
            return arrays

    def instrument(self, callback: tvm_ffi.Function) -> None:
        """Have `callback` called around each step of later runs, if they come one at a time."""
        with self._explained(), self._on_device():
            context = self._idle.pop() if self._idle else self._new_context()
            context.machine["set_instrument"](callback)
            self._idle.append(context)

    def _on_device(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _explain(self, message: str) -> PipelineError:
        if "bad_alloc" in message:
            return MachineError("this machine is out of memory.\nUse a smaller batch.")
        if "ErrorContext" in message:  # The virtual machine's own check of a dynamic shape.
            return InputError(
                f"the inputs' shapes do not suit the model: {message}\nCheck their sizes."
            )
        return InternalError(f"the model failed while running on {self.device}: {message}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _NATIVE_ERRORS as error:
            # After a failed launch, TVM appends the module's whole source.
            _, is_check, complaint = str(error).partition(CHECK_START)
            if is_check:
                raise InputError(
                    f"the inputs do not suit {complaint.rpartition(CHECK_END)[0]}.\n"
                    "Check their sizes and values."
                ) from error
            raise self._explain(str(error).split("\n//")[0].strip()) from error

    def _new_context(self) -> _Context:
        machine = self._library.module["vm_load_executable"]()
        machine["vm_initialization"](*self._devices)
        return _Context(machine, machine["main"])

    def _limit_pool(self, inputs: Sequence[np.ndarray]) -> None:
        self._shapes_seen.add(tuple(array.shape for array in inputs))
        if len(self._shapes_seen) > _SHAPES_KEPT:
            self._shapes_seen.clear()
            self._release_unused()

    def _copied(self, array: np.ndarray, tensor: tvm_ffi.Tensor | None = None) -> tvm_ffi.Tensor:
        if tensor is None or tuple(tensor.shape) != array.shape:
            dtype = tvm_ffi.dtype(array.dtype.name)
            tensor = self._empty(tvm_ffi.Shape(array.shape), dtype, self._tvm_device, None)
        if array.size:
            self._upload(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return tensor

    def _staged(self, context: _Context, index: int, array: np.ndarray) -> tvm_ffi.Tensor:
        context.inputs[index] = self._copied(array, context.inputs.get(index))
        return context.inputs[index]

    def _fetched(self, result: tvm_ffi.Tensor, array: np.ndarray | None) -> np.ndarray:
        """Always a copy: a result may be a view of an input, a weight or another result."""
        if array is None or array.shape != tuple(result.shape):
            array = np.empty(result.shape, str(result.dtype))
        if array.size:
            self._download(result, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return array


def _weight_arrays(artifact: Artifact) -> Iterator[np.ndarray]:
    for weight in artifact.manifest.weights:
        count = math.prod(weight.shape)
        yield np.frombuffer(artifact.weights, weight.dtype, count, weight.offset).reshape(
            weight.shape
        )


class CpuExecutor(_MachineExecutor):
    device = "cpu"

    def __init__(self, artifact: Artifact, threads: int) -> None:
        super().__init__(artifact, _CPU, 0, pooled=True)
        self._weights = [
            tvm_ffi.from_dlpack(w, require_alignment=64) for w in _weight_arrays(artifact)
        ]
        symbols = self._library.symbols
        symbols.tvmp_pool_create.restype = ctypes.c_void_p
        self._pool = ctypes.c_void_p(symbols.tvmp_pool_create(threads))
        weakref.finalize(self, symbols.tvmp_pool_destroy, self._pool).atexit = False

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        self._library.symbols.tvmp_pool_use(self._pool)
        try:
            yield
        finally:
            self._library.symbols.tvmp_pool_use(None)


class GpuExecutor(_MachineExecutor):
    """Weights go up once; the buffers of inputs and activations are reused from call to call.

    Without `pooled`, every buffer is allocated at its exact size, so that a checker sees overruns.
    """

    def __init__(self, artifact: Artifact, gpu: Gpu, pooled: bool = True) -> None:
        self.device, self._gpu = gpu.device, gpu
        with self._explained(), self._on_device():
            super().__init__(artifact, _CUDA, gpu.index, pooled)
            self._weights = [self._copied(array) for array in _weight_arrays(artifact)]

    def _on_device(self) -> AbstractContextManager[None]:
        return current_context_kept()

    def _explain(self, message: str) -> PipelineError:
        gpu, words = self._gpu, message.lower().replace("_", " ")
        where = f"cuda:{gpu.index} ({gpu.name})"
        if "PTX emulator: " in message:
            return EmulatorError(
                "on the emulator: " + message.split("PTX emulator: ")[1].split("\n grid=")[0]
            )
        if "out of memory" in words:
            return DeviceMemoryError(
                f"{where} is out of memory; it has {gpu.memory_bytes / 2**30:.1f} GiB in all.\n"
                "Use a smaller batch, stop other programs on it, or choose another with --device."
            )
        if "insufficient" in words or "unsupported ptx version" in words:
            return DeviceError(f"the NVIDIA driver is too old for this model.\n{DRIVER_REMEDY}")
        if (
            "no binary for gpu" in words
            or "no kernel image" in words
            or "jit compiler not found" in words
        ):
            return DeviceError(
                f"the model has no code for {where}.\n"
                f"Compile it with --target cuda:sm_{gpu.architecture}."
            )
        if "cuda" in words and "ErrorContext" not in message:
            return DeviceError(
                f"{where} failed: {message}\nCheck the GPU with nvidia-smi, and the model with "
                "`tvm-pipeline verify --device emulator:checked`."
            )
        return super()._explain(message)
