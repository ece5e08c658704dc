"""A layer's weights as the right matrix of its product.

Their layout is the same for every tile, so the kernels for several sizes and GPUs share one copy.
"""

from dataclasses import dataclass

import numpy as np

from targets.cuda.gemm.zero_points import OFFSET, offsets_of
from targets.cuda.primitives.addressing import CHUNK_BYTES
from targets.cuda.tiling.feeds import chunk_length
from targets.ir.dtypes import INT8, TF32, NumberFormat, stored_as
from targets.ir.expressions import Buffer, Expr
from targets.ir.formula_task import Parameter
from targets.ir.indexing import MAX_ELEMENTS
from targets.ir.rounding import round_up
from targets.tir.evaluation import as_index
from targets.tir.scalars import smaller

# A filter's weights start on a cache line. In int8 that would double the size of a shallow layer.
CHUNKS_PER_LINE = 8


@dataclass(frozen=True)
class PackedWeights:
    """As [group, filter, depth], after the offsets for any zero point of the source."""

    groups: int
    filters: int
    depth: int
    operand: NumberFormat
    source_zero: int = 0

    @property
    def start(self) -> int:
        offsets = self.groups * self.filters * np.dtype(OFFSET).itemsize if self.source_zero else 0
        return round_up(offsets, CHUNKS_PER_LINE * CHUNK_BYTES)

    @property
    def pitch(self) -> int:
        chunks = 1 if self.operand == INT8 else CHUNKS_PER_LINE
        return round_up(self.depth, chunks * chunk_length(self.operand))

    @property
    def size(self) -> int:
        return self.start + self.groups * self.filters * self.pitch

    @property
    def parameter(self) -> Parameter:
        return Parameter(self.operand.dtype, (self.size,))

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        """From [group, filter, depth]."""
        padding = [(0, 0), (0, 0), (0, self.pitch - self.depth)]
        packed = np.pad(rounded(matrix, self.operand), padding).ravel()
        if not self.source_zero:
            return packed
        offsets = offsets_of(matrix, self.source_zero).ravel().view(packed.dtype)
        return np.concatenate([np.pad(offsets, (0, self.start - offsets.size)), packed])


@dataclass(frozen=True)
class FilterRows:
    """The source of a block's right tiles. Rows beyond the last filter repeat it."""

    packed: PackedWeights
    buffer: Buffer
    group: Expr
    first_filter: Expr
    columns: int
    depth_per_step: int

    stride = 1

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        packed, filter_ = self.packed, self.first_filter + row
        if packed.filters % self.columns:
            filter_ = smaller(filter_, packed.filters - 1)
        number = self.group * packed.filters + filter_
        number = as_index(number) if packed.size > MAX_ELEMENTS else number
        return (packed.start + number * packed.pitch,)

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        depth, pitch = step * self.depth_per_step + column, self.packed.pitch
        return row[0] + depth, pitch % self.depth_per_step == 0 or depth < pitch


def rounded(weights: np.ndarray, operand: NumberFormat) -> np.ndarray:
    if operand != TF32:
        return stored_as(weights, operand.dtype)
    # As `cvt.rna` does: to 10 bits of mantissa, with ties away from zero.
    bits = (weights.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(weights), bits.view(np.float32), weights)
