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
def k(a, b, c, sizes, ROWS: tl.constexpr, ABSOLUTE: tl.constexpr):
    height, width, depth = tl.load(sizes), tl.load(sizes + 1) * TILE, tl.load(sizes + 2) * STEP
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((ROWS, TILE), c.dtype.element_ty)
    for start in range(0, depth, STEP):
        along = start + tl.arange(0, STEP)
        left = tl.load(a + rows * depth + along[None, :], mask=rows < height, other=0.0)
        if ABSOLUTE:  # So that it passes through registers.
            left = tl.abs(left)
        right = tl.load(b + along[:, None] * width + columns)
        sums = tl.dot(left, right, sums, out_dtype=sums.dtype)
    tl.store(c + rows * width + columns, sums, mask=rows < height)


@triton.jit
def by_descriptors(a, b, c, sizes, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    height, width, depth = tl.load(sizes), tl.load(sizes + 1) * TILE, tl.load(sizes + 2) * STEP
    top, first = tl.program_id(0) * ROWS, tl.program_id(1) * TILE
    sums = tl.zeros((ROWS, TILE), tl.float32)
    for start in range(0, depth, DEPTH):
        sums = tl.dot(a.load([top, start]), b.load([start, first]), sums)
    rows, columns = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, TILE)[None, :]
    tl.store(c + rows * width + columns, sums, mask=rows < height)


def compiled_with_tma(depth):
    """`maps` has the box and the swizzle that Triton wants for each factor."""
    boxes = {"a": f"tensordesc<fp16[128,{depth}]>", "b": f"tensordesc<fp16[{depth},64]>"}
    constants = {"ROWS": 128, "DEPTH": depth}
    signature = boxes | {"c": "*fp32", "sizes": "*i32"} | dict.fromkeys(constants, "constexpr")
    kernel = triton.compile(
        ASTSource(by_descriptors, signature, constants, {(2,): [["tt.divisibility", 16]]}),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": 8, "num_stages": 3},
    )
    maps = [(each["block_size"], each["swizzle"]) for each in kernel.metadata.tensordesc_meta]
    return {"ptx": kernel.asm["ptx"], "shared": kernel.metadata.shared, "maps": maps}


def compiled(kind, architecture, rows=64, absolute=False):
    sums = "*i32" if kind == "i8" else "*fp32"
    signature = {"a": f"*{kind}", "b": f"*{kind}", "c": sums, "sizes": "*i32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    constants = {"ROWS": rows, "ABSOLUTE": absolute}
    kernel = triton.compile(
        ASTSource(k, signature | dict.fromkeys(constants, "constexpr"), constants, aligned),
        target=GPUTarget("cuda", architecture, 32),
        options={"num_warps": rows // 16, "num_stages": 3},
    )
    ptx, shared = kernel.asm["ptx"], kernel.metadata.shared
    return {"ptx": ptx, "shared": shared, "kind": kind, "rows": rows, "absolute": absolute}


if __name__ == "__main__":
    products = {
        "f16": compiled("fp16", 80),
        "bf16": compiled("bf16", 80),
        "tf32": compiled("fp32", 80),
        "s8": compiled("i8", 80),
        "hopper s8": compiled("i8", 90),
        "hopper f16": compiled("fp16", 90, rows=128),
        "hopper tf32": compiled("fp32", 90),
        "hopper bf16 from registers": compiled("bf16", 90, absolute=True),
        **{f"tma {depth}": compiled_with_tma(depth) for depth in (16, 32, 64)},
    }
    print(json.dumps(products))
