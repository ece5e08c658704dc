"""What every target's kernels read off an attention over a cache."""

from targets.ir.expressions import Expr
from targets.ir.matmul_tasks import AttentionTask
from targets.tir.evaluation import Evaluator, as_index
from targets.tir.loops import let


def key_range(task: AttentionTask, evaluator: Evaluator) -> tuple[Expr, Expr]:
    """The first key that the evaluator's query sees, and the end of its keys."""
    ends = (task.visible.first, task.visible.end) if task.visible else (0, task.key.extent)
    return let(evaluator.value(ends[0])), let(evaluator.value(ends[1]))


def in_group(task: AttentionTask, evaluator: Evaluator, member: Expr) -> Evaluator:
    """An evaluator for one of the heads that share their keys."""
    return evaluator.at({task.group: as_index(member)} if task.group else {})
