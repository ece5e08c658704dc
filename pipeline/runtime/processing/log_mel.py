"""The log-mel spectrogram that Whisper's encoder takes."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.runtime.format.generation import Speech

_LEAST_POWER = 1e-10
_KEPT_DECADES = 8
# Slaney's scale is linear up to this frequency, which is this many mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS = 1000.0, 15.0
_LOG_STEP = np.log(6.4) / 27
_HIGHEST_HERTZ = 8000.0
# So that a block's spectra stay in the cache.
_BLOCK_FRAMES = 128


def log_mel(samples: np.ndarray, speech: Speech) -> np.ndarray:
    """float32[mel bins, frames], of up to a window of samples followed by silence."""
    size, hop = speech.fft_size, speech.hop_length
    window = np.pad(samples, (0, speech.window_samples - len(samples)))
    frames = sliding_window_view(np.pad(window, size // 2, "reflect"), size)[::hop][:-1]
    sounding = min(len(frames), (len(samples) + size // 2) // hop + 1)
    taper = np.hanning(size + 1)[:-1].astype(np.float32)
    bins, weights = _filters(speech.sampling_rate, size, speech.mel_bins)
    power = np.zeros((speech.mel_bins, len(frames)), np.float32)
    for start in range(0, sounding, _BLOCK_FRAMES):
        block = slice(start, min(start + _BLOCK_FRAMES, sounding))
        spectra = np.fft.rfft(frames[block] * taper).T
        energies = np.ascontiguousarray(spectra.real**2 + spectra.imag**2)
        # Not a matmul, since BLAS's threads would then spin on the cores that the model needs.
        power[:, block] = np.einsum("mw,mwf->mf", weights, energies[bins])
    levels = np.log10(np.maximum(power, _LEAST_POWER))
    return (np.maximum(levels, levels.max() - _KEPT_DECADES) + 4) / 4


@functools.cache
def _filters(rate: int, fft_size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Triangles of equal area: for each, the few frequency bins that it covers, with weights."""
    highest = _KNEE_MELS + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) / _LOG_STEP
    mels = np.linspace(0, highest, count + 2)[:, None]
    growth = np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP))
    low, peak, high = (_KNEE_HERTZ * growth[at : at + count] for at in range(3))
    hertz = np.linspace(0, rate // 2, fft_size // 2 + 1)
    slopes = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    dense = np.maximum(slopes, 0) * 2 / (high - low)
    bins = np.argsort(-dense, axis=1)[:, : np.count_nonzero(dense, axis=1).max()]
    return bins, np.take_along_axis(dense, bins, axis=1).astype(np.float32)
