"""What the emulator has counted, read from inside a process that runs under it."""

import ctypes
import operator
from dataclasses import astuple, dataclass, fields

_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Traffic:
    """What warps' requests to memory would cost a GPU. See native/counts.h."""

    sectors_read: int = 0
    sector_bytes_read: int = 0
    sectors_written: int = 0
    sector_bytes_written: int = 0
    shared_wavefronts: int = 0
    bank_conflicts: int = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.add, astuple(self), astuple(other)))

    @property
    def sectors(self) -> int:
        return self.sectors_read + self.sectors_written

    @property
    def sector_use(self) -> float | None:
        return _use(self.sector_bytes_read + self.sector_bytes_written, self.sectors)

    @property
    def read_sector_use(self) -> float | None:
        return _use(self.sector_bytes_read, self.sectors_read)

    @property
    def written_sector_use(self) -> float | None:
        return _use(self.sector_bytes_written, self.sectors_written)


def _use(used_bytes: int, sectors: int) -> float | None:
    return used_bytes / (sectors * _SECTOR_BYTES) if sectors else None


@dataclass(frozen=True)
class KernelCounts:
    """Totals over a kernel's launches. Bytes are those that threads asked for, before any cache.

    `flops` includes `tensor_core_flops`, which includes `wgmma_flops` and
    `integer_tensor_core_flops`. `traffic` includes `main_loop`.
    """

    name: str
    traffic: Traffic
    main_loop: Traffic
    launches: int
    flops: int
    tensor_core_flops: int
    wgmma_flops: int
    integer_tensor_core_flops: int
    global_read_bytes: int
    global_written_bytes: int
    shared_read_bytes: int
    shared_written_bytes: int


def take_counts() -> list[KernelCounts]:
    """The counts since the last call, in order of first launch."""
    take = ctypes.CDLL("libcuda.so.1").emulator_take_counts
    take.restype = ctypes.c_char_p
    return [_parsed(*line.split()) for line in take().decode().splitlines()]


def _parsed(name: str, *words: str) -> KernelCounts:
    numbers, width = [*map(int, words)], len(fields(Traffic))
    main_loop, elsewhere = Traffic(*numbers[-2 * width : -width]), Traffic(*numbers[-width:])
    return KernelCounts(name, main_loop + elsewhere, main_loop, *numbers[: -2 * width])
