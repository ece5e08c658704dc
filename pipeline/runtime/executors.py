"""Run an artifact's library on TVM's virtual machine, on the CPU or on a GPU."""

import bisect
import ctypes
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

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
# Vector kernels assume that every tensor starts on this boundary.
_ALIGNMENT = 64
# Below this, copying an input costs less than wrapping it.
_BORROWED_BYTES = 4096
# What TVM's C++ exceptions become.
_NATIVE_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, MemoryError)


@dataclass
class _Context:
    """What one call at a time uses: a virtual machine, and buffers for the inputs."""

    machine: tvm_ffi.Module
    main: tvm_ffi.Function
    inputs: dict[int, tvm_ffi.Tensor] = field(default_factory=dict)
    # On the CPU, the same buffers as numpy sees them.
    views: dict[int, np.ndarray] = field(default_factory=dict)


def _release(contexts: deque[_Context], release_unused: Callable[[], None]) -> None:
    """A virtual machine holds its last results, so it must go before the pool is emptied."""
    contexts.clear()
    release_unused()


def _span(tensor: tvm_ffi.Tensor) -> range:
    start = tensor.data_ptr()
    return range(start, start + tensor.numel() * tensor.dtype.itemsize)


class _MachineExecutor:
    device: str

    def __init__(self, artifact: Artifact, device_type: int, index: int, pooled: bool) -> None:
        load_tvm_runtime(cuda=device_type == _CUDA)
        self._library = load_model_library(artifact.library)
        self._library_bytes = len(artifact.library)
        self._has_one_output = len(artifact.manifest.outputs) == 1
        self._tvm_device = tvm_ffi.device(device_type, index)
        allocator = _POOLED if pooled else _EXACT
        # The last device is the host, for shape arithmetic.
        self._devices = [_CUDA, index, allocator] * (device_type == _CUDA) + [_CPU, 0, _POOLED]
        self._allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
        self._release_unused = tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")
        self._idle: deque[_Context] = deque()
        weakref.finalize(self, _release, self._idle, self._release_unused).atexit = False
        self._shapes_seen: set[tuple[tuple[int, ...], ...]] = set()
        self._weights: list[tvm_ffi.Tensor] = []

    def instrument(self, callback: tvm_ffi.Function) -> None:
        """Have `callback` called around each step of later runs, if they come one at a time."""
        with self._on_device():
            context = self._idle.pop() if self._idle else self._new_context()
            context.machine["set_instrument"](callback)
            self._idle.append(context)

    def _explain(self, message: str) -> PipelineError:
        if "bad_alloc" in message:
            return MachineError("this machine is out of memory.\nUse a smaller batch.")
        if "ErrorContext" in message:  # The virtual machine's own check of a dynamic shape.
            return InputError(
                f"the inputs' shapes do not suit the model: {message}\nCheck their sizes."
            )
        return InternalError(f"the model failed while running on {self.device}: {message}")

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            yield
        except _NATIVE_ERRORS as error:
            raise self._as_ours(error) from error

    def _as_ours(self, error: Exception) -> PipelineError:
        _, is_check, complaint = str(error).partition(CHECK_START)
        if is_check:
            return InputError(
                f"the inputs do not suit {complaint.rpartition(CHECK_END)[0]}.\n"
                "Check their sizes and values."
            )
        # After a failed launch, TVM appends the module's whole source.
        return self._explain(str(error).split("\n//")[0].strip())

    def _new_context(self) -> _Context:
        machine = self._library.module["vm_load_executable"]()
        machine["vm_initialization"](*self._devices)
        return _Context(machine, machine["main"])

    def _limit_pool(self, tensors: Sequence[Any]) -> None:
        self._shapes_seen.add(tuple([tensor.shape for tensor in tensors]))
        if len(self._shapes_seen) > _SHAPES_KEPT:
            self._shapes_seen.clear()
            self._release_unused()

    def _empty(self, shape: tuple[int, ...], dtype: str) -> tvm_ffi.Tensor:
        return self._allocate(tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), self._tvm_device, None)

    @functools.cached_property
    def _weight_starts(self) -> list[int]:
        return sorted(weight.data_ptr() for weight in self._weights)

    def _is_fresh(self, result: tvm_ffi.Tensor, others: Sequence[tvm_ffi.Tensor]) -> bool:
        """Whether the caller may keep it: no view of `others`, a weight or a built-in constant."""
        span, starts = _span(result), self._weight_starts
        # TVM does not say where its constants are, but none is larger than the file that holds it.
        if len(span) <= self._library_bytes:
            return False
        # The only views are reshapes, which cover all of a weight.
        if bisect.bisect_left(starts, span.start) != bisect.bisect_left(starts, span.stop):
            return False
        return not any(s.start < span.stop and span.start < s.stop for s in map(_span, others))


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
            tvm_ffi.from_dlpack(w, require_alignment=_ALIGNMENT) for w in _weight_arrays(artifact)
        ]
        symbols = self._library.symbols
        symbols.tvmp_pool_create.restype = ctypes.c_void_p
        self._pool = ctypes.c_void_p(symbols.tvmp_pool_create(threads))
        weakref.finalize(self, symbols.tvmp_pool_destroy, self._pool).atexit = False
        # It only sets a variable, which is not worth giving up the interpreter's lock for.
        self._use_pool = ctypes.PYFUNCTYPE(None)(("tvmp_pool_use", symbols))

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        """`out` is left to the caller: it may be an input, of which a result is still a view.

        A small model spends most of its time here, so the common case calls no Python function.
        """
        try:
            try:
                context = self._idle.pop()
            except IndexError:
                context = self._new_context()
            staged = []
            for index, array in enumerate(inputs):
                view = context.views.get(index)
                if view is not None and view.shape == array.shape and view.nbytes < _BORROWED_BYTES:
                    view[...] = array
                    staged.append(context.inputs[index])
                else:
                    staged.append(self._staged(context, index, array))
                    self._limit_pool(inputs)
            self._use_pool(self._pool)
            try:
                results = context.main(*staged, *self._weights)
            finally:
                self._use_pool(None)
            arrays, has_large = [], False
            for result in (results,) if self._has_one_output else results:
                array = np.from_dlpack(result)
                if array.nbytes >= _BORROWED_BYTES:
                    has_large = True
                    if self._is_fresh(result, staged):
                        staged.append(result)
                        arrays.append(array)
                        continue
                arrays.append(array.copy())
            if has_large:  # Their sizes may follow the inputs' values.
                self._limit_pool(arrays)
        except _NATIVE_ERRORS as error:
            raise self._as_ours(error) from error
        self._idle.append(context)
        return arrays

    def _staged(self, context: _Context, index: int, array: np.ndarray) -> tvm_ffi.Tensor:
        """The array itself if kernels can read it where it is, and else a copy."""
        if array.nbytes >= _BORROWED_BYTES and array.flags.carray:
            tensor = tvm_ffi.from_dlpack(array)
            if tensor.data_ptr() % _ALIGNMENT == 0:
                return tensor
        if index not in context.views or context.views[index].shape != array.shape:
            context.inputs[index] = self._empty(array.shape, array.dtype.name)
            context.views[index] = np.from_dlpack(context.inputs[index])
        context.views[index][...] = array
        return context.inputs[index]


