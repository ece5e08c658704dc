"""Keep a quantized epilogue's conversions off the GPU's slow unit.

A multiprocessor may convert only 16 numbers a cycle. An epilogue that rounds twice and adds a
residual would convert each result seven times, which takes longer than a 1x1 layer's products.
"""

from targets.cuda.device import named
from targets.ir.dtypes import BYTE_TYPES
from targets.ir.terms import Binary, Call, Cast, Constant, Op, Select, Term, Value, dtype_of
from targets.ir.traversal import rebuilt

# The functions of bytes.h are exact below this.
_SMALL = 2**22


def with_cheap_conversions(value: Value) -> Value:
    """The same value. Small integers and floats become each other by an addition."""
    done: dict[Term, Value] = {}

    def convert(term: Term) -> Value:
        if term not in done:
            done[term] = _cheaper(rebuilt(term, convert))
        return done[term]

    return convert(value) if isinstance(value, Term) else value


def _cheaper(term: Value) -> Value:
    match term:
        case Cast(dtype="float32", value=integer) if _is_byte(integer):
            return Call("float32", named("small_to_float"), (integer,), is_intrinsic=False)
        case Cast(dtype="int32", value=Call(function="tirx.nearbyint", arguments=(x,))):
            if _is_clamped(x):
                return Call("int32", named("nearest_small"), (x,), is_intrinsic=False)
    return term


def _is_byte(value: Value) -> bool:
    if isinstance(value, Cast) and value.dtype == "int32":
        value = value.value
    return dtype_of(value) in BYTE_TYPES


def _is_clamped(value: Value) -> bool:
    """Whether it is a float32 between two small numbers, as quantizing makes it, and no NaN."""
    match value:
        case Select(
            dtype="float32",
            condition=below,
            if_true=Select(condition=over, if_true=x, if_false=Constant() as low) as above,
            if_false=Constant() as high,
        ):
            is_small = abs(low.number) < _SMALL and abs(high.number) < _SMALL
            return is_small and _is_less(over, low, x) and _is_less(below, above, high)
    return False


def _is_less(condition: Term, smaller: Value, larger: Value) -> bool:
    spellings = (Op.LESS, smaller, larger), (Op.GREATER, larger, smaller)
    return isinstance(condition, Binary) and (condition.op, *condition.operands) in spellings
