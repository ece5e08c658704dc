"""Matmuls of two computed matrices. One factor is packed, a panel at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from targets.cpu.instructions import instruction_for
from targets.cpu.primitives.evaluation import VectorEvaluator
from targets.cpu.primitives.jobs import jobs
from targets.cpu.primitives.microkernel import (
    RegisterTile,
    ranked_tiles,
)
from targets.cpu.primitives.panels import Block, Panels, loop_extents, planned
from targets.cpu.spec import CpuSpec
from targets.ir.dtypes import INT16
from targets.ir.expressions import Buffer, in_kernel
from targets.ir.indexing import volume
from targets.ir.matmul_tasks import MatmulTask
from targets.ir.rounding import ceil_div
from targets.tir.kernels import Kernel
from targets.tir.loops import kernel_function, let, positions, unravel_index
from targets.tir.scalars import smaller

# Register tiles of rows in one job of a product. Each job packs its own panel.
BLOCKS_IN_A_JOB = 32


@dataclass(frozen=True)
class MatmulPlan:
    """One job computes `blocks` register tiles of rows."""

    tile: RegisterTile
    blocks: int

    def __str__(self) -> str:
        return f"product {self.tile} blocks={self.blocks}"


def matmul_plans(task: MatmulTask, cpu: CpuSpec) -> Iterator[MatmulPlan]:
    """The rule's plan, and then its neighbours. Some may be equal."""
    tiles = ranked_tiles(
        cpu, instruction_for(task.types, cpu), planned(task.rows), planned(task.columns)
    )
    for blocks, tried in ((BLOCKS_IN_A_JOB, tiles), (128, tiles[:4]), (8, tiles[:4])):
        for tile in tried:
            most = ceil_div(task.rows, tile.rows) if isinstance(task.rows, int) else blocks
            yield MatmulPlan(tile, max(1, min(blocks, most)))


def matmul_kernel(task: MatmulTask, plan: MatmulPlan, cpu: CpuSpec) -> Kernel:
    panels = Panels(plan.tile, instruction := instruction_for(task.types, cpu))
    rows, depth, columns = loop_extents(task, task.rows, task.depth, task.columns)
    height = plan.blocks * panels.tile.rows
    down, across = ceil_div(rows, height), ceil_div(columns, panels.width)
    scales = []
    if task.scale != 1:
        scales = [panels.vectors.constant(task.scale, instruction.accumulator)] * plan.tile.vectors

    def emit(buffers: list[Buffer]) -> None:
        with jobs(in_kernel(volume(task.batch)) * down * across) as job:
            panel, chunk, item = unravel_index(job, across, down)
            evaluator = VectorEvaluator(buffers, cpu.lanes).at(positions(item, task.batch))
            top, left = let(chunk * height), let(panel * panels.width)
            count, width = (
                let(smaller(rows - top, height)),
                let(smaller(columns - left, panels.width)),
            )
            sums = panels.new(smaller(rows, height))
            a, b = Block.of(task.left, evaluator, top), Block.of(task.right, evaluator, 0, left)
            if instruction.operand == INT16:
                a, packed, steps = a.as_pairs(), panels.of_pairs(b, depth, width), depth // 2
            else:
                packed, steps = panels.new(depth), depth
                panels.copy(b, packed, steps, width, fills=True)
                packed = panels.as_factor(packed, steps)
            panels.multiply(a, count, steps, packed, sums, scales=scales)
            panels.copy(
                sums, Block.of(task.result, evaluator, top, left), count, width, fills=False
            )

    return Kernel("matmul", kernel_function(task, emit))
