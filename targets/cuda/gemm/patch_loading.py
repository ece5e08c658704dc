"""Fill a patch from the input, and feed a product from it."""

from dataclasses import dataclass

import numpy as np
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers, synchronize
from targets.cuda.gemm.block import Block
from targets.cuda.gemm.loading import shared_view
from targets.cuda.gemm.multiplying import Resident
from targets.cuda.tiling.feeds import Feed
from targets.cuda.tiling.patches import Halo, Planes
from targets.ir.conv_task import KernelOperand
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.rounding import ceil_div
from targets.ir.terms import Value
from targets.ir.views import CHANNEL
from targets.tir.arithmetic import Arithmetic
from targets.tir.epilogue import apply_epilogue
from targets.tir.intrinsics import to_stored
from targets.tir.loops import unravel_index, when
from targets.tir.scalars import all_of, literal, select

MAX_UNROLLED_TURNS = 16


@dataclass(frozen=True)
class Region:
    """Where in the input a block's patch is: at the pixel `corner`, from `first_channel` on."""

    stored: KernelOperand
    buffer: Buffer
    image: Expr
    corner: tuple[Expr, Expr]
    first_channel: Expr

    def address(self, channel: Expr, y: Expr, x: Expr) -> Expr:
        placement = self.stored.placement
        along = placement.offset(CHANNEL, self.first_channel + channel)
        return placement.pixel_offset(self.image, y, x) + along


def _cell_of(item: Expr, layers: int, spans: tuple[int, int], layers_first: bool) -> list[Expr]:
    """(layer, column, row), counted in the order of the input's memory."""
    if layers_first:
        return unravel_index(item, layers, spans[1])
    column, row, layer = unravel_index(item, spans[1], spans[0])
    return [layer, column, row]


def _element(place: Expr, present: Expr, feed: Feed, prologue: Value | None) -> Expr:
    if feed.has_bytes and prologue is None:
        held = registers(1, feed.dtype)
        call(named("fetch", 1, 1, feed.fill), pointer(held), place, 0, present)
        return held[0]
    call(named("load_floats", 1), pointer(held := registers(1)), place, present)
    if prologue is None:
        return held[0]
    padding = literal(np.uint8(feed.fill).view(feed.dtype).item(), feed.dtype)
    return select(present, apply_epilogue(prologue, held[0], (), Arithmetic("local")), padding)


class GatheredPlanes:
    """The source of a thin layer's left tiles. Any `prologue` is applied as they are filled."""

    stride = 0

    def __init__(
        self, planes: Planes, region: Region, block: Block, prologue: Value | None
    ) -> None:
        self._planes, self._depth_per_step = planes, block.tiling.depth
        feed, threads = block.tiling.problem.left, block.tiling.shape.threads
        dtype = feed.dtype
        self.buffer = shared_view(block.memory, dtype)
        self._start = block.tiling.tile_bytes // np.dtype(dtype).itemsize
        channels, is_last = planes.shape.channels, region.stored.placement.stride(CHANNEL) == 1
        count = channels * planes.spans[0] * planes.spans[1]
        turns = ceil_div(count, threads)
        with T.serial(turns, unroll=turns <= MAX_UNROLLED_TURNS or None) as turn:
            item = turn * threads + block.thread
            channel, column, row = _cell_of(item, channels, planes.spans, is_last)
            y, x, is_inside = planes.in_image(region.corner, row, column)
            at = pointer(region.buffer, region.address(channel, y, x))
            value = _element(at, all_of(item < count, is_inside), feed, prologue)
            with when(item < count):
                place = self._start + channel * planes.plane + planes.cell(row, column)
                T.buffer_store(self.buffer, to_stored(value, dtype), [place])
        synchronize()

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        planes = self._planes
        down = row // planes.width * planes.shape.rows.stride
        return (self._start + down * planes.pitch + row % planes.width,)

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        planes, shape = self._planes, self._planes.shape
        depth = step * self._depth_per_step + column
        channel, across, down = unravel_index(depth, shape.channels, shape.columns.taps)
        cell = planes.cell(down * shape.rows.dilation, across * shape.columns.dilation)
        return row[0] + channel * planes.plane + cell, depth < shape.channels * shape.taps


def filled_halo(halo: Halo, region: Region, feed: Feed, block: Block) -> Resident:
    """The product's first wait and barrier complete it."""
    shape, tiling, threads = halo.shape, block.tiling, block.tiling.shape.threads
    down, across = shape.rows, shape.columns
    layout = named(
        "Halo", halo.chunks, halo.width, halo.pitch, halo.phase_length, down.taps, across.taps,
        down.stride, across.stride, down.dilation, across.dilation, tiling.chunks,
    )  # fmt: skip
    start, count = (
        pointer(block.memory, tiling.tile_bytes),
        halo.chunks * np.prod(halo.spans).item(),
    )
    call(f"{layout}::clear_spare_chunk", start)
    turns, is_async = ceil_div(count, threads), feed.is_async(block.gpu)
    at_once = min(turns, 4)
    held = None if is_async else registers(at_once * feed.length, feed.dtype)

    def place(turn: Expr) -> tuple[Expr, Expr, Expr, Expr]:
        item = turn * threads + block.thread
        chunk, column, row = _cell_of(item, halo.chunks, halo.spans, not feed.along_rows)
        return chunk, column, row, item < count

    with T.serial(ceil_div(turns, at_once), unroll=False) as lot:
        with T.serial(at_once, unroll=True) as slot:
            chunk, column, row, exists = place(lot * at_once + slot)
            y, x, is_inside = halo.in_image(region.corner, row, column)
            with T.serial(feed.length // feed.run, unroll=True) as run:
                channel = chunk * feed.length + run * feed.run
                source = pointer(region.buffer, region.address(channel, y, x))
                present = all_of(exists, is_inside, channel < shape.group_channels)
                if held is None:
                    with when(exists):
                        cell = halo.cell(row, column)
                        call(
                            named("start_copy", layout, feed.fill),
                            start,
                            cell,
                            chunk,
                            source,
                            present,
                        )
                else:
                    step = in_kernel(region.stored.placement.whole_stride(CHANNEL)) * feed.width
                    to = pointer(held, slot * feed.length + run * feed.run)
                    call(named("fetch", feed.run, feed.width, feed.fill), to, source, step, present)
        if held is not None:
            with T.serial(at_once, unroll=True) as slot:
                chunk, column, row, exists = place(lot * at_once + slot)
                with when(exists):
                    publish = named("publish", named(feed.operand.name), layout)
                    values = pointer(held, slot * feed.length)
                    call(publish, start, halo.cell(row, column), chunk, values)
    return Resident(layout, start)
