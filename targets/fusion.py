"""Find each convolution, and the element-wise and rearranging nodes that its kernel can absorb."""

import heapq
import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from targets.convolution import ConvShape, KernelLibrary, Window
from targets.epilogue import ELEMENTWISE, Earlier, Operand, Step
from targets.graph import RESHAPES, Extents, Graph, Node, extents_of
from targets.views import BATCH, CHANNEL, COLUMN, ROW, View

# Kernels index with 32 bits; the margin leaves room for padding.
MAX_ELEMENTS = 2**30
MAX_ABSORBED_NODES = 32


@dataclass(frozen=True)
class Read:
    """A tensor that a kernel reads: `value`, taken as `extents` and broadcast to `view`."""

    value: relax.Expr
    extents: Extents
    view: View


@dataclass(frozen=True)
class Fusion:
    """The nodes of one kernel, anchor first. Only the last one's value leaves it, as `view`."""

    nodes: tuple[Node, ...]
    shape: ConvShape
    weights: np.ndarray
    source: Read
    view: View
    steps: tuple[Step, ...] = ()
    operands: tuple[Read, ...] = ()

    @property
    def is_convolution(self) -> bool:
        return self.nodes[0].op != "matmul"


def find_fusions(graph: Graph, library: KernelLibrary) -> list[Fusion]:
    fusions: list[Fusion] = []
    claimed: set[Node] = set()
    for node in graph.nodes:
        if (anchor := _anchor(graph, node, library)) and library.accepts(anchor.shape):
            fusions.append(_Growth(graph, anchor).longest(claimed))
            claimed.update(fusions[-1].nodes)
    return fusions


def _anchor(graph: Graph, node: Node, library: KernelLibrary) -> Fusion | None:
    is_product = node.op == "matmul" and library.takes_matrix_products
    if not is_product and node.op not in ("nn.conv1d", "nn.conv2d"):
        return None
    source, result = extents_of(node.args[0]), extents_of(node.var)
    weights = graph.constant(node.args[1])
    if not source or not result or weights is None:
        return None
    if max(math.prod(source.shape), math.prod(result.shape), weights.size) > MAX_ELEMENTS:
        return None
    if not is_product:
        return _convolution(node, source, weights, result)
    return (
        _product(node, source, weights, result)
        if min(len(source.shape), 2) == weights.ndim == 2
        else None
    )


def _convolution(node: Node, source: Extents, weights: np.ndarray, result: Extents) -> Fusion:
    attrs = node.attrs
    windows = [
        Window(
            size=source.shape[2 + i],
            outputs=result.shape[2 + i],
            taps=weights.shape[2 + i],
            stride=int(attrs.strides[i]),
            dilation=int(attrs.dilation[i]),
            pad_before=int(attrs.padding[i]),
        )
        for i in range(weights.ndim - 2)
    ]
    axes: tuple[int, ...] = (BATCH, CHANNEL, ROW, COLUMN)
    if len(windows) == 1:
        windows, weights, axes = (
            [Window(1, 1), *windows],
            weights[:, :, None],
            (BATCH, CHANNEL, COLUMN),
        )
    batch = None if source.batched else source.shape[0]
    rows, columns = windows
    shape = ConvShape(batch, source.shape[1], result.shape[1], rows, columns, int(attrs.groups))
    read = Read(node.args[0], source, View.of(axes, source.shape))
    return Fusion((node,), shape, weights, read, View.of(axes, result.shape))


def _product(node: Node, source: Extents, weights: np.ndarray, result: Extents) -> Fusion:
    """[batch, ..., K] @ [K, N] is a 1x1 convolution of one channels-last row."""
    images, length = source.shape[0], math.prod(source.shape[1:-1])

    def view(extents: Extents) -> View:
        flat = View.of((BATCH, COLUMN, CHANNEL), (images, length, extents.shape[-1]))
        reshaped = flat.reshaped(extents.shape)
        assert reshaped is not None
        return reshaped

    channels, filters = weights.shape
    batch = None if source.batched else images
    shape = ConvShape(batch, channels, filters, Window(1, 1), Window(length, length))
    read = Read(node.args[0], source, view(source))
    return Fusion((node,), shape, weights.T[:, :, None, None], read, view(result))


