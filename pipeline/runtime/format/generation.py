"""What an artifact that was built for generation says about its tokens, prompts and sound."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import UsageError
from pipeline.runtime.format.records import record_from


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen, and when to stop. Each has the meaning that it has in transformers.

    A `temperature` of 0 is greedy. A `top_k` of 0 keeps every token.
    """

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Speech:
    """A log-mel front end and the control tokens of a decoder like Whisper's.

    The encoder takes `window_samples` at a time. `languages` and `tasks` map names such as `en` and
    `transcribe` to tokens, and are empty for a model of one language. `language` and `task` are the
    defaults. The tokens after `no_timestamps_token` are times, `timestamp_samples` apart.
    `language_names` map names such as `french` to their codes.
    """

    sampling_rate: int
    window_samples: int
    fft_size: int
    hop_length: int
    mel_bins: int
    no_timestamps_token: int | None = None
    timestamp_samples: int = 320
    max_initial_timestamp: int | None = None
    languages: dict[str, int] = field(default_factory=dict)
    language_names: dict[str, str] = field(default_factory=dict)
    tasks: dict[str, int] = field(default_factory=dict)
    language: str | None = None
    task: str = "transcribe"


@dataclass(frozen=True)
class Generation:
    """`context_length` bounds the decoder's tokens, and `encoder_length` an encoder's.

    An encoder-decoder's answer follows its `start_tokens`. `first_token` is forced first, and
    `last_token` when the length runs out. `min_length` counts the decoder's prompt too.
    `suppressed` tokens are never chosen, `suppressed_first` ones do not open an answer, and no
    answer completes one of the `banned` sequences. `special_tokens` are the chat template's
    variables. `unreproduced` names the declared settings that generation leaves out.
    """

    vocabulary_size: int
    context_length: int
    encoder_length: int | None = None
    defaults: Decoding = Decoding()
    end_tokens: tuple[int, ...] = ()
    start_tokens: tuple[int, ...] = ()
    first_token: int | None = None
    last_token: int | None = None
    min_length: int = 0
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    banned: tuple[tuple[int, ...], ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    cleans_up_spaces: bool = False
    speech: Speech | None = None
    unreproduced: tuple[str, ...] = ()

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Generation":
        return record_from(
            Generation,
            data,
            defaults=record_from(Decoding, data["defaults"]),
            banned=tuple(map(tuple, data["banned"])),
            speech=record_from(Speech, data["speech"]) if data["speech"] else None,
        )


def refuse_generation(generation: Generation | None, user: str) -> None:
    """For what takes one set of inputs to one set of outputs."""
    if generation is not None:
        raise UsageError(
            f"the model was built for generation, which {user} does not do.\n"
            "Use `tvm-pipeline generate` or Model.generate, or compile it without --task."
        )
