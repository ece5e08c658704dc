"""Write a C++ function around each tensor core instruction of `targets.cuda.instructions`."""

import re

from targets.cuda.instructions import INSTRUCTIONS, GpuInstruction
from targets.ir.dtypes import INT8, TF32

_PTX_TYPES = {"fp16": "f16", "bf16": "bf16", "tf32": "tf32", "int8": "s8", "uint8": "u8"}
# For each type of sums: its names in C++ and PTX, and its constraint in an `asm` statement.
_SUMS = {"float32": ("float", "f32", "+f"), "int32": ("int", "s32", "+r")}
_WARPGROUP_USES = re.compile(r"start_from_(?:tiles|registers)<[\w:]+, (\d+)")
_REGISTER_BYTES = 4


def warp_functions() -> str:
    """One for each `mma`, with a name such as `mma_fp16_k16`."""
    functions = "".join(_warp_function(*form) for form in _forms("mma"))
    return f"namespace tvmp {{\n{functions}}}\n"


def _forms(name: str) -> list[tuple[GpuInstruction, str]]:
    """Each such instruction, with each format that its left factor may have."""
    return [
        (each, left)
        for each in INSTRUCTIONS
        for left in (("int8", "uint8") if each.operand == INT8 else (each.operand.name,))
        if each.name == name
    ]


def _types(instruction: GpuInstruction, left: str) -> str:
    _, sums, _ = _SUMS[instruction.accumulator]
    return f"{sums}.{_PTX_TYPES[left]}.{_PTX_TYPES[instruction.operand.name]}"


def _warp_function(mma: GpuInstruction, left_format: str) -> str:
    per_thread = mma.depth * mma.operand.bytes // _REGISTER_BYTES
    sums = mma.rows * mma.columns // mma.threads
    left, right = (side * per_thread // mma.threads for side in (mma.rows, mma.columns))
    (sum_type, kind, bound), shape = (
        _SUMS[mma.accumulator],
        f"m{mma.rows}n{mma.columns}k{mma.depth}",
    )
    d, a, b = _numbered(0, sums), _numbered(sums, left), _numbered(sums + left, right)
    return (
        f"__device__ __forceinline__ void mma_{left_format}_k{mma.depth}("
        f"{sum_type}* d, const unsigned* a, const unsigned* b) {{\n"
        f'  asm volatile("mma.sync.aligned.{shape}.row.col.{_types(mma, left_format)}.{kind} "\n'
        f'    "{d}, {a}, {b}, {d};"\n'
        f"    : {_bound(bound, 'd', sums)}\n"
        f"    : {_bound('r', 'a', left)}, {_bound('r', 'b', right)});\n"
        "}\n"
    )


def warpgroup_functions(kernels: str) -> str:
    """`Warpgroup` of warpgroups.h, for each width that this CUDA source uses."""
    forms = [(*form, False) for form in _forms("wgmma")]
    forms += [(each, left, True) for each, left, _ in forms if each.operand != TF32]
    widths = sorted({int(across) for across in _WARPGROUP_USES.findall(kernels)})
    return "".join(
        f"template <> struct tvmp::Warpgroup<{across}> {{\n"
        + "".join(_warpgroup_function(*form, across) for form in forms)
        + "};\n"
        for across in widths
    )


def _warpgroup_function(wgmma: GpuInstruction, left: str, from_tile: bool, across: int) -> str:
    """The left factor is a descriptor of a tile in shared memory, or else it is in registers."""
    (sum_type, _, bound), columns = _SUMS[wgmma.accumulator], across * wgmma.columns
    sums = wgmma.rows * columns // wgmma.threads
    if from_tile:
        parameter, a, inputs = "unsigned long long a", f"%{sums + 2}", '"l"(a)'
    else:
        parameter, a, inputs = "const unsigned* a", _numbered(sums + 2, 4), _bound("r", "a", 4)
    # Where the instruction asks, neither factor is negated, and neither is transposed.
    for_halves = ", 1, 1, 0, 0" if from_tile else ", 1, 1, 0"
    options = {INT8: "", TF32: ", 1, 1"}.get(wgmma.operand, for_halves)
    shape = f"m{wgmma.rows}n{columns}k{wgmma.depth}"
    return (
        f"  __device__ __forceinline__ static void {_PTX_TYPES[left]}("
        f"{sum_type}* d, {parameter}, unsigned long long b, int keep) {{\n"
        f'    asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %{sums + 1}, 0; "\n'
        f'      "wgmma.mma_async.sync.aligned.{shape}.{_types(wgmma, left)} "\n'
        f'      "{_numbered(0, sums)}, {a}, %{sums}, keep{options}; }}"\n'
        f'      : {_bound(bound, "d", sums)} : "l"(b), "r"(keep), {inputs});\n'
        "  }\n"
    )


def _numbered(first: int, count: int) -> str:
    """A PTX vector of an `asm` statement's operands."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _bound(constraint: str, array: str, count: int) -> str:
    return ", ".join(f'"{constraint}"({array}[{i}])' for i in range(count))
