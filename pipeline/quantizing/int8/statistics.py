"""What the samples show of each tensor that a layer reads, in memory that they do not add to."""

from collections.abc import Sequence

import numpy as np

from frontends.custom.definitions import Definitions
from frontends.graph.storage import StoredModel
from pipeline.progress import Progress
from pipeline.quantizing.graphs.layers import Layer
from pipeline.quantizing.samples.store import (
    Arrays,
    OnDisk,
    blaming_the_samples,
    refuse_unless_finite,
)
from pipeline.verification.oracle.parts import cut_part
from pipeline.verification.oracle.reference import Reference

# About so many whole rows are kept, to tell what a scale for each row would gain.
_ROWS = 192


class Statistics:
    """Each array has the channels last. A row is one pixel or one token. The range includes 0."""

    def __init__(self, layer: Layer, samples: int) -> None:
        self._is_conv, channels = layer.kind == "conv", layer.channels
        self.lows, self.highs = np.zeros((2, channels), np.float32)
        self._sums, self._squares, self._reaches = np.zeros((3, channels))
        self.count, self._samples, self.is_finite = 0, 0, True
        self.rows = np.zeros((0, channels), np.float32)
        self._rows_of_each, self._rng = -(-_ROWS // samples), np.random.default_rng(0)

    @property
    def means(self) -> np.ndarray:
        return self._sums / max(self.count, 1)

    @property
    def mean_squares(self) -> np.ndarray:
        return self._squares / max(self.count, 1)

    @property
    def reaches(self) -> np.ndarray:
        return np.maximum(self.highs, -self.lows)

    @property
    def steadiness(self) -> np.ndarray:
        """The share of a channel's whole reach that a sample has on average. It is 0 if idle."""
        return self._reaches / max(self._samples, 1) / np.where(self.reaches, self.reaches, 1)

    def add(self, array: np.ndarray) -> None:
        if not array.size:
            return
        array, channels = array.astype(np.float32, copy=False), len(self._sums)
        values = array.reshape(len(array), channels, -1) if self._is_conv else array
        values = values.reshape(-1, channels, 1) if not self._is_conv else values
        with np.errstate(all="ignore"):
            squares = np.einsum("bcp,bcp->c", values, values)
        if not np.isfinite(squares).all():
            self.is_finite = False
            return
        lows, highs = values.min((0, 2)), values.max((0, 2))
        self.lows, self.highs = np.minimum(self.lows, lows), np.maximum(self.highs, highs)
        self._reaches += np.maximum(highs, -lows)
        self._samples += 1
        self._sums += values.sum((0, 2))
        self._squares += squares
        self.count += values.size // channels
        if not self._is_conv and len(self.rows) < _ROWS:
            chosen = self._rng.integers(len(values), size=self._rows_of_each)
            self.rows = np.vstack([self.rows, values[chosen, :, 0]])


# A tensor, and whether convolutions read it, whose channels are on another axis than a matmul's.
Source = tuple[str, bool]


def source_of(layer: Layer) -> Source:
    return layer.source, layer.kind == "conv"


def gather_statistics(
    graph: StoredModel,
    definitions: Definitions,
    layers: Sequence[Layer],
    samples: OnDisk[Arrays],
    progress: Progress,
) -> dict[Source, Statistics]:
    found = {source_of(x): Statistics(x, len(samples)) for x in layers if x.kind != "table"}
    if not found:
        return found
    inputs = {value.name: value for value in graph.model.graph.input}
    inner = [*dict.fromkeys(name for name, _ in found if name not in inputs)]
    part, read = cut_part(graph, inner, next(iter(samples)), lambda name, _: inputs[name])
    reference = Reference(part, definitions) if inner else None
    for number, sample in enumerate(samples):
        if number % 16 == 0:
            progress(f"calibrating ({number} of {len(samples)} samples)")
        with blaming_the_samples():
            results = reference.run({name: sample[name] for name in read}) if reference else []
        values = sample | dict(zip(inner, results, strict=True))
        for (name, _), statistics in found.items():
            statistics.add(values[name])
            if not statistics.is_finite:
                refuse_unless_finite(sample, f'the layer that reads "{name}"')
    return found
