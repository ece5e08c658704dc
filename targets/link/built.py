"""What a build gives. These cross between processes, so they hold no TVM objects."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from targets.tuning.messages import TunableTask


@dataclass(frozen=True)
class BuiltKernel:
    """One function of the library. `flops_needed` covers all its calls in one inference."""

    name: str
    nodes: tuple[str, ...]
    origin: Literal["tuned", "rule", "generic"]
    calls: int
    flops_needed: int | None
    launches: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    # Why the planner left it generic.
    reason: str | None = None


@dataclass(frozen=True)
class PackedWeight:
    """A weight that is `derived` is not stored: that function makes it of that other weight."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    derived: tuple[str, int] | None = None


@dataclass(frozen=True)
class WeightLayout:
    """A packed array likely has weight `k` of filter `f` at `rows[f] + columns[k]`, and else zeros.

    `source` is the SHA-256 of the weights before they were packed.
    """

    source: bytes
    rows: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True)
class PackedTable:
    """A layer's packed weights, which may hold an embedding too. `digest` is their SHA-256."""

    digest: bytes
    array: np.ndarray
    layout: WeightLayout


# By the shape of weights and a digest of some: digests of the ways in which they were packed.
PackingDigests = dict[tuple[tuple[int, ...], bytes], set[bytes]]


@dataclass(frozen=True)
class Packings:
    """What the builds of a model's entry points hand on, so that they can share their weights.

    A build adds to `own` and `tables`. The digests are needed only if the model `has_others`.
    """

    has_others: bool
    earlier: PackingDigests = field(default_factory=dict)
    own: PackingDigests = field(default_factory=dict)
    tables: list[PackedTable] = field(default_factory=list)

    def for_the_next(self) -> "Packings":
        kinds = {*self.earlier, *self.own}
        earlier = {k: self.earlier.get(k, set()) | self.own.get(k, set()) for k in kinds}
        return Packings(self.has_others, earlier, {}, [*self.tables])


@dataclass(frozen=True)
class BuiltFormulas:
    """What follows from a dynamic build's sizes. See `SizeFormulas` in pipeline/runtime."""

    steps: tuple[str, ...]
    switches: tuple[int, ...]
    required: tuple[int, ...]
    flops: int
    elements: int
    end_elements: int
    largest_bytes: int
    shortest_axis: int
    is_complete: bool


@dataclass(frozen=True)
class BuiltRounding:
    """Where a lower precision rounds, by the model's nodes. See `Rounding` in pipeline/runtime."""

    matmuls: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()


@dataclass(frozen=True)
class Built:
    """A library whose `main` takes the inputs and then `weights`, and returns the outputs.

    `tasks` are those of our own kernels, by name, and `layouts` those of the weights, by their
    SHA-256, if the options ask for them.
    """

    library: Path
    weights_file: Path
    weights: tuple[PackedWeight, ...]
    kernels: tuple[BuiltKernel, ...]
    tool_versions: dict[str, str]
    tasks: dict[str, TunableTask] = field(default_factory=dict)
    layouts: dict[bytes, WeightLayout] = field(default_factory=dict)
    size_formulas: BuiltFormulas | None = None
    rounding: BuiltRounding = BuiltRounding()
    packings: Packings | None = None
