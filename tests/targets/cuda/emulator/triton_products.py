"""Prints, as JSON, the PTX of Triton's matrix product. It needs no GPU.

A program of its own, since Triton brings a copy of LLVM that TVM's and TensorFlow's need not meet.
"""

import json

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TILE, STEP = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def k(a, b, c, sizes):
    height, width, depth = tl.load(sizes), tl.load(sizes + 1) * TILE, tl.load(sizes + 2) * STEP
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, STEP):
        along = start + tl.arange(0, STEP)
        left = tl.load(a + rows * depth + along[None, :], mask=rows < height, other=0.0)
        sums = tl.dot(left, tl.load(b + along[:, None] * width + columns), sums)
    tl.store(c + rows * width + columns, sums, mask=rows < height)


def compiled(kind):
    signature = {"a": f"*{kind}", "b": f"*{kind}", "c": "*fp32", "sizes": "*i32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    kernel = triton.compile(
        ASTSource(k, signature, attrs=aligned),
        target=GPUTarget("cuda", 80, 32),
        options={"num_warps": 4, "num_stages": 3},
    )
    return kernel.asm["ptx"], kernel.metadata.shared


if __name__ == "__main__":
    print(json.dumps({"f16": compiled("fp16"), "tf32": compiled("fp32")}))
