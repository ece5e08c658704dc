"""The one inner loop of every CPU kernel: a block of a matrix product, held in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.instructions import CpuInstruction
from targets.cpu.primitives.vectors import Vectors
from targets.cpu.spec import CpuSpec
from targets.ir.dtypes import DType
from targets.ir.expressions import Buffer, Expr
from targets.ir.rounding import ceil_div

# Each row needs an address register.
MAX_ROWS = 8
# TVM keeps a buffer on the stack, where LLVM can promote it to registers, only below 1 KiB. So
# each row of accumulators is a buffer of its own.
MAX_VECTORS = 6
# Tuning tries this many tiles, whose estimated cost is within this factor of the best.
TILES_TRIED, WORST_COST_TRIED = 8, 1.35


@dataclass(frozen=True)
class RegisterTile:
    """The block of outputs that the micro-kernel keeps in vector registers."""

    rows: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.vectors}"

    def fits(self, cpu: CpuSpec, temporaries: int = 0) -> bool:
        # The sums, a row of weights and one broadcast input. One more, and LLVM spills.
        return self.rows * self.vectors + self.vectors + 1 + temporaries <= cpu.vector_registers

    def cost(self, instruction: CpuInstruction, rows: int, vectors: int) -> float:
        """Issue slots per step of depth, to cover a result of this size."""
        loads = self.rows + self.vectors
        slots = max(self.rows * self.vectors, loads, instruction.sums_in_flight) + 0.1 * loads
        return ceil_div(rows, self.rows) * ceil_div(vectors, self.vectors) * slots


def ranked_tiles(
    cpu: CpuSpec, instruction: CpuInstruction, rows: int, columns: int
) -> list[RegisterTile]:
    """The few that are worth trying for a result of this size, the most promising first."""
    costs = _tile_costs(cpu, instruction, rows, columns)
    ranked, limit = sorted(costs, key=costs.__getitem__), WORST_COST_TRIED * min(costs.values())
    return [tile for tile in ranked if costs[tile] <= limit][:TILES_TRIED]


def best_of_each_width(
    cpu: CpuSpec, instruction: CpuInstruction, rows: int, columns: int
) -> list[RegisterTile]:
    """A tile's width decides how the weights are packed."""
    costs = _tile_costs(cpu, instruction, rows, columns)
    worst_first = sorted(costs, key=costs.__getitem__, reverse=True)
    return [*{tile.vectors: tile for tile in worst_first}.values()]


def _tile_costs(
    cpu: CpuSpec, instruction: CpuInstruction, rows: int, columns: int
) -> dict[RegisterTile, float]:
    vectors = ceil_div(columns, instruction.columns)
    tiles = [
        RegisterTile(r, v)
        for r in range(1, min(rows, MAX_ROWS) + 1)
        for v in range(1, min(vectors, MAX_VECTORS) + 1)
    ]
    return {
        tile: tile.cost(instruction, rows, vectors)
        for tile in tiles
        if tile.fits(cpu, instruction.temporaries)
    }


@dataclass(frozen=True)
class ChannelVectors:
    """Covers a run of channels with whole vectors.

    The last vector overlaps its neighbour instead of running past the end, so tensors need no
    padding. Only a run shorter than one vector leaves lanes unused.
    """

    channels: int
    lanes: int

    @property
    def count(self) -> int:
        return ceil_div(self.channels, self.lanes)

    @property
    def used_lanes(self) -> int:
        return min(self.channels, self.lanes)

    @property
    def overlap(self) -> int:
        """How many of the last vector's channels its neighbour has too."""
        return -self.channels % self.used_lanes

    def start(self, vector: Expr, may_exceed: bool = False) -> Expr:
        """The first channel of a vector. With `may_exceed`, those past the last repeat it."""
        if self.channels % self.lanes == 0 and not may_exceed:
            return vector * self.lanes
        return tirx.min(vector * self.lanes, self.channels - self.used_lanes)

    def pack(self, weights: np.ndarray, panel_vectors: int, dtype: DType = "float32") -> np.ndarray:
        """[..., depth, channels] as [..., panels, depth, panel width], in reading order."""
        panels = ceil_div(self.count, panel_vectors)
        starts = np.arange(panels * panel_vectors) * self.lanes
        starts = np.minimum(starts, self.channels - self.used_lanes)
        columns = np.minimum(starts[:, None] + np.arange(self.lanes), self.channels - 1)
        packed = np.swapaxes(weights[..., columns.reshape(panels, -1)], -2, -3)
        return np.ascontiguousarray(packed, dtype).ravel()


def multiply_tile(
    instruction: CpuInstruction,
    tile: RegisterTile,
    depth: tuple[int, Expr],
    input_at: Callable[[int, Expr, Expr], Expr],
    weights: Buffer,
    panel: Expr,
    each_iteration: Callable[[Expr, Any], None] | None = None,
    unrolls: bool = True,
    initial: Sequence[Expr] | None = None,
    in_streams: bool = False,
) -> list[list[Expr]]:
    """Emit the product of `tile.rows` inputs and the packed panel at `weights[panel]`.

    The depth is (runs, steps in a run), and `input_at(row, run, step)` loads one input.
    `each_iteration(index, iterations)` may add prefetches. Each row's sums start from the
    `initial` vectors, or else from 0. Returns the sums by row and vector.

    `in_streams` reads several distant parts of the panel side by side. A core fetches far more
    from memory that way than from one place.
    """
    runs, steps = depth
    lanes, dtype = instruction.columns, instruction.accumulator
    vectors = Vectors(lanes)
    sums = [vectors.allocate(tile.vectors, dtype) for _ in range(tile.rows)]
    for row_sums in sums:
        for v in range(tile.vectors):
            vectors.store(
                row_sums, v * lanes, initial[v] if initial else vectors.constant(0, dtype)
            )

    def accumulate(run: Expr, step: Expr) -> None:
        first = panel + (run * steps + step) * tile.vectors * lanes
        factors = [T.bind(vectors.load(weights, first + v * lanes)) for v in range(tile.vectors)]
        for row, row_sums in enumerate(sums):
            value = T.bind(vectors.splat(input_at(row, run, step)))
            for v, factor in enumerate(factors):
                total = instruction.multiply_add(value, factor, vectors.load(row_sums, v * lanes))
                vectors.store(row_sums, v * lanes, total)

    # LLVM would regroup unrolled sums of integers, and run out of registers.
    unrolls = unrolls and isinstance(steps, int) and "float" in dtype
    choices = (8, 6, 4, 7, 5, 3, 2, 1) if in_streams else (4, 3, 5, 2, 1)
    unroll = next(u for u in choices if steps % u == 0) if unrolls else 1
    iterations = steps // unroll
    with T.serial(runs) as run, T.serial(iterations) as iteration:
        if each_iteration:
            each_iteration(run * iterations + iteration, runs * iterations)
        for u in range(unroll):
            accumulate(run, u * iterations + iteration if in_streams else iteration * unroll + u)
    return [[vectors.load(s, v * lanes) for v in range(tile.vectors)] for s in sums]
