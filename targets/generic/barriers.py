"""Edges that TVM's fusion must not cross, marked by a type assertion that changes nothing.

It moves a group up to its first member, even past the binding of a size that the group uses, or of
a check that guards it. And the schedules inline a group into one formula, which doubles with each
value that is read twice.
"""

from collections import Counter

import tvm
import tvm_ffi
from tvm import relax, tirx

from targets.graph.nodes import relax_functions, with_bindings
from targets.graph.provenance import called_function

# Reads of tensors in one inlined formula.
MAX_READS = 48
_LAST_INLINED_PATTERN = 2  # Element-wise, broadcasting and injective functions are inlined.


def insert_barriers(module: tvm.IRModule) -> tvm.IRModule:
    module, reads = module.clone(), _Reads(module)
    for name, function in relax_functions(module, dataflow_only=True):
        module[name] = with_bindings(function, _separated(function.body.blocks[0], reads))
    return module


class _Reads:
    """How often a function that would be inlined reads each of its parameters."""

    def __init__(self, module: tvm.IRModule) -> None:
        self._module = module
        self._known: dict[str, list[int]] = {}

    def of(self, name: str) -> list[int]:
        if name not in self._known:
            function, counts = self._module[name], Counter[object]()
            if int(function.attrs.get("op_pattern", 8)) <= _LAST_INLINED_PATTERN:
                for store in _stores(function.body):
                    _count_reads(store.value, counts)
            self._known[name] = [counts[parameter] for parameter in function.params]
        return self._known[name]


def _stores(body: tirx.Stmt) -> list[tirx.BufferStore]:
    stores: list[tirx.BufferStore] = []
    tvm_ffi.structural_walk(body, (tirx.BufferStore, stores.append))
    return stores


def _count_reads(value: tvm.ir.Expr, counts: Counter[object]) -> None:
    tvm_ffi.structural_walk(value, (tvm.ir.TensorLoad, lambda load: counts.update([load.source])))


def _separated(block: relax.DataflowBlock, reads: _Reads) -> list[relax.Binding]:
    bindings: list[relax.Binding] = []
    # Of each value that a later call could be fused with: the reads in its formula.
    open_values: dict[relax.Var, int] = {}
    closed: set[relax.Var] = set()
    behind_barrier: dict[relax.Var, relax.Var] = {}

    def usable(value: relax.Expr) -> relax.Expr:
        if value not in closed:
            return value
        if value not in behind_barrier:
            behind_barrier[value] = relax.DataflowVar("value", value.ty)
            bindings.append(relax.MatchCast(behind_barrier[value], value, value.ty))
        return behind_barrier[value]

    for binding in block.bindings:
        value = binding.value
        if isinstance(binding, relax.MatchCast):
            if not (isinstance(value, relax.Var) and isinstance(value.ty, relax.TensorType)):
                closed.update(open_values)
                open_values.clear()
        elif (name := called_function(value)) and value.op == tvm.ir.Op.get("relax.call_tir"):
            arguments = [usable(argument) for argument in value.args[1].fields]
            call = relax.call_tir(value.args[0], arguments, _result_types(binding.var.ty))
            binding = relax.VarBinding(binding.var, call)
            cost = sum(
                n * open_values.get(a, 1) for n, a in zip(reads.of(name), arguments, strict=False)
            )
            if isinstance(binding.var.ty, relax.TensorType):
                open_values[binding.var] = max(cost, 1)
            if cost > MAX_READS and binding.var in open_values:
                del open_values[binding.var]
                closed.add(binding.var)
        bindings.append(binding)
    return bindings


def _result_types(kind: tvm.ir.Type) -> list[tvm.ir.Type]:
    return [kind] if isinstance(kind, relax.TensorType) else list(kind.fields)
