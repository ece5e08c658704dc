"""The tiles of an attention, and the estimate that ranks them."""

import itertools
from dataclasses import dataclass, replace

from targets.cuda.instructions import FRAGMENT
from targets.cuda.kernels.attention.score_terms import masks_in
from targets.cuda.kernels.attention.summary import can_skip
from targets.cuda.kernels.matmul import feed_of
from targets.cuda.primitives.addressing import CHUNK_BYTES
from targets.cuda.primitives.launch import MAX_REGISTERS, REGISTER_MARGIN
from targets.cuda.spec import CudaSpec
from targets.cuda.tiling.estimate import PADDING_WEIGHT, SCHEDULERS
from targets.cuda.tiling.feeds import Feed, chunk_length
from targets.cuda.tiling.gemm import ADDRESS_REGISTERS, BlockShape
from targets.ir.dtypes import FP32
from targets.ir.indexing import iterations, size_hint, volume
from targets.ir.matmul_tasks import AttentionTask
from targets.ir.rounding import ceil_div, round_up
from targets.ir.terms import Axis, Term

STAGES = 2
# For the warps of a block to exchange a few numbers.
SPARE_BYTES = 64
# A dynamic attention also gets the best tiling for this many times its usual batch.
LARGE_GROWTH = 32
# A warp's fragments of 16 queries, and a block's warps. Taller blocks would skip too little.
_BLOCKS = ((1, 4), (1, 8), (2, 4), (2, 2), (1, 2), (1, 1))
# Over a cache, tiles serve only prompts, whatever sizes the build is planned for.
SHORT_PROMPT = 64


def planned_length(task: AttentionTask, sequence: Axis) -> int:
    return size_hint(sequence.extent, least=SHORT_PROMPT if task.visible else 1)


