"""Matmuls and tables whose weights have 4 or 8 bits in blocks. Activations stay float."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from frontends.graph.storage import StoredModel
from pipeline.quantizing.graphs.block_rounding import round_in_blocks
from pipeline.quantizing.graphs.constants import Constants
from pipeline.quantizing.graphs.layers import Layer, find_layers, has_finite_weights
from pipeline.quantizing.graphs.writing import (
    MICROSOFT,
    GraphWriter,
    WeightFile,
    finish_matmul,
    standing_alone,
)

BLOCK_SIZES = {4: 32, 8: 64}
# DequantizeLinear takes blocks, and 4 bits, from this opset on.
FIRST_OPSET_WITH_BLOCKS = 21
# It lets a kernel round the activations to 8 bits, block by block, and multiply integers.
_INTEGER_PRODUCTS = 4


def quantize_weights(
    graph: StoredModel,
    folder: Path,
    bits: int | Callable[[Layer], int | None],
    block_sizes: Mapping[int, int] = BLOCK_SIZES,
) -> StoredModel:
    """The graph with MatMulNBits and GatherBlockQuantized, stored in `folder`. It needs no data.

    `bits` is 4 or 8, or gives that for each layer, or None to leave the layer alone. Layers with
    the same weights and bits, such as a tied embedding, share one copy.
    """
    layers = filter(can_pack, find_layers(graph.model.graph, Constants(graph)))
    wanted = {layer: bits(layer) if callable(bits) else bits for layer in layers}
    with WeightFile(graph.folder) as file:
        packer, write = Packer(file, block_sizes=block_sizes), GraphWriter(graph.model)
        replacements = {
            layer.result: functools.partial(packer.write, write, layer, count)
            for layer, count in wanted.items()
            if count
        }
        return standing_alone(graph.with_graph(write.rewritten(replacements)), folder)


def can_pack(layer: Layer) -> bool:
    """A shorter row would be mostly its scale and padding."""
    return layer.kind != "conv" and layer.shape[1] >= 16 and has_finite_weights(layer)


@dataclass(frozen=True)
class _Packed:
    codes: onnx.TensorProto
    scales: onnx.TensorProto


class Packer:
    """Rounds each weight once, however many graphs it is written to.

    With `is_standard`, it writes DequantizeLinear in place of onnxruntime's operators.
    `importance` gives the mean square of each channel of a layer's input, if that is known.
    """

    def __init__(
        self,
        file: WeightFile,
        is_standard: bool = False,
        importance: Callable[[Layer], np.ndarray | None] = lambda _layer: None,
        block_sizes: Mapping[int, int] = BLOCK_SIZES,
    ) -> None:
        self._file, self._is_standard, self._importance = file, is_standard, importance
        self._block_sizes = block_sizes
        self._packed: dict[tuple[object, ...], _Packed] = {}

    def write(self, write: GraphWriter, layer: Layer, bits: int) -> str:
        block = self._block_sizes[bits]
        # A standard matmul takes its weights the other way round than a table.
        key = layer.weights_key, bits, self._is_standard and layer.kind
        if key not in self._packed:
            self._packed[key] = self._pack(layer, bits, block)
        codes = write.tensor(self._packed[key].codes, "codes")
        scales = write.tensor(self._packed[key].scales, "scales")
        spell = _standard if self._is_standard else _as_onnxruntime
        result = spell(write, layer, codes, scales, bits, block)
        if layer.kind == "table":
            return write.cast(result, np.float32, layer.dtype)
        return finish_matmul(write, layer, result)

    def _pack(self, layer: Layer, bits: int, block: int) -> _Packed:
        blocks = round_in_blocks(layer.weights(), bits, block, self._importance(layer))
        codes, scales = blocks.codes, blocks.scales
        if self._is_standard:
            steps = (codes - np.uint8(1 << (bits - 1))).view(np.int8).reshape(len(codes), -1)
            codes = steps[:, : layer.shape[1]].astype(ml_dtypes.int4 if bits == 4 else np.int8)
            codes, scales = (codes, scales) if layer.kind == "table" else (codes.T, scales.T)
        elif bits == 4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
        return _Packed(self._file.add(codes), self._file.add(scales))


def _standard(
    write: GraphWriter, layer: Layer, codes: str, scales: str, _bits: int, block: int
) -> str:
    is_table = layer.kind == "table"
    weights = write.add("DequantizeLinear", codes, scales, axis=int(is_table), block_size=block)
    if is_table:
        result = write.add("Gather", weights, layer.source)
    else:
        result = write.add("MatMul", write.cast(layer.source, layer.dtype, np.float32), weights)
    write.name_last(layer.node.name)
    return result


def _as_onnxruntime(
    write: GraphWriter, layer: Layer, codes: str, scales: str, bits: int, block: int
) -> str:
    filters, channels = layer.shape
    if layer.kind == "matmul":
        result = write.add(
            "MatMulNBits", write.cast(layer.source, layer.dtype, np.float32), codes, scales,
            domain=MICROSOFT, K=channels, N=filters, bits=bits, block_size=block,
            accuracy_level=_INTEGER_PRODUCTS,
        )  # fmt: skip
        write.name_last(layer.node.name)
        return result
    rows = write.add("Reshape", codes, write.constant([filters, -1], "shape", np.int64))
    result = write.add(
        "GatherBlockQuantized", rows, layer.source, scales, domain=MICROSOFT,
        bits=bits, block_size=block, gather_axis=0, quantize_axis=1,
    )  # fmt: skip
    write.name_last(layer.node.name)
    if channels % block:
        bounds = (write.constant([each], "bounds", np.int64) for each in (0, channels, -1))
        return write.add("Slice", result, *bounds)
    return result
