"""The task of a convolution, or of a matmul with constant weights, and of its fused epilogue."""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from targets.ir.blocks.format import BlockFormat, BlockLayout
from targets.ir.dtypes import DType, TaskTypes
from targets.ir.formula_task import Parameter
from targets.ir.indexing import product, size_hint
from targets.ir.terms import Axis, Placeholder, Size, Value
from targets.ir.views import Placement

# A shape's sizes may be dynamic. Those of its `hinted` form are all numbers.
S = TypeVar("S", bound=Size, default=Size, covariant=True)


@dataclass(frozen=True)
class Window(Generic[S]):
    """How the filter slides along one spatial axis."""

    size: S
    outputs: S
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0

    def span(self, outputs: Any) -> Any:
        """How many padded input positions this many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.pad_before > 0 or self.pad_after > 0

    @property
    def hinted(self) -> "Window[int]":
        own = cast("Window[int]", self)
        return replace(own, size=size_hint(self.size), outputs=size_hint(self.outputs))


# Stands for a spatial axis that the convolution does not have.
NO_WINDOW = Window(1, 1)


@dataclass(frozen=True)
class ConvShape(Generic[S]):
    """A convolution in up to three dimensions."""

    batch: S
    channels: int
    filters: int
    rows: Window[S]
    columns: Window[S]
    groups: int
    planes: Window[S]

    @property
    def windows(self) -> tuple[Window[S], Window[S], Window[S]]:
        return self.planes, self.rows, self.columns

    @property
    def is_flat(self) -> bool:
        return self.planes == NO_WINDOW

    @property
    def is_pointwise(self) -> bool:
        return all(w.taps == w.stride == 1 and not w.is_padded for w in self.windows)

    @property
    def hinted(self) -> "ConvShape[int]":
        """The shape that kernels are planned for, with each dynamic size at its hint."""
        planes, rows, columns = (window.hinted for window in self.windows)
        batch = size_hint(self.batch)
        return ConvShape(batch, self.channels, self.filters, rows, columns, self.groups, planes)

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def pixels(self) -> S:
        """The number of output positions in the whole batch."""
        return cast(S, product([self.batch, *(window.outputs for window in self.windows)]))


@dataclass(frozen=True)
class KernelOperand:
    """One of a kernel's tensors: the buffer's shape, and where each element is in it."""

    parameter: Parameter
    placement: Placement


# The products of any unsigned bytes with weights of one sign fit 16 bits, if those add up to this.
LARGEST_PAIR = 128
# The shares below 1 that a task's `wide_pairs` is rounded up to, so that layers can share a kernel.
RARE_WIDE_PAIRS, FEW_WIDE_PAIRS = 1 / 512, 1 / 64

# An epilogue is evaluated for a vector of neighbouring results, along this axis.
EPILOGUE_LANE = Axis("lane", 0)


def epilogue_sum(dtype: DType) -> Placeholder:
    """In an epilogue, the convolution's own result."""
    return Placeholder(dtype, "result", (EPILOGUE_LANE,))


def epilogue_operand(dtype: DType, position: int) -> Placeholder:
    """In an epilogue, the matching element of one of the task's `operands`, such as a bias."""
    return Placeholder(dtype, position, (EPILOGUE_LANE,))


@dataclass(frozen=True)
class ConvTask:
    """result = epilogue(convolution(source), operands)

    If it `is_exact`, its fp32 products must not be made up of shorter ones on tensor cores.
    With `blocks`, it is a matmul whose weights are `BlockWeights`, and `types.operand` is the
    format of its activations.
    An int8 layer sums (source - source_zero) * weights exactly, and its padding adds nothing.
    With a `prologue`, its source holds floats, and that term of `epilogue_sum` makes each a byte.
    At most the share `wide_pairs` of its neighbouring weights add up to over `LARGEST_PAIR`
    in size. That is only a hint for choosing a kernel: each is exact for any weights.
    """

    shape: ConvShape
    source: KernelOperand
    epilogue: Value
    operands: tuple[KernelOperand, ...]
    result: KernelOperand
    types: TaskTypes
    is_exact: bool = False
    blocks: BlockFormat | None = None
    source_zero: int = 0
    prologue: Value | None = None
    wide_pairs: float = 1.0

    @property
    def layout(self) -> BlockLayout:
        """That of its weights in blocks."""
        assert self.blocks is not None
        return BlockLayout(self.blocks, self.shape.filters, self.shape.channels)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(tensor.parameter for tensor in (self.source, *self.operands, self.result))

    @property
    def flops(self) -> int | None:
        shape = self.shape
        flops = 2 * shape.pixels * shape.filters * shape.group_channels * shape.taps
        return flops if isinstance(flops, int) else None
