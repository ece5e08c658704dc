"""Attention for many queries: a panel of them, one in each lane, takes the keys a block at a time.

A panel's queries are those of a whole group of heads at a few positions. So it sees a narrow range
of the keys, and reads them once for the group.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import instruction_for
from targets.cpu.kernels.attention.online import reciprocal_of, share_of, shift_for, weigh
from targets.cpu.kernels.attention.plans import AttentionPlan
from targets.cpu.primitives.evaluation import VectorEvaluator
from targets.cpu.primitives.jobs import jobs
from targets.cpu.primitives.panels import Block, Panels
from targets.cpu.primitives.vectors import Vectors
from targets.cpu.spec import CpuSpec
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.indexing import static, volume
from targets.ir.matmul_tasks import AttentionTask, Matrix
from targets.ir.rounding import ceil_div, round_up
from targets.ir.terms import Axis, Placeholder, axes_of, constant
from targets.ir.traversal import substituted
from targets.tir.arithmetic import Cell, at_least
from targets.tir.attention import in_group, key_range
from targets.tir.evaluation import Evaluator, as_index, can_vectorize
from targets.tir.loops import either, let, loop, positions, unravel_index, when
from targets.tir.scalars import all_of, clamp, smaller

# A block's values and weights stay in the first-level cache, beside the panel's sums.
KEYS_IN_A_BLOCK = 64


def takes_keys_in_blocks(task: AttentionTask) -> bool:
    """Whether the weights are the softmax itself, and the heads are dense rows of fixed sizes."""
    matrices = task.queries, task.keys.transposed, task.values, task.result
    is_fixed = isinstance(task.depth, int) and isinstance(task.width, int)
    is_dense = all(matrix.column_stride == 1 for matrix in matrices)
    return is_fixed and is_dense and task.weight is task.probability and not masks_rows(task)


def masks_rows(task: AttentionTask) -> bool:
    """Whether a key's bias or mask differs between the rows of a panel."""
    masks = substituted(task.score, {task.logit: constant(0, task.logit.dtype)})
    return not axes_of(masks).isdisjoint({task.query, task.group})


