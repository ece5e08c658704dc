"""How a matrix in memory reaches a tile. The cost model and the loaders both go by this."""

from dataclasses import dataclass, field

import numpy as np

from targets.cuda.primitives.addressing import CHUNK_BYTES, common_factor
from targets.cuda.spec import CudaSpec
from targets.ir.blocks.format import PANEL, WORD, BlockFormat, BlockLayout
from targets.ir.dtypes import BYTE_TYPES, FP16, NumberFormat
from targets.ir.indexing import size_hint
from targets.ir.matmul_tasks import Matrix
from targets.ir.rounding import ceil_div
from targets.ir.terms import Size


def chunk_length(operand: NumberFormat) -> int:
    return CHUNK_BYTES // operand.bytes


@dataclass(frozen=True)
class Feed:
    """A thread fills a chunk from runs of `run` elements, which are there or missing together.

    One load reaches `width` of them. Neighbouring threads take neighbouring chunks of a row, or
    neighbouring rows if it goes `along_rows`, whichever are closer in memory.
    """

    dtype: str
    operand: NumberFormat
    run: int
    width: int
    along_rows: bool = False
    # From shared memory, whose latency is not worth hiding.
    is_near: bool = False
    # Each byte of a missing element. An int8 layer pads its source with the zero point.
    fill: int = 0

    @staticmethod
    def of_weights(operand: NumberFormat) -> "Feed":
        length = chunk_length(operand)
        return Feed(operand.dtype, operand, length, length)

    @staticmethod
    def of_matrix(matrix: Matrix, dtype: str, columns: Size, operand: NumberFormat) -> "Feed":
        run = common_factor(chunk_length(operand), columns)
        if matrix.column_stride == 1:
            return Feed(dtype, operand, run, common_factor(run, matrix.start, matrix.row_stride))
        steps = (abs(size_hint(s, least=2)) for s in (matrix.row_stride, matrix.column_stride))
        return Feed(dtype, operand, run, 1, along_rows=next(steps) < next(steps))

    @property
    def length(self) -> int:
        return chunk_length(self.operand)

    @property
    def has_bytes(self) -> bool:
        """Whether it is of 8-bit integers, which a tile holds with or without a sign."""
        return self.dtype in BYTE_TYPES

    @property
    def held_per_chunk(self) -> int:
        """The elements of `dtype` that a thread keeps while a chunk is on its way."""
        return self.length

    @property
    def bytes_per_chunk(self) -> int:
        return self.length * np.dtype(self.dtype).itemsize

    @property
    def loads_per_chunk(self) -> int:
        return max(self.length // self.width, self.bytes_per_chunk // CHUNK_BYTES)

    @property
    def is_as_stored(self) -> bool:
        """Whether each chunk of a tile is 16 aligned bytes of the matrix."""
        return self.width == self.length and (self.dtype == self.operand.dtype or self.has_bytes)

    def is_async(self, gpu: CudaSpec) -> bool:
        return gpu.has_async_copies and self.is_as_stored

    def registers_per_chunk(self, gpu: CudaSpec) -> int:
        """To hold it on its way."""
        if self.is_async(gpu) or self.is_near:
            return 0
        # The compiler keeps the addresses of narrow loads from step to step.
        return self.bytes_per_chunk // 4 + 2 * (self.length // self.width - 1)


def has_whole_zeros(kind: BlockFormat) -> bool:
    return kind.zero_type in (None, "uint8")


@dataclass(frozen=True)
class BlockFeed(Feed):
    """Weights in blocks. Neighbouring filters' words are neighbours, so it goes along the rows."""

    layout: BlockLayout = field(kw_only=True)

    @staticmethod
    def of(layout: BlockLayout, operand: NumberFormat) -> "BlockFeed":
        run = min(chunk_length(operand), layout.format.codes_per_word)
        return BlockFeed(WORD, operand, run, run, along_rows=True, layout=layout)

    @property
    def held_per_chunk(self) -> int:
        """As `PackedChunk` in blocks.h has it."""
        return 4 * self.length // self.run

    @property
    def bytes_per_chunk(self) -> int:
        panel_bytes = self.layout.panel_words * np.dtype(WORD).itemsize
        return ceil_div(self.length * panel_bytes, PANEL * self.layout.depth)

    @property
    def loads_per_chunk(self) -> int:
        """With the instructions that unpack it, which are half as many in pairs of halves."""
        kind = self.layout.format
        is_paired = (self.operand, kind.scale_type) == (FP16, FP16.dtype) and has_whole_zeros(kind)
        return 3 * self.length // self.run + (2 if is_paired else 4) * self.length

    def registers_per_chunk(self, gpu: CudaSpec) -> int:
        return self.held_per_chunk
