"""What the emulator has counted, read from inside a process that runs under it."""

import ctypes
from dataclasses import dataclass


@dataclass(frozen=True)
class KernelCounts:
    """Totals over a kernel's launches. Bytes are those that threads asked for, before any cache."""

    name: str
    launches: int
    flops: int
    global_read_bytes: int
    global_written_bytes: int
    shared_read_bytes: int
    shared_written_bytes: int


def take_counts() -> list[KernelCounts]:
    """The counts since the last call, in order of first launch."""
    take = ctypes.CDLL("libcuda.so.1").emulator_take_counts
    take.restype = ctypes.c_char_p
    rows = (line.split() for line in take().decode().splitlines())
    return [KernelCounts(name, *map(int, numbers)) for name, *numbers in rows]
