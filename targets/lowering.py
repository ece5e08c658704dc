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
from targets.graph import Extents, Graph, Node, extents_of, variables_in
from targets.provenance import Origins, merged, spread_origins
from targets.views import broadcast_strides, channels_first_order, channels_last_order


@dataclass(frozen=True)
class Lowered:
    """`flops` has an entry for each of our kernels: the work of one call, where it is static."""

    module: tvm.IRModule
    origins: Origins
    flops: dict[str, int | None]


def lower_to_kernels(module: tvm.IRModule, origins: Origins, library: KernelLibrary) -> Lowered:
    blocks = module["main"].body.blocks
    # A function with control flow has no dataflow block, and stays generic.
    if len(blocks) != 1 or not isinstance(blocks[0], relax.DataflowBlock):
        return Lowered(module, origins, {})
    return _Lowering(module, origins, library).run()


class _Lowering:
    def __init__(self, module: tvm.IRModule, origins: Origins, library: KernelLibrary) -> None:
        self._graph = Graph(module["main"])
        self._library = library
        self._origins = dict(origins)
        others = {name: f for name, f in module.functions_items() if name.name_hint != "main"}
        self._builder = relax.BlockBuilder(tvm.IRModule(others))
        self._fusions = find_fusions(self._graph, library)
        self._fused = {node for fusion in self._fusions for node in fusion.nodes}
        self._convolved = {f.source.value for f in self._fusions if f.is_convolution}
        self._kernels: dict[ConvTask, tuple[ConvKernel, relax.GlobalVar]] = {}
        self._flops: dict[str, int | None] = {}
        # A variable keeps its identity in the model's layout; these are its channels-last twins.
        self._twins: dict[relax.Var, relax.Var] = {}
        self._only_channels_last: set[relax.Var] = set()
        self._emitted_constants: set[relax.Var] = set()

    def run(self) -> Lowered:
        function, builder = self._graph.function, self._builder
        ending_at = {fusion.nodes[-1]: fusion for fusion in self._fusions}
        with builder.function("main", function.params, attrs=dict(function.attrs)):
            with builder.dataflow():
                for node in self._graph.nodes:
                    if node in ending_at:
                        self._emit_kernel(ending_at[node])
                    elif node not in self._fused:
                        self._emit_generic(node)
            builder.emit_func_output(function.body.body)
        module = relax.transform.DeadCodeElimination()(builder.get())
        return Lowered(module, spread_origins(module["main"], self._origins), self._flops)

    def _bind(self, var: relax.Var, value: relax.Expr) -> None:
        self._builder.emit_normalized(relax.VarBinding(var, self._builder.normalize(value)))

    def _plain(self, value: relax.Expr) -> relax.Expr:
        """Make sure that `value` is defined in the model's own layout."""
        if value in self._only_channels_last:
            self._only_channels_last.remove(value)
            order = channels_first_order(value.ty.ndim)
            self._bind(value, relax.op.permute_dims(self._twins[value], list(order)))
        elif self._graph.is_folded(value) and value not in self._emitted_constants:
            self._emitted_constants.add(value)
            self._bind(value, relax.const(np.array(self._graph.constant(value), order="C")))
        return value

    def _emit_generic(self, node: Node) -> None:
        for var in variables_in(node.binding.value):
            self._plain(var)
        self._builder.emit_normalized(node.binding)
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
        kernel, name = self._kernel_for(task)
        arguments = [source, relax.const(kernel.pack(fusion.weights)), *(v for v, _ in operands)]
        origins = merged(self._origins.get(node.var, ()) for node in fusion.nodes)
        self._origins[result] = origins
        if not channels_last:
            self._bind(result, relax.call_tir(name, arguments, result.ty))
            return
        shape = [result.ty.shape.values[i] for i in channels_last_order(rank)]
        twin = self._builder.emit(
            relax.call_tir(name, arguments, relax.TensorType(shape, "float32"))
        )
        self._twins[result], self._origins[twin] = twin, origins
        self._origins[result] = origins[-1:]
        self._only_channels_last.add(result)

    def _kernel_for(self, task: ConvTask) -> tuple[ConvKernel, relax.GlobalVar]:
        if task not in self._kernels:
            kernel = self._library.build(task)
            name = self._builder.add_func(kernel.function, f"{kernel.name}_{len(self._kernels)}")
            self._kernels[task] = kernel, name
            self._flops[name.name_hint] = task.shape.flops
        return self._kernels[task]


def _moved_last(extents: Extents) -> Extents:
    order = channels_last_order(len(extents.shape))
    return Extents(tuple(extents.shape[i] for i in order), extents.batched)
