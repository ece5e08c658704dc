"""Matmuls and convolutions of 8-bit integers. Their sums are exact.

The kernels take signed weights, and one constant zero point for the other factor. All other zero
points are taken out of the sum, by

    sum((x - a) * (w - b)) = sum(x * w) - b * sum(x) - a * sum(w - b)
"""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from pipeline.importer.operators.nn.convolution import convolved
from pipeline.importer.operators.nn.windows import Window
from pipeline.importer.operators.tensor.slicing import padded
from pipeline.importer.tensors.elementwise import cast
from pipeline.importer.tensors.layout import along, replaced, with_shape
from pipeline.importer.tensors.quantized import centered, unless_zero
from pipeline.importer.tensors.reductions import matmul, total
from pipeline.importer.tensors.sizes import is_static
from pipeline.importer.tensors.tensor import Tensor
from targets.ir.dtypes import BYTE_TYPES

Zero = Tensor | None


def suits_kernels(x: Tensor, weights: Tensor, weight_zero: Zero) -> bool:
    """Whether bytes that are computed meet bytes that are constant."""
    are_bytes = x.dtype in BYTE_TYPES and weights.dtype in (*BYTE_TYPES, "int4", "uint4")
    is_constant = weights.is_constant and (weight_zero is None or weight_zero.is_constant)
    return are_bytes and is_constant and x.known is None and not (x.is_empty or weights.is_empty)


def centered_weights(weights: Tensor, zero: Zero) -> np.ndarray:
    values = centered(weights, zero, "int16").constant
    assert values is not None
    return values


def _signed(values: np.ndarray, filter_axis: int) -> tuple[np.ndarray, np.ndarray]:
    """int8 weights, and for each filter what must be added to them to give these values."""
    others = tuple(axis for axis in range(values.ndim) if axis != filter_axis)
    low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
    shifts = np.minimum(low + 128, 0) + np.maximum(high - 127, 0)
    return (values - shifts).astype(np.int8), shifts.astype(np.int32).ravel()


def _is_one_constant(zero: Zero) -> bool:
    return zero is None or (zero.is_constant and zero.rank == 0)


def _source(x: Tensor, zero: Zero) -> Tensor:
    """The planner finds the bytes and their zero point in this, so it is never computed.

    It looks only within one function, so a branch or a loop makes its own.
    """
    key = "source", x.builder.scope, x, zero
    return x if zero is None else x.builder.once(key, lambda: centered(x, zero))


def integer_matmul(a: Tensor, b: Tensor, a_zero: Zero, b_zero: Zero) -> Tensor:
    """The zero points are shaped to broadcast: one for each row of `a`, or each column of `b`."""
    a_zero, b_zero, builder = unless_zero(a_zero), unless_zero(b_zero), a.builder
    varies_in_sum = (a_zero and a_zero.shape[-1:] not in ((), (1,))) or (
        b_zero and b_zero.shape[-2:-1] not in ((), (1,))
    )
    if not suits_kernels(a, b, b_zero) or a.rank < 2 or b.rank != 2 or varies_in_sum:
        return matmul(centered(a, a_zero, "int16"), centered(b, b_zero, "int16"))
    whole = centered_weights(b, b_zero)
    weights, shifts = _signed(whole, filter_axis=1)
    a = with_shape(a, (*a.shape[:-1], b.shape[0]), "the first factor")
    source = _source(a, a_zero) if _is_one_constant(a_zero) else a
    factors = map(builder.value, (source, builder.known(weights)))
    sums = builder.emit(relax.op.matmul(*factors, "int32"), "int32")
    if shifts.any():
        rows = builder.once(("row sums", source), lambda: total(cast(source, "int32"), [-1]))
        sums += rows * builder.known(shifts)
    if a_zero is not None and not _is_one_constant(a_zero):
        sums -= _as_int32(a_zero) * builder.known(whole.sum(0, dtype=np.int32))
    return sums


def _as_int32(zero: Tensor) -> Tensor:
    return zero.builder.once(("as int32", zero), lambda: cast(zero, "int32"))


def integer_conv(
    x: Tensor,
    weights: Tensor,
    x_zero: Zero,
    weight_zero: Zero,
    windows: Sequence[Window],
    group: int,
) -> Tensor:
    """`x` has one zero point, and the weights one for each filter at most."""
    x_zero, builder = unless_zero(x_zero), x.builder
    whole = centered_weights(weights, weight_zero)
    signed, shifts = _signed(whole, filter_axis=0)
    before, after = [w.before for w in windows], [w.after for w in windows]
    if not _is_one_constant(x_zero) or not is_static([*before, *after]):
        x = padded(x, [0, 0, *before], [0, 0, *after], x_zero)
        windows = [w.unpadded() for w in windows]
    source = _source(x, x_zero) if _is_one_constant(x_zero) else x
    sums = convolved(source, builder.known(signed), windows, group, "int32")
    if shifts.any():
        # With one group, all filters see the same window.
        ones = np.ones(signed.shape if group > 1 else replaced(signed.shape, 0, 1), np.int8)
        in_window = convolved(source, builder.known(ones), windows, group, "int32")
        sums += in_window * along(builder.known(shifts), 1, x.rank)
    if x_zero is not None and not _is_one_constant(x_zero):
        by_filter = whole.reshape(len(whole), -1).sum(1, dtype=np.int32)
        sums -= _as_int32(x_zero) * along(builder.known(by_filter), 1, x.rank)
    return sums
