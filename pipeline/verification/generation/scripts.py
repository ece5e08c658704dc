"""The calls that a check makes, and the logits that the original model gives for them."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tokenizers

from frontends.generation.source import Scorer
from frontends.graph.entries import read_entries
from frontends.graph.storage import StoredModel
from pipeline.data.onnx_metadata import read_processing
from pipeline.data.onnx_signature import tensor_spec

# Kernels walk a cache in tiles whose sizes are powers of two.
_TILE_ENDS = (32, 64, 128, 256)
_STEPS_EITHER_SIDE = 2
_PROMPT_TOKENS, _CHUNK_TOKENS = 21, 256
_BATCH_LENGTHS, _SOURCE_LENGTHS = (19, 6, 14), (23, 37, 9)
# A window is reached unless the weights times its length come to more than this.
_MOST_PRODUCTS = 2e13
_FIRST_PLAIN_TOKEN = 3
_MEASURED_ROWS, _MEASURED_SOURCES, _MEASURED_LENGTH, _MEASURED_CHUNK = 8, 4, 64, 8


@dataclass(frozen=True)
class Call:
    """Each row reads `count` tokens, from its place in `positions` on.

    With `lengths`, the rest of each row is padding, and the logits mean nothing.
    """

    positions: tuple[int, ...]
    count: int
    lengths: tuple[int, ...] | None = None

    @property
    def end(self) -> int:
        return max(self.positions) + self.count

    def feeds(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        places = np.array(self.positions)[:, None] + np.arange(self.count)
        ids = np.take_along_axis(tokens, places, axis=1)
        if self.lengths:
            ids = np.where(places < np.array(self.lengths)[:, None], ids, 0)
        return {"input_ids": ids, "position": np.array(self.positions, np.int64)}


@dataclass(frozen=True)
class Script:
    """One batch of sequences. `source` is for the encoder, if there is one."""

    tokens: np.ndarray
    calls: tuple[Call, ...]
    source: Mapping[str, np.ndarray] = field(default_factory=dict)

    def steps(self, by_call: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Those of the calls of one token."""
        return np.stack([x for x, call in zip(by_call, self.calls, strict=True) if call.count == 1])

    def source_row(self, row: int) -> dict[str, np.ndarray]:
        """Without its padding."""
        end = self.source["length"][row] if "length" in self.source else None
        return {name: x[row][:end] for name, x in self.source.items() if name != "length"}


@dataclass(frozen=True)
class Expected:
    """`logits` are by script, as [calls, rows, vocabulary]."""

    reference: str
    scripts: tuple[Script, ...]
    logits: tuple[np.ndarray, ...]


def passage() -> str:
    """Some paragraphs of ordinary English, and a little code."""
    return Path(__file__).with_name("passage.txt").read_text(encoding="utf-8")


