"""Which family of kernels a task gets, and which others are worth measuring."""

from collections.abc import Iterator

from targets.convolution import ConvTask
from targets.cuda.by_tvm import tvm_candidates
from targets.cuda.depthwise import depthwise_candidates
from targets.cuda.direct import direct_candidates
from targets.cuda.few_rows import few_rows_candidates, has_few_rows
from targets.cuda.formulas import formula_candidates
from targets.cuda.matrix.attention import attention_candidates
from targets.cuda.matrix.convolution import implicit_candidates
from targets.cuda.matrix.product import product_candidates
from targets.cuda.spec import CudaSpec
from targets.kernel_calls import Task
from targets.loops import Candidate
from targets.matrix_tasks import AttentionTask, ProductTask
from targets.stages import FormulaTask
from targets.terms import nominal

# From this many pixels for each multiprocessor on, direct convolution has threads enough.
PIXELS_FOR_DIRECT = 64


def candidates(task: Task, gpu: CudaSpec) -> Iterator[Candidate]:
    """The rule's choice comes first. The others are only worked out if they are asked for."""
    if isinstance(task, FormulaTask):
        yield from formula_candidates(task, gpu)
    elif isinstance(task, AttentionTask):
        yield from attention_candidates(task, gpu)
    elif isinstance(task, ProductTask):
        yield from product_candidates(task, gpu)
        yield from tvm_candidates(task)
    else:
        yield from _convolutions(task, gpu)
        yield from tvm_candidates(task)


def _convolutions(task: ConvTask, gpu: CudaSpec) -> Iterator[Candidate]:
    shape = task.shape
    if found := list(depthwise_candidates(task, gpu)):
        yield from found
        return
    if has_few_rows(shape):
        yield from few_rows_candidates(task)
    families = [implicit_candidates(task, gpu), direct_candidates(task, gpu)]
    # It reads each input once for all the taps, which counts when no tensor core sets the pace.
    if nominal(shape.pixels) >= PIXELS_FOR_DIRECT * gpu.multiprocessors:
        families.reverse()
    for family in families:
        yield from family
