"""Answer prompts with a decoder, or with an encoder and a decoder."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.defaults import NEW_TOKENS
from pipeline.errors import InputError, UsageError
from pipeline.runtime.format.signature import quoted
from pipeline.runtime.generation.answers import Answer, AnswerStream, Draft, Pieces, write_answers
from pipeline.runtime.generation.options import Options
from pipeline.runtime.generation.prompts import as_batch, prompt_tokens
from pipeline.runtime.generation.sampling import Sampler, random_source
from pipeline.runtime.generation.steps import Decoder, IdleCaches, Rows, padded
from pipeline.runtime.generation.text import Vocabulary
from pipeline.runtime.processing.predicting import Preprocessor

_MOST_ROWS = 16
# Prompts share a batch while padding at most doubles the shortest, or adds this little.
_FREE_PADDING = 32


class Completer:
    """For a model whose prompts are tokens. Any number of threads may use it."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._generation = decoder, decoder.generation
        self.vocabulary = Vocabulary(decoder.manifest.processing)
        self._caches = IdleCaches(decoder)
        self._has_encoder = decoder.encoder is not None
        self._most_rows = _MOST_ROWS if decoder.has_axis("batch") and decoder.can_rewind else 1

    def as_batch(self, prompt: Any) -> list[Any] | None:
        return as_batch(prompt)

    def pieces(self, prompt: Any, options: Options, row: int = 0) -> Pieces:
        """Bad input is refused at once, not when the first piece is asked for."""
        return self._pieces(self._tokens(prompt, options), options, row)

    def answers(self, prompts: Sequence[Any], options: Options) -> list[Answer]:
        tokens = []
        for number, prompt in enumerate(prompts, 1):
            try:
                tokens.append(self._tokens(prompt, options))
            except InputError as error:
                raise InputError(f"prompt {number} of {len(prompts)}: {error}") from error
        answers = {}
        for batch in _batches(tokens, self._most_rows):
            rows = Rows(self._decoder, len(batch))
            starts = self._decoder_prompts(rows, [tokens[row] for row in batch])
            writers = [self._writer(options, *each) for each in zip(starts, batch, strict=True)]
            for _ in write_answers(rows, starts, writers, self._generation.context_length):
                pass
            for row, (_, draft) in zip(batch, writers, strict=True):
                answers[row] = draft.answer(len(tokens[row]))
        return [answers[row] for row in range(len(tokens))]

    def _tokens(self, prompt: Any, options: Options) -> list[int]:
        if options.language or options.translate or options.sampling_rate:
            raise UsageError(
                "language, translate and sampling_rate are for a model of speech.\nLeave them out."
            )
        return prompt_tokens(prompt, self._generation, self.vocabulary, options)

    def _pieces(self, tokens: list[int], options: Options, row: int) -> Pieces:
        # An encoder's states have the length of its input, so they serve no other prompt.
        own = Rows(self._decoder) if self._has_encoder else None
        with contextlib.nullcontext(own) if own else self._caches.borrowed(tokens) as rows:
            cached = rows.reusable_length(tokens)
            (start,) = self._decoder_prompts(rows, [tokens])
            draft = yield from self._written(rows, start, options, row)
        return draft.answer(len(tokens), cached)

    def _written(
        self, rows: Rows, start: list[int], options: Options, row: int
    ) -> Generator[str, None, Draft]:
        writer = self._writer(options, start, row)
        yield from write_answers(rows, [start], [writer], self._generation.context_length)
        return writer[1]

    def _decoder_prompts(self, rows: Rows, prompts: list[list[int]]) -> list[list[int]]:
        if not self._has_encoder:
            return prompts
        lengths = np.array([*map(len, prompts)], np.int64)
        rows.encode({"input_ids": padded(prompts), "length": lengths})
        return [[*self._generation.start_tokens] for _ in prompts]

    def _writer(self, options: Options, start: list[int], row: int) -> tuple[Sampler, Draft]:
        generation, decoding = self._generation, options.decoding
        if (most := decoding.max_new_tokens) is None:
            most = NEW_TOKENS
        most = max(most, decoding.min_new_tokens) if most else 0
        cut = min(most, generation.context_length - len(start))
        sampler = Sampler(generation, decoding, start, cut, random_source(options.seed, row))
        return sampler, Draft(generation, self.vocabulary, options, most)


class ArrayCompleter(Completer):
    """For an encoder of pictures, or of arrays that the caller makes."""

    def as_batch(self, prompt: Any) -> list[Any] | None:
        return prompt if isinstance(prompt, list) else None

    def pieces(self, prompt: Any, options: Options, row: int = 0) -> Pieces:
        assert self._decoder.encoder
        specs, processing = self._decoder.encoder.inputs, self._decoder.manifest.processing
        if isinstance(prompt, Mapping):
            return self._pieces_for(prompt, options, row)
        if processing.pictures.input is None:
            raise InputError(
                f"the model's encoder takes {quoted([spec.name for spec in specs])}.\n"
                "Make them with its own processor, and give a dict of arrays or a .npz file."
            )
        sample = Preprocessor(specs, processing).picture(prompt)
        return self._pieces_for(sample.inputs, options, row)

    def answers(self, prompts: Sequence[Any], options: Options) -> list[Answer]:
        return [AnswerStream(self.pieces(p, options, row)).answer for row, p in enumerate(prompts)]

    def _pieces_for(self, inputs: Mapping[str, Any], options: Options, row: int) -> Pieces:
        rows = Rows(self._decoder)
        rows.encode(inputs)
        draft = yield from self._written(rows, [*self._generation.start_tokens], options, row)
        return draft.answer(0)


def _batches(prompts: Sequence[Sequence[int]], most_rows: int) -> Iterator[list[int]]:
    """The prompts' positions, in groups of similar length."""
    batch: list[int] = []
    for row in sorted(range(len(prompts)), key=lambda row: len(prompts[row])):
        longest = 2 * len(prompts[batch[0]]) + _FREE_PADDING if batch else None
        if longest and (len(batch) == most_rows or len(prompts[row]) > longest):
            yield batch
            batch = []
        batch.append(row)
    yield batch
