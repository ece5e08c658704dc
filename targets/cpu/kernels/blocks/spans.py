"""The depth in spans: runs of a block's lines whose products are summed before they are scaled."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tvm.tirx.script import builder as T

from targets.ir.blocks.format import PANEL, BlockLayout
from targets.ir.expressions import Expr
from targets.ir.rounding import ceil_div

# Integer sums over this many weights are exact as float32: 256 * 255 * 127 is below 2**24.
MAX_SPAN = 256


def in_runs(total: int, size: int, body: Callable[[Expr, int], None]) -> None:
    """Emit `body(number, length)` for each run of this size, and for a shorter last one."""
    whole, rest = divmod(total, size)
    if whole > 1:
        with T.serial(whole) as number:
            body(number, size)
    elif whole:
        body(0, size)
    if rest:
        body(whole, rest)


@dataclass(frozen=True)
class Spans:
    """A span is a block, or an equal part of a long one. The last may be shorter."""

    layout: BlockLayout

    @functools.cached_property
    def lines(self) -> int:
        whole = self.layout.block_lines
        most = min(whole, MAX_SPAN // self.layout.format.codes_per_word)
        if self.layout.blocks == 1:
            return most
        return next(lines for lines in range(most, 0, -1) if whole % lines == 0)

    @property
    def size(self) -> int:
        """In weights of one filter."""
        return self.lines * self.layout.format.codes_per_word

    @property
    def count(self) -> int:
        return ceil_div(self.layout.lines, self.lines)

    def starts(self, span: Expr) -> tuple[Expr, Expr]:
        """The words of a panel at which the span's block, and its own first line, begin."""
        layout = self.layout
        block = span // (layout.block_lines // self.lines) if layout.blocks > 1 else 0
        return (
            block * layout.block_words,
            (block + 1) * layout.codes_start + span * (self.lines * PANEL),
        )
