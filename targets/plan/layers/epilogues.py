"""Fuse the element-wise nodes and reshapes after each layer into its kernel."""

import heapq
from collections.abc import Mapping
from dataclasses import replace

from tvm import relax

from targets.graph.declines import Declines
from targets.graph.nodes import Graph, Node
from targets.graph.symbols import Symbols
from targets.ir.conv_task import epilogue_operand
from targets.ir.indexing import own_axes
from targets.ir.tasks import Declined
from targets.ir.terms import Element, Value
from targets.ir.traversal import substituted
from targets.ir.views import View
from targets.plan.formulas import Formula
from targets.plan.fusion import Fusion, Read
from targets.plan.layers.anchors import find_anchors
from targets.plan.layers.blocks import UnpackedValues
from targets.plan.quantized import (
    EPILOGUE_TYPES,
    Makers,
    is_cheap_operand,
    with_reciprocals,
)

MAX_ABSORBED_NODES = 32

Index = tuple[Value, ...]


def find_fusions(
    graph: Graph,
    formulas: Mapping[Node, Formula],
    symbols: Symbols,
    declines: Declines,
    unpacked: UnpackedValues,
) -> list[Fusion]:
    makers = {node.var: formula for node, formula in formulas.items()}
    anchors = find_anchors(graph, makers, symbols, declines, unpacked)
    is_quantized = any(anchor.is_int8 for anchor in anchors)
    fusions: list[Fusion] = []
    claimed: set[Node] = set()
    # Another layer reads what these are made of, so that must stay in memory.
    inlined = {var for anchor in anchors for var in anchor.inlined}
    for anchor in anchors:
        fuser = EpilogueFuser(graph, formulas, symbols, anchor, makers if is_quantized else None)
        fusion = fuser.longest(claimed, inlined, declines)
        if fusion.is_int8:
            fusion = replace(fusion, epilogue=with_reciprocals(fusion.epilogue))
        fusions.append(fusion)
        claimed.update(fusion.nodes)
        inlined.update(fusion.inlined)
        for node in fusion.nodes:
            makers.pop(node.var, None)
    for node in claimed:
        declines.withdraw(node.var)
    return fusions


class EpilogueFuser:
    """Extends a fusion node by node, in the graph's order.

    In a quantized graph it is given the `makers` of the values that it may compute for itself.
    """

    def __init__(
        self,
        graph: Graph,
        formulas: Mapping[Node, Formula],
        symbols: Symbols,
        anchor: Fusion,
        makers: Makers | None,
    ) -> None:
        self._graph, self._formulas, self._symbols = graph, formulas, symbols
        self._fusion, self._makers = anchor, makers or {}
        self._dtypes = (anchor.accumulator,) if makers is None else EPILOGUE_TYPES
        self._values = {anchor.nodes[0].var: (anchor.epilogue, anchor.view)}

    def longest(self, claimed: set[Node], inlined: set[relax.Var], declines: Declines) -> Fusion:
        best = self._fusion
        waiting = {user.position: user for user in self._graph.users[best.nodes[0].var]}
        order = sorted(waiting)
        while order and len(self._fusion.nodes) <= MAX_ABSORBED_NODES:
            if (node := waiting.pop(heapq.heappop(order))) in claimed or node.var in inlined:
                break
            try:
                self._absorb(node)
            except Declined as reason:
                if node in self._formulas:  # Any other keeps the reason why it is no formula.
                    declines.note(node.var, f"not fused into the layer before it: {reason}")
                break
            # With no other user waiting, nothing but this node's value is needed outside.
            if not waiting and self._can_end_at(node):
                best = self._fusion
            for user in self._graph.users[node.var]:
                if user.position not in waiting:
                    waiting[user.position] = user
                    heapq.heappush(order, user.position)
        return best

    def _can_end_at(self, node: Node) -> bool:
        """Bytes are less to store than their floats, if every reader can make those itself."""
        formula, readers = self._formulas.get(node), self._graph.users[node.var]
        if self._makers and formula and formula.is_dequantization:
            kinds = (getattr(self._formulas.get(reader), "kind", None) for reader in readers)
            if all(kind in ("plain", "softmax") for kind in kinds):
                return False
        return str(node.var.ty.dtype) in self._dtypes

    def _absorb(self, node: Node) -> None:
        if node.op not in ("reshape", "permute_dims"):
            if not (formula := self._formulas.get(node)) or formula.kind != "plain":
                raise Declined("it is not element-wise")
            return self._absorb_formula(node, formula)
        (value, before), shape = self._values[node.args[0]], self._symbols.shape(node.var)
        assert shape is not None
        view = (
            before.reshaped(shape) if node.op == "reshape" else before.transposed(node.permutation)
        )
        if view is None:
            raise Declined("its new shape cuts across the layer's axes")
        self._extend(node, value, view)

    def _absorb_formula(self, node: Node, formula: Formula) -> None:
        """It must read the fusion's values in their own places, and others by broadcasting."""
        inside = [value for value in formula.inputs if value in self._values]
        views, axes = {self._values[value][1] for value in inside}, own_axes(formula.shape)
        if len(views) != 1 or any(self._symbols.shape(x) != formula.shape for x in inside):
            raise Declined("it changes the shape of the layer's result")
        (view,) = views
        for read in formula.reads:
            moving = [i for i in read.index if i != 0]
            is_inside = formula.inputs[read.source] in self._values
            if read.index != axes if is_inside else len(moving) != len(set(moving) & set(axes)):
                raise Declined("it reads elements at other positions than its own")
        if not formula.is_elementwise:
            raise Declined("it reduces, branches or depends on its position")
        self._extend(node, self._term(formula, axes, view, axes), view)

    def _term(self, formula: Formula, index: Index, view: View, axes: Index) -> Value:
        """The formula's element at `index`, which is made of the `axes` of the fusion's `view`."""
        places: dict[Value, Value] = dict(zip(own_axes(formula.shape), index, strict=True))
        leaves: dict[Element, Value] = {}
        for read in formula.reads:
            value, at = formula.inputs[read.source], tuple(i and places[i] for i in read.index)
            if value in self._values:
                if at != axes or self._values[value][1] != view:
                    raise Declined("it reads elements at other positions than its own")
                leaves[read] = self._values[value][0]
            elif is_cheap_operand(value, self._makers):
                leaves[read] = self._term(self._makers[value], at, view, axes)
                self._fusion = replace(self._fusion, inlined=(*self._fusion.inlined, value))
            elif read.dtype not in self._dtypes:
                raise Declined(f"it has an input of type {read.dtype}")
            else:
                dimensions = tuple(at.index(a) if a != 0 and a in at else None for a in axes)
                operands = (*self._fusion.operands, Read(value, view, dimensions))
                leaves[read] = epilogue_operand(read.dtype, len(operands) - 1)
                self._fusion = replace(self._fusion, operands=operands)
        return substituted(formula.body, leaves)

    def _extend(self, node: Node, value: Value, view: View) -> None:
        self._values[node.var] = value, view
        nodes = (*self._fusion.nodes, node)
        self._fusion = replace(self._fusion, nodes=nodes, view=view, epilogue=value)
