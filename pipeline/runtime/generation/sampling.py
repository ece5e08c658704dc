"""Choose the next token from its logits, by the rules of transformers and in their order."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pipeline.errors import ModelError, UsageError
from pipeline.runtime.format.generation import Decoding, Generation


class Sampler:
    """`prompt` is the decoder's. `most_tokens` is where the answer will be cut off."""

    def __init__(
        self,
        generation: Generation,
        decoding: Decoding,
        prompt: Sequence[int],
        most_tokens: int,
        random: np.random.Generator,
    ) -> None:
        self._generation, self._decoding, self._random = generation, decoding, random
        self._prompt_length, self._most_tokens = len(prompt), most_tokens
        self._least_tokens = decoding.min_new_tokens or generation.min_length - len(prompt)
        self._suppressed = np.array(generation.suppressed, np.intp)
        self._is_seen = np.zeros(generation.vocabulary_size, bool)
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._history: list[int] = []
        for token in prompt:
            self._record(token)

    @property
    def tokens(self) -> list[int]:
        """Those chosen so far."""
        return self._history[self._prompt_length :]

    def choose(self, logits: np.ndarray) -> int:
        """It overwrites the logits."""
        self.constrain(logits)
        token = int(logits.argmax())
        if logits[token] == -np.inf:
            raise UsageError("the settings rule out every token.\nRelax no_repeat_ngram_size.")
        if not np.isfinite(logits[token]):
            raise ModelError(
                "the model's logits are not finite.\nIf it was built in fp16, use bf16 or fp32."
            )
        if self._decoding.temperature:
            tokens, weights = candidates(logits, self._decoding)
            totals = np.cumsum(weights, dtype=np.float64)
            token = int(tokens[totals.searchsorted(self._random.random() * totals[-1], "right")])
        self._record(token)
        return token

    def constrain(self, logits: np.ndarray) -> None:
        generation, history = self._generation, self._history
        count = len(history) - self._prompt_length
        if (penalty := self._decoding.repetition_penalty) != 1:
            seen = np.flatnonzero(self._is_seen)
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
        ruled_out = [*self._followers.get(self._ngram_start(), ())]
        for *start, last in generation.banned:
            if not start or history[-len(start) :] == start:
                ruled_out.append(last)
        if count < self._least_tokens:
            ruled_out += generation.end_tokens
        if ruled_out:
            logits[ruled_out] = -np.inf
        forced = generation.first_token if len(history) == 1 else None
        if count + 1 == self._most_tokens and generation.last_token is not None:
            forced = generation.last_token
        if forced is not None:
            logits.fill(-np.inf)
            logits[forced] = 0
            return
        logits[self._suppressed] = -np.inf
        if count == (self._prompt_length == 1 and generation.first_token is not None):
            logits[[*generation.suppressed_first]] = -np.inf

    def _ngram_start(self) -> tuple[int, ...]:
        length = self._decoding.no_repeat_ngram_size - 1
        return tuple(self._history[-length:]) if length > 0 else ()

    def _record(self, token: int) -> None:
        if 0 < self._decoding.no_repeat_ngram_size <= len(self._history) + 1:
            self._followers[self._ngram_start()].append(token)
        self._is_seen[token] = True
        self._history.append(token)


def candidates(logits: np.ndarray, decoding: Decoding) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may be sampled, in order, and weights in proportion to their chances."""
    if 0 < decoding.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -decoding.top_k)[-decoding.top_k])
        logits = logits[tokens]
    else:
        tokens = np.arange(len(logits))
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / np.float32(max(decoding.temperature, 1e-30)))
    least = max(decoding.min_p, _least_in_nucleus(weights, decoding.top_p))
    if not least:
        return tokens, weights
    kept = np.flatnonzero(weights >= least)
    return tokens[kept], weights[kept]


def _least_in_nucleus(weights: np.ndarray, top_p: float) -> float:
    if top_p >= 1:
        return 0
    total = float(weights.sum())
    # All those below this bound together have less than the share left out, so they need no sort.
    likely = np.sort(weights[weights >= min(1, (1 - top_p) * total / len(weights))])[::-1]
    last = int(np.cumsum(likely, dtype=np.float64).searchsorted(top_p * total))
    return float(likely[min(last, len(likely) - 1)])


def random_source(seed: int | None, row: int) -> np.random.Generator:
    """Each row of a batch has its own, so that what it samples does not depend on the others."""
    return np.random.default_rng(None if seed is None else [seed, row])
