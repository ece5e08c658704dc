"""Floats that stand for integers: how they are made, and how they are rounded to integers again."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from tvm import tirx

from pipeline.importer.tensors.elementwise import Function, cast, mapped
from pipeline.importer.tensors.failures import Unsupported
from pipeline.importer.tensors.layout import concat, expand, narrow, replaced, reshape, unsqueeze
from pipeline.importer.tensors.tensor import Quantization, Tensor
from targets.tir.scalars import Scalar, as_expression, integer_range, is_float, select


class _DequantizedConstant(Tensor):
    """Weights, whose floats are computed only if something reads them."""

    def __init__(self, quantization: Quantization, dtype: str) -> None:
        integers = quantization.integers
        vars(self).update(
            builder=integers.builder, dtype=dtype, shape=integers.shape, quantization=quantization
        )

    @functools.cached_property
    def known(self) -> np.ndarray | None:
        assert self.quantization
        return cast(_floats(self.quantization), self.dtype).known

    @property
    def is_constant(self) -> bool:
        return True


def dequantized(quantization: Quantization, dtype: str = "float32") -> Tensor:
    """The floats, with their `quantization` for a reader that can use the integers."""
    parts = quantization.integers, quantization.scale, quantization.zero
    is_constant = all(part is None or part.is_constant for part in parts)

    def floats(kind: str, compute: Callable[[], Tensor]) -> Tensor:
        if is_constant:
            return _DequantizedConstant(quantization, kind)
        return dataclasses.replace(compute(), quantization=quantization)

    wide = floats("float32", lambda: _floats(quantization))
    if dtype == wide.dtype:
        return wide
    result = floats(dtype, lambda: cast(wide, dtype))
    result.builder.once(("widened", result), lambda: wide)
    return result


def _floats(quantization: Quantization) -> Tensor:
    """One formula, which a kernel that reads the floats can take in whole."""
    integers, scale, zero = quantization.integers, quantization.scale, quantization.zero
    if quantization.block_size:
        scale, zero = _repeated(scale, quantization), zero and _repeated(zero, quantization)

    def fold(steps: np.ndarray, scale: np.ndarray, zero: np.ndarray | int = 0) -> np.ndarray:
        return (steps.astype(np.float32) - np.asarray(zero).astype(np.float32)) * scale

    def scalar(steps: Scalar, scale: Scalar, zero: Scalar = None) -> Scalar:
        value = as_expression(steps, "float32")
        return (value if zero is None else value - as_expression(zero, "float32")) * scale

    operands = [integers, scale] if zero is None else [integers, scale, zero]
    return mapped("dequantize", Function(fold, scalar), operands, "float32")


def _repeated(parameter: Tensor, quantization: Quantization) -> Tensor:
    axis, size = quantization.axis, quantization.integers.shape[quantization.axis]
    block_size = quantization.block_size
    return for_each_element(parameter, axis, block_size, size) if parameter.rank else parameter


def for_each_element(parameter: Tensor, axis: int, block_size: int, size: Scalar) -> Tensor:
    """A parameter that is given for each block along an axis of this size."""
    blocks = parameter.shape[axis]
    repeated = expand(
        unsqueeze(parameter, axis + 1), replaced(parameter.shape, axis, blocks, block_size)
    )
    joined = reshape(repeated, replaced(parameter.shape, axis, blocks * block_size))
    return narrow(joined, axis, 0, size)


def unless_zero(zero: Tensor | None) -> Tensor | None:
    """None if the zero point moves nothing, and one number if it is the same all over."""
    if zero is None or zero.constant is None or zero.is_empty:
        return zero
    first = zero.constant.flat[0]
    if (zero.constant != first).any():
        return zero
    return zero.builder.known(np.asarray(first), zero.dtype) if first else None


def centered(x: Tensor, zero: Tensor | None, dtype: str = "int32") -> Tensor:
    if (zero := unless_zero(zero)) is None:
        return cast(x, dtype)
    wide = dtype if is_float(dtype) else "int32"
    function = Function(
        lambda a, b: a.astype(wide) - b.astype(wide),
        lambda a, b: as_expression(a, wide) - as_expression(b, wide),
    )
    return mapped("center", function, [x, zero], dtype)


def rounded(
    x: Tensor, zero: Tensor | None, dtype: str, limits: tuple[int, int] | None = None
) -> Tensor:
    """The nearest integer, ties to even, moved by the zero point and held within the `limits`.

    Those are the type's own unless they are given. NaN becomes the lower one.
    """
    if is_float(dtype):
        raise Unsupported(f"it quantizes to {dtype}", "Quantize the model to integers instead.")
    low, high = limits or integer_range(dtype)

    def fold(value: np.ndarray, zero: np.ndarray | int = 0) -> np.ndarray:
        moved = np.rint(value).astype(np.float64) + np.asarray(zero).astype(np.int64)
        return np.fmin(np.fmax(moved, low), high)

    def scalar(value: Scalar, zero: Scalar = None) -> Scalar:
        shift = as_expression(0 if zero is None else zero, "int32")
        least, most = (
            as_expression(float(n), "float32") - as_expression(shift, "float32")
            for n in (low, min(high, _LARGEST_INT32))
        )
        # In this order, each of the two is one instruction of a CPU.
        above = select(value > least, value, least)
        return as_expression(tirx.nearbyint(select(above < most, above, most)), "int32") + shift

    zero = unless_zero(zero)
    return mapped("round", Function(fold, scalar), [x] if zero is None else [x, zero], dtype)


# The largest float32 that is an int32 too.
_LARGEST_INT32 = 2**31 - 2**7


def note_clipped(result: Tensor, source: Tensor, low: float, high: float) -> None:
    """Rounding can then clip as it saturates, at no cost."""
    result.builder.once(("clipped", result), lambda: (source, low, high))


def note_joined(result: Tensor, parts: list[Tensor], axis: int) -> None:
    """Each part can then be rounded by the kernel that computes it."""
    result.builder.once(("joined", result), lambda: (parts, axis))


def quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    """The integers for float32 values, under a scale and a zero point that broadcast to them."""
    zero, builder = unless_zero(zero), x.builder
    step, shift = single_number(scale), 0 if zero is None else single_number(zero)
    if step is None or shift is None or not is_ordinary(step) or is_float(dtype):
        return rounded(x / scale, zero, dtype)
    if joined := builder.once(("joined", x), lambda: None):
        return concat([quantized(part, scale, zero, dtype) for part in joined[0]], joined[1])
    limits = integer_range(dtype)
    if clipped := builder.once(("clipped", x), lambda: None):
        x, *bounds = clipped
        with np.errstate(over="ignore"):
            steps = np.rint(np.array(bounds, np.float32) / np.float32(step)) + shift
        low, high = np.clip(steps, *limits).astype(int).tolist()
        limits = low, high
    if not (old := x.quantization) or old.block_size or not old.scale.is_constant:
        return rounded(x / scale, zero, dtype, limits)
    if limits == integer_range(dtype) and numbers_of(old) == (dtype, step, shift):
        return old.integers
    rescaled = dequantized(dataclasses.replace(old, scale=old.scale / scale))
    return rounded(rescaled, zero, dtype, limits)


def single_number(x: Tensor) -> float | None:
    return float(x.constant.item()) if x.constant is not None and x.constant.size == 1 else None


def is_ordinary(scale: float) -> bool:
    """Whether steps of this size keep their order, and stay apart, as float32."""
    return 1e-30 < scale < 1e30


def numbers_of(quantization: Quantization | None) -> tuple[str, float, float] | None:
    """The type, scale and zero point, if the whole tensor has one of each, and they are known."""
    if quantization is None:
        return None
    scale, zero = single_number(quantization.scale), quantization.zero
    shift = 0 if zero is None else single_number(zero)
    if scale is None or shift is None or not is_ordinary(scale):
        return None
    return quantization.integers.dtype, scale, shift


def rearranged(quantization: Quantization, move: Callable[[Tensor], Tensor]) -> Quantization:
    """With the integers moved, and any scales and zero points that have axes moved alike."""
    scale, zero = quantization.scale, quantization.zero
    return dataclasses.replace(
        quantization,
        integers=move(quantization.integers),
        scale=move(scale) if scale.rank else scale,
        zero=move(zero) if zero and zero.rank else zero,
    )
