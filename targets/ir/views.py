"""The algebra of reshapes and transposes, by which they cost no pass over memory.

A kernel computes element (n, c, y, x). Reshapes and transposes only cut those indices into
digits and reorder the digits, so the element's address stays a sum of digit times stride. Layouts,
broadcasting and pixel shuffle are all such sums.
"""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from targets.ir.expressions import in_kernel
from targets.ir.indexing import quotient, size_hint
from targets.ir.terms import Size, Value, monomials, polynomial

BATCH, CHANNEL, ROW, COLUMN, PLANE = range(5)
CHANNELS_LAST = (BATCH, PLANE, ROW, COLUMN, CHANNEL)


@dataclass(frozen=True)
class Digit:
    """`index // divisor % extent` of one of the kernel's axes."""

    axis: int
    divisor: Size
    extent: Size


@dataclass(frozen=True)
class Placement:
    """Where each element lies in a flat buffer: per axis, (digit, stride) from the top down."""

    axes: tuple[tuple[tuple[Digit, Size], ...], ...]
    start: Value = 0

    def offset(self, axis: int, index: Any) -> Any:
        """The part of the address that `index`, a number or an expression, accounts for."""
        total: Any = 0
        for position, (digit, stride) in enumerate(self.axes[axis]):
            if stride:
                value = index // in_kernel(digit.divisor)
                value = value % in_kernel(digit.extent) if position else value
                total = total + value * in_kernel(stride)
        return total

    def pixel_offset(self, image: Any, row: Any, column: Any, plane: Any = 0) -> Any:
        """The address of a pixel's first channel."""
        indices = zip((BATCH, PLANE, ROW, COLUMN), (image, plane, row, column), strict=True)
        return sum((self.offset(*pair) for pair in indices), in_kernel(self.start))

    def stride(self, axis: int) -> Size | None:
        """The constant step along an axis, or None where it has several digits."""
        digits = self.axes[axis]
        return None if len(digits) > 1 else digits[0][1] if digits else 0

    def whole_stride(self, axis: int) -> Size:
        """The step along an axis that no reshape has cut, as none of a convolution's source is."""
        stride = self.stride(axis)
        assert stride is not None
        return stride

    def in_pairs(self) -> "Placement | None":
        """The same in units of two neighbouring channels, if each pixel starts at an even place."""

        def halved(value: Value) -> Value:
            return polynomial((number // 2, factors) for number, factors in monomials(value))

        steps = [step for axis in CHANNELS_LAST[:-1] for _, step in self.axes[axis]]
        numbers = (number for value in (self.start, *steps) for number, _ in monomials(value))
        if self.stride(CHANNEL) != 1 or any(number % 2 for number in numbers):
            return None
        axes = (
            own if axis == CHANNEL else tuple((digit, halved(step)) for digit, step in own)
            for axis, own in enumerate(self.axes)
        )
        return Placement(tuple(axes), halved(self.start))

    def pixel_stride(self) -> Size | None:
        """The constant step from pixel to pixel, across rows and images too, if there is one."""
        digits = [pair for axis in CHANNELS_LAST[:-1] for pair in self.axes[axis]]
        steps = itertools.pairwise(digits)
        if any(outer != digit.extent * inner for (_, outer), (digit, inner) in steps):
            return None
        return digits[-1][1] if digits else 0


@dataclass(frozen=True)
class View:
    """A tensor that is another one rearranged. It lists each dimension's digits, top first."""

    dimensions: tuple[tuple[Digit, ...], ...]

    @staticmethod
    def of(axes: Sequence[int], shape: Sequence[Size]) -> "View":
        """The view whose dimensions are these whole axes."""
        pairs = zip(axes, shape, strict=True)
        return View(tuple((Digit(axis, 1, size),) if size != 1 else () for axis, size in pairs))

    @staticmethod
    def whole(shape: Sequence[Size]) -> "View":
        """The view of a tensor as it is."""
        return View.of(range(len(shape)), shape)

    def groups(self, shape: Sequence[Size]) -> list[list[int]] | None:
        """If a reshape only merges dimensions, the axes that each new dimension is made of."""
        if (merged := self.reshaped(shape)) is None:
            return None
        groups = [[digit.axis for digit in digits] for digits in merged.dimensions]
        cuts_nothing = sum(map(len, groups)) == sum(map(len, self.dimensions))
        return groups if cuts_nothing else None

    def transposed(self, order: Sequence[int]) -> "View":
        return View(tuple(self.dimensions[i] for i in order))

    def reshaped(self, shape: Sequence[Size]) -> "View | None":
        """None where a new dimension would end inside a digit that it does not divide."""
        digits = deque(digit for dimension in self.dimensions for digit in dimension)
        dimensions = []
        for size in shape:
            taken = []
            while size != 1:
                if not digits:
                    return None
                digit = digits.popleft()
                if (left := quotient(size, digit.extent)) is not None:
                    taken.append(digit)
                elif (rest := quotient(digit.extent, size)) is not None:
                    digits.appendleft(Digit(digit.axis, digit.divisor, rest))
                    taken.append(Digit(digit.axis, digit.divisor * rest, size))
                else:
                    return None
                size = left or 1
            dimensions.append(tuple(taken))
        return None if digits else View(tuple(dimensions))

    def strides(self, steps: Mapping[int, Size]) -> tuple[Size, ...] | None:
        """The dimensions' strides, given the axes'. None if a dimension's digits lie apart."""

        def stride(digit: Digit) -> Size:
            return steps[digit.axis] * digit.divisor

        for digits in self.dimensions:
            if any(stride(a) != stride(b) * b.extent for a, b in itertools.pairwise(digits)):
                return None
        return tuple(stride(digits[-1]) if digits else 0 for digits in self.dimensions)

    def placement(self, strides: Sequence[Size], start: Value = 0) -> Placement:
        """The addresses in a buffer that has these strides for the view's dimensions."""
        placed: list[tuple[Digit, Size]] = []
        for dimension, stride in zip(self.dimensions, strides, strict=True):
            for digit in reversed(dimension):
                placed.append((digit, stride))
                stride *= digit.extent
        placed.sort(key=lambda pair: size_hint(pair[0].divisor, least=2))
        axes = (_joined([pair for pair in placed if pair[0].axis == a]) for a in range(PLANE + 1))
        return Placement(tuple(axes), start)

    def channels_last_order(self) -> tuple[int, ...]:
        """The order of the dimensions that is closest to the kernel's own, channels last."""

        def rank(dimension: int) -> tuple[int, int]:
            if not (digits := self.dimensions[dimension]):
                return -1, 0
            return CHANNELS_LAST.index(digits[0].axis), -size_hint(digits[0].divisor, least=2)

        return tuple(sorted(range(len(self.dimensions)), key=rank))


def _joined(lowest_first: list[tuple[Digit, Size]]) -> tuple[tuple[Digit, Size], ...]:
    """Join digits that lie side by side in memory, which saves the kernel a division."""
    joined: list[tuple[Digit, Size]] = []
    for digit, stride in lowest_first:
        if joined and stride == joined[-1][0].extent * joined[-1][1]:
            lower, stride = joined.pop()
            digit = Digit(digit.axis, lower.divisor, lower.extent * digit.extent)
        joined.append((digit, stride))
    return tuple(reversed(joined))
