"""Choose the layers that become int8 or int4, and write the graph that has them."""

import abc
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from frontends.graph.storage import StoredModel
from frontends.graph.traversal import all_nodes, nested_graphs
from pipeline.progress import Progress
from pipeline.quantizing.accuracy import Measurement
from pipeline.quantizing.gauges import Gauges
from pipeline.quantizing.graphs.constants import Constants
from pipeline.quantizing.graphs.layers import Layer, attribute, find_layers, has_finite_weights
from pipeline.quantizing.graphs.packed_weights import Packer, can_pack
from pipeline.quantizing.graphs.qdq import Activation, Int8Layer, QdqWriter
from pipeline.quantizing.graphs.writing import GraphWriter, WeightFile
from pipeline.quantizing.int8.activations import choose_activation
from pipeline.quantizing.int8.speed import Speeds
from pipeline.quantizing.int8.statistics import Source, Statistics, gather_statistics, source_of
from pipeline.quantizing.int8.weights import round_weights
from pipeline.quantizing.request import needs_samples
from pipeline.quantizing.search import Rung, Search
from pipeline.runtime.format.verdict import KeptLayer, Reason

# Layers that change precision together.
Group = tuple[Layer, ...]
FLOAT = "float"
# Reading a weight from memory takes about as long as multiplying it with so many rows.
_ROWS_FOR_A_READ = 8
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Integers:
    """`precisions` are those of the integer layers, by name. `model` is None without any."""

    model: onnx.ModelProto | None
    precisions: dict[str, str]
    kept: tuple[KeptLayer, ...]
    measurement: Measurement


class Quantizer(abc.ABC):
    """`graph` is the float model at an opset that has the operators. `asked` nodes stay float."""

    precision: str

    def __init__(
        self,
        graph: StoredModel,
        gauges: Gauges,
        file: WeightFile,
        asked: Collection[str],
        progress: Progress,
    ) -> None:
        self._model, self._gauges, self._file = graph.model, gauges, file
        self._constants, self._progress = Constants(graph), progress
        self._layers = find_layers(graph.model.graph, self._constants)
        self._reasons: dict[Layer, Reason] = {}
        self._set_aside("asked", [layer for layer in self._layers if layer.name in asked])
        self._set_aside("range", [x for x in self._layers if not has_finite_weights(x)])
        self._narrow_down()
        self._statistics: dict[Source, Statistics] = {}
        if samples := gauges.samples.calibration:
            self._statistics = gather_statistics(
                graph, gauges.definitions, self._open, samples, progress
            )
            unbounded = {key for key, each in self._statistics.items() if not each.is_finite}
            self._set_aside("range", [x for x in self._open if source_of(x) in unbounded])

    @abc.abstractmethod
    def _narrow_down(self) -> None:
        """Sets aside the layers that this precision does not suit, whatever their error."""

    @abc.abstractmethod
    def _key(self, layer: Layer) -> Hashable:
        """It is the same for the layers of a group."""

    @abc.abstractmethod
    def _rungs(self, group: Group) -> list[Rung]: ...

    @abc.abstractmethod
    def _write(self, layers: Mapping[Layer, str]) -> onnx.ModelProto: ...

    @property
    def _open(self) -> list[Layer]:
        return [layer for layer in self._layers if layer not in self._reasons]

    def _set_aside(self, reason: Reason, layers: Collection[Layer]) -> None:
        self._reasons = dict.fromkeys(layers, reason) | self._reasons

    @functools.cached_property
    def _groups(self) -> dict[Hashable, Group]:
        return self._grouped()

    def _grouped(self) -> dict[Hashable, Group]:
        groups: dict[Hashable, Group] = defaultdict(tuple)
        for layer in self._open:
            groups[self._key(layer)] += (layer,)
        return groups

    def _written(self, choice: Mapping[Group, str]) -> onnx.ModelProto:
        return self._write(
            {x: each for group, each in choice.items() if each != FLOAT for x in group}
        )

    @functools.cached_property
    def _search(self) -> Search[Group]:
        def harm(groups: Sequence[Group]) -> float:
            return self._gauges.harm(self._written(dict.fromkeys(groups, self.precision)))

        def measure(choice: Mapping[Group, str]) -> Measurement:
            if all(each == FLOAT for each in choice.values()):
                return Measurement()
            return self._gauges.measure(self._gauges.runner(self._written(choice)))

        ladders = {group: self._rungs(group) for group in self._groups.values()}
        return Search(ladders, harm, measure, self._progress)

    def within(self, bound: float, floats: str) -> Integers:
        """`floats` is the precision of the layers that do not become integers."""
        choice, measurement = self._search.within(bound)
        chosen = {layer: each for group, each in choice.items() for layer in group}
        lowered = {layer.name: each for layer, each in chosen.items() if each != FLOAT}
        kept = [
            KeptLayer(x.name, floats if now == FLOAT else now, self._reasons.get(x, "error"))
            for x in self._layers
            if (now := chosen.get(x, FLOAT)) != self.precision
        ]
        kept += [KeptLayer(name, floats, "unsupported") for name in self._other_layers()]
        return Integers(self._written(choice) if lowered else None, lowered, (*kept,), measurement)

    def _other_layers(self) -> list[str]:
        """Those in branches and loops, and those of kinds that have no integer form."""
        nodes = self._model.graph.node
        bodies = (body for node in nodes for body in nested_graphs(node))
        inner = [x.name for body in bodies for x in all_nodes(body) if x.op_type in _PRODUCTS]
        return [
            x.name for x in nodes if x.op_type in ("ConvTranspose", "GRU", "LSTM", "RNN")
        ] + inner


