"""Run an artifact's library on TVM's virtual machine, on the CPU. `cuda/` extends it to GPUs."""

import bisect
import ctypes
import functools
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
    InputError,
    InternalError,
    MachineError,
    PipelineError,
)
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.libraries import load_model_library
from pipeline.runtime.weights import ALIGNMENT, cpu_weights

# DLPack's device types, and TVM's allocators.
_CPU, CUDA = 1, 2
_EXACT, _POOLED = 1, 2
# TVM's pool keeps freed buffers by size, so ever-changing shapes would grow it without end.
_SHAPES_KEPT = 16
# Below this, copying an input costs less than wrapping it.
_BORROWED_BYTES = 4096
# What TVM's C++ exceptions become.
NATIVE_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, MemoryError)


@dataclass
class _Context:
    """What one call at a time uses: a virtual machine, and buffers for the inputs."""

    machine: tvm_ffi.Module
    main: tvm_ffi.Function
    inputs: dict[int, tvm_ffi.Tensor] = field(default_factory=dict)
    # The same buffers as numpy sees them.
    views: dict[int, np.ndarray] = field(default_factory=dict)


def _release(contexts: deque[_Context], release_unused: Callable[[], None]) -> None:
    """A virtual machine holds its last results, so it must go before the pool is emptied."""
    contexts.clear()
    release_unused()


def byte_size(tensor: tvm_ffi.Tensor) -> int:
    return int(tensor.numel() * tensor.dtype.itemsize)


def overlap(first: tvm_ffi.Tensor, second: tvm_ffi.Tensor) -> bool:
    start, other = first.data_ptr(), second.data_ptr()
    return bool(max(start, other) < min(start + byte_size(first), other + byte_size(second)))


class MachineExecutor:
    device: str

    def __init__(self, artifact: Artifact, device_type: int, index: int, pooled: bool) -> None:
        self._library = load_model_library(artifact.library, device_type == CUDA)
        self._has_one_output = len(artifact.manifest.outputs) == 1
        self._updated_inputs = [position for _, position in artifact.manifest.updates]
        allocator = _POOLED if pooled else _EXACT
        # The last device is the host, for shape arithmetic.
        gpu = [CUDA, index, allocator] if device_type == CUDA else []
        self._devices = [*gpu, _CPU, 0, _POOLED]
        self._release_unused = tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")
        self._shapes_seen: set[tuple[tuple[int, ...], ...]] = set()
        self._weights: list[tvm_ffi.Tensor] = []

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
        except NATIVE_ERRORS as error:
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

    def _new_machine(self) -> tvm_ffi.Module:
        machine = self._library.module["vm_load_executable"]()
        machine["vm_initialization"](*self._devices)
        return machine

    def _limit_pool(self, tensors: Sequence[Any]) -> None:
        self._shapes_seen.add(tuple([tensor.shape for tensor in tensors]))
        if len(self._shapes_seen) > _SHAPES_KEPT:
            self._shapes_seen.clear()
            self._release_unused()


class _Threads:
    def __init__(self, symbols: ctypes.CDLL, count: int) -> None:
        symbols.tvmp_pool_create.restype = ctypes.c_void_p
        self.pool = ctypes.c_void_p(symbols.tvmp_pool_create(count))
        weakref.finalize(self, symbols.tvmp_pool_destroy, self.pool).atexit = False


class _CallsOnStates:
    """`spans` have the start and the size of each of the `tensors`."""

    device = "cpu"

    def __init__(self, executor: "CpuExecutor", arrays: Sequence[np.ndarray]) -> None:
        self._executor, self.tensors = executor, [*map(tvm_ffi.from_dlpack, arrays)]
        self.spans = [(tensor.data_ptr(), byte_size(tensor)) for tensor in self.tensors]

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        return self._executor.run(inputs, out, self)


