"""One candidate for one task as a model of its own, built in the same way as any other."""

import dataclasses
import functools
import math
from pathlib import Path
from statistics import NormalDist

import numpy as np
import tvm
from tvm import relax, tirx

from targets.backend import backend_for
from targets.build import run_passes
from targets.graph.declines import Declines
from targets.graph.provenance import Origins
from targets.graph.symbols import Symbols
from targets.ir.blocks.format import BlockLayout
from targets.ir.blocks.weights import BlockWeights, Parts
from targets.ir.conv_task import LARGEST_PAIR, ConvTask
from targets.ir.dtypes import BF16, INT8
from targets.ir.expressions import Expr
from targets.ir.formula_task import FormulaTask, Parameter
from targets.ir.indexing import size_hint
from targets.ir.matmul_tasks import Matrix
from targets.ir.tasks import Task
from targets.ir.terms import Load, Size, dtype_of
from targets.ir.traversal import find_all
from targets.link.built import Built
from targets.options import BuildOptions
from targets.passes.compilation import Compilation
from targets.passes.finishing import legalize
from targets.plan.kernel_calls import Calls, Kernels
from targets.tir.kernels import Kernel
from targets.tuning.messages import Repeats, TrialInput


class _HintedSizes(Symbols):
    """The kernel stays as dynamic as it is in a model, and is called at its size hints."""

    def in_relax(self, size: Size) -> Expr:
        return tirx.const(size_hint(size), "int64")


def build_trial(
    task: Task, candidate: str, options: BuildOptions, repeats: Repeats, folder: Path
) -> Built:
    """Its inputs are the task's parameters. It writes into the last, and returns it.

    Each call has its own copy of the weights, as the layers of a model have.
    """
    backend = backend_for(options)
    kernel = next(c for c in backend.kernels.candidates(task) if c.name == candidate)
    weights = _weights(task)

    def packed_once() -> Kernel:
        built = kernel.build()
        if (pack := built.pack) is None or weights is None:
            return built
        packed = pack(weights)
        return dataclasses.replace(built, pack=lambda _: packed)

    chosen = dataclasses.replace(kernel, build=packed_once)
    library = dataclasses.replace(
        backend.kernels,
        candidates=lambda asked: [chosen] if asked == task else backend.kernels.candidates(asked),
    )
    count = repeats.calls
    if weights is not None:
        count = max(1, min(count, repeats.weight_bytes // max(weights.nbytes, 1)))

    *inputs, result = parameters = [
        relax.Var(f"input{i}", relax.TensorType(each.shape, each.dtype))
        for i, each in enumerate(trial_inputs(task))
    ]
    name = tvm.ir.make_node("ir.DictAttrs", global_symbol="main")
    module = tvm.IRModule({"main": relax.Function(parameters, result, result.ty, attrs=name)})
    origins: Origins = {}
    kernels = Kernels(module, library, _HintedSizes(module, (), ()))
    calls = Calls(kernels, origins, Declines())
    for _ in range(count):
        result = calls.call(task, inputs, [], result, weights)
    calls.bind(output := relax.Var("output", result.ty), result)
    body = kernels.builder.normalize(relax.SeqExpr([relax.DataflowBlock(calls.bindings)], output))
    main = relax.Function(parameters, body, output.ty, attrs=name)
    kernels.builder.update_func(module.get_global_var("main"), main)
    state = Compilation(kernels.builder.get(), origins, options, backend, folder)
    state.tasks = kernels.tasks
    return run_passes(state, first=legalize)


def trial_inputs(task: Task) -> tuple[TrialInput, ...]:
    addresses = [load.address for load in find_all(Load, task)]
    addresses += [part.start for part in vars(task).values() if isinstance(part, Matrix)]
    indices = {load.parameter for load in find_all(Load, *addresses)}
    whole_numbers = {load.parameter for load in find_all(Load, task) if load.dtype == BF16.dtype}
    if isinstance(task, FormulaTask) and dtype_of(task.stages[0].value) == BF16.dtype:
        whole_numbers.add(len(task.parameters) - 1)

    def described(position: int, parameter: Parameter) -> TrialInput:
        shape = tuple(map(size_hint, parameter.shape))
        is_bfloat16 = parameter.dtype == BF16.dtype and position not in whole_numbers
        return TrialInput(parameter.dtype, shape, position in indices, is_bfloat16)

    return tuple(described(*pair) for pair in enumerate(task.parameters))


@functools.lru_cache(maxsize=1)
def _weights(task: Task) -> np.ndarray | BlockWeights | None:
    """The same in every process, and scaled so that the sums stay near 1."""
    if not isinstance(task, ConvTask):
        return None
    if task.blocks:
        return _weights_in_blocks(task.layout)
    shape = task.shape
    taps = [window.taps for window in shape.windows][shape.is_flat :]
    random, sizes = np.random.default_rng(0), (shape.filters, shape.group_channels, *taps)
    if task.types.operand == INT8:
        # A quarter of the most wide pairs that the task allows, half of them of each sign.
        spread = LARGEST_PAIR / math.sqrt(2) / -NormalDist().inv_cdf(task.wide_pairs / 8)
        return (random.standard_normal(sizes, np.float32) * spread).clip(-128, 127).astype(np.int8)
    values = random.random(sizes, np.float32)
    values -= 0.5
    values *= 4 / math.sqrt(shape.group_channels * shape.taps)
    return values


def _weights_in_blocks(layout: BlockLayout) -> BlockWeights:
    random, kind, each = np.random.default_rng(0), layout.format, (layout.filters, layout.blocks)
    codes = random.integers(0, 256, (layout.filters, 4 * layout.lines), np.uint8)
    scales = random.uniform(1, 3, each) / (kind.middle * math.sqrt(layout.depth))
    return BlockWeights.arranged(layout, Parts(codes, scales, np.full(each, kind.middle)))
