"""Calls that return before their work is done, as those with PyTorch's tensors do.

They test what only a real driver can show: that updating a graph leaves its earlier launches alone,
that a graph can be turned to another shape, and that a failed check reaches the host.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime.cuda import calls
from pipeline.runtime.cuda.executor import GpuExecutor

Arrays = Sequence[np.ndarray]
# No table of the check's networks is this long.
_BAD_INDEX = 1 << 30


class QueuedCalls:
    def __init__(self, executor: GpuExecutor, streams: Sequence[int]) -> None:
        self._executor, self._streams = executor, streams

    def outputs_of(self, samples: Sequence[tuple[Arrays, Arrays]]) -> list[list[np.ndarray]]:
        """Each call has tensors of its own, and the streams take turns. Nothing waits between."""
        started = self._started(samples)
        self._executor.synchronize()
        return [[*map(_downloaded, outputs)] for _, outputs in started]

    def faults_with_a_bad_index(self, inputs: Arrays, expected: Arrays, position: int) -> list[str]:
        """The input at `position` holds indices, of which the last is made too large."""
        bad = [array.copy() for array in inputs]
        bad[position].flat[-1] = _BAD_INDEX
        faults: list[str] = []
        with _noting_silence(faults, "a call with host outputs"):
            self._executor.run(bad, [None] * len(expected))
        ((_kept, outputs),) = self._started([(bad, expected)], fill=0)
        with _noting_silence(faults, "synchronize()"):
            self._executor.synchronize()
        if not all(np.isnan(_downloaded(output)).all() for output in outputs):
            faults.append("a bad index did not turn the outputs on the GPU to NaN")
        return faults

    def _started(
        self, samples: Sequence[tuple[Arrays, Arrays]], fill: float = np.nan
    ) -> list[tuple[list[Any], list[Any]]]:
        tensors = [
            ([*map(self._uploaded, inputs)], [self._uploaded(np.full_like(y, fill)) for y in right])
            for inputs, right in samples
        ]
        allocate = self._executor.memory.empty
        for turn, (inputs, out) in enumerate(tensors):
            stream = self._streams[turn % len(self._streams)]
            self._executor.run_in_stream(inputs, out, allocate, stream, wait=False)
        return tensors

    def _uploaded(self, array: np.ndarray) -> Any:
        return self._executor.uploaded(np.asarray(array, order="C"))


@contextmanager
def queued_calls(executor: GpuExecutor) -> Iterator[QueuedCalls]:
    with calls.InContext(calls.primary_context(executor.gpu_index)):
        streams = [calls.new_stream(), calls.new_stream()]
        try:
            yield QueuedCalls(executor, streams)
        finally:
            for stream in streams:
                calls.call_quietly("cuStreamDestroy_v2", stream)


def _downloaded(tensor: Any) -> np.ndarray:
    array = np.empty(tensor.shape, str(tensor.dtype))
    copy = array.ctypes.data, tensor.data_ptr(), array.nbytes, calls.DEFAULT_STREAM
    calls.call(calls.TO_HOST, *copy)
    calls.call("cuStreamSynchronize", calls.DEFAULT_STREAM)
    return array


@contextmanager
def _noting_silence(faults: list[str], what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        return
    faults.append(f"{what} did not raise for a bad index")
