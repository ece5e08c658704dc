"""The tensor cores' instructions, which a whole warp runs as one. See native/tensor_cores.h."""

from collections.abc import Callable

from targets.cuda.emulator.instructions.memory import stage_address
from targets.cuda.emulator.instructions.operands import Decoded, Phases, elements, read, write
from targets.cuda.emulator.instructions.warpgroups import byte_factors, warpgroup_instruction

# By shape and type of the factors: the registers that hold B.
_PRODUCTS = {
    ("m16n8k16", "f16"): 2,
    ("m16n8k16", "bf16"): 2,
    ("m16n8k8", "f16"): 1,
    ("m16n8k8", "bf16"): 1,
    ("m16n8k8", "tf32"): 2,
}
# By shape, for 8-bit integers: how many times 8 rows A has, and the registers that hold B.
_BYTE_PRODUCTS = {"m8n8k16": (1, 1), "m16n8k16": (2, 1), "m16n8k32": (2, 2)}


def _results(parts: list[str]) -> str:
    return "".join(write(part, "u32", f"staged.rows[{i}][lane]") for i, part in enumerate(parts))


def _multiply(op: Decoded) -> Phases:
    if len(op.kinds) != 4:
        raise op.unknown()
    if op.kinds[0] == op.kinds[3] == "s32":
        halves, b_registers = _BYTE_PRODUCTS[op.require(*_BYTE_PRODUCTS)]
        function = f"emulator_mma_bytes({byte_factors(op)},{halves}"
    else:
        key = (op.require("m16n8k16", "m16n8k8"), op.kinds[1])
        if key not in _PRODUCTS or op.kinds != ["f32", key[1], key[1], "f32"]:
            raise op.unknown()
        halves, b_registers = 2, _PRODUCTS[key]
        function = f"emulator_mma(Factor::k{key[1].title()}"
    if op.modifiers != ["sync", "aligned", "row", "col"]:
        raise op.unknown()
    op.modifiers.clear()
    d, a, b, c = map(elements, op.operands)
    if [*map(len, (d, a, b, c))] != [2 * halves, halves * b_registers, b_registers, 2 * halves]:
        raise op.unknown()
    if not all(part.startswith("%r") for part in d):
        raise op.unknown()
    # Registers are read where they are. Only a constant needs a row to be filled.
    before, sources = "", []
    for i, part in enumerate(a + b + c):
        if part.startswith("%r"):
            sources.append(f"in_{part[1:]}")
        else:
            before += f"staged.rows[{i}][lane]={read(part, 'u32')};"
            sources.append(f"staged.rows[{i}]")
    results = ",".join(f"out_{part[1:]}" for part in d)
    return Phases(
        before,
        f"const u32* const sources[]={{{','.join(sources)}}};u32* const d[]={{{results}}};"
        f"{function},{b_registers},sources,d,lanes);",
    )


def _load_matrices(op: Decoded) -> Phases:
    for modifier in ("sync", "aligned", "m8n8"):
        op.require(modifier)
    count, parts = int(op.require("x1", "x2", "x4")[1]), elements(op.operands[0])
    if op.kind != "b16" or len(parts) != count:
        raise op.unknown()
    from_generic = "" if op.take("shared", "shared::cta") else "-staged.shared_base"
    call = f"emulator_load_matrices({count},{int(bool(op.take('trans')))},lanes);"
    return Phases(stage_address(op.operands[1], from_generic), call, _results(parts))


MATRIX_TRANSLATORS: dict[str, Callable[[Decoded], Phases]] = {
    "mma": _multiply,
    "wgmma": warpgroup_instruction,
    "ldmatrix": _load_matrices,
}
