"""Replacements for those of TVM's operator definitions that lose a NaN.

TIR's max and min drop a NaN on one side on the CPU, and on both sides in CUDA. Spelt out as
selections they would name each argument several times, and the simplifier would take exponential
time over a fused chain. So they are intrinsics that become one call when code is generated.
"""

from collections.abc import Callable
from functools import cache

import tvm
from tvm import relax, te, tirx, topi

from targets.epilogue import Expr

Legalizer = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]

# What the intrinsics call in CUDA.
CUDA_DEFINITIONS = """\
template <class T> __device__ inline T nan_maximum(T a, T b) { return a < b || b != b ? b : a; }
template <class T> __device__ inline T nan_minimum(T a, T b) { return b < a || b != b ? b : a; }
"""


@cache
def _intrinsic(name: str) -> str:
    def for_llvm(call: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(str(call.ty), f"llvm.{name}", *call.args)

    def for_cuda(call: Expr) -> Expr:
        return tirx.call_pure_extern(str(call.ty), f"nan_{name}", *call.args)

    operator = f"tvm_pipeline.{name}"
    tvm.ir.register_op_attr(operator, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    tirx.register_intrin_lowering(operator, "llvm", f=for_llvm)
    tirx.register_intrin_lowering(operator, "cuda", f=for_cuda)
    return operator


def _extreme(name: str, a: Expr, b: Expr) -> Expr:
    if str(a.ty).startswith("float"):
        return tirx.call_intrin(str(a.ty), _intrinsic(name), a, b)
    return tirx.max(a, b) if name == "maximum" else tirx.min(a, b)


def _relu(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def relu(x: te.Tensor) -> te.Tensor:
        zero = tirx.const(0, str(x.dtype))
        return te.compute(x.shape, lambda *i: _extreme("maximum", x(*i), zero), name="relu")

    return builder.call_te(relu, call.args[0])


def _clip(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def clip(x: te.Tensor, *bounds: Expr) -> te.Tensor:
        low, high = (tirx.Cast(str(x.dtype), bound) for bound in bounds)
        return te.compute(
            x.shape,
            lambda *i: _extreme("minimum", _extreme("maximum", x(*i), low), high),
            name="clip",
        )

    return builder.call_te(clip, *call.args)


def _pairwise(name: str) -> Legalizer:
    def compute(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        shape = topi.maximum(a, b).shape
        wide_a, wide_b = topi.broadcast_to(a, shape), topi.broadcast_to(b, shape)
        return te.compute(shape, lambda *i: _extreme(name, wide_a(*i), wide_b(*i)), name=name)

    return lambda builder, call: builder.call_te(compute, *call.args, primfunc_name_hint=name)


def legalize_operators() -> tvm.transform.Pass:
    return relax.transform.LegalizeOps(
        {
            "relax.nn.relu": _relu,
            "relax.clip": _clip,
            "relax.maximum": _pairwise("maximum"),
            "relax.minimum": _pairwise("minimum"),
        }
    )
