"""Read each convolution, and each matmul with weights, as a layer with no epilogue yet."""

import math
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax

from targets.graph.declines import Declines
from targets.graph.nodes import Graph, Node, array_of
from targets.graph.symbols import Symbols
from targets.ir.conv_task import NO_WINDOW, ConvShape, Window, epilogue_sum
from targets.ir.dtypes import LAYER_ACCUMULATORS
from targets.ir.indexing import MAX_ELEMENTS, product, static
from targets.ir.tasks import Declined
from targets.ir.terms import Shape, Size
from targets.ir.views import BATCH, CHANNEL, COLUMN, PLANE, ROW, View
from targets.plan.fusion import Fusion, Read, accumulator_of, is_indexable
from targets.plan.layers.blocks import UnpackedValues
from targets.plan.packing import ComputedWeights, Weights
from targets.plan.quantized import (
    Makers,
    bytes_of,
)

_LAYERS = ("matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d")
MAX_PADDED_ELEMENTS = 3 * MAX_ELEMENTS // 2


def find_anchors(
    graph: Graph, makers: Makers, symbols: Symbols, declines: Declines, unpacked: UnpackedValues
) -> list[Fusion]:
    anchors = []
    for node in graph.nodes:
        packed = unpacked.get(node.args[1]) if node.op == "matmul" else None
        has_weights = node.op != "matmul" or packed is not None or _has_weights(node)
        if node.op in _LAYERS and has_weights:
            with declines.catching(node.var):
                anchor = _anchor(node, symbols, packed)
                anchors.append(_on_bytes(anchor, makers) if anchor.is_int8 else anchor)
    return anchors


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


def _padded_elements(shape: ConvShape) -> int:
    sides = (w.pad_before + w.size + w.pad_after for w in shape.hinted.windows)
    return shape.hinted.batch * shape.channels * math.prod(sides)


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
    sums = epilogue_sum(accumulator_of(weights))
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
    read, sums = _whole(node.args[0], view(source)), epilogue_sum(accumulator_of(weights))
    return Fusion((node,), shape, weights, read, view(result), sums)
