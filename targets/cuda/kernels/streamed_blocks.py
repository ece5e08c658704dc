"""A product of a few rows and weights in blocks, as in a step of decoding.

It is all in reading the weights. A thread block has a panel of them, and its warps take turns with
four lines each, straight from global memory into registers. A lane has one line of two filters.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers, synchronize
from targets.cuda.gemm.block_weights import Panels, panel_type
from targets.cuda.instructions import FRAGMENT
from targets.cuda.primitives.addressing import Pixel, as_int32, channel_width, common_factor
from targets.cuda.primitives.launch import launch
from targets.cuda.primitives.results import conv_results
from targets.cuda.spec import WARP, CudaSpec
from targets.cuda.tiling.feeds import has_whole_zeros
from targets.ir.blocks.format import PANEL, WORD
from targets.ir.conv_task import ConvTask
from targets.ir.dtypes import FP16
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.indexing import size_hint
from targets.ir.rounding import ceil_div
from targets.ir.views import CHANNEL
from targets.tir.kernels import Candidate, Kernel
from targets.tir.loops import either, kernel_function, let, unravel_index, when
from targets.tir.scalars import all_of, smaller

# Of one turn of a warp.
LINES = WARP * 2 // PANEL
# Turns whose weights each thread has in flight, and the registers that `fetch_line` fills for one.
DEPTH, HELD = 4, 6
WARPS = (4, 8, 16)
# So many on each multiprocessor keep enough bytes in flight.
WARPS_TO_FILL = 32
# Without tensor cores, a thread has sums for up to this many rows.
MAX_ROWS = 4
# Each group of rows unpacks the weights again, so with more groups the tiled kernel is better.
MAX_GROUPS = 2


@dataclass(frozen=True)
class _Plan:
    """A thread block has so many warps, and a group of so many rows."""

    warps: int
    rows: int


def _uses_tensor_cores(task: ConvTask) -> bool:
    """They sum over a whole turn before its scale is applied, and take only whole numbers."""
    layout = task.layout
    has_whole_turns = layout.block_lines % LINES == 0 or layout.blocks == 1
    return task.types.operand == FP16 and has_whole_turns and has_whole_zeros(layout.format)


def _most_rows(task: ConvTask) -> int:
    return MAX_GROUPS * (FRAGMENT.columns if _uses_tensor_cores(task) else MAX_ROWS)


def _plans(task: ConvTask, gpu: CudaSpec, rows: int) -> list[_Plan]:
    """The fewest warps that fill the GPU come first, as long as each has two turns."""
    layout, enough = task.layout, gpu.multiprocessors * WARPS_TO_FILL
    useful = [n for n in WARPS if 2 * n * LINES <= layout.lines] or [WARPS[0]]
    best = next((n for n in useful if n * layout.panels >= enough), useful[-1])
    group = ceil_div(rows, ceil_div(rows, MAX_ROWS))
    group = FRAGMENT.columns if _uses_tensor_cores(task) else group
    return [_Plan(warps, group) for warps in sorted(useful, key=lambda n: n != best)]


def streamed_candidates(task: ConvTask, gpu: CudaSpec) -> Iterator[Candidate]:
    """None unless the rows are few, and known when it is built."""
    rows = task.shape.pixels
    if isinstance(rows, int) and 0 < rows <= _most_rows(task):
        for plan in _plans(task, gpu, rows):
            yield Candidate(
                f"streamed by {plan.warps} warps", functools.partial(_kernel, task, plan)
            )


def rows_for_tiles(task: ConvTask) -> int:
    """How many rows to plan tiles for. A dynamic layer streams its smallest runs."""
    rows = task.shape.pixels
    return rows if isinstance(rows, int) else max(size_hint(rows), 2 * _most_rows(task))


def stream_if_few(
    task: ConvTask, gpu: CudaSpec, buffers: Sequence[Buffer], otherwise: Callable[[], None]
) -> None:
    """For a dynamic number of rows, let each run choose between this kernel and `otherwise`."""
    if isinstance(task.shape.pixels, int):
        return otherwise()
    limits = [_most_rows(task)] if _uses_tensor_cores(task) else [1, _most_rows(task)]
    for most in reversed(limits):
        own = functools.partial(_emit_launch, task, _plans(task, gpu, most)[0], buffers)
        otherwise = functools.partial(either, in_kernel(task.shape.pixels) <= most, own, otherwise)
    otherwise()


def _kernel(task: ConvTask, plan: _Plan) -> Kernel:
    panels, emit = Panels(task.layout), functools.partial(_emit_launch, task, plan)
    return Kernel("streamed_blocks", kernel_function(task, emit, [panels.parameter]), panels.pack)


def _emit_launch(task: ConvTask, plan: _Plan, buffers: Sequence[Buffer]) -> None:
    source, *operands, weights = buffers[: len(task.operands) + 2]
    layout, rows = task.layout, as_int32(in_kernel(task.shape.pixels))
    groups = ceil_div(rows, plan.rows)
    with launch(layout.panels * groups, plan.warps * WARP) as place:
        group, panel = unravel_index(as_int32(place.block), groups)
        top, start = let(group * plan.rows), pointer(weights, panel * layout.panel_words)
        sums = _sums(task, plan, source, start, top, place.thread)
        parts = _shared_parts(task, plan, sums, place.thread)
        row, own = place.thread // PANEL, place.thread % PANEL
        filter_ = let(panel * PANEL + own)
        with when(all_of(row < plan.rows, top + row < rows, filter_ < layout.filters)):
            results = conv_results(task, [*operands, buffers[-1]], 1, 1)
            results.fetch(0, pixel := _pixel(task, top + row), filter_)
            total = registers(1, fill=0)
            with T.serial(plan.warps, unroll=True) as warp:
                T.buffer_store(total, total[0] + parts(warp, row, own), [0])
            results.store(0, pixel, filter_, total)


def _pixel(task: ConvTask, row: Expr) -> Pixel:
    is_static = isinstance(task.shape.pixels, int)
    return Pixel.numbered(let(row if is_static else tirx.Cast("int64", row)), task.shape)


def _sums(
    task: ConvTask, plan: _Plan, source: Buffer, panel: Expr, top: Expr, thread: Expr
) -> Buffer:
    """A lane's, over its warp's turns. See blocks.h."""
    layout, kind, on_tensor_cores = task.layout, panel_type(task.layout), _uses_tensor_cores(task)
    turns = ceil_div(layout.lines, LINES * plan.warps)
    at_once = ceil_div(turns, ceil_div(turns, DEPTH))
    pair, last = thread % WARP // LINES, as_int32(in_kernel(task.shape.pixels)) - 1
    # Rows beyond the last repeat it, so that only the store has to know of them.
    rows = [top + pair] if on_tensor_cores else [top + i for i in range(plan.rows)]
    starts = [let(_pixel(task, smaller(row, last)).offset(task.source.placement)) for row in rows]
    sums = registers(4 if on_tensor_cores else 2 * plan.rows, fill=0)
    held = registers(at_once * HELD, WORD)

    def line_of(turn: Expr) -> tuple[Expr, Expr]:
        """The lane's own, and the one whose block it takes its scales from."""
        first = let((turn * plan.warps + thread // WARP) * LINES)
        line = let(first + thread % LINES)
        return line, first if on_tensor_cores else line

    with T.serial(ceil_div(turns, at_once), unroll=False) as lot:
        with T.serial(at_once, unroll=True) as slot:
            lines = line_of(lot * at_once + slot)
            call(f"{kind}::fetch_line<2>", pointer(held, slot * HELD), panel, 2 * pair, *lines)
        with T.serial(at_once, unroll=True) as slot:
            line, _ = line_of(lot * at_once + slot)
            for row, start in enumerate(starts):
                inputs = _inputs(task, source, start, line, as_stored=on_tensor_cores)
                add = named("add_lines" if on_tensor_cores else "add_line", kind)
                call(add, pointer(sums, 2 * row), pointer(held, slot * HELD), pointer(inputs))
    return sums


def _inputs(task: ConvTask, source: Buffer, start: Expr, line: Expr, as_stored: bool) -> Buffer:
    """Those of one row that meet a line. Beyond the depth they are zeros."""
    placement, count = task.source.placement, task.layout.format.codes_per_word
    width = channel_width(placement, common_factor(count, task.shape.channels))
    inputs = registers(count, str(source.dtype) if as_stored else "float32")
    with T.serial(count // width, unroll=True) as part:
        channel = line * count + part * width
        held, present = pointer(inputs, part * width), channel < task.shape.channels
        place = pointer(source, start + placement.offset(CHANNEL, channel))
        if as_stored:
            call(named("fetch", width, width), held, place, 0, present)
        else:
            call(named("load_floats", width), held, place, present)
    return inputs


def _shared_parts(
    task: ConvTask, plan: _Plan, sums: Buffer, thread: Expr
) -> Callable[[Expr, Expr, Expr], Expr]:
    """Puts all warps' sums in shared memory, and gives the one of a warp, a row and a filter."""
    count, on_tensor_cores = int(sums.shape[0]), _uses_tensor_cores(task)
    pitch = WARP + 1  # So that the readers too find different banks.
    parts = T.alloc_buffer((plan.warps * count * pitch,), "float32", scope="shared")
    with T.serial(count, unroll=True) as i:
        value = sums[i]
        if not on_tensor_cores:
            value = tirx.call_extern("float32", named("team_sum", LINES), value)
        T.buffer_store(parts, value, [(thread // WARP * count + i) * pitch + thread % WARP])
    synchronize()

    def part(warp: Expr, row: Expr, filter_: Expr) -> Expr:
        if on_tensor_cores:
            i, member = 2 * (filter_ % 2) + row % 2, row // 2
        else:
            i, member = 2 * row + filter_ % 2, 0
        return parts[(warp * count + i) * pitch + filter_ // 2 * LINES + member]

    return part
