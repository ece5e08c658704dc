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
from targets.ir.dtypes import ACCUMULATORS, DType
from targets.ir.indexing import MAX_ELEMENTS, own_axes, product, size_hint, static
from targets.ir.tasks import Declined
from targets.ir.terms import Axis, Branch, Element, Reduce, Shape, Size, Value
from targets.ir.traversal import substituted, walk
from targets.ir.views import BATCH, CHANNEL, COLUMN, PLANE, ROW, View
from targets.plan.block_layers import UnpackedValues
from targets.plan.formulas import Formula
from targets.plan.packing import ComputedWeights, Weights

_LAYERS = ("matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d")
MAX_PADDED_ELEMENTS = 3 * MAX_ELEMENTS // 2
MAX_ABSORBED_NODES = 32


@dataclass(frozen=True)
class Read:
    """A tensor that a kernel reads. Each dimension of `view` is one of its own, or is broadcast."""

    value: relax.Expr
    view: View
    dimensions: tuple[int | None, ...]


@dataclass(frozen=True)
class Fusion:
    """The nodes of one kernel, anchor first. Only the last one's value leaves it, as `view`."""

    nodes: tuple[Node, ...]
    shape: ConvShape
    weights: Weights
    source: Read
    view: View
    epilogue: Value
    operands: tuple[Read, ...] = ()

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
    fusions: list[Fusion] = []
    claimed: set[Node] = set()
    for node in graph.nodes:
        packed = unpacked.get(node.args[1]) if node.op == "matmul" else None
        has_weights = node.op != "matmul" or packed is not None or _has_weights(node)
        if node.op not in _LAYERS or not has_weights:
            continue
        with declines.catching(node.var):
            fuser = EpilogueFuser(graph, formulas, symbols, _anchor(node, symbols, packed))
            fusions.append(fuser.longest(claimed, declines))
            claimed.update(fusions[-1].nodes)
    for node in claimed:
        declines.withdraw(node.var)
    return fusions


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
    if str(weights.dtype) not in ACCUMULATORS:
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
    return ACCUMULATORS[str(weights.dtype)]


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
    """Extends a fusion node by node, in the graph's order."""

    def __init__(
        self, graph: Graph, formulas: Mapping[Node, Formula], symbols: Symbols, anchor: Fusion
    ) -> None:
        self._graph, self._formulas, self._symbols = graph, formulas, symbols
        self._fusion, self._dtype = anchor, anchor.accumulator
        self._values = {anchor.nodes[0].var: (anchor.epilogue, anchor.view)}

    def longest(self, claimed: set[Node], declines: Declines) -> Fusion:
        best = self._fusion
        waiting = {user.position: user for user in self._graph.users[best.nodes[0].var]}
        order = sorted(waiting)
        while order and len(self._fusion.nodes) <= MAX_ABSORBED_NODES:
            if (node := waiting.pop(heapq.heappop(order))) in claimed:
                break
            try:
                self._absorb(node)
            except Declined as reason:
                if node in self._formulas:  # Any other keeps the reason why it is no formula.
                    declines.note(node.var, f"not fused into the layer before it: {reason}")
                break
            # With no other user waiting, nothing but this node's value is needed outside.
            if not waiting and str(node.var.ty.dtype) == self._dtype:
                best = self._fusion
            for user in self._graph.users[node.var]:
                if user.position not in waiting:
                    waiting[user.position] = user
                    heapq.heappush(order, user.position)
        return best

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
        self._extend(node, value, view, self._fusion.operands)

    def _absorb_formula(self, node: Node, formula: Formula) -> None:
        """It must read the fusion's values in their own places, and others by broadcasting."""
        inside = [value for value in formula.inputs if value in self._values]
        views, axes = {self._values[value][1] for value in inside}, own_axes(formula.shape)
        if len(views) != 1 or any(self._symbols.shape(x) != formula.shape for x in inside):
            raise Declined("it changes the shape of the layer's result")
        (view,), operands = views, list(self._fusion.operands)
        leaves: dict[Element, Value] = {}
        for read in formula.reads:
            value, index = formula.inputs[read.source], read.index
            moving = [i for i in index if i != 0]
            if value in self._values and index == axes:
                leaves[read] = self._values[value][0]
            elif value in self._values or len(moving) != len(set(moving) & set(axes)):
                raise Declined("it reads elements at other positions than its own")
            elif read.dtype != self._dtype:
                raise Declined(f"it has an input of type {read.dtype}")
            else:
                leaves[read] = epilogue_operand(self._dtype, len(operands))
                operands.append(
                    Read(value, view, tuple(index.index(a) if a in moving else None for a in axes))
                )
        outside_reads = walk(formula.body, enters=lambda term: not isinstance(term, Element))
        if any(isinstance(term, Axis | Reduce | Branch) for term in outside_reads):
            raise Declined("it reduces, branches or depends on its position")
        self._extend(node, substituted(formula.body, leaves), view, tuple(operands))

    def _extend(self, node: Node, value: Value, view: View, operands: tuple[Read, ...]) -> None:
        self._values[node.var] = value, view
        nodes = (*self._fusion.nodes, node)
        self._fusion = replace(
            self._fusion, nodes=nodes, view=view, epilogue=value, operands=operands
        )
