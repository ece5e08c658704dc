"""What the planner must recognise in a quantized graph, so that its tensors stay in 8 bits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from targets.ir.conv_task import FEW_WIDE_PAIRS, LARGEST_PAIR, RARE_WIDE_PAIRS, epilogue_sum
from targets.ir.dtypes import BYTE_TYPES, FP32
from targets.ir.indexing import own_axes
from targets.ir.strided import Strided
from targets.ir.tasks import Declined
from targets.ir.terms import Binary, Cast, Constant, Element, Op, Term, Value, binary, constant
from targets.ir.traversal import rebuilt, substituted
from targets.plan.formulas import Formula
from targets.plan.fusion import Fusion
from targets.plan.inlining import Deferred

# The types of an epilogue's operands, and of its result, in a graph that has int8 layers.
EPILOGUE_TYPES = (FP32.dtype, "int32", *BYTE_TYPES)
# A formula of more terms than this is worth a kernel of its own.
MAX_CHEAP_TERMS = 12
# About this many of a layer's weights stand for all of them.
_SAMPLED_WEIGHTS = 2**17

Makers = Mapping[relax.Expr, Formula]


def bytes_of(source: relax.Expr, makers: Makers) -> tuple[relax.Expr, int]:
    """The bytes that an int8 layer's source is made of, and the zero point taken from them."""
    if str(source.ty.dtype) in BYTE_TYPES:
        return source, 0
    if formula := makers.get(source):
        match formula.body:
            # TVM writes the subtraction of a negative number as an addition.
            case Binary(
                op=Op.SUBTRACT | Op.ADD as op, left=Cast(value=Element() as read), right=zero
            ):
                number = zero.value if isinstance(zero, Cast) else zero
                is_in_place = read.dtype in BYTE_TYPES and read.index == own_axes(formula.shape)
                if is_in_place and isinstance(number, Constant):
                    sign = 1 if op is Op.SUBTRACT else -1
                    return formula.inputs[read.source], sign * int(number.number)
    raise Declined("its weights have 8 bits, but its input does not")


def wide_pairs_of(layer: Fusion) -> float:
    """Its task's `wide_pairs`. Neighbours are those along the channels, and then along the taps."""
    weights = layer.weights
    if not layer.is_int8 or layer.shape.groups > 1 or not isinstance(weights, np.ndarray):
        return 1.0
    sample = np.moveaxis(weights[:: weights.size // _SAMPLED_WEIGHTS + 1], 1, -1)
    rows = sample.reshape(len(sample), -1).astype(np.int16)
    is_wide = np.abs(rows[:, :-1:2] + rows[:, 1::2]) > LARGEST_PAIR
    shares = RARE_WIDE_PAIRS, FEW_WIDE_PAIRS, 1.0
    return next(share for share in shares if is_wide.sum() <= share * is_wide.size)


def is_cheap_operand(value: relax.Expr, makers: Makers, depth: int = 3) -> bool:
    """Whether an epilogue does better to compute this than to read it.

    That is so if it is made in a few steps from bytes, constants and smaller tensors, as a
    dequantized residual is, or the product of a row's scale and a column's.
    """
    formula = makers.get(value)
    if not depth or not formula or str(value.ty.dtype) in BYTE_TYPES:
        return False
    if not formula.is_elementwise or formula.is_slow or len(formula.terms) > MAX_CHEAP_TERMS:
        return False
    own = frozenset(own_axes(formula.shape)) - {0}
    return all(
        read.dtype in EPILOGUE_TYPES
        and (
            read.dtype in BYTE_TYPES
            or read.axes < own
            or isinstance(formula.inputs[read.source], tvm.ir.GenericConst)
            or is_cheap_operand(formula.inputs[read.source], makers, depth - 1)
        )
        for read in formula.reads
    )


@dataclass(frozen=True)
class Prologue:
    """`term` makes a byte of each float of `source`, and so stands for the `computed` values."""

    source: relax.Expr
    term: Value
    computed: tuple[relax.Expr, ...]


def prologue_of(
    value: relax.Expr, lookup: Callable[[relax.Expr], Strided | Deferred]
) -> Prologue | None:
    """If these bytes are yet to be made, each from the same element of floats that are stored."""
    element = epilogue_sum(FP32.dtype)
    steps: list[tuple[relax.Expr, Formula]] = []
    while isinstance(found := lookup(value), Deferred):
        formula = found.formula
        is_in_place = [read.index for read in formula.reads] == [own_axes(formula.shape)]
        if not is_in_place or not formula.is_elementwise or formula.is_slow:
            return None
        steps.insert(0, (value, formula))
        value = formula.inputs[formula.reads[0].source]
    if not steps or str(value.ty.dtype) != element.dtype:
        return None
    term: Value = element
    for _, formula in steps:
        term = substituted(formula.body, {formula.reads[0]: term})
    return Prologue(value, term, tuple(each for each, _ in steps))


def with_reciprocals(epilogue: Value) -> Value:
    """Multiplies in place of dividing by a constant, which would take longer than a short sum."""
    done: dict[Term, Value] = {}

    def convert(term: Term) -> Value:
        if term not in done:
            done[term] = rebuilt(term, convert)
            match done[term]:
                case Binary(op=Op.DIVIDE, dtype="float32", left=left, right=Constant() as divisor):
                    if 1e-30 < abs(divisor.number) < 1e30:
                        factor = constant(1 / divisor.number, FP32.dtype)
                        done[term] = binary(Op.MULTIPLY, left, factor)
        return done[term]

    return convert(epilogue) if isinstance(epilogue, Term) else epilogue
