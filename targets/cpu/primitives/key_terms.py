"""Rewrite the terms that find the largest float by its integer key, to compare the floats.

`sort_key` suits every back end, but takes twice the instructions of a maximum that keeps NaN.
"""

import math

import numpy as np

from targets.ir.dtypes import INDEX, DType
from targets.ir.terms import (
    Binary,
    Branch,
    Call,
    Cast,
    Op,
    Reduce,
    Select,
    Term,
    Value,
    binary,
    constant,
)
from targets.ir.traversal import rebuilt

_INTEGERS = np.iinfo(np.int32)
_BOTTOM = constant(_INTEGERS.min, "int32")
_KEY_OF_LOWEST = constant(-int(np.float32(math.inf).view(np.int32)), "int32")
_LOWEST = constant(-math.inf, "float32")


def without_keys(value: Value) -> Value:
    done: dict[Term, Value] = {}

    def convert(term: Term) -> Value:
        if term not in done:
            done[term] = rebuilt(_largest(term) or _is_largest(term) or term, convert)
        return done[term]

    return convert(value) if isinstance(value, Term) else value


def _largest(term: Term) -> Term | None:
    """`from_sort_key` of the largest key."""
    match term:
        case Select("float32", _, _, Call(_, _, (Reduce() as keys,))) if term is _from_key(keys):
            return _of_floats(keys)
    return None


def _is_largest(term: Term) -> Term | None:
    """Whether a key is the largest, as ArgMax asks. TVM has widened both sides."""
    match term:
        case Binary(Op.EQUAL, _, key, Cast(_, Reduce() as keys)):
            if (x := _float_of(key)) and (found := _of_floats(keys)):
                both_are_nan = Binary(Op.AND, "bool", _is_nan(x), _is_nan(found))
                return Binary(Op.OR, "bool", Binary(Op.EQUAL, "bool", x, found), both_are_nan)
    return None


def _of_floats(keys: Reduce) -> Reduce | None:
    if (keys.op, keys.init) != (Op.MAX, _BOTTOM):
        return None
    match keys.body:
        case Branch(_, is_inside, key, padding) if padding is _BOTTOM and (x := _float_of(key)):
            body: Term | None = Branch("float32", is_inside, x, _LOWEST)
        case key:
            body = _float_of(key)
    return Reduce(Op.MAXIMUM, "float32", _LOWEST, keys.over, body) if body else None


def _float_of(key: Value) -> Term | None:
    match key:
        case Select("int32" | "int64" as dtype, Call(_, _, (Term() as x,))) if x.dtype == "float32":
            return x if key is _key(x, dtype) else None
    return None


def _key(x: Term, dtype: DType) -> Term:
    bits, top = _reinterpreted("int32", x), constant(_INTEGERS.max, dtype)
    wide = bits if dtype == "int32" else Cast(dtype, bits)
    magnitude = binary(Op.BIT_AND, wide, top)
    negative = magnitude * -1 if dtype == INDEX else _negated(magnitude)
    return Select(dtype, _is_nan(x), top, Select(dtype, _is_negative(bits), negative, wide))


def _from_key(key: Term) -> Term:
    magnitude = _reinterpreted("float32", _negated(binary(Op.MAX, key, _KEY_OF_LOWEST)))
    return Select("float32", _is_negative(key), _negated(magnitude), _reinterpreted("float32", key))


def _reinterpreted(dtype: str, x: Term) -> Term:
    return Call(dtype, "tirx.reinterpret", (x,), is_intrinsic=True)


def _is_nan(x: Term) -> Term:
    return Call("bool", "tirx.isnan", (x,), is_intrinsic=True)


def _is_negative(x: Term) -> Term:
    return Binary(Op.LESS, "bool", Cast(INDEX, x), 0)


def _negated(x: Term) -> Term:
    return binary(Op.MULTIPLY, x, constant(-1, x.dtype))
