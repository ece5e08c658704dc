"""Run a decoder's entry points over the caches of a batch of sequences."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.runtime.format.generation import Generation
from pipeline.runtime.format.manifest import EntryPoint, Manifest
from pipeline.runtime.state.state import State

# A prompt is read in chunks, which bound the memory of its activations.
_CHUNK_TOKENS = 256
# Kernels for a few tokens add in another order, and a quantized model magnifies the difference. So
# a chunk is no shorter than this, and an answer then does not depend on what was in the cache.
_LEAST_CHUNK_TOKENS = 32
_LEAST_CAPACITY = 512
_MOST_IDLE_CACHES = 4


@dataclass(frozen=True)
class Decoder:
    """What generation needs of a model. It holds no `Model`, so that dropping one frees it."""

    manifest: Manifest
    new_state: Callable[..., State]

    @property
    def generation(self) -> Generation:
        assert self.manifest.generation
        return self.manifest.generation

    @property
    def encoder(self) -> EntryPoint | None:
        return next((entry for entry in self.manifest.entries if entry.name == "encode"), None)

    def entry_for(self, role: str) -> EntryPoint:
        """`decode` serves for the `prompt` and for the `step`, unless those have their own."""
        entries = {entry.name: entry for entry in self.manifest.entries}
        return entries.get(role) or entries["decode"]

    def has_axis(self, axis: str) -> bool:
        return any(axis in state.shape for state in self.manifest.states)

    @functools.cached_property
    def can_rewind(self) -> bool:
        """Whether each token has its own place in the states, unlike in a recurrent layer's."""
        step, states = self.entry_for("step"), {s.name: s for s in self.manifest.states}
        return all("capacity" in states[step.states[at]].shape for _, at in step.manifest.updates)


class Rows:
    """The caches of a batch of sequences, for one thread at a time. `tokens` are what they hold."""

    def __init__(self, decoder: Decoder, count: int = 1) -> None:
        self._context_length = decoder.generation.context_length
        self._capacity = min(_LEAST_CAPACITY, self._context_length)
        sizes = {"batch": count, "capacity": self._capacity}
        self._state = decoder.new_state(**{a: sizes[a] for a in sizes if decoder.has_axis(a)})
        self._can_grow = decoder.has_axis("capacity")
        self._prompt_entry = decoder.entry_for("prompt").name
        self._step_entry = decoder.entry_for("step").name
        self.tokens: list[list[int]] = [[] for _ in range(count)]
        # The length of the last prompt of a single row, and the logits after it.
        self._last_prompt: tuple[int, np.ndarray] | None = None

    def encode(self, inputs: Mapping[str, np.ndarray]) -> None:
        self.forget()
        self._state.run(inputs, entry="encode")

    def forget(self) -> None:
        self.tokens, self._last_prompt = [[] for _ in self.tokens], None

    def start(self, prompts: Sequence[Sequence[int]]) -> np.ndarray:
        """The logits after each prompt. A single row reads only what its cache does not hold."""
        if len(prompts) > 1:
            return self._start_batch(prompts)
        (prompt,), kept = prompts, self.reusable_length(prompts[0])
        if kept < len(prompt) or self._last_prompt is None:
            self._last_prompt = len(prompt), self._read(np.array([prompt], np.int64), kept)
        self.tokens = [[*prompt]]
        return self._last_prompt[1].copy()

    def step(self, tokens: Sequence[int | None]) -> np.ndarray:
        """The logits after one more token in each row. A row that is given None stays as it is."""
        ids = np.array([[token or 0] for token in tokens], np.int64)
        positions = [len(row) for row in self.tokens]
        self._make_room(max(positions) + 1)
        logits = self._run(self._step_entry, ids, positions)
        for row, token in zip(self.tokens, tokens, strict=True):
            if token is not None:
                row.append(token)
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        self._state.select(rows, axis="batch")
        self.tokens = [self.tokens[row] for row in rows]

    def reusable_length(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's first tokens the first row need not read again."""
        pairs = zip(self.tokens[0], prompt, strict=False)
        differences = (at for at, (held, token) in enumerate(pairs) if held != token)
        shared = next(differences, min(len(self.tokens[0]), len(prompt)))
        last_length = self._last_prompt[0] if self._last_prompt else 0
        if shared == last_length == len(prompt):
            return shared
        shared = min(shared, len(prompt) - _LEAST_CHUNK_TOKENS)
        # The last answer was read one token at a time, so only a long one is worth keeping.
        if shared < last_length + _LEAST_CHUNK_TOKENS:
            shared = min(shared, last_length)
        return shared if shared >= _LEAST_CHUNK_TOKENS else 0

    def _start_batch(self, prompts: Sequence[Sequence[int]]) -> np.ndarray:
        """Only a chunk's last token has logits, so each prompt's last is read in a step.

        The padding lies after a row's position, where it is never read and is later overwritten.
        """
        self.tokens = [[*prompt[:-1]] for prompt in prompts]
        self._read(padded(self.tokens), 0)
        return self.step([prompt[-1] for prompt in prompts])

    def _read(self, ids: np.ndarray, start: int) -> np.ndarray:
        rows, length = ids.shape
        self._make_room(length)
        logits, size = np.empty(0), max(_LEAST_CHUNK_TOKENS, _CHUNK_TOKENS // rows)
        cuts = range(start + size, length - _LEAST_CHUNK_TOKENS + 1, size)
        for at, end in itertools.pairwise([start, *cuts, length] if length else []):
            chunk = ids[:, at:end]
            entry = self._prompt_entry if chunk.shape[1] > 1 else self._step_entry
            logits = self._run(entry, chunk, [at] * rows)
        return logits

    def _run(self, entry: str, ids: np.ndarray, positions: list[int]) -> np.ndarray:
        inputs = {"input_ids": ids, "position": np.array(positions, np.int64)}
        return self._state.run(inputs, entry=entry)["logits"]

    def _make_room(self, length: int) -> None:
        if length > self._capacity and self._can_grow:
            self._capacity = min(1 << (length - 1).bit_length(), self._context_length)
            self._state.resize(capacity=self._capacity)


class IdleCaches:
    """Keeps the caches of finished sequences, so that a next turn reads only its new tokens.

    A call borrows one for itself, so there are no more of them than calls have run at once.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._idle: list[Rows] = []
        # The collector may close an abandoned stream in the thread that holds the lock.
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def borrowed(self, prompt: Sequence[int] = ()) -> Iterator[Rows]:
        """One that a failure or an interrupt may have left half written is not kept."""
        with self._lock:
            idle, self._idle = self._idle, []
            if rows := max(idle, key=lambda each: each.reusable_length(prompt), default=None):
                idle.remove(rows)
            self._idle += idle
        rows = rows or Rows(self._decoder)
        try:
            yield rows
        except GeneratorExit:
            self._give_back(rows)
            raise
        self._give_back(rows)

    def _give_back(self, rows: Rows) -> None:
        if self._decoder.can_rewind:
            with self._lock:
                self._idle = [*self._idle, rows][-_MOST_IDLE_CACHES:]


def padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for padded_row, row in zip(ids, rows, strict=True):
        padded_row[: len(row)] = row
    return ids