class GpuExecutor(_MachineExecutor):
    """Weights go up once; the buffers of inputs and activations are reused from call to call.

    Without `pooled`, every buffer is allocated at its exact size, so that a checker sees overruns.
    """

    def __init__(self, artifact: Artifact, gpu: Gpu, pooled: bool = True) -> None:
        self.device, self.gpu_index, self._gpu = gpu.device, gpu.index, gpu
        with self._on_device():
            super().__init__(artifact, _CUDA, gpu.index, pooled)
            self._upload, self._download, self._copy = (
                tvm_ffi.get_global_func(f"runtime.TVMTensorCopy{name}")
                for name in ("FromBytes", "ToBytes", "FromTo")
            )
            self._synchronize = tvm_ffi.get_global_func("runtime.Device_StreamSync")
            self._weights = [self._uploaded(array) for array in _weight_arrays(artifact)]

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        """An output goes into its entry of `out` if that has the right shape, else a new array."""
        with self._calling(inputs) as (_, results):
            return [self._fetched(*pair) for pair in zip(results, out, strict=True)]

    def run_in_place(self, inputs: Sequence[np.ndarray | tvm_ffi.Tensor]) -> list[tvm_ffi.Tensor]:
        """Takes compact tensors on this GPU as well as arrays, and leaves the results there."""
        with self._calling(inputs) as (taken, results):
            outputs: list[tvm_ffi.Tensor] = []
            for result in results:
                is_fresh = self._is_fresh(result, [*taken, *outputs])
                outputs.append(result if is_fresh else self._duplicate(result))
            # Whoever reads them may use any stream.
            self._synchronize(self._tvm_device, 0)
            return outputs

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with super()._on_device(), current_context_kept():
            yield

    @contextmanager
    def _calling(
        self, inputs: Sequence[np.ndarray | tvm_ffi.Tensor]
    ) -> Iterator[tuple[list[tvm_ffi.Tensor], list[tvm_ffi.Tensor]]]:
        """The inputs as the model saw them, and its results, which last until the block ends."""
        with self._on_device():
            try:
                context = self._idle.pop()
            except IndexError:
                context = self._new_context()
            self._limit_pool(inputs)
            staged = [self._staged(context, index, value) for index, value in enumerate(inputs)]
            results = context.main(*staged, *self._weights)
            yield staged, [results] if self._has_one_output else list(results)
            self._idle.append(context)

    def _staged(self, context: _Context, index: int, value: Any) -> tvm_ffi.Tensor:
        if not isinstance(value, np.ndarray):
            return self._duplicate(value) if value.data_ptr() % _ALIGNMENT else value
        context.inputs[index] = self._uploaded(value, context.inputs.get(index))
        return context.inputs[index]

    def _uploaded(self, array: np.ndarray, tensor: tvm_ffi.Tensor | None = None) -> tvm_ffi.Tensor:
        if tensor is None or tensor.shape != array.shape:
            tensor = self._empty(array.shape, array.dtype.name)
        if array.size:
            array = np.asarray(array, order="C")
            self._upload(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return tensor

    def _duplicate(self, tensor: tvm_ffi.Tensor) -> tvm_ffi.Tensor:
        copy = self._empty(tensor.shape, str(tensor.dtype))
        if tensor.numel():
            self._copy(tensor, copy)
        return copy

    def _fetched(self, result: tvm_ffi.Tensor, array: np.ndarray | None) -> np.ndarray:
        if array is None or array.shape != result.shape:
            array = np.empty(result.shape, str(result.dtype))
        if array.size:
            self._download(result, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return array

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
