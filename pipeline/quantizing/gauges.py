"""Run trial graphs on onnxruntime, against the float model."""

import functools
import math
from pathlib import Path

import numpy as np
import onnx

from frontends.custom.definitions import Definitions
from frontends.graph.storage import StoredModel
from pipeline.quantizing.accuracy import Measurement, Run, Yardstick
from pipeline.quantizing.samples.store import (
    Arrays,
    OnDisk,
    Samples,
    blaming_the_samples,
    refuse_unless_finite,
)
from pipeline.verification.oracle.reference import Reference

# Each part of the model is tried on all of these, so they are few: as many as give this many
# values of the outputs, within limits.
_RANKING_VALUES, _FEWEST_RANKING, _MOST_RANKING = 256, 4, 16


class Gauges:
    """A trial graph has its weights in the folder of the float `graph`."""

    def __init__(
        self, graph: StoredModel, definitions: Definitions, samples: Samples, folder: Path
    ) -> None:
        self.graph, self.definitions, self.samples = graph, definitions, samples
        self._folder = folder
        self._failures: list[Yardstick] = []

    def runner(self, model: onnx.ModelProto) -> Run:
        return Reference(self.graph.with_graph(model), self.definitions).run

    def _yardstick(self, samples: OnDisk[Arrays], name: str) -> Yardstick:
        run = self.runner(self.graph.model)
        with blaming_the_samples():
            return Yardstick(self.graph, run, samples, self._folder / name)

    @functools.cached_property
    def held_out(self) -> Yardstick:
        found = self._yardstick(self.samples.held_out, "held-out-outputs")
        for sample, outputs in zip(found.samples, found.expected, strict=True):
            if self.samples.are_real and any(np.isnan(x).any() for x in outputs):
                refuse_unless_finite(sample, "the outputs")
        return found

    @functools.cached_property
    def _first_trials(self) -> list[Yardstick]:
        if not self.samples.are_real:
            return [self.held_out]
        return [self._yardstick(self.samples.trial, "trial-outputs")] if self.samples.trial else []

    @property
    def trials(self) -> list[Yardstick]:
        """For the inputs that verification starts with, and those on which it failed a build."""
        return [*self._first_trials, *self._failures]

    def add_trial(self, inputs: Arrays) -> None:
        samples = OnDisk.written([inputs], self._folder / "failed-inputs")
        self._failures.append(self._yardstick(samples, "failed-outputs"))

    @functools.cached_property
    def _ranking(self) -> Yardstick:
        values = sum(output.size for output in next(iter(self.held_out.expected)))
        count = min(max(_RANKING_VALUES // max(values, 1), _FEWEST_RANKING), _MOST_RANKING)
        samples = self.samples.calibration or self.samples.held_out
        return self._yardstick(samples.first(count), "ranking-outputs")

    @functools.cached_property
    def _calibration(self) -> Yardstick:
        return self._yardstick(self.samples.calibration, "calibration-outputs")

    def measure(self, run: Run) -> Measurement:
        """The figures are the held-out samples'. The others can only raise their ceiling."""
        others = (lambda: self._calibration) if self.samples.are_real else None
        return self.held_out.measure(run, others)

    def harm(self, model: onnx.ModelProto, with_trial: bool = False) -> float:
        """A quick figure for the error, which leaves the held-out samples unseen."""
        run, trials = self.runner(model), self.trials if self.samples.are_real else self._failures
        yardsticks = self._ranking, *(trials if with_trial else ())
        return math.hypot(*(each.measure(run).error for each in yardsticks))
