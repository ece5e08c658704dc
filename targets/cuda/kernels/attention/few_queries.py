"""Attention for a decoder's step, whose time is all in reading the keys and values.

A team of threads takes a key at a time, for several heads of a group at once. The launch depends
only on shapes: each block works out on the device which of the filled keys are its own, and those
that are not needed return at once. The last block to finish joins the parts, in a fixed order.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers, synchronize
from targets.cuda.gemm.finishing import strides_in
from targets.cuda.gemm.loading import shared_memory, shared_view
from targets.cuda.primitives.addressing import as_int32, common_factor
from targets.cuda.primitives.launch import THREADS, Launch, launch
from targets.cuda.spec import WARP, CudaSpec
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.formula_task import Parameter
from targets.ir.indexing import static, volume
from targets.ir.matmul_tasks import AttentionTask, Matrix
from targets.ir.rounding import ceil_div, largest_divisor, round_up
from targets.tir.arithmetic import Arithmetic, at_least
from targets.tir.attention import in_group, key_range
from targets.tir.evaluation import Evaluator, as_index
from targets.tir.intrinsics import to_stored
from targets.tir.kernels import Scratch
from targets.tir.loops import either, let, positions, unravel_index, when
from targets.tir.scalars import all_of, clamp, larger, smaller

# Keys are split until each multiprocessor has this many blocks, or a head has `MOST_SPLITS`.
BLOCKS_PER_MULTIPROCESSOR, MOST_SPLITS = 4, 32
# A thread's registers for its queries and sums, and for the keys and values on their way.
REGISTERS_FOR_HEADS, REGISTERS_FOR_KEYS = 64, 32
MOST_HEADS_AT_ONCE, MOST_KEYS_IN_FLIGHT = 8, 4
# Each feature of a head takes a register in a thread of its team, twice over.
MOST_FEATURES = 2048

# Takes a part's number, and a position in it.
_PartReader = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Teams:
    """A part is a head's state after some of the keys: its sums, its largest score, its total."""

    task: AttentionTask
    gpu: CudaSpec

    @property
    def fits(self) -> bool:
        return static(self.task.depth) + static(self.task.width) <= MOST_FEATURES

    @property
    def run(self) -> int:
        """The features that one access reaches."""
        task = self.task
        matrices = task.queries, task.keys.transposed, task.values
        steps = (value for each in matrices for value in (each.start, each.row_stride))
        return common_factor(4, task.depth, task.width, *steps)

    @property
    def size(self) -> int:
        runs = max(static(self.task.depth), static(self.task.width)) // self.run
        return min(1 << (runs - 1).bit_length(), WARP)

    @property
    def count(self) -> int:
        return THREADS // self.size

    @property
    def features(self) -> tuple[int, int]:
        """One thread's, of a key and of a value."""
        depth, width = (
            round_up(ceil_div(size, self.size), self.run)
            for size in (self.task.depth, self.task.width)
        )
        return depth, width

    @property
    def heads(self) -> int:
        most = clamp(REGISTERS_FOR_HEADS // sum(self.features), 1, MOST_HEADS_AT_ONCE)
        return largest_divisor(self.task.group_size, most)

    @property
    def keys(self) -> int:
        """Of a team, in one step."""
        return clamp(REGISTERS_FOR_KEYS // sum(self.features), 1, MOST_KEYS_IN_FLIGHT)

    @property
    def pitch(self) -> int:
        return static(self.task.width) + 2

    @property
    def most_blocks(self) -> int:
        """In a launch that splits the keys."""
        return BLOCKS_PER_MULTIPROCESSOR * self.gpu.multiprocessors

    @property
    def scratch(self) -> Scratch:
        """The counters, and then the blocks' parts."""
        size = self.most_blocks * (1 + self.heads * self.pitch)
        return Scratch(Parameter("float32", (size,)), zeroed=self.most_blocks)

    def emit_launch(self, buffers: list[Buffer]) -> None:
        task = self.task
        items = in_kernel(volume((*task.batch, task.query))) // self.heads
        steps = ceil_div(in_kernel(task.key.extent), self.count * self.keys)
        splits = clamp(smaller(self.most_blocks // larger(items, 1), steps), 1, MOST_SPLITS)
        with launch(items * splits, THREADS) as place:
            _Block(self, place, _held(as_index(splits)), buffers).emit()


@contextmanager
def _unrolled(count: int) -> Iterator[Expr]:
    with T.serial(count, unroll=True) as i:
        yield i


def _exponential(x: Expr) -> Expr:
    return tirx.call_pure_extern("float32", named("exponential"), x)


def _shift_for(largest: Expr) -> Expr:
    return _held(tirx.call_pure_extern("float32", named("shift_for"), largest))


def _held(value: Expr) -> Expr:
    return Arithmetic("local").materialize(value)


def _tiles(size: Expr, tile: Expr) -> Expr:
    """How many cover the size, and at least one. TVM's own division allows for negative numbers."""
    return tirx.truncdiv(larger(size, 1) - 1, tile) + 1


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


class _Block:
    def __init__(self, teams: Teams, place: Launch, splits: Expr, buffers: list[Buffer]) -> None:
        self._teams, self._task, self._thread = teams, teams.task, place.thread
        task, (*_, self._scratch, self._result) = teams.task, buffers
        self._splits = let(as_int32(splits))
        self._split, self._item = map(_held, unravel_index(as_int32(place.block), self._splits))
        turns = task.group_size // teams.heads
        turn, query, outer = unravel_index(self._item, turns, in_kernel(task.query.extent))
        self._first_head, self._width = turn * teams.heads, static(task.width)
        at = {task.query: query, **positions(outer, task.outside_group)}
        self._evaluator = Evaluator(Arithmetic("local"), buffers).at(at)
        self._member, self._team = unravel_index(place.thread, teams.size)
        self._shared = shared_view(
            shared_memory(4 * teams.count * teams.heads * teams.pitch), "float32"
        )

    def emit(self) -> None:
        task = self._task
        first, end = (_held(as_int32(x)) for x in key_range(task, self._evaluator))
        self._evaluator.hoist(task.score)
        for matrix in (task.keys, task.values):
            self._evaluator.value(matrix.start)
        step = self._teams.count * self._teams.keys
        span = _held(_tiles(_tiles(end - first, self._splits), step) * step)
        busy = _held(_tiles(end - first, span))
        with when(self._split < busy):
            start = _held(first + self._split * span)
            self._take_keys(start, _held(smaller(end - start, span)))
            synchronize()
            own = self._teams.count, lambda part, at: self._shared[self._place(part, at)]
            either(busy < 2, lambda: self._write(*own), lambda: self._join_blocks(*own, busy))

    def _place(self, part: Expr, at: Expr) -> Expr:
        return part * (self._teams.heads * self._teams.pitch) + at

    def _head(self, head: Expr) -> Evaluator:
        return in_group(self._task, self._evaluator, self._first_head + head)

    def _column(self, i: Expr) -> Expr:
        """Of a thread's feature number `i`. A team's runs are neighbours."""
        run = self._teams.run
        return (i // run * self._teams.size + self._member) * run + i % run

    def _load(
        self,
        into: Buffer,
        slot: Expr,
        source: tuple[Matrix, Evaluator, Expr],
        columns: int,
        exists: Expr,
    ) -> None:
        """The thread's features of the `source`, which is a matrix and its row. Else zeros."""
        (matrix, evaluator, row), run = source, self._teams.run
        buffer = evaluator.buffers[matrix.parameter]
        start = evaluator.value(matrix.start) + row * strides_in(matrix, buffer)[0]
        count = round_up(ceil_div(columns, self._teams.size), run)
        with _unrolled(count // run) as i:
            column = self._column(i * run)
            held, place = pointer(into, slot * count + i * run), pointer(buffer, start + column)
            call(named("load_floats", run), held, place, all_of(exists, column < columns))

    def _take_keys(self, start: Expr, count: Expr) -> None:
        """Leaves each team's parts in shared memory."""
        task, teams, (depth, width) = self._task, self._teams, self._teams.features
        queries, sums = registers(teams.heads * depth), registers(teams.heads * width, fill=0)
        largest, totals = registers(teams.heads, fill=-math.inf), registers(teams.heads, fill=0)
        query = self._evaluator.value(task.query)
        with _unrolled(teams.heads) as head:
            self._load(
                queries, head, (task.queries, self._head(head), query), static(task.depth), True
            )
        with T.serial(ceil_div(count, teams.count * teams.keys), unroll=False) as step:

            def position(key: Expr) -> Expr:
                return (step * teams.keys + key) * teams.count + self._team

            keys, values = registers(teams.keys * depth), registers(teams.keys * width)
            for held, matrix, columns in (
                (keys, task.keys.transposed, task.depth),
                (values, task.values, task.width),
            ):
                with _unrolled(teams.keys) as key:
                    source = matrix, self._evaluator, start + position(key)
                    self._load(held, key, source, static(columns), position(key) < count)
            with _unrolled(teams.heads) as head:
                scores = registers(teams.keys, fill=0)
                with _unrolled(teams.keys) as key:
                    with _unrolled(depth) as i:
                        product = queries[head * depth + i] * keys[key * depth + i]
                        T.buffer_store(scores, scores[key] + product, [key])
                    logit = tirx.call_extern("float32", named("team_sum", teams.size), scores[key])
                    own = {task.key: start + smaller(position(key), count - 1)}
                    inner = self._head(head).at(own).with_bindings({task.logit: _held(logit)})
                    score = tirx.Select(
                        position(key) < count, inner.value(task.score), _number(-math.inf)
                    )
                    T.buffer_store(scores, score, [key])
                state = pointer(largest, head), pointer(totals, head), pointer(sums, head * width)
                function = named("take_keys", teams.keys, width)
                call(function, pointer(scores), pointer(values), *state)
        with _unrolled(teams.heads) as head:
            first = self._place(self._team, head * teams.pitch)
            with _unrolled(width) as i, when(self._column(i) < self._width):
                T.buffer_store(self._shared, sums[head * width + i], [first + self._column(i)])
            with when(self._member < 1):
                T.buffer_store(self._shared, largest[head], [first + self._width])
                T.buffer_store(self._shared, totals[head], [first + self._width + 1])

    @contextmanager
    def _joined(
        self, parts: Expr, read: _PartReader, has_sink: bool = False
    ) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr, Expr]]]:
        """For each of the thread's results: its head and column, and its sum, largest and total."""
        task, count = self._task, self._teams.heads * self._width
        with T.serial(ceil_div(count, THREADS), unroll=False) as turn:
            with when((item := turn * THREADS + self._thread) < count):
                column, head = unravel_index(item, self._width)
                first, sink = head * self._teams.pitch, _number(-math.inf)
                if has_sink and task.sink is not None:
                    sink = self._head(head).value(task.sink)
                value, largest, total = (Arithmetic("local").cell("float32") for _ in range(3))
                largest.set(sink)
                with T.serial(parts) as part:
                    largest.set(at_least(largest.get(), _held(read(part, first + self._width))))
                shift = _shift_for(largest.get())
                value.set(0)
                total.set(_exponential(sink - shift))
                with T.serial(parts) as part:
                    factor = _held(_exponential(read(part, first + self._width) - shift))
                    value.set(value.get() + factor * read(part, first + column))
                    total.set(total.get() + factor * read(part, first + self._width + 1))
                yield head, column, (value.get(), largest.get(), total.get())

    def _write(self, parts: Expr, read: _PartReader) -> None:
        task, result = self._task, self._result
        with self._joined(parts, read, has_sink=True) as (head, column, (value, _, total)):
            evaluator = self._head(head)
            row = evaluator.value(task.query) * strides_in(task.result, result)[0]
            # Any total but 0 is at least 1. A query that sees no key has sums of 0.
            value = to_stored(tirx.Div(value, at_least(total, _number(1))), str(result.dtype))
            T.buffer_store(result, value, [evaluator.value(task.result.start) + row + column])

    def _join_blocks(self, parts: Expr, read: _PartReader, busy: Expr) -> None:
        def place(split: Expr, at: Expr) -> Expr:
            part = self._item * self._splits + split
            return pointer(self._scratch, self._teams.most_blocks + self._place(part, at))

        with self._joined(parts, read) as (head, column, (value, largest, total)):
            first = head * self._teams.pitch
            call("__stcg", place(self._split, first + column), value)
            with when(column < 1):
                call("__stcg", place(self._split, first + self._width), largest)
                call("__stcg", place(self._split, first + self._width + 1), total)
        counter = pointer(self._scratch, self._item)
        with when(let(tirx.call_extern("bool", named("arrives_last"), counter, busy))):
            self._write(
                busy, lambda split, at: tirx.call_extern("float32", "__ldcg", place(split, at))
            )
