"""Transcribe a sound of any length with a model like Whisper, a window at a time."""

import dataclasses
from collections.abc import Generator, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from pipeline.errors import InputError, MachineError, UsageError
from pipeline.runtime.format.generation import Generation, Speech
from pipeline.runtime.generation.answers import Answer, AnswerStream, Draft, Pieces
from pipeline.runtime.generation.options import Options
from pipeline.runtime.generation.sampling import Sampler, random_source
from pipeline.runtime.generation.steps import Decoder, IdleCaches, Rows
from pipeline.runtime.generation.text import Vocabulary
from pipeline.runtime.generation.timestamps import TimestampSampler, log_sum_exp, settled
from pipeline.runtime.processing.log_mel import log_mel
from pipeline.runtime.processing.recordings import Recording

# Whisper invents words for a pause. These are its authors' bounds for leaving a window out: the
# chance that it gives to "no speech", and its mean log-probability of the words.
_LIKELY_SILENCE, _UNLIKELY_WORDS = 0.6, -1.0
# For a window of a long sound whose words go round in circles until the context is full.
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


class Transcriber:
    """Any number of threads may use it."""

    def __init__(self, decoder: Decoder) -> None:
        generation = decoder.generation
        assert generation.speech and decoder.encoder
        self._generation, self._speech = generation, generation.speech
        self.vocabulary = Vocabulary(decoder.manifest.processing)
        self._caches = IdleCaches(decoder)
        self._input_name = decoder.encoder.inputs[0].name

    def as_batch(self, sounds: Any) -> list[Any] | None:
        is_batch = isinstance(sounds, list) and sounds and not isinstance(sounds[0], Real)
        return sounds if is_batch else None

    def answers(self, sounds: Sequence[Any], options: Options) -> list[Answer]:
        return [AnswerStream(self.pieces(s, options, row)).answer for row, s in enumerate(sounds)]

    def pieces(self, sound: Any, options: Options, row: int = 0) -> Pieces:
        """Bad input is refused at once, not when the first piece is asked for."""
        job = _Transcription(self._generation, self.vocabulary, options, row, self._input_name)
        if isinstance(sound, Mapping) and self._input_name in sound:
            return self._run(job, np.asarray(sound[self._input_name], np.float32))
        try:
            from pipeline.runtime.processing.sound_files import sound_blocks
        except ModuleNotFoundError as error:
            raise MachineError(
                f"sound needs the package {error.name}.\nRun `pip install soundfile soxr`."
            ) from error
        blocks = sound_blocks(sound, self._speech.sampling_rate, options.sampling_rate)
        recording = Recording(blocks, self._speech.sampling_rate, self._speech.window_samples)
        if recording.is_last:
            return self._run(job, log_mel(recording.window, self._speech)[None])
        if self._speech.no_timestamps_token is None:
            raise InputError(
                f"the sound is longer than {self._speech.window_samples} samples, and the model "
                "has no timestamps by which to go on.\nCut the sound at its pauses."
            )
        return self._run(job, recording)

    def _run(self, job: "_Transcription", sound: np.ndarray | Recording) -> Pieces:
        with self._caches.borrowed() as rows:
            pieces = (
                job.long(rows, sound) if isinstance(sound, Recording) else job.short(rows, sound)
            )
            if not job.draft.stop_reason:
                yield from pieces
        return dataclasses.replace(job.draft.answer(0), language=job.language)


