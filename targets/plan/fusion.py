"""Find each layer that has weights, and fuse the element-wise nodes and reshapes after it."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax

from targets.graph.declines import Declines
from targets.graph.nodes import Graph, Node, array_of
from targets.graph.symbols import Symbols
from targets.ir.blocks.format import BlockFormat
from targets.ir.blocks.weights import BlockWeights
from targets.ir.conv_task import NO_WINDOW, ConvShape, Window, epilogue_operand, epilogue_sum
from targets.ir.dtypes import INT8, LAYER_ACCUMULATORS, DType
from targets.ir.indexing import MAX_ELEMENTS, own_axes, product, size_hint, static
from targets.ir.tasks import Declined
from targets.ir.terms import Element, Shape, Size, Value
from targets.ir.traversal import substituted
from targets.ir.views import BATCH, CHANNEL, COLUMN, PLANE, ROW, View
from targets.plan.layers.blocks import UnpackedValues
from targets.plan.formulas import Formula
from targets.plan.packing import ComputedWeights, Weights
from targets.plan.quantized import (
    EPILOGUE_TYPES,
    Makers,
    bytes_of,
    is_cheap_operand,
    with_reciprocals,
)

_LAYERS = ("matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d")
MAX_PADDED_ELEMENTS = 3 * MAX_ELEMENTS // 2
MAX_ABSORBED_NODES = 32

Index = tuple[Value, ...]


@dataclass(frozen=True)
class Read:
    """A tensor that a kernel reads. Each dimension of `view` is one of its own, or is broadcast."""

    value: relax.Expr
    view: View
    dimensions: tuple[int | None, ...]


@dataclass(frozen=True)
class Fusion:
    """The nodes of one kernel, anchor first. Only the last one's value leaves it, as `view`.

    It computes the `inlined` values too, where it reads them. Others may also need those.
    """

    nodes: tuple[Node, ...]
    shape: ConvShape
    weights: Weights
    source: Read
    view: View
    epilogue: Value
    operands: tuple[Read, ...] = ()
    source_zero: int = 0
    inlined: tuple[relax.Var, ...] = ()

    @property
    def is_int8(self) -> bool:
        return str(self.weights.dtype) == INT8.dtype

    @property
    def accumulator(self) -> DType:
        return _accumulator_of(self.weights)

    @property
    def blocks(self) -> BlockFormat | None:
        return self.weights.layout.format if isinstance(self.weights, BlockWeights) else None


def find_fusions(
    graph: Graph,
    formulas: Mapping[Node, Formula],
    symbols: Symbols,
    declines: Declines,
    unpacked: UnpackedValues,
) -> list[Fusion]:
    makers = {node.var: formula for node, formula in formulas.items()}
    anchors = []
    for node in graph.nodes:
        packed = unpacked.get(node.args[1]) if node.op == "matmul" else None
        has_weights = node.op != "matmul" or packed is not None or _has_weights(node)
        if node.op in _LAYERS and has_weights:
            with declines.catching(node.var):
                anchor = _anchor(node, symbols, packed)
                anchors.append(_on_bytes(anchor, makers) if anchor.is_int8 else anchor)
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


def _on_bytes(anchor: Fusion, makers: Makers) -> Fusion:
    (node,) = anchor.nodes
    if str(node.var.ty.dtype) != anchor.accumulator or not _has_weights(node):
        raise Declined("the convolution and matmul kernels do not take these integers")
    value, zero = bytes_of(anchor.source.value, makers)
    inlined = () if value.same_as(anchor.source.value) else (anchor.source.value,)
    source = replace(anchor.source, value=value)
    return replace(anchor, source=source, source_zero=zero, inlined=inlined)


def _has_weights(node: Node) -> bool:
    return isinstance(node.args[1], tvm.ir.GenericConst)


def _weights_of(node: Node, symbols: Symbols) -> Weights:
    value = node.args[1]
    if _has_weights(node):
        return array_of(value)
    if not (shape := symbols.shape(value)) or not all(isinstance(size, int) for size in shape):
        raise Declined("the shape of its weights is known only at run time")
    return ComputedWeights(value, tuple(map(static, shape)), str(value.ty.dtype))


def _anchor(node: Node, symbols: Symbols, packed: Weights | None) -> Fusion:
    """The layer alone, with no epilogue."""
    source, result = symbols.shape(node.args[0]), symbols.shape(node.var)
    if not source or not result:
        raise Declined("its shapes are not known")
    weights = _weights_of(node, symbols) if packed is None else packed
    if str(weights.dtype) not in LAYER_ACCUMULATORS:
        raise Declined(f"the convolution and matmul kernels do not take {weights.dtype}")
    if not all(map(is_indexable, (source, result, weights.shape))):
        raise Declined(f"one of its tensors has over {MAX_ELEMENTS:,} elements")
    if packed is not None:
        return _matmul(node, source, packed, result)
    if node.op == "matmul":
        if not isinstance(weights, np.ndarray) or weights.ndim != 2:
            raise Declined("its weights are not one matrix, so they are not packed")
        return _matmul(node, source, weights.T[:, :, None], result)
    fusion = _convolution(node, source, weights, result)
    if _padded_elements(fusion.shape) > MAX_PADDED_ELEMENTS:
        raise Declined(f"its padded input has over {MAX_PADDED_ELEMENTS:,} elements")
    return fusion


def _accumulator_of(weights: Weights) -> DType:
    return LAYER_ACCUMULATORS[str(weights.dtype)]


def _padded_elements(shape: ConvShape) -> int:
    sides = (w.pad_before + w.size + w.pad_after for w in shape.hinted.windows)
    return shape.hinted.batch * shape.channels * math.prod(sides)


def is_indexable(shape: Shape) -> bool:
    """Whether a convolution's kernel can reach all of a buffer, of which it may use only a part."""
    return size_hint(product(shape)) <= MAX_ELEMENTS


