"""A layer that has weights, with the element-wise nodes and reshapes that its kernel computes."""

from dataclasses import dataclass

from tvm import relax

from targets.graph.nodes import Node
from targets.ir.blocks.format import BlockFormat
from targets.ir.blocks.weights import BlockWeights
from targets.ir.conv_task import ConvShape
from targets.ir.dtypes import INT8, LAYER_ACCUMULATORS, DType
from targets.ir.indexing import MAX_ELEMENTS, product, size_hint
from targets.ir.terms import Shape, Value
from targets.ir.views import View
from targets.plan.packing import Weights


@dataclass(frozen=True)
class Read:
    """A tensor that a kernel reads. Each dimension of `view` is one of its own, or is broadcast."""

    value: relax.Expr
    view: View
    dimensions: tuple[int | None, ...]


@dataclass(frozen=True)
class Fusion:
    """The nodes of one kernel, anchor first. Only the last one's value leaves it, as `view`.

    It computes the `inlined` values too, where it reads them. Others may also need those.
    """

    nodes: tuple[Node, ...]
    shape: ConvShape
    weights: Weights
    source: Read
    view: View
    epilogue: Value
    operands: tuple[Read, ...] = ()
    source_zero: int = 0
    inlined: tuple[relax.Var, ...] = ()

    @property
    def is_int8(self) -> bool:
        return str(self.weights.dtype) == INT8.dtype

    @property
    def accumulator(self) -> DType:
        return accumulator_of(self.weights)

    @property
    def blocks(self) -> BlockFormat | None:
        return self.weights.layout.format if isinstance(self.weights, BlockWeights) else None


def accumulator_of(weights: Weights) -> DType:
    return LAYER_ACCUMULATORS[str(weights.dtype)]


def is_indexable(shape: Shape) -> bool:
    """Whether a convolution's kernel can reach all of a buffer, of which it may use only a part."""
    return size_hint(product(shape)) <= MAX_ELEMENTS
