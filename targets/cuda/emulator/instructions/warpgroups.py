"""Hopper's `wgmma`, which four warps run together. See native/warpgroups.h."""

import re

from targets.cuda.emulator.instructions.operands import Decoded, Phases, elements, integer, read

PRODUCT = "wgmma.mma_async"
_DEPTHS = {"f16": 16, "bf16": 16, "tf32": 8, "s8": 32, "u8": 32}
_MOST_COLUMNS = 256


def warpgroup_instruction(op: Decoded) -> Phases:
    op.require("sync")
    op.require("aligned")
    action = op.require("mma_async", "fence", "commit_group", "wait_group")
    if action == "mma_async":
        return _multiply(op)
    if action == "wait_group":
        return Phases(once=f"emulator_await_products({read(op.operands[0], 'u32')},lanes);")
    return Phases(once=f"emulator_{'fence' if action == 'fence' else 'commit'}_products(lanes);")


def byte_factors(op: Decoded) -> str:
    """The `ByteFactors` of native/warp.h, for an `mma` or a `wgmma` of 8-bit integers."""
    if not {*op.kinds[1:3]} <= {"s8", "u8"}:
        raise op.unknown()
    flags = (*(kind == "s8" for kind in op.kinds[1:3]), op.take("satfinite") is not None)
    return "{" + ",".join(str(int(flag)) for flag in flags) + "}"


def _multiply(op: Decoded) -> Phases:
    """The driver finds the registers through `operands`, so no code is compiled for each."""
    if len(op.kinds) != 3 or len(op.operands) < 4:
        raise op.unknown()
    are_bytes = op.kinds[0] == "s32"
    factors = byte_factors(op) if are_bytes else "{}"
    factor, columns = "bytes" if are_bytes else op.kind, _columns(op)
    if not are_bytes and (op.kinds != ["f32", factor, factor] or factor in ("s8", "u8")):
        raise op.unknown()
    d, a, b, accumulates, *options = op.operands
    a_in_registers = a.startswith("{")
    registers = elements(d) + (elements(a) if a_in_registers else [])
    expected = [f"%r{i}" for i in range(columns // 2 + (4 if a_in_registers else 0))]
    signs, transposes = [*map(integer, options[:2])], [*map(integer, options[2:])]
    # Integers can be neither negated nor transposed.
    allowed = 0 if are_bytes else 2 if factor == "tf32" else 3 if a_in_registers else 4
    if registers != expected or len(elements(d)) != columns // 2 or len(options) != allowed:
        raise op.unknown()
    if not {*signs} <= {1, -1} or not {*transposes} <= {0, 1}:
        raise op.unknown()

    before = f"staged.addresses[lane]={read(b, 'u64')};"
    before += f"staged.rows[0][lane]={read(accumulates, 'pred')};"
    if not a_in_registers:
        before += f"store<u64>(staged.data,lane,{read(a, 'u64')});"
    flags = (a_in_registers, signs.count(-1) == 1, *[0, 0, *transposes][-2:])
    form = f"Factor::k{factor.title()},{columns},{','.join(str(int(bool(f))) for f in flags)}"
    return Phases(before, f"emulator_wgmma({{{form},{factors}}},warp,operands,lanes);")


def _columns(op: Decoded) -> int:
    shape = re.fullmatch(r"m64n(\d+)k(\d+)", ".".join(op.modifiers))
    if not shape or int(shape[2]) != _DEPTHS.get(op.kind):
        raise op.unknown()
    step = 16 if op.kinds[0] == "s32" and int(shape[1]) > 32 else 8
    if int(shape[1]) not in range(step, _MOST_COLUMNS + 1, step):
        raise op.unknown()
    op.modifiers.clear()
    return int(shape[1])
