"""Which family of kernels a task gets, and which others are worth measuring."""

from collections.abc import Iterator
from typing import assert_never

from targets.cuda.kernels.attention.cached import cached_attention_candidates
from targets.cuda.kernels.attention.kernel import (
    attention_candidates,
    unranked_attention_candidates,
)
from targets.cuda.kernels.by_tvm import tvm_candidates
from targets.cuda.kernels.depthwise import depthwise_candidates
from targets.cuda.kernels.direct import direct_candidates
from targets.cuda.kernels.few_rows import few_rows_candidates, has_few_rows
from targets.cuda.kernels.formulas import formula_candidates
from targets.cuda.kernels.implicit_gemm import candidate_for, implicit_candidates, problems_of
from targets.cuda.kernels.matmul import matmul_candidate, matmul_candidates, matmul_problem
from targets.cuda.kernels.streamed_blocks import streamed_candidates
from targets.cuda.spec import CudaSpec
from targets.cuda.tiling.ranking import all_tilings, with_tma
from targets.ir.conv_task import ConvTask
from targets.ir.formula_task import FormulaTask
from targets.ir.indexing import size_hint
from targets.ir.matmul_tasks import AttentionTask, MatmulTask
from targets.ir.tasks import Task
from targets.tir.kernels import Candidate

# From this many pixels for each multiprocessor on, direct convolution has threads enough.
PIXELS_FOR_DIRECT = 64


def candidates(task: Task, gpu: CudaSpec) -> Iterator[Candidate]:
    """The rule's choice comes first. The others are only worked out if they are asked for."""
    if isinstance(task, FormulaTask):
        yield from formula_candidates(task, gpu)
    elif isinstance(task, AttentionTask) and task.visible:
        yield from cached_attention_candidates(task, gpu)
    elif isinstance(task, AttentionTask):
        yield from attention_candidates(task, gpu)
    elif isinstance(task, MatmulTask):
        yield from matmul_candidates(task, gpu)
        yield from tvm_candidates(task)
    elif isinstance(task, ConvTask):
        yield from _convolutions(task, gpu)
        yield from tvm_candidates(task)
    else:
        assert_never(task)


def unranked_candidates(task: Task, gpu: CudaSpec) -> Iterator[Candidate]:
    """Every tiling of a convolution, a matmul or an attention."""
    if isinstance(task, AttentionTask) and not task.visible:
        yield from unranked_attention_candidates(task, gpu)
    elif isinstance(task, ConvTask):
        for problem in problems_of(task, gpu):
            plain = list(all_tilings(problem, gpu))
            yield from (candidate_for(task, t, gpu) for t in (*plain, *with_tma(plain, gpu)))
    elif isinstance(task, MatmulTask):
        tilings = all_tilings(matmul_problem(task, gpu), gpu)
        yield from (matmul_candidate(task, each, gpu) for each in tilings)


def _convolutions(task: ConvTask, gpu: CudaSpec) -> Iterator[Candidate]:
    shape = task.shape
    if found := list(depthwise_candidates(task, gpu)):
        yield from found
        return
    if task.blocks:
        yield from streamed_candidates(task, gpu)
    elif has_few_rows(shape):
        yield from few_rows_candidates(task)
    families = [implicit_candidates(task, gpu), direct_candidates(task, gpu)]
    # It reads each input once for all the taps, which counts when no tensor core sets the pace.
    is_large = size_hint(shape.pixels) >= PIXELS_FOR_DIRECT * gpu.multiprocessors
    if is_large and (task.is_exact or not gpu.gains_from_compensation):
        families.reverse()
    for family in families:
        yield from family
