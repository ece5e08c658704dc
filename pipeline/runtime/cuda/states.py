"""States in a GPU's memory, and the calls that update them there.

Every step here waits for its end. So a state needs no stream, and any thread may use it next.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tvm_ffi

from pipeline.runtime.cuda import calls
from pipeline.runtime.cuda.memory import DeviceMemory
from pipeline.runtime.cuda.replay import Kind, Plan, kind_of
from pipeline.runtime.devices import ByteRun
from pipeline.runtime.executors import byte_size


class GpuTensor:
    """`on_device` makes the GPU's context current, and explains its errors."""

    def __init__(
        self,
        memory: DeviceMemory,
        on_device: Callable[[], AbstractContextManager[None]],
        shape: tuple[int, ...],
        dtype: str,
    ) -> None:
        self.shape, self._dtype, self._on_device = shape, dtype, on_device
        with on_device():
            self.tensor = memory.empty(shape, dtype)
        self._address, self._size = self.tensor.data_ptr(), byte_size(self.tensor)
        self.clear()

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self._dtype)
        self._wait_for(calls.TO_HOST, [(array.ctypes.data, self._address, self._size)])
        return array

    def write(self, array: np.ndarray) -> None:
        array = np.asarray(array, order="C")
        self._wait_for(calls.TO_DEVICE, [(self._address, array.ctypes.data, self._size)])

    def clear(self) -> None:
        self._wait_for("cuMemsetD8Async", [(self._address, 0, self._size)])

    def fill_from(self, source: Any, runs: Iterable[ByteRun], is_clear: bool) -> None:
        copies = ((self._address + to, source._address + start, size) for start, to, size in runs)
        self._wait_for(calls.ON_DEVICE, copies)

    def _wait_for(self, function: str, arguments: Iterable[tuple[int, int, int]]) -> None:
        with self._on_device():
            for target, source, size in arguments:
                if size:
                    calls.call(function, target, source, size, calls.DEFAULT_STREAM)
            calls.call("cuStreamSynchronize", calls.DEFAULT_STREAM)


class GpuStates:
    """The states that an entry point takes, and those of them that it gives back, updated."""

    def __init__(self, states: Sequence[GpuTensor], updated: Iterable[int]) -> None:
        self.inputs: list[tvm_ffi.Tensor] = [state.tensor for state in states]
        self.outputs = [self.inputs[position] for position in updated]
        self.kinds = [*map(kind_of, self.inputs)]
        self.input_addresses = [tensor.data_ptr() for tensor in self.inputs]
        self.output_addresses = [tensor.data_ptr() for tensor in self.outputs]
        # The last call's other inputs and its plan, since describing every state takes long.
        self.last_plan: tuple[list[Kind], Plan] | None = None


NO_STATES = GpuStates((), ())


class CallsOnStates:
    """`run_in_stream` is the executor's."""

    def __init__(
        self, device: str, run_in_stream: Callable[..., list[Any]], states: GpuStates
    ) -> None:
        self.device, self._run_in_stream, self._states = device, run_in_stream, states

    def run(self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]) -> list[Any]:
        return self.run_in_stream(inputs, out, np.empty, None)

    def run_in_stream(
        self, inputs: Sequence[Any], out: Sequence[Any], allocate: Any, stream: int | None
    ) -> list[Any]:
        return self._run_in_stream(inputs, out, allocate, stream, True, self._states)
