"""The sums of one register tile, by an instruction that is exact for any bytes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import CpuInstruction
from targets.cpu.kernels.int8.panel_jobs import Slot, Staging
from targets.cpu.kernels.int8.windows import Windows
from targets.cpu.primitives.microkernel import RegisterTile, multiply_tile
from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.vectors import Vectors, viewed_as
from targets.ir.conv_task import ConvTask
from targets.ir.expressions import Buffer, Expr, lanes_of
from targets.ir.rounding import round_up
from targets.tir.loops import let

WORD_BYTES = 4
Sums = list[list[Expr]]
# Called in each step along the depth, with the step's number.
EachStep = Callable[[Expr], None]


class Products(Staging, Protocol):
    """A panel of weights has a word for each filter, and then `steps` of `step_bytes`."""

    windows: Windows
    steps: int
    step_bytes: int

    def pack(self, panels: np.ndarray) -> np.ndarray:
        """[panels, depth, filters] as [panels, bytes]."""

    def multiply(
        self, index: Expr, slot: Slot, group: Expr, weights: Buffer, panel: Expr, each: EachStep
    ) -> Sums:
        """`panel` is the place of its first byte in `weights`."""


def word_at(buffer: Buffer, index: Expr) -> Expr:
    """The 32 bits from this element on, at any alignment."""
    count = WORD_BYTES // np.dtype(str(buffer.dtype)).itemsize
    return tirx.reinterpret("int32", Vectors(count).load(buffer, index))


def packed_panels(headers: np.ndarray, panels: np.ndarray, depth: int, multiple: int) -> np.ndarray:
    """Each panel's header words, and then its bytes with `depth` of one filter side by side."""
    count, rows, filters = panels.shape
    filled = np.pad(panels, [(0, 0), (0, -rows % multiple), (0, 0)])
    steps = filled.reshape(count, -1, depth, filters).swapaxes(2, 3).reshape(count, -1)
    words = np.ascontiguousarray(headers.astype("<i4")).view(np.int8)
    return np.concatenate([words, steps.view(np.int8)], axis=1)


def widened_words(data: Expr) -> Expr:
    """A vector of bytes, as words of two 16-bit integers."""
    count = lanes_of(data)
    return tirx.reinterpret(f"int32x{count // 2}", tirx.Cast(f"int16x{count}", data))


def _widening(instruction: CpuInstruction) -> CpuInstruction:
    """It takes its right factor as pairs of bytes. Widening them hides behind the products."""

    def multiply_add(left: Expr, pairs: Expr, sums: Expr) -> Expr:
        right = widened_words(tirx.reinterpret(f"int8x{2 * instruction.columns}", pairs))
        return instruction.multiply_add(left, right, sums)

    return replace(instruction, multiply_add=multiply_add)


class DirectProducts:
    """With `gathers`, each window is staged as a row. Otherwise it is read in the image.

    A filter's header is what the zero point takes from its sums.
    """

    def __init__(
        self, task: ConvTask, instruction: CpuInstruction, tile: RegisterTile, gathers: bool
    ) -> None:
        self._shape, self._tile, self._gathers = task.shape, tile, gathers
        self._depth, self._vectors = instruction.depth, Vectors(instruction.columns)
        self._instruction = instruction if instruction.left_bytes else _widening(instruction)
        self._recoding = Recoding(task, instruction.left_bytes or "int16")
        self.windows = Windows(task) if gathers else Windows(task, self._recoding, self._depth)
        self._length = round_up(self.windows.runs * self.windows.length, self._depth)
        self.steps = self._length // self._depth
        self.step_bytes = self._depth * tile.vectors * instruction.columns
        self.tile_bytes = gathers * tile.rows * self.steps * WORD_BYTES

    def pack(self, panels: np.ndarray) -> np.ndarray:
        headers = -self._recoding.zero * panels.sum(1, dtype=np.int64)
        return packed_panels(headers, panels, self._depth, self._depth)

    def allocate(self, tiles: Expr) -> Sequence[Buffer]:
        return [T.alloc_buffer((tiles * self._tile.rows * self._length,), self._recoding.dtype)]

    def stage(self, index: Expr, slot: Slot) -> None:
        (rows,), windows = slot.buffers, self.windows
        with T.serial(self._tile.rows) as row:
            first = let((slot.index * self._tile.rows + row) * self._length)
            windows.gather(
                windows.pixel(index, self._tile.rows, row),
                rows,
                first,
                self._recoding,
                4 * self._vectors.lanes,
            )
            for spare in range(windows.runs * windows.length, self._length):
                T.buffer_store(rows, tirx.const(0, self._recoding.dtype), [first + spare])

    def multiply(
        self, index: Expr, slot: Slot, group: Expr, weights: Buffer, panel: Expr, each: EachStep
    ) -> Sums:
        tile, vectors, windows = self._tile, self._vectors, self.windows
        if self._gathers:
            source, runs = slot.buffers[0], 1
            first = let(slot.index * tile.rows * self._length)
            starts = [first + row * self._length for row in range(tile.rows)]
        else:
            source, runs, skipped = windows.image, windows.runs, group * self._shape.group_channels
            starts = [
                windows.start(windows.pixel(index, tile.rows, row)) + skipped
                for row in range(tile.rows)
            ]

        def input_at(row: int, run: Expr, step: Expr) -> Expr:
            offset = windows.offset(run) if runs > 1 else 0
            return word_at(source, starts[row] + offset + step * self._depth)

        words, header = viewed_as("int32", weights), panel // WORD_BYTES
        initial = [vectors.load(words, header + v * vectors.lanes) for v in range(tile.vectors)]
        factors = viewed_as(f"int{8 * self._depth}", weights)
        start = let((panel + WORD_BYTES * tile.vectors * vectors.lanes) // self._depth)
        return multiply_tile(
            self._instruction, tile, (runs, self.steps // runs), input_at, factors, start,
            lambda step, _: each(step), initial=initial if self._recoding.zero else None,
        )  # fmt: skip
