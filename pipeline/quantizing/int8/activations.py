"""Choose how a tensor becomes 8 bits for the layers that read it.

A few channels are often far larger than the others, in transformers above all. Dividing each
channel by a factor, and multiplying its weights by the same, moves that unevenness to the weights
(SmoothQuant, arXiv 2211.10438). Rounding to a step d adds noise of variance d * d / 12, so the
noise in the layers' results is known for each choice, and the least wins.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.quantizing.graphs.layers import Layer
from pipeline.quantizing.graphs.qdq import Activation
from pipeline.quantizing.int8.statistics import Statistics

# How much of the unevenness moves.
_STRENGTHS = (0.15, 0.3, 0.5, 0.7)
# A channel that the samples left nearly idle is taken to reach this share of the largest.
_LEAST_REACH = 1 / 64
# Other inputs wake other channels, and a fixed scale clips them. So each keeps room for at least
# this many times what the samples showed, and for this share of the largest channel.
_HEADROOM, _LEAST_ROOM = 2, 1 / 16
# A choice must cut the noise by its price. Smoothing costs a product, and with a fixed scale it
# risks clipping. A scale for each row costs a pass.
_SMOOTHING_PRICE, _FIXED_SMOOTHING_PRICE, _PER_ROW_PRICE = 1.1, 1.5, 1.5
# After a GELU or a ReLU few steps need be negative.
_ZEROS_OF_ROWS = (128, 64, 32, 16, 8, 4)
# One filter can decide, so all are looked at, unless they are a whole vocabulary.
_FILTERS_SEEN = 8192
_ALL_ZEROS = Activation(None, 1.0, 0)


@dataclass(frozen=True)
class _Reader:
    """A layer's weights, summed up. `peaks` are [groups, filters, channels]: each window's largest.

    `energies` are each channel's squared weights. Both are relative to the layer's result.
    """

    peaks: np.ndarray
    energies: np.ndarray
    window: int

    @staticmethod
    def of(layer: Layer, statistics: Statistics) -> "_Reader":
        filters = layer.shape[0] // layer.groups
        grouped = layer.weights().reshape(layer.groups, filters, layer.shape[1], -1)
        weights = np.abs(grouped[:, :: -(-filters // _FILTERS_SEEN)].astype(np.float32))
        energies = np.square(weights, dtype=np.float64).sum((1, 3)).ravel()
        power = float(energies @ statistics.mean_squares) or 1.0
        return _Reader(weights.max(3) / math.sqrt(power), energies / power, weights.shape[3])

    @property
    def reaches(self) -> np.ndarray:
        """How near each channel comes to setting a filter's step."""
        largest = self.peaks.max(2, keepdims=True)
        return (self.peaks / np.where(largest, largest, 1)).max(1).ravel()

    def noise(self, factors: np.ndarray, mean_squares: np.ndarray) -> float:
        """What rounding the weights adds."""
        by_group = factors.reshape(len(self.peaks), 1, -1)
        steps = (self.peaks * by_group.astype(np.float32)).max(2) / 127
        inputs = (mean_squares.reshape(by_group.shape) / by_group**2).sum(2) * self.window
        return float((steps**2 * inputs).sum()) / 12


def choose_activation(
    layers: Sequence[Layer], statistics: Statistics, per_row: bool, may_smooth: bool
) -> Activation:
    """`layers` are those that read the tensor. `per_row` allows a scale for each row."""
    readers = [_Reader.of(layer, statistics) for layer in layers]
    energies = np.sum([reader.energies for reader in readers], 0)
    weights = _evened(np.max([reader.reaches for reader in readers], 0))
    reach = statistics.reaches

    def smoothings(*sizes: np.ndarray) -> Iterator[np.ndarray | None]:
        yield None
        for size, strength in itertools.product(
            map(_evened, sizes), _STRENGTHS if may_smooth else ()
        ):
            factors = size**strength / weights ** (1 - strength)
            yield (factors / factors.max()).astype(np.float32)

    def costed(*alike: Activation) -> Iterator[tuple[float, Activation]]:
        """They differ only in their zero points."""
        smoothing, is_fixed = alike[0].smoothing, alike[0].scale is not None
        factors = np.ones(len(reach)) if smoothing is None else smoothing.astype(np.float64)
        price = 1 if smoothing is None else _FIXED_SMOOTHING_PRICE if is_fixed else _SMOOTHING_PRICE
        price *= 1 if is_fixed else _PER_ROW_PRICE
        of_weights = sum(reader.noise(factors, statistics.mean_squares) for reader in readers)
        for each in alike:
            noise = float(_noise(each, statistics, factors) @ (energies * factors**2))
            yield price * (noise + of_weights), each

    options: list[tuple[float, Activation]] = []
    for smoothing in smoothings(_with_room(reach, statistics)):
        options += costed(_with_fixed_scale(statistics, smoothing))
    if per_row and len(statistics.rows):
        is_lopsided = -4 * statistics.lows.min() < statistics.highs.max()
        zeros = _ZEROS_OF_ROWS if is_lopsided else _ZEROS_OF_ROWS[:1]
        for smoothing in smoothings(reach, np.sqrt(statistics.mean_squares)):
            options += costed(*(Activation(smoothing, None, zero) for zero in zeros))
    return min(options, key=lambda option: option[0])[1]


def _evened(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes / np.float64(sizes.max() or 1), _LEAST_REACH)


def _with_room(reaches: np.ndarray, statistics: Statistics) -> np.ndarray:
    """A channel that few samples wake gets the whole range, which is the most that any gets."""
    largest, steadiness = float(reaches.max()), statistics.steadiness
    headroom = np.maximum(1 / np.maximum(steadiness, 0.01), _HEADROOM)
    room = np.where(steadiness, headroom * reaches, largest)
    return np.clip(room, _LEAST_ROOM * largest, largest)


def _with_fixed_scale(statistics: Statistics, smoothing: np.ndarray | None) -> Activation:
    """It covers all that the samples showed. Clipping the tails gains nothing on other inputs."""
    factors = 1 if smoothing is None else smoothing
    below, above = (
        (_with_room(x, statistics) / factors).max() for x in (-statistics.lows, statistics.highs)
    )
    scale = float(below + above) / 255
    return Activation(smoothing, scale, round(below / scale)) if scale > 1e-30 else _ALL_ZEROS


def _noise(activation: Activation, statistics: Statistics, factors: np.ndarray) -> np.ndarray:
    """The mean squared error of each channel, after smoothing."""
    rows, zero = statistics.rows / factors, activation.zero
    if activation.scale is None:
        steps = np.maximum(rows / (255 - zero), rows / -zero).max(1, keepdims=True) + 1e-30
    elif len(rows):
        steps = np.array(activation.scale)
    else:
        return np.full(len(factors), activation.scale**2 / 12)
    return np.square(np.rint(rows / steps) * steps - rows).mean(0)
