"""Kernels for fused formulas: a thread for each element, or a warp for each row that is reduced."""

import math

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.arithmetic import Arithmetic, Expr
from targets.convolution import ceil_div
from targets.cuda.generic import THREADS
from targets.cuda.tiling import WARP
from targets.evaluation import Evaluator, accumulate, as_index
from targets.loops import Kernel, bound, kernel_function, positions, when
from targets.stages import FormulaTask, Stage, runs_along
from targets.symbols import in_kernel
from targets.terms import Term, iterations

_SHUFFLED_TYPES = ("float32", "float64", "int32", "int64", "uint32", "uint64")


def formula_kernel(task: FormulaTask) -> Kernel:
    def emit(buffers: list[Expr]) -> None:
        for stage in task.stages:
            _emit_stage(stage, buffers)

    return Kernel("fused", kernel_function(task, emit))


def _count(axes: tuple[Term, ...]) -> Expr:
    return as_index(in_kernel(math.prod(each.extent for each in axes)))


def _is_for_a_warp(reduction: Term) -> bool:
    _, _, steps, body = reduction.arguments
    is_long = iterations(steps) >= WARP or not all(isinstance(s.extent, int) for s in steps)
    return is_long and reduction.dtype in _SHUFFLED_TYPES and runs_along(body, steps[-1])


def _emit_stage(stage: Stage, buffers: list[Expr]) -> None:
    # A reduction that several elements share must not be repeated for each.
    shared = [r for r in stage.reductions if _is_for_a_warp(r) or stage.depth(r) < len(stage.axes)]
    depth = max(map(stage.depth, shared), default=len(stage.axes))
    rows, width = stage.axes[:depth], WARP if shared else 1
    with T.thread_binding(ceil_div(_count(rows), THREADS // width), thread="blockIdx.x") as block:
        with T.thread_binding(as_index(THREADS), thread="threadIdx.x") as thread:
            row = bound(block * (THREADS // width) + thread // width)
            with when(row < _count(rows)):
                evaluator = _WarpEvaluator(Arithmetic("local"), buffers).at(positions(row, rows))
                if not shared:
                    return evaluator.store(buffers[-1], stage.address, stage.value)
                evaluator.lane = bound(thread % WARP)
                evaluator.share(
                    stage.axes[depth:],
                    stage.value,
                    lambda inner: inner.store(buffers[-1], stage.address, stage.value),
                )


class _WarpEvaluator(Evaluator):
    """While `lane` is set, all the threads of a warp are computing the same terms."""

    lane: Expr = None

    def share(self, axes: tuple[Term, ...], value: Expr, body: Expr) -> None:
        """Deal the positions on these axes out to the lanes."""
        self.hoist(value)
        with T.serial(ceil_div(_count(axes), WARP)) as turn:
            index = bound(turn * WARP + self.lane)
            with when(index < _count(axes)):
                inner = self.at(positions(index, axes))
                inner.lane = None
                body(inner)

    def reduce(self, term: Term) -> Expr:
        if self.lane is None or term.dtype not in _SHUFFLED_TYPES:
            return super().reduce(term)
        _, start, steps, body = term.arguments
        total = self.scalars.cell(term.dtype)
        total.set(self.value(start))
        self.share(steps, body, lambda inner: accumulate(total, term, inner.value(body)))
        for distance in (16, 8, 4, 2, 1):
            everyone = tirx.const(2**WARP - 1, "uint32")
            other = tirx.call_extern(term.dtype, "__shfl_xor_sync", everyone, total.get(), distance)
            accumulate(total, term, self.scalars.held(other))
        return total.get()
