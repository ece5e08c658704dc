"""What a lower precision changes: the types that layers multiply in, and values are kept in.

The graph stays float32, and so does all arithmetic but the multiplications of layers. A kernel
converts as it loads and stores, so no cast is ever a kernel, and nothing inside one is rounded.

In fp16 and bf16 a value is kept in 16 bits if a layer reads it, or if it is an activation on its
way to one. Powers, exponentials, sums, quotients, masks and whatever comes from the model's inputs
may have any magnitude, so they are not activations. What follows the last layer stays float32 too,
and on some targets so do residual sums.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from targets.graph.nodes import Graph, Node, array_of, variables_in
from targets.graph.provenance import Origins
from targets.ir.blocks.weights import BlockWeights
from targets.ir.dtypes import (
    ACCUMULATORS,
    FP16,
    FP32,
    HALF_FORMATS,
    INT8,
    OPERAND_FORMATS,
    NumberFormat,
    Precision,
)
from targets.ir.terms import (
    Binary,
    Branch,
    Call,
    Cast,
    Constant,
    Element,
    Op,
    Reduce,
    Select,
    Term,
    Unary,
    Value,
    dtype_of,
)
from targets.plan.formulas import Formula
from targets.plan.fusion import Fusion
from targets.plan.packing import ComputedWeights
from targets.tir.kernels import KernelLibrary

HALF_MAX = float(np.finfo(np.float16).max)
# If a layer's largest weight is below this, most of the others would be subnormal halves.
SMALLEST_WEIGHT = 2.0**-11
# Well above where the correction of a weight leaves the range of bfloat16.
SMALLEST_COMPENSATED_WEIGHT = 2.0**-100
# A constant factor beyond this, or its reciprocal, takes an activation out of the usual range.
LARGEST_FACTOR = 2.0**10
# Tables of embeddings are large, and their entries small. Tables of positions or ids are not both.
MIN_TABLE_SIZE, LARGEST_TABLE_ENTRY = 1 << 16, 64.0
_BOUNDED = (Op.TANH, Op.ERF)
_RANGE_KEEPING = (Op.ADD, Op.SUBTRACT, Op.MAXIMUM, Op.MINIMUM, Op.MAX, Op.MIN)


@dataclass(frozen=True)
class _Uses:
    """What the rest of the graph does with each value."""

    # A layer of 16 bits multiplies these, perhaps after they are moved.
    multiplied: set[relax.Expr]
    # These lead to such a layer.
    feeding: set[relax.Expr]
    # An fp32 layer, a kept node or a generic kernel reads these.
    exact: set[relax.Expr]


def _largest(array: np.ndarray | BlockWeights) -> float:
    if isinstance(array, BlockWeights):
        return array.largest
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


class Precisions:
    """The decisions for one function."""

    def __init__(
        self,
        precision: Precision,
        kept: set[relax.Var],
        library: KernelLibrary,
        graph: Graph,
        formulas: Mapping[Node, Formula],
        fusions: Sequence[Fusion],
    ) -> None:
        self._operand, self._kept, self._library = OPERAND_FORMATS[precision], kept, library
        self._graph, self._formulas = graph, formulas
        self._anchors = {fusion.nodes[0]: fusion for fusion in fusions}
        self._halves = self._find_halves() if self._operand in HALF_FORMATS else set()

    def of_layer(self, fusion: Fusion) -> NumberFormat:
        """The format that the layer multiplies in."""
        if fusion.is_int8:
            return INT8
        # Nothing is known of the range of computed weights, and their packing does not round.
        if isinstance(fusion.weights, ComputedWeights) or self.is_out_of_range(fusion):
            return FP32
        if self._operand != FP32 and not self._library.lowers(
            None if fusion.blocks else fusion.shape
        ):
            return FP32
        return self.of_matmuls(node.var for node in fusion.nodes if node in self._anchors)

    def is_out_of_range(self, fusion: Fusion) -> bool:
        """Whether fp16 was asked for, and cannot hold the layer's weights."""
        if self._operand != FP16 or isinstance(fusion.weights, ComputedWeights):
            return False
        largest = _largest(fusion.weights)
        return bool(largest) and not SMALLEST_WEIGHT <= largest <= HALF_MAX

    def needs_exact_products(self, fusion: Fusion) -> bool:
        """Whether it was asked to, or its weights may be too small for compensated products."""
        if not self._library.compensates or self.of_layer(fusion) != FP32:
            return False
        if isinstance(fusion.weights, ComputedWeights):
            return True
        anchors = (node.var for node in fusion.nodes if node in self._anchors)
        is_kept = self._operand == FP32 and not self._kept.isdisjoint(anchors)
        return is_kept or 0 < _largest(fusion.weights) < SMALLEST_COMPENSATED_WEIGHT

    def of_matmuls(self, computed: Iterable[relax.Expr]) -> NumberFormat:
        """The format that a kernel multiplies in, if it computes these values."""
        return self._operand if self._kept.isdisjoint(computed) else FP32

    def stored_type(self, value: relax.Expr) -> str:
        return self._operand.dtype if value in self._halves else str(value.ty.dtype)

    def is_free_cast(self, formula: Formula | None) -> bool:
        """Whether it is one of the model's own casts, to or from a value that is kept in halves."""
        if not formula or self._operand != FP16 or not formula.cast_from:
            return False
        is_of_floats = {formula.cast_from, formula.dtype} == {FP16.dtype, FP32.dtype}
        return is_of_floats and self.stored_type(formula.inputs[0]) == FP16.dtype

    def _is_only_narrowed(self, var: relax.Var) -> bool:
        casts = [self._formulas.get(user) for user in self._graph.users[var]]
        return bool(casts) and all(
            cast and cast.cast_from and cast.dtype == self._operand.dtype == FP16.dtype
            for cast in casts
        )

    def _moved_from(self, node: Node) -> Sequence[relax.Expr]:
        """The inputs of a node that only moves elements."""
        formula = self._formulas.get(node)
        if formula and (formula.is_view or formula.kind == "concat"):
            return formula.inputs
        return node.args[:1] if node.op == "reshape" else ()

    def _factors(self, node: Node) -> Sequence[relax.Expr] | None:
        """The inputs that a layer multiplies as halves. None if the node is no layer."""
        if fusion := self._anchors.get(node):
            return [fusion.source.value] if self.of_layer(fusion) == self._operand else []
        formula = self._formulas.get(node)
        if formula and formula.kind == "matmul" and formula.dtype in ACCUMULATORS:
            return () if node.var in self._kept else formula.inputs
        return None

    def _find_halves(self) -> set[relax.Expr]:
        """The values that are stored in 16 bits, by the rules at the top of this file."""
        uses, ranges = self._find_uses(), _Ranges()
        halves: set[relax.Expr] = set()
        for node in self._graph.nodes:
            formula, moved = self._formulas.get(node), self._moved_from(node)
            if uses.exact.intersection(moved):
                uses.exact.add(node.var)
            ranges.note(node, formula, moved, is_layer=self._factors(node) is not None)
            if node.var in uses.exact or str(getattr(node.var.ty, "dtype", "")) != FP32.dtype:
                continue
            is_activation = node.var in uses.feeding and node.var in ranges.activations
            is_activation &= not (self._library.keeps_residuals and _is_residual_sum(node))
            if node.var in uses.multiplied or is_activation or self._is_only_narrowed(node.var):
                halves.add(node.var)
                ranges.activations.add(node.var)
            if formula and not formula.reduces and node.var in uses.feeding:
                halves.update(x for x in formula.inputs if x not in uses.exact and _is_table(x))
        return halves

    def _find_uses(self) -> _Uses:
        """Follow the graph backwards, from each node to its inputs."""
        uses = _Uses(set(), set(), set(self._kept))
        for node in reversed(self._graph.nodes):
            factors, moved = self._factors(node), self._moved_from(node)
            formula = self._formulas.get(node)
            inputs = formula.inputs if formula else variables_in(node.binding.value)
            is_generic = not (formula or moved or node in self._anchors)
            uses.multiplied.update(factors or (moved if node.var in uses.multiplied else ()))
            uses.feeding.update(factors or (inputs if node.var in uses.feeding else ()))
            is_exact = node.var in self._kept or (moved and node.var in uses.exact)
            if is_generic or is_exact or (factors is not None and not factors):
                uses.exact.update(inputs)
        return uses


