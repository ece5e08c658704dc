"""What a build takes and gives. These cross between processes, so they hold no TVM objects."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from targets.cpu.spec import CpuSpec
from targets.cuda.spec import CudaSpec
from targets.stages import Precision

TargetSpec = CpuSpec | CudaSpec


@dataclass(frozen=True)
class BuildOptions:
    target: TargetSpec
    opt_level: int = 3
    winograd: bool = True
    emit: Path | None = None
    precision: Precision = "fp32"
    # The model's nodes that a lower precision leaves alone.
    keep_fp32: tuple[str, ...] = ()

    @property
    def fuses(self) -> bool:
        return self.opt_level >= 1

    @property
    def uses_own_kernels(self) -> bool:
        return self.opt_level >= 2

    @property
    def uses_winograd(self) -> bool:
        return self.opt_level >= 3 and self.winograd


@dataclass(frozen=True)
class BuiltKernel:
    """One function of the library. `flops_needed` covers all its calls in one inference."""

    name: str
    nodes: tuple[str, ...]
    origin: Literal["rule", "generic"]
    calls: int
    flops_needed: int | None
    launches: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None


@dataclass(frozen=True)
class PackedWeight:
    dtype: str
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Built:
    """A library whose `main` takes the inputs and then `weights`, and returns the outputs."""

    library: Path
    weights_file: Path
    weights: tuple[PackedWeight, ...]
    kernels: tuple[BuiltKernel, ...]
    tool_versions: dict[str, str]
