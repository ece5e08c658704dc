"""The online softmax, which takes the keys a block at a time.

Weights are powers of a score less the largest so far. When a block raises that, what was summed
before is rescaled.
"""

import math

from tvm import tirx

from targets.cpu.primitives.vectors import Vectors
from targets.ir.expressions import Expr
from targets.tir.arithmetic import at_least


def shift_for(largest: Expr, vectors: Vectors) -> Expr:
    """While every score so far is minus infinity, there is nothing to subtract."""
    is_finite = largest > vectors.constant(-math.inf)
    return vectors.materialize(tirx.Select(is_finite, largest, vectors.constant(0)))


def reciprocal_of(total: Expr, vectors: Vectors) -> Expr:
    """Any total but 0 is at least 1. A query that sees no key has sums of 0, and keeps them."""
    one = vectors.constant(1)
    return vectors.materialize(tirx.Div(one, at_least(vectors.materialize(total), one)))
