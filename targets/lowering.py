"""Rewrite a Relax function to call our kernels, and choose the layout of each tensor between them.

A tensor goes channels-last only from one of our kernels to another. Every other node sees the
model's own layout, and a transpose is emitted only where the two meet.
"""

from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from targets.convolution import ConvKernel, ConvTask, KernelLibrary, Stored
from targets.fusion import Fusion, Read, find_fusions
from targets.graph import (
    Extents,
    Graph,
    Node,
    extents_of,
    relax_functions,
    variables_in,
    with_bindings,
)
from targets.provenance import Origins, merged, spread_origins
from targets.views import broadcast_strides, channels_first_order, channels_last_order


@dataclass(frozen=True)
class Lowered:
    """`flops` has an entry for each of our kernels: the work of one call, where it is static."""

    module: tvm.IRModule
    origins: Origins
    flops: dict[str, int | None]


def lower_to_kernels(module: tvm.IRModule, origins: Origins, library: KernelLibrary) -> Lowered:
    kernels, origins = _Kernels(relax.BlockBuilder(module), library), dict(origins)
    for symbol, function in relax_functions(module, dataflow_only=True):
        kernels.builder.update_func(symbol, _Lowering(function, origins, kernels).run())
    module = relax.transform.DeadCodeElimination()(kernels.builder.get())
    return Lowered(module, spread_origins(module, origins), kernels.flops)


class _Kernels:
    """Our kernels in a module, each built once."""

    def __init__(self, builder: relax.BlockBuilder, library: KernelLibrary) -> None:
        self.builder, self.library = builder, library
        self.flops: dict[str, int | None] = {}
        self._built: dict[ConvTask, tuple[ConvKernel, relax.GlobalVar]] = {}

    def for_task(self, task: ConvTask) -> tuple[ConvKernel, relax.GlobalVar]:
        if task not in self._built:
            kernel = self.library.build(task)
            name = self.builder.add_func(kernel.function, f"{kernel.name}_{len(self._built)}")
            self._built[task] = kernel, name
            self.flops[name.name_hint] = task.shape.flops
        return self._built[task]


class _Lowering:
    """Rewrites one function, and adds to `origins`."""

    def __init__(self, function: relax.Function, origins: Origins, kernels: _Kernels) -> None:
        self._graph = Graph(function)
        self._origins, self._kernels, self._library = origins, kernels, kernels.library
        self._fusions = find_fusions(self._graph, self._library)
        self._fused = {node for fusion in self._fusions for node in fusion.nodes}
        self._convolved = {f.source.value for f in self._fusions if f.is_convolution}
        self._bindings: list[relax.Binding] = []
        # A variable keeps its identity in the model's layout; these are its channels-last twins.
        self._twins: dict[relax.Var, relax.Var] = {}
        self._only_channels_last: set[relax.Var] = set()
        self._emitted_constants: set[relax.Var] = set()

    def run(self) -> relax.Function:
        ending_at = {fusion.nodes[-1]: fusion for fusion in self._fusions}
        for node in self._graph.nodes:
            if node in ending_at:
                self._emit_kernel(ending_at[node])
            elif node not in self._fused:
                self._emit_generic(node)
        return with_bindings(self._graph.function, self._bindings)

    def _bind(self, var: relax.Var, value: relax.Expr) -> None:
        self._bindings.append(relax.VarBinding(var, self._kernels.builder.normalize(value)))

    def _plain(self, value: relax.Expr) -> relax.Expr:
        """Make sure that `value` is defined in the model's own layout."""
        if value in self._only_channels_last:
            self._only_channels_last.remove(value)
            order = channels_first_order(value.ty.ndim)
            self._bind(value, relax.op.permute_dims(self._twins[value], list(order)))
        elif self._graph.is_folded(value) and value not in self._emitted_constants:
            self._emitted_constants.add(value)
            self._bind(
                value,
                relax.const(tvm.runtime.tensor(np.array(self._graph.constant(value), order="C"))),
            )
        return value

    def _emit_generic(self, node: Node) -> None:
        for var in variables_in(node.binding.value):
            self._plain(var)
        self._bindings.append(node.binding)
        # A channels-last model transposes into each convolution. Our kernels read the original.
        rank = node.var.ty.ndim if node.op == "permute_dims" else 0
        if rank >= 3 and node.permutation == channels_first_order(rank):
            self._twins[node.var] = node.args[0]

    def _read(self, read: Read) -> tuple[relax.Expr, Stored]:
        own = extents_of(read.value)
        assert own is not None
        channels_last = read.value in self._twins and read.extents == own
        strides = broadcast_strides(read.extents.shape, len(read.view.dimensions), channels_last)
        placement = read.view.placement(strides)
        if channels_last:
            return self._twins[read.value], Stored(_moved_last(own), placement)
        return self._plain(read.value), Stored(own, placement)

    def _stores_channels_last(self, fusion: Fusion) -> bool:
        result = fusion.nodes[-1].var
        if not self._library.prefers_channels_last or not fusion.is_convolution:
            return False
        rearranged = result.ty.ndim != fusion.nodes[0].var.ty.ndim or any(
            node.op == "permute_dims" for node in fusion.nodes
        )
        only_read_by_kernels = all(user in self._fused for user in self._graph.users[result])
        return result in self._convolved or (only_read_by_kernels and not rearranged)

    def _emit_kernel(self, fusion: Fusion) -> None:
        result = fusion.nodes[-1].var
        extents = extents_of(result)
        assert extents is not None
        rank, channels_last = len(extents.shape), self._stores_channels_last(fusion)
        placement = fusion.view.placement(broadcast_strides(extents.shape, rank, channels_last))
        source, stored_source = self._read(fusion.source)
        operands = [self._read(read) for read in fusion.operands]
        task = ConvTask(
            fusion.shape,
            stored_source,
            fusion.steps,
            tuple(stored for _, stored in operands),
            Stored(_moved_last(extents) if channels_last else extents, placement),
        )
        kernel, name = self._kernels.for_task(task)
        arguments = [
            source,
            relax.const(tvm.runtime.tensor(kernel.pack(fusion.weights))),
            *(v for v, _ in operands),
        ]
        origins = merged(self._origins.get(node.var, ()) for node in fusion.nodes)
        self._origins[result] = origins
        if not channels_last:
            self._bind(result, relax.call_tir(name, arguments, result.ty))
            return
        shape = [result.ty.shape.values[i] for i in channels_last_order(rank)]
        twin = relax.DataflowVar("channels_last", relax.TensorType(shape, "float32"))
        self._bind(twin, relax.call_tir(name, arguments, twin.ty))
        self._twins[result], self._origins[twin] = twin, origins
        self._origins[result] = origins[-1:]
        self._only_channels_last.add(result)


def _moved_last(extents: Extents) -> Extents:
    order = channels_last_order(len(extents.shape))
    return Extents(tuple(extents.shape[i] for i in order), extents.batched)
