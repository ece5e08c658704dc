"""States in the host's memory, where the part that was never written takes no room."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pipeline.errors import MachineError
from pipeline.runtime.devices import ByteRun, Executor

# Zeros are copied, or skipped, in pieces of this size. A smaller tensor is cleared by writing it.
_PIECE_BYTES = 64 << 10


class HostTensor:
    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            self._memory = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise MachineError(
                f"this machine has no room for a state of {size / 2**30:.3g} GiB.\n"
                "Give it smaller sizes."
            ) from error
        # With huge pages, the first position of each head would bring in its whole capacity.
        with contextlib.suppress(OSError):  # The kernel may have none.
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._bytes = np.frombuffer(self._memory, np.uint8, size)
        self.shape, self.array = shape, self._bytes.view(dtype).reshape(shape)

    def __del__(self) -> None:
        """A virtual machine holds on to its last results, and so to this mapping."""
        if hasattr(self, "array"):
            self.clear()

    def read(self) -> np.ndarray:
        return self.array.copy()

    def write(self, array: np.ndarray) -> None:
        self.array[...] = array

    def clear(self) -> None:
        if self._bytes.size <= _PIECE_BYTES:
            self._bytes.fill(0)
        else:
            self._memory.madvise(mmap.MADV_DONTNEED)

    def fill_from(self, source: Any, runs: Iterable[ByteRun], is_clear: bool) -> None:
        for start, place, size in runs:
            for done in range(0, size, _PIECE_BYTES):
                piece = source._bytes[start + done : start + min(done + _PIECE_BYTES, size)]
                if not is_clear or piece.any():
                    self._bytes[place + done : place + done + piece.size] = piece


class StatesByCopy:
    """Runs an entry point in another process, to which its states travel with each call."""

    def __init__(
        self, executor: Executor, states: Sequence[HostTensor], updates: Sequence[tuple[int, int]]
    ) -> None:
        self.device, self._executor = executor.device, executor
        self._states, self._updates = states, updates

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        arrays = [*(state.array for state in self._states), *inputs]
        results = self._executor.run(arrays, [*out, *[None] * len(self._updates)])
        for output, position in self._updates:
            self._states[position].write(results[output])
        return results[: len(out)]
