"""Write int8 layers in standard ONNX, with QuantizeLinear and DequantizeLinear.

A tensor is quantized where it is made, after any activation or residual sum, so that the layer
that makes it can store 8 bits. Its other readers then take those 8 bits too.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from frontends.graph.traversal import names_read
from pipeline.quantizing.graphs.constants import Constants
from pipeline.quantizing.graphs.layers import Layer
from pipeline.quantizing.graphs.writing import GraphWriter, finish_matmul

# DequantizeLinear takes a scale for each filter from this opset on.
FIRST_OPSET = 13
_FIRST_WITH_AXES_AS_INPUT = 18
# These may read a tensor's 8 bits in place of its floats, if convolutions read them anyway.
_FOLLOWERS = frozenset({
    "Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool", "Mul", "ReduceMean", "Resize",
    "Shape", "Sum",
})  # fmt: skip
_SMALLEST_STEP = 1e-30
_MIDDLE = 128


@dataclass(frozen=True, eq=False)
class Activation:
    """A tensor's channels are divided by `smoothing`, and it becomes uint8 with this `scale`.

    Without a scale, each row gets the least that covers it, as the model runs.
    """

    smoothing: np.ndarray | None = None
    scale: float | None = None
    zero: int = _MIDDLE


@dataclass(frozen=True)
class Int8Layer:
    """A matmul's `integers` are [channels, filters]. A table has no `activation`."""

    integers: onnx.TensorProto
    scales: onnx.TensorProto
    activation: Activation | None


