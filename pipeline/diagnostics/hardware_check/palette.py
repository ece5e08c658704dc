"""Weights that look random, and shrink to almost nothing in whatever layout the compiler chose.

A layer's weights walk through one long list of numbers, times a power of two. The numbers are
distinct and exact in every precision, so each packed weight tells its place in the list. A layout
is strides, so the steps from place to place repeat, and any compressor removes them.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

# A prime, so that no layer's rows come round again before there are this many.
LENGTH = 4093
# The place of the zeros with which kernels pad their weights.
_PADDING = LENGTH


@cache
def _numbers() -> np.ndarray:
    # numpy promises that this older generator's numbers never change.
    drawn = np.random.RandomState(0).standard_normal(8 * LENGTH).astype(np.float16)
    firsts = np.sort(np.unique(drawn, return_index=True)[1])
    distinct = drawn[firsts][np.abs(drawn[firsts]) > 2**-5]
    return distinct[:LENGTH].astype(np.float32)


def seeded(shape: Sequence[int], seed: int, exponent: int) -> np.ndarray:
    numbers = np.roll(_numbers(), seed * 101) * np.float32(2.0**exponent)
    return np.resize(numbers, tuple(shape))


def checksum(weights: memoryview) -> str:
    return hashlib.sha256(weights).hexdigest()


def shrink(weights: memoryview, table: Sequence[Any]) -> list[int | None]:
    """Replaces, in place, each of the manifest's weights that is from the list by its steps.

    Gives each one's exponent, or None where it is left as it was.
    """
    exponents = []
    for array in _arrays(weights, table):
        exponent, places = _places(array)
        exponents.append(exponent)
        if exponent is not None:
            steps = np.diff(places, prepend=0) % LENGTH
            marked = np.where(places == _PADDING, steps + LENGTH, steps)
            array[:] = 0
            array.view(np.uint16)[: array.size] = marked
    return exponents


def restore(weights: memoryview, table: Sequence[Any], exponents: Sequence[int | None]) -> None:
    for array, exponent in zip(_arrays(weights, table), exponents, strict=True):
        if exponent is not None:
            marked = array.view(np.uint16)[: array.size]
            places = np.cumsum(marked, dtype=np.int64) % LENGTH
            places[marked >= LENGTH] = _PADDING
            array[:] = _scaled(exponent, array.dtype)[places]


def _arrays(weights: memoryview, table: Sequence[Any]) -> list[np.ndarray]:
    return [np.frombuffer(weights, w.dtype, math.prod(w.shape), w.offset) for w in table]


def _scaled(exponent: int, dtype: np.dtype) -> np.ndarray:
    return np.append(_numbers() * 2.0**exponent, 0).astype(dtype)


def _places(array: np.ndarray) -> tuple[int | None, np.ndarray]:
    if array.dtype.kind != "f" or array.size < LENGTH:
        return None, array
    ratio = float(np.abs(array).max()) / float(np.abs(_numbers()).max())
    # Each number is looked up as a half, so it must fit one.
    if not 0 < ratio < 2**12:
        return None, array
    exponent = round(math.log2(ratio))
    numbers = _scaled(exponent, array.dtype)
    by_bits = np.zeros(1 << 16, np.int16)
    by_bits[numbers.astype(np.float16).view(np.uint16)] = np.arange(LENGTH + 1)
    places = by_bits[array.astype(np.float16).view(np.uint16)]
    return (exponent if numbers[places].tobytes() == array.tobytes() else None), places
