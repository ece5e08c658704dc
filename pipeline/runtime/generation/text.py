"""Turn tokens into text as they arrive, in whole characters and without a stop string."""

import functools
from collections.abc import Sequence
from typing import Any

from pipeline.errors import InputError, UsageError
from pipeline.runtime.format.processing import Processing
from pipeline.runtime.processing.text import check_unicode, load_tokenizer

# What the bytes of an unfinished character decode to.
_REPLACEMENT = "\ufffd"
# The spaces that transformers removes after a tokenizer that does not keep them exactly.
_CLEANED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_LONGEST_CLEANED = max(map(len, _CLEANED))


class Vocabulary:
    """The artifact's tokenizer, if it has one. Any number of threads may use it."""

    def __init__(self, processing: Processing) -> None:
        self._definition = processing.tokenizer
        self._unreproduced = processing.text.unreproduced if processing.text else ()

    @property
    def has_tokenizer(self) -> bool:
        return self._definition is not None

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder() if self.has_tokenizer else {}
        return {token.content: index for index, token in added.items() if token.special}

    def require_tokenizer(self, purpose: str) -> None:
        if not self.has_tokenizer:
            reason = f" ({'; '.join(self._unreproduced)})" if self._unreproduced else ""
            raise UsageError(
                f"the artifact has no tokenizer{reason}, which {purpose} needs.\n"
                "Give generate a list of token ids, or compile from a folder with a tokenizer."
            )

    def encode(self, text: str, adds_special_tokens: bool) -> list[int]:
        self.require_tokenizer("a prompt of text")
        if self._unreproduced:
            raise InputError(
                f"the model's tokenization cannot be reproduced: {'; '.join(self._unreproduced)}.\n"
                "Run its own tokenizer, and give the token ids."
            )
        check_unicode(text)
        return self._tokenizer.encode(text, add_special_tokens=adds_special_tokens).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def is_text(self, token: int) -> bool:
        if not self.has_tokenizer or token in self._special_ids:
            return False
        return self._tokenizer.id_to_token(token) is not None

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.special_tokens.values())

    @functools.cached_property
    def _tokenizer(self) -> Any:
        assert self._definition
        tokenizer = load_tokenizer(self._definition)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


class TextWriter:
    """The pieces that `add` and `finish` return are final, and join to `text`."""

    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str], cleans_up_spaces: bool) -> None:
        self._vocabulary, self._stop, self._cleans_up_spaces = vocabulary, stop, cleans_up_spaces
        special = vocabulary.special_tokens
        self._stop_tokens = {special[string] for string in stop if string in special}
        # A token's text depends on its neighbours, so it is decoded after those of the last piece.
        self._window: list[int] = []
        self._context_tokens = self._taken_characters = 0
        self._uncleaned = self._held = ""
        self._pieces: list[str] = []
        self.has_stopped = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, token: int) -> str:
        if token in self._stop_tokens:
            piece, self.has_stopped = self.finish(), True
            return piece
        if not self._vocabulary.is_text(token):
            return ""
        self._window.append(token)
        decoded = self._vocabulary.decode(self._window)
        new = decoded.rstrip(_REPLACEMENT)[self._taken_characters :]
        self._taken_characters += len(new)
        if new and not decoded.endswith(_REPLACEMENT):
            del self._window[: self._context_tokens]
            self._context_tokens = len(self._window)
            self._taken_characters = len(self._vocabulary.decode(self._window))
        return self._released(self._cleaned(new, is_last=False), is_last=False)

    def finish(self) -> str:
        if self.has_stopped or not self._window:
            return ""
        rest, self._window = self._vocabulary.decode(self._window)[self._taken_characters :], []
        return self._released(self._cleaned(rest, is_last=True), is_last=True)

    def _cleaned(self, new: str, is_last: bool) -> str:
        if not self._cleans_up_spaces:
            return new
        text = self._uncleaned + new
        cut = len(text)
        while not is_last and " " in text[max(0, cut - _LONGEST_CLEANED + 1) : cut]:
            cut = text.rindex(" ", 0, cut)
        text, self._uncleaned = text[:cut], text[cut:]
        for pattern in _CLEANED:
            text = text.replace(pattern, pattern.strip())
        return text

    def _released(self, new: str, is_last: bool) -> str:
        text = self._held + new
        if found := [text.index(string) for string in self._stop if string in text]:
            cut, self.has_stopped = min(found), True
        else:
            cut = len(text) if is_last else self._start_of_possible_stop(text)
        piece, self._held = text[:cut], text[cut:]
        self._pieces.append(piece)
        return piece

    def _start_of_possible_stop(self, text: str) -> int:
        starts = range(len(text) if self._stop else 0)
        possible = (at for at in starts if any(each.startswith(text[at:]) for each in self._stop))
        return next(possible, len(text))
