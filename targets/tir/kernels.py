"""What a target gives the planner: for each task, the kernels that could do it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tvm import tirx

from targets.ir.conv_task import ConvShape
from targets.ir.formula_task import FormulaTask, Parameter
from targets.ir.tasks import Task


@dataclass(frozen=True)
class FirstLaunch:
    """A function for TVM to schedule. It takes a kernel's inputs and weights, flattened."""

    function: tirx.PrimFunc
    result: Parameter


@dataclass(frozen=True)
class Derivation:
    """A function that makes more weights of a kernel's packed ones, once, as the model is loaded.

    They are not stored, so a kernel's own form of its weights does not enlarge the artifact.
    """

    function: tirx.PrimFunc
    result: Parameter


@dataclass(frozen=True)
class Summary:
    """A task that reads these of a kernel's inputs. Kernels with equal ones share its result."""

    task: FormulaTask
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Scratch:
    """A buffer that a GPU's kernels take turns with. It outlives the run, and no launch clears it.

    Its first `zeroed` elements start at zero, and each kernel must leave them so.
    """

    parameter: Parameter
    zeroed: int


@dataclass(frozen=True)
class Kernel:
    """`function` takes the task's inputs, any packed weights, any result of `derived`, `first`,
    `scratch` or `summary`, the task's `passed_symbols` and its result.

    `pack` arranges [filters, channels / groups, taps...] weights as a convolution reads them.
    For a task with `blocks`, it gets `BlockWeights`.
    A kernel writes only its result and its scratch: CUDA graphs take the rest as only read.
    """

    name: str
    function: tirx.PrimFunc
    pack: Callable[[Any], np.ndarray] | None = None
    scratch: Scratch | None = None
    first: FirstLaunch | None = None
    derived: Derivation | None = None
    summary: Summary | None = None


@dataclass(frozen=True)
class Candidate:
    """One way to build a task's kernel. Tuning records refer to it by its name."""

    name: str
    build: Callable[[], Kernel]


@dataclass(frozen=True)
class KernelLibrary:
    """A target's own kernels. Of a task's `candidates`, the first is the one that its rule chose.

    Only an attention may have none. Its matmuls and its softmax then become separate tasks.
    """

    candidates: Callable[[Task], Iterable[Candidate]]
    # Whether its matmul also takes the `FIXED_MATMUL_TYPES`.
    has_fixed_matmuls: bool = False
    # Whether its matmul applies the task's `scale`.
    scales_matmuls: bool = False
    # Whether an int8 layer of this shape can quantize its source as it reads it.
    takes_prologue: Callable[[ConvShape], bool] = lambda _: False
    # Whether it chooses an int8 layer's kernel by the task's `wide_pairs`.
    reads_wide_pairs: bool = False
    # Whether a layer of this shape gains from a lower precision. None stands for weights in blocks.
    lowers: Callable[[ConvShape | None], bool] = lambda _: True
    # Whether a lower precision leaves the sums of a residual stream in fp32.
    keeps_residuals: bool = False
    # Whether its fp32 layers may multiply on tensor cores.
    compensates: bool = False
    # Whether a dynamic kernel also has tilings for sizes above its hints.
    has_size_ranges: bool = False
    # Candidates that rank too low to be worth measuring. A record of another release may name one.
    unranked: Callable[[Task], Iterable[Candidate]] = lambda _: ()

    def can_build(self, task: Task) -> bool:
        return next(iter(self.candidates(task)), None) is not None


class BackendOptions(Protocol):
    """The part of `targets.options.BuildOptions` that a back end reads."""

    @property
    def uses_winograd(self) -> bool: ...

    @property
    def precision(self) -> str: ...

    @property
    def fuses(self) -> bool: ...

    @property
    def emit(self) -> Path | None: ...
