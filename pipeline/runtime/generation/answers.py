"""An answer while it is written, and when it is done."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.errors import UsageError
from pipeline.runtime.format.generation import Generation
from pipeline.runtime.generation.options import Options
from pipeline.runtime.generation.sampling import Sampler
from pipeline.runtime.generation.steps import Rows
from pipeline.runtime.generation.text import TextWriter, Vocabulary

StopReason = Literal["end", "stop", "length", "context"]


@dataclass(frozen=True)
class Answer:
    """What a model generated. `text` and `tokens` are the new ones only.

    `stop_reason` is `end` for the model's end token, `stop` for a stop string, `length` for
    `max_new_tokens`, and `context` when the model's context is full. `cached_tokens` are those of
    the `prompt_tokens` that an earlier call had read. `language` is that of speech.
    """

    text: str
    tokens: list[int]
    stop_reason: StopReason
    prompt_tokens: int = 0
    cached_tokens: int = 0
    language: str | None = None

    def __str__(self) -> str:
        return self.text


# It yields after each token, even if that adds no text.
Pieces = Generator[str, None, Answer]


class AnswerStream(Iterator[str]):
    """Yields an answer's text in pieces. It computes only while it is read."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._answer: Answer | None = None

    def __next__(self) -> str:
        try:
            while not (piece := next(self._pieces)):
                pass
        except StopIteration as end:
            self._answer = self._answer or end.value
            raise StopIteration from None
        return piece

    @property
    def answer(self) -> Answer:
        """The whole answer. Asking generates what has not been read yet."""
        for _ in self:
            pass
        if self._answer is None:
            raise UsageError("the stream was closed before its end.\nGenerate it again.")
        return self._answer

    def close(self) -> None:
        """Stop generating. Dropping the stream does the same."""
        self._pieces.close()


class Draft:
    """One sequence's new tokens and their text so far. It is done once it has a `stop_reason`."""

    def __init__(
        self, generation: Generation, vocabulary: Vocabulary, options: Options, most: int | None
    ) -> None:
        self._end_tokens, self._most = generation.end_tokens, most
        self._writer = TextWriter(vocabulary, options.decoding.stop, generation.cleans_up_spaces)
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = "length" if most == 0 else None

    def add(self, token: int, fills_context: bool = False) -> str:
        """Returns the text that became final."""
        self.tokens.append(token)
        if token in self._end_tokens:
            return self.finish("end")
        piece = self._writer.add(token)
        if len(self.tokens) == self._most or self._writer.has_stopped:
            return piece + self.finish("length")
        return piece + self.finish("context") if fills_context else piece

    def finish(self, reason: StopReason) -> str:
        piece = self._writer.finish()
        self.stop_reason = "stop" if self._writer.has_stopped else reason
        return piece

    def answer(self, prompt_tokens: int, cached_tokens: int = 0) -> Answer:
        assert self.stop_reason
        return Answer(
            self._writer.text, self.tokens, self.stop_reason, prompt_tokens, cached_tokens
        )


def write_answers(
    rows: Rows,
    prompts: Sequence[Sequence[int]],
    writers: Sequence[tuple[Sampler, Draft]],
    context_length: int,
) -> Iterator[str]:
    """Steps all the rows until each draft is done. It yields the text of each token."""
    if all(draft.stop_reason for _, draft in writers):
        return
    logits = rows.start(prompts)
    while True:
        for (sampler, draft), scores, held in zip(writers, logits, rows.tokens, strict=True):
            if not draft.stop_reason:
                yield draft.add(sampler.choose(scores), len(held) + 1 >= context_length)
        if not (live := [row for row, (_, draft) in enumerate(writers) if not draft.stop_reason]):
            return
        if 2 * len(live) <= len(writers):  # Dropping rows copies the others' caches.
            rows.keep(live)
            writers = [writers[row] for row in live]
        logits = rows.step(
            [None if draft.stop_reason else draft.tokens[-1] for _, draft in writers]
        )
