"""Rewrite a Relax function to call our kernels, as its plan says.

Only a generic kernel sees the model's own layout, and a copy is made only where they meet.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tvm import relax

from targets.graph.caches import CacheOperation
from targets.graph.nodes import Graph, Node, variables_in, with_bindings
from targets.ir.conv_task import ConvTask, KernelOperand
from targets.ir.dtypes import TaskTypes
from targets.ir.formula_task import Parameter
from targets.ir.strided import Order, Strided, index_before_split, plain_order
from targets.ir.terms import Shape
from targets.ir.views import View
from targets.plan.buffers import BufferPlanner
from targets.plan.caches.lowering import lower_cache_operation
from targets.plan.formulas import Formula, view_formula
from targets.plan.fusion import Fusion, Read, is_indexable
from targets.plan.inlining import Deferred
from targets.plan.kernel_calls import Calls
from targets.plan.packing import ComputedWeights
from targets.plan.precision import Precisions
from targets.plan.products.matmuls import lower_matmul
from targets.plan.products.repeats import index_before_reshape, is_repeated, only_feeds_matmuls
from targets.plan.quantized import prologue_of, wide_pairs_of
from targets.plan.siblings import extents_of, merged_fusion, strides_within


@dataclass
class FunctionPlan:
    """What the planner's passes have decided about one Relax function. Each fills in one field."""

    function: relax.Function
    graph: Graph
    formulas: dict[Node, Formula] = field(default_factory=dict)
    cache_operations: dict[Node, CacheOperation] = field(default_factory=dict)
    fusions: list[Fusion] = field(default_factory=list)
    precisions: Precisions = field(init=False)
    siblings: list[list[Fusion]] = field(default_factory=list)
    # Of the values that `precisions` would keep in fp16, those that lowering did put in memory.
    narrowed: set[relax.Expr] = field(default_factory=set)

    def types_of(self, fusion: Fusion) -> TaskTypes:
        result = self.precisions.stored_type(fusion.nodes[-1].var)
        return TaskTypes(self.precisions.of_layer(fusion), fusion.accumulator, result)

    @functools.cached_property
    def fused(self) -> set[Node]:
        return {node for fusion in self.fusions for node in fusion.nodes}

    def _takes_any_layout(self, node: Node) -> bool:
        if self.precisions.is_free_cast(self.formulas.get(node)):
            return any(map(self._takes_any_layout, self.graph.users[node.var]))
        is_ours = node in self.fused or node in self.formulas or node in self.cache_operations
        return is_ours or node.op == "reshape"

    def goes_channels_last(self, fusion: Fusion) -> bool:
        return any(map(self._takes_any_layout, self.graph.users[fusion.nodes[-1].var]))

    def concatenation_of(self, fusion: Fusion) -> tuple[relax.Var, Formula] | None:
        """A concatenation that the layer can write into, since its sizes are known in time."""
        for user in self.graph.users[fusion.nodes[-1].var]:
            formula = self.formulas.get(user)
            if (
                formula
                and formula.kind == "concat"
                and isinstance(formula.shape[formula.joined_axis], int)
                and is_indexable(formula.shape)
            ):
                return user.var, formula
        return None


def lowered_function(plan: FunctionPlan, calls: Calls) -> relax.Function:
    return with_bindings(plan.function, _Lowering(plan, calls).run())


