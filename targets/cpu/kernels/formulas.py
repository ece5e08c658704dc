"""Kernels for fused formulas: threads over the outer axes, and vectors along a contiguous one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.kernels.partial_sums import in_two_steps
from targets.cpu.primitives.byte_terms import with_quick_bytes
from targets.cpu.primitives.evaluation import VectorEvaluator, can_vectorize
from targets.cpu.primitives.jobs import MIN_PARALLEL_WORK, jobs
from targets.cpu.primitives.key_terms import without_keys
from targets.cpu.primitives.vectors import Vectors
from targets.cpu.spec import CpuSpec
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.formula_task import FormulaTask, Stage, addresses_in, runs_along
from targets.ir.indexing import iterations, size_hint, static, stride_along, volume
from targets.ir.rounding import ceil_div
from targets.ir.terms import (
    Axis,
    Branch,
    Load,
    Polynomial,
    Reduce,
    Symbol,
    Term,
    dtype_of,
    is_slow,
)
from targets.ir.traversal import find_all, substituted, walk
from targets.tir.evaluation import as_index
from targets.tir.intrinsics import to_stored
from targets.tir.kernels import Kernel
from targets.tir.loops import kernel_function, let, positions, unravel_index, when
from targets.tir.scalars import smaller

# Enough to balance many threads. Axes beyond these stay plain loops, which need no division.
WANTED_JOBS = 128
# Of a long innermost axis, the elements that make one job.
SPAN = 2048
# The same where the source is read across its rows, whose cache lines must stay in the first level.
TRANSPOSING_SPAN = 64
# A formula is written out once for each row of a square that is transposed, if it is this short.
MOST_UNROLLED_TERMS = 16
# A reduction down columns of this length takes this many at a time. Its rows lie far apart and
# evict each other from the cache, so each visit must use several whole lines.
LONG_COLUMN, COLUMNS = 12, 64
SLOW_OPERATION_COST = 16
# A kernel of fewer is over before any choice could matter.
MIN_TUNED_ELEMENTS = 4096
_BYTES = ("bool", "int8", "uint8")


@dataclass(frozen=True)
class FormulaPlan:
    """`threaded` is None where each stage's amount of work decides."""

    lanes: int
    threaded: bool | None = None
    wanted_jobs: int = WANTED_JOBS
    span: int = SPAN
    transposing_span: int = TRANSPOSING_SPAN

    def __str__(self) -> str:
        threads = {None: "", True: " threaded", False: " serial"}[self.threaded]
        spans = f"{self.span}/{self.transposing_span}"
        return f"fused lanes={self.lanes} jobs={self.wanted_jobs} span={spans}{threads}"