class Writer:
    """Writes scripts for one model. Without a tokenizer, its text is random tokens."""

    def __init__(self, graph: StoredModel, seed: int, ids: np.ndarray | None = None) -> None:
        """`ids` are a text to use in place of the passage."""
        processing = read_processing(graph.model)
        assert processing.generation
        self.generation, self._graph = processing.generation, graph
        self._rng, size = np.random.default_rng(seed), self.generation.vocabulary_size
        self.origin, self._opening = "random ids", self.generation.start_tokens
        self._ids = self._rng.integers(min(_FIRST_PLAIN_TOKEN, size - 1), size, 1000)
        if processing.tokenizer:
            tokenizer = tokenizers.Tokenizer.from_str(processing.tokenizer)
            tokenizer.no_truncation()
            encoded = tokenizer.encode(passage())
            own, is_special = np.array(encoded.ids), np.array(encoded.special_tokens_mask, bool)
            if (plain := own[~is_special]).size:
                self._ids, self.origin = plain % size, "English text"
                self._opening = self._opening or tuple(own[: is_special.argmin()] % size)
        if ids is not None:
            self._ids, self.origin = ids, "the calibration text"

    def rows(self, count: int, length: int) -> np.ndarray:
        """From evenly spaced places in the text, each opened as the model expects."""
        starts = np.arange(count)[:, None] * (len(self._ids) // count)
        text = self._ids.take(starts + np.arange(length), mode="wrap")
        opening = np.tile(np.array(self._opening, np.int64), (count, 1))
        return np.concatenate([opening, text], axis=1)[:, :length]

    def source(self, lengths: Sequence[int]) -> dict[str, np.ndarray]:
        """An encoder of sounds or pictures gets noise."""
        model = self._graph.model
        if not (entries := [entry for entry in read_entries(model) if entry.name == "encode"]):
            return {}
        if "length" in entries[0].inputs:
            lengths = [min(n, self.generation.encoder_length or n) for n in lengths]
            starts = np.arange(len(lengths))[:, None] * (len(self._ids) // len(lengths))
            ids = self._ids.take(starts + np.arange(max(lengths)), mode="wrap")
            return {"input_ids": ids, "length": np.array(lengths, np.int64)}
        ((name, inner),) = entries[0].inputs.items()
        spec = next(tensor_spec(value) for value in model.graph.input if value.name == inner)
        shape = spec.shape_at({"batch": len(lengths)})
        return {name: self._rng.uniform(-1, 1, shape).astype(spec.dtype)}

    def scripts(self) -> tuple[Script, ...]:
        """One row that steps over each boundary, and a batch whose rows differ in length."""
        context = self.generation.context_length
        weights = sum(math.prod(tensor.dims) for tensor in self._graph.model.graph.initializer)
        reached = [window for window in self.windows() if window * weights <= _MOST_PRODUCTS]
        ends = {end for end in (*_TILE_ENDS, *reached) if end < context}
        ends |= {context} if context <= 2 * _TILE_ENDS[-1] else set()
        single = _over(ends, context)
        lengths = tuple(max(1, min(length, context - 12)) for length in _BATCH_LENGTHS)
        batch, done = [Call((0,) * len(lengths), max(lengths), lengths)], 0
        for count in (1, 1, 1, 7, 1, 1):
            batch.append(Call(tuple(length + done for length in lengths), count))
            done += count
        return tuple(
            Script(
                self.rows(len(calls[0].positions), min(calls[-1].end, context)),
                tuple(call for call in calls if call.end <= context),
                self.source(_SOURCE_LENGTHS[: len(calls[0].positions)]),
            )
            for calls in (single, batch)
        )

    def measuring_script(self, source: Mapping[str, np.ndarray] | None = None) -> Script:
        """Rows of text, whose first half is read in chunks and whose second half in steps."""
        length = min(_MEASURED_LENGTH, self.generation.context_length)
        rows = int(np.clip(len(self._ids) // length, 1, _MEASURED_ROWS))
        source = source or self.source([length // 2] * rows)
        if source and "length" not in source:  # Each sound or picture costs a run of the encoder.
            source = {name: batch[:_MEASURED_SOURCES] for name, batch in source.items()}
        rows = len(next(iter(source.values()))) if source else rows
        read = length // 2 // _MEASURED_CHUNK * _MEASURED_CHUNK
        calls = [Call((at,) * rows, _MEASURED_CHUNK) for at in range(0, read, _MEASURED_CHUNK)]
        calls += [Call((at,) * rows, 1) for at in range(read, length)]
        return Script(self.rows(rows, length), tuple(calls), source)

    def windows(self) -> set[int]:
        nodes = (node for node in self._graph.model.graph.node if node.op_type == "Attention")
        return {a.i + 1 for node in nodes for a in node.attribute if a.name == "left_window_size"}


def _over(ends: Iterable[int], context: int) -> list[Call]:
    """A prompt, steps up to the first tile's end, and then steps on both sides of each end."""
    prompt = min(_PROMPT_TOKENS, context // 2)
    stepped = {*range(prompt, _TILE_ENDS[0])}
    for end in ends:
        stepped.update(range(end - _STEPS_EITHER_SIDE, end + _STEPS_EITHER_SIDE))
    calls, done = [], 0
    for place in sorted(place for place in stepped if prompt <= place < context):
        for start in range(done, place, _CHUNK_TOKENS):
            calls.append(Call((start,), min(_CHUNK_TOKENS, place - start)))
        calls.append(Call((place,), 1))
        done = place + 1
    return calls


def expected_of(
    reference: str,
    scorer: Callable[[Mapping[str, np.ndarray]], Scorer],
    scripts: Sequence[Script],
) -> Expected:
    """The steps that follow the first prompt are on the tokens that the reference chooses."""
    written, logits = [], []
    for script in scripts:
        tokens, rows = script.tokens.copy(), []
        for row, own in enumerate(tokens):
            score = scorer(script.source_row(row))
            for call in script.calls[1:] if len(tokens) == 1 else ():
                if call.end <= _TILE_ENDS[0]:
                    own[call.end - 1] = score(own[: call.end - 1], [call.end - 2])[0].argmax()
            rows.append(score(own, [call.positions[row] + call.count - 1 for call in script.calls]))
        written.append(dataclasses.replace(script, tokens=tokens))
        logits.append(np.stack(rows, axis=1))
    return Expected(reference, tuple(written), tuple(logits))
