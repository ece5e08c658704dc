"""Converters that replace TVM's, where its own form of an operator would block fusion."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

Inputs = list[relax.Expr | None]
# Returns None to leave the node to TVM's converter.
Converter = Callable[[Inputs, dict[str, Any]], relax.Expr | None]


def _constant(value: relax.Expr | None) -> np.ndarray | None:
    return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else None


def _is_tensor(value: relax.Expr | None) -> bool:
    return value is not None and isinstance(value.ty, relax.TensorType)


def _clip(inputs: Inputs, _attributes: dict[str, Any]) -> relax.Expr | None:
    """TVM emits two opaque TIR functions, which lose NaN."""
    result, low, high = (*inputs, None, None)[:3]
    for bound, combine in ((low, relax.op.maximum), (high, relax.op.minimum)):
        if bound is None:
            continue
        if (value := _constant(bound)) is None:
            # A bound that is NaN bounds nothing.
            beyond = relax.op.less if combine is relax.op.maximum else relax.op.greater
            result = relax.op.where(beyond(result, bound), bound, result)
        elif not np.isnan(value).any():
            result = combine(result, bound)
    return result


def _pairwise(combine: Callable[[relax.Expr, relax.Expr], relax.Expr]) -> Converter:
    """TVM stacks the inputs, and reduces over the stack."""

    def convert(inputs: Inputs, _attributes: dict[str, Any]) -> relax.Expr | None:
        return functools.reduce(combine, inputs) if all(map(_is_tensor, inputs)) else None

    return convert


def _batch_normalization(inputs: Inputs, attributes: dict[str, Any]) -> relax.Expr | None:
    """With constant statistics, it is one multiplication and one addition."""
    x, *parameters = inputs
    arrays = [array for p in parameters if (array := _constant(p)) is not None]
    if (
        x is None
        or attributes.get("training_mode")
        or len(arrays) != 4
        or str(x.ty.dtype) != "float32"
    ):
        return None
    gain, bias, mean, variance = (array.astype(np.float64) for array in arrays)
    scale = gain / np.sqrt(variance + attributes.get("epsilon", 1e-5))

    def per_channel(values: np.ndarray) -> relax.Expr:
        return relax.const(values.astype(np.float32).reshape(-1, *[1] * (x.ty.ndim - 2)))

    return relax.op.add(relax.op.multiply(x, per_channel(scale)), per_channel(bias - mean * scale))


def with_explicit_padding(inputs: Inputs, attributes: dict[str, Any]) -> dict[str, Any]:
    """Spell out a convolution's `auto_pad`, for which TVM would make a padded copy."""
    mode = attributes.get("auto_pad", b"NOTSET")
    x, weights = inputs[:2]
    if x is None or weights is None or not mode.startswith(b"SAME") or x.ty.shape is None:
        return attributes
    before, after = [], []
    for axis, size in enumerate(list(x.ty.shape)[2:]):
        stride = attributes.get("strides", [1] * x.ty.ndim)[axis]
        dilation = attributes.get("dilations", [1] * x.ty.ndim)[axis]
        taps = weights.ty.shape[2 + axis]
        if not isinstance(taps, tirx.IntImm) or (stride > 1 and not isinstance(size, tirx.IntImm)):
            return attributes
        overhang = (int(size) - 1) % stride if stride > 1 else 0
        total = max((int(taps) - 1) * dilation - overhang, 0)
        before.append(total // 2 if mode == b"SAME_UPPER" else total - total // 2)
        after.append(total - before[-1])
    return {**attributes, "auto_pad": b"NOTSET", "pads": (*before, *after)}


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_normalization,
    "Clip": _clip,
    "Max": _pairwise(relax.op.maximum),
    "Min": _pairwise(relax.op.minimum),
    "Sum": _pairwise(relax.op.add),
}
