"""Attention for a decoder's step, whose time is all in reading the keys and values.

The lanes go along a head's features. The heads of a group take each key together. A head's keys are
split among jobs, so that few heads still fill the threads, and the parts are joined at the end.
Keys and values are read in turns, so each is prefetched while the other is multiplied.
"""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.attention.online import reciprocal_of, shift_for
from targets.cpu.primitives.evaluation import VectorEvaluator, can_vectorize
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK, jobs
from targets.cpu.primitives.panels import Block
from targets.cpu.primitives.vectors import Vectors
from targets.cpu.spec import CpuSpec
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.indexing import static, volume
from targets.ir.matmul_tasks import AttentionTask
from targets.ir.rounding import ceil_div, largest_divisor, round_up
from targets.tir.arithmetic import at_least
from targets.tir.attention import in_group, key_range
from targets.tir.evaluation import Evaluator, as_index
from targets.tir.loops import let, loop, positions, unravel_index
from targets.tir.scalars import clamp, larger, smaller

# A block's keys and values stay in the first-level cache while a group's heads take their turns.
KEYS_IN_A_BLOCK = 64
# Keys are split until there are this many jobs.
WANTED_JOBS = 64
MOST_HEADS_AT_ONCE = 4


class FewQueries:
    """A part is one head's state after a job's keys: its sums, its largest score and its total."""

    def __init__(self, task: AttentionTask, cpu: CpuSpec, buffers: list[Buffer]) -> None:
        self._task, self._root = task, VectorEvaluator(buffers, cpu.lanes)
        self._depth, self._width, self._group = (
            static(task.depth),
            static(task.width),
            task.group_size,
        )
        self._scores = Vectors(cpu.lanes)
        self._features = Vectors(math.gcd(cpu.lanes, self._depth, self._width))
        self._heads = largest_divisor(self._group, MOST_HEADS_AT_ONCE)
        # Of sums, for each head: the other registers hold a factor for each head, and one more.
        self._room = min((cpu.vector_registers - 1) // self._heads - 1, 8)
        self._largest_at = round_up(self._width, cpu.lanes)
        self._total_at, self._pitch = self._largest_at + cpu.lanes, self._largest_at + 2 * cpu.lanes
        self._queries = as_index(in_kernel(task.query.extent))

    def emit(self) -> None:
        task, group = self._task, self._group
        items = let(as_index(in_kernel(volume(task.outside_group))) * self._queries)
        longest = self._root.scalars.cell("int64")
        longest.set(0)
        with loop(items) as item:
            first, end = key_range(task, self._at(item))
            longest.set(larger(longest.get(), end - first))
        most = ceil_div(WANTED_JOBS, larger(items, 1))
        splits = let(clamp(ceil_div(longest.get(), KEYS_IN_A_BLOCK), 1, most))
        parts = T.alloc_buffer((items * splits * group * self._pitch,))
        work = items * group * (self._depth + self._width) // self._features.lanes
        with jobs(items * splits, work * longest.get() >= 4 * MIN_PARALLEL_WORK) as job:
            # Neighbouring jobs read the same keys, or the next ones.
            query, split, outer = unravel_index(job, self._queries, splits)
            evaluator = self._at(item := let(outer * self._queries + query))
            first, end = key_range(task, evaluator)
            span = let(round_up(ceil_div(end - first, splits), self._scores.lanes))
            start = let(first + split * span)
            own = Block(parts, let((item * splits + split) * group * self._pitch), self._pitch, 1)
            self._take_keys(evaluator, start, let(clamp(end - start, 0, span)), own)
        with jobs(items, work * splits >= 8 * MIN_PARALLEL_WORK) as item, loop(group) as member:
            start = let((item * splits * group + member) * self._pitch)
            own = Block(parts, start, group * self._pitch, 1)
            self._join(in_group(task, self._at(item), member), own, splits)

    def _at(self, item: Expr) -> Evaluator:
        query, outer = unravel_index(item, self._queries)
        return self._root.at(
            {self._task.query: query, **positions(outer, self._task.outside_group)}
        )

    def _take_keys(self, evaluator: Evaluator, start: Expr, count: Expr, parts: Block) -> None:
        task, vectors = self._task, self._scores
        with loop(self._group) as member:
            for at in range(0, self._pitch, vectors.lanes):
                initial = vectors.constant(-math.inf if at == self._largest_at else 0)
                vectors.store(parts.buffer, parts.at(member, at), initial)
        scores = Block(T.alloc_buffer((self._heads * KEYS_IN_A_BLOCK,)), 0, KEYS_IN_A_BLOCK, 1)
        with loop(ceil_div(count, KEYS_IN_A_BLOCK)) as block:
            first = let(start + block * KEYS_IN_A_BLOCK)
            size = let(smaller(count - block * KEYS_IN_A_BLOCK, KEYS_IN_A_BLOCK))
            keys = Block.of(task.keys.transposed, evaluator, first)
            values = Block.of(task.values, evaluator, first)
            with loop(self._group // self._heads) as turn:
                members = [turn * self._heads + i for i in range(self._heads)]
                queries = [
                    Block.of(
                        task.queries, in_group(task, evaluator, m), evaluator.value(task.query)
                    )
                    for m in members
                ]
                self._multiply_keys(queries, keys, values, size, scores)
                own = parts.moved(members[0])
                with loop(self._heads) as head:
                    inner = in_group(task, evaluator, members[0] + head)
                    self._score(inner, first, size, scores.moved(head))
                    self._advance_softmax(size, scores.moved(head), own.moved(head))
                self._weigh_values(scores, values, keys.moved(size), size, own)

    def _multiply_keys(
        self, queries: list[Block], keys: Block, wanted_next: Block, count: Expr, logits: Block
    ) -> None:
        """A vector of keys at a time, of which the last key stands for any beyond it."""
        vectors, lanes = self._features, self._features.lanes
        together = largest_divisor(lanes, self._room - 1)  # LLVM unrolls it, and would spill.
        unfolded = [vectors.allocate(lanes) for _ in queries]
        with loop(ceil_div(count, lanes)) as lot:
            with loop(lanes // together) as turn:
                first = lot * lanes + turn * together
                own = [let(smaller(first + i, count - 1)) for i in range(together)]
                for key in own:
                    wanted_next.prefetch(key, 0, self._width)
                sums = self._products(
                    (len(queries), together),
                    self._depth // lanes,
                    lambda head, step: queries[head].floats(vectors, 0, step * lanes),
                    lambda key, step: keys.floats(vectors, own[key], step * lanes),
                )
                for buffer, row in zip(unfolded, sums, strict=True):
                    for i, value in enumerate(row):
                        vectors.store(buffer, (turn * together + i) * lanes, value)
            for head, buffer in enumerate(unfolded):
                each = [vectors.load(buffer, key * lanes) for key in range(lanes)]
                (folded,) = vectors.sums_across_lanes(each)
                vectors.store(logits.buffer, logits.at(head, lot * lanes), folded)

    def _products(
        self,
        tile: tuple[int, int],
        steps: Expr,
        left: Callable[[int, Expr], Expr],
        right: Callable[[int, Expr], Expr],
    ) -> list[list[Expr]]:
        """For each row and column of the tile, the sum over the steps of `left` times `right`."""
        vectors = self._features
        sums = [[vectors.cell("float32") for _ in range(tile[1])] for _ in range(tile[0])]
        for cell in (cell for row in sums for cell in row):
            cell.set(vectors.constant(0))
        with loop(steps) as step:
            factors = [T.bind(left(row, step)) for row in range(tile[0])]
            for column in range(tile[1]):
                value = T.bind(right(column, step))
                for row, factor in zip(sums, factors, strict=True):
                    row[column].set(factor * value + row[column].get())
        return [[cell.get() for cell in row] for row in sums]

    def _score(self, evaluator: Evaluator, first: Expr, count: Expr, row: Block) -> None:
        """Turn logits into scores, and fill the last vector up with minus infinity."""
        task, vectors, lanes = self._task, self._scores, self._scores.lanes
        evaluator.hoist(task.score)
        whole = let(count // lanes) if can_vectorize(task.score, task.key) else 0
        if not isinstance(whole, int):
            with loop(whole) as i:
                inner = evaluator.across(task.key, first + i * lanes, vectors)
                logit = vectors.load(row.buffer, at := row.at(0, i * lanes))
                score = inner.with_bindings({task.logit: logit}).widened(task.score)
                vectors.store(row.buffer, at, score)
        with loop(count - whole * lanes) as i:
            key = whole * lanes + i
            inner = evaluator.at({task.key: first + key})
            score = inner.with_bindings({task.logit: row.buffer[row.at(0, key)]}).value(task.score)
            T.buffer_store(row.buffer, score, [row.at(0, key)])
        with loop(round_up(count, lanes) - count) as i:
            T.buffer_store(row.buffer, tirx.const(-math.inf, "float32"), [row.at(0, count + i)])

    def _advance_softmax(self, count: Expr, row: Block, part: Block) -> None:
        """Turn scores into weights, and rescale the part to match."""
        vectors, lanes = self._scores, self._scores.lanes
        before = vectors.materialize(part.floats(vectors, 0, self._largest_at))
        largest, total = vectors.cell("float32"), vectors.cell("float32")
        largest.set(before)
        with loop(ceil_div(count, lanes)) as i:
            largest.set(at_least(largest.get(), row.floats(vectors, 0, i * lanes)))
        largest.set(vectors.splat(vectors.folded(at_least, largest.get())))
        shift = shift_for(largest.get(), vectors)
        factor = vectors.materialize(vectors.small_exp(before - shift))
        total.set(factor * part.floats(vectors, 0, self._total_at))
        with loop(ceil_div(count, lanes)) as i:
            power = vectors.small_exp(row.floats(vectors, 0, i * lanes) - shift)
            vectors.store(row.buffer, row.at(0, i * lanes), power := vectors.materialize(power))
            total.set(total.get() + power)
        for at in range(0, self._largest_at, lanes):
            vectors.store(part.buffer, part.at(0, at), factor * part.floats(vectors, 0, at))
        vectors.store(part.buffer, part.at(0, self._largest_at), largest.get())
        vectors.store(part.buffer, part.at(0, self._total_at), total.get())

    def _weigh_values(
        self, weights: Block, values: Block, wanted_next: Block, count: Expr, parts: Block
    ) -> None:
        vectors, lanes = self._features, self._features.lanes
        together = largest_divisor(self._width // lanes, self._room)
        with loop(self._width // lanes // together) as turn:
            first = let(turn * together * lanes)

            def weight(head: int, key: Expr) -> Expr:
                if head == 0:
                    wanted_next.prefetch(key, first, together * lanes)
                return vectors.splat(weights.buffer[weights.at(head, key)])

            sums = self._products(
                (self._heads, together),
                count,
                weight,
                lambda v, key: values.floats(vectors, key, first + v * lanes),
            )
            for head, row in enumerate(sums):
                for v, value in enumerate(row):
                    at = parts.at(head, first + v * lanes)
                    vectors.store(parts.buffer, at, vectors.load(parts.buffer, at) + value)

    def _join(self, evaluator: Evaluator, parts: Block, splits: Expr) -> None:
        """Write one head's result. Each part's largest score is replaced by the part's weight."""
        task, vectors, features = self._task, self._scores, self._features
        largest, total = vectors.cell("float32"), vectors.cell("float32")
        sink = vectors.constant(-math.inf)
        sink = sink if task.sink is None else vectors.splat(evaluator.value(task.sink))
        largest.set(sink)
        with loop(splits) as split:
            largest.set(at_least(largest.get(), parts.floats(vectors, split, self._largest_at)))
        shift = shift_for(largest.get(), vectors)
        total.set(vectors.constant(0))
        with loop(splits) as split:
            own = parts.floats(vectors, split, self._largest_at)
            factor = vectors.materialize(vectors.small_exp(own - shift))
            vectors.store(parts.buffer, parts.at(split, self._largest_at), factor)
            total.set(total.get() + factor * parts.floats(vectors, split, self._total_at))
        total.set(vectors.splat(vectors.folded(tirx.Add, total.get())))
        if task.sink is not None:
            total.set(total.get() + vectors.small_exp(sink - shift))
        share = features.splat(tirx.Shuffle([reciprocal_of(total.get(), vectors)], [0]))
        result = Block.of(task.result, evaluator, evaluator.value(task.query))
        with loop(self._width // features.lanes) as v:
            column, value = v * features.lanes, features.cell("float32")
            value.set(features.constant(0))
            with loop(splits) as split:
                factor = features.splat(parts.buffer[parts.at(split, self._largest_at)])
                value.set(factor * parts.floats(features, split, column) + value.get())
            features.store(result.buffer, result.at(0, column), value.get() * share)
