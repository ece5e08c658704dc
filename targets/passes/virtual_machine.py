"""Fit the instructions of TVM's virtual machine to a CPU model, once its memory is planned.

Between two layers of a decoder the weights have flushed the caches, and each instruction costs a
fifth of a microsecond. A GPU replays a graph instead, whose planner needs a tensor for each result.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import tvm
import tvm_ffi
from tvm import relax, tirx

from targets.graph.nodes import relax_functions

_NEW_STORAGE, _NEW_TENSOR = "relax.memory.alloc_storage", "relax.memory.alloc_tensor"
# Kernels take no offset beside the address. This adds the two, if the offset is aligned.
_WITHOUT_OFFSET, _ALIGNMENT = "vm.builtin.ensure_zero_offset", 64
# Moving a tensor costs an instruction, which a smaller one does not repay.
_LEAST_MOVED_BYTES = 16 * 1024

Rewrite = Callable[[Iterable[relax.Binding]], Iterator[relax.Binding]]


def with_tensors_reused(module: tvm.IRModule) -> tvm.IRModule:
    """Results of one shape and type, in one place, are one tensor."""
    return _rewritten(module, _reusing)


def with_tensors_centered(module: tvm.IRModule) -> tvm.IRModule:
    """Each result of a fixed size lies in the middle of the buffer that it shares with others.

    Half of the threads write its first half. At the buffer's start, a small result would lie in
    lines that the first threads wrote for a large one, and the others would wait for each line.
    """
    return _rewritten(module, _centering)


def _rewritten(module: tvm.IRModule, rewrite: Rewrite) -> tvm.IRModule:
    module = module.clone()
    for symbol, function in relax_functions(module):
        bindings = (binding for block in function.body.blocks for binding in block.bindings)
        blocks = [relax.BindingBlock([*rewrite(bindings)])]
        body = relax.BlockBuilder().normalize(relax.SeqExpr(blocks, function.body.body))
        module[symbol] = relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )
    return module


def _operator_of(binding: relax.Binding) -> str | None:
    return getattr(getattr(binding.value, "op", None), "name", None)


def _reusing(bindings: Iterable[relax.Binding]) -> Iterator[relax.Binding]:
    first: dict[object, relax.Var] = {}
    for binding in bindings:
        earlier = binding.var
        if _operator_of(binding) == _NEW_TENSOR:
            earlier = first.setdefault(tvm_ffi.StructuralKey(binding.value), binding.var)
        yield binding if earlier.same_as(binding.var) else relax.VarBinding(binding.var, earlier)


def _centering(bindings: Iterable[relax.Binding]) -> Iterator[relax.Binding]:
    capacities: dict[relax.Var, int] = {}
    for binding in bindings:
        var, call, offset = binding.var, binding.value, 0
        if _operator_of(binding) == _NEW_STORAGE:
            capacities[var] = _fixed_size(call.args[0])
        elif _operator_of(binding) == _NEW_TENSOR:
            storage, _, shape, *others = call.args
            size = _fixed_size(shape) * tvm.DataType(str(var.ty.dtype)).itemsize
            spare = capacities.get(storage, 0) - size if size >= _LEAST_MOVED_BYTES else 0
            offset = spare // (2 * _ALIGNMENT) * _ALIGNMENT
        if offset <= 0:
            yield binding
            continue
        moved, arguments = relax.Var("moved", var.ty), [storage, tirx.const(offset, "int64"), shape]
        yield relax.VarBinding(moved, relax.Call(call.op, [*arguments, *others]))
        added = relax.Call(relax.ExternFunc(_WITHOUT_OFFSET), [moved], ty_args=[var.ty])
        yield relax.VarBinding(var, added)


def _fixed_size(shape: relax.Expr) -> int:
    """The product of a shape, or 0 if that is dynamic."""
    sizes = shape.values if isinstance(shape, relax.ShapeExpr) else [None]
    return math.prod(size.value if isinstance(size, tirx.IntImm) else 0 for size in sizes)


def with_weights_unchecked(module: tvm.IRModule, count: int) -> tvm.IRModule:
    """`main` takes this many weights last. Each kernel checks the shapes of its own anyway."""
    module, main = module.clone(), module["main"]
    module["main"] = main.with_attr("num_input", len(main.params) - count)
    return module
