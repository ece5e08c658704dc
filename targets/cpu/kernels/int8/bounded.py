"""Exact sums with x86's `pmaddubsw`, wherever the weights prove that it cannot saturate.

Sixteen bits hold the products of any unsigned bytes with weights whose positive ones add up to at
most 128, and whose negative ones do too. So a panel's words along the depth are of three kinds:

- Doubles are two words, from anywhere in the panel, that fit the same 16 bits. That saves a step.
- A single fits alone.
- A wide word does not fit for some filter. Its bytes are widened to 16 bits.

A panel has its words in that order, and then a table of where each is in a row. So the weights
decide only the time, and the activations nothing.
"""

from collections.abc import Callable

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import PairProducts
from targets.cpu.kernels.int8.panel_jobs import Slot
from targets.cpu.kernels.int8.products import (
    WORD_BYTES,
    EachStep,
    RecodedRows,
    Sums,
    packed_panels,
    shared_products,
)
from targets.cpu.primitives.microkernel import RegisterTile
from targets.cpu.primitives.pairs import word_at
from targets.cpu.primitives.vectors import CACHE_LINE_BYTES, Vectors, viewed_as
from targets.ir.conv_task import LARGEST_PAIR, ConvTask
from targets.ir.expressions import Buffer, Expr
from targets.ir.rounding import ceil_div, round_up
from targets.tir.arithmetic import Arithmetic
from targets.tir.loops import let

# A table's entries are of this type. The first two are where the doubles and the singles end.
_ENTRY, _ENDS = np.dtype("<u2"), 2
MAX_BOUNDED_DEPTH = WORD_BYTES * np.iinfo(_ENTRY).max
# A word tries this many partners. They are near ones, so that a row is still read nearly in order.
_PARTNERS_TRIED = 24


def _sizes(words: np.ndarray) -> np.ndarray:
    """For [words, bytes]: what each pair's positive weights add up to, and its negative ones."""
    even, odd = (words[:, i::2].astype(np.int16) for i in (0, 1))
    above = np.maximum(even, 0) + np.maximum(odd, 0)
    sizes = np.concatenate([above, above - even - odd], axis=1)
    return np.minimum(sizes, LARGEST_PAIR + 1).astype(np.uint8)


