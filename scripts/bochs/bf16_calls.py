"""Calls of the bfloat16 kernels, on whole numbers, whose sums are exact before they are stored."""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from bochs.bare_machine import Call
from targets.cpu.candidates import candidates
from targets.cpu.spec import CpuSpec
from targets.ir.conv_task import epilogue_sum
from targets.ir.dtypes import BF16, TaskTypes, stored_as
from tests.support import int8_layers as layers

# Each with the type of its source, and its kind of kernel.
_CASES = (
    (layers.PICTURE, "float32", "direct"),
    (layers.MATMUL, BF16.dtype, "direct"),
    (layers.STRIDED, BF16.dtype, "direct"),
    (layers.DEPTHWISE, BF16.dtype, "depthwise"),
    (layers.SQUARES, BF16.dtype, "direct"),
    (layers.SQUARES, BF16.dtype, "winograd"),
)


def bf16_calls(cpu: CpuSpec) -> tuple[dict[str, tirx.PrimFunc], list[Call]]:
    random, kernels, calls = np.random.default_rng(0), list[Any](), []
    for layer, dtype, kind in _CASES:
        layer = replace(layer, dtype=dtype, zero=0)
        task = layer.task()
        result = replace(task.result, parameter=replace(task.result.parameter, dtype=BF16.dtype))
        types = TaskTypes(BF16, "float32", BF16.dtype)
        task = replace(task, epilogue=epilogue_sum("float32"), result=result, types=types)
        kernel = next(each for each in candidates(task, cpu, True) if kind in each.name).build()
        # Winograd's factors are sums of up to nine numbers, and must be exact too.
        most = 20 if kernel.derived else 99
        source, weights = (
            random.integers(-most, most + 1, shape).astype(np.float32)
            for shape in ((layer.batch, layer.channels, *layer.sizes), layer.weight_shape)
        )
        expected = stored_as(layer.sums(source, weights).transpose(layer.order), BF16.dtype)
        *arguments, _ = layer.arguments(kernel, stored_as(source, dtype), weights)
        room = np.zeros(expected.shape, expected.dtype)
        if kernel.derived:
            calls.append(Call(f"derive{len(kernels)}", arguments[1:3]))
        calls.append(Call(f"kernel{len(kernels)}", [*arguments, room], expected))
        kernels.append(kernel)
    return layers.functions_of(kernels), calls
