"""The job that a convolution kernel is given, in the same words for every target."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from targets.epilogue import Step
from targets.graph import Extents
from targets.views import Placement


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(frozen=True)
class Window:
    """How the filter slides along one spatial axis."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0

    def span(self, outputs: int) -> int:
        """How many padded input positions this many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.pad_before > 0 or self.span(self.outputs) > self.size


@dataclass(frozen=True)
class ConvShape:
    """A 2-D convolution. 1-D ones and products with a constant matrix have a single row."""

    batch: int | None
    channels: int
    filters: int
    rows: Window
    columns: Window
    groups: int = 1

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def image_pixels(self) -> int:
        return self.rows.outputs * self.columns.outputs

    @property
    def flops(self) -> int | None:
        if self.batch is None:
            return None
        factors = (self.batch, self.image_pixels, self.filters, self.group_channels, self.taps)
        return 2 * math.prod(factors)


@dataclass(frozen=True)
class Stored:
    """One of a kernel's tensors: the buffer's shape, and where each element is in it."""

    extents: Extents
    placement: Placement


@dataclass(frozen=True)
class ConvTask:
    """result = steps(convolution(source), operands). Equal tasks share one kernel."""

    shape: ConvShape
    source: Stored
    steps: tuple[Step, ...]
    operands: tuple[Stored, ...]
    result: Stored


@dataclass(frozen=True)
class ConvKernel:
    """`function` takes (source, packed weights, *operands, result).

    `pack` arranges [filters, channels / groups, rows, columns] weights as it reads them.
    """

    name: str
    function: tirx.PrimFunc
    pack: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class KernelLibrary:
    """A target's own kernels, and what the shared planners need to know about them."""

    accepts: Callable[[ConvShape], bool]
    build: Callable[[ConvTask], ConvKernel]
    prefers_channels_last: bool
    takes_matrix_products: bool
