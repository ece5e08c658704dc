"""The nodes whose weights can be quantized: convolutions, matmuls and tables of embeddings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx

from pipeline.quantizing.graphs.constants import Constants

Kind = Literal["conv", "matmul", "table"]
_KINDS: dict[str, Kind] = {"Conv": "conv", "Gemm": "matmul", "MatMul": "matmul", "Gather": "table"}
# A smaller table is of positions, types or coordinates, and its size does not matter.
_SMALLEST_TABLE, _NARROWEST_TABLE = 1 << 16, 16


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    found = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


@dataclass(frozen=True, eq=False)
class Layer:
    """`shape` is that of `weights()`: filters, channels, and a convolution's window.

    A table's rows count as filters. Layers with the same `weights_key` have the same weights.
    """

    node: onnx.NodeProto = field(repr=False)
    kind: Kind
    shape: tuple[int, ...]
    dtype: np.dtype
    weights_key: tuple[str, bool]
    weights: Callable[[], np.ndarray] = field(repr=False)

    @property
    def name(self) -> str:
        return self.node.name or self.result

    @property
    def source(self) -> str:
        return self.node.input[1 if self.kind == "table" else 0]

    @property
    def result(self) -> str:
        return self.node.output[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @property
    def channels(self) -> int:
        return self.shape[1] * self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.shape[0] > 1 and self.shape[1] == 1


def find_layers(graph: onnx.GraphProto, constants: Constants) -> list[Layer]:
    """Those of the main graph that have constant float weights, in order."""
    found = (_layer(node, constants) for node in graph.node if not node.domain)
    return [layer for layer in found if layer]


def _layer(node: onnx.NodeProto, constants: Constants) -> Layer | None:
    if (kind := _KINDS.get(node.op_type)) is None or attribute(node, "transA", 0):
        return None
    source, name = node.input[1::-1] if kind == "table" else node.input[:2]
    array = None if source in constants else constants.array(name)
    if array is None or array.dtype not in (np.float32, np.float16) or not array.size:
        return None
    if kind != "conv" and array.ndim != 2:
        return None
    if kind == "table":
        is_small = array.size < _SMALLEST_TABLE or array.shape[1] < _NARROWEST_TABLE
        if is_small or attribute(node, "axis", 0) not in (0, -2):
            return None
    swaps = kind == "matmul" and not attribute(node, "transB", 0)

    def weights() -> np.ndarray:
        found = constants.array(name)
        assert found is not None
        return found.T if swaps else found

    origin, is_swapped = constants.origin(name) if kind != "conv" else (name, False)
    shape = array.shape[::-1] if swaps else array.shape
    return Layer(node, kind, shape, array.dtype, (origin, is_swapped != swaps), weights)


def has_finite_weights(layer: Layer) -> bool:
    weights = layer.weights()
    return bool(np.isfinite(weights.min()) and np.isfinite(weights.max()))
