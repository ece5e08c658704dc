"""A thread's scores for one step: the logits, and the terms that mask and weigh them."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers, synchronize
from targets.cuda.gemm.finishing import warp_corner
from targets.cuda.gemm.loading import limit_unless_whole, shared_view
from targets.cuda.instructions import FRAGMENT
from targets.cuda.kernels.attention.score_terms import masks_in
from targets.cuda.kernels.attention.tiling import AttentionTiling
from targets.cuda.primitives.addressing import as_int32
from targets.cuda.spec import WARP
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.rounding import ceil_div
from targets.ir.terms import Placeholder, Term, Value
from targets.tir.arithmetic import Arithmetic
from targets.tir.attention import key_range
from targets.tir.evaluation import Evaluator
from targets.tir.loops import either, let, unravel_index, when
from targets.tir.scalars import all_of, smaller


class Scores:
    """`values` lie as the sums of a matmul do. The block's first query is `top`."""

    def __init__(
        self, tiling: AttentionTiling, evaluator: Evaluator, memory: Buffer, top: Expr, thread: Expr
    ) -> None:
        self._tiling, self._task, self._evaluator = tiling, tiling.task, evaluator
        self._top, self._thread, self._dtype = top, thread, tiling.task.types.accumulator
        self._query_count = as_int32(in_kernel(tiling.task.query.extent))
        self._key_count = as_int32(in_kernel(tiling.task.key.extent))
        self._floats = shared_view(memory, self._dtype)
        sizes = [tiling.mask_rows(mask) * tiling.mask_pitch for mask in tiling.staged_masks]
        starts = itertools.accumulate(sizes, initial=tiling.tile_bytes // 4)
        self._staged = dict(zip(tiling.staged_masks, starts, strict=False))
        self.warp_top, _ = warp_corner(tiling.shape, thread)
        self.values = registers(tiling.scores)
        if tiling.task.visible:
            self._ranges = [registers(2 * tiling.down, "int32") for _ in range(2)]
            with T.serial(2 * tiling.down, unroll=True) as row:
                for array, key in zip(
                    self._ranges, self.key_range(self.row_in_tile(row)), strict=True
                ):
                    T.buffer_store(array, key, [row])

    def key_range(self, row: Expr) -> list[Expr]:
        """The first key that a row of the tile sees, and the end of its keys."""
        return [let(as_int32(key)) for key in key_range(self._task, self.at(row, 0))]

    def row_of(self, index: Expr, fragments: int) -> Expr:
        """Which of the thread's rows an element is in, of sums that are `fragments` wide."""
        return index // (4 * fragments) * 2 + index // 2 % 2

    def row_in_tile(self, row: Expr) -> Expr:
        return self.warp_top + row * 8 + self._thread % WARP // 4

    def at(self, row: Expr, key: Expr) -> Evaluator:
        """Positions beyond the last query or key repeat it."""
        task = self._task
        return self._evaluator.at(
            {
                task.query: let(smaller(self._top + row, self._query_count - 1)),
                task.key: let(smaller(key, self._key_count - 1)),
            }
        )

    def compute(self, step: Expr, multiply: Callable[[], None], is_uniform: Expr | None) -> None:
        """`multiply` adds the logits. `is_uniform` is whether each mask has one value here."""
        task, first = self._task, step * self._tiling.keys
        for mask in self._staged:
            self._stage(mask, step)
        # These loads are on their way while the logits are computed.
        corner = self.at(0, first)
        uniform = {} if is_uniform is None else {m: corner.value(m) for m in masks_in(task)}
        with T.serial(self._tiling.scores, unroll=True) as i:
            T.buffer_store(self.values, tirx.const(0, self._dtype), [i])
        multiply()
        if self._staged:
            synchronize()

        def update(beyond: float | None, masks: Mapping[Term, Expr]) -> None:
            self.update(step, task.score, task.logit, self.values.__getitem__, beyond, masks)

        limit = limit_unless_whole(self._key_count, self._tiling.keys)
        is_whole = limit is None or first + self._tiling.keys <= limit
        is_plain = bool(uniform) and all_of(is_uniform, is_whole)
        either(is_plain, lambda: update(None, uniform), lambda: update(-math.inf, {}))

    def update(
        self,
        step: Expr,
        term: Value,
        leaf: Placeholder,
        value_at: Callable[[Expr], Expr],
        beyond: float | None,
        masks: Mapping[Term, Expr],
    ) -> None:
        """Replace each score by `term` of its `leaf`, or by `beyond` where there is no such key."""
        keys = self._tiling.keys
        with self._each_score() as (i, row, column, staged):
            key = let(step * keys + column)
            known = {leaf: Arithmetic("local").materialize(value_at(i)), **masks, **staged}
            value = self.at(row, key).with_bindings(known).value(term)
            if beyond is not None and self._task.visible:
                first, end = (x[self.row_of(i, self._tiling.fragments)] for x in self._ranges)
                value = tirx.Select(
                    all_of(key >= first, key < end), value, tirx.const(beyond, self._dtype)
                )
            elif beyond is not None and limit_unless_whole(self._key_count, keys) is not None:
                value = tirx.Select(key < self._key_count, value, tirx.const(beyond, self._dtype))
            T.buffer_store(self.values, value, [i])

    def _stage(self, mask: Term, step: Expr) -> None:
        """Each element is computed once, and its inputs are read in whole rows."""
        tiling, threads = self._tiling, self._tiling.shape.threads
        count = tiling.mask_rows(mask) * tiling.keys
        with T.serial(ceil_div(count, threads), unroll=True) as turn:
            item = turn * threads + self._thread
            with when(item < count):
                column, row = unravel_index(item, tiling.keys)
                value = self.at(row, step * tiling.keys + column).value(mask)
                if mask.dtype == "bool":
                    value = tirx.Select(value, *(tirx.const(n, self._dtype) for n in (1, 0)))
                place = self._staged[mask] + row * tiling.mask_pitch + column
                T.buffer_store(self._floats, value, [place])

    @contextmanager
    def _each_score(self) -> Iterator[tuple[Expr, Expr, Expr, dict[Term, Expr]]]:
        """Its index among the thread's, its row and column in the tile, and the masks there."""
        tiling = self._tiling
        with T.serial(tiling.scores // 2, unroll=True) as pair:
            row = let(self.row_in_tile(self.row_of(2 * pair, tiling.fragments)))
            column = let(pair // 2 % tiling.fragments * FRAGMENT.columns + self._thread % 4 * 2)
            held = {mask: registers(2) for mask in self._staged}
            for mask, start in self._staged.items():
                place = start + row % tiling.mask_rows(mask) * tiling.mask_pitch + column
                staged = pointer(self._floats, place)
                call(named("load_floats", 2), pointer(held[mask]), staged, True)
            with T.serial(2, unroll=True) as i:
                masks = {m: x[i] > 0 if m.dtype == "bool" else x[i] for m, x in held.items()}
                yield 2 * pair + i, row, column + i, masks
