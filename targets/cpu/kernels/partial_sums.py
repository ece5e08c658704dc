"""A sum over the pixels of a channels-last image, such as a global pool, in two steps.

In one step, threads could share out only the channels, and each would read what all the others have
just written. So each first sums its own run of pixels.
"""

import math
from dataclasses import replace

from targets.cpu.primitives.totals import RUN, SHORT_SUM
from targets.ir.dtypes import FP32
from targets.ir.formula_task import Stage, runs_along
from targets.ir.indexing import iterations, volume
from targets.ir.rounding import largest_divisor
from targets.ir.terms import Axis, Branch, Load, Op, Reduce, Value, constant
from targets.ir.traversal import find_all, substituted

# With more images than this, threads can take whole ones. Longer rows are no pixel's channels.
MOST_IMAGES, MOST_CHANNELS = 3, 4096
# The numbers of runs to try. Even ones come first, and a square image's side last.
_RUNS = (8, 4, 6, 10, 7, 5, 9)
_SHORTEST_RUN = 7


def in_two_steps(stage: Stage, parameter: int) -> tuple[Stage, Stage] | None:
    """The first stage fills a dense buffer, which the second reads as this parameter."""
    if len(reductions := find_all(Reduce, stage.value)) != 1 or not stage.axes:
        return None
    (total,), (*images, channels) = reductions, stage.axes
    is_sum = total.op is Op.ADD and total.init is constant(0, FP32.dtype)
    is_small = iterations(images) <= MOST_IMAGES and iterations([channels]) <= MOST_CHANNELS
    is_of_columns = total.axes == {*stage.axes} and runs_along(total.body, channels)
    if not (is_sum and is_small and is_of_columns and total.over) or find_all(Branch, stage.value):
        return None
    pixels, *inner = total.over
    if not isinstance(length := pixels.extent, int) or not isinstance(each := volume(inner), int):
        return None
    if not (count := _run_count(length, each)):
        return None
    run, step = Axis("run", count), Axis("step in a run", length // count)
    body = substituted(total.body, {pixels: run * step.extent + step})
    axes = (*images, run, channels)
    address: Value = 0
    for axis in axes:
        address = address * axis.extent + axis
    of_runs = replace(total, over=(run,), body=Load(total.dtype, parameter, address))
    return (
        Stage(axes, address, replace(total, over=(step, *inner), body=body)),
        replace(stage, value=substituted(stage.value, {total: of_runs})),
    )


def _run_count(length: int, each: int) -> int | None:
    """For `length` steps of `each` terms. A long sum must keep the digits that `Total` gives it."""

    def suits(count: int) -> bool:
        whole, run = length * each, length // count * each
        is_accurate = whole <= SHORT_SUM or run > SHORT_SUM or max(count, run) <= 2 * RUN
        return length % count == 0 and count > 1 and run >= _SHORTEST_RUN and is_accurate

    return next(filter(suits, (*_RUNS, largest_divisor(length, math.isqrt(length)))), None)