class Int8(Quantizer):
    """Weights have a scale for each filter, and activations one for each tensor or row."""

    precision = "int8"

    def _narrow_down(self) -> None:
        self._speeds, has_samples = Speeds(self._model.graph), self._gauges.samples.are_real
        for group in self._grouped().values():
            if not self._speeds.gains(group, per_row=group[0].kind != "conv" and not has_samples):
                self._set_aside("speed", group)
        if has_samples:
            return
        convolutions = [layer for layer in self._open if layer.kind == "conv"]
        if 2 * sum(x.size for x in convolutions) > sum(x.size for x in self._open):
            raise needs_samples("int8 convolutions take their scales from real samples")
        self._set_aside("samples", convolutions)

    def _key(self, layer: Layer) -> Hashable:
        return layer if layer.kind == "table" else source_of(layer)

    def _rungs(self, group: Group) -> list[Rung]:
        def products(layer: Layer) -> float:
            """For one sample. A table has none, so its size stands for them."""
            if layer.kind == "table" or not (seen := self._statistics.get(source_of(layer))):
                return layer.size
            rows = seen.count / len(self._gauges.samples.calibration)
            rows /= math.prod(attribute(layer.node, "strides", ()))
            return layer.size * (rows + _ROWS_FOR_A_READ)

        return [Rung("int8", 0, 1), Rung(FLOAT, sum(map(products, group)), 0)]

    @functools.cached_property
    def _rounded(self) -> dict[Layer, Int8Layer]:
        self._progress("rounding the weights")
        rounded, tensors = {}, {}
        uses = Counter((layer.weights_key, layer.kind) for layer in self._open)
        for group in self._groups.values():
            seen = None if group[0].kind == "table" else self._statistics.get(source_of(group[0]))
            # Weights that several layers share are stored once, so they are fitted to no input.
            are_own = all(uses[layer.weights_key, layer.kind] == 1 for layer in group)
            per_row = self._speeds.gains(group, per_row=True)
            activation = choose_activation(group, seen, per_row, are_own) if seen else Activation()
            for layer in group:
                if (key := (layer.weights_key, layer.kind)) not in tensors:
                    tensors[key] = self._stored(layer, activation, seen if are_own else None)
                rounded[layer] = Int8Layer(*tensors[key], activation)
        return rounded

    def _stored(
        self, layer: Layer, activation: Activation, seen: Statistics | None
    ) -> tuple[onnx.TensorProto, onnx.TensorProto]:
        integers, scales = round_weights(layer, activation.smoothing, seen)
        return (
            self._file.add(integers.T if layer.kind == "matmul" else integers),
            self._file.add(scales[:, None] if layer.kind == "table" else scales),
        )

    def _write(self, layers: Mapping[Layer, str]) -> onnx.ModelProto:
        write, rounded = GraphWriter(self._model), {x: self._rounded[x] for x in layers}
        spelling = QdqWriter(write, self._model.graph, self._constants, rounded)
        return write.rewritten(spelling.replacements())


class Int4(Quantizer):
    """Only weights are quantized, in blocks. A layer goes back to 8 bits before floats."""

    precision, is_standard = "int4", False

    def _narrow_down(self) -> None:
        self._set_aside("unsupported", [layer for layer in self._open if layer.kind == "conv"])
        self._set_aside("speed", [layer for layer in self._open if not can_pack(layer)])

    def _key(self, layer: Layer) -> Hashable:
        return layer.weights_key

    def _rungs(self, group: Group) -> list[Rung]:
        """With few rows, a layer's time is that of reading its weights."""
        size = group[0].size
        return [Rung("int4", size / 2, 1), Rung("int8", size, 1 / 200), Rung(FLOAT, size * 4, 0)]

    @functools.cached_property
    def _packer(self) -> Packer:
        def importance(layer: Layer) -> np.ndarray | None:
            is_alone = layer.kind == "matmul" and len(self._groups[layer.weights_key]) == 1
            seen = self._statistics.get(source_of(layer)) if is_alone else None
            return seen.mean_squares if seen else None

        return Packer(self._file, self.is_standard, importance)

    def _write(self, layers: Mapping[Layer, str]) -> onnx.ModelProto:
        write, pack = GraphWriter(self._model), self._packer.write
        bits = {layer: 4 if each == "int4" else 8 for layer, each in layers.items()}
        return write.rewritten({x.result: functools.partial(pack, write, x, bits[x]) for x in bits})


class StandardInt4(Int4):
    """For other engines, without onnxruntime's own operators."""

    is_standard = True
