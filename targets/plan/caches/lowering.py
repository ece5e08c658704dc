"""Recognise the importer's operations on caches, and call a kernel for each."""

import tvm

from targets.graph.caches import CACHE_OPERATION, CacheOperation, CacheWrite, of_attribute
from targets.graph.nodes import Node
from targets.plan.buffers import BufferPlanner
from targets.plan.caches.attention import Attention
from targets.plan.caches.stores import write_cache
from targets.plan.inlining import NeedsMemory


def cache_operation_of(node: Node, module: tvm.IRModule) -> CacheOperation | None:
    is_kernel = node.op in ("call_tir", "call_tir_inplace")
    attributes = module[node.args[0]].attrs if is_kernel else {}
    return of_attribute(str(attributes[CACHE_OPERATION])) if CACHE_OPERATION in attributes else None


def lower_cache_operation(buffers: BufferPlanner, node: Node, operation: CacheOperation) -> bool:
    """Whether it now has a kernel."""
    inputs, declines = list(node.args[1].fields), buffers.calls.declines
    with declines.catching(node.var):
        while True:
            try:
                if isinstance(operation, CacheWrite):
                    result = write_cache(buffers, node.var, operation, inputs)
                else:
                    result = Attention(buffers, node.var, operation, inputs).call()
            except NeedsMemory as need:
                buffers.stored(need.var)
            else:
                buffers.put(node.var, result)
                declines.withdraw(node.var)
                return True
    return False
