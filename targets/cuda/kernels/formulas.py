"""Kernels for fused formulas: a thread for a few elements, or a team for each row that is reduced.

A team is a warp, or a whole block where rows are long and too few to fill the GPU.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import synchronize
from targets.cuda.primitives.lanes import LaneEvaluator, is_aligned
from targets.cuda.primitives.launch import THREADS, THREADS_TO_FILL, launch
from targets.cuda.spec import WARP, CudaSpec
from targets.ir.dtypes import BYTE_TYPES
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.formula_task import FormulaTask, Stage, addresses_in, runs_along
from targets.ir.indexing import iterations, volume
from targets.ir.rounding import ceil_div
from targets.ir.terms import Axis, Load, Reduce, Value, axes_of, dtype_of
from targets.ir.traversal import find_all, walk
from targets.tir.arithmetic import Arithmetic, Cell
from targets.tir.evaluation import accumulate, can_vectorize
from targets.tir.kernels import Candidate, Kernel
from targets.tir.loops import kernel_function, let, unravel_index, when

_SHUFFLED_TYPES = ("float32", "float64", "int32", "int64", "uint32", "uint64")
LANES, BYTE_LANES = 4, (16, 8)
TEAMS = (WARP, 128, 512)
# A member of a larger team should still have this many elements of its row.
ELEMENTS_PER_MEMBER = 16
# Each lane repeats the code, and holds its own values.
MAX_TERMS_IN_LANES = 200
# With no more turns than this, a row that is read several times stays in registers.
MAX_UNROLLED_TURNS = 8


@dataclass(frozen=True)
class _Plan:
    """A `team` takes each position on the stage's first `depth` axes."""

    depth: int
    team: int
    lanes: int


def formula_candidates(task: FormulaTask, gpu: CudaSpec) -> Iterator[Candidate]:
    plans = tuple(_plan(stage, gpu) for stage in task.stages)
    yield Candidate("rule", functools.partial(_kernel, task, plans))
    seen = {plans}
    for team, lanes in itertools.product(TEAMS, (1, LANES)):
        others = tuple(_Plan(p.depth, team if p.team > 1 else 1, lanes) for p in plans)
        if others not in seen:
            seen.add(others)
            name = f"teams of {max(p.team for p in others)}, {lanes} lanes"
            yield Candidate(name, functools.partial(_kernel, task, others))


def _plan(stage: Stage, gpu: CudaSpec) -> _Plan:
    enough = gpu.multiprocessors * THREADS_TO_FILL

    def needs_team(reduction: Reduce) -> bool:
        steps, body = reduction.over, reduction.body
        # A reduction that several elements share must not be repeated for each.
        if stage.depth(reduction) < len(stage.axes):
            return True
        is_long = iterations(steps) >= WARP or not all(isinstance(s.extent, int) for s in steps)
        is_sparse = iterations(stage.axes) * WARP <= enough * LANES
        suits = runs_along(body, steps[-1]) or (is_sparse and iterations(steps) >= 4 * WARP)
        return is_long and reduction.dtype in _SHUFFLED_TYPES and suits

    shared = [reduction for reduction in stage.reductions if needs_team(reduction)]
    if not shared:
        widths = (*_byte_lanes(stage), LANES)
        lanes = next((n for n in widths if iterations(stage.axes) >= enough * n), 1)
        return _Plan(len(stage.axes), 1, lanes)
    depth = max(map(stage.depth, shared))
    length = max(iterations(stage.axes[depth:]), *(iterations(r.over) for r in shared))
    rows, team = iterations(stage.axes[:depth]), WARP
    for larger in TEAMS[1:]:
        if rows * team < enough * LANES and length >= larger * ELEMENTS_PER_MEMBER:
            team = larger
    return _Plan(depth, team, LANES if length >= LANES * team else 1)


def _byte_lanes(stage: Stage) -> list[int]:
    """The widths beyond `LANES` that suit it, if it only reads and writes 8-bit tensors."""
    loads = [each for each in find_all(Load, stage.value) if axes_of(each.address)]
    if not stage.axes or any(dtype_of(x) not in BYTE_TYPES for x in (stage.value, *loads)):
        return []
    addresses = stage.address, *(each.address for each in loads)
    terms = len(walk(stage.value))
    return [
        lanes
        for lanes in BYTE_LANES
        if terms * lanes <= MAX_TERMS_IN_LANES * 2 * LANES
        and all(is_aligned(address, stage.axes[-1], lanes) for address in addresses)
    ]


def _kernel(task: FormulaTask, plans: tuple[_Plan, ...]) -> Kernel:
    def emit(buffers: list[Buffer]) -> None:
        for stage, plan in zip(task.stages, plans, strict=True):
            _emit_stage(stage, plan, buffers)

    return Kernel("fused", kernel_function(task, emit))


