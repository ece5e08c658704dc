"""Rewrite the terms that make and read bytes, into equal ones that take fewer instructions."""

from dataclasses import dataclass

import numpy as np

from targets.ir.dtypes import BYTE_TYPES, DType
from targets.ir.terms import (
    Binary,
    Branch,
    Call,
    Cast,
    Constant,
    Op,
    Reduce,
    Select,
    Term,
    Value,
    binary,
    constant,
    dtype_of,
)
from targets.ir.traversal import rebuilt, substituted

# Adding this to a float under 2**22 rounds it, ties to even, and leaves it in the lowest bits.
_ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class _Rounding:
    """A byte that is `round(clamped) + shift`, with no need to wrap round."""

    clamped: Term
    shift: int

    def plus_rounder(self, extra: int = 0) -> Term:
        return binary(Op.ADD, self.clamped, constant(_ROUNDER + extra, "float32"))


def with_quick_bytes(value: Value) -> Value:
    done: dict[Term, Value] = {}

    def convert(term: Term) -> Value:
        if term not in done:
            quick = _rounded_to_byte(term) or _rounded_to_float(term) or _narrowed_extreme(term)
            done[term] = rebuilt(quick or term, convert)
        return done[term]

    return convert(value) if isinstance(value, Term) else value


def before_saturating(value: Value) -> tuple[Value, int] | None:
    """For a value that rounds to a byte: the float to round, and the shift to add.

    The float may be NaN, or too low for the byte, wherever the result is the lowest byte.
    """
    if not (rounding := _rounding_in(value)):
        return None
    clamped = rounding.clamped
    assert isinstance(clamped, Select) and isinstance(clamped.if_true, Select)
    above, low = clamped.if_true, clamped.if_true.if_false
    assert isinstance(low, Constant)
    is_lowest = round(low.number) + rounding.shift == np.iinfo(dtype_of(value)).min
    x, high = above.if_true if is_lowest else above, clamped.if_false
    below = Select("float32", Binary(Op.LESS, "bool", high, x), high, x)
    return with_quick_bytes(below), rounding.shift


def _rounding_in(term: Value) -> _Rounding | None:
    if not isinstance(term, Cast) or term.dtype not in BYTE_TYPES:
        return None
    match term.value:
        case Binary(Op.ADD, "int32", whole, Constant() as number):
            shift = int(number.number)
        case whole:
            shift = 0
    match whole:
        case Cast("int32", Call("float32", "tirx.nearbyint", (Term() as clamped,))):
            limits, ends = _limits_of(clamped), np.iinfo(term.dtype)
            fits = limits and all(ends.min <= limit + shift <= ends.max for limit in limits)
            return _Rounding(_above_zero_by_max(clamped), shift) if fits else None
    return None


def _above_zero_by_max(clamped: Term) -> Term:
    """LLVM takes two instructions for a lower limit of 0, and one for another that rounds to 0."""
    match clamped:
        case Select(_, _, Select(_, _, x, Constant() as low) as above, _) if low.number == 0:
            near = constant(-0.25, "float32")
            other = Select("float32", Binary(Op.LESS, "bool", near, x), x, near)
            replaced = substituted(clamped, {above: other})
            assert isinstance(replaced, Term)
            return replaced
    return clamped


def _limits_of(clamped: Term) -> tuple[float, float] | None:
    """The constants that it lies between, even where what it clamps is NaN."""
    match clamped:
        case Select(_, test, Select(_, inner, x, Constant() as low) as above, Constant() as high):
            wanted = Binary(Op.LESS, "bool", above, high), Binary(Op.LESS, "bool", low, x)
            return (low.number, high.number) if (test, inner) == wanted else None
    return None


def _rounded_to_byte(term: Term) -> Term | None:
    """One addition rounds and converts. It takes in an even shift, which moves no tie."""
    if not (rounding := _rounding_in(term)):
        return None
    odd = rounding.shift % 2
    bits = Call("int32", "tirx.reinterpret", (rounding.plus_rounder(rounding.shift - odd),))
    return Cast(term.dtype, binary(Op.ADD, bits, constant(odd, "int32")) if odd else bits)


def _rounded_to_float(term: Term) -> Term | None:
    """A value that is quantized and dequantized again need not leave the floats."""
    match term:
        case Binary(Op.SUBTRACT, "float32", floats, Constant() as number):
            zero = number.number
        case floats:
            zero = 0
    if not isinstance(floats, Cast) or floats.dtype != "float32" or zero not in range(-256, 256):
        return None
    if not (rounding := _rounding_in(_before_widening(floats.value))):
        return None
    moved = constant(_ROUNDER + zero - rounding.shift, "float32")
    return binary(Op.SUBTRACT, rounding.plus_rounder(), moved)


def _before_widening(value: Value) -> Value:
    return value.value if isinstance(value, Cast) and value.dtype == "int32" else value


def _narrowed_extreme(term: Term) -> Term | None:
    """The largest or smallest of some bytes is found in bytes, of which a register holds more."""
    match term:
        case Cast(dtype, Binary(Op.MAX, "int32", Binary(Op.MIN, _, Reduce() as found, high), low)):
            if dtype not in BYTE_TYPES or found.op not in (Op.MAX, Op.MIN):
                return None
            if (low, high) != tuple(constant(end, "int32") for end in _ends_of(dtype)):
                return None
            start, body = _saturated(found.init, dtype), _saturated(found.body, dtype)
            return Reduce(found.op, dtype, start, found.over, body) if start and body else None
    return None


def _ends_of(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _saturated(value: Value, dtype: DType) -> Value | None:
    """An int32 value that is made of bytes and constants, as the nearest byte."""
    if isinstance(value, Constant):
        return constant(np.clip(value.number, *_ends_of(dtype)), dtype)
    if isinstance(value, Branch):
        yes, no = _saturated(value.if_true, dtype), _saturated(value.if_false, dtype)
        return Branch(dtype, value.condition, yes, no) if yes and no else None
    return value.value if isinstance(value, Cast) and dtype_of(value.value) == dtype else None
