"""Loads, stores and atomics. See native/access.h."""

import re
from collections.abc import Callable

from targets.cuda.emulator.operands import (
    Decoded,
    bits_of,
    cpp_type,
    elements,
    read,
    value_of,
    write,
)

_SPACES = ("global", "shared", "shared::cta", "local", "param", "const")
# Cache hints and memory orders: every access here goes straight to the one memory.
_HINT = re.compile(
    r"nc|ca|cg|cs|lu|cv|wb|wt|volatile|weak|relaxed|acquire|release|cta|gpu|sys"
    r"|L[12]::(evict\w+|no_allocate|\d+B)"
)
_ATOMICS = {
    "add": "old+a", "and": "old&a", "or": "old|a", "xor": "old^a", "exch": "a",
    "min": "old<a?old:a", "max": "old<a?a:old", "cas": "old==a?b:old",
    "inc": "old>=a?0:old+1", "dec": "old==0||old>a?a:old-1",
}  # fmt: skip


def _space(op: Decoded) -> str:
    op.modifiers = [modifier for modifier in op.modifiers if not _HINT.fullmatch(modifier)]
    return (op.take(*_SPACES) or "generic").removesuffix("::cta")


def _pointer(op: Decoded, operand: str, size: int, access: str, stored: str = "nullptr") -> str:
    space = _space(op)
    if space in ("global", "shared"):
        op.counts[f"{space}_{'read' if access == 'Read' else 'written'}"] += size
    address = read(operand.strip("[]"), "u64")
    return f"locate<Space::k{space.title()},Access::k{access}>(thread,{address},{size},{stored})"


def _vector(op: Decoded, operand: str) -> tuple[list[str], str, int]:
    """The registers of a load or store, their C++ type, and the bytes in all."""
    parts = elements(operand)
    if len(parts) != int((op.take("v2", "v4") or "v1")[1]):
        raise op.unknown()
    return parts, cpp_type(op.kind), len(parts) * bits_of(op.kind) // 8


def _load(op: Decoded) -> str:
    parts, carrier, size = _vector(op, op.operands[0])
    pointer = _pointer(op, op.operands[1], size, "Read")
    loads = (write(part, op.kind, f"load<{carrier}>(p,{i})") for i, part in enumerate(parts))
    return f"char* p={pointer};{''.join(loads)}"


def _store(op: Decoded) -> str:
    parts, carrier, size = _vector(op, op.operands[1])
    values = ",".join(read(part, op.kind) for part in parts)
    pointer = _pointer(op, op.operands[0], size, "Write", "data")
    return f"const {carrier} data[]={{{values}}};__builtin_memcpy({pointer},data,{size});"


def _atomic(op: Decoded) -> str:
    if "f16" in op.kind:
        raise op.unknown()
    address, *operands = op.operands[op.name == "atom" :]
    op.take("acq_rel")
    update, kind = _ATOMICS[op.require(*_ATOMICS)], op.kind
    names = "".join(f"{kind} {n}={read(o, kind)};" for n, o in zip("ab", operands, strict=False))
    pointer = _pointer(op, address, bits_of(kind) // 8, "Atomic")
    call = f"update<{kind}>({pointer},[=]({kind} old)->{kind}{{return {update};}})"
    return names + (op.result(call) if op.name == "atom" else f"{call};")


def _copy_asynchronously(op: Decoded) -> str:
    op.require("async")
    if op.take("commit_group"):
        return "emulator_commit_copies();"
    if op.take("wait_all"):
        return "emulator_commit_copies();emulator_await_copies(0);"
    if op.take("wait_group"):
        return f"emulator_await_copies({read(op.operands[0], 'u32')});"
    op.require("global")
    if _space(op) != "shared" or len(op.operands) not in (3, 4):
        raise op.unknown()
    target, source = (read(operand.strip("[]"), "u64") for operand in op.operands[:2])
    size = taken = read(op.operands[2], "u32")
    if len(op.operands) == 4:
        taken = f"source_bytes({size},{value_of(op.operands[3])})"
    return f"emulator_copy_async({target},{source},{size},{taken});"


def _convert_address(op: Decoded) -> str:
    """Only shared addresses differ from generic ones: they count from the block's own memory."""
    sign, (address,) = "-" if op.take("to") else "+", op.sources(1)
    return op.result(f"{address}{sign}u64(thread.shared)" if _space(op) == "shared" else address)


def _fence(op: Decoded) -> str:
    op.take("sc", "acq_rel", "acquire", "release")
    op.require("cta", "gl", "gpu", "sys")
    return "__atomic_thread_fence(__ATOMIC_SEQ_CST);"


MEMORY_TRANSLATORS: dict[str, Callable[[Decoded], str]] = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "cp": _copy_asynchronously,
    "cvta": _convert_address,
    "membar": _fence,
    "fence": _fence,
}
