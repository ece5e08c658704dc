"""The online softmax, which takes the keys a block at a time.

Weights are powers of a score less the largest so far. When a block raises that, what was summed
before is rescaled.
"""

import functools
import math
from collections.abc import Mapping

from tvm import tirx

from targets.cpu.primitives.panels import Block, Panels
from targets.cpu.primitives.vectors import Vectors
from targets.ir.expressions import Expr
from targets.ir.rounding import ceil_div
from targets.tir.arithmetic import Cell, at_least
from targets.tir.loops import loop

# A power is a long chain of instructions, so this many keys' are interleaved.
KEYS_AT_ONCE = 4


def shift_for(largest: Expr, vectors: Vectors) -> Expr:
    """While every score so far is minus infinity, there is nothing to subtract."""
    is_finite = largest > vectors.constant(-math.inf)
    return vectors.materialize(tirx.Select(is_finite, largest, vectors.constant(0)))


def reciprocal_of(total: Expr, vectors: Vectors) -> Expr:
    """Any total but 0 is at least 1. A query that sees no key has sums of 0, and keeps them."""
    one = vectors.constant(1)
    return vectors.materialize(tirx.Div(one, at_least(vectors.materialize(total), one)))


def share_of(total: Expr, keys: Expr, vectors: Vectors) -> Expr:
    """Outside a cache, a query whose keys are all hidden gets the NaN that a softmax gives."""
    divisor = tirx.Select(keys > 0, total, vectors.constant(1))
    return vectors.materialize(tirx.Div(vectors.constant(1), divisor))


def weigh(
    panels: Panels,
    scores: Block,
    keys: Expr,
    shifts: Mapping[int, Expr],
    totals: Mapping[int, Cell],
    weights: Block,
) -> None:
    """Store a panel's weights as a factor, and add them to the total of each vector of columns."""
    vectors, lanes = panels.vectors, panels.vectors.lanes
    with loop(-keys % KEYS_AT_ONCE) as spare:
        for column in totals:
            at = scores.at(keys + spare, column)
            vectors.store(scores.buffer, at, vectors.constant(-math.inf))
    wide, lot = Vectors(KEYS_AT_ONCE * lanes), range(KEYS_AT_ONCE)
    for column, total in totals.items():
        with loop(ceil_div(keys, KEYS_AT_ONCE)) as turn:
            first = turn * KEYS_AT_ONCE
            shifted = [scores.floats(vectors, first + k, column) - shifts[column] for k in lot]
            joined = tirx.Shuffle(shifted, [*range(wide.lanes)])
            powers = wide.materialize(wide.small_exp(joined, is_rough=panels.is_bf16))
            parts = [tirx.Shuffle([powers], [*range(k * lanes, (k + 1) * lanes)]) for k in lot]
            panels.store_factor(weights, first, column, parts)
            total.set(total.get() + functools.reduce(tirx.Add, parts))