class QdqWriter:
    """`replacements` gives what `write` needs to make these `layers` int8."""

    def __init__(
        self,
        write: GraphWriter,
        graph: onnx.GraphProto,
        constants: Constants,
        layers: Mapping[Layer, Int8Layer],
    ) -> None:
        self._write, self._constants, self._layers = write, constants, layers
        self._makers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in dict.fromkeys(names_read(node)):
                self._readers[name].append(node)
        self._outputs = {value.name for value in graph.output}
        convolutions = [layer for layer in layers if layer.kind == "conv"]
        self._convolved = {layer.result for layer in convolutions}
        # The tensors that no node will read as floats, each with a layer that reads it.
        self._only_8_bits = {x.source: x for x in convolutions if self._needs_no_floats(x)}
        self._written: dict[tuple[str, Activation | None], tuple[str, str | None]] = {}

    def replacements(self) -> dict[str, Callable[[], str]]:
        readers = (node for name in self._only_8_bits for node in self._readers[name])
        found = {node.output[0]: functools.partial(self._follower, node) for node in readers}
        found |= {layer.result: functools.partial(self._layer, layer) for layer in self._layers}
        return {**found}

    def _needs_no_floats(self, layer: Layer) -> bool:
        def can_follow(node: onnx.NodeProto) -> bool:
            is_known = node.op_type in _FOLLOWERS and not node.domain and len(node.output) == 1
            return is_known or node.output[0] in self._convolved

        is_inner = layer.source in self._makers and layer.source not in self._outputs
        is_free = all(map(can_follow, self._readers[layer.source]))
        return is_inner and is_free and layer.dtype == np.float32

    def _follower(self, node: onnx.NodeProto) -> str:
        def floats(name: str) -> str:
            if (layer := self._only_8_bits.get(name)) is None:
                return name
            rounded, activation = self._source(layer)[0], self._layers[layer].activation
            assert activation
            return self._by_channel(rounded, activation.smoothing, layer)

        result = self._write.add_like(node, *map(floats, node.input))
        self._write.name_last(node.name)
        return result

    def _layer(self, layer: Layer) -> str:
        write, own, node = self._write, self._layers[layer], layer.node
        integers, scales = write.tensor(own.integers, "weights"), write.tensor(own.scales, "scales")
        if layer.kind == "table":  # DequantizeLinear would have other engines widen all its rows.
            rows = write.add("Gather", integers, layer.source)
            write.name_last(node.name)
            steps = write.add("Gather", scales, layer.source)
            rows = write.add("Mul", write.cast(rows, np.int8, np.float32), steps)
            return write.cast(rows, np.float32, layer.dtype)
        source, row_scales = self._source(layer)
        zeros = write.constant(np.zeros(layer.shape[0]), "zeros", np.int8)
        axis = int(layer.kind == "matmul")
        weights = write.add("DequantizeLinear", integers, scales, zeros, axis=axis)
        if layer.kind == "conv":
            bias = [write.cast(name, layer.dtype, np.float32) for name in node.input[2:] if name]
            result = write.add_like(node, source, weights, *bias)
            write.name_last(node.name)
            return write.cast(result, np.float32, layer.dtype)
        result = write.add("MatMul", source, weights)
        write.name_last(node.name)
        result = write.add("Mul", result, row_scales) if row_scales else result
        return finish_matmul(write, layer, result)

    def _source(self, layer: Layer) -> tuple[str, str | None]:
        """What the layer multiplies, and any scales for the rows of its result."""
        activation = self._layers[layer].activation
        assert activation
        if (key := (layer.source, activation)) not in self._written:
            floats = self._write.cast(layer.source, layer.dtype, np.float32)
            if activation.scale is None:
                self._written[key] = self._by_rows(
                    self._smoothed(floats, activation, layer), activation.zero
                )
            else:
                is_replaced = layer.source in self._only_8_bits
                self._written[key] = self._rounded(floats, activation, layer, is_replaced), None
        return self._written[key]

    def _by_channel(self, name: str, factors: np.ndarray | None, layer: Layer) -> str:
        if factors is None:
            return name
        shaped = factors.reshape(-1, *[1] * (len(layer.shape) - 2))
        return self._write.add("Mul", name, self._write.constant(shaped, "smoothing"))

    def _smoothed(self, name: str, activation: Activation, layer: Layer) -> str:
        factors = activation.smoothing
        return self._by_channel(name, None if factors is None else 1 / factors, layer)

    def _through_8_bits(self, name: str, scale: float | None, zero: int) -> str:
        write = self._write
        parameters = write.constant(scale, "scale"), write.constant(zero, "zero", np.uint8)
        integers = write.add("QuantizeLinear", name, *parameters)
        return write.add("DequantizeLinear", integers, *parameters)

    def _by_rows(self, name: str, zero: int) -> tuple[str, str]:
        write = self._write
        if zero == _MIDDLE:
            sizes = write.add("Abs", name)
        else:
            ratio = write.constant((zero - 255) / zero, "ratio")
            sizes = write.add("Max", name, write.add("Mul", name, ratio))
        if write.opset < _FIRST_WITH_AXES_AS_INPUT:
            largest = write.add("ReduceMax", sizes, axes=[-1])
        else:
            largest = write.add("ReduceMax", sizes, write.constant([-1], "axes", np.int64))
        scales = write.add("Mul", largest, write.constant(1 / (255 - zero), "step"))
        scales = write.add("Add", scales, write.constant(_SMALLEST_STEP, "least"))
        steps = write.add("Mul", name, write.add("Reciprocal", scales))
        return self._through_8_bits(steps, 1, zero), scales

    def _rounded(self, name: str, activation: Activation, layer: Layer, is_replaced: bool) -> str:
        """If a node that only picks values made the tensor, its inputs are rounded too.

        That changes no result, and lets the layers before that node store 8 bits.
        """
        maker = self._makers.get(name)
        if maker and is_replaced and (count := self._picked_inputs(maker, activation, layer)):
            rounded = {
                each: self._rounded(each, activation, layer, self._has_one_reader(each))
                for each in dict.fromkeys(maker.input[:count])
            }
            parts = (rounded[each] for each in maker.input[:count])
            name = self._write.add_like(maker, *parts, *maker.input[count:])
            self._write.name_last(maker.name)
        else:
            name = self._smoothed(name, activation, layer)
        return self._through_8_bits(name, activation.scale, activation.zero)

    def _has_one_reader(self, name: str) -> bool:
        return len(self._readers[name]) == 1 and name not in self._outputs

    def _picked_inputs(self, node: onnx.NodeProto, activation: Activation, layer: Layer) -> int:
        """How many of its first inputs are to be rounded, and 0 if it does more than pick."""
        if node.domain or len(node.output) > 1 or not node.input:
            return 0
        count = len(node.input) if node.op_type == "Concat" else 1
        if not all(x in self._makers and self._has_one_reader(x) for x in node.input[:count]):
            return 0
        if node.op_type == "Concat":  # Which factors are each part's is not known.
            return count if activation.smoothing is None else 0
        if node.op_type == "Pad" and not any(node.input[2:]):
            pads, rank = self._constants.array(node.input[1]), len(layer.shape)
            return int(pads is not None and not pads[1] and not pads[rank + 1])
        return int(node.op_type == "MaxPool")