@dataclass(frozen=True)
class AttentionTiling:
    """A block takes `keys` keys at each step. Each of its `warps` has `down` times 16 queries.

    `parts` blocks share the columns of the values, and each computes the scores for itself.
    """

    task: AttentionTask
    down: int
    warps: int
    keys: int
    skips: bool
    parts: int = 1

    @property
    def name(self) -> str:
        name = f"{self.shape.rows} queries {self.keys} keys"
        return name if self.down == 1 else f"{name} {self.warps} warps"

    @property
    def shape(self) -> BlockShape:
        """Of the result."""
        across = round_up(ceil_div(self.task.width, self.parts), 16) // FRAGMENT.columns
        return BlockShape(self.down, across, self.warps, 1)

    @property
    def fragments(self) -> int:
        """Across a step's scores."""
        return self.keys // FRAGMENT.columns

    @property
    def scores(self) -> int:
        """Of one thread, in one step."""
        return 4 * self.down * self.fragments

    @property
    def chunks(self) -> tuple[int, int]:
        """In a row of queries or keys, and in one of values."""
        length = chunk_length(self.task.types.operand)
        return round_up(ceil_div(self.task.depth, length), 2), self.shape.columns // length

    @property
    def feeds(self) -> tuple[Feed, Feed, Feed]:
        task = self.task
        return (
            feed_of(task, task.queries, task.depth),
            feed_of(task, task.keys.transposed, task.depth),
            feed_of(task, task.values, task.width),
        )

    def is_compensated(self, gpu: CudaSpec) -> bool:
        return self.task.types.operand == FP32 and gpu.gains_from_compensation

    @property
    def tile_bytes(self) -> int:
        depth, width = self.chunks
        return (self.shape.rows * depth + STAGES * self.keys * (depth + width)) * CHUNK_BYTES

    @property
    def staged_masks(self) -> list[Term]:
        """Those that pass through shared memory. With a summary, few tiles read their masks."""
        return [] if self.skips else masks_in(self.task)

    @property
    def mask_pitch(self) -> int:
        return self.keys + 8

    def mask_rows(self, mask: Term) -> int:
        return self.shape.rows if self.task.query in mask.axes else 1

    @property
    def shared_bytes(self) -> int:
        masks = sum(4 * self.mask_rows(mask) * self.mask_pitch for mask in self.staged_masks)
        return max(self.tile_bytes + masks + SPARE_BYTES * self.skips, self.shape.result_bytes)

    def registers(self, gpu: CudaSpec) -> int:
        held = sum(
            ceil_div(self.keys * chunks, self.shape.threads) * (feed.registers_per_chunk(gpu) + 2)
            for feed, chunks in zip(self.feeds[1:], self.chunks, strict=True)
        )
        # Each weight of 32 bits is needed a second time, as a factor or as a correction.
        factors = self.scores if self.task.types.operand.bytes == 4 else self.keys // 2
        if self.is_compensated(gpu):  # A step's own sums, and the factors' corrections.
            factors += self.scores + 8 * self.down + self.shape.sums // 4
        held += self.scores // 2 if self.skips else 0  # The masks of a mixed tile, on their way.
        return self.shape.sums + self.scores + factors + held + ADDRESS_REGISTERS

    def fits(self, gpu: CudaSpec) -> bool:
        has_registers = self.registers(gpu) + REGISTER_MARGIN <= MAX_REGISTERS
        return has_registers and self.shared_bytes <= gpu.dynamic_shared_bytes

    def estimated_cost(self, gpu: CudaSpec, growth: int = 1) -> float:
        """In pairs of a query and a key, for `growth` times the usual batch."""
        task, rows, items = self.task, self.shape.rows, iterations(self.task.batch) * growth
        count = items * self.parts * ceil_div(planned_length(task, task.query), rows)
        blocks = ceil_div(count, gpu.multiprocessors)
        room = gpu.resident_blocks(self.shape.threads, self.registers(gpu), self.shared_bytes)
        steps = ceil_div(planned_length(task, task.key), self.keys)
        warps = min(blocks, room) * self.warps
        # Each scheduler needs a warp, and one warp's softmax hides behind another's matmuls.
        busy = min(warps / SCHEDULERS, 1) / (1 + 1 / max(warps, SCHEDULERS))
        pairs = planned_length(task, task.query) * planned_length(task, task.key)
        padded = count * rows * steps * self.keys / (items * pairs)
        # In queries: a block's copies, and each warp's own reading of the keys and values.
        overhead = FRAGMENT.rows + self.warps * (12 if self.is_compensated(gpu) else 6)
        cost = blocks * steps * (self.keys + 16) * (rows + overhead) / busy
        return cost * (1 + PADDING_WEIGHT * (padded - 1))


def all_attention_tilings(task: AttentionTask) -> list[AttentionTiling]:
    """Those in which one block has whole heads, whether or not they fit a GPU."""
    if not isinstance(task.depth, int) or not isinstance(task.width, int):
        return []
    queries, keys = (
        round_up(planned_length(task, a), FRAGMENT.rows) for a in (task.query, task.key)
    )
    skips = can_skip(task)
    return [
        AttentionTiling(task, down, warps, step, skips)
        for (down, warps), step in itertools.product(_BLOCKS, (64, 32, 16))
        if down * warps * FRAGMENT.rows < 2 * queries and step < 2 * keys
    ]


def ranked_attention_tilings(
    task: AttentionTask, gpu: CudaSpec, growth: int = 1
) -> list[AttentionTiling]:
    """None unless a head's sizes are fixed, and small enough for registers and shared memory."""
    whole = all_attention_tilings(task)
    halved = (replace(each, parts=2) for each in whole)
    fitting = [t for t in whole if t.fits(gpu)] or [t for t in halved if t.fits(gpu)]
    return sorted(fitting, key=lambda t: t.estimated_cost(gpu, growth))


def tiling_for_large_runs(usual: AttentionTiling, gpu: CudaSpec) -> AttentionTiling | None:
    """One with taller blocks, if a run may have far more queries than those planned for."""
    task = usual.task
    if isinstance(volume((*task.batch, task.query)), int):
        return None
    best = ranked_attention_tilings(task, gpu, LARGE_GROWTH)[0]
    return best if best.shape.rows > usual.shape.rows else None