def formula_plans(task: FormulaTask, cpu: CpuSpec) -> Iterator[FormulaPlan]:
    """The rule's plan, and then its neighbours."""
    yield (rule := FormulaPlan(cpu.lanes))
    work = max(
        (iterations(t.axes) for s in task.stages for t in walk(s.value, s.address)), default=0
    )
    if work < MIN_TUNED_ELEMENTS:
        return
    is_threaded = any(_is_worth_threads(stage, cpu.lanes) for stage in task.stages)
    yield replace(rule, threaded=not is_threaded)
    if any(_crossing(stage, stage.axes[-1]) for stage in task.stages if stage.axes):
        yield from (replace(rule, transposing_span=span) for span in (16, 32, 256))
    yield from (replace(rule, wanted_jobs=count) for count in (8, 2048))
    yield from (replace(rule, span=span) for span in (512, 16384))
    if cpu.lanes > 4:
        yield replace(rule, lanes=cpu.lanes // 2)


def formula_kernel(task: FormulaTask, plan: FormulaPlan) -> Kernel:
    def emit(buffers: list[Buffer]) -> None:
        for stage in task.stages:
            count = in_kernel(volume(stage.axes))
            with when(count > 0):
                value = without_keys(with_quick_bytes(stage.value))
                _emit_steps(replace(stage, value=value), buffers, plan)

    return Kernel("fused", kernel_function(task, emit))


def _emit_steps(stage: Stage, buffers: list[Buffer], plan: FormulaPlan) -> None:
    is_threaded = _is_worth_threads(stage, plan.lanes) if plan.threaded is None else plan.threaded
    if not (is_threaded and (steps := in_two_steps(stage, len(buffers)))):
        return _emit_stage(stage, buffers, plan)
    first, second = steps
    sums = T.alloc_buffer((as_index(in_kernel(volume(first.axes))),), "float32")
    _emit_stage(first, [*buffers, sums], plan)
    _emit_stage(second, [*buffers, sums, buffers[-1]], replace(plan, threaded=False))


def _vector_axis(stage: Stage) -> Axis | None:
    """The innermost, unless a reduction that depends on it is better off with one of its own."""
    if not stage.axes or not can_vectorize(stage.value, last := stage.axes[-1]):
        return None
    for reduction in (r for r in stage.reductions if last in r.axes):
        steps, body = reduction.over, reduction.body
        has_own = any(runs_along(body, step) and iterations([step]) >= 8 for step in steps)
        if has_own and not (runs_along(body, last) and iterations([last]) >= 8):
            return None
    return last


def _work(stage: Stage) -> int:
    """In operations on elements, at the size hints."""
    terms = [term for term in walk(stage.value) if not isinstance(term, Axis | Polynomial)]
    work = sum(iterations(t.axes) * (SLOW_OPERATION_COST if is_slow(t) else 1) for t in terms)
    return work + iterations(stage.axes)


def _is_worth_threads(stage: Stage, lanes: int) -> bool:
    growth = 8 if find_all(Symbol, stage.axes) else 1  # A run may be far larger than its hints.
    return _work(stage) * growth // lanes >= 2 * MIN_PARALLEL_WORK


def _is_run_worth_threads(stage: Stage, lanes: int) -> bool | Expr:
    """A run may also be far smaller than its hints, as a decoder's step is."""
    steps = [each.over for each in find_all(Reduce, stage.value)]
    if not _is_worth_threads(stage, lanes) or find_all(Symbol, *steps):
        return _is_worth_threads(stage, lanes)
    least = 2 * MIN_PARALLEL_WORK * lanes * iterations(stage.axes) // _work(stage)
    return isinstance(size := volume(stage.axes), int) or in_kernel(size) >= least


def _interleaved(stage: Stage, lanes: int) -> int:
    """Several vectors at a time hide a long chain's latency, or fill a register with bytes."""
    terms = [term for term in walk(stage.value) if not isinstance(term, Axis | Polynomial)]
    if terms and all(term.dtype in _BYTES for term in terms):
        return 4
    columns = [each for each in stage.reductions if _vector_axis(stage) in each.axes]
    is_plain = not any(is_slow(term) or isinstance(term, Branch) for term in terms)
    if is_plain and any(iterations(each.over) >= LONG_COLUMN for each in columns):
        return COLUMNS // lanes
    is_chain = any(is_slow(term) or isinstance(term, Reduce) for term in terms)
    return 2 if is_chain or dtype_of(stage.value) in _BYTES else 1


def _sharing_axes(stage: Stage) -> list[Axis]:
    """The outer axes along which every reduction stays the same, as a softmax's over channels."""
    needed = {axis for reduction in stage.reductions for axis in reduction.axes}
    depth = max(map(stage.depth, stage.reductions), default=0)
    return [axis for axis in stage.axes[:depth] if axis not in needed]


def _repeated_terms(stage: Stage, along: Axis | None) -> tuple[Reduce, Term] | None:
    """A reduction over a row whose slow terms the result needs again, as a softmax's sum."""
    if along is None or find_all(Branch, stage.value):
        return None
    for reduction in stage.reductions:
        is_of_row = [step.extent for step in reduction.over] == [along.extent]
        if is_of_row and reduction.axes == {*stage.axes} - {along}:
            again = substituted(reduction.body, {reduction.over[0]: along})
            if isinstance(again, Term) and is_slow(again) and again in walk(stage.value):
                return reduction, again
    return None


def _emit_stage(whole: Stage, buffers: list[Buffer], plan: FormulaPlan) -> None:
    sharing = _sharing_axes(whole)
    stage = replace(whole, axes=tuple(axis for axis in whole.axes if axis not in sharing))
    along, axes = _vector_axis(stage), list(stage.axes)
    # Threads may split only the axes outside a reduction that the inner ones share.
    limit = min(map(stage.depth, stage.reductions), default=len(axes))
    taken = next((n for n in range(limit) if iterations(axes[:n]) >= plan.wanted_jobs), limit)
    outer, inner = (
        [a for a in axes[:taken] if a is not along],
        [a for a in axes[taken:] if a is not along],
    )
    interleaved, span = _interleaved(stage, plan.lanes), None
    widest = plan.lanes * interleaved
    if along is not None and taken == len(axes):
        span = widest if stage.reductions else plan.span
    crossing = None if along is None or stage.reductions else _crossing(stage, along)
    if along is not None and crossing is not None:
        if _is_short_pixel(stage, along, crossing, plan.lanes):
            return _emit_interleaving(stage, buffers, plan)
        if loads := _loads_in_squares(stage, along, crossing, plan.lanes):
            return _emit_in_squares(stage, crossing, loads, buffers, plan)
        outer, inner = [a for a in axes[:-1] if a is not crossing], [crossing]
        span = max(plan.transposing_span, widest)
        if iterations([crossing]) < plan.lanes:
            outer, inner = _in_reading_order(stage, crossing, plan.span)
    length = in_kernel(along.extent) if along is not None else 1
    spans = ceil_div(length, span) if span else 1
    count = in_kernel(volume(outer)) * spans
    is_worth_threads = _is_run_worth_threads(whole, plan.lanes if along is not None else 1)
    with jobs(count, is_worth_threads if plan.threaded is None else plan.threaded) as job:
        part, job = unravel_index(job, spans) if span else (0, job)
        first = as_index(part) * span if span else 0
        value, saved, row = stage.value, {}, []
        if along is not None and not sharing and (repeated := _repeated_terms(stage, along)):
            reduction, again = repeated
            row = [T.alloc_buffer((as_index(length),), again.dtype)]
            saved[reduction] = Load(again.dtype, len(buffers), reduction.over[0])
            value = substituted(value, {again: Load(again.dtype, len(buffers), along)})

        def store(inner: VectorEvaluator, *_: object) -> None:
            inner.loop_over(sharing, value, lambda at: at.store(buffers[-1], stage.address, value))

        def innermost(inner: VectorEvaluator) -> None:
            if along is None:
                return store(inner)
            inner.hoist(value)
            inner.each_vector(
                along, first, let(smaller(length - first, span)) if span else length, store
            )

        evaluator = VectorEvaluator([*buffers, *row], plan.lanes, interleaved, saved)
        evaluator.at(positions(job, outer)).loop_over(inner, value, innermost)


def _in_reading_order(stage: Stage, crossing: Axis, span: int) -> tuple[list[Axis], list[Axis]]:
    """The outer axes and the inner ones, so that a job reads `span` elements that lie together."""
    address = next(a for a in addresses_in(stage.value) if stride_along(a, crossing) == 1)
    axes = sorted(stage.axes[:-1], key=lambda a: -abs(size_hint(stride_along(address, a) or 0)))
    fits = (n for n in range(len(axes)) if iterations([*axes[n:], stage.axes[-1]]) <= span)
    taken = next(fits, len(axes) - 1)
    return axes[:taken], axes[taken:]


def _is_short_pixel(stage: Stage, along: Axis, crossing: Axis, lanes: int) -> bool:
    """Whether a few planes of the source become the channels of dense pixels, as a picture's do."""
    is_short = along.extent in (2, 3, 4) and stride_along(stage.address, along) == 1
    is_dense = crossing is stage.axes[-2] and stride_along(stage.address, crossing) == along.extent
    is_plain = not find_all(Branch, stage.value) and dtype_of(stage.value) != "bool"
    return is_short and is_dense and is_plain and iterations([crossing]) >= 2 * lanes


def _emit_interleaving(stage: Stage, buffers: list[Buffer], plan: FormulaPlan) -> None:
    """Each channel is computed for a vector of pixels, and they are shuffled together."""
    *outer, pixels, channels = stage.axes
    length, count = in_kernel(pixels.extent), static(channels.extent)
    spans, result = ceil_div(length, plan.span), buffers[-1]
    is_threaded = _is_worth_threads(stage, plan.lanes) if plan.threaded is None else plan.threaded

    def store(inner: VectorEvaluator, lanes: int, _: object) -> None:
        parts = [inner.at({channels: c}) for c in range(count)]
        if lanes == 1:
            for part in parts:
                part.store(result, stage.address, stage.value)
            return
        values = [part.widened(stage.value) for part in parts]
        order = [i // count + i % count * lanes for i in range(count * lanes)]
        start, vectors = parts[0].at_lane(0).value(stage.address), Vectors(len(order))
        mixed = vectors.materialize(tirx.Shuffle(values, order))
        vectors.store(result, start, to_stored(mixed, str(result.dtype)))

    with jobs(in_kernel(volume(outer)) * spans, is_threaded) as job:
        part, job = unravel_index(job, spans)
        first = as_index(part) * plan.span
        evaluator = VectorEvaluator(buffers, plan.lanes, _interleaved(stage, plan.lanes))
        evaluator = evaluator.at(positions(job, outer))
        evaluator.each_vector(pixels, first, let(smaller(length - first, plan.span)), store)


def _loads_in_squares(stage: Stage, along: Axis, crossing: Axis, lanes: int) -> list[Load]:
    """The loads that are contiguous along `crossing`, if transposing them in registers pays."""
    terms = walk(stage.value, enters=lambda term: not isinstance(term, Load))
    is_large = all(isinstance(a.extent, int) and a.extent >= lanes for a in (along, crossing))
    if not is_large or len(terms) > MOST_UNROLLED_TERMS or find_all(Branch, stage.value):
        return []
    return [
        load
        for load in terms
        if isinstance(load, Load) and load.dtype in ("float32", "int32")
        if stride_along(load.address, crossing) == 1 and stride_along(load.address, along)
    ]


def _emit_in_squares(
    stage: Stage, crossing: Axis, loads: list[Load], buffers: list[Buffer], plan: FormulaPlan
) -> None:
    """The last square on each axis overlaps its neighbour."""
    *others, along = stage.axes
    outer, lanes, vectors = (
        [a for a in others if a is not crossing],
        plan.lanes,
        Vectors(plan.lanes),
    )
    height, width = static(crossing.extent), static(along.extent)
    span = max(plan.transposing_span, lanes)
    spans, bands = ceil_div(width, span), ceil_div(height, span)
    is_threaded = _is_worth_threads(stage, lanes) if plan.threaded is None else plan.threaded

    @contextmanager
    def squares(part: Expr, length: int) -> Iterator[Expr]:
        with T.serial(ceil_div(smaller(length - part * span, span), lanes)) as turn:
            yield let(smaller(as_index(part) * span + turn * lanes, length - lanes))

    with jobs(in_kernel(volume(outer)) * spans * bands, is_threaded) as job:
        part, band, job = unravel_index(job, spans, bands)
        evaluator = VectorEvaluator(buffers, lanes).at(positions(job, outer))
        evaluator.hoist(stage.value)
        with squares(band, height) as top, squares(part, width) as left:
            columns = [
                evaluator.at({along: left + i}).across(crossing, top, vectors) for i in range(lanes)
            ]
            rows = {x: vectors.transposed([column.value(x) for column in columns]) for x in loads}
            for i in range(lanes):
                row = evaluator.at({crossing: top + i}).across(along, left, vectors)
                row = row.with_bindings({load: rows[load][i] for load in loads})
                row.store(buffers[-1], stage.address, stage.value)


def _crossing(stage: Stage, along: Axis) -> Axis | None:
    """The axis along which a source is contiguous, where that is not the result's."""
    for address in addresses_in(stage.value):
        if stride_along(address, along) not in (0, 1):
            return next((a for a in stage.axes[:-1] if stride_along(address, a) == 1), None)
    return None
