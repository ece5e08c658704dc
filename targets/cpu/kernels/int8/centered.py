"""Exact sums with x86's `pmaddubsw`, which is a third quicker than widening the bytes.

It adds two products of an unsigned and a signed byte, and saturates at 16 bits. The weights, plus
128, are the unsigned ones. Each row of activations is centered on about its own mean c:

    sum((a - zero) * w) = sum((a - c) * (w + 128)) - 128 * sum(a - c) + (c - zero) * sum(w)

Nothing saturates if, of the values a - c that share 16 bits, the positive ones add up to under 128
and so do the negative ones. Nearly all do. A step along the depth in which they do not is split as
16 * high + low. It keeps the low parts, and the high ones make an extra step for its row alone.
So the data decide only the time, which doubles at worst.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import PairProducts
from targets.cpu.kernels.int8.panel_jobs import Slot
from targets.cpu.kernels.int8.products import (
    WORD_BYTES,
    EachStep,
    Sums,
    packed_panels,
    shared_products,
)
from targets.cpu.kernels.int8.windows import Windows
from targets.cpu.primitives.microkernel import RegisterTile
from targets.cpu.primitives.pairs import word_at
from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.vectors import CACHE_LINE_FLOATS, Vectors, viewed_as
from targets.ir.conv_task import ConvTask
from targets.ir.expressions import Buffer, Expr
from targets.ir.rounding import ceil_div, round_up
from targets.tir.arithmetic import Arithmetic, Cell, ramp
from targets.tir.loops import either, let, repeat_while, when
from targets.tir.scalars import clamp

_LOW_BITS = 4
# With more extra steps than this allows, steps of one word are quicker.
_LONG_STEPS_FOR_EACH_EXTRA = 6
# A row's bytes are summed this many at a time.
_SUMMED_TOGETHER = 128


class CenteredProducts:
    """A step takes one or two `words` of each row. Two share their 16 bits, and save an operation.

    A tile's record holds the number of its extra steps, two terms for each row, and then for each
    extra step and each row the place of its weights and its words. A filter's header is sum(w).
    """

    def __init__(
        self, task: ConvTask, pairs: PairProducts, lanes: int, tile: RegisterTile, words: int
    ) -> None:
        self._pairs, self._vectors, self._tile, self._words = pairs, Vectors(lanes), tile, words
        self._recoding, self.windows = Recoding(task, "uint8"), Windows(task)
        self._depth, self._step = self.windows.runs * self.windows.length, words * WORD_BYTES
        self._length = round_up(self._depth, 2 * WORD_BYTES)
        self.steps, self.step_bytes = self._length // self._step, self._step * tile.vectors * lanes
        self.tile_bytes = tile.rows * self._length
        self.panel_bytes = (WORD_BYTES + self._length) * tile.vectors * lanes
        # An odd number of cache lines, so that the records start in different cache sets. It has
        # room for steps of either size, so that the two can share it.
        lines = ceil_div(self._extra(0, 0) + self.tile_bytes // 2, CACHE_LINE_FLOATS) | 1
        self._record_words = lines * CACHE_LINE_FLOATS

    def pack(self, panels: np.ndarray) -> np.ndarray:
        unsigned = panels ^ np.int8(-128)
        return packed_panels(panels.sum(1, dtype=np.int64), unsigned, WORD_BYTES, 2 * WORD_BYTES)

    def allocate(self, tiles: Expr) -> Sequence[Buffer]:
        rows = T.alloc_buffer((tiles * self.tile_bytes,), "uint8")
        return rows, T.alloc_buffer((tiles * self._record_words,), "int32")

    def _extra(self, step: Expr, row: Expr) -> Expr:
        """Where in a record one row's part of an extra step starts."""
        rows = self._tile.rows
        return 1 + 2 * rows + (step * rows + row) * (1 + self._words)

    def extra_steps(self, slot: Slot) -> Expr:
        return Arithmetic().materialize(slot.buffers[1][slot.index * self._record_words])

    def stage(self, index: Expr, slot: Slot, limit: int | None = None) -> None:
        """With a `limit`, it gives up at the first row that has more extra steps than that."""
        rows, records = self._tile.rows, slot.buffers[1]
        record, scalars = let(slot.index * self._record_words), Arithmetic()
        counts, most = scalars.array("int32", rows), scalars.cell("int32")
        most.set(0)
        with T.serial(rows) as row:
            count = scalars.cell("int32")
            count.set(0)
            with when(limit is None or most.get() <= limit):
                self._stage_row(self.windows.pixel(index, rows, row), slot, record, row, count)
            T.buffer_store(counts, count.get(), [row])
            most.set(tirx.max(most.get(), count.get()))
        T.buffer_store(records, most.get(), [record])
        with T.serial(rows) as row, T.serial(counts[row], most.get()) as step:
            for i in range(1 + self._words):
                T.buffer_store(records, 0, [record + self._extra(step, row) + i])

    def _stage_row(self, pixel: Expr, slot: Slot, record: Expr, row: Expr, count: Cell) -> None:
        (staged, records), windows, width = slot.buffers[:2], self.windows, 4 * self._vectors.lanes
        first, spare = (
            let(slot.index * self.tile_bytes + row * self._length),
            self._length - self._depth,
        )
        is_in_place = windows.runs == 1 and not spare
        start = windows.start(pixel) if is_in_place else first

        def load(at: Expr, vectors: Vectors) -> Expr:
            value = vectors.load(windows.image if is_in_place else staged, start + at)
            return vectors.materialize(self._recoding(value) if is_in_place else value)

        def fill_spare(value: Expr) -> None:
            for at in range(self._depth, self._length):
                T.buffer_store(staged, tirx.Cast("uint8", value), [first + at])

        if not is_in_place:
            windows.gather(pixel, staged, first, self._recoding, width)
            fill_spare(tirx.const(0, "int32"))
        total = Arithmetic().cell("int64")
        total.set(0)
        for at, vectors in _pieces(self._length, _SUMMED_TOGETHER):
            wide = tirx.Cast(f"int32x{vectors.lanes}", load(at, vectors))
            part = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", wide)
            total.set(total.get() + tirx.Cast("int64", part))
        # A center this far from the ends costs the values there nothing, and leaves more room.
        margin = 127 // (2 * self._words)
        mean = tirx.Cast("int32", tirx.truncdiv(total.get(), self._depth))
        center = Arithmetic().materialize(clamp(mean, margin, 255 - margin))
        fill_spare(center)
        centered_sum = tirx.Cast("int32", total.get()) - center * self._depth
        T.buffer_store(records, center - self._recoding.zero, [record + 1 + 2 * row])
        T.buffer_store(records, centered_sum * -128, [record + 2 + 2 * row])
        for at, vectors in _pieces(self._length, width):
            value, middle = load(at, vectors), vectors.splat(tirx.Cast("uint8", center))
            self._center(value, middle, vectors, slot, first, at, record, row, count)

    def _center(
        self,
        value: Expr,
        center: Expr,
        vectors: Vectors,
        slot: Slot,
        first: Expr,
        at: Expr,
        record: Expr,
        row: Expr,
        count: Cell,
    ) -> None:
        """Stage the bytes from `at` on, and note the extra steps that they need."""
        (staged, records), steps = slot.buffers[:2], Vectors(vectors.lanes // self._step)
        dtype, step_type = f"uint8x{vectors.lanes}", f"int{8 * self._step}"

        def saturating(name: str, a: Expr, b: Expr) -> Expr:
            return vectors.materialize(tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}.sat", a, b))

        def shared_sums(sizes: Expr) -> Expr:
            for distance in (1, WORD_BYTES)[: self._words]:
                others = tirx.Shuffle([sizes], [i ^ distance for i in range(vectors.lanes)])
                sizes = saturating("uadd", sizes, others)
            return sizes

        def by_steps(data: Expr) -> Expr:
            wanted = step_type if steps.lanes == 1 else f"{step_type}x{steps.lanes}"
            return steps.materialize(tirx.reinterpret(wanted, data))

        above, below = saturating("usub", value, center), saturating("usub", center, value)
        sizes = vectors.materialize(shared_sums(above) | shared_sums(below))
        whole = vectors.materialize(above - below)

        def split() -> None:
            mask, bits = (vectors.constant(n, "uint8") for n in (2**_LOW_BITS - 1, _LOW_BITS))
            low, high = by_steps((above & mask) - (below & mask)), (above >> bits) - (below >> bits)
            marks = by_steps(sizes & vectors.constant(128, "uint8"))
            is_split = tirx.NE(marks, steps.constant(0, step_type))
            kept = steps.materialize(tirx.Select(is_split, low, by_steps(whole)))
            vectors.store(staged, first + at, tirx.reinterpret(dtype, kept))
            highs, left = vectors.cell("uint8"), Arithmetic().cell("int32")
            highs.set(high)
            left.set(_as_bits(is_split, steps))
            with repeat_while(left.get() > 0):
                step = Arithmetic().materialize(
                    tirx.call_llvm_pure_intrin("int32", "llvm.cttz", left.get(), tirx.const(True))
                )
                place = Arithmetic().materialize(record + self._extra(count.get(), row))
                offset = (at // self._step + step) * (self.step_bytes // WORD_BYTES)
                T.buffer_store(records, offset, [place])
                for i in range(self._words):
                    word = word_at(highs.buffer, step * self._step + i * WORD_BYTES)
                    T.buffer_store(records, word, [place + 1 + i])
                count.set(count.get() + 1)
                left.set(left.get() & (left.get() - 1))

        is_large = sizes >= vectors.constant(128, "uint8")
        has_large = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", is_large)
        either(has_large, split, lambda: vectors.store(staged, first + at, whole))

    def multiply(
        self, index: Expr, slot: Slot, group: Expr, weights: Buffer, panel: Expr, each: EachStep
    ) -> Sums:
        tile, vectors, (staged, records) = self._tile, self._vectors, slot.buffers[:2]
        words, header = viewed_as("int32", weights), let(panel // WORD_BYTES)
        width, record = tile.vectors * vectors.lanes, let(slot.index * self._record_words)
        first = let(slot.index * self.tile_bytes)
        sums = [[vectors.cell("int32") for _ in range(tile.vectors)] for _ in range(tile.rows)]
        for row, cells in enumerate(sums):
            moved, own = (vectors.splat(records[record + i + 2 * row]) for i in (1, 2))
            for v, cell in enumerate(cells):
                cell.set(moved * vectors.load(words, header + v * vectors.lanes) + own)

        def factors_at(offset: Expr) -> list[list[Expr]]:
            start = header + width + offset
            return [
                [
                    T.bind(vectors.load(words, start + i * width + v * vectors.lanes))
                    for i in range(self._words)
                ]
                for v in range(tile.vectors)
            ]

        with T.serial(self.steps) as step:
            each(step)
            factors = factors_at(step * self._words * width)
            for row, cells in enumerate(sums):
                start = first + row * self._length + step * self._step
                inputs = [word_at(staged, start + i * WORD_BYTES) for i in range(self._words)]
                self._add(cells, inputs, factors, scale=1)
        with T.serial(self.extra_steps(slot)) as step:
            for row, cells in enumerate(sums):
                place = record + self._extra(step, row)
                inputs = [records[place + 1 + i] for i in range(self._words)]
                factors = factors_at(Arithmetic().materialize(records[place]))
                self._add(cells, inputs, factors, scale=2**_LOW_BITS)
        return [[cell.get() for cell in cells] for cells in sums]

    def _add(
        self, cells: Sequence[Cell], inputs: Sequence[Expr], factors: list[list[Expr]], scale: int
    ) -> None:
        inputs = [T.bind(self._vectors.splat(word)) for word in inputs]
        for cell, own in zip(cells, factors, strict=True):
            products = shared_products(self._pairs, zip(own, inputs, strict=True), scale)
            cell.set(products + cell.get())


class AdaptiveProducts:
    """Steps of two words, but of one for a tile in which too many of those would be split."""

    def __init__(self, task: ConvTask, pairs: PairProducts, lanes: int, tile: RegisterTile) -> None:
        self._short, self._long = (CenteredProducts(task, pairs, lanes, tile, n) for n in (1, 2))
        self._vectors, self._tile, long = Vectors(lanes), tile, self._long
        self.windows, self.tile_bytes = long.windows, long.tile_bytes
        self._short.windows = self.windows
        self.steps, self.step_bytes = long.steps, long.step_bytes
        self.panel_bytes = long.panel_bytes

    def pack(self, panels: np.ndarray) -> np.ndarray:
        return self._long.pack(panels)

    def allocate(self, tiles: Expr) -> Sequence[Buffer]:
        return *self._long.allocate(tiles), T.alloc_buffer((tiles,), "int32")

    def stage(self, index: Expr, slot: Slot) -> None:
        self._long.stage(index, slot, limit := self.steps // _LONG_STEPS_FOR_EACH_EXTRA)
        is_wide = T.bind(self._long.extra_steps(slot) > limit)
        T.buffer_store(slot.buffers[2], tirx.Cast("int32", is_wide), [slot.index])
        with when(is_wide):
            self._short.stage(index, slot)

    def multiply(
        self, index: Expr, slot: Slot, group: Expr, weights: Buffer, panel: Expr, each: EachStep
    ) -> Sums:
        tile = self._tile
        sums = [
            [self._vectors.cell("int32") for _ in range(tile.vectors)] for _ in range(tile.rows)
        ]

        def by(products: CenteredProducts, each: EachStep) -> None:
            values = products.multiply(index, slot, group, weights, panel, each)
            for cell, value in zip(itertools.chain(*sums), itertools.chain(*values), strict=True):
                cell.set(value)

        either(
            slot.buffers[2][slot.index] > 0,
            lambda: by(self._short, lambda step: each(step // 2)),
            lambda: by(self._long, each),
        )
        return [[cell.get() for cell in cells] for cells in sums]


def _as_bits(conditions: Expr, vectors: Vectors) -> Expr:
    """A bit for each lane."""
    if vectors.lanes == 1:
        return tirx.Cast("int32", conditions)
    bits = vectors.constant(1, "int32") << ramp(0, vectors.lanes)
    chosen = tirx.Select(conditions, bits, vectors.constant(0, "int32"))
    return tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.or", chosen)


def _pieces(length: int, lanes: int) -> Iterator[tuple[Expr, Vectors]]:
    """Vectors that cover a length without overlap: a loop of wide ones, and then narrower ones."""
    if length >= lanes:
        with T.serial(length // lanes) as turn:
            yield turn * lanes, Vectors(lanes)
    while lanes := lanes // 2:
        if length & lanes:
            yield length - length % (2 * lanes), Vectors(lanes)