def _tables(words: np.ndarray) -> np.ndarray:
    """For [panels, words, bytes]: each panel's two ends, and then its words' new order."""
    count, length, _ = words.shape
    sizes, numbers = _sizes(words.reshape(count * length, -1)), np.arange(count * length)
    is_single = sizes.max(1) <= LARGEST_PAIR
    is_wide, leaders = ~is_single, numbers.copy()
    for turn in range(_PARTNERS_TRIED):
        # Among those that are left, runs of this length face each other.
        left, distance = np.flatnonzero(is_single), 1 + turn // 2
        places = np.arange(len(left) - distance)
        places = places[places // distance % 2 == turn % 2]
        first, second = left[places], left[places + distance]
        fits = (sizes[first] <= LARGEST_PAIR - sizes[second]).all(1)
        fits &= first // length == second // length
        first, second = first[fits], second[fits]
        is_single[first], is_single[second], leaders[second] = False, False, first
    kinds = (is_single + 2 * is_wide).reshape(count, length)
    order = np.lexsort((leaders.reshape(count, length), kinds))
    return np.column_stack([(kinds < 1).sum(1), (kinds < 2).sum(1), order])


class BoundedProducts(RecodedRows):
    """Unless it `gathers`, each window must be one run of the image. A step is two words."""

    def __init__(
        self, task: ConvTask, pairs: PairProducts, lanes: int, tile: RegisterTile, gathers: bool
    ) -> None:
        super().__init__(task, "uint8", lanes, tile, gathers)
        self._pairs, self._width = pairs, tile.vectors * lanes
        self.steps, self.step_bytes = ceil_div(self._words, 2), 2 * WORD_BYTES * self._width
        self._table_start = (1 + self._words) * WORD_BYTES * self._width
        table_bytes = (_ENDS + self._words) * _ENTRY.itemsize
        self.panel_bytes = round_up(self._table_start + table_bytes, CACHE_LINE_BYTES)

    def pack(self, panels: np.ndarray) -> np.ndarray:
        plain = packed_panels(self._headers(panels), panels, WORD_BYTES, WORD_BYTES)
        count, line = len(plain), WORD_BYTES * self._width
        words = plain[:, line:].reshape(count, self._words, line)
        tables = _tables(words)
        ordered = words[np.arange(count)[:, None], tables[:, _ENDS:]].reshape(count, -1)
        packed = np.hstack([plain[:, :line], ordered, tables.astype(_ENTRY).view(np.int8)])
        return np.pad(packed, [(0, 0), (0, self.panel_bytes - packed.shape[1])])

    def multiply(
        self, index: Expr, slot: Slot, group: Expr, weights: Buffer, panel: Expr, each: EachStep
    ) -> Sums:
        vectors, width, columns = self._vectors, self._width, range(self._tile.vectors)
        source, starts = self._starts(index, slot, group)
        words, header = viewed_as("int32", weights), let(panel // WORD_BYTES)
        entries = viewed_as(_ENTRY.name, weights)
        table = let((panel + self._table_start) // _ENTRY.itemsize)
        sums = [[vectors.cell("int32") for _ in columns] for _ in starts]
        for cells in sums:
            for v, cell in enumerate(cells):
                cell.set(vectors.load(words, header + v * vectors.lanes))

        def entry(number: Expr) -> Expr:
            return Arithmetic().materialize(tirx.Cast("int64", entries[table + number]))

        def factors(word: Expr) -> list[Expr]:
            start = header + (1 + word) * width
            return [T.bind(vectors.load(words, start + v * vectors.lanes)) for v in columns]

        def inputs(word: Expr) -> Callable[[Expr], Expr]:
            offset = entry(_ENDS + word) * WORD_BYTES
            return lambda start: T.bind(vectors.splat(word_at(source, start + offset)))

        def add_bytes(*numbers: Expr) -> None:
            readers, signed = [*map(inputs, numbers)], [*map(factors, numbers)]
            for start, cells in zip(starts, sums, strict=True):
                unsigned = [read(start) for read in readers]
                for cell, *own in zip(cells, *signed, strict=True):
                    both = zip(unsigned, own, strict=True)
                    cell.set(shared_products(self._pairs, both, scale=1) + cell.get())

        def add_halves(word: Expr) -> None:
            read, signed = inputs(word), [self._halves(each, "int16") for each in factors(word)]
            for start, cells in zip(starts, sums, strict=True):
                unsigned = self._halves(read(start), "uint16")
                for cell, own in zip(cells, signed, strict=True):
                    even, odd = map(self._pairs.of_halves, unsigned, own)
                    cell.set(even + odd + cell.get())

        doubles, narrow = entry(0), entry(1)
        with T.serial(doubles >> 1) as step:
            each(step)
            add_bytes(2 * step, 2 * step + 1)
        with T.serial(doubles, narrow) as word:
            each(word >> 1)
            add_bytes(word)
        with T.serial(narrow, T.int64(self._words)) as word:
            each(word >> 1)
            add_halves(word)
        return [[cell.get() for cell in cells] for cells in sums]

    def _halves(self, words: Expr, dtype: str) -> list[Expr]:
        """The even bytes of these words and the odd ones, each widened to this type."""
        halves = Vectors(2 * self._vectors.lanes)
        value, bits = tirx.reinterpret(f"{dtype}x{halves.lanes}", words), halves.constant(8, dtype)
        parts = halves.materialize(value << bits) >> bits, value >> bits
        return [T.bind(tirx.reinterpret(f"int32x{self._vectors.lanes}", each)) for each in parts]