class ManyQueries:
    """A row is a query of one of a group's heads. Lanes beyond the last row repeat it."""

    def __init__(
        self, task: AttentionTask, plan: AttentionPlan, cpu: CpuSpec, buffers: list[Buffer]
    ) -> None:
        self._gathers = plan.gathers
        self._block = round_up(KEYS_IN_A_BLOCK, math.lcm(plan.tile.rows, 2))
        self._task, self._root = task, VectorEvaluator(buffers, cpu.lanes)
        self._panels = Panels(plan.tile, instruction_for(task.types, cpu))
        self._vectors = self._panels.vectors
        self._columns = range(0, self._panels.width, cpu.lanes)
        self._depth, self._width = static(task.depth), static(task.width)
        self._rows = as_index(in_kernel(task.query.extent * task.group_size))

    def emit(self) -> None:
        task, width = self._task, self._panels.width
        across = ceil_div(self._rows, width)
        with jobs(as_index(in_kernel(volume(task.outside_group))) * across) as job:
            panel, item = unravel_index(job, across)
            self._head = self._root.at(positions(item, task.outside_group))
            # Under a causal mask the last queries have the most to do, so they start first.
            self._top = let((across - 1 - panel) * width)
            self._emit_panel()

    def _at(self, lane: Expr) -> Evaluator:
        row = smaller(self._top + lane, self._rows - 1)
        member, query = unravel_index(row, self._task.group_size)
        return in_group(self._task, self._head, member).at({self._task.query: query})

    def _emit_panel(self) -> None:
        task, panels, vectors = self._task, self._panels, self._vectors
        queries, scores, sums = map(panels.new, (self._depth, self._block, self._width))
        self._pack_queries(queries)
        queries = panels.as_factor(queries, self._depth)
        weights = panels.factor_beside(scores, self._block)
        with self._each_vector(sums, self._width) as (_, places):
            for at in places.values():
                vectors.store(sums.buffer, at, vectors.constant(0))
        largest, totals = self._start_softmax(scores)
        (start, least_end), (last_first, end) = (
            key_range(task, self._at(lane)) for lane in (0, panels.width - 1)
        )
        all_keys, all_values = (
            Block.of(x, self._head) for x in (task.keys.transposed, task.values)
        )
        staging = T.alloc_buffer((self._block * max(self._depth, self._width),))
        with loop(ceil_div(end - start, self._block)) as block:
            first = let(start + block * self._block)
            count = let(smaller(end - first, self._block))
            keys = self._staged(all_keys.moved(first), count, self._depth, staging, False)

            def prefetch(key: Expr) -> None:
                all_values.prefetch(first + key, 0, self._width)
                all_keys.prefetch(first + self._block + key, 0, self._depth)

            panels.multiply(keys, count, self._depth, queries, scores, each_row=prefetch)
            before = {column: vectors.materialize(x.get()) for column, x in largest.items()}
            is_plain = all_of(first >= last_first, first + count <= least_end)
            self._score(scores, first, count, largest, True if task.visible is None else is_plain)
            shifts = {column: shift_for(x.get(), vectors) for column, x in largest.items()}
            factors = self._rescale(totals, before, shifts)
            weigh(panels, scores, count, shifts, totals, weights)
            values = all_values.moved(first)
            values = self._staged(values, count, self._width, staging, self._gathers)
            panels.multiply(values.transposed, self._width, count, weights, sums, factors)
        self._write(sums, {c: self._share(x.get(), end - start) for c, x in totals.items()})

    def _share(self, total: Expr, keys: Expr) -> Expr:
        if self._task.visible:
            return reciprocal_of(total, self._vectors)
        return share_of(total, keys, self._vectors)

    @contextmanager
    def _each_vector(self, panel: Block, rows: Expr) -> Iterator[tuple[Expr, dict[int, Expr]]]:
        """Each row of a panel, and the addresses of its vectors, by their first column."""
        with loop(rows) as row:
            yield row, {column: panel.at(row, column) for column in self._columns}

    def _row_of(self, matrix: Matrix, lane: Expr) -> Block:
        evaluator = self._at(lane)
        return Block.of(matrix, evaluator, evaluator.value(self._task.query))

    def _pack_queries(self, panel: Block) -> None:
        vectors, lanes, scalars = self._vectors, self._vectors.lanes, Vectors(1)
        with loop(self._panels.tile.vectors) as v:
            rows = [self._row_of(self._task.queries, v * lanes + i) for i in range(lanes)]
            with loop(self._depth // lanes) as square:
                read = [T.bind(row.floats(vectors, 0, square * lanes)) for row in rows]
                for i, value in enumerate(vectors.transposed(read)):
                    vectors.store(panel.buffer, panel.at(square * lanes + i, v * lanes), value)
            with loop(self._depth % lanes) as rest:
                feature = self._depth // lanes * lanes + rest
                for i, row in enumerate(rows):
                    value = row.floats(scalars, 0, feature)
                    scalars.store(panel.buffer, panel.at(feature, v * lanes + i), value)

    def _write(self, sums: Block, shares: dict[int, Expr]) -> None:
        """A lane that repeats the last row writes it again."""
        vectors, lanes = self._vectors, self._vectors.lanes
        with self._each_vector(sums, self._width) as (_, places):
            for column, at in places.items():
                vectors.store(sums.buffer, at, vectors.load(sums.buffer, at) * shares[column])
        if (is_blank := self._task.is_blank) is not None:
            with loop(self._panels.width) as lane, when(self._at(lane).value(is_blank)):
                with loop(self._width) as cleared:
                    T.buffer_store(sums.buffer, tirx.const(0, "float32"), [sums.at(cleared, lane)])
        with loop(self._panels.tile.vectors) as v:
            rows = [self._row_of(self._task.result, v * lanes + i) for i in range(lanes)]
            with loop(self._width // lanes) as square:
                top = square * lanes
                read = [T.bind(sums.floats(vectors, top + i, v * lanes)) for i in range(lanes)]
                for row, value in zip(rows, vectors.transposed(read), strict=True):
                    vectors.store(row.buffer, row.at(0, top), value)
            with loop(self._width % lanes) as rest:
                feature = self._width // lanes * lanes + rest
                for i, row in enumerate(rows):
                    value = sums.buffer[sums.at(feature, v * lanes + i)]
                    Vectors(1).store(row.buffer, row.at(0, feature), value)

    def _start_softmax(self, spare: Block) -> tuple[dict[int, Cell], dict[int, Cell]]:
        """Each row's largest score and total, before any key."""
        vectors, sink = self._vectors, self._task.sink
        largest, totals = ({c: vectors.cell("float32") for c in self._columns} for _ in range(2))
        if sink is not None:
            with loop(self._panels.width) as lane:
                T.buffer_store(spare.buffer, self._at(lane).value(sink), [lane])
        for column in self._columns:
            nothing = vectors.constant(-math.inf)
            largest[column].set(nothing if sink is None else vectors.load(spare.buffer, column))
            totals[column].set(vectors.constant(sink is not None))
        return largest, totals

    def _staged(
        self, source: Block, rows: Expr, columns: int, spare: Buffer, gathers: bool
    ) -> Block:
        """Rows of float32. Side by side if it `gathers`: rows that lie far apart evict each other.

        A product in bfloat16 makes the copies that it needs by itself.
        """
        is_dense = isinstance(source.row_stride, int) and source.row_stride == columns
        is_ready = (is_dense or not gathers) and str(source.buffer.dtype) == "float32"
        if is_ready or self._panels.is_bf16:
            return source
        target, vectors = (
            Block(spare, 0, columns, 1),
            Vectors(math.gcd(self._vectors.lanes, columns)),
        )
        with loop(rows) as row, loop(columns // vectors.lanes) as v:
            value = source.floats(vectors, row, v * vectors.lanes)
            vectors.store(spare, target.at(row, v * vectors.lanes), value)
        return target

    def _score(
        self, panel: Block, first: Expr, count: Expr, largest: dict[int, Cell], is_plain: Expr
    ) -> None:
        """Turn logits into scores. Unless it `is_plain`, some rows do not see some of the keys."""
        task, vectors = self._task, self._vectors
        is_simple = not masks_rows(task)
        if not is_simple:
            self._score_each_row(panel, first, count)

        def scan(bounds: Buffer | None) -> None:
            with self._each_vector(panel, count) as (step, places):
                key = self._head.at({task.key: first + step})
                for column, at in places.items():
                    value = vectors.load(panel.buffer, at)
                    if is_simple:
                        value = self._in_lanes(key, value)
                    if bounds is not None:
                        own = vectors.splat(tirx.Cast("int32", step))
                        low, high = (
                            vectors.load(bounds, i + column) for i in (0, panel.row_stride)
                        )
                        for is_seen in (own >= low, own < high):
                            hidden = vectors.constant(-math.inf)
                            value = vectors.materialize(tirx.Select(is_seen, value, hidden))
                    vectors.store(panel.buffer, at, value := vectors.materialize(value))
                    largest[column].set(at_least(largest[column].get(), value))

        def scan_within_bounds() -> None:
            bounds = T.alloc_buffer((2 * self._panels.width,), "int32")
            with loop(self._panels.width) as lane:
                for i, key in enumerate(key_range(task, self._at(lane))):
                    value = tirx.Cast("int32", clamp(key - first, 0, count))
                    T.buffer_store(bounds, value, [i * self._panels.width + lane])
            scan(bounds)

        either(is_plain, lambda: scan(None), scan_within_bounds)

    def _in_lanes(self, evaluator: Evaluator, logits: Expr) -> Expr:
        """The scores of a vector of rows, for which only the logit differs."""
        task, lane = self._task, Axis("lane", self._vectors.lanes)
        leaf = Placeholder(task.logit.dtype, task.logit.name, (lane,))
        inner = evaluator.across(lane, 0, self._vectors).with_bindings({leaf: logits})
        return inner.widened(substituted(task.score, {task.logit: leaf}))

    def _score_each_row(self, panel: Block, first: Expr, count: Expr) -> None:
        """With the lanes along the keys, as a bias lies in memory."""
        task, vectors, lanes = self._task, self._vectors, self._vectors.lanes
        whole = let(count // lanes) if can_vectorize(task.score, task.key) else 0
        with loop(self._panels.width) as lane:
            evaluator = self._at(lane)
            evaluator.hoist(task.score)
            if not isinstance(whole, int):
                with loop(whole) as v:
                    places = [panel.at(v * lanes + i, lane) for i in range(lanes)]
                    logits = tirx.Shuffle([panel.buffer[at] for at in places], [*range(lanes)])
                    inner = evaluator.across(task.key, first + v * lanes, vectors)
                    scores = inner.with_bindings({task.logit: logits}).widened(task.score)
                    for own, at in enumerate(places):
                        T.buffer_store(panel.buffer, tirx.Shuffle([scores], [own]), [at])
            with loop(count - whole * lanes) as rest:
                at = panel.at(key := whole * lanes + rest, lane)
                inner = evaluator.at({task.key: first + key})
                score = inner.with_bindings({task.logit: panel.buffer[at]}).value(task.score)
                T.buffer_store(panel.buffer, score, [at])

    def _rescale(
        self, totals: dict[int, Cell], before: dict[int, Expr], shifts: dict[int, Expr]
    ) -> list[Expr]:
        """Move the totals to new shifts. Returns the factors for what has been summed so far."""
        vectors, factors = self._vectors, []
        for column, total in totals.items():
            factors.append(vectors.materialize(vectors.small_exp(before[column] - shifts[column])))
            total.set(total.get() * factors[-1])
        return factors
