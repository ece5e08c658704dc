"""Attention in one kernel. Each warp keeps 16 or 32 queries, and the keys and values stream past.

The softmax is online: sums are rescaled whenever a larger score turns up, so no score reaches
memory. That needs the weights to be the softmax itself. Any other function of it takes a first
pass over the keys, for the totals.
"""

import functools
import math
from collections.abc import Iterator

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers, synchronize
from targets.cuda.gemm.finishing import write_sums
from targets.cuda.gemm.loading import Loader, SharedTiles, limit_unless_whole, shared_memory
from targets.cuda.gemm.pipelining import Pipeline
from targets.cuda.kernels.attention.score_terms import is_online, zeroes_nan
from targets.cuda.kernels.attention.scores import Scores
from targets.cuda.kernels.attention.skipping import Skipping
from targets.cuda.kernels.attention.summary import MaskSummary
from targets.cuda.kernels.attention.tiling import (
    STAGES,
    AttentionTiling,
    all_attention_tilings,
    planned_length,
    ranked_attention_tilings,
    tiling_for_large_runs,
)
from targets.cuda.kernels.matmul import rows_from, tiles_of
from targets.cuda.primitives.addressing import as_int32
from targets.cuda.primitives.launch import ONE_LAUNCH, Launch, assured_blocks, launch
from targets.cuda.primitives.limits import require_32_bits
from targets.cuda.spec import CudaSpec
from targets.cuda.tiling.feeds import Feed
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.indexing import iterations, static, volume
from targets.ir.matmul_tasks import AttentionTask, Matrix
from targets.ir.rounding import ceil_div
from targets.tir.arithmetic import Arithmetic
from targets.tir.evaluation import Evaluator
from targets.tir.kernels import Candidate, Kernel
from targets.tir.loops import either, kernel_function, let, positions, unravel_index, when
from targets.tir.scalars import all_of


def attention_candidates(task: AttentionTask, gpu: CudaSpec) -> Iterator[Candidate]:
    for tiling in ranked_attention_tilings(task, gpu):
        yield Candidate(tiling.name, functools.partial(_kernel, tiling, gpu))


def unranked_attention_candidates(task: AttentionTask, gpu: CudaSpec) -> Iterator[Candidate]:
    """Also those that may spill. A tuning record may have found one of them to be the fastest."""
    for tiling in all_attention_tilings(task):
        if tiling.shared_bytes <= gpu.dynamic_shared_bytes:
            yield Candidate(tiling.name, functools.partial(_kernel, tiling, gpu))


def _kernel(usual: AttentionTiling, gpu: CudaSpec) -> Kernel:
    task, summary = usual.task, _summary_for(usual, tiling_for_large_runs(usual, gpu) or usual)

    def emit(buffers: list[Buffer]) -> None:
        require_32_bit_sequences(task)
        emit_tiled(usual, gpu, buffers)

    function = kernel_function(task, emit, extra=[summary.parameter] if usual.skips else ())
    first = summary.as_launch() if usual.skips else None
    name = "attention_skipping" if usual.skips else "attention"
    return Kernel(name, function.with_attr(ONE_LAUNCH, True), summary=first)


def require_32_bit_sequences(task: AttentionTask) -> None:
    for extent in (task.query.extent, task.key.extent):
        require_32_bits(in_kernel(extent), "a sequence in an attention")


def _summary_for(usual: AttentionTiling, tallest: AttentionTiling) -> MaskSummary:
    return MaskSummary(usual.task, tallest.shape.rows, max(usual.keys, tallest.keys))


def emit_tiled(usual: AttentionTiling, gpu: CudaSpec, buffers: list[Buffer]) -> None:
    """One launch: in these tiles, or in taller ones if the run is large."""
    task, large = usual.task, tiling_for_large_runs(usual, gpu)
    tallest = large or usual

    def count_blocks(tiling: AttentionTiling) -> Expr:
        down = ceil_div(in_kernel(task.query.extent), tiling.shape.rows)
        return in_kernel(volume(task.batch)) * down * tiling.parts

    def emit_launch(tiling: AttentionTiling) -> None:
        threads = tiling.shape.threads
        resident = assured_blocks(gpu, threads, tiling.registers(gpu))
        with launch(count_blocks(tiling), threads, resident=resident) as place:
            _Block(tiling, _summary_for(usual, tallest), gpu, place, buffers).emit()

    rows = tallest.shape.rows
    planned = iterations(task.batch) * ceil_div(planned_length(task, task.query), rows)
    is_large = large is not None and all_of(
        count_blocks(large) > max(planned, gpu.multiprocessors),
        in_kernel(task.query.extent) > rows // 2,
    )
    either(is_large, lambda: emit_launch(tallest), lambda: emit_launch(usual))