class CpuExecutor(MachineExecutor):
    device = "cpu"

    def __init__(
        self, artifact: Artifact, threads: int, siblings: Sequence["CpuExecutor"] = ()
    ) -> None:
        super().__init__(artifact, _CPU, 0, pooled=True)
        self._idle: deque[_Context] = deque()
        weakref.finalize(self, _release, self._idle, self._release_unused).atexit = False
        self._library_bytes = len(artifact.library)
        self._allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
        with self._on_device():
            arrays = cpu_weights(artifact)
        self._weights = [tvm_ffi.from_dlpack(w, require_alignment=ALIGNMENT) for w in arrays]
        symbols = self._library.symbols
        self._alignment = 1 if hasattr(symbols, "tvmp_takes_unaligned_tensors") else ALIGNMENT
        # The libraries of one artifact have the same code for a pool, so each can use any's.
        self._threads: _Threads = siblings[0]._threads if siblings else _Threads(symbols, threads)
        self._pool = self._threads.pool
        # It only sets a variable, which is not worth giving up the interpreter's lock for.
        self._use_pool = ctypes.PYFUNCTYPE(None)(("tvmp_pool_use", symbols))

    def instrument(self, callback: tvm_ffi.Function) -> None:
        """Have `callback` called around each step of later runs, if they come one at a time."""
        with self._on_device():
            context = self._idle.pop() if self._idle else self._new_context()
            context.machine["set_instrument"](callback)
            self._idle.append(context)

    def on_states(self, states: Sequence[Any]) -> _CallsOnStates:
        """An executor that updates these in place, and takes and gives only the other tensors."""
        return _CallsOnStates(self, [state.array for state in states])

    def run(
        self,
        inputs: Sequence[np.ndarray],
        out: Sequence[np.ndarray | None],
        states: _CallsOnStates | None = None,
    ) -> list[np.ndarray]:
        """`out` is left to the caller: it may be an input, of which a result is still a view.

        A small model spends most of its time here, so the common case calls no Python function.
        """
        try:
            try:
                context = self._idle.pop()
            except IndexError:
                context = self._new_context()
            staged, has_new = [], False
            for index, array in enumerate(inputs):
                view = context.views.get(index)
                if view is not None and view.shape == array.shape and view.nbytes < _BORROWED_BYTES:
                    view[...] = array
                    staged.append(context.inputs[index])
                else:
                    is_written = states is None and index in self._updated_inputs
                    staged.append(self._staged(context, index, array, is_written))
                    has_new = True
            if has_new:
                self._limit_pool(inputs)
            self._use_pool(self._pool)
            try:
                results = context.main(*(states.tensors if states else ()), *staged, *self._weights)
            finally:
                self._use_pool(None)
            if self._has_one_output:
                results = (results,)
            if states:
                results = [results[position] for position in range(len(out))]
            arrays = []
            # The start and the size of each tensor that a result must not be a view of.
            taken: list[tuple[int, int]] | None = None
            for result in results:
                array = np.from_dlpack(result)
                if array.nbytes >= _BORROWED_BYTES:
                    if taken is None:
                        taken = [
                            (t.data_ptr(), a.nbytes) for t, a in zip(staged, inputs, strict=True)
                        ] + (states.spans if states else [])
                    if self._is_fresh(start := result.data_ptr(), array.nbytes, taken):
                        taken.append((start, array.nbytes))
                        arrays.append(array)
                        continue
                arrays.append(array.copy())
            if taken is not None:  # Their sizes may follow the inputs' values.
                self._limit_pool(arrays)
        except NATIVE_ERRORS as error:
            raise self._as_ours(error) from error
        self._idle.append(context)
        return arrays

    def _staged(
        self, context: _Context, index: int, array: np.ndarray, is_written: bool
    ) -> tvm_ffi.Tensor:
        """The array itself if kernels can read it where it is, and else a copy."""
        if array.nbytes >= _BORROWED_BYTES and array.flags.carray and not is_written:
            tensor = tvm_ffi.from_dlpack(array)
            if tensor.data_ptr() % self._alignment == 0:
                return tensor
        if index not in context.views or context.views[index].shape != array.shape:
            shape, dtype = tvm_ffi.Shape(array.shape), tvm_ffi.dtype(array.dtype.name)
            context.inputs[index] = self._allocate(shape, dtype, tvm_ffi.device(_CPU, 0), None)
            # Not through DLPack, which gives read-only arrays in the numpy 1 that Triton needs.
            address = context.inputs[index].data_ptr()
            memory = memoryview((ctypes.c_char * array.nbytes).from_address(address))
            context.views[index] = np.ndarray(array.shape, array.dtype, memory)
        context.views[index][...] = array
        return context.inputs[index]

    def _new_context(self) -> _Context:
        machine = self._new_machine()
        return _Context(machine, machine["main"])

    @functools.cached_property
    def _weight_starts(self) -> list[int]:
        return sorted(weight.data_ptr() for weight in self._weights)

    def _is_fresh(self, start: int, size: int, others: Sequence[tuple[int, int]]) -> bool:
        """Whether the caller may keep a result: it is none of `others`, no weight, no constant."""
        starts = self._weight_starts
        # TVM does not say where its constants are, but none is larger than the file that holds it.
        if size <= self._library_bytes:
            return False
        # The only views are reshapes, which cover all of a weight.
        if bisect.bisect_left(starts, start) != bisect.bisect_left(starts, start + size):
            return False
        return not any(start < other + length and other < start + size for other, length in others)
