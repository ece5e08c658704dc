"""Measure a model's error against the float model, on a set of samples."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from frontends.graph.storage import StoredModel
from pipeline.data.onnx_metadata import read_processing
from pipeline.quantizing.samples.store import Arrays, OnDisk
from pipeline.runtime.format.verdict import OutputError

Run = Callable[[Arrays], Sequence[np.ndarray]]

# The samples are few, so a choice must hold this many standard errors above their figure.
_STANDARD_ERRORS = 2
# The figure of at least so many samples is steady if its ceiling is this near.
_FEWEST_STEADY, _STEADY = 8, 1.1
_NOT_SCORES = re.compile("embed|feature|hidden|pool|state|vector", re.IGNORECASE)


@dataclass(frozen=True)
class Measurement:
    """`error` is the largest among the outputs that are bounded.

    `ceiling` is what that may be on other samples like these.
    """

    outputs: tuple[OutputError, ...] = ()
    error: float = 0.0
    ceiling: float = 0.0


class Yardstick:
    """The float model's outputs for some samples. They are kept on disk."""

    def __init__(self, graph: StoredModel, run: Run, samples: OnDisk[Arrays], path: Path) -> None:
        self.samples, self.expected = samples, OnDisk.written(map(run, samples), path)
        self._names = [value.name for value in graph.model.graph.output]
        labels = read_processing(graph.model).labels
        outputs = zip(self._names, next(iter(self.expected)), strict=True)
        self._scores = {
            n for n, x in outputs if _are_scores(n, x, labels.output if labels else None)
        }

    @property
    def has_scores(self) -> bool:
        return bool(self._scores)

    def measure(self, run: Run, others: "Callable[[], Yardstick] | None" = None) -> Measurement:
        """A few samples often hold most of the error, and a small set may have none of those.

        So unless its figure is steady, the samples of `others` may raise the ceiling.
        """
        found = self._added_to(tallies := [_Tally(n, n in self._scores) for n in self._names], run)
        is_steady = len(self.samples) >= _FEWEST_STEADY and found.ceiling <= _STEADY * found.error
        if others is None or (is_steady and found.error):
            return found
        return replace(found, ceiling=max(found.ceiling, others()._added_to(tallies, run).ceiling))

    def _added_to(self, tallies: Sequence["_Tally"], run: Run) -> Measurement:
        for sample, expected in zip(self.samples, self.expected, strict=True):
            for tally, found, right in zip(tallies, run(sample), expected, strict=True):
                tally.add(found, right)
        # A model that gives only integers, such as classes, is bounded by the share that differ.
        bounded = [tally for tally in tallies if tally.is_float] or tallies
        return Measurement(
            tuple(tally.summary() for tally in tallies),
            max(tally.error() for tally in bounded),
            max(tally.ceiling() for tally in bounded),
        )


def _are_scores(name: str, output: np.ndarray, labelled: str | None) -> bool:
    """Whether its last axis seems to be of classes. `labelled` is the output that has labels."""
    if output.dtype.kind != "f" or output.ndim not in (1, 2, 3) or output.shape[-1] < 2:
        return False
    if name == labelled or "logits" in name.lower():
        return True
    return output.ndim == 2 and not (labelled or _NOT_SCORES.search(name))


class _Tally:
    """For each sample, an output's squared error and its squared length.

    Of integers, they are the number that differ and the number of all.
    """

    def __init__(self, name: str, has_scores: bool) -> None:
        self._name, self._has_scores, self.is_float = name, has_scores, True
        self._pairs: list[tuple[float, float]] = []
        self._same_answers = self._answers = 0

    def add(self, found: np.ndarray, right: np.ndarray) -> None:
        self.is_float = right.dtype.kind == "f"
        if found.shape != right.shape:
            self._pairs.append((math.inf, 1.0))
        elif not self.is_float:
            self._pairs.append((float(np.sum(found != right)), right.size))
        else:
            self._pairs.append(_squares(found, right))
            if self._has_scores and right.size:
                same = found.argmax(-1) == right.argmax(-1)
                self._same_answers += int(same.sum())
                self._answers += same.size

    def error(self) -> float:
        return self._as_error(_share(*np.sum(self._pairs, 0)))

    def ceiling(self) -> float:
        errors, sizes = np.array(self._pairs).T
        if not math.isfinite(share := _share(errors.sum(), sizes.sum())) or not share:
            return share
        # The standard error of a ratio of sums, by the delta method.
        deviations, freedom = (errors - share * sizes) / sizes.sum(), max(len(errors) - 1, 1)
        if not (spread := float(np.linalg.norm(deviations))):
            return self._as_error(share)
        # The next terms of Student's quantile: for few samples, and for a long tail.
        skew = max(float(np.sum((deviations / spread) ** 3)), 0)
        z = _STANDARD_ERRORS
        z_widened = z + (z**3 + z) / (4 * freedom) + skew * (2 * z**2 + 1) / 6
        return self._as_error(share + z_widened * spread * math.sqrt(len(errors) / freedom))

    def _as_error(self, share: float) -> float:
        return math.sqrt(share) if self.is_float else float(share)

    def summary(self) -> OutputError:
        worst = self._as_error(max(_share(*pair) for pair in self._pairs))
        figures = (each if math.isfinite(each) else None for each in (self.error(), worst))
        agreement = self._same_answers / self._answers if self._answers else None
        return OutputError(self._name, next(figures), next(figures), agreement, self.is_float)


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.inf if part else 0.0


def _squares(found: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """Where the float model gives NaN or infinity, the other must give the same."""
    is_finite = np.isfinite(right)
    if not is_finite.all():
        if not np.array_equal(found[~is_finite], right[~is_finite], equal_nan=True):
            return math.inf, 1.0
        found, right = found[is_finite], right[is_finite]
    right = right.astype(np.float64).ravel()
    error = float(np.square(found.ravel() - right).sum())
    return error if math.isfinite(error) else math.inf, float(np.square(right).sum())