class _Block:
    def __init__(
        self,
        tiling: AttentionTiling,
        summary: MaskSummary,
        gpu: CudaSpec,
        place: Launch,
        buffers: list[Buffer],
    ) -> None:
        self._tiling, self._task, self._gpu, self._thread = tiling, tiling.task, gpu, place.thread
        task, shape, (depth, width) = tiling.task, tiling.shape, tiling.chunks
        arithmetic = "compensated" if tiling.is_compensated(gpu) else task.types.operand.name
        self._arithmetic, self._dtype = named(arithmetic), task.types.accumulator
        self._query_count, self._key_count = (
            as_int32(in_kernel(a.extent)) for a in (task.query, task.key)
        )
        down = ceil_div(in_kernel(task.query.extent), shape.rows)
        part, tile, item = unravel_index(place.block, tiling.parts, down)
        self._first_column = let(as_int32(part) * shape.columns) if tiling.parts > 1 else 0
        # Under a causal mask the last queries have the most to do, so they start first.
        tile = down - 1 - tile if tiling.skips or task.visible else tile
        self._top = let(as_int32(tile) * shape.rows)
        self._memory = shared_memory(tiling.shared_bytes)
        self._evaluator = Evaluator(Arithmetic("local"), buffers).at(positions(item, task.batch))
        self._queries = SharedTiles(self._memory, 0, shape.rows, depth)
        self._keys = SharedTiles(self._memory, self._queries.size, tiling.keys, depth)
        after_keys = self._keys.start + STAGES * self._keys.size
        self._values = SharedTiles(self._memory, after_keys, tiling.keys, width)
        self._scores = Scores(tiling, self._evaluator, self._memory, self._top, place.thread)
        self._sums = registers(shape.sums, fill=0)
        self._largest = registers(2 * tiling.down, fill=-math.inf)
        self._totals = registers(2 * tiling.down, fill=0)
        self._first_step: Expr = 0
        if task.visible:  # The loaders give zeros from the last query's end on.
            self._first_step = let(self._scores.key_range(0)[0] // tiling.keys)
            self._key_count = self._scores.key_range(shape.rows - 1)[1]
        if task.sink is not None:
            self._start_from(self._evaluator.value(task.sink))
        self._skipping = (
            Skipping(tiling, summary, self._evaluator, self._top) if tiling.skips else None
        )

    def emit(self) -> None:
        task, tiling = self._task, self._tiling
        for term in (task.score, task.weight):
            self._evaluator.hoist(term)
        steps, feeds = as_int32(ceil_div(self._key_count, tiling.keys)), tiling.feeds
        queries = self._loader(task.queries, feeds[0], self._queries, static(task.depth), self._top)
        queries.fetch(0, 0)
        queries.publish(0)
        if queries.is_async:
            call(named("commit_copies"))
        keys = self._loader(task.keys.transposed, feeds[1], self._keys, static(task.depth))
        values = self._loader(
            task.values, feeds[2], self._values, static(task.width), first=self._first_column
        )
        if queries.is_async and not keys.is_async:  # Otherwise the first wait for keys covers them.
            call(named("wait_for_copies", 0))
        if self._skipping:
            self._exempt_blank_rows()
            spare = pointer(self._memory, tiling.tile_bytes)
            self._skipping.run(
                (queries, keys, values), steps, self._online_step, self._largest, spare
            )
        elif is_online(task):
            first = self._first_step
            Pipeline([keys, values], STAGES, first, steps - first).run(self._online_step)
        else:
            Pipeline([keys], STAGES, 0, steps).run(self._total_step)
        call(named("invert_totals", 2 * tiling.down), pointer(self._totals))
        if not is_online(task):
            synchronize()
            Pipeline([keys, values], STAGES, 0, steps).run(self._weighted_step)
        if queries.is_async:  # If no step was taken, they are still on their way.
            call(named("wait_for_copies", 0))
        self._finish_sums()
        to = rows_from(
            task.result,
            self._evaluator,
            (self._top, self._first_column),
            (task.query.extent, task.width),
        )
        write_sums(tiling.shape, self._sums, self._memory, self._thread, to)

    def _start_from(self, sink: Expr) -> None:
        """Four lanes each have a part of a row's total."""
        with T.serial(2 * self._tiling.down, unroll=True) as row:
            T.buffer_store(self._largest, sink, [row])
            T.buffer_store(self._totals, tirx.const(0.25, self._dtype), [row])

    def _loader(
        self,
        matrix: Matrix,
        feed: Feed,
        tiles: SharedTiles,
        columns: int,
        top: Expr | None = None,
        first: Expr = 0,
    ) -> Loader:
        """Of the queries from `top` on, or else of a tile for each step from column `first` on."""
        rows = self._key_count if top is None else self._query_count
        limits = (
            limit_unless_whole(rows, tiles.rows),
            limit_unless_whole(columns, tiles.chunks * feed.length),
        )
        corner = 0 if top is None else top, first
        source = tiles_of(matrix, self._evaluator, corner, (tiles.rows, 0), limits)
        return Loader(source, feed, tiles, self._thread, self._tiling.shape.threads, self._gpu)

    def _compute_scores(self, step: Expr, slot: Expr) -> None:
        tiling, scores = self._tiling, self._scores
        function = named(
            "multiply", self._arithmetic, tiling.down, tiling.fragments, self._queries.layout,
            self._keys.layout, False,
        )  # fmt: skip
        factors = self._queries.at(0), scores.warp_top, 0, self._keys.at(slot), 0
        is_uniform = self._skipping.is_uniform(step) if self._skipping else None
        scores.compute(step, lambda: call(function, pointer(scores.values), *factors), is_uniform)

    def _total_step(self, step: Expr, slot: Expr, fragments_to_rescale: int = 0) -> None:
        self._compute_scores(step, slot)
        sizes = self._tiling.down, self._tiling.fragments, fragments_to_rescale
        arrays = self._scores.values, self._largest, self._totals, self._sums
        call(named("advance_softmax", *sizes), *map(pointer, arrays))

    def _online_step(self, step: Expr, slot: Expr) -> None:
        self._total_step(step, slot, self._tiling.shape.across)
        self._weigh_values(slot)

    def _weighted_step(self, step: Expr, slot: Expr) -> None:
        task, scores = self._task, self._scores
        self._compute_scores(step, slot)

        def share(i: Expr) -> Expr:
            row = scores.row_of(i, self._tiling.fragments)
            shifted = scores.values[i] - self._largest[row]
            power = tirx.call_pure_extern(self._dtype, named("exponential"), shifted)
            return power * self._totals[row]

        scores.update(step, task.weight, task.probability, share, beyond=0, masks={})
        self._weigh_values(slot)

    def _weigh_values(self, slot: Expr) -> None:
        sizes = self._tiling.down, self._tiling.fragments, self._tiling.shape.across
        function = named("weigh_values", self._arithmetic, *sizes, self._values.layout)
        call(function, pointer(self._sums), pointer(self._scores.values), self._values.at(slot))

    def _exempt_blank_rows(self) -> None:
        """Their results are thrown away, so no hidden key should count for them."""
        if self._task.is_blank is not None:
            with T.serial(2 * self._tiling.down, unroll=True) as row, when(self._is_blank(row)):
                T.buffer_store(self._largest, tirx.const(math.inf, self._dtype), [row])

    def _is_blank(self, row: Expr) -> Expr:
        assert self._task.is_blank is not None
        return self._scores.at(self._scores.row_in_tile(row), 0).value(self._task.is_blank)

    def _finish_sums(self) -> None:
        """Divide them by the totals if the weights were not, and clear the blank rows."""
        task, scores, zero = self._task, self._scores, tirx.const(0, self._dtype)
        with T.serial(self._tiling.shape.sums, unroll=True) as i:
            row, value = scores.row_of(i, self._tiling.shape.across), self._sums[i]
            if is_online(task):
                value = value * self._totals[row]
            if zeroes_nan(task):  # Any total but 0 and NaN is at least 1.
                value = tirx.Select(self._totals[row] < 2, value, zero)
            elif task.visible:  # A total of 0, from no keys, has an infinite reciprocal.
                value = tirx.Select(self._totals[row] > 2, zero, value)
            elif not isinstance(self._key_count, int):  # A sum over no keys is 0, and not 0 / 0.
                value = tirx.Select(self._key_count > 0, value, zero)
            if task.is_blank is not None:
                value = tirx.Select(self._is_blank(row), zero, value)
            T.buffer_store(self._sums, value, [i])
