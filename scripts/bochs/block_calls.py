"""Calls of the kernels for packed weights, on whole numbers, so that their results are exact."""

import numpy as np
from tvm import tirx

from bochs.bare_machine import Call
from targets.cpu.kernels.blocks.kernel import block_kernel
from targets.cpu.kernels.blocks.plans import block_plans
from targets.cpu.spec import CpuSpec
from targets.ir.blocks.format import BlockFormat, BlockLayout
from targets.ir.blocks.weights import BlockWeights, Parts
from targets.ir.conv_task import NO_WINDOW, ConvShape, ConvTask, KernelOperand, epilogue_sum
from targets.ir.dtypes import FP32, TaskTypes
from targets.ir.formula_task import Parameter
from targets.ir.terms import Symbol
from targets.ir.views import BATCH, CHANNEL, View

LAYOUTS = (
    BlockLayout(BlockFormat(4, 32, "float16", may_round=True), 272, 96),
    BlockLayout(BlockFormat(4, 64, "float32", "uint8"), 48, 160),
    BlockLayout(BlockFormat(8, 64, "float16", "uint8", may_round=True), 48, 160),
    BlockLayout(BlockFormat(8, 32, "float16"), 16, 64),
    BlockLayout(BlockFormat(2, 16, "float16", may_round=True), 32, 48),
)
ROWS = 1, 2, 3, 11


def _task(layout: BlockLayout) -> ConvTask:
    rows = Symbol(0, 1)

    def matrix(width: int) -> KernelOperand:
        placement = View.of((BATCH, CHANNEL), (rows, width)).placement((width, 1))
        return KernelOperand(Parameter("float32", (rows, width)), placement)

    shape = ConvShape(rows, layout.depth, layout.filters, NO_WINDOW, NO_WINDOW, 1, NO_WINDOW)
    source, result = matrix(layout.depth), matrix(layout.filters)
    types = TaskTypes(FP32, "float32", "float32")
    return ConvTask(shape, source, epilogue_sum("float32"), (), result, types, blocks=layout.format)


def block_calls(cpu: CpuSpec) -> tuple[dict[str, tirx.PrimFunc], list[Call]]:
    random, functions, calls = np.random.default_rng(0), {}, []
    for number, layout in enumerate(LAYOUTS):
        task, name, each = _task(layout), f"blocks{number}", (layout.filters, layout.blocks)
        kernel = block_kernel(task, next(block_plans(task, cpu)), cpu)
        functions[name] = kernel.function.with_attr("global_symbol", name)
        codes = random.integers(0, 256, (layout.filters, 4 * layout.lines), np.uint8)
        codes[0] = 255
        zeros = random.integers(0, 2**layout.format.bits, each)
        weights = BlockWeights.arranged(layout, Parts(codes, random.choice([1, -2], each), zeros))
        for rows in ROWS:
            # With 127 in each block, rounding changes nothing.
            x = random.integers(-127, 128, (rows, layout.depth)).astype(np.float32)
            x[:, ::16], x[1::5] = 127, -127
            expected = x @ weights.dequantized()[..., 0].T + np.float32(0)
            calls.append(Call(name, [x, weights.words, np.ones_like(expected)], expected))
    return functions, calls
