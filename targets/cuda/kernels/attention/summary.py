"""A summary of an attention's masks, with one number for each tile of queries and keys.

It is computed from the masks' values, so it does not matter how a model spells them. One small
kernel makes it, for all the heads and layers that have the same masks.
"""

import functools
import math
from dataclasses import dataclass

from targets.cuda.kernels.attention.score_terms import is_online, masks_in, slope_of
from targets.ir.dtypes import INDEX
from targets.ir.formula_task import FormulaTask, Parameter, Stage
from targets.ir.indexing import size_hint, tile_count
from targets.ir.matmul_tasks import AttentionTask
from targets.ir.strided import dense_strides, plain_order
from targets.ir.terms import (
    Axis,
    Binary,
    Call,
    Cast,
    Load,
    Op,
    Select,
    Term,
    Value,
    axes_of,
    constant,
    reduce,
)
from targets.ir.traversal import find_all, substituted
from targets.tir.kernels import Summary

# A tile is hidden if a logit of 0 would score below this everywhere in it. Its number is then the
# highest such score. Any other tile is UNIFORM if each mask has one value in it, and else MIXED.
HIDDEN_BELOW, UNIFORM, MIXED = -1000.0, 0.0, 1.0
# With fewer keys, too few tiles are hidden to pay for the summary's launch.
MIN_KEYS = 256


def can_skip(task: AttentionTask) -> bool:
    """Whether it has masks that may hide whole tiles."""
    if task.visible or not is_online(task) or slope_of(task.score) is None:
        return False
    axes = axes_of(_unmasked_score(task))
    # A padding mask hides much only in long inputs. A causal one always hides half.
    may_grow = task.query in axes and not isinstance(task.key.extent, int)
    return task.key in axes and (may_grow or size_hint(task.key.extent) >= MIN_KEYS)


def _unmasked_score(task: AttentionTask) -> Value:
    """What the masks alone make of a logit of 0."""
    return substituted(task.score, {task.logit: constant(0, task.types.accumulator)})


@dataclass(frozen=True)
class MaskSummary:
    """A tile has `rows` queries and `keys` keys."""

    task: AttentionTask
    rows: int
    keys: int

    @functools.cached_property
    def tiles(self) -> tuple[Axis, Axis]:
        """The axes that count tiles of queries, and of keys."""
        task = self.task
        return (
            Axis("query tile", tile_count(task.query.extent, self.rows)),
            Axis("key tile", tile_count(task.key.extent, self.keys)),
        )

    @functools.cached_property
    def _axes(self) -> tuple[Axis, ...]:
        task, used = self.task, axes_of(_unmasked_score(self.task))
        own = self.tiles if task.query in used else self.tiles[1:]
        return (*(each for each in task.batch if each in used), *own)

    @property
    def parameter(self) -> Parameter:
        return Parameter(self.task.types.accumulator, tuple(each.extent for each in self._axes))

    @property
    def address(self) -> Value:
        """Of a tile's number. The tiles of keys are neighbours."""
        shape = self.parameter.shape
        strides = (*dense_strides(shape, plain_order(shape))[:-1], 1)
        return sum((axis * stride for axis, stride in zip(self._axes, strides, strict=True)), 0)

    def as_launch(self) -> Summary:
        """It takes only the buffers that it reads, so that other layers come to the same task."""
        value = self._value()
        loads = find_all(Load, value)
        inputs = tuple(dict.fromkeys(load.parameter for load in loads))
        moved: dict[Term, Value] = {}
        for load in loads:
            address = substituted(load.address, moved)
            moved[load] = Load(load.dtype, inputs.index(load.parameter), address)
        # With an axis inside the reductions' own, a whole team of threads takes each tile.
        stage = Stage((*self._axes, Axis("one", 1)), self.address, substituted(value, moved))
        parameters = (*(self.task.parameters[i] for i in inputs), self.parameter)
        return Summary(FormulaTask(parameters, (stage,)), inputs)

    def _value(self) -> Value:
        task, dtype, score = self.task, self.task.types.accumulator, _unmasked_score(self.task)
        sides = zip((task.query, task.key), self.tiles, (self.rows, self.keys), strict=True)
        steps: list[Axis] = []
        corner: dict[Axis, Value] = {}
        inside: dict[Axis, Value] = {}
        for axis, tile, length in sides:
            if axis in axes_of(score):
                steps.append(Axis(("within", axis.name), length))
                corner[axis], inside[axis] = tile * length, tile * length + steps[-1]
                if not isinstance(axis.extent, int) or axis.extent % length:
                    inside[axis] = Binary(Op.MIN, INDEX, inside[axis], axis.extent - 1)

        def number(x: float) -> Value:
            return constant(x, dtype)

        def as_number(mask: Term) -> Term:
            return Cast(dtype, mask) if mask.dtype == "bool" else mask

        score = substituted(score, inside)
        score = Select(dtype, Call("bool", "tirx.isnan", (score,)), number(math.inf), score)
        ceiling, kind = reduce(Op.MAX, number(-math.inf), steps, score), number(UNIFORM)
        for mask in map(as_number, masks_in(task)):
            is_same = Binary(Op.EQUAL, "bool", *(substituted(mask, at) for at in (inside, corner)))
            kind = Select(dtype, is_same, kind, number(MIXED))
        if axes_of(kind):
            kind = reduce(Op.MAX, number(UNIFORM), steps, kind)
        return Select(dtype, Binary(Op.LESS, "bool", ceiling, number(HIDDEN_BELOW)), ceiling, kind)
