"""A node as a formula for one element of its result, so that it can be put inside another."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import relax

from targets.ir.dtypes import BYTE_TYPES, FP32, DType
from targets.ir.indexing import own_axes, stride_along
from targets.ir.terms import (
    Axis,
    Binary,
    Branch,
    Cast,
    Constant,
    Element,
    Op,
    Polynomial,
    Reduce,
    Select,
    Shape,
    Symbol,
    Term,
    Value,
    is_slow,
    monomials,
)
from targets.ir.traversal import walk

Kind = Literal["plain", "softmax", "matmul", "concat"]
# A scale beyond this, or its reciprocal, may be what keeps a matmul finite.
MAX_SCALE = 1e4
# A read and its cast, a zero point and its cast, a scale, and two operations.
_DEQUANTIZATION_TERMS = 7


@dataclass(frozen=True)
class Formula:
    """`body` is over `own_axes(shape)`, and reads its `inputs` through `Element` terms.

    A concatenation has no body: it lays its inputs along `joined_axis`.
    """

    shape: Shape
    dtype: DType
    inputs: tuple[relax.Expr, ...]
    body: Value
    kind: Kind = "plain"
    joined_axis: int = 0

    @functools.cached_property
    def terms(self) -> list[Term]:
        return walk(self.body)

    @property
    def reads(self) -> list[Element]:
        return [term for term in self.terms if isinstance(term, Element)]

    @property
    def reduces(self) -> bool:
        return any(isinstance(term, Reduce) for term in self.terms)

    @property
    def is_cast(self) -> bool:
        """Whether it only reads one element, and converts it."""
        return isinstance(self.body, Cast) and self.reads == [self.body.value]

    @property
    def cast_from(self) -> DType | None:
        """The type of its input, if it only converts each element in its place."""
        is_in_place = self.is_cast and self.reads[0].index == own_axes(self.shape)
        return self.reads[0].dtype if is_in_place else None

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether it reads each input in its own place, or by broadcasting, and no position."""
        own = own_axes(self.shape)
        outside_reads = walk(self.body, enters=lambda term: not isinstance(term, Element))
        if self.kind != "plain" or any(
            isinstance(t, Axis | Reduce | Branch) for t in outside_reads
        ):
            return False
        indices = ([i for i in read.index if i != 0] for read in self.reads)
        return all(len(moving) == len(set(moving) & set(own)) for moving in indices)

    @functools.cached_property
    def is_dequantization(self) -> bool:
        """Whether it makes floats of one tensor of bytes, by a zero point and a scale at most."""
        is_of_bytes = [read.dtype in BYTE_TYPES for read in self.reads] == [True]
        is_short = len(self.terms) - len(self.shape) <= _DEQUANTIZATION_TERMS and not self.is_slow
        return is_of_bytes and self.dtype == FP32.dtype and is_short and self.is_elementwise

    @property
    def is_slow(self) -> bool:
        return any(map(is_slow, self.terms))

    @functools.cached_property
    def is_view(self) -> bool:
        """Whether it only reads one tensor, at equal steps."""
        if not isinstance(read := self.body, Element) or self.reads != [read]:
            return False
        is_linear = all(isinstance(t, Polynomial | Axis | Symbol) for t in walk(read.index))
        steps = [stride_along(i, own) for i in read.index for own in read.axes]
        return is_linear and all(step is not None and len(monomials(step)) < 2 for step in steps)

    @property
    def scale(self) -> float | None:
        """The constant that it multiplies each element of its input by, if that is all it does."""
        match self.body:
            case (
                Binary(op=Op.MULTIPLY | Op.DIVIDE as op, left=read, right=Constant() as factor)
                | Binary(op=Op.MULTIPLY as op, left=Constant() as factor, right=read)
            ) if self.reads == [read] and self.reads[0].index == own_axes(self.shape):
                if 1 / MAX_SCALE < abs(factor.number) < MAX_SCALE:
                    return factor.number if op is Op.MULTIPLY else 1 / factor.number
        return None

    @property
    def exact_scale(self) -> float | None:
        """Its `scale`, unless that is a rounded reciprocal."""
        if not (scale := self.scale) or self.dtype not in ("float32", "float64"):
            return None
        is_product = isinstance(self.body, Binary) and self.body.op is Op.MULTIPLY
        return scale if is_product or abs(math.frexp(scale)[0]) == 0.5 else None

    @property
    def moved_read(self) -> Element | None:
        """The element that it takes, if it only moves or scales one."""
        if isinstance(self.body, Element):
            return self.body
        return self.reads[0] if self.scale else None

    @property
    def blanked_rows(self) -> tuple[Term, relax.Expr] | None:
        """A condition and an input, if it only clears the input's rows where that holds."""
        match self.body:
            case Select(condition=test, if_true=Constant(text="0.0"), if_false=Element() as read):
                axes = own_axes(self.shape)
                if axes and read.index == axes and axes[-1] not in test.axes:
                    return test, self.inputs[read.source]
        return None

    @property
    def view_index(self) -> tuple[Value, ...]:
        """Where a view reads its input."""
        (read,) = self.reads
        return read.index


def view_formula(source: relax.Expr, shape: Shape, index: Sequence[Value]) -> Formula:
    dtype = str(source.ty.dtype)
    return Formula(shape, dtype, (source,), Element(dtype, 0, tuple(index)))
