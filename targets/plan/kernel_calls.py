"""Build a kernel for each distinct task, and write the calls of one Relax function."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from targets.graph.declines import Declines
from targets.graph.nodes import array_of
from targets.graph.provenance import Origins, merged
from targets.graph.symbols import Symbols
from targets.ir.formula_task import FormulaTask, Parameter
from targets.ir.indexing import product, static
from targets.ir.tasks import Task
from targets.link.built import Packings
from targets.link.packings import identity_of, kernel_packing_as
from targets.plan.packing import ComputedWeights, Weights, packing_table, packing_task
from targets.tir.device_layer import SCRATCH
from targets.tir.kernels import Derivation, FirstLaunch, Kernel, KernelLibrary, Scratch
from targets.tir.loops import passed_symbols


class Kernels:
    """Our kernels in a module. `tasks` has the job of each, by its name.

    The model's nodes that are named in `direct_layers` do without Winograd.
    """

    def __init__(
        self,
        module: tvm.IRModule,
        library: KernelLibrary,
        symbols: Symbols,
        direct_layers: Collection[str] = (),
        packings: Packings | None = None,
    ) -> None:
        self.builder, self.library, self.symbols = relax.BlockBuilder(module), library, symbols
        self.tasks: dict[str, Task] = {}
        self._direct_layers, self._packings = direct_layers, packings
        self._built: dict[Hashable, tuple[Kernel, relax.GlobalVar, bytes]] = {}

    def for_task(
        self, task: Task, nodes: Iterable[str], weights: Weights | None = None
    ) -> tuple[Kernel, relax.GlobalVar]:
        """`nodes` are those of the model that this call computes."""
        is_computed = isinstance(weights, ComputedWeights)
        is_direct = is_computed or any(node in self._direct_layers for node in nodes)
        packings, wanted, own = self._packings, frozenset[bytes](), None
        if packings and packings.has_others and isinstance(weights, np.ndarray):
            identity = identity_of(weights)
            wanted = frozenset(packings.earlier.get(identity, ()))
            own = packings.own.setdefault(identity, set())
        if (key := (task, is_direct, wanted)) not in self._built:
            candidates = self.library.candidates(task)
            allowed = (c for c in candidates if not (is_direct and c.name.startswith("winograd")))
            if own is not None and isinstance(weights, np.ndarray):
                unranked = self.library.unranked(task)
                kernel, packing = kernel_packing_as(wanted, allowed, unranked, weights)
            else:
                kernel, packing = next(allowed).build(), b""
            name = self.builder.add_func(kernel.function, f"{kernel.name}_{len(self._built)}")
            self._built[key] = kernel, name, packing
            self.tasks[name.name_hint] = task
        kernel, name, packing = self._built[key]
        if own is not None:
            own.add(packing)
        return kernel, name


class Calls:
    """The bindings of a function that is being rewritten. It adds to `origins`."""

    def __init__(self, kernels: Kernels, origins: Origins, declines: Declines) -> None:
        self.bindings: list[relax.Binding] = []
        self.symbols, self.library, self.declines = kernels.symbols, kernels.library, declines
        self._kernels, self._origins = kernels, origins
        self._scratches: dict[Scratch, relax.Var] = {}
        self._shared: dict[tuple[FormulaTask, tuple[relax.Expr, ...]], relax.Var] = {}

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
        weights: Weights | None = None,
    ) -> relax.Var:
        """The result's buffer: a new one, or the next state of the one that it writes `into`."""
        kernel, name = self._kernels.for_task(task, self._nodes_of(computed), weights)
        arguments: list[Any] = [*buffers]
        if kernel.pack is not None:
            assert weights is not None
            arguments.append(self._packed(kernel.pack, weights, computed))
        if kernel.derived is not None:
            arguments.append(self._call_at_load(kernel.derived, arguments[-1]))
        if kernel.first is not None:
            arguments.append(self._call_first(kernel.first, arguments, computed))
        if kernel.scratch is not None:
            arguments.append(self._scratch(kernel.scratch))
        if summary := kernel.summary:
            inputs = tuple(arguments[position] for position in summary.inputs)
            arguments.append(self._call_once(summary.task, inputs))
        arguments += map(self.symbols.in_relax, passed_symbols(task))
        result = task.parameters[-1]
        var = relax.DataflowVar("buffer", self.symbols.tensor_type(result.dtype, result.shape))
        if into is None:
            self.bind(var, relax.call_tir(name, arguments, var.ty))
        else:
            self.bind(var, relax.call_tir_inplace(name, [*arguments, into], len(arguments), var.ty))
        return self._credited(var, computed)

    def _packed(
        self,
        pack: Callable[[Any], np.ndarray],
        weights: Weights,
        computed: Sequence[relax.Var],
    ) -> relax.Expr:
        if not isinstance(weights, ComputedWeights):
            return relax.const(tvm.runtime.tensor(pack(weights)))
        table = packing_table(pack, weights)
        task = packing_task(self.parameter(weights.value), len(table))
        return self.call(
            task, [weights.value, relax.const(tvm.runtime.tensor(table))], computed[:1]
        )

    def _call_once(self, task: FormulaTask, buffers: tuple[relax.Expr, ...]) -> relax.Var:
        if (task, buffers) not in self._shared:
            self._shared[task, buffers] = self.call(task, buffers, ())
        return self._shared[task, buffers]

    def _credited(self, var: relax.Var, computed: Sequence[relax.Var]) -> relax.Var:
        self._origins[var] = self._nodes_of(computed)
        return var

    def _nodes_of(self, computed: Sequence[relax.Var]) -> tuple[str, ...]:
        return merged(self._origins.get(each, ()) for each in computed)

    def _scratch(self, scratch: Scratch) -> relax.Var:
        if scratch not in self._scratches:
            dtype = scratch.parameter.dtype
            kind = self.symbols.tensor_type(dtype, scratch.parameter.shape)
            given = kind.shape, tvm.ir.StringImm(dtype), tirx.const(scratch.zeroed, "int64")
            var = self._scratches[scratch] = relax.DataflowVar("scratch", kind)
            self.bind(var, relax.call_pure_packed(SCRATCH, *given, ty_args=kind))
        return self._scratches[scratch]

    def _call_at_load(self, derived: Derivation, stored: relax.Expr) -> relax.Var:
        """The call leaves the function together with the weights."""
        name = self._kernels.builder.add_func(derived.function, "derive_weights")
        kind = self.symbols.tensor_type(derived.result.dtype, derived.result.shape)
        self.bind(var := relax.DataflowVar("derived", kind), relax.call_tir(name, [stored], kind))
        return var

    def _call_first(
        self, first: FirstLaunch, buffers: list[relax.Expr], computed: Sequence[relax.Var]
    ) -> relax.Var:
        def flattened(buffer: relax.Expr) -> relax.Expr:
            whole = self.parameter(buffer)
            if isinstance(buffer, tvm.ir.GenericConst):
                return relax.const(array_of(buffer).ravel())
            flat = relax.DataflowVar(
                "flat", relax.TensorType([static(product(whole.shape))], whole.dtype)
            )
            self.bind(flat, relax.op.reshape(buffer, flat.ty.shape))
            return flat

        name = self._kernels.builder.add_func(first.function, "sums")
        kind = self.symbols.tensor_type(first.result.dtype, first.result.shape)
        var = relax.DataflowVar("sums", kind)
        self.declines.note(var, "tuning found TVM's own schedule to be the fastest")
        self.bind(var, relax.call_tir(name, [*map(flattened, buffers)], kind))
        return self._credited(var, computed)
