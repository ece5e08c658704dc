"""Run the kernels for instructions that this processor may lack, on one that Bochs emulates.

    PYTHONPATH=. python scripts/check_instructions.py [--processor sapphire_rapids]

Each kind of kernel must give exact sums. It needs `apt install bochs bochs-term bochsbios vgabios
g++`. The default, Tiger Lake, has AVX-512 and its VNNI. Sapphire Rapids also has AVX-VNNI and
AVX512-BF16, and needs Bochs 3.0, as in Debian 13.

Bochs itself gets AVX-512's `vpinsrb` from memory wrong, and in 2.7 also `kshiftrw` by 15. If a new
kernel fails only here, look for those in it first.
"""

import argparse
import sys
from collections.abc import Callable

import numpy as np
from bochs.bare_machine import Call, verdicts
from bochs.bf16_calls import bf16_calls
from bochs.block_calls import block_calls
from tvm import tirx

from pipeline.scratch import scratch_folder
from targets.cpu.spec import BF16_LEVEL, CPU_LEVELS, CpuSpec
from tests.support import int8_layers as layers

MakeCalls = Callable[[CpuSpec], tuple[dict[str, tirx.PrimFunc], list[Call]]]

EVERY_LEVEL = [
    *((each, "") for each in (layers.PICTURE, layers.MATMUL, layers.STRIDED, layers.GROUPED)),
    *((each, "") for each in (layers.DEPTHWISE, layers.FEW_CHANNELS)),
    *((layers.SQUARES, words) for words in ("F2", "F4", "gathered")),
]
CASES = {
    "x86-64-v3+vnni": EVERY_LEVEL,
    "x86-64-v4+vnni": EVERY_LEVEL,
    "x86-64-v4": [
        *EVERY_LEVEL,
        (layers.PICTURE, "centered=1"),
        (layers.MATMUL, "centered=2"),
        *((each, "bounded") for each in layers.BOUNDED),
    ],
}


def is_exact(level: str, processor: str) -> bool:
    cpu, random = CPU_LEVELS[level], np.random.default_rng(0)
    kernels = [layers.kernel_for(layer, cpu, words) for layer, words in CASES[level]]
    calls = []
    for number, ((layer, _), kernel) in enumerate(zip(CASES[level], kernels, strict=True)):
        for source, weights in layer.samples(random):
            arguments = layer.arguments(kernel, source, weights)
            expected = layer.sums(source, weights).transpose(layer.order).astype(np.int32)
            if kernel.derived:
                calls.append(Call(f"derive{number}", arguments[1:3]))
            calls.append(Call(f"kernel{number}", arguments, expected))
    with scratch_folder() as folder:
        found = verdicts(layers.functions_of(kernels), calls, cpu, processor, folder)
    for name in sorted({c.function for c, right in zip(calls, found, strict=False) if not right}):
        print(f"{level}: wrong sums for", *CASES[level][int(name.removeprefix("kernel"))])
    print(f"{level}: {sum(found)} of {len(calls)} calls were right")
    return sum(found) == len(calls)


def are_right(make_calls: MakeCalls, cpu: CpuSpec, processor: str) -> bool:
    functions, calls = make_calls(cpu)
    with scratch_folder() as folder:
        found = verdicts(functions, calls, cpu, processor, folder)
    print(f"{cpu.name}: {sum(found)} of {len(calls)} {make_calls.__name__} were right")
    return sum(found) == len(calls)


def main() -> int:
    parser = argparse.ArgumentParser(description="Run integer and bfloat16 kernels in Bochs.")
    parser.add_argument(
        "--processor", choices=["tigerlake", "sapphire_rapids"], default="tigerlake"
    )
    processor = parser.parse_args().processor
    has_all = processor == "sapphire_rapids"
    levels = [level for level in CASES if has_all or level.startswith("x86-64-v4")]
    results = [is_exact(level, processor) for level in levels]
    results += [are_right(block_calls, CPU_LEVELS[level], processor) for level in levels]
    results += [are_right(bf16_calls, BF16_LEVEL, processor)] if has_all else []
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