class _Transcription:
    """One sound's words. Its tokens are those of the text alone, as transformers returns them."""

    def __init__(
        self,
        generation: Generation,
        vocabulary: Vocabulary,
        options: Options,
        row: int,
        input_name: str,
    ) -> None:
        assert generation.speech
        self._generation, self._speech, self._options = generation, generation.speech, options
        # Greedy decoding gives the same text each time, even if a window is sampled again.
        seed = options.seed if options.decoding.temperature else options.seed or 0
        self._random, self._input_name = random_source(seed, row), input_name
        self._task = _task_token(self._speech, options.translate)
        self.language = _language_code(self._speech, options.language or self._speech.language)
        self.draft = Draft(generation, vocabulary, options, options.decoding.max_new_tokens)

    def short(self, rows: Rows, features: np.ndarray) -> Iterator[str]:
        rows.encode({self._input_name: features})
        language = self.language or self._heard_language(rows)
        self.language, untimed = language, self._speech.no_timestamps_token
        prompt = self._prompt(language) + ([] if untimed is None else [untimed])
        for token, _ in self._tokens(rows, prompt, Sampler):
            if token in self._generation.end_tokens:
                yield self.draft.finish("end")
            else:
                yield self.draft.add(token)
            if self.draft.stop_reason:
                return
        yield self.draft.finish("context")

    def long(self, rows: Rows, recording: Recording) -> Iterator[str]:
        recording.skip_pause()
        while len(window := recording.window):
            words, covered = settled(
                self._timed_tokens(rows, window), self._speech, len(window), recording.is_last
            )
            for token in words:
                yield self.draft.add(token)
                if self.draft.stop_reason:
                    return
            recording.advance(covered)
            recording.skip_pause()
        yield self.draft.finish("end")

    def _timed_tokens(self, rows: Rows, window: np.ndarray) -> list[int]:
        """A window without speech has none."""
        assert self._speech.no_timestamps_token is not None
        rows.encode({self._input_name: log_mel(window, self._speech)[None]})
        (logits,) = rows.start([self._generation.start_tokens])
        silence = np.exp(logits[self._speech.no_timestamps_token - 1] - log_sum_exp(logits))
        is_doubtful, language = (
            silence > _LIKELY_SILENCE,
            self.language or self._heard_language(rows),
        )
        if not is_doubtful:
            self.language = language
        for temperature in (None, *_RETRY_TEMPERATURES):
            tokens, confidence = [], 0.0
            for token, scores in self._tokens(
                rows, self._prompt(language), TimestampSampler, temperature
            ):
                tokens.append(token)
                confidence += scores[token] - log_sum_exp(scores) if is_doubtful else 0
            has_ended = tokens[-1] in self._generation.end_tokens
            if is_doubtful and (not has_ended or confidence < _UNLIKELY_WORDS * len(tokens)):
                return []
            if has_ended:
                return tokens[:-1]
        return tokens

    def _tokens(
        self, rows: Rows, prompt: list[int], kind: type[Sampler], temperature: float | None = None
    ) -> Generator[tuple[int, np.ndarray], None, None]:
        """Each with the logits that it was chosen from, up to the end token or a full context."""
        room, decoding = self._generation.context_length - len(prompt), self._options.decoding
        decoding = dataclasses.replace(
            decoding,
            min_new_tokens=max(0, decoding.min_new_tokens - len(self.draft.tokens)),
            temperature=max(decoding.temperature, temperature or 0),
        )
        sampler, token = kind(self._generation, decoding, prompt, room, self._random), None
        for _ in range(room):
            (logits,) = rows.start([prompt]) if token is None else rows.step([token])
            yield (token := sampler.choose(logits)), logits
            if token in self._generation.end_tokens:
                return

    def _heard_language(self, rows: Rows) -> str | None:
        if not (languages := self._speech.languages):
            return None
        (logits,) = rows.start([self._generation.start_tokens])
        return max(languages, key=lambda code: logits[languages[code]])

    def _prompt(self, language: str | None) -> list[int]:
        controls = [self._speech.languages.get(language or ""), self._task]
        return [*self._generation.start_tokens, *(each for each in controls if each is not None)]


def _task_token(speech: Speech, translate: bool | None) -> int | None:
    task = speech.task if translate is None else "translate" if translate else "transcribe"
    if translate and task not in speech.tasks:
        raise UsageError("this model does not translate.\nUse a multilingual one.")
    return speech.tasks.get(task)


def _language_code(speech: Speech, language: str | None) -> str | None:
    if language is None:
        return None
    name = str(language).strip("<|>").lower()
    code = speech.language_names.get(name, name.replace("_", "-").partition("-")[0])
    if code not in (speech.languages or ("en",)):
        known = ", ".join(speech.languages) or "en"
        raise UsageError(f'the model does not know the language "{language}".\nUse one of {known}.')
    return code
