"""Build a kernel for each distinct task, and write the calls of one Relax function."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from targets.convolution import ConvShape, ConvTask
from targets.loops import Candidate, Kernel, passed_symbols
from targets.matrix_tasks import AttentionTask, ProductTask
from targets.provenance import Origins, merged
from targets.stages import FormulaTask, Parameter
from targets.symbols import Symbols

Task = ConvTask | FormulaTask | ProductTask | AttentionTask


@dataclass(frozen=True)
class KernelLibrary:
    """A target's own kernels, and what the shared planner needs to know about them.

    Every target builds formulas, and the convolutions that it `accepts`. Of a task's
    `candidates`, the first is the one that its rule chose.
    """

    accepts: Callable[[ConvShape], bool]
    candidates: Callable[[Task], Iterable[Candidate]]
    prefers_channels_last: bool
    takes_matrix_products: bool


class Kernels:
    """Our kernels in a module. `tasks` has the job of each, by its name."""

    def __init__(self, module: tvm.IRModule, library: KernelLibrary) -> None:
        self.builder, self.library = relax.BlockBuilder(module), library
        self.symbols = Symbols(module)
        self.tasks: dict[str, Task] = {}
        self._built: dict[Task, tuple[Kernel, relax.GlobalVar]] = {}

    def for_task(self, task: Task) -> tuple[Kernel, relax.GlobalVar]:
        if task not in self._built:
            kernel = next(iter(self.library.candidates(task))).build()
            name = self.builder.add_func(kernel.function, f"{kernel.name}_{len(self._built)}")
            self._built[task] = kernel, name
            self.tasks[name.name_hint] = task
        return self._built[task]


class Calls:
    """The bindings of a function that is being rewritten. It adds to `origins`."""

    def __init__(self, kernels: Kernels, origins: Origins) -> None:
        self.bindings: list[relax.Binding] = []
        self.symbols, self.library = kernels.symbols, kernels.library
        self._kernels, self._origins = kernels, origins

    def bind(self, var: relax.Var, value: relax.Expr) -> None:
        self.bindings.append(relax.VarBinding(var, self._kernels.builder.normalize(value)))

    def parameter(self, buffer: relax.Expr) -> Parameter:
        shape = self.symbols.shape(buffer)
        assert shape is not None
        return Parameter(str(buffer.ty.dtype), shape)

    def call(
        self,
        task: Task,
        buffers: Iterable[relax.Expr],
        computed: Sequence[relax.Var],
        into: relax.Var | None = None,
        weights: np.ndarray | None = None,
    ) -> relax.Var:
        """The result's buffer: a new one, or the next state of the one that it writes `into`."""
        kernel, name = self._kernels.for_task(task)
        arguments: list[Any] = [*buffers]
        if kernel.pack is not None:
            assert weights is not None
            arguments.append(relax.const(tvm.runtime.tensor(kernel.pack(weights))))
        arguments += map(self.symbols.in_relax, passed_symbols(task))
        result = task.parameters[-1]
        var = relax.DataflowVar("buffer", self.symbols.tensor_type(result.dtype, result.shape))
        if into is None:
            self.bind(var, relax.call_tir(name, arguments, var.ty))
        else:
            self.bind(var, relax.call_tir_inplace(name, [*arguments, into], len(arguments), var.ty))
        self._origins[var] = merged(self._origins.get(each, ()) for each in computed)
        return var
