"""Text as a model's inputs, through the tokenizer that its artifact holds."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.errors import InputError, MachineError, UsageError
from pipeline.runtime.format.processing import Processing
from pipeline.runtime.format.signature import TensorSpec, allows
from pipeline.runtime.processing.samples import Sample, filling_batch

# One text, or a pair such as a question and a passage.
Text = str | tuple[str, str]

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TextEncoder:
    """Any number of threads may use it."""

    def __init__(self, specs: Sequence[TensorSpec], processing: Processing) -> None:
        if processing.text is None or processing.tokenizer is None:
            raise UsageError(
                "the artifact has no tokenizer, so it cannot take text.\n"
                "Compile it from a Hugging Face folder or id that has one, or give it arrays."
            )
        self._steps, self._definition, self._all_specs = (
            processing.text,
            processing.tokenizer,
            specs,
        )
        if self._steps.unreproduced:
            raise UsageError(
                "the tokenization that the model declares cannot be reproduced: "
                f"{'; '.join(self._steps.unreproduced)}.\n"
                "Run its own tokenizer, and give the arrays as a .npz file."
            )
        self._specs = [spec for spec in specs if spec.name in self._steps.inputs]
        self._tokenizer = load_tokenizer(self._definition)
        self._cutters: dict[int, Any] = {}

    def sample(self, texts: Sequence[Text], truncate: bool = False) -> Sample:
        """The texts as one batch. A text that is too long is refused, unless it may be cut."""
        encodings, notes = [], []
        for text in texts:
            parts = _parts(text)
            encoding = self._tokenizer.encode(*parts)
            if (count := len(encoding)) > (limit := self._limit(count)):
                encoding = self._cutter(limit).encode(*parts) if truncate else encoding
                if len(encoding) > limit:
                    raise InputError(
                        f"the text has {count} tokens, but the model takes at most {limit}.\n"
                        "Shorten it, or let it be cut with --truncate (truncate=True)."
                    )
                notes.append(f"text cut from {count} tokens to {len(encoding)}")
            if not len(encoding):
                raise InputError("the text has no tokens.\nGive some text.")
            encodings.append(encoding)
        self._pad(encodings)
        inputs = {}
        for spec in self._specs:
            rows = [getattr(each, _FIELDS[self._steps.inputs[spec.name]]) for each in encodings]
            inputs[spec.name] = filling_batch(spec, np.array(rows, spec.dtype))
        tokens = tuple(
            tuple(
                None if added else t
                for t, added in zip(e.tokens, e.special_tokens_mask, strict=True)
            )
            for e in encodings
        )
        return Sample(inputs, tuple(notes), len(texts), tokens)

    def _limit(self, count: int) -> int:
        """The most tokens, up to `count`, that the tokenizer and the model's shapes allow."""
        axis = self._specs[0].shape[-1]
        most = min(count, self._steps.max_tokens or count)
        if isinstance(axis, int):
            return min(most, axis)

        def is_refused(length: int) -> bool:
            return not allows(self._all_specs, {axis: length})

        if not is_refused(most) or is_refused(min(most, 2)):  # Then length is not what it minds.
            return most
        return bisect.bisect_left(range(most), True, lo=2, key=is_refused) - 1

    def _cutter(self, limit: int) -> Any:
        """A second tokenizer, since truncation is a setting that all threads would share."""
        if limit not in self._cutters:
            cutter = load_tokenizer(self._definition)
            cutter.enable_truncation(limit, direction=self._steps.truncation_side)
            self._cutters[limit] = cutter
        return self._cutters[limit]

    def _pad(self, encodings: Sequence[Any]) -> None:
        steps, axis = self._steps, self._specs[0].shape[-1]
        length = axis if isinstance(axis, int) else max(map(len, encodings))
        for encoding in (each for each in encodings if len(each) < length):
            if steps.pad_id is None or "attention_mask" not in steps.inputs.values():
                raise InputError(
                    f"the text has {len(encoding)} tokens, and the model has no padding token "
                    f"or no mask with which to make them {length}.\n"
                    "Compile the model with a dynamic length, and give one text at a time."
                )
            encoding.pad(
                length, direction=steps.padding_side, pad_id=steps.pad_id,
                pad_type_id=steps.pad_type_id,
            )  # fmt: skip


def _parts(text: Text) -> tuple[str, ...]:
    parts = text if isinstance(text, tuple) and len(text) == 2 else (text,)
    for part in parts:
        if not isinstance(part, str):
            raise InputError(
                f"a {type(text).__name__} is not a text.\nGive a str, or a tuple of two."
            )
        check_unicode(part)
    return parts


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: {error}.\nGive it as UTF-8.") from error


def load_tokenizer(definition: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError as error:
        raise MachineError(
            "text needs the package tokenizers.\nRun `pip install tokenizers`."
        ) from error
    return Tokenizer.from_str(definition)
