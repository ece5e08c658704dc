"""The tensor cores' instructions, which a whole warp runs as one. See native/tensor_cores.h."""

from collections.abc import Callable

from targets.cuda.emulator.operands import Decoded, elements, read, write

# By shape and type of the factors: the C++ name, the depth, and the registers that hold B.
_PRODUCTS = {
    ("m16n8k16", "f16"): ("kHalfK16", 16, 2),
    ("m16n8k8", "f16"): ("kHalfK8", 8, 1),
    ("m16n8k8", "tf32"): ("kTf32K8", 8, 2),
}


def _multiply(op: Decoded) -> str:
    key = (op.require("m16n8k16", "m16n8k8"), op.kinds[1] if len(op.kinds) == 4 else "")
    if key not in _PRODUCTS or op.kinds != ["f32", key[1], key[1], "f32"]:
        raise op.unknown()
    if op.modifiers != ["sync", "aligned", "row", "col"]:
        raise op.unknown()
    op.modifiers.clear()
    shape, depth, b_registers = _PRODUCTS[key]
    d, a, b, c = map(elements, op.operands)
    if [*map(len, (d, a, b, c))] != [4, 2 * b_registers, b_registers, 4]:
        raise op.unknown()
    op.counts["operations"] += 2 * 16 * 8 * depth // 32
    values = ",".join(read(part, "u32") for part in (*c, *a, *b))
    results = "".join(write(part, "u32", f"r[{i}]") for i, part in enumerate(d))
    return f"u32 r[10]={{{values}}};emulator_mma(Mma::{shape},r);{results}"


def _load_matrices(op: Decoded) -> str:
    for modifier in ("sync", "aligned", "m8n8"):
        op.require(modifier)
    count, parts = int(op.require("x1", "x2", "x4")[1]), elements(op.operands[0])
    if op.kind != "b16" or len(parts) != count:
        raise op.unknown()
    address = read(op.operands[1].strip("[]"), "u64")
    if not op.take("shared", "shared::cta"):
        address += "-u64(thread.shared)"
    op.counts["shared_read"] += 4 * count
    call = f"emulator_load_matrices({address},{count},{int(bool(op.take('trans')))},r);"
    return f"u32 r[4];{call}" + "".join(write(p, "u32", f"r[{i}]") for i, p in enumerate(parts))


MATRIX_TRANSLATORS: dict[str, Callable[[Decoded], str]] = {
    "mma": _multiply,
    "ldmatrix": _load_matrices,
}
