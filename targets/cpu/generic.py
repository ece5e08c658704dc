"""A plain threaded, vectorised schedule for the functions that no kernel of ours took."""

import math

from tvm import s_tir, tirx
from tvm.s_tir.dlight.analysis import normalize_prim_func
from tvm.s_tir.dlight.base import try_inline_contiguous_spatial

from targets.cpu.spec import CpuSpec

# Below this many iterations, waking another thread costs more than it saves.
MIN_PARALLEL_WORK = 1 << 14
# Stands in for a dynamic extent when the work is estimated.
ASSUMED_EXTENT = 64


def schedule_generic(function: tirx.PrimFunc, cpu: CpuSpec) -> tirx.PrimFunc:
    schedule = s_tir.Schedule(function)
    try:
        blocks = try_inline_contiguous_spatial(schedule, normalize_prim_func(schedule))
        for block in blocks or ():
            _schedule_block(schedule, block.block_rv, block.dom_kind(), cpu)
    except s_tir.ScheduleError:
        # Loops with dependences between their iterations are right as they stand.
        return function
    return schedule.mod["main"]


def _schedule_block(schedule: s_tir.Schedule, block: object, kinds: str, cpu: CpuSpec) -> None:
    loops = schedule.get_loops(block)
    if "O" in kinds or "S" not in kinds or len(loops) != len(kinds):
        return
    extents = [schedule.get(loop).extent for loop in loops]
    sizes = [int(e) if isinstance(e, tirx.IntImm) else ASSUMED_EXTENT for e in extents]
    spatial = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == "S"]
    reduced = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == "R"]
    schedule.reorder(*spatial, *reduced)
    # LLVM vectorises an innermost loop of its own accord, given that the tensors do not alias.
    outer = spatial[:-1] if len(spatial) > 1 and not reduced else spatial
    if math.prod(sizes) >= MIN_PARALLEL_WORK:
        schedule.parallel(schedule.fuse(*outer))
