"""Weights that are computed in the run. A kernel gathers them into the order that a layer reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax

from targets.ir.blocks.weights import BlockWeights
from targets.ir.dtypes import INDEX
from targets.ir.formula_task import FormulaTask, Parameter, Stage
from targets.ir.terms import Axis, Binary, Cast, Load, Op, Select, binary, constant

# Whole numbers below this are exact in float32.
_BASE = 2**24


@dataclass(frozen=True)
class ComputedWeights:
    """Stands where a layer's array of weights would."""

    value: relax.Expr
    shape: tuple[int, ...]
    dtype: str


Weights = np.ndarray | BlockWeights | ComputedWeights


def joined_filters(members: Sequence[Weights]) -> Weights:
    """The weights of several layers, which are constants of one kind, as those of one."""
    if in_blocks := [each for each in members if isinstance(each, BlockWeights)]:
        return BlockWeights.joined(in_blocks)
    return np.concatenate([np.asarray(each) for each in members])


def packing_table(pack: Callable[[np.ndarray], np.ndarray], weights: ComputedWeights) -> np.ndarray:
    """Which weight goes to each place, or -1 for padding. `pack` must only move elements."""
    numbers = np.arange(1, math.prod(weights.shape) + 1).reshape(weights.shape)
    high, low = (pack(part.astype(weights.dtype)) for part in np.divmod(numbers, _BASE))
    return high.astype(np.int32) * _BASE + low.astype(np.int32) - 1


def packing_task(weights: Parameter, size: int) -> FormulaTask:
    """Its inputs are the dense weights and the table."""
    place, dtype = Axis(0, size), weights.dtype
    number, first = Load("int32", 1, place), constant(0, "int32")
    weight = Load(dtype, 0, Cast(INDEX, binary(Op.MAX, number, first)))
    value = Select(dtype, Binary(Op.LESS, "bool", number, first), constant(0, dtype), weight)
    parameters = weights, Parameter("int32", (size,)), Parameter(dtype, (size,))
    return FormulaTask(parameters, (Stage((place,), place, value),))