def _whole(value: relax.Expr, view: View) -> Read:
    return Read(value, view, tuple(range(len(view.dimensions))))


def _convolution(node: Node, source: Shape, weights: Weights, result: Shape) -> Fusion:
    attrs, rank = node.attrs, len(weights.shape) - 2
    windows = [
        Window(
            size=source[2 + i],
            outputs=result[2 + i],
            taps=weights.shape[2 + i],
            stride=int(attrs.strides[i]),
            dilation=int(attrs.dilation[i]),
            pad_before=int(attrs.padding[i]),
            pad_after=int(attrs.padding[rank + i]),
        )
        for i in range(rank)
    ]
    planes, rows, columns = [NO_WINDOW, NO_WINDOW, *windows][-3:]
    axes = (BATCH, CHANNEL, *(PLANE, ROW, COLUMN)[3 - rank :])
    channels, filters = static(source[1]), static(result[1])
    shape = ConvShape(source[0], channels, filters, rows, columns, int(attrs.groups), planes)
    read = _whole(node.args[0], View.of(axes, source))
    sums = epilogue_sum(_accumulator_of(weights))
    return Fusion((node,), shape, weights, read, View.of(axes, result), sums)


def _matmul(node: Node, source: Shape, weights: Weights, result: Shape) -> Fusion:
    """[..., rows, columns, K] @ [K, N] is a 1x1 convolution of channels-last images."""
    padded: list[Size] = [1, 1, *source[:-1]]
    images, height, width = product(padded[:-2]), padded[-2], padded[-1]

    def view(shape: Shape) -> View:
        flat = View.of((BATCH, ROW, COLUMN, CHANNEL), (images, height, width, shape[-1]))
        reshaped = flat.reshaped(shape)
        assert reshaped is not None
        return reshaped

    filters, channels, _ = weights.shape
    rows, columns = Window(height, height), Window(width, width)
    shape = ConvShape(images, channels, filters, rows, columns, groups=1, planes=NO_WINDOW)
    read, sums = _whole(node.args[0], view(source)), epilogue_sum(_accumulator_of(weights))
    return Fusion((node,), shape, weights, read, view(result), sums)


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
