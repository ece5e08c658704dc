"""Follow a kernel's result through reshapes and transposes, so that they cost no pass of their own.

A kernel computes element (n, c, y, x). Reshapes and transposes only cut those four indices into
digits and reorder the digits, so the element's address stays a sum of digit times stride. Layouts,
broadcasting and pixel shuffle are all such sums.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

BATCH, CHANNEL, ROW, COLUMN = range(4)


@dataclass(frozen=True)
class Digit:
    """`index // divisor % extent` of one of the kernel's axes."""

    axis: int
    divisor: int
    extent: int


@dataclass(frozen=True)
class Placement:
    """Where each element lies in a flat buffer: per axis, (digit, stride) from the top down."""

    axes: tuple[tuple[tuple[Digit, int], ...], ...]

    def offset(self, axis: int, index: Any) -> Any:
        """The part of the address that `index`, a number or an expression, accounts for."""
        total: Any = 0
        for position, (digit, stride) in enumerate(self.axes[axis]):
            if stride:
                value = index // digit.divisor
                total = total + (value % digit.extent if position else value) * stride
        return total

    def pixel_offset(self, image: Any, row: Any, column: Any) -> Any:
        return self.offset(BATCH, image) + self.offset(ROW, row) + self.offset(COLUMN, column)

    def stride(self, axis: int) -> int | None:
        """The constant step along an axis, or None where it has several digits."""
        digits = self.axes[axis]
        return None if len(digits) > 1 else digits[0][1] if digits else 0

    def pixel_stride(self) -> int | None:
        """The constant step from pixel to pixel, across rows and images too, if there is one."""
        digits = [pair for axis in (BATCH, ROW, COLUMN) for pair in self.axes[axis]]
        steps = itertools.pairwise(digits)
        if any(outer != digit.extent * inner for (_, outer), (digit, inner) in steps):
            return None
        return digits[-1][1] if digits else 0


@dataclass(frozen=True)
class View:
    """A tensor that is the kernel's result rearranged: each dimension's digits, top first."""

    dimensions: tuple[tuple[Digit, ...], ...]

    @staticmethod
    def of(axes: Sequence[int], shape: Sequence[int]) -> "View":
        """The view whose dimensions are these whole axes."""
        pairs = zip(axes, shape, strict=True)
        return View(tuple((Digit(axis, 1, size),) if size > 1 else () for axis, size in pairs))

    def transposed(self, order: Sequence[int]) -> "View":
        return View(tuple(self.dimensions[i] for i in order))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None where a new dimension would end inside a digit that it does not divide."""
        digits = deque(digit for dimension in self.dimensions for digit in dimension)
        dimensions = []
        for size in shape:
            taken = []
            while size > 1:
                digit = digits.popleft()
                share = math.gcd(size, digit.extent)
                if share not in (size, digit.extent):
                    return None
                if (rest := digit.extent // share) > 1:
                    digits.appendleft(Digit(digit.axis, digit.divisor, rest))
                taken.append(Digit(digit.axis, digit.divisor * rest, share))
                size //= share
            dimensions.append(tuple(taken))
        return View(tuple(dimensions))

    def placement(self, strides: Sequence[int]) -> Placement:
        """The addresses in a buffer that has these strides for the view's dimensions."""
        placed = []
        for dimension, stride in zip(self.dimensions, strides, strict=True):
            for digit in reversed(dimension):
                placed.append((digit, stride))
                stride *= digit.extent
        placed.sort(key=lambda pair: pair[0].divisor)
        return Placement(tuple(_joined([p for p in placed if p[0].axis == a]) for a in range(4)))


def _joined(lowest_first: list[tuple[Digit, int]]) -> tuple[tuple[Digit, int], ...]:
    """Join digits that lie side by side in memory, which saves the kernel a division."""
    joined: list[tuple[Digit, int]] = []
    for digit, stride in lowest_first:
        if joined and stride == joined[-1][0].extent * joined[-1][1]:
            lower, stride = joined.pop()
            digit = Digit(digit.axis, lower.divisor, lower.extent * digit.extent)
        joined.append((digit, stride))
    return tuple(reversed(joined))


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def channels_first_order(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def broadcast_strides(shape: Sequence[int], rank: int, channels_last: bool = False) -> list[int]:
    """Strides of a dense tensor when it is broadcast to `rank` dimensions."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(
        channels_last_order(len(shape)) if channels_last else range(len(shape))
    ):
        strides[dimension] = step if shape[dimension] > 1 else 0
        step *= shape[dimension]
    return [0] * (rank - len(shape)) + strides
