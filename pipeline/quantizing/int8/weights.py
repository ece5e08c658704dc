"""Round a layer's weights to int8, with a scale for each filter."""

import numpy as np

from pipeline.quantizing.graphs.layers import Layer
from pipeline.quantizing.int8.statistics import Statistics

# On AVX2, engines add two neighbouring products in 16 bits, which saturates unless their
# weights sum to at most 128. Rounding moves each by up to one.
_LARGEST_PAIR = 126
_CHUNK = 1 << 17
_CORRECTIONS = 3


def round_weights(
    layer: Layer, smoothing: np.ndarray | None, statistics: Statistics | None
) -> tuple[np.ndarray, np.ndarray]:
    """The integers, in the layer's `shape`, and the scales. `smoothing` multiplies the channels."""
    weights, (filters, channels) = layer.weights(), layer.shape[:2]
    factors = np.ones(layer.channels, np.float32) if smoothing is None else smoothing
    integers, scales = np.empty(layer.shape, np.int8), np.empty(filters, np.float32)
    rows = max(16, _CHUNK * filters // layer.size)
    for start in range(0, filters, rows):
        some = slice(start, start + rows)
        groups = np.arange(filters)[some] // (filters // layer.groups)

        def by_filter(of_channels: np.ndarray, groups: np.ndarray = groups) -> np.ndarray:
            return of_channels.astype(np.float32).reshape(-1, 1, channels)[groups]

        # [filters, window, channels], the order in which engines multiply them.
        values = weights[some].reshape(len(groups), channels, -1).transpose(0, 2, 1)
        values = np.ascontiguousarray(values * by_filter(factors))
        scales[some] = _scales(values.reshape(len(groups), -1), layer)
        steps = values / scales[some, None, None]
        if statistics is None:
            rounded = np.rint(steps)
        else:
            means = statistics.means / factors
            variances = np.maximum(statistics.mean_squares / factors**2 - means**2, 0)
            rounded = _without_bias(steps, by_filter(means), by_filter(variances))
        integers[some] = rounded.transpose(0, 2, 1).reshape(len(groups), *layer.shape[1:])
    return integers, scales


def _scales(values: np.ndarray, layer: Layer) -> np.ndarray:
    scales = np.abs(values).max(1) / 127
    if layer.kind != "table" and not layer.is_depthwise and values.shape[1] > 1:
        pairs = values[:, :-1:2] + values[:, 1::2]
        scales = np.maximum(scales, np.abs(pairs).max(1) / _LARGEST_PAIR)
    return np.where(scales > 1e-30, scales, 1)


def _without_bias(steps: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Rounds near ties the way that makes a filter's errors cancel on the mean input.

    That does what correcting the bias would, and needs no bias.
    """
    length = np.square(means).sum(2, keepdims=True) * steps.shape[1]
    direction = means / np.where(length, length, 1)
    best, least = steps.copy(), np.full(len(steps), np.inf, np.float32)
    total = np.zeros((len(steps), 1, 1), np.float32)
    for _ in range(1 + _CORRECTIONS):
        rounded = np.rint(steps - np.clip(total * direction, -0.49, 0.49))
        errors = np.clip(rounded, -127, 127, out=rounded) - steps
        bias = np.einsum("fwc,fc->f", errors, means[:, 0])
        cost = bias**2 + np.einsum("fwc,fwc,fc->f", errors, errors, variances[:, 0])
        is_better = ~(cost >= least)
        best[is_better], least = rounded[is_better], np.fmin(cost, least)
        total += bias[:, None, None]
    return best
