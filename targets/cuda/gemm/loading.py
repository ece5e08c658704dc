"""Fill tiles in shared memory from a matrix."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers
from targets.cuda.primitives.addressing import CHUNK_BYTES
from targets.cuda.spec import CudaSpec
from targets.cuda.tiling.feeds import Feed
from targets.ir.expressions import Buffer, Expr
from targets.ir.rounding import ceil_div
from targets.tir.loops import let, when
from targets.tir.scalars import all_of

# A row of a panel of `Tile` in tiles.h has at most this many chunks.
WIDEST_PANEL = 8
# The permutation of a tile's chunks repeats after this many.
SWIZZLE_BYTES = 1024


class Source(Protocol):
    """A matrix of which each step needs another tile."""

    @property
    def buffer(self) -> Buffer: ...

    @property
    def stride(self) -> Expr:
        """From column to column."""

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        """What is worth working out just once for a row of the tile."""

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        """The address of an element of a step's tile, and whether there is one."""


@dataclass(frozen=True)
class StridedSource:
    """Tiles that start at `corner` and move by `advance` each step, as (row, column).

    Beyond the `limits` there are zeros. A limit of None is never passed.
    """

    buffer: Buffer
    start: Expr
    row_stride: Expr
    stride: Expr
    corner: tuple[Expr, Expr]
    advance: tuple[int, int]
    limits: tuple[Expr | None, Expr | None]

    def describe(self, row: Expr) -> tuple[Expr, ...]:
        return (row,)

    def locate(self, row: tuple[Expr, ...], column: Expr, step: Expr) -> tuple[Expr, Expr]:
        y = self.corner[0] + step * self.advance[0] + row[0]
        x = self.corner[1] + step * self.advance[1] + column
        pairs = zip((y, x), self.limits, strict=True)
        inside = (index < limit for index, limit in pairs if limit is not None)
        return self.start + y * self.row_stride + x * self.stride, all_of(*inside)


def limit_unless_whole(size: Expr, tile: int) -> Expr | None:
    return None if isinstance(size, int) and size % tile == 0 else size


@dataclass(frozen=True)
class SharedTiles:
    """Equal tiles, one after the other from byte `start` of the block's shared memory."""

    memory: Buffer
    start: int
    rows: int
    chunks: int

    @property
    def size(self) -> int:
        return self.rows * self.chunks * CHUNK_BYTES

    @property
    def layout(self) -> str:
        return named("Tile", self.rows, self.chunks)

    def at(self, slot: Expr) -> Expr:
        return pointer(self.memory, self.start + slot * self.size)


def shared_memory(size: int) -> Buffer:
    return T.alloc_buffer((size,), "uint8", scope="shared.dyn", align=SWIZZLE_BYTES)


def shared_view(memory: Buffer, dtype: str) -> Buffer:
    return T.decl_buffer(memory.shape, dtype, data=memory.data, scope="shared.dyn")


class Loader:
    """A thread's part in filling tiles: `fetch` starts the loads, and `publish` completes them."""

    def __init__(
        self,
        source: Source,
        feed: Feed,
        tiles: SharedTiles,
        thread: Expr,
        threads: int,
        gpu: CudaSpec,
    ) -> None:
        self.is_async = feed.is_async(gpu)
        self._source, self._feed, self._tiles = source, feed, tiles
        self._thread, self._threads = thread, threads
        self._turns = ceil_div(tiles.rows * tiles.chunks, threads)
        if not self.is_async:
            self._held = registers(self._turns * feed.held_per_chunk, feed.dtype)
        self._described = self._describe_rows()

    def _place(self, turn: Expr) -> tuple[Expr, Expr, Expr]:
        """The row and the chunk of a turn, and whether the tile has them."""
        rows, chunks = self._tiles.rows, self._tiles.chunks
        item = turn * self._threads + self._thread
        panel = 1 if self._feed.along_rows else math.gcd(chunks, WIDEST_PANEL)
        chunk = item % panel + (item // (panel * rows) * panel if panel < chunks else 0)
        exists = True if rows * chunks % self._threads == 0 else item < rows * chunks
        return item // panel % rows, chunk, exists

    def _describe_rows(self) -> list[Buffer]:
        # The arrays come first, so the types of their elements are learnt from a spare copy.
        kinds = [str(tirx.convert(x).ty) for x in self._source.describe(self._thread)]
        arrays = [registers(self._turns, kind) for kind in kinds]
        with T.serial(self._turns, unroll=True) as turn:
            values = self._source.describe(self._place(turn)[0])
            for array, value in zip(arrays, values, strict=True):
                T.buffer_store(array, value, [turn])
        return arrays

    @contextmanager
    def _each_turn(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        with T.serial(self._turns, unroll=True) as turn:
            row, chunk, exists = self._place(turn)
            with when(exists):
                yield turn, let(row), let(chunk)

    @contextmanager
    def _each_run(self, step: Expr, turn: Expr, chunk: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Its number in the chunk, a pointer to it, and whether the matrix has it."""
        source, feed = self._source, self._feed
        described = tuple(array[turn] for array in self._described)
        with T.serial(feed.length // feed.run, unroll=True) as run:
            at, present = source.locate(described, chunk * feed.length + run * feed.run, step)
            yield run, pointer(source.buffer, at), present

    def _load(self, held: Expr, place: Expr, present: Expr) -> None:
        feed, stride = self._feed, self._source.stride
        call(
            named("fetch", feed.run, feed.width, feed.fill),
            held,
            place,
            stride * feed.width,
            present,
        )

    def fetch(self, step: Expr, slot: Expr) -> None:
        feed, tiles = self._feed, self._tiles
        with self._each_turn() as (turn, row, chunk):
            with self._each_run(step, turn, chunk) as (run, place, present):
                if self.is_async:
                    copy = named("start_copy", tiles.layout, feed.fill)
                    call(copy, tiles.at(slot), row, chunk, place, present)
                else:
                    held = pointer(self._held, turn * feed.length + run * feed.run)
                    self._load(held, place, present)
            if feed.is_near:
                self._publish_chunk(slot, turn, row, chunk)

    def publish(self, slot: Expr) -> None:
        if not self.is_async and not self._feed.is_near:
            with self._each_turn() as place:
                self._publish_chunk(slot, *place)

    def measure(self, step: Expr, most: Expr) -> None:
        """Read the thread's part of a tile only for its largest magnitude. See skipping.h."""
        feed = self._feed
        with self._each_turn() as (turn, _, chunk):
            held = registers(feed.length, feed.dtype)
            with self._each_run(step, turn, chunk) as (run, place, present):
                self._load(pointer(held, run * feed.run), place, present)
            call(named("note_magnitudes", feed.length), most, pointer(held))

    def correct(self, slot: Expr, corrections: Expr) -> None:
        """Write the corrections of the thread's own chunks, so that no barrier must come first."""
        function = named("correct_chunk", self._tiles.layout)
        with self._each_turn() as (_, row, chunk):
            call(function, corrections, self._tiles.at(slot), row, chunk)

    def _publish_chunk(self, slot: Expr, turn: Expr, row: Expr, chunk: Expr) -> None:
        function = named("publish", named(self._feed.operand.name), self._tiles.layout)
        held = pointer(self._held, turn * self._feed.length)
        call(function, self._tiles.at(slot), row, chunk, held)
