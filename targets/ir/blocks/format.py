"""What such weights are made of, and where each part is stored. Every target reads this layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from targets.ir.dtypes import DType
from targets.ir.rounding import ceil_div

WORD, WORD_BITS = "uint32", 32
# The filters of a panel. One word of each fills a cache line, and the widest vector.
PANEL = 16
# The attribute of a function that unpacks such weights. It holds their format, as JSON.
UNPACKS = "tvm_pipeline.unpacks"


@dataclass(frozen=True)
class BlockFormat:
    """weight = (code - zero) * scale, where the code is an unsigned number of `bits`.

    Each `block` of a filter's weights, which fills whole words, has its own scale and zero. Without
    a `zero_type`, every zero is the `middle` code. If the layer `may_round`, a kernel may round
    each block of its activations to int8.
    """

    bits: int
    block: int
    scale_type: DType
    zero_type: DType | None = None
    may_round: bool = False

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def codes_per_word(self) -> int:
        return WORD_BITS // self.bits


def _words_of(dtype: DType | None) -> int:
    return PANEL * np.dtype(dtype).itemsize * 8 // WORD_BITS if dtype else 0


@dataclass(frozen=True)
class BlockLayout:
    """The words of `filters` by `depth` weights: panel by panel, and in each, block by block.

    A panel's block holds its filters' scales, then any zeros, and then lines of codes. A line has
    one word for each filter, with neighbouring weights from its lowest bits up. The last block may
    have fewer lines. The last panel and the last line are padded with zero bits.
    """

    format: BlockFormat
    filters: int
    depth: int

    @property
    def panels(self) -> int:
        return ceil_div(self.filters, PANEL)

    @property
    def blocks(self) -> int:
        return ceil_div(self.depth, self.format.block)

    @property
    def lines(self) -> int:
        """Those of a whole panel."""
        return ceil_div(self.depth, self.format.codes_per_word)

    @property
    def block_lines(self) -> int:
        return self.format.block // self.format.codes_per_word

    @property
    def zeros_start(self) -> int:
        """In words from the start of a block, where its scales are."""
        return _words_of(self.format.scale_type)

    @property
    def codes_start(self) -> int:
        return self.zeros_start + _words_of(self.format.zero_type)

    @property
    def block_words(self) -> int:
        return self.codes_start + self.block_lines * PANEL

    @property
    def panel_words(self) -> int:
        return self.blocks * self.codes_start + self.lines * PANEL

    @property
    def words(self) -> int:
        return self.panels * self.panel_words

    def block_start(self, panel: Any, block: Any) -> Any:
        return panel * self.panel_words + block * self.block_words