def nodes_named(names: Iterable[str], graph: Graph, origins: Origins) -> set[relax.Var]:
    """A node inside a function is named after its caller and a slash, so it goes with that one."""
    prefixes = tuple(f"{name}/" for name in names)
    return {
        node.var
        for node in graph.nodes
        if any(f"{origin}/".startswith(prefixes) for origin in origins.get(node.var, ()))
    }


def _is_residual_sum(node: Node) -> bool:
    """Its roundings would add up from layer to layer."""
    return node.op == "add" and not any(isinstance(x, tvm.ir.GenericConst) for x in node.args)


def _is_table(value: relax.Expr) -> bool:
    if not isinstance(value, tvm.ir.GenericConst) or str(value.ty.dtype) != FP32.dtype:
        return False
    array = array_of(value)
    return (
        array.size >= MIN_TABLE_SIZE and SMALLEST_WEIGHT <= _largest(array) <= LARGEST_TABLE_ENTRY
    )


class _Ranges:
    """Which values have the magnitude of a layer's result, and which of them come from one."""

    def __init__(self) -> None:
        self.activations: set[relax.Expr] = set()
        self._moderate: set[relax.Expr] = set()

    def note(
        self, node: Node, formula: Formula | None, moved: Sequence[relax.Expr], is_layer: bool
    ) -> None:
        inputs = formula.inputs if formula else moved
        if moved:
            is_moderate = all(map(self._has_moderate_value, moved))
        else:
            is_moderate = is_layer or bool(formula and self._is_moderate(formula.body, formula, {}))
        if is_moderate:
            self._moderate.add(node.var)
            if is_layer or not self.activations.isdisjoint(inputs):
                self.activations.add(node.var)

    def _has_moderate_value(self, value: relax.Expr) -> bool:
        if isinstance(value, tvm.ir.GenericConst):
            return str(value.ty.dtype) == FP32.dtype and _largest(array_of(value)) <= LARGEST_FACTOR
        return value in self._moderate or value in self.activations

    def _is_moderate(self, term: Value, formula: Formula, known: dict[Term, bool]) -> bool:
        if not isinstance(term, Term) or term.dtype != FP32.dtype:
            return False
        if term not in known:
            known[term] = self._judge(term, formula, known)
        return known[term]

    def _judge(self, term: Term, formula: Formula, known: dict[Term, bool]) -> bool:
        def moderate(*parts: Value) -> bool:
            return all(self._is_moderate(part, formula, known) for part in parts)

        match term:
            case Element():
                return self._has_moderate_value(formula.inputs[term.source])
            case Constant():  # Infinity is a half too, and pads a pooling.
                return not LARGEST_FACTOR < abs(term.number) < math.inf
            case Select() | Branch():
                return moderate(term.if_true, term.if_false)
            case Reduce():
                return term.op in (Op.MAX, Op.MIN) and moderate(term.body)
            case Binary(op=Op.MULTIPLY, left=left, right=right):
                is_risky = left is right or _is_tiny(left) or _is_tiny(right)
                return not is_risky and moderate(left, right)
            case Binary(op=Op.DIVIDE, left=left, right=right):
                is_plain = isinstance(right, Constant) and not _is_tiny(right)
                return _is_logistic(term) or (is_plain and moderate(left, right))
            case Binary():
                return term.op in _RANGE_KEEPING and moderate(term.left, term.right)
            case Unary():
                return term.op in _BOUNDED
            case Call():  # As in a rotary embedding.
                return term.function in ("tirx.sin", "tirx.cos")
        return isinstance(term, Cast) and dtype_of(term.value) == "bool"


def _is_tiny(value: Value) -> bool:
    return isinstance(value, Constant) and 0 < abs(value.number) < 1 / LARGEST_FACTOR


def _is_logistic(quotient: Binary) -> bool:
    """Whether it is c / (c + exp(x))."""
    match quotient:
        case Binary(left=Constant() as top, right=Binary(op=Op.ADD) as bottom):
            rest = [each for each in bottom.operands if each is not top]
            return bool(rest) and all(isinstance(x, Unary) and x.op is Op.EXP for x in rest)
    return False
