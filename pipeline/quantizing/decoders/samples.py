"""The text, or the sounds, on which a decoder's quantization is fitted and measured."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from frontends.graph.storage import StoredModel
from pipeline.data.onnx_metadata import read_processing
from pipeline.errors import InputError, UsageError
from pipeline.quantizing.samples.reading import is_path, items_of
from pipeline.quantizing.samples.text_files import SUFFIXES, read_texts
from pipeline.runtime.format.generation import Speech
from pipeline.verification.generation.scripts import Script, Writer

_LEAST_TOKENS, _MOST_TOKENS, _MOST_SOUNDS = 64, 100_000, 4
_SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff")


def measuring_script(graph: StoredModel, calibration: Any, seed: int) -> tuple[Script, str]:
    """With the words for where its tokens come from."""
    writer, processing = Writer(graph, seed), read_processing(graph.model)
    source = writer.source([1])
    takes_text = not source or "length" in source
    if calibration is None:
        return writer.measuring_script(), writer.origin + ("" if takes_text else " after noise")
    if takes_text:
        size = writer.generation.vocabulary_size
        writer = Writer(graph, seed, _token_ids(calibration, processing.tokenizer, size))
        return writer.measuring_script(), writer.origin
    if not (speech := writer.generation.speech):
        raise UsageError("--calibration gives a model that generates text or sound.\nLeave it out.")
    (name,), sounds = source, _items(calibration, _SOUND_SUFFIXES)
    windows = (window for sound in sounds for window in _features(sound, name, speech))
    if not (features := [*itertools.islice(windows, _MOST_SOUNDS)]):
        raise InputError("the calibration has no sound.\nGive a sound file, or a folder of them.")
    return writer.measuring_script({name: np.stack(features)}), "the calibration's sounds"


def _items(calibration: Any, suffixes: tuple[str, ...]) -> Iterator[Any]:
    if not is_path(calibration):
        return items_of(calibration)
    if not (path := Path(calibration).expanduser()).is_dir():
        return iter([path])
    files = (file for file in sorted(path.rglob("[!.]*")) if file.suffix.lower() in suffixes)
    return filter(Path.is_file, files)


def _token_ids(calibration: Any, tokenizer_json: str | None, vocabulary_size: int) -> np.ndarray:
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json) if tokenizer_json else None

    def ids_of(item: Any) -> Iterator[int]:
        if isinstance(item, Path):
            for text in read_texts(item):
                yield from ids_of(text if isinstance(text, str) else " ".join(text))
        elif isinstance(item, Mapping):
            yield from ids_of(item.get("input_ids", item.get("text")))
        elif not isinstance(item, str):
            if (ids := np.asarray(item)).dtype.kind not in "iu":
                raise InputError(
                    f"a calibration sample is a {type(item).__name__}.\nGive texts or token ids."
                )
            yield from ids.ravel().tolist()
        elif tokenizer is None:
            raise InputError("the model has no tokenizer.\nCalibrate it with lists of token ids.")
        else:
            yield from tokenizer.encode(f"{item}\n", add_special_tokens=False).ids

    stream = (token for item in _items(calibration, SUFFIXES) for token in ids_of(item))
    ids = np.fromiter(itertools.islice(stream, _MOST_TOKENS), np.int64)
    if len(ids) < _LEAST_TOKENS:
        raise InputError(f"the calibration has {len(ids)} tokens.\nGive at least {_LEAST_TOKENS}.")
    if ids.min() < 0 or ids.max() >= vocabulary_size:
        raise InputError(
            f"the calibration has tokens outside 0 to {vocabulary_size - 1}.\n"
            "Make them with the model's own tokenizer."
        )
    return ids


def _features(sound: Any, name: str, speech: Speech) -> Iterator[np.ndarray]:
    """One for each window of the sound."""
    from pipeline.runtime.processing.log_mel import log_mel
    from pipeline.runtime.processing.sound_files import sound_blocks

    shape = speech.mel_bins, speech.window_samples // speech.hop_length
    if isinstance(sound, Mapping) and name in sound:
        if (features := np.asarray(sound[name], np.float32)).shape[-2:] != shape:
            raise InputError(
                f'the calibration\'s "{name}" must end in {[*shape]}.\nCheck its shape.'
            )
        yield from features.reshape(-1, *shape)
        return
    samples = np.empty(0, np.float32)
    for block in sound_blocks(sound, speech.sampling_rate):
        samples = np.concatenate([samples, block])
        while len(samples) >= speech.window_samples:
            window, samples = np.split(samples, [speech.window_samples])
            yield log_mel(window, speech)
    if len(samples):
        yield log_mel(samples, speech)
