"""Attention over a cache: one of two kernels, by the number of queries in each run."""

import functools
from collections.abc import Iterator

from targets.cuda.kernels.attention.few_queries import Teams
from targets.cuda.kernels.attention.kernel import emit_tiled, require_32_bit_sequences
from targets.cuda.kernels.attention.tiling import ranked_attention_tilings
from targets.cuda.primitives.launch import ONE_LAUNCH
from targets.cuda.spec import CudaSpec
from targets.ir.expressions import Buffer, in_kernel
from targets.ir.matmul_tasks import AttentionTask
from targets.tir.kernels import Candidate, Kernel
from targets.tir.loops import either, kernel_function

# Each of up to this many queries reads the keys for itself. They would fill half of a fragment.
MOST_FEW_QUERIES = 8


def cached_attention_candidates(task: AttentionTask, gpu: CudaSpec) -> Iterator[Candidate]:
    """There is only one, since a trial cannot know how full a run's cache will be."""
    if (teams := Teams(task, gpu)).fits:
        yield Candidate("cached attention", functools.partial(_kernel, teams))


def _kernel(teams: Teams) -> Kernel:
    task, gpu = teams.task, teams.gpu
    tilings = ranked_attention_tilings(task, gpu)
    is_few = not tilings or in_kernel(task.query.extent) <= MOST_FEW_QUERIES
    scratch = None if is_few is False else teams.scratch

    def emit(buffers: list[Buffer]) -> None:
        require_32_bit_sequences(task)
        either(
            is_few, lambda: teams.emit_launch(buffers), lambda: emit_tiled(tilings[0], gpu, buffers)
        )

    function = kernel_function(task, emit, extra=[scratch.parameter] if scratch else ())
    return Kernel("cached_attention", function.with_attr(ONE_LAUNCH, True), scratch=scratch)
