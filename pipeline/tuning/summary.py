"""What `tune` returns."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.building.records import Record
from pipeline.tuning.evidence import typical_ratio
from pipeline.tuning.whole_model import Comparison, ModelKernel


@dataclass(frozen=True)
class TunedKernel:
    """`status` is measured, cached, failed or untried. Times are totals for one inference."""

    name: str
    nodes: tuple[str, ...]
    calls: int
    status: str
    rule: str
    candidate: str | None = None
    candidates_tried: int | None = None
    before_ms: float | None = None
    after_ms: float | None = None


@dataclass(frozen=True)
class Tuning:
    """`before_ms` and `after_ms` are whole calls, timed in turns, or None if this run did not."""

    target: str
    device: str
    threads: int | None
    records: Path
    kernels_measured: int
    kernels_cached: int
    kernels: tuple[TunedKernel, ...]
    before_ms: float | None
    after_ms: float | None
    seconds: float


def joined_tunings(tunings: Sequence[Tuning]) -> Tuning:
    """Of a model's entry points. Its times are for one call of each."""

    def total(times: Sequence[float | None]) -> float | None:
        return None if None in times else sum(filter(None, times))

    return dataclasses.replace(
        tunings[0],
        kernels_measured=sum(each.kernels_measured for each in tunings),
        kernels_cached=sum(each.kernels_cached for each in tunings),
        kernels=tuple(kernel for each in tunings for kernel in each.kernels),
        before_ms=total([each.before_ms for each in tunings]),
        after_ms=total([each.after_ms for each in tunings]),
        seconds=sum(each.seconds for each in tunings),
    )


def kernel_row(
    kernel: ModelKernel, status: str, record: Record | None, comparison: Comparison | None
) -> TunedKernel:
    """The times are from inside the model where this run has them, and else from the record."""
    key, before, after = kernel.task.key, None, None
    if comparison and all(key in build.kernels for build in comparison.builds):
        before, after = before_and_after(*(b.kernels[key].seconds for b in comparison.builds))
    elif record:
        before, after = record.rule_ms * kernel.calls, record.ms * kernel.calls
    elif kernel.seconds:
        before = 1e3 * min(kernel.seconds)
    return TunedKernel(
        kernel.name, kernel.nodes, kernel.calls, status, kernel.task.candidates[0],
        record.candidate if record else None, len(record.tried) if record else None, before, after,
    )  # fmt: skip


def before_and_after(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """Both times in milliseconds. The second follows from each round's ratio, to cancel drift."""
    ms = 1e3 * statistics.median(before)
    return ms, ms * typical_ratio(after, before)