def _lanes_along(axes: tuple[Axis, ...], value: Value, address: Value, lanes: int) -> int:
    """1, unless that many neighbours on the last axis make some access wide, and none worse."""
    if not axes or lanes == 1 or len(walk(value)) > MAX_TERMS_IN_LANES:
        return 1
    is_wider = any(is_aligned(a, axes[-1], lanes) for a in (address, *addresses_in(value)))
    suits = runs_along(value, axes[-1]) and can_vectorize(value, axes[-1])
    return lanes if is_wider and suits else 1


def _count(axes: tuple[Axis, ...], lanes: int) -> Expr:
    """A number if it is static and small, so that indices are divided in 32 bits."""
    count = in_kernel(volume(axes)) // lanes
    return T.int64(count) if isinstance(count, int) and count >= 2**30 // max(TEAMS) else count


def _emit_stage(stage: Stage, plan: _Plan, buffers: list[Buffer]) -> None:
    rows, threads = stage.axes[: plan.depth], max(plan.team, THREADS)
    is_whole = plan.depth == len(stage.axes)
    lanes = _lanes_along(rows, stage.value, stage.address, plan.lanes if is_whole else 1)
    count, per_block = _count(rows, lanes), threads // plan.team
    with launch(ceil_div(count, per_block), threads) as place:
        row = let(place.block * per_block + place.thread // plan.team)
        with when(row < count):
            evaluator = _TeamEvaluator(Arithmetic("local"), buffers).placed(row, rows, lanes)
            if plan.team == 1:
                return evaluator.store(buffers[-1], stage.address, stage.value)
            evaluator.member, evaluator.plan = let(place.thread % plan.team), plan
            evaluator.share(
                stage.axes[plan.depth :],
                stage.value,
                stage.address,
                lambda inner: inner.store(buffers[-1], stage.address, stage.value),
            )


class _TeamEvaluator(LaneEvaluator):
    """While `member` is set, all the threads of a team are computing the same terms."""

    member: Expr | None = None
    plan: _Plan

    def placed(self, index: Expr, axes: tuple[Axis, ...], lanes: int) -> Self:
        """At a flat index, which counts `lanes` positions of the last axis as one."""
        if not axes:
            return self.at({})
        extents = [in_kernel(each.extent) for each in reversed(axes)]
        last, *others = unravel_index(index, *[extents[0] // lanes, *extents[1:]][:-1])
        outer = self.at(dict(zip(reversed(axes[:-1]), others, strict=True)))
        return outer.spread(axes[-1], last * lanes, lanes)

    def share(
        self, axes: tuple[Axis, ...], value: Value, address: Value, body: Callable[[Self], None]
    ) -> None:
        """Deal the positions on these axes out to the members."""
        self.hoist(value)
        varies = axes and axes[-1] in axes_of(value)
        lanes = _lanes_along(
            axes, value, address, self.plan.lanes if self.count == 1 and varies else 1
        )
        count = _count(axes, lanes)
        turns = ceil_div(count, self.plan.team)
        is_short = isinstance(turns, int) and turns <= MAX_UNROLLED_TURNS
        with T.serial(turns, unroll=is_short or None) as turn:
            index = let(turn * self.plan.team + self.member)
            with when(index < count):
                inner = self.placed(index, axes, lanes)
                inner.member = None
                body(inner)

    def reduce(self, term: Reduce) -> Expr:
        if self.member is None or term.dtype not in _SHUFFLED_TYPES:
            return super().reduce(term)
        totals = self.totals_for(term)
        self.share(term.over, term.body, 0, lambda inner: inner.add_to(totals, term))
        for total in totals:
            self._join_lanes(total, term, WARP)
            if self.plan.team > WARP:
                self._join_warps(total, term, self.member)
        return self.result_of(totals)

    def _join_lanes(self, total: Cell, term: Reduce, count: int) -> None:
        everyone = tirx.const(2**WARP - 1, "uint32")
        for power in reversed(range(count.bit_length() - 1)):
            other = tirx.call_extern(
                term.dtype, "__shfl_xor_sync", everyone, total.get(), 1 << power
            )
            accumulate(total, term, self.scalars.materialize(other))

    def _join_warps(self, total: Cell, term: Reduce, member: Expr) -> None:
        warps = self.plan.team // WARP
        parts = T.alloc_buffer((warps,), term.dtype, scope="shared")
        with when(member % WARP == 0):
            T.buffer_store(parts, total.get(), [member // WARP])
        synchronize()
        total.set(parts[member % warps])
        self._join_lanes(total, term, warps)
        synchronize()  # This may be inside a loop.
