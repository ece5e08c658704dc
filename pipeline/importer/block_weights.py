"""Matmuls and lookups with constant weights that stay in a few bits.

A matmul's second factor is a formula that unpacks the weights, so the graph is right as it stands.
The planner knows that formula by its attribute, and gives the packed words to the layer instead.
"""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from pipeline.importer.tensors.kernels import call_kernel, reading
from pipeline.importer.tensors.layout import replaced
from pipeline.importer.tensors.reductions import matmul
from pipeline.importer.tensors.tensor import Builder, Tensor
from targets.ir.blocks.format import PANEL, UNPACKS, WORD, WORD_BITS, BlockLayout
from targets.ir.blocks.weights import BlockWeights, Parts, packed_codes
from targets.tir.intrinsics import from_half_bits
from targets.tir.procedures import Index
from targets.tir.scalars import Scalar, as_expression, converted, flat_index

# A table is kept as the file has it, if padding and repeated scales would enlarge it by more.
_MOST_GROWTH = 1.1


@dataclass(frozen=True)
class PackedMatrix:
    """It has a row for each filter."""

    layout: BlockLayout
    words: Tensor

    @classmethod
    def of(cls, builder: Builder, weights: BlockWeights) -> "PackedMatrix":
        return cls(weights.layout, builder.known(weights.words))

    def element(self, row: Scalar, column: Scalar) -> Scalar:
        """One weight as a float32, inside a kernel."""
        layout, kind = self.layout, self.layout.format
        row, column = as_expression(row), as_expression(column)
        block, place = (column // kind.block, column % kind.block)
        if layout.blocks == 1:
            block, place = 0, column
        start, lane = layout.block_start(row // PANEL, block), row % PANEL
        line = start + layout.codes_start + place // kind.codes_per_word * PANEL
        code = _field(self.words[line + lane], column % kind.codes_per_word, kind.bits)
        zero = (
            self._number(start + layout.zeros_start, lane, kind.zero_type)
            if kind.zero_type
            else float(kind.middle)
        )
        return (_as_float(code) - zero) * self._number(start, lane, kind.scale_type)

    def _number(self, start: Scalar, position: Scalar, dtype: str) -> Scalar:
        """One of the numbers of this type that lie side by side from a word on."""
        if dtype == "float32":
            return tirx.reinterpret(dtype, self.words[start + position])
        if dtype == "uint8":
            return _as_float(_field(self.words[start + position // 4], position % 4, 8))
        half = _field(self.words[start + position // 2], position % 2, 16)
        return from_half_bits(as_expression(half, "int32"))


def _field(word: Scalar, position: Scalar, bits: int) -> Scalar:
    return word >> as_expression(position * bits, WORD) & (2**bits - 1)


def _as_float(field: Scalar) -> Scalar:
    """Processors convert signed integers faster."""
    return converted(as_expression(field, "int32"), "float32")


@dataclass(frozen=True)
class QuantizedArray:
    """Integers of `bits`, one in each element, whose blocks run along `axis`.

    `scales` and `zeros` have one element for each block.
    """

    integers: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    bits: int
    axis: int
    block: int

    def packed(self) -> BlockWeights | None:
        """The other axes number the filters. None if a block would end inside a word."""
        axis, bits, depth = self.axis, self.bits, self.integers.shape[self.axis]
        if not self.integers.size or (self.block < depth and self.block * bits % WORD_BITS):
            return None
        codes, scales, zeros = (
            np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
            for x in (self.integers, self.scales, self.zeros)
        )
        if not codes.dtype.name.startswith("u"):
            middle = 2 ** (bits - 1)
            codes = codes.astype(np.int8, copy=False).view(np.uint8) + np.uint8(middle)
            zeros = zeros.astype(np.float32) + middle
        parts = Parts(packed_codes(codes, bits), scales, zeros.astype(np.float32))
        return BlockWeights.of(parts, bits, self.block, depth)

    def as_table(self, builder: Builder, plain_bytes: int) -> Callable[[Index], Scalar] | None:
        """Gives the elements from the words that a layer with the same weights has.

        The artifact then holds them once. `plain_bytes` is what the table takes otherwise.
        """
        weights, axis = self.packed(), self.axis
        if weights is None or weights.nbytes > _MOST_GROWTH * plain_bytes:
            return None
        matrix, others = PackedMatrix.of(builder, weights), replaced(self.integers.shape, axis)
        return lambda index: matrix.element(flat_index(replaced(index, axis), others), index[axis])


def times_packed(x: Tensor, matrix: PackedMatrix, may_round: bool = False) -> Tensor:
    """`x` times the matrix's transpose. With `may_round`, kernels may round `x` to 8 bits."""
    builder, layout = x.builder, matrix.layout
    shape = layout.depth, layout.filters
    with reading(builder, te.placeholder) as inputs:
        floats = te.compute(
            [*map(as_expression, shape)], lambda k, n: matrix.element(n, k), "unpack"
        )
    kind = dataclasses.replace(layout.format, may_round=may_round)
    function = te.create_prim_func([*inputs.values(), floats], "int64")
    function = function.with_attr(UNPACKS, json.dumps(dataclasses.asdict(kind)))
    (weights,) = call_kernel(builder, "unpack", function, [matrix.words], [("float32", shape)])
    return matmul(x, weights)
