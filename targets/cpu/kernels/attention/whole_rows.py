"""Attention in which a panel of queries has all its scores in memory, for any function of them."""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import instruction_for
from targets.cpu.kernels.attention.online import share_of, weigh
from targets.cpu.kernels.attention.plans import AttentionPlan
from targets.cpu.primitives.evaluation import VectorEvaluator
from targets.cpu.primitives.jobs import jobs
from targets.cpu.primitives.panels import Block, Panels, loop_extents
from targets.cpu.spec import CpuSpec
from targets.ir.dtypes import INDEX
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.indexing import volume
from targets.ir.matmul_tasks import AttentionTask
from targets.ir.rounding import ceil_div
from targets.ir.terms import Axis, Binary, Op, Placeholder, Value, is_slow
from targets.ir.traversal import substituted, walk
from targets.tir.arithmetic import at_least
from targets.tir.evaluation import Evaluator
from targets.tir.kernels import Kernel
from targets.tir.loops import kernel_function, let, positions, unravel_index, when
from targets.tir.scalars import smaller


def whole_rows_kernel(task: AttentionTask, plan: AttentionPlan, cpu: CpuSpec) -> Kernel:
    """Everything is transposed, with a query in each lane. So the softmax never crosses lanes."""
    panels = Panels(plan.tile, instruction_for(task.types, cpu))
    # A product in bfloat16 copies the values anyway.
    gathers = plan.gathers and not panels.is_bf16
    queries, keys, depth, width = loop_extents(
        task, task.query.extent, task.key.extent, task.depth, task.width
    )
    across = ceil_div(queries, panels.width)

    def emit(buffers: list[Buffer]) -> None:
        with jobs(in_kernel(volume(task.batch)) * across) as job:
            panel, item = unravel_index(job, across)
            evaluator = VectorEvaluator(buffers, cpu.lanes).at(positions(item, task.batch))
            first = let(panel * panels.width)
            count = let(smaller(queries - first, panels.width))
            packed, scores, sums = panels.new(depth), panels.new(keys), panels.new(width)
            panels.copy(
                Block.of(task.queries.transposed, evaluator, 0, first),
                packed,
                depth,
                count,
                fills=True,
            )
            key_rows = Block.of(task.keys.transposed, evaluator)
            panels.multiply(key_rows, keys, depth, panels.as_factor(packed, depth), scores)
            weights, shares = _softmax(task, evaluator, panels, scores, keys, first)
            values = Block.of(task.values, evaluator)
            values = panels.gathered(values, keys, width) if gathers else values
            panels.multiply(values.transposed, width, keys, weights, sums, scales=shares)
            if task.is_blank is not None:
                _clear_blank_rows(task, evaluator, sums, width, first, count)
            panels.copy(
                sums,
                Block.of(task.result.transposed, evaluator, 0, first),
                width,
                count,
                fills=False,
            )

    return Kernel("attention", kernel_function(task, emit))


def _clear_blank_rows(
    task: AttentionTask, evaluator: Evaluator, sums: Block, width: Expr, first: Expr, count: Expr
) -> None:
    assert task.is_blank is not None
    with T.serial(count) as query:
        is_blank = evaluator.at({task.query: first + query}).value(task.is_blank)
        with when(is_blank), T.serial(width) as column:
            zero = tirx.const(0, task.types.accumulator)
            T.buffer_store(sums.buffer, zero, [sums.at(column, query)])


def _softmax(
    task: AttentionTask,
    evaluator: Evaluator,
    panels: Panels,
    scores: Block,
    keys: Expr,
    first: Expr,
) -> tuple[Block, list[Expr]]:
    """Turn a panel of products into weights, and any scales that their sums still need."""
    vectors = panels.vectors
    lane, columns = Axis("lane", vectors.lanes), range(0, panels.width, vectors.lanes)
    # Lanes beyond the last query repeat it.
    renamed = {task.query: Binary(Op.MIN, INDEX, lane, task.query.extent - 1)}

    def formula(term: Value, own: Placeholder, key: Expr, column: int, value: Expr) -> Expr:
        leaf = substituted(own, renamed)
        assert isinstance(leaf, Placeholder)
        inner = evaluator.at({task.key: key}).across(lane, first + column, vectors)
        return inner.with_bindings({leaf: vectors.materialize(value)}).widened(
            substituted(term, renamed)
        )

    def each_score(update: Callable[[Expr, int, Expr], Expr]) -> None:
        with T.serial(keys) as key:
            for column in columns:
                at = scores.at(key, column)
                vectors.store(
                    scores.buffer, at, update(key, column, vectors.load(scores.buffer, at))
                )

    # A logarithm or a root of a probability magnifies those that a product could do without.
    magnifies = any(is_slow(term) and task.probability in walk(term) for term in walk(task.weight))
    dtype, exp = task.types.accumulator, vectors.exp if magnifies else vectors.small_exp
    largest, total = ({column: vectors.cell(dtype) for column in columns} for _ in range(2))
    for column in columns:
        largest[column].set(vectors.constant(-math.inf))
        total[column].set(vectors.constant(0))

    def score(key: Expr, column: int, product: Expr) -> Expr:
        value = formula(task.score, task.logit, key, column, product)
        largest[column].set(at_least(largest[column].get(), value))
        return value

    def power(_: Expr, column: int, score: Expr) -> Expr:
        value = vectors.materialize(exp(score - largest[column].get()))
        total[column].set(total[column].get() + value)
        return value

    each_score(score)
    if task.weight is task.probability:
        shifts = {column: vectors.materialize(x.get()) for column, x in largest.items()}
        weigh(panels, scores, keys, shifts, total, weights := panels.factor_beside(scores, keys))
        return weights, [share_of(total[column].get(), keys, vectors) for column in columns]
    each_score(power)
    shares = {column: share_of(total[column].get(), keys, vectors) for column in columns}
    each_score(
        lambda key, column, power: formula(
            task.weight, task.probability, key, column, power * shares[column]
        )
    )
    return panels.as_factor(scores, keys), []
