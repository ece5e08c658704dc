"""The sums of one register tile, by an instruction that is exact for any bytes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import CpuInstruction, PairProducts
from targets.cpu.kernels.int8.panel_jobs import Slot, Staging
from targets.cpu.kernels.int8.windows import Windows
from targets.cpu.primitives.microkernel import RegisterTile, multiply_tile
from targets.cpu.primitives.pairs import word_at
from targets.cpu.primitives.recoding import Recoding
from targets.cpu.primitives.vectors import Vectors, viewed_as
from targets.ir.conv_task import ConvTask
from targets.ir.dtypes import DType
from targets.ir.expressions import Buffer, Expr, lanes_of
from targets.ir.rounding import round_up
from targets.tir.loops import let

WORD_BYTES = 4
Sums = list[list[Expr]]
# Called in each step along the depth, with the step's number.
EachStep = Callable[[Expr], None]


class Products(Staging, Protocol):
    """A panel of weights has a word for each filter, and then `steps` of `step_bytes`.

    With whatever follows those, it takes `panel_bytes`.
    """

    windows: Windows
    steps: int
    step_bytes: int
    panel_bytes: int

    def pack(self, panels: np.ndarray) -> np.ndarray:
        """[panels, depth, filters] as [panels, bytes]."""

    def multiply(
        self, index: Expr, slot: Slot, group: Expr, weights: Buffer, panel: Expr, each: EachStep
    ) -> Sums:
        """`panel` is the place of its first byte in `weights`."""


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


def shared_products(pairs: PairProducts, factors: Iterable[tuple[Expr, Expr]], scale: int) -> Expr:
    """The dot products of words of unsigned and signed bytes, all added up, times `scale`.

    They share 16 bits for the first two bytes and 16 for the others, which must hold them.
    """
    products = [pairs.of_bytes(unsigned, signed) for unsigned, signed in factors]
    vectors = Vectors(lanes_of(products[0]))
    halves = (tirx.reinterpret(f"int16x{2 * vectors.lanes}", each) for each in products)
    total = tirx.reinterpret(f"int32x{vectors.lanes}", functools.reduce(tirx.Add, halves))
    return pairs.of_halves(total, vectors.constant(scale * 0x10001, "int32"))


class RecodedRows:
    """A tile's rows in one `dtype`, which fill whole words.

    With `gathers`, each window is staged as a row. Otherwise it is read in the image.
    """

    def __init__(
        self, task: ConvTask, dtype: DType, lanes: int, tile: RegisterTile, gathers: bool
    ) -> None:
        self._shape, self._tile, self._gathers = task.shape, tile, gathers
        self._depth, self._vectors = WORD_BYTES // np.dtype(dtype).itemsize, Vectors(lanes)
        self._recoding = Recoding(task, dtype)
        self.windows = Windows(task) if gathers else Windows(task, self._recoding, self._depth)
        self._length = round_up(self.windows.runs * self.windows.length, self._depth)
        self._words = self._length // self._depth
        self.tile_bytes = gathers * tile.rows * self._words * WORD_BYTES

    def _headers(self, panels: np.ndarray) -> np.ndarray:
        """What the zero point takes from each filter's sums."""
        return -self._recoding.zero * panels.sum(1, dtype=np.int64)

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

    def _starts(self, index: Expr, slot: Slot, group: Expr) -> tuple[Buffer, list[Expr]]:
        """The buffer that a tile's rows are in, and where each begins."""
        rows, windows = self._tile.rows, self.windows
        if self._gathers:
            first = let(slot.index * rows * self._length)
            return slot.buffers[0], [first + row * self._length for row in range(rows)]
        pixels = (windows.pixel(index, rows, row) for row in range(rows))
        skipped = group * self._shape.group_channels
        return windows.image, [windows.start(pixel) + skipped for pixel in pixels]


class DirectProducts(RecodedRows):
    def __init__(
        self, task: ConvTask, instruction: CpuInstruction, tile: RegisterTile, gathers: bool
    ) -> None:
        dtype, width = instruction.left_bytes or "int16", tile.vectors * instruction.columns
        super().__init__(task, dtype, instruction.columns, tile, gathers)
        self._instruction = instruction if instruction.left_bytes else _widening(instruction)
        self.steps, self.step_bytes = self._words, self._depth * width
        self.panel_bytes = WORD_BYTES * width + self.steps * self.step_bytes

    def pack(self, panels: np.ndarray) -> np.ndarray:
        return packed_panels(self._headers(panels), panels, self._depth, self._depth)

    def multiply(
        self, index: Expr, slot: Slot, group: Expr, weights: Buffer, panel: Expr, each: EachStep
    ) -> Sums:
        tile, vectors, windows = self._tile, self._vectors, self.windows
        source, starts = self._starts(index, slot, group)
        runs = 1 if self._gathers else windows.runs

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
