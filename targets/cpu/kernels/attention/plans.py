"""The register tiles of an attention's panel of queries."""

from collections.abc import Iterator
from dataclasses import dataclass

from targets.cpu.instructions import instruction_for
from targets.cpu.primitives.microkernel import (
    RegisterTile,
    ranked_tiles,
)
from targets.cpu.primitives.panels import planned
from targets.cpu.spec import CpuSpec
from targets.ir.indexing import size_hint
from targets.ir.matmul_tasks import AttentionTask
from targets.ir.rounding import ceil_div

# Up to this many keys stay in cache wherever they lie, and copying them only costs time.
MOST_KEYS_LEFT_IN_PLACE = 256


@dataclass(frozen=True)
class AttentionPlan:
    """With `gathers`, each job first copies its head's values side by side."""

    tile: RegisterTile
    gathers: bool

    def __str__(self) -> str:
        return f"attention {self.tile}" + (" gathered" if self.gathers else "")


def attention_plans(task: AttentionTask, cpu: CpuSpec) -> Iterator[AttentionPlan]:
    """The rule's plan, and then its neighbours."""
    if task.query.extent == 1:  # It would use one lane. Formulas put the depth in the lanes.
        return
    keys = task.key.extent
    gathers = not isinstance(keys, int) or keys > MOST_KEYS_LEFT_IN_PLACE
    instruction = instruction_for(task.types, cpu)
    many, queries = planned(keys), planned(task.query.extent)
    depth, width = size_hint(task.depth), size_hint(task.width)

    def cost(tile: RegisterTile) -> float:
        """Its rows cover the keys in the first product, and a head's width in the second."""
        vectors = ceil_div(queries, instruction.columns)
        first, second = (tile.cost(instruction, rows, vectors) for rows in (many, width))
        return first * depth + second * many

    for tile in sorted(ranked_tiles(cpu, instruction, many, queries), key=cost):
        yield from (AttentionPlan(tile, gathers), AttentionPlan(tile, not gathers))


def plan_over_a_cache(cpu: CpuSpec) -> AttentionPlan:
    """The tile's rows divide the usual widths of a head."""
    tiles = RegisterTile(8, 3), RegisterTile(4, 3)
    return AttentionPlan(next(tile for tile in tiles if tile.fits(cpu)), gathers=True)
