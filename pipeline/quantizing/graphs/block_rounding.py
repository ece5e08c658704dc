"""Round weights to 4 or 8 bits, with a scale for each block of a filter's channels.

A weight is (code - 2 ** (bits - 1)) * scale. A scale takes the sign that puts its block's largest
weight on the most negative step, which has no positive counterpart, so that all codes are used.
"""

from dataclasses import dataclass

import numpy as np

# Where a block's largest weight is tried, in steps. Further out it is clipped, for finer steps.
_REACHES = {4: (8.0, 7.0, 7.4, 7.7, 8.3, 8.6, 9.0), 8: (127.5,)}
# So many weights at a time stay in the cache.
_CHUNK = 1 << 16
# The scales are made exact in float16, which kernels then store, if each filter's largest is here.
_HALF_RANGE = 2.0**-18, 65504.0


@dataclass(frozen=True)
class Blocks:
    """`codes` are uint8 [filters, blocks, block], and `scales` float32 [filters, blocks]."""

    codes: np.ndarray
    scales: np.ndarray


def round_in_blocks(
    weights: np.ndarray, bits: int, block: int, importance: np.ndarray | None = None
) -> Blocks:
    """`weights` are [filters, channels]. A last block that is short is filled with zeros.

    `importance` weighs each channel's squared error, as the mean square of its inputs should.
    """
    filters, channels = weights.shape
    count, half = -(-channels // block), 1 << (bits - 1)
    rows = max(16, _CHUNK // (count * block))
    chunks = [slice(start, start + rows) for start in range(0, filters, rows)]

    def in_blocks(some: np.ndarray) -> np.ndarray:
        """[block, filters, blocks], since numpy reduces a leading axis far faster."""
        padded = np.zeros((len(some), count * block), np.float32)
        padded[:, :channels] = some
        return np.ascontiguousarray(padded.reshape(len(some), count, block).transpose(2, 0, 1))

    shares = None
    if importance is not None and importance.max() > 0:
        # The floor keeps a channel that the samples left idle from being given up.
        shares = in_blocks((importance / importance.mean() + 0.05)[None])
    found = [_best_scales(in_blocks(weights[some]), bits, shares) for some in chunks]
    scales = _in_halves(np.concatenate(found))
    codes = np.empty((filters, count, block), np.uint8)
    for some in chunks:
        steps = _steps(in_blocks(weights[some]), scales[some], half)
        codes[some] = (steps + half).astype(np.uint8).transpose(1, 2, 0)
    return Blocks(codes, scales)


def _steps(blocks: np.ndarray, scales: np.ndarray, half: int) -> np.ndarray:
    steps = blocks / np.where(scales, scales, np.float32(np.inf))
    return np.clip(np.rint(steps, out=steps), -half, half - 1, out=steps)


def _best_scales(blocks: np.ndarray, bits: int, shares: np.ndarray | None) -> np.ndarray:
    """Each reach gives codes, and least squares their scale. The smallest error wins."""
    low, high, half = blocks.min(0), blocks.max(0), 1 << (bits - 1)
    peak = np.where(-low > high, low, high)
    if len(reaches := _REACHES[bits]) == 1:
        return peak / np.float32(-reaches[0])
    unit = blocks / np.where(peak, -peak, 1)
    best, best_fit = np.zeros_like(peak), np.zeros_like(peak)
    for reach in reaches:
        steps = _steps(unit, np.array(1 / reach, np.float32), half)
        weighted = steps if shares is None else steps * shares
        along, length = (np.einsum("kfb,kfb->fb", weighted, each) for each in (unit, steps))
        scale = along / np.where(length, length, 1)
        best = np.where(scale * along > best_fit, scale, best)
        best_fit = np.maximum(best_fit, scale * along)
    return best * -peak


def _in_halves(scales: np.ndarray) -> np.ndarray:
    largest = np.abs(scales).max(1)
    fits = (largest == 0) | ((largest >= _HALF_RANGE[0]) & (largest <= _HALF_RANGE[1]))
    return scales.astype(np.float16).astype(np.float32) if fits.all() else scales