class _Growth:
    """Extends a fusion node by node, in the graph's order."""

    def __init__(self, graph: Graph, anchor: Fusion) -> None:
        self._graph = graph
        self._fusion = anchor
        self._values = {anchor.nodes[0].var: (Earlier(0), anchor.view)}

    def longest(self, claimed: set[Node]) -> Fusion:
        best = self._fusion
        waiting = {user.position: user for user in self._graph.users[best.nodes[0].var]}
        order = sorted(waiting)
        while order and len(self._fusion.nodes) <= MAX_ABSORBED_NODES:
            node = waiting.pop(heapq.heappop(order))
            if node in claimed or not self._absorb(node):
                break
            # With no other user waiting, nothing but this node's value is needed outside.
            if not waiting and self._values[node.var][0].index == len(self._fusion.steps):
                best = self._fusion
            for user in self._graph.users[node.var]:
                if user.position not in waiting:
                    waiting[user.position] = user
                    heapq.heappush(order, user.position)
        return best

    def _absorb(self, node: Node) -> bool:
        extents = extents_of(node.var)
        if extents is None or extents.batched != self._fusion.source.extents.batched:
            return False
        if node.op in ELEMENTWISE:
            return self._absorb_elementwise(node, extents)
        if node.op not in (*RESHAPES, "permute_dims") or node.args[0] not in self._values:
            return False
        if extents.batched and extents.shape[0] != self._fusion.source.extents.shape[0]:
            return False
        value, before = self._values[node.args[0]]
        if math.prod(extents.shape) != math.prod(d.extent for ds in before.dimensions for d in ds):
            return False
        is_transpose = node.op == "permute_dims"
        view = (
            before.transposed(node.permutation) if is_transpose else before.reshaped(extents.shape)
        )
        if view is None:
            return False
        self._values[node.var] = value, view
        self._fusion = replace(self._fusion, nodes=(*self._fusion.nodes, node), view=view)
        return True

    def _absorb_elementwise(self, node: Node, extents: Extents) -> bool:
        inside = [a for a in node.args if a in self._values]
        views = {self._values[a][1] for a in inside}
        if len(views) != 1 or any(extents_of(a) != extents for a in inside):
            return False
        (view,) = views
        operands = list(self._fusion.operands)
        arguments: list[Earlier | Operand | float] = []
        for argument in node.args:
            constant = self._graph.constant(argument)
            if argument in self._values:
                arguments.append(self._values[argument][0])
            elif constant is not None and constant.size == 1:
                arguments.append(float(constant.item()))
            elif operand := _operand_extents(node, argument, extents):
                arguments.append(Operand(len(operands)))
                operands.append(Read(argument, operand, view))
            else:
                return False
        if node.op == "nn.leakyrelu":
            arguments.append(float(node.attrs.alpha))
        steps = (*self._fusion.steps, Step(str(node.op), tuple(arguments)))
        self._values[node.var] = Earlier(len(steps)), view
        nodes = (*self._fusion.nodes, node)
        self._fusion = replace(
            self._fusion, nodes=nodes, view=view, steps=steps, operands=tuple(operands)
        )
        return True


def _operand_extents(node: Node, argument: relax.Expr, result: Extents) -> Extents | None:
    extents = extents_of(argument)
    if extents is None or node.op != "nn.prelu" or argument.same_as(node.args[0]):
        return extents
    # PRelu's slopes lie along its axis, not along the last.
    axis = int(node.attrs.axis) % len(result.shape)
    return Extents(extents.shape + (1,) * (len(result.shape) - 1 - axis))
