"""Run trial graphs on onnxruntime, against the float model."""

import functools
import math
from pathlib import Path

import onnx

from frontends.custom.definitions import Definitions
from frontends.graph.storage import StoredModel
from pipeline.quantizing.accuracy import Measurement, Run, Yardstick
from pipeline.quantizing.samples.store import Arrays, OnDisk, Samples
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

    def runner(self, model: onnx.ModelProto) -> Run:
        return Reference(self.graph.with_graph(model), self.definitions).run

    def _yardstick(self, samples: OnDisk[Arrays], name: str) -> Yardstick:
        return Yardstick(self.graph, self.runner(self.graph.model), samples, self._folder / name)

    @functools.cached_property
    def held_out(self) -> Yardstick:
        return self._yardstick(self.samples.held_out, "held-out-outputs")

    @functools.cached_property
    def trial(self) -> Yardstick | None:
        """For the inputs that verification will start with, if the model runs on them."""
        if not self.samples.are_real:
            return self.held_out
        return self._yardstick(self.samples.trial, "trial-outputs") if self.samples.trial else None

    @functools.cached_property
    def _ranking(self) -> Yardstick:
        values = sum(output.size for output in next(iter(self.held_out.expected)))
        count = min(max(_RANKING_VALUES // max(values, 1), _FEWEST_RANKING), _MOST_RANKING)
        samples = self.samples.calibration or self.samples.held_out
        return self._yardstick(samples.first(count), "ranking-outputs")

    def measure(self, model: onnx.ModelProto) -> Measurement:
        return self.held_out.measure(self.runner(model))

    def harm(self, model: onnx.ModelProto, with_trial: bool = False) -> float:
        """A quick figure for the error, which leaves the held-out samples unseen."""
        run, trial = self.runner(model), with_trial and self.samples.are_real and self.trial
        return math.hypot(
            self._ranking.measure(run).error, trial.measure(run).error if trial else 0
        )
