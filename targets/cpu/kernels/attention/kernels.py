"""Which of the three ways an attention takes."""

from dataclasses import replace

from targets.cpu.kernels.attention.few_queries import FewQueries
from targets.cpu.kernels.attention.many_queries import ManyQueries, takes_keys_in_blocks
from targets.cpu.kernels.attention.plans import AttentionPlan, plan_over_a_cache
from targets.cpu.kernels.attention.whole_rows import whole_rows_kernel
from targets.cpu.spec import CpuSpec
from targets.ir.dtypes import FP32
from targets.ir.expressions import Buffer, in_kernel
from targets.ir.indexing import size_hint
from targets.ir.matmul_tasks import AttentionTask
from targets.tir.kernels import Kernel
from targets.tir.loops import either, kernel_function

# With more keys than this, a panel's scores leave the first-level cache.
MOST_KEYS_IN_WHOLE_ROWS = 256


def attention_kernel(task: AttentionTask, plan: AttentionPlan, cpu: CpuSpec) -> Kernel:
    if size_hint(task.key.extent) <= MOST_KEYS_IN_WHOLE_ROWS or not takes_keys_in_blocks(task):
        return whole_rows_kernel(task, plan, cpu)
    function = kernel_function(task, lambda buffers: ManyQueries(task, plan, cpu, buffers).emit())
    return Kernel("attention", function)


def cached_attention_kernel(task: AttentionTask, cpu: CpuSpec) -> Kernel:
    """Each run chooses by its number of queries."""
    plan = plan_over_a_cache(cpu)
    # Each panel would have to put the cache in pairs of bfloat16 again.
    task = replace(task, types=replace(task.types, operand=FP32))
    # A panel is the quicker way once the rows fill two thirds of its lanes.
    most = max(plan.tile.vectors * cpu.lanes * 2 // 3 // task.group_size, 1)

    def emit(buffers: list[Buffer]) -> None:
        few, many = FewQueries(task, cpu, buffers), ManyQueries(task, plan, cpu, buffers)
        either(in_kernel(task.query.extent) <= most, few.emit, many.emit)

    return Kernel("cached_attention", kernel_function(task, emit))
