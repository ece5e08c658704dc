"""The options of a build. They cross between processes, so they hold no TVM objects."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from targets.cpu.spec import CpuSpec
from targets.cuda.spec import CudaSpec
from targets.ir.dtypes import Precision
from targets.ir.indexing import InputShapes
from targets.link.built import Packings
from targets.tuning.messages import Choice

TargetSpec = CpuSpec | CudaSpec
Importer = Literal["builtin", "from_onnx"]


@dataclass(frozen=True)
class BuildOptions:
    target: TargetSpec
    opt_level: int = 3
    winograd: bool = True
    emit: Path | None = None
    precision: Precision = "fp32"
    # The model's nodes that a lower precision leaves alone.
    keep_fp32: tuple[str, ...] = ()
    # The model's nodes that do without Winograd, where the others may use it.
    direct_layers: tuple[str, ...] = ()
    # From tuning records. Of those for one task, the first that applies is taken.
    choices: tuple[Choice, ...] = ()
    # The same for each of a CUDA target's plans after the first.
    other_choices: tuple[tuple[Choice, ...], ...] = ()
    # The sizes that a dynamic build is planned for. There may be several sets of them.
    size_hints: tuple[InputShapes, ...] = ()
    # If the user named those sizes, a choice that was measured at other sizes is not used.
    are_sizes_requested: bool = False
    # The sizes at which tuning keys are computed, whatever the hints are.
    key_sizes: InputShapes = ()
    lists_tasks: bool = False
    lists_layouts: bool = False
    # The shapes of the model's embeddings. A layer of such a shape always lists its layout.
    table_shapes: tuple[tuple[int, ...], ...] = ()
    # For the build of an entry point: how the earlier ones packed their weights.
    packings: Packings | None = None
    # Which one made the Relax module. The passes here treat both alike.
    importer: Importer = "builtin"
    # As the user named it. The target's label has only its instructions, and not the chip.
    target_name: str = ""

    def plans(self) -> list["BuildOptions"]:
        """Each is built by itself. What the others emit goes into folders of their own."""
        if not isinstance(self.target, CudaSpec):
            return [self]
        main, *others = self.target.plans()
        plans = [replace(self, target=main, other_choices=(), lists_layouts=bool(others))]
        for position, gpu in enumerate(others):
            emit = self.emit and self.emit / f"sm_{gpu.architectures[0]}"
            choices = self.other_choices[position] if self.other_choices else ()
            plans.append(replace(plans[0], target=gpu, emit=emit, choices=choices))
        return plans

    @property
    def fuses(self) -> bool:
        return self.opt_level >= 1

    @property
    def uses_tvm_fusion(self) -> bool:
        return self.opt_level == 1

    @property
    def uses_own_kernels(self) -> bool:
        return self.opt_level >= 2

    @property
    def uses_winograd(self) -> bool:
        return self.opt_level >= 3 and self.winograd