class _Lowering:
    def __init__(self, plan: FunctionPlan, calls: Calls) -> None:
        self._plan, self._graph, self._calls = plan, plan.graph, calls
        self._buffers = BufferPlanner(plan.graph, calls, plan.precisions, lower_matmul)
        self._absorbed = set(plan.fused)

    def run(self) -> list[relax.Binding]:
        layers = self._layers()
        for node in self._graph.nodes:
            if node in layers:
                layers[node]()
            elif node not in self._absorbed:
                self._lower(node)
        self._plan.narrowed = self._buffers.narrowed()
        return self._calls.bindings

    def _layers(self) -> dict[Node, Callable[[], None]]:
        """A layer is emitted at its last node, and merged ones at the earliest of those."""
        layers: dict[Node, Callable[[], None]] = {
            fusion.nodes[-1]: functools.partial(self._convolve, fusion)
            for fusion in self._plan.fusions
        }
        for group in self._plan.siblings:
            first, *others = sorted((f.nodes[-1] for f in group), key=lambda last: last.position)
            layers[first] = functools.partial(self._convolve_together, group)
            for node in others:
                del layers[node]
        return layers

    def _lower(self, node: Node) -> None:
        operation = self._plan.cache_operations.get(node)
        if formula := self._plan.formulas.get(node):
            users = self._graph.users[node.var]
            is_for_cache = len(users) == 1 and users[0] in self._plan.cache_operations
            self._buffers.defer(node.var, formula, must_wait=is_for_cache)
        elif (shape := self._new_shape(node)) is not None:
            self._calls.declines.withdraw(node.var)
            if not self._keeps_repeats(node, shape) and not self._rearranges_in_place(node, shape):
                self._buffers.reshape(node.var, node.args[0], shape)
        elif not (operation and lower_cache_operation(self._buffers, node, operation)):
            for var in variables_in(node.binding.value):
                self._buffers.define(var)
            self._calls.bindings.append(node.binding)

    def _new_shape(self, node: Node) -> Shape | None:
        return self._calls.symbols.shape(node.var) if node.op == "reshape" else None

    def _keeps_repeats(self, node: Node, shape: Shape) -> bool:
        """Defer a reshape of grouped heads, which would otherwise store each of them again."""
        source, buffers, plan = node.args[0], self._buffers, self._plan
        if not only_feeds_matmuls(node, plan.graph, plan.formulas, plan.fused):
            return False
        before, found = buffers.shape(source), buffers.of(source)
        is_free = isinstance(found, Strided) and found.reshaped(shape) is not None
        if is_free or index_before_split(before, shape) or not is_repeated(buffers, source):
            return False
        buffers.defer(node.var, view_formula(source, shape, index_before_reshape(before, shape)))
        return True

    def _rearranges_in_place(self, node: Node, shape: Shape) -> bool:
        """Skip a reshape that would need a copy, if those after it undo the need.

        An exported attention merges the batch with the heads, transposes, and parts them again.
        """
        source = self._buffers.of(node.args[0])
        if not isinstance(source, Strided) or source.reshaped(shape) is not None:
            return False
        view, chain = View.whole(source.shape).reshaped(shape), [node]
        while view is not None and len(users := self._graph.users[chain[-1].var]) == 1:
            (user,), sizes = users, self._calls.symbols.shape(users[0].var)
            if user.op not in ("reshape", "permute_dims") or sizes is None:
                return False
            chain.append(user)
            view = (
                view.reshaped(sizes) if user.op == "reshape" else view.transposed(user.permutation)
            )
            if view and (strides := view.strides(dict(enumerate(source.strides)))):
                self._buffers.put(user.var, replace(source, shape=sizes, strides=strides))
                self._absorbed.update(chain)
                for each in chain:
                    self._calls.declines.withdraw(each.var)
                return True
        return False

    def _read(self, read: Read, order: Order | None = None) -> tuple[relax.Expr, KernelOperand]:
        """`order` suits the kernel, and is used if the value has yet to be computed."""
        waiting = self._buffers.of(read.value)
        is_free = (
            isinstance(waiting, Deferred)
            and not waiting.formula.is_view
            and waiting.formula.kind != "concat"
        )
        tensor = self._buffers.stored(read.value, order if is_free else None)
        if not is_indexable(self._calls.parameter(tensor.buffer).shape):
            tensor = self._buffers.stored(read.value, order or plain_order(tensor.shape))
        strides = [
            0 if dimension is None else tensor.strides[dimension] for dimension in read.dimensions
        ]
        return tensor.buffer, KernelOperand(
            self._calls.parameter(tensor.buffer), read.view.placement(strides, tensor.offset)
        )

    def _call(
        self, fusion: Fusion, place: Strided, parameter: Parameter, into: relax.Var | None = None
    ) -> relax.Var:
        order = fusion.source.view.channels_last_order()
        may_quantize = fusion.is_int8 and self._calls.library.takes_prologue(fusion.shape)
        prologue = prologue_of(fusion.source.value, self._buffers.of) if may_quantize else None
        read = replace(fusion.source, value=prologue.source) if prologue else fusion.source
        buffers, (source, *operands) = zip(
            self._read(read, order), *map(self._read, fusion.operands), strict=True
        )
        result = KernelOperand(parameter, fusion.view.placement(place.strides, place.offset))
        types = replace(self._plan.types_of(fusion), result=parameter.dtype)
        is_exact = self._plan.precisions.needs_exact_products(fusion)
        task = ConvTask(
            fusion.shape,
            source,
            fusion.epilogue,
            tuple(operands),
            result,
            types,
            is_exact,
            blocks=fusion.blocks,
            source_zero=fusion.source_zero,
            prologue=prologue.term if prologue else None,
            wide_pairs=wide_pairs_of(fusion) if self._calls.library.reads_wide_pairs else 1.0,
        )
        if isinstance(weights := fusion.weights, ComputedWeights):
            dense = self._buffers.stored(weights.value, plain_order(weights.shape))
            weights = replace(weights, value=dense.buffer)
        computed = [*(node.var for node in fusion.nodes), *fusion.inlined]
        computed += prologue.computed if prologue else ()
        return self._calls.call(task, buffers, computed, into, weights)

    def _convolve_together(self, group: list[Fusion]) -> None:
        whole = merged_fusion(group)
        shape, offset = extents_of(whole, whole.shape.filters), 0
        buffer = self._call(
            whole,
            Strided.dense(whole.source.value, shape, plain_order(shape)),
            Parameter(self._plan.types_of(group[0]).result, shape),
        )
        for fusion in group:
            var, strides = fusion.nodes[-1].var, strides_within(fusion, whole.shape.filters)
            assert strides is not None
            self._buffers.put(
                var,
                Strided(buffer, self._calls.parameter(var).shape, strides, offset, is_whole=False),
            )
            offset += fusion.shape.filters

    def _convolve(self, fusion: Fusion) -> None:
        var, write = fusion.nodes[-1].var, functools.partial(self._call, fusion)
        shape = self._calls.parameter(var).shape
        order = (
            fusion.view.channels_last_order()
            if self._plan.goes_channels_last(fusion)
            else plain_order(shape)
        )
        if joining := self._plan.concatenation_of(fusion):
            return self._buffers.write_part(var, *joining, order, write)
        parameter = Parameter(
            self._plan.types_of(fusion).result, tuple(shape[dimension] for dimension in order)
        )
        buffer = write(Strided.dense(var, shape, order), parameter, None)
        self._buffers.put(var, Strided.dense(buffer, shape, order))
