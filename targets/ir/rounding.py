"""Round sizes up, whether they are numbers or TIR expressions."""

from typing import Any


def ceil_div(a: Any, b: Any) -> Any:
    """The quotient, rounded up. `b` is positive."""
    return (a + b - 1) // b


def round_up(a: Any, multiple: int) -> Any:
    return ceil_div(a, multiple) * multiple


def largest_divisor(number: int, most: int) -> int:
    """The largest that is at most `most`, or else 1."""
    return next(each for each in range(max(min(number, most), 1), 0, -1) if number % each == 0)
