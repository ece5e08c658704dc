"""Attention over a cache: one of two kernels, by the number of queries in each run."""

from targets.cpu.kernels.attention.few_queries import FewQueries
from targets.cpu.kernels.attention.many_queries import ManyQueries, panel_tile
from targets.cpu.spec import CpuSpec
from targets.ir.expressions import Buffer, in_kernel
from targets.ir.matmul_tasks import AttentionTask
from targets.tir.kernels import Kernel
from targets.tir.loops import either, kernel_function


def cached_attention_kernel(task: AttentionTask, cpu: CpuSpec) -> Kernel:
    # A panel is the quicker way once the rows fill two thirds of its lanes.
    most = max(panel_tile(cpu).vectors * cpu.lanes * 2 // 3 // task.group_size, 1)

    def emit(buffers: list[Buffer]) -> None:
        few, many = FewQueries(task, cpu, buffers), ManyQueries(task, cpu, buffers)
        either(in_kernel(task.query.extent) <= most, few.emit, many.emit)

    return Kernel("cached_attention", kernel_function(task, emit))
