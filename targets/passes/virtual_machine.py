"""Spare TVM's virtual machine the instructions that a CPU model does not need.

Between two layers of a decoder the weights have flushed the caches, and each instruction costs a
fifth of a microsecond. A GPU replays a graph instead, whose planner needs a tensor for each result.
"""

import tvm
import tvm_ffi
from tvm import relax

from targets.graph.nodes import relax_functions

_NEW_TENSOR = "relax.memory.alloc_tensor"


def with_tensors_reused(module: tvm.IRModule) -> tvm.IRModule:
    """Once memory is planned: results of one shape and type, in one place, are one tensor."""
    module = module.clone()
    for symbol, function in relax_functions(module):
        first: dict[object, relax.Var] = {}

        def reusing(
            binding: relax.Binding, first: dict[object, relax.Var] = first
        ) -> relax.Binding:
            value = binding.value
            if getattr(getattr(value, "op", None), "name", None) != _NEW_TENSOR:
                return binding
            earlier = first.setdefault(tvm_ffi.StructuralKey(value), binding.var)
            return (
                binding if earlier.same_as(binding.var) else relax.VarBinding(binding.var, earlier)
            )

        blocks = [relax.BindingBlock([*map(reusing, b.bindings)]) for b in function.body.blocks]
        body = relax.BlockBuilder().normalize(relax.SeqExpr(blocks, function.body.body))
        module[symbol] = relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )
    return module


def with_weights_unchecked(module: tvm.IRModule, count: int) -> tvm.IRModule:
    """`main` takes this many weights last. Each kernel checks the shapes of its own anyway."""
    module, main = module.clone(), module["main"]
    module["main"] = main.with_attr("num_input", len(main.params) - count)
    return module
