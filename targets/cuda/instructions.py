"""The instructions that multiply matrices on NVIDIA's GPUs, and which of them a task may use."""

from dataclasses import dataclass

from targets.cuda.spec import WARP, CudaSpec
from targets.ir.dtypes import BF16, FP16, FP32, INT8, TF32, MatrixInstruction, TaskTypes


@dataclass(frozen=True)
class GpuInstruction(MatrixInstruction):
    """`threads` issue it together, on GPUs from `first_architecture` on."""

    threads: int
    first_architecture: int

    @property
    def is_for_warpgroups(self) -> bool:
        return self.threads > WARP

    def is_on(self, gpu: CudaSpec) -> bool:
        if self.is_for_warpgroups:
            return gpu.has_warpgroups
        return gpu.architectures[0] >= self.first_architecture

    def macs_per_cycle(self, gpu: CudaSpec) -> float:
        """One multiprocessor's rate. On tensor cores it halves as the operands double in size."""
        if self.threads == 1:
            return gpu.fp32_macs_per_cycle
        rate = gpu.wgmma_macs_per_cycle if self.is_for_warpgroups else gpu.fp16_macs_per_cycle
        return rate * FP16.bytes / self.operand.bytes


# Of one name and format, the deepest comes first. A `wgmma` takes any multiple of its columns.
# fmt: off
INSTRUCTIONS = (
    #              name     operand  sums    rows columns depth threads first GPU
    GpuInstruction("fma",   FP32, "float32",   1,    1,     1,     1,    75),
    GpuInstruction("mma",   FP16, "float32",  16,    8,    16,    32,    80),
    GpuInstruction("mma",   FP16, "float32",  16,    8,     8,    32,    75),
    GpuInstruction("mma",   BF16, "float32",  16,    8,    16,    32,    80),
    GpuInstruction("mma",   TF32, "float32",  16,    8,     8,    32,    80),
    GpuInstruction("mma",   INT8, "int32",    16,    8,    32,    32,    80),
    GpuInstruction("mma",   INT8, "int32",     8,    8,    16,    32,    75),
    GpuInstruction("wgmma", FP16, "float32",  64,    8,    16,   128,    90),
    GpuInstruction("wgmma", BF16, "float32",  64,    8,    16,   128,    90),
    GpuInstruction("wgmma", TF32, "float32",  64,    8,     8,   128,    90),
    GpuInstruction("wgmma", INT8, "int32",    64,    8,    32,   128,    90),
)
# fmt: on
FMA = INSTRUCTIONS[0]
# Every kernel keeps its sums in fragments as a warp's `mma` does, whatever multiplies them.
FRAGMENT = INSTRUCTIONS[1]


def instructions_for(
    types: TaskTypes, gpu: CudaSpec, may_compensate: bool
) -> tuple[GpuInstruction, ...]:
    """With `may_compensate`, fp32 may also be tf32 with a correction. See device/compensation.h."""
    compensates = may_compensate and types.operand == FP32 and gpu.gains_from_compensation
    found: dict[str, GpuInstruction] = {}
    for each in INSTRUCTIONS:
        if each.is_on(gpu) and (each.suits(types) or (compensates and each.operand == TF32)):
            found.setdefault(each.name, each)
    return tuple(found.values())
