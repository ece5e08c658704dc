"""Take an int8 layer's zero point out of its sums, so that the bytes are multiplied as stored.

    sum((source - zero) * weights) = sum(source * weights) - zero * sum(weights)

The last term is an offset for each filter, which stands before the packed weights. It counts every
tap, so the padding must hold the zero point.
"""

from dataclasses import replace

import numpy as np
from tvm.tirx.script import builder as T

from targets.ir.conv_task import ConvTask, KernelOperand, epilogue_operand, epilogue_sum
from targets.ir.expressions import Buffer
from targets.ir.formula_task import Parameter
from targets.ir.terms import Op, binary
from targets.ir.traversal import substituted
from targets.ir.views import CHANNEL, View

OFFSET = "int32"


def padding_byte(task: ConvTask) -> int:
    """What a missing element of the source is read as. Beyond the depth, any byte would do."""
    return task.source_zero % 256 if any(w.is_padded for w in task.shape.windows) else 0


def offsets_of(matrix: np.ndarray, zero: int) -> np.ndarray:
    """For weights whose last axis is the depth. They wrap around as the sums do."""
    return (matrix.sum(-1, dtype=np.int64) * -zero).astype(OFFSET)


def with_offsets(task: ConvTask) -> ConvTask:
    """The task with one more operand, which its epilogue first adds to the sums."""
    if not task.source_zero:
        return task
    filters, sums = (task.shape.filters,), epilogue_sum(OFFSET)
    offsets = KernelOperand(Parameter(OFFSET, filters), View.of([CHANNEL], filters).placement([1]))
    moved = binary(Op.ADD, sums, epilogue_operand(OFFSET, len(task.operands)))
    epilogue = substituted(task.epilogue, {sums: moved})
    return replace(task, epilogue=epilogue, operands=(*task.operands, offsets))


def offset_buffers(task: ConvTask, weights: Buffer) -> list[Buffer]:
    """The buffer of the operand that `with_offsets` adds, if it adds one."""
    if not task.source_zero:
        return []
    return [T.decl_buffer((task.shape.filters,), OFFSET, data=weights.data)]
