"""Reading a vector of filters from the packed weights: their codes, scales and zeros."""

from collections.abc import Iterator

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.blocks.products import Product
from targets.cpu.primitives.vectors import Vectors
from targets.cpu.spec import CpuSpec
from targets.ir.blocks.format import PANEL, WORD, WORD_BITS, BlockLayout
from targets.ir.dtypes import DType
from targets.ir.expressions import Buffer, Expr
from targets.tir.intrinsics import from_half_bits
from targets.tir.loops import let
from targets.tir.scalars import smaller


class FilterVector:
    """The filters of vector number `index`. Vectors past the last panel repeat that one."""

    def __init__(
        self, layout: BlockLayout, words: Buffer, cpu: CpuSpec, product: Product, index: Expr
    ) -> None:
        vectors, self._has_halves = (
            Vectors(cpu.lanes),
            cpu.machine != "x86_64" or "f16c" in cpu.features,
        )
        self._layout, self._words, self._vectors, self._product = layout, words, vectors, product
        in_panel = PANEL // vectors.lanes
        self.panel = let(smaller(index // in_panel, layout.panels - 1) * layout.panel_words)
        self._lane = let(index % in_panel * vectors.lanes)
        self._lowered = product.lowers_codes_by(layout.format)

    def scales(self, block: Expr) -> Expr:
        return self._floats(block, self._layout.format.scale_type)

    def zeros(self, block: Expr) -> Expr:
        kind, vectors, lowered = self._layout.format, self._vectors, self._lowered
        if kind.zero_type is None:
            return vectors.constant(kind.middle - lowered)
        zeros = self._floats(block + self._layout.zeros_start, kind.zero_type)
        return T.bind(zeros - vectors.constant(lowered)) if lowered else zeros

    def steps(self, line: Expr, zeros: Expr | None) -> Iterator[Expr]:
        """Each step's codes of the line at this word. Floats have their `zeros` taken off."""
        kind, vectors, depth = self._layout.format, self._vectors, self._product.depth
        words = T.bind(vectors.load(self._words, self.panel + line + self._lane))
        field = WORD_BITS // depth
        mask = sum((2**kind.bits - 1) << i * field for i in range(depth))
        for shift in range(0, field, kind.bits):
            codes = words >> vectors.constant(shift, WORD) & vectors.constant(mask, WORD)
            codes = codes ^ vectors.constant(0x80808080, WORD) if self._lowered else codes
            codes = tirx.reinterpret(f"int32x{vectors.lanes}", codes)
            if zeros is not None:
                codes = tirx.Cast(f"float32x{vectors.lanes}", codes) - zeros
            yield vectors.materialize(codes)

    def _floats(self, start: Expr, dtype: DType) -> Expr:
        lanes, in_word = self._vectors.lanes, 4 // np.dtype(dtype).itemsize
        at = self.panel + start + self._lane // in_word
        words = Vectors(lanes // in_word).load(self._words, at)
        if dtype == "float16" and not self._has_halves:  # A cast would be a call for each.
            bits = tirx.Cast(f"int32x{lanes}", tirx.reinterpret(f"uint16x{lanes}", words))
            return self._vectors.materialize(from_half_bits(T.bind(bits)))
        numbers = tirx.reinterpret(f"{dtype}x{lanes}", words)
        return T.bind(tirx.Cast(f"float32x{lanes}", numbers) if in_word > 1 else numbers)
