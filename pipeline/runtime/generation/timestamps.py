"""Whisper's timestamp tokens, which tell where the next window of a long sound should start.

A window's tokens are segments, each of a start time, words and an end time. A last segment that the
window cuts short has only its start time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.runtime.format.generation import Generation, Speech
from pipeline.runtime.generation.sampling import Sampler

# A segment that ends this near the end of a window may end in the middle of a word.
_BORDER_SECONDS = 1.0


class TimestampSampler(Sampler):
    """Keeps the times paired and in order."""

    def __init__(self, generation: Generation, *others: Any) -> None:
        super().__init__(generation, *others)
        assert generation.speech
        self._first_time = first_timestamp(generation.speech)
        self._latest_start = generation.speech.max_initial_timestamp

    def constrain(self, logits: np.ndarray) -> None:
        super().constrain(logits)
        tokens, first = self.tokens, self._first_time
        words, times = logits[:first], logits[first:]
        words[-1] = -np.inf  # The token that asks for no timestamps.
        if not tokens:
            words.fill(-np.inf)
            if self._latest_start is not None:
                times[self._latest_start + 1 :] = -np.inf
            return
        latest = max(tokens) - first
        if tokens[-1] < first:
            times[: latest + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= first:
            times.fill(-np.inf)
        else:
            words[: min(self._generation.end_tokens)] = times[:latest] = -np.inf
        # The chance of a boundary is spread over many times.
        if log_sum_exp(times) > words.max():
            words.fill(-np.inf)


def first_timestamp(speech: Speech) -> int:
    assert speech.no_timestamps_token is not None
    return speech.no_timestamps_token + 1


def log_sum_exp(logits: np.ndarray) -> float:
    if (largest := logits.max()) == -np.inf:
        return -np.inf
    return float(largest + np.log(np.exp(logits - largest).sum()))


def settled(
    tokens: Sequence[int], speech: Speech, samples: int, is_last: bool
) -> tuple[list[int], int]:
    """The words to keep of a window with that many samples, and how many samples they account for.

    The next window starts where the last whole segment ends, and so hears a cut one again.
    """
    first = first_timestamp(speech)
    ends = [
        (at, (token - first) * speech.timestamp_samples)
        for at, token in enumerate(tokens)
        if at and tokens[at - 1] < first < token
    ]
    border = samples - _BORDER_SECONDS * speech.sampling_rate
    if is_last and not (ends and ends[-1][1] < border and ends[-1][0] < len(tokens) - 1):
        ends = []
    ends = [end for end in ends if end[1] < border] or ends
    count, covered = ends[-1] if ends else (len(tokens), samples)
    return [token for token in tokens[:count] if token < first], covered
