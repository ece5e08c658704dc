"""bfloat16 on the CPU: its dot product, and the conversions that kernels call by name."""

from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx

from targets.cpu.spec import BF16_FEATURE, CpuSpec
from targets.ir.expressions import Expr, lanes_of, type_of
from targets.tir.intrinsics import FROM_BFLOAT16, TO_BFLOAT16, with_lanes_of

_LANES = 16
_QUIET_NAN = 0x7FC0


def vdpbf16ps(left: Expr, right: Expr, sums: Expr) -> Expr:
    return tirx.call_pure_extern(type_of(sums), "tvmp_vdpbf16ps", sums, left, right)


def dot_product_by_shifts(left: Expr, right: Expr, sums: Expr) -> Expr:
    """The same on any processor, but for subnormal numbers, which the instruction takes for 0."""
    sixteen = _number(16, left)

    def halves(words: Expr) -> list[Expr]:
        parts = words >> sixteen << sixteen, words << sixteen
        return [tirx.reinterpret(type_of(sums), part) for part in parts]

    for a, b in zip(halves(left), halves(right), strict=True):
        sums = a * b + sums
    return sums


def with_conversions(function: tirx.PrimFunc, cpu: CpuSpec) -> tirx.PrimFunc:
    """With code in place of the calls by name, and with the instructions that it may use."""
    is_native = BF16_FEATURE in cpu.features

    def converted(call: tvm.ir.Call) -> Expr:
        name = getattr(call.args[0], "value", None) if len(call.args) == 2 else None
        if not isinstance(name, str) or name not in (FROM_BFLOAT16, TO_BFLOAT16):
            return call
        return (
            _widened(call.args[1]) if name == FROM_BFLOAT16 else _rounded(call.args[1], is_native)
        )

    function = tvm_ffi.structural_map(function, (tvm.ir.Call, converted))
    if not is_native:
        return function
    code = tvm.ir.StringImm(Path(__file__).with_suffix(".ll").read_text())
    return function.with_body(tirx.AttrStmt(0, "pragma_import_llvm", code, function.body))


def _number(value: int, like: Expr) -> Expr:
    scalar = tirx.const(value, type_of(like).partition("x")[0])
    return scalar if lanes_of(like) == 1 else tirx.Broadcast(scalar, lanes_of(like))


def _widened(halves: Expr) -> Expr:
    bits = tirx.Cast(with_lanes_of(halves, "uint32"), halves)
    return tirx.reinterpret(with_lanes_of(halves, "float32"), bits << _number(16, bits))


def _rounded(floats: Expr, is_native: bool) -> Expr:
    """To the nearest, and ties to even."""
    lanes, dtype = lanes_of(floats), with_lanes_of(floats, "uint16")
    if is_native and lanes == _LANES:
        return tirx.call_pure_extern(dtype, "tvmp_vcvtneps2bf16", floats)
    if is_native and lanes % _LANES == 0:
        registers = ([*range(first, first + _LANES)] for first in range(0, lanes, _LANES))
        parts = [_rounded(tirx.Shuffle([floats], own), is_native) for own in registers]
        return tirx.Shuffle(parts, [*range(lanes)])
    bits = tirx.reinterpret(with_lanes_of(floats, "uint32"), floats)
    one, sixteen, under_half, nan = (_number(n, bits) for n in (1, 16, 0x7FFF, _QUIET_NAN))
    nearest = (bits + under_half + ((bits >> sixteen) & one)) >> sixteen
    return tirx.Cast(dtype, tirx.Select(tirx.isnan(floats), nan, nearest))
