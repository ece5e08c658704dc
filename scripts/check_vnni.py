"""Run the integer kernels for AVX-512, with and without VNNI, on the Tiger Lake in Bochs.

    PYTHONPATH=. python scripts/check_vnni.py

Each kind of kernel must give exact sums. It needs
`apt install bochs bochs-term bochsbios vgabios g++`.

Bochs 2.7 itself gets `kshiftrw` by 15 wrong, and AVX-512's `vpinsrb` from memory. If a new kernel
fails only here, look for those in it first.
"""

import sys

import numpy as np
from bochs.bare_machine import Call, verdicts
from bochs.block_calls import block_calls

from pipeline.scratch import scratch_folder
from targets.cpu.spec import CPU_LEVELS
from tests.support import int8_layers as layers

EVERY_LEVEL = [
    *((each, "") for each in (layers.PICTURE, layers.MATMUL, layers.STRIDED, layers.GROUPED)),
    *((each, "") for each in (layers.DEPTHWISE, layers.FEW_CHANNELS)),
    *((layers.SQUARES, words) for words in ("F2", "F4", "gathered")),
]
CASES = {
    "x86-64-v4+vnni": EVERY_LEVEL,
    "x86-64-v4": [*EVERY_LEVEL, (layers.PICTURE, "centered=1"), (layers.MATMUL, "centered=2")],
}


def is_exact(level: str) -> bool:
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
        found = verdicts(layers.functions_of(kernels), calls, cpu, "tigerlake", folder)
    for name in sorted({c.function for c, right in zip(calls, found, strict=False) if not right}):
        print(f"{level}: wrong sums for", *CASES[level][int(name.removeprefix("kernel"))])
    print(f"{level}: {sum(found)} of {len(calls)} calls were right")
    return sum(found) == len(calls)


def are_blocks_exact(level: str) -> bool:
    functions, calls = block_calls(cpu := CPU_LEVELS[level])
    with scratch_folder() as folder:
        found = verdicts(functions, calls, cpu, "tigerlake", folder)
    print(f"{level}: {sum(found)} of {len(calls)} calls with packed weights were right")
    return sum(found) == len(calls)


if __name__ == "__main__":
    sys.exit(int(not all([*map(is_exact, CASES), *map(are_blocks_exact, CASES)])))
