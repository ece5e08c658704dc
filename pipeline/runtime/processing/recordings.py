"""A sound of any length, seen through a window that moves forward."""

from collections.abc import Iterator

import numpy as np

# Speech rises and falls with each syllable. A pause's power, over frames of about that length,
# stays within this factor.
_FRAMES_A_SECOND, _STEADY_POWER = 10, 2.0
# A loud hum hides speech from the total, but not from these bands. Noise varies more in a band.
_BANDS_HERTZ, _STEADY_POWER_IN_A_BAND = ((200, 1000), (1000, 4000)), 4.0
# That of about three steps of 16-bit sound.
_SILENT_POWER = 1e-8
_LEAST_PAUSE_FRAMES, _KEPT_FRAMES = 20, 5


class Recording:
    """It holds little more than its window."""

    def __init__(self, blocks: Iterator[np.ndarray], rate: int, window_samples: int) -> None:
        self._blocks, self._size, self._frame = blocks, window_samples, rate // _FRAMES_A_SECOND
        self._samples = np.empty(0, np.float32)
        self.advance(0)

    @property
    def window(self) -> np.ndarray:
        return self._samples[: self._size]

    @property
    def is_last(self) -> bool:
        return len(self._samples) <= self._size

    def advance(self, count: int) -> None:
        self._samples = self._samples[count:]
        while self.is_last and (block := next(self._blocks, None)) is not None:
            self._samples = np.concatenate([self._samples, block])

    def skip_pause(self) -> None:
        """Move to just before the next sound that is neither silence nor steady noise."""
        while count := len(self.window) // self._frame:
            frames = self.window[: count * self._frame].reshape(count, -1)
            is_steady = _is_steady(frames.var(axis=1), _STEADY_POWER)
            if is_steady.all() or is_steady.sum() >= _LEAST_PAUSE_FRAMES:
                for power in _power_by_band(frames):
                    is_steady &= _is_steady(power, _STEADY_POWER_IN_A_BAND)
            if self.is_last and is_steady.all():
                break
            if (steady := int(is_steady.sum())) < _LEAST_PAUSE_FRAMES:
                return
            self.advance((steady - _KEPT_FRAMES) * self._frame)
        self.advance(len(self.window))


def _is_steady(power: np.ndarray, factor: float) -> np.ndarray:
    """For each frame, whether the power has stayed within the factor up to there."""
    power = np.maximum(power, _SILENT_POWER)
    return np.maximum.accumulate(power) < factor * np.minimum.accumulate(power)


def _power_by_band(frames: np.ndarray) -> Iterator[np.ndarray]:
    taper = np.hanning(frames.shape[1])
    energies = np.abs(np.fft.rfft(frames * taper)) ** 2 * (2 / len(taper) / (taper**2).sum())
    for low, high in _BANDS_HERTZ:
        yield energies[:, low // _FRAMES_A_SECOND : high // _FRAMES_A_SECOND].sum(axis=1)
