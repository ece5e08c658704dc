"""Operations that TVM's simplifier cannot see into. They become plain code only at the very end.

It treats floats as exact numbers: `x - x` and `x * 0` become 0, and `not a < b` becomes `b <= a`.
Its max and min drop a NaN on one side on the CPU, and on both sides in CUDA. Spelt out as
selections those would name each argument several times, and take exponential time to simplify.
"""

from collections.abc import Callable
from functools import cache

import tvm
from tvm import tirx

from targets.ir.dtypes import BF16
from targets.ir.expressions import Expr, type_of

# Each target defines these two.
FROM_BFLOAT16, TO_BFLOAT16 = "from_bfloat16", "to_bfloat16"
# What the extremes and the conversions of bfloat16 call in CUDA.
CUDA_DEFINITIONS = """\
template <class T> __device__ inline T nan_maximum(T a, T b) { return a < b || b != b ? b : a; }
template <class T> __device__ inline T nan_minimum(T a, T b) { return b < a || b != b ? b : a; }
__device__ inline float from_bfloat16(unsigned bits) { return __uint_as_float(bits << 16); }
__device__ inline unsigned short to_bfloat16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
"""


def _register(
    name: str, for_llvm: Callable[[tvm.ir.Call], Expr], for_cuda: Callable[[tvm.ir.Call], Expr]
) -> str:
    operator = f"tvm_pipeline.{name}"
    tvm.ir.register_op_attr(operator, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    tvm.ir.register_op_attr(operator, "TScriptPrinterName", name)
    tirx.register_intrin_lowering(operator, "llvm", f=for_llvm)
    tirx.register_intrin_lowering(operator, "cuda", f=for_cuda)
    return operator


@cache
def _opaque_operator() -> str:
    return _register("opaque", lambda call: call.args[0], lambda call: call.args[0])


@cache
def _extreme_operator(name: str) -> str:
    return _register(
        name,
        lambda call: tirx.call_llvm_pure_intrin(type_of(call), f"llvm.{name}", *call.args),
        lambda call: tirx.call_pure_extern(type_of(call), f"nan_{name}", *call.args),
    )


@cache
def _difference_operator() -> str:
    def for_llvm(call: tvm.ir.Call) -> Expr:
        fence = "llvm.arithmetic.fence"
        return tirx.Sub(*(tirx.call_llvm_pure_intrin(type_of(x), fence, x) for x in call.args))

    def for_cuda(call: tvm.ir.Call) -> Expr:
        name = "__dsub_rn" if type_of(call) == "float64" else "__fsub_rn"
        return tirx.call_pure_extern(type_of(call), name, *call.args)

    return _register("unfused_difference", for_llvm, for_cuda)


def unfused_difference(a: Expr, b: Expr) -> Expr:
    """`a - b` in float32 or float64. A product on either side is rounded first."""
    return tirx.call_intrin(type_of(a), _difference_operator(), a, b)


def opaque(value: Expr) -> Expr:
    """The value itself."""
    return tirx.call_intrin(type_of(value), _opaque_operator(), value)


def with_lanes_of(value: Expr, dtype: str) -> str:
    return "".join([dtype, *type_of(value).partition("x")[1:]])


def from_stored(value: Expr, dtype: str) -> Expr:
    """Floats of this type, from the narrower ones that a buffer holds."""
    kind = with_lanes_of(value, dtype)
    if type_of(value) == with_lanes_of(value, BF16.dtype):
        return tirx.call_pure_extern(kind, FROM_BFLOAT16, value)
    return value if type_of(value) == kind else tirx.Cast(kind, value)


def from_half_bits(bits: Expr) -> Expr:
    """Float32, from the bits of finite halves in int32.

    No step makes a subnormal float32, which a caller's thread may have been told to read as zero.
    """
    floats, size = with_lanes_of(bits, "float32"), bits & 0x7FFF
    normal = tirx.reinterpret(floats, (size << 13) + ((127 - 15) << 23))
    subnormal = tirx.Cast(floats, size) * 2.0**-24
    value = tirx.reinterpret(type_of(bits), tirx.Select(size < 0x400, subnormal, normal))
    return tirx.reinterpret(floats, value | bits >> 15 << 31)


def to_stored(value: Expr, dtype: str) -> Expr:
    """Floats, rounded for a buffer of this type."""
    if type_of(value) == (kind := with_lanes_of(value, dtype)):
        return value
    if dtype == BF16.dtype:
        return tirx.call_pure_extern(kind, TO_BFLOAT16, value)
    return tirx.Cast(kind, value)


def extreme(name: str, a: Expr, b: Expr) -> Expr:
    """The `maximum` or `minimum`; NaN if either is."""
    if type_of(a).startswith("float"):
        return tirx.call_intrin(type_of(a), _extreme_operator(name), a, b)
    return tirx.max(a, b) if name == "maximum" else tirx.min(a, b)
