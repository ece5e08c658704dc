"""Compute a step's keys straight into the cache, and its queries in one kernel.

Exporters spell a rotary embedding with a concatenation of each head's halves. A loop over the
halves lets that be inlined too.
"""

import dataclasses
from collections.abc import Sequence

from tvm import relax

from targets.graph.caches import CacheWrite
from targets.ir.dtypes import INDEX
from targets.ir.formula_task import FormulaTask, Parameter, Stage, with_axes_joined
from targets.ir.indexing import moving, own_axes
from targets.ir.strided import Strided, plain_order
from targets.ir.terms import Axis, Binary, Op, Shape, Value, clamped
from targets.plan.buffers import BufferPlanner
from targets.plan.formulas import view_formula
from targets.plan.inlining import PARTS, Deferred, Inliner


def write_cache(
    buffers: BufferPlanner, var: relax.Var, write: CacheWrite, inputs: Sequence[relax.Expr]
) -> Strided:
    """Raises `NeedsMemory` for a value that is better stored than computed in the kernel."""
    update, starts, *_, state = inputs
    shape, whole = buffers.shape(update), buffers.shape(state)
    cache, capacity = buffers.stored(state, plain_order(whole)), whole[write.axis]
    # To the planner, it is a formula that moves the update.
    buffers.put(var, Deferred(view_formula(update, shape, own_axes(shape)), plain_order(shape), 1))
    inliner, (index, loops) = buffers.inliner(var), _index_by_parts(buffers, var, shape)
    value = inliner.element(update, index, loops)
    start, place = inliner.element(starts, index[:1], loops), list(index)
    if write.is_circular:
        turn = Binary(Op.FLOOR_MOD, INDEX, start, capacity) + index[write.axis]
        place[write.axis] = Binary(Op.FLOOR_MOD, INDEX, turn, capacity)
    else:  # A GPU goes on after a failed check.
        place[write.axis] += clamped(start, capacity - shape[write.axis])
    stage = _stage(loops, value, cache.address(place))
    result = buffers.calls.parameter(cache.buffer)
    return dataclasses.replace(
        cache, buffer=_call(buffers, inliner, var, stage, result, cache.buffer)
    )


def stored_in_one_kernel(buffers: BufferPlanner, value: relax.Expr) -> Strided:
    """As `BufferPlanner.stored`, but it may raise `NeedsMemory`."""
    found, shape = buffers.of(value), buffers.shape(value)
    index, loops = _index_by_parts(buffers, value, shape)
    if not isinstance(found, Deferred) or index == own_axes(shape) or found.formula.kind != "plain":
        return buffers.stored(value)
    inliner, whole = buffers.inliner(value), Strided.dense(value, shape, plain_order(shape))
    stage = _stage(loops, inliner.formula(found.formula, index, loops), whole.address(index))
    result = Parameter(buffers.precisions.stored_type(value), shape)
    stored = dataclasses.replace(whole, buffer=_call(buffers, inliner, value, stage, result))
    buffers.put(value, stored)
    return stored


def _index_by_parts(
    buffers: BufferPlanner, var: relax.Var, shape: Shape
) -> tuple[tuple[Value, ...], tuple[Axis, ...]]:
    """An index and its loops. The last axis is two, if a concatenation has equal parts along it."""
    axes, private = own_axes(shape), buffers.private_to(var)
    for each, waiting in buffers.waiting_for(var).items():
        formula = waiting.formula
        is_along_last = formula.kind == "concat" and formula.joined_axis == len(formula.shape) - 1
        if each in private and is_along_last and formula.shape[-1] == shape[-1]:
            length, *others = {buffers.shape(part)[-1] for part in formula.inputs}
            if not others and isinstance(length, int) and 1 < length != shape[-1]:
                part, within = Axis(PARTS, len(formula.inputs)), Axis("within", length)
                return (*axes[:-1], part * length + within), (*moving(axes[:-1]), part, within)
    return axes, moving(axes)


def _stage(loops: tuple[Axis, ...], value: Value, address: Value) -> Stage:
    loops, value, address = with_axes_joined(loops, value, address)
    return Stage(loops, address, value)


def _call(
    buffers: BufferPlanner,
    inliner: Inliner,
    var: relax.Var,
    stage: Stage,
    result: Parameter,
    into: relax.Var | None = None,
) -> relax.Var:
    task = FormulaTask((*map(buffers.calls.parameter, inliner.buffers), result), (stage,))
    return buffers.calls.call(task, inliner.buffers, buffers.computed_by(inliner, var), into)
