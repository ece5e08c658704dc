import types

import numpy as np
import pytest

from pipeline.runtime.format.generation import Decoding, Generation, Speech
from pipeline.runtime.generation.sampling import random_source
from pipeline.runtime.generation.timestamps import TimestampSampler, settled

# Words are 0 to 7, the end is 8, and 10 + n is n seconds.
SPEECH = Speech(
    100, 3000, 8, 50, 4, no_timestamps_token=9, timestamp_samples=100, max_initial_timestamp=2
)


@pytest.mark.parametrize("seed", range(4))
def test_the_rules_for_times_are_those_of_transformers(seed):
    torch, rules = (
        pytest.importorskip("torch"),
        pytest.importorskip("transformers.generation.logits_process"),
    )
    settings = types.SimpleNamespace(
        no_timestamps_token_id=9, eos_token_id=8, max_initial_timestamp_index=2
    )
    theirs = rules.WhisperTimeStampLogitsProcessor(settings, begin_index=1)
    sampler = TimestampSampler(
        Generation(41, 99, end_tokens=(8,), speech=SPEECH), Decoding(), [0], 50, random_source(0, 0)
    )
    for logits in (np.random.default_rng(seed).normal(0, 2, (20, 41)) - np.arange(41) / 8).astype(
        "f"
    ):
        expected = theirs(torch.tensor([[0, *sampler.tokens]]), torch.tensor(logits[None]))[0]
        sampler.choose(logits)
        np.testing.assert_array_equal(logits, expected)


@pytest.mark.parametrize(
    ("tokens", "is_last", "words", "seconds"),
    [
        ([10, 1, 20, 20, 2, 35, 35, 3], False, [1, 2], 25),  # A cut segment is heard again.
        ([10, 1, 20, 20, 2, 35], False, [1, 2], 25),  # So is what follows the last one.
        ([10, 1, 20, 20, 2, 40], False, [1], 10),  # This may end in half a word.
        ([10, 1, 2, 40], False, [1, 2], 30),
        ([10, 1, 2], False, [1, 2], 30),
        ([], False, [], 30),
        ([10, 1, 20, 20, 2, 35], True, [1, 2], 30),
        ([10, 1, 20, 20, 2, 40], True, [1, 2], 30),
        ([10, 1, 20, 20], True, [1], 10),
    ],
)
def test_the_next_window_starts_after_the_last_whole_segment(tokens, is_last, words, seconds):
    assert settled(tokens, SPEECH, 3000, is_last) == (words, 100 * seconds)
