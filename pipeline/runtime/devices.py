"""Where a model runs: the `device` option, and what every executor offers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pipeline.errors import UsageError

MAX_THREADS = 1024


class Executor(Protocol):
    device: str

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        """The inputs may have any layout. An output may be written to its entry of `out`."""


# Where some bytes are in one tensor, where they go in another, and how many they are.
ByteRun = tuple[int, int, int]


class StateTensor(Protocol):
    """One of a state's tensors, in the memory of its device. A new one holds zeros."""

    shape: tuple[int, ...]

    def read(self) -> np.ndarray: ...

    def write(self, array: np.ndarray) -> None: ...

    def clear(self) -> None: ...

    def fill_from(self, source: Any, runs: Iterable[ByteRun], is_clear: bool) -> None:
        """`source` is of the same class. If this one `is_clear`, zeros need not be copied."""


@dataclass(frozen=True)
class DeviceChoice:
    """`kind` is auto, cpu, cuda or emulator."""

    kind: str = "auto"
    index: int | None = None
    checked: bool = False
    threads: int | None = None

    @staticmethod
    def parse(device: str, threads: int | None = None) -> "DeviceChoice":
        found = re.fullmatch(
            r"(auto|cpu)|(cuda)(?::(\d+))?|(emulator)(:checked)?", str(device).lower()
        )
        if not found:
            raise UsageError(
                f'unknown device "{device}".\n'
                "Use auto, cpu, cuda, cuda:N, emulator or emulator:checked."
            )
        if threads is not None and not (
            isinstance(threads, int | np.integer) and 1 <= threads <= MAX_THREADS
        ):
            raise UsageError(f"{threads!r} is not a number of threads.\nUse 1 to {MAX_THREADS}.")
        index = int(found[3]) if found[3] else None
        return DeviceChoice(
            found[1] or found[2] or found[4], index, bool(found[5]), threads and int(threads)
        )

    def check_suits(self, target_kind: str) -> None:
        if self.kind != "auto" and (self.kind == "cpu") != (target_kind == "cpu"):
            other = "cuda" if target_kind == "cpu" else "cpu"
            raise UsageError(
                f'a model built for {target_kind} cannot run on device "{self.kind}".\n'
                f"Leave the device out, or compile with --target {other}."
            )
