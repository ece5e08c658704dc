"""The ways to build each kind of task on a CPU. Each family lists its plans beside its kernel."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar, assert_never

from targets.cpu.kernels.attention.kernels import attention_kernel, cached_attention_kernel
from targets.cpu.kernels.attention.plans import attention_plans
from targets.cpu.kernels.blocks.kernel import block_kernel
from targets.cpu.kernels.blocks.plans import block_plans
from targets.cpu.kernels.depthwise import depthwise_kernel, depthwise_plans, is_depthwise
from targets.cpu.kernels.direct import direct_kernel
from targets.cpu.kernels.direct_plans import direct_plans
from targets.cpu.kernels.formulas import formula_kernel, formula_plans
from targets.cpu.kernels.int8 import depthwise as int8_depthwise
from targets.cpu.kernels.int8 import plans as int8_plans
from targets.cpu.kernels.int8.dense import dense_kernel
from targets.cpu.kernels.int8.winograd import winograd_kernel as int8_winograd_kernel
from targets.cpu.kernels.matmul import matmul_kernel, matmul_plans
from targets.cpu.kernels.winograd import winograd_kernel
from targets.cpu.kernels.winograd_plans import (
    least_cycles,
    prefers_winograd,
    suits_winograd,
    winograd_plans,
)
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import ConvShape, ConvTask
from targets.ir.dtypes import BF16, FP32, INT8
from targets.ir.formula_task import FormulaTask
from targets.ir.matmul_tasks import AttentionTask, MatmulTask
from targets.ir.tasks import Task
from targets.tir.kernels import Candidate, Kernel

Plan = TypeVar("Plan")
# Of the family that the rule prefers, this many come before the other family's best.
_HEAD_START = 4
# Of the other family, no more than this many are tried.
_FROM_THE_OTHER_FAMILY = 8


def candidates(task: Task, cpu: CpuSpec, allows_winograd: bool) -> Iterator[Candidate]:
    """The rule's choice comes first, and the others are worked out only if they are asked for."""
    if isinstance(task, FormulaTask):
        return _named(formula_plans(task, cpu), lambda plan: formula_kernel(task, plan))
    if isinstance(task, MatmulTask):
        return _named(matmul_plans(task, cpu), lambda plan: matmul_kernel(task, plan, cpu))
    if isinstance(task, AttentionTask) and task.visible:
        return iter([Candidate("cached attention", lambda: cached_attention_kernel(task, cpu))])
    if isinstance(task, AttentionTask):
        return _named(attention_plans(task, cpu), lambda plan: attention_kernel(task, plan, cpu))
    if not isinstance(task, ConvTask):
        assert_never(task)
    if task.blocks:
        return _named(block_plans(task, cpu), lambda plan: block_kernel(task, plan, cpu))
    if task.types.operand == INT8:
        return _for_int8(task, cpu)
    if is_depthwise(task.shape):
        return _named(depthwise_plans(task.shape, cpu), lambda plan: depthwise_kernel(task, plan))
    return _for_convolution(task, cpu, allows_winograd)


def unranked_candidates(task: Task, cpu: CpuSpec) -> Iterator[Candidate]:
    """A layer of floats with each packing of its weights, one of which another layer may share."""
    if (
        not isinstance(task, ConvTask)
        or task.blocks
        or task.types.operand == INT8
        or is_depthwise(task.shape)
    ):
        return iter(())
    plans = direct_plans(task, cpu, each_width=True)
    return _named(plans, lambda plan: direct_kernel(task, plan, cpu))


def _for_convolution(task: ConvTask, cpu: CpuSpec, allows_winograd: bool) -> Iterator[Candidate]:
    shape, operand = task.shape, task.types.operand
    direct = _named(direct_plans(task, cpu), lambda plan: direct_kernel(task, plan, cpu))
    if not (allows_winograd and suits_winograd(shape, cpu, operand)):
        return direct
    winograd = _named(winograd_plans(task, cpu), lambda plan: winograd_kernel(task, plan, cpu))
    return _mixed(direct, winograd, prefers_winograd(shape, cpu, operand))


def _for_int8(task: ConvTask, cpu: CpuSpec) -> Iterator[Candidate]:
    """Winograd's algorithm is exact in integers, so there is no reason to turn it off."""
    if is_depthwise(task.shape):
        plans = int8_depthwise.strip_plans(task.shape, cpu)
        return _named(plans, lambda plan: int8_depthwise.depthwise_kernel(task, plan, cpu))
    direct = _named(int8_plans.dense_plans(task, cpu), lambda plan: dense_kernel(task, plan, cpu))
    if not int8_plans.suits_winograd(task.shape):
        return direct
    winograd = _named(
        int8_plans.winograd_plans(task, cpu), lambda plan: int8_winograd_kernel(task, plan, cpu)
    )
    return _mixed(direct, winograd, int8_plans.prefers_winograd(task, cpu))


def _mixed(
    direct: Iterator[Candidate], winograd: Iterator[Candidate], starts_with_winograd: bool
) -> Iterator[Candidate]:
    preferred, other = (winograd, direct) if starts_with_winograd else (direct, winograd)
    other = itertools.islice(other, _FROM_THE_OTHER_FAMILY)
    return itertools.chain(
        itertools.islice(preferred, _HEAD_START), itertools.islice(other, 1), preferred, other
    )


def gains_from_bf16(shape: ConvShape | None, cpu: CpuSpec, allows_winograd: bool) -> bool:
    """Winograd's larger tiles need float32, and may still be the quicker way."""
    if shape is None:
        return False
    if is_depthwise(shape):
        return True
    # Channels go in pairs, and only a dense layer's can be filled up.
    if shape.group_channels == 1 or (shape.groups > 1 and shape.group_channels % 2):
        return False
    if not (allows_winograd and suits_winograd(shape, cpu, FP32)):
        return True
    return least_cycles(shape, cpu, BF16) <= least_cycles(shape, cpu, FP32)


def _named(plans: Iterable[Plan], build: Callable[[Plan], Kernel]) -> Iterator[Candidate]:
    seen: set[str] = set()
    for plan in plans:
        if (name := str(plan)) not in seen:
            seen.add(name)
            yield Candidate(name, functools.partial(build, plan))
