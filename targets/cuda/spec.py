"""What the kernel rules need to know about a GPU."""

from dataclasses import dataclass

# CUDA 13 dropped everything before Turing.
OLDEST_ARCHITECTURE = 75
FIRST_WITH_TF32 = 80
KNOWN_ARCHITECTURES = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)


@dataclass(frozen=True)
class CudaSpec:
    """The architectures to build cubins for, oldest first, and the chip to choose tiles for."""

    architectures: tuple[int, ...]
    multiprocessors: int = 108
    # Limits that every supported architecture meets.
    shared_bytes_per_block: int = 48 * 1024
    registers_per_multiprocessor: int = 64 * 1024

    @property
    def label(self) -> str:
        return "cuda:" + ",".join(f"sm_{a}" for a in self.architectures)


WITHOUT_A_GPU = CudaSpec((80, 90))

NAMED_GPUS = {
    "t4": CudaSpec((75,), multiprocessors=40),
    "a100": CudaSpec((80,), multiprocessors=108),
    "a10": CudaSpec((86,), multiprocessors=72),
    "l4": CudaSpec((89,), multiprocessors=58),
    "rtx4090": CudaSpec((89,), multiprocessors=128),
    "h100": CudaSpec((90,), multiprocessors=132),
}
