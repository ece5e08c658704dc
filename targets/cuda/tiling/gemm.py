"""How a matrix product is cut into tiles, and what a block then needs of its multiprocessor."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from targets.cuda.instructions import FMA, FRAGMENT, GpuInstruction
from targets.cuda.primitives.addressing import CHUNK_BYTES
from targets.cuda.primitives.launch import MAX_REGISTERS, REGISTER_MARGIN, assured_blocks
from targets.cuda.spec import WARP, CudaSpec
from targets.cuda.tiling.feeds import Feed, chunk_length
from targets.cuda.tiling.patches import Halo, Patch
from targets.ir.conv_task import ConvShape
from targets.ir.dtypes import TF32, NumberFormat
from targets.ir.expressions import Expr
from targets.ir.rounding import ceil_div
from targets.tir.scalars import larger, smaller

# What the blocks of a split product leave their parts in, and the counters before that.
WORKSPACE_FLOATS, COUNTERS = 1 << 21, 1024
ADDRESS_REGISTERS = 32
# For the epilogue's operands: those fetched before the product, and each lot of the others.
OPERAND_REGISTERS = 32
SLOW_EPILOGUE_REGISTERS = 16
# Four lanes then fill a sector even with bytes, and more would only hold more operands at once.
MAX_JOINED_FRAGMENTS = 4
# With this many stages, one can be spared for a product that is still running.
STAGES_TO_LAG = 4
# Of an `mbarrier`, which tells when a tile has arrived by TMA.
BARRIER_BYTES = 8

Count = TypeVar("Count", int, Expr)


@dataclass(frozen=True)
class BlockShape:
    """Each warp has `down` by `across` fragments of sums."""

    down: int
    across: int
    warps_down: int
    warps_across: int

    @property
    def rows(self) -> int:
        return self.warps_down * self.down * FRAGMENT.rows

    @property
    def columns(self) -> int:
        return self.warps_across * self.across * FRAGMENT.columns

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * WARP

    @property
    def sums(self) -> int:
        return 4 * self.down * self.across

    def pitch(self, transposed: bool) -> int:
        """Of the finished sums in shared memory. It spreads a fragment over all the banks."""
        return self.rows + 4 if transposed else self.columns // 16 * 16 + 8

    @property
    def result_bytes(self) -> int:
        return 4 * max(self.columns * self.pitch(True), self.rows * self.pitch(False))


@dataclass(frozen=True)
class Epilogue:
    """What happens to the sums. Each operand is its element's bytes, and whether rows differ in it.

    One access of the result reaches `run` columns. With a run of 0, rows are the neighbours.
    """

    result_bytes: int = 4
    run: int = 4
    operands: tuple[tuple[int, bool], ...] = ()
    # Whether it has a long function, such as erf, whose steps the compiler interleaves.
    is_slow: bool = False


@dataclass(frozen=True)
class Problem:
    """`count` products of [rows, depth] and [depth, columns], at the sizes that are planned for.

    Those have `growth` times the usual rows. Rows of the left matrix are `left_pitch` bytes apart.
    It may come from a `patch` of this kind under this convolution.
    """

    count: int
    rows: int
    columns: int
    depth: int
    left: Feed
    right: Feed
    epilogue: Epilogue
    instructions: tuple[GpuInstruction, ...]
    left_pitch: int = 0
    has_fixed_depth: bool = True
    patch: tuple[type[Patch], ConvShape] | None = None
    growth: int = 1
    # Where the left matrix is read along its rows, the elements from one row to the next.
    left_spread: int = 1

    @property
    def operand(self) -> NumberFormat:
        return self.left.operand

    def grown(self, growth: int) -> "Problem":
        return replace(self, rows=self.rows // self.growth * growth, growth=growth)

    def is_async(self, gpu: CudaSpec) -> bool:
        """Whether the steps fetch nothing from global memory into registers."""
        return (self.patch is not None or self.left.is_async(gpu)) and self.right.is_async(gpu)


@dataclass(frozen=True)
class Tiling:
    """A step covers `chunks` of depth, and `stages` steps have room in shared memory at once.

    `splits` blocks share each tile's depth. If it `uses_tma`, that copies the right tiles, and the
    left ones too if they are of a plain matrix.
    """

    problem: Problem
    instruction: GpuInstruction
    shape: BlockShape
    chunks: int
    stages: int = 2
    splits: int = 1
    uses_tma: bool = False

    @property
    def name(self) -> str:
        shape, is_plain = (
            self.shape,
            not self.instruction.is_for_warpgroups and not self.is_compensated,
        )
        return (
            (
                f"{shape.rows}x{shape.columns}x{self.depth} warps {shape.warps_down}x"
                f"{shape.warps_across} stages {self.stages} splits {self.splits}"
            )
            + ("" if is_plain else f" {self.instruction.name}")
            + (" tma" if self.uses_tma else "")
        )

    @property
    def is_compensated(self) -> bool:
        """Whether float32 takes two products on tensor cores. See compensation.h."""
        return self.instruction.operand != self.problem.operand

    @property
    def arithmetic(self) -> str:
        """A `Precision` of the device's headers."""
        if self.problem.left.has_bytes:
            return self.problem.left.dtype
        return "compensated" if self.is_compensated else self.problem.operand.name

    @property
    def correction_slots(self) -> int:
        """`wgmma` takes the right tile's corrections from shared memory, as it does the tile."""
        return (
            min(self.slots, 2) if self.is_compensated and self.instruction.is_for_warpgroups else 0
        )

    @property
    def reads_left_in_place(self) -> bool:
        """tf32 operands are rounded in registers first, and a halo is not laid out as a tile."""
        is_narrow = self.problem.operand.bytes < TF32.bytes
        return self.instruction.is_for_warpgroups and is_narrow and self.left_rows > 0

    @property
    def lag(self) -> int:
        """How many steps' products may still be running when the next step begins."""
        return int(self.reads_left_in_place and self.stages >= STAGES_TO_LAG)

    @property
    def depth(self) -> int:
        return self.chunks * chunk_length(self.problem.operand)

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.depth, self.depth)

    @cached_property
    def patch(self) -> Patch | None:
        if self.problem.patch is None:
            return None
        kind, shape = self.problem.patch
        return kind.under(shape, self.problem.operand, self.shape.rows)

    @property
    def left_rows(self) -> int:
        """Of a step's left tile. A halo needs none."""
        return 0 if isinstance(self.patch, Halo) else self.shape.rows

    @cached_property
    def tiles(self) -> int:
        problem, shape, patch = self.problem, self.shape, self.patch
        down = patch.hinted_count * problem.growth if patch else ceil_div(problem.rows, shape.rows)
        return problem.count * down * ceil_div(problem.columns, shape.columns)

    def splits_for(self, tiles: Count) -> Count:
        """A run with more tiles than planned has less need of splits, and less room for them."""
        return larger(smaller(self.tiles * self.splits // larger(tiles, 1), self.splits), 1)

    @property
    def padding(self) -> float:
        """The arithmetic that is done, over that which is needed."""
        problem, shape = self.problem, self.shape
        done = self.tiles * shape.rows * shape.columns * self.steps * self.depth
        return done / (problem.count * problem.rows * problem.columns * problem.depth)

    @property
    def slots(self) -> int:
        """A depth that only the run fixes may take any number of steps."""
        return min(self.stages, self.steps) if self.problem.has_fixed_depth else self.stages

    @property
    def step_bytes(self) -> int:
        return (self.left_rows + self.shape.columns) * self.chunks * CHUNK_BYTES

    @property
    def tile_bytes(self) -> int:
        corrections = self.correction_slots * self.shape.columns * self.chunks * CHUNK_BYTES
        return self.slots * self.step_bytes + corrections

    @cached_property
    def joined_fragments(self) -> int:
        """Across how many fragments a thread has neighbouring columns, to store them itself.

        With 0, the sums pass through shared memory instead.
        """
        epilogue = self.problem.epilogue
        most = min(CHUNK_BYTES // epilogue.result_bytes // 2, MAX_JOINED_FRAGMENTS)
        joined = math.gcd(self.shape.across, most)
        fills_sectors = min(2 * joined, epilogue.run) * epilogue.result_bytes >= 8
        is_suited = epilogue.run and (
            fills_sectors or (self.shape.across == 1 < epilogue.result_bytes)
        )
        # TMA copies a tile's rows in their own order, so it cannot deal the columns out.
        return joined if is_suited and not self.uses_tma else 0

    def operand_registers(self, position: int) -> int:
        """To hold all that a thread needs of one of the epilogue's operands."""
        size, varies = self.problem.epilogue.operands[position]
        return ceil_div((self.shape.sums if varies else 2 * self.shape.across) * size, 4)

    @cached_property
    def early_operands(self) -> tuple[int, ...]:
        """Those that a thread fetches before the product, which then hides their latency."""
        operands, early, room = self.problem.epilogue.operands, [], OPERAND_REGISTERS
        # One that is the same in each row is more likely to be in a cache.
        for position in sorted(range(len(operands)), key=lambda i: not operands[i][1]):
            needed = self.operand_registers(position)
            if self.joined_fragments and needed <= (room if operands[position][1] else room // 2):
                early.append(position)
                room -= needed
        return tuple(early)

    @property
    def shared_bytes(self) -> int:
        staging = 0 if self.joined_fragments else self.shape.result_bytes
        barriers = 2 * self.slots * BARRIER_BYTES if self.uses_tma else 0
        return max(self.tile_bytes + (self.patch.size if self.patch else 0), staging) + barriers

    @property
    def turns(self) -> tuple[int, int]:
        """How many chunks of the left and the right tile each thread copies."""
        shape = self.shape
        left, right = (
            ceil_div(n * self.chunks, shape.threads) for n in (self.left_rows, shape.columns)
        )
        return left, right

    def registers(self, gpu: CudaSpec) -> int:
        problem, shape, (left, right) = self.problem, self.shape, self.turns
        if self.instruction == FMA:
            factors = 8 * shape.down + 8
        elif not self.instruction.is_for_warpgroups:
            factors = 4 * shape.down + 2 * shape.across
        else:
            factors = 0 if self.reads_left_in_place else 2 * self.chunks
        held = left * (problem.left.registers_per_chunk(gpu) + 2)
        held += right * problem.right.registers_per_chunk(gpu)
        held += sum(map(self.operand_registers, self.early_operands))
        held += SLOW_EPILOGUE_REGISTERS if problem.epilogue.is_slow else 0
        products = 2 if self.is_compensated else 1
        return (shape.sums + factors) * products + held + ADDRESS_REGISTERS

    @property
    def _margin(self) -> int:
        """`wgmma` gives the compiler no loads to move forward, so its count is nearly exact."""
        return 8 if self.instruction.is_for_warpgroups else REGISTER_MARGIN

    def assured_blocks(self, gpu: CudaSpec) -> int:
        room = gpu.resident_blocks(self.shape.threads, 1, self.shared_bytes)
        return min(room, assured_blocks(gpu, self.shape.threads, self.registers(gpu), self._margin))

    def fits(self, gpu: CudaSpec) -> bool:
        return (
            self.registers(gpu) + self._margin <= MAX_REGISTERS
            and self.shared_bytes <= gpu.dynamic_shared_bytes
        )
