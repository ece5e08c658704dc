"""The kernel of a matmul with packed weights: streamed past few rows, or staged for many."""

from targets.cpu.kernels.blocks.layer import Layer
from targets.cpu.kernels.blocks.plans import FEW_ROWS, BlockPlan
from targets.cpu.kernels.blocks.staging import stage
from targets.cpu.kernels.blocks.streaming import stream
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvTask
from targets.tir.kernels import Kernel
from targets.tir.loops import ConvBuffers, conv_function, either, when


def block_kernel(task: ConvTask, plan: BlockPlan, cpu: CpuSpec) -> Kernel:
    def emit(buffers: ConvBuffers) -> None:
        layer, few, many = Layer(task, buffers, cpu), plan.streaming, plan.staging
        if few and many:
            with when(layer.rows > 0):
                either(
                    layer.rows <= FEW_ROWS, lambda: stream(layer, few), lambda: stage(layer, many)
                )
        elif few:
            stream(layer, few)
        elif many:
            stage(layer, many)

    function = conv_function(task, task.layout.words, emit)
    return Kernel("block_matmul", function, lambda weights: weights.words)
