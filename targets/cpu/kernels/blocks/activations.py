"""The rows of activations, in the form that a product takes: floats, or rounded span by span."""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.blocks.products import Product
from targets.cpu.kernels.blocks.spans import Spans, in_runs
from targets.cpu.primitives.vectors import Vectors
from targets.ir.expressions import Buffer, Expr
from targets.ir.rounding import round_up
from targets.tir.arithmetic import at_least, at_most
from targets.tir.loops import let

LARGEST_STEP = 127
# With this many, an activation keeps 23 bits below the largest of its span.
EXACT_DIGITS = 3
_WIDEST = 32
# Adding this rounds a float to a whole number, which then stands in its lowest bits.
_ROUNDER, _BITS_OF_ROUNDER = 1.5 * 2**23, 0x4B400000
# A span's largest magnitude counts as at least 2**-100, so that no scale is subnormal.
_BITS_OF_LEAST = (127 - 100) << 23


class Activations:
    """Each row becomes `digits` records: a word for each step, then the spans' scales and offsets.

    The first digit is the row, rounded to int8. Each further one is what that left, rounded again.
    """

    def __init__(self, spans: Spans, product: Product, digits: int, rows: Expr) -> None:
        self.spans, self.product, self.digits = spans, product, digits
        kind = spans.layout.format
        self._per_word = kind.codes_per_word
        self._shared_zero = 1 if kind.zero_type else kind.middle - product.lowers_codes_by(kind)
        self.line_steps = self._per_word // product.depth
        self._vectors = Vectors(math.gcd(spans.size, _WIDEST))
        self._scales = round_up(spans.layout.depth, self._vectors.lanes) // product.depth
        self._sums = self._scales + spans.count
        # An odd number of cache lines keeps neighbouring rows in different sets of the cache.
        self.record_words = (round_up(self._sums + spans.count, 16) // 16 | 1) * 16
        self._words = T.alloc_buffer((rows * digits * self.record_words,), "int32")

    def step(self, record: Expr, step: Expr) -> Expr:
        word = self._words[record + step]
        return tirx.reinterpret("float32", word) if self.product.is_float else word

    def header(self, record: Expr, span: Expr) -> list[Expr]:
        """A span's scale, and its offset: minus its steps' sum, times the zero if all share one."""
        words = (self._words[record + start + span] for start in (self._scales, self._sums))
        return [self._vectors.scalars.materialize(tirx.reinterpret("float32", x)) for x in words]

    def write(self, row: Expr, source: Buffer, start: Expr) -> None:
        """Make the row's records of the floats from `source[start]` on."""
        record, vectors = let(row * (self.digits * self.record_words)), self._vectors
        depth, lanes = self.spans.layout.depth, vectors.lanes

        def load(first: Expr, count: int) -> Expr:
            if count == lanes:
                return vectors.load(source, start + first)
            values = [source[start + first + i] for i in range(count)]
            return tirx.Shuffle(values + [T.float32(0)] * (lanes - count), [*range(lanes)])

        def copy(number: Expr, count: int) -> None:
            words = tirx.reinterpret(f"int32x{lanes}", load(number * lanes, count))
            vectors.store(self._words, record + number * lanes, words)

        if self.product.is_float:
            return in_runs(depth, lanes, copy)
        in_runs(depth, self.spans.size, lambda span, size: self._round(record, span, size, load))

    def _round(
        self, record: Expr, span: Expr, size: int, load: Callable[[Expr, int], Expr]
    ) -> None:
        """An infinity is the only step of its span, under an infinite scale. NaN is its scale."""
        vectors, lanes, first = self._vectors, self._vectors.lanes, span * self.spans.size
        integers, limit = f"int32x{lanes}", vectors.constant(LARGEST_STEP)
        # As integers, magnitudes keep their order, and NaN is the largest.
        top = vectors.cell("int32")
        top.set(vectors.constant(_BITS_OF_LEAST, "int32"))

        def note_largest(number: Expr, count: int) -> None:
            bits = tirx.reinterpret(integers, load(first + number * lanes, count))
            top.set(tirx.max(top.get(), bits & vectors.constant(2**31 - 1, "int32")))

        in_runs(size, lanes, note_largest)
        scalars = vectors.scalars
        largest = scalars.materialize(tirx.reinterpret("float32", _reduced("smax", top.get())))
        factor = scalars.materialize(
            at_least(T.float32(LARGEST_STEP) / largest, T.float32(2.0**-126))
        )
        sums = [vectors.cell("int32") for _ in range(self.digits)]
        for total in sums:
            total.set(vectors.constant(0, "int32"))

        def round_digits(number: Expr, count: int) -> None:
            at = let(first + number * lanes)
            rest = vectors.materialize(load(at, count) * vectors.splat(factor))
            rest = vectors.materialize(at_least(rest, vectors.constant(-LARGEST_STEP)))
            rest = vectors.materialize(at_most(rest, limit))
            for digit, total in enumerate(sums):
                moved = vectors.materialize(rest + vectors.constant(_ROUNDER))
                steps = tirx.reinterpret(integers, moved) - vectors.constant(
                    _BITS_OF_ROUNDER, "int32"
                )
                total.set(total.get() + (steps := vectors.materialize(steps)))
                self._store(record + digit * self.record_words, at, steps)
                left = vectors.materialize(rest - tirx.Cast(f"float32x{lanes}", steps))
                rest = vectors.materialize(left * vectors.constant(2 * LARGEST_STEP))

        in_runs(size, lanes, round_digits)
        for digit, total in enumerate(sums):
            scale = largest * (1 / (LARGEST_STEP * (2 * LARGEST_STEP) ** digit))
            scale = tirx.Select(largest < math.inf, scale, T.float32(0)) if digit else scale
            offset = tirx.Cast("float32", _reduced("add", total.get()) * -self._shared_zero)
            for start, value in ((self._scales, scale), (self._sums, offset)):
                at = record + digit * self.record_words + start + span
                T.buffer_store(self._words, tirx.reinterpret("int32", value), [at])

    def _store(self, record: Expr, first: Expr, steps: Expr) -> None:
        """A step takes every `line_steps`th code of a word, so the activations are dealt alike."""
        lanes, depth = self._vectors.lanes, self.product.depth
        order = [
            line + step + i * self.line_steps
            for line in range(0, lanes, self._per_word)
            for step in range(self.line_steps)
            for i in range(depth)
        ]
        narrow = tirx.Shuffle([tirx.Cast(f"int{32 // depth}x{lanes}", steps)], order)
        count = lanes // depth
        words = tirx.reinterpret(f"int32x{count}" if count > 1 else "int32", narrow)
        Vectors(count).store(self._words, record + first // depth, words)


def _reduced(operation: str, integers: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{operation}", integers)
