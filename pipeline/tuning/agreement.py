"""Inputs for a kernel on its own, and whether two builds agree."""

from collections.abc import Sequence

import numpy as np

from pipeline.verification.judging.comparison import Tolerance, compare_output, rounding_fraction
from targets.ir.dtypes import BF16, BYTE_TYPES, as_floats, stored_as
from targets.tuning.messages import TrialInput

# The difference allowed between two ways to build a kernel, as a fraction of its result's scale.
_EXACT, _ROUNDED = 1e-4, 1e-2
# No kernel is likely to give this, and it is too small to set a result's scale.
_UNWRITTEN = {"f": -0.0625, "i": 90, "u": 90, "b": True}


def trial_feeds(inputs: Sequence[TrialInput], signed: bool = True) -> list[np.ndarray]:
    """The last is the result, filled so that an element which is never written shows."""
    rng, arrays = np.random.default_rng(0), []
    *sources, result = inputs
    for source in sources:
        values: np.ndarray
        if "float" in source.dtype or source.is_bfloat16:
            values = rng.random(source.shape, np.float32)
            values = values * 2 - 1 if signed else values + 0.05
        elif source.holds_indices:
            values = np.zeros(source.shape)  # The one index that every table has.
        elif source.dtype == "bool":
            values = rng.random(source.shape) < 0.8
        elif source.dtype in BYTE_TYPES:  # How widely they spread decides some kernels' time.
            values = rng.integers(1, 90, source.shape)
        else:
            values = rng.integers(1, 8, source.shape)  # Never a zero divisor.
        arrays.append(_stored(np.asarray(values), source))
    unwritten = _UNWRITTEN["f" if result.is_bfloat16 else np.dtype(result.dtype).kind]
    return [*arrays, _stored(np.full(result.shape, unwritten), result)]


def _stored(values: np.ndarray, tensor: TrialInput) -> np.ndarray:
    return stored_as(values, tensor.dtype) if tensor.is_bfloat16 else values.astype(tensor.dtype)


def trial_result(stored: np.ndarray, inputs: Sequence[TrialInput]) -> np.ndarray:
    """The numbers that a kernel wrote into the last of its inputs."""
    return as_floats(stored).astype(np.float32) if inputs[-1].is_bfloat16 else stored


def trial_fraction(inputs: Sequence[TrialInput], precision: str) -> float:
    if precision == BF16.name or inputs[-1].is_bfloat16:
        return rounding_fraction(BF16.name)
    is_narrow = precision != "fp32" or any("float16" in each.dtype for each in inputs)
    return _ROUNDED if is_narrow else _EXACT


def disagreement(
    ours: Sequence[np.ndarray], expected: Sequence[np.ndarray], fraction: float
) -> str | None:
    for found, wanted in zip(ours, expected, strict=True):
        if found.shape == wanted.shape and found.tobytes() == wanted.tobytes():
            continue
        if not (comparison := compare_output("", found, wanted, Tolerance(fraction))).passed:
            return comparison.note
    return None
