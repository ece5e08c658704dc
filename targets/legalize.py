"""Replacements for those of TVM's operator definitions that lose a NaN."""

from collections.abc import Callable

import tvm
from tvm import relax, te, tirx, topi

from targets import epilogue
from targets.epilogue import Expr

Legalizer = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]


def _each_element(name: str, rule: Callable[..., Expr]) -> Legalizer:
    """Define an operator whose first argument is a tensor and whose others are numbers."""

    def compute(x: te.Tensor, *numbers: Expr) -> te.Tensor:
        cast = [tirx.Cast(x.dtype, number) for number in numbers]
        return te.compute(x.shape, lambda *i: rule(x(*i), *cast), name=name)

    return lambda builder, call: builder.call_te(compute, *call.args, primfunc_name_hint=name)


def _each_pair(name: str, rule: Callable[[Expr, Expr], Expr]) -> Legalizer:
    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        def compute(a: te.Tensor, b: te.Tensor) -> te.Tensor:
            shape = getattr(topi, name)(a, b).shape
            wide_a, wide_b = topi.broadcast_to(a, shape), topi.broadcast_to(b, shape)
            return te.compute(shape, lambda *i: rule(wide_a(*i), wide_b(*i)), name=name)

        return builder.call_te(compute, *call.args, primfunc_name_hint=name)

    return legalize


def legalize_operators() -> tvm.transform.Pass:
    return relax.transform.LegalizeOps(
        {
            "relax.nn.relu": _each_element(
                "relu", lambda x: epilogue.at_least(x, tirx.const(0, str(x.ty)))
            ),
            "relax.clip": _each_element(
                "clip", lambda x, low, high: epilogue.at_most(epilogue.at_least(x, low), high)
            ),
            "relax.maximum": _each_pair("maximum", epilogue.maximum),
            "relax.minimum": _each_pair("minimum", epilogue.minimum),
        }
    )
