"""Read a sound of any rate and length as one channel at a model's rate, a block at a time."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from pipeline.errors import InputError, UsageError
from pipeline.runtime.format.signature import format_shape

_BLOCK_SECONDS = 10
_MOST_CHANNELS = 16
# Floats may pass 1 by a little. Beyond this they are on the scale of integers, and give nonsense.
_LOUDEST = 64
_RATES = range(1000, 768_001)
_KINDS = "Give a wav, flac, mp3 or ogg file, or an array with its rate, as (samples, 44100)."


class _Decoder(soundfile.SoundFile):
    def seekable(self) -> bool:
        """soundfile seeks after each read, which restarts an MP3's decoder and leaves a click."""
        return False


def sound_blocks(source: Any, rate: int, given_rate: int | None = None) -> Iterator[np.ndarray]:
    """`source` is a path, a file's bytes, an open file, or an array with or without its rate."""
    if isinstance(source, Mapping) and source.keys() & {"array", "raw"}:  # As in transformers.
        source = source.get("array", source.get("raw")), source.get("sampling_rate", given_rate)
    if isinstance(source, str | os.PathLike | bytes) or hasattr(source, "read"):
        return _from_file(source, rate)
    if isinstance(source, tuple) and len(source) == 2:
        source, given_rate = source if np.ndim(source[0]) else source[::-1]
    samples, own_rate = _by_channel(source), rate if given_rate is None else given_rate
    _check_rate(own_rate)
    size = _BLOCK_SECONDS * int(own_rate)
    blocks = (_as_floats(samples[at : at + size]) for at in range(0, len(samples), size))
    return _converted(blocks, int(own_rate), rate, "the array")


def _from_file(source: Any, rate: int) -> Iterator[np.ndarray]:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the input"
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                source = stack.enter_context(Path(source).open("rb"))
            if isinstance(source, bytes) or not source.seekable():
                source = io.BytesIO(source if isinstance(source, bytes) else source.read())
            file = stack.enter_context(_Decoder(source, closefd=False))
            _check_rate(file.samplerate)
            yield from _converted(_blocks_of(file), file.samplerate, rate, name)
    except OSError as error:
        raise InputError(f"cannot read {name:.200}: {error.strerror}.\n{_KINDS}") from error
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"cannot read {name} as sound: {error.error_string}\n"
            "Give a wav, flac, mp3 or ogg file. `ffmpeg -i FILE out.wav` converts others."
        ) from error


def _blocks_of(file: _Decoder) -> Iterator[np.ndarray]:
    while len(block := file.read(_BLOCK_SECONDS * file.samplerate, "float32", always_2d=True)):
        yield block


def _converted(
    blocks: Iterator[np.ndarray], own_rate: int, rate: int, name: str
) -> Iterator[np.ndarray]:
    resampler = None if own_rate == rate else soxr.ResampleStream(own_rate, rate, 1)
    is_empty = True
    for block in blocks:
        mono, is_empty = block.mean(axis=1) if block.shape[1] > 1 else block[:, 0], False
        if not np.isfinite(mono).all():
            raise InputError(f"{name} has samples that are not finite.\nRecord or save it again.")
        if (peak := np.abs(mono).max()) > _LOUDEST:
            raise InputError(
                f"{name} has samples as large as {peak:.0f}, but floats go from -1 to 1.\n"
                "Give them as the integers that they were, or divide those of 16 bits by 32768."
            )
        yield resampler.resample_chunk(np.ascontiguousarray(mono)) if resampler else mono
    if is_empty:
        raise InputError(f"{name} holds no sound.\n{_KINDS}")
    if resampler:
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _check_rate(rate: Any) -> None:
    if np.ndim(rate) or rate not in _RATES:
        raise UsageError(
            f"{rate!r:.40} is not a sampling rate.\nGive {_RATES[0]} to {_RATES[-1]} Hz."
        )


def _by_channel(source: Any) -> np.ndarray:
    """As [samples, channels]. Libraries differ in the order, so channels are the shorter axis."""
    samples = np.asarray(source)
    if samples.dtype.kind not in "fiu":
        raise InputError(f"a {type(source).__name__} is not a sound.\n{_KINDS}")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise InputError(f"an array of shape {format_shape(samples.shape)} is no sound.\n{_KINDS}")
    if samples.dtype.kind != "f" and samples.dtype not in (np.uint8, np.int16, np.int32):
        raise InputError(
            f"samples of {samples.dtype} have no usual range.\nGive floats from -1 to 1, or int16."
        )
    if samples.ndim == 1:
        return samples[:, None]
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def _as_floats(samples: np.ndarray) -> np.ndarray:
    floats = samples.astype(np.float32)
    if samples.dtype.kind == "f":
        return floats
    half = 2.0 ** (8 * samples.itemsize - 1)
    return (floats - half if samples.dtype.kind == "u" else floats) / half
