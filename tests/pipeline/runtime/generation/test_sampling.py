import numpy as np
import pytest

from pipeline.errors import ModelError
from pipeline.runtime.format.generation import Decoding, Generation
from pipeline.runtime.generation.sampling import Sampler, candidates, random_source


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, 0, 1, 0),
        (0.7, 50, 1, 0),
        (1.5, 0, 0.9, 0),
        (0.6, 20, 0.5, 0),
        (1, 0, 0, 0),
        (2, 5000, 0.99, 0.1),
    ],
)
def test_the_chances_are_those_of_transformers(temperature, top_k, top_p, min_p):
    torch, rules = (
        pytest.importorskip("torch"),
        pytest.importorskip("transformers.generation.logits_process"),
    )
    logits = np.random.default_rng(0).normal(0, 3, 1000).astype("f")
    warpers = rules.LogitsProcessorList([
        rules.TemperatureLogitsWarper(float(temperature)), rules.TopKLogitsWarper(top_k or 1000),
        rules.TopPLogitsWarper(top_p), rules.MinPLogitsWarper(min_p),
    ])  # fmt: skip
    expected = warpers(None, torch.tensor(logits[None])).softmax(-1)[0].numpy()
    tokens, weights = candidates(
        logits, Decoding(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    )
    assert tokens.tolist() == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose(weights / weights.sum(), expected[tokens], rtol=1e-4)


@pytest.mark.parametrize("prompt", [[2], [1, 2, 1, 5]])
def test_penalties_and_forced_tokens_are_those_of_transformers(prompt):
    torch, rules = (
        pytest.importorskip("torch"),
        pytest.importorskip("transformers.generation.logits_process"),
    )
    generation = Generation(
        12, 100, end_tokens=(0,), first_token=3, last_token=0, suppressed=(7,), suppressed_first=(4, 6),
        banned=((8,), (1, 9)),
    )  # fmt: skip
    decoding = Decoding(min_new_tokens=20, repetition_penalty=1.3, no_repeat_ngram_size=3)
    theirs = rules.LogitsProcessorList([
        rules.RepetitionPenaltyLogitsProcessor(1.3), rules.NoRepeatNGramLogitsProcessor(3),
        rules.NoBadWordsLogitsProcessor([[8], [1, 9]], 0), rules.MinNewTokensLengthLogitsProcessor(len(prompt), 20, 0),
        rules.ForcedBOSTokenLogitsProcessor(3), rules.ForcedEOSTokenLogitsProcessor(len(prompt) + 60, 0),
        rules.SuppressTokensLogitsProcessor([7]), rules.SuppressTokensAtBeginLogitsProcessor([4, 6], max(2, len(prompt))),
    ])  # fmt: skip
    sampler = Sampler(generation, decoding, prompt, 60, random_source(0, 0))
    for logits in np.random.default_rng(0).normal(size=(60, 12)).astype("f"):
        expected = theirs(torch.tensor([prompt + sampler.tokens]), torch.tensor(logits[None]))[0]
        assert sampler.choose(logits) == expected.argmax()
        np.testing.assert_allclose(logits, expected, rtol=1e-6)


def test_tokens_are_drawn_as_often_as_their_chances_say():
    sampler = Sampler(Generation(4, 9), Decoding(temperature=1), [0], 10**6, random_source(0, 0))
    logits = np.array([np.log(0.6), -np.inf, np.log(0.1), np.log(0.3)], "f")
    counts = np.bincount([sampler.choose(logits.copy()) for _ in range(3000)])
    assert counts[1] == 0
    np.testing.assert_allclose(counts / 3000, [0.6, 0, 0.1, 0.3], atol=0.03)
    with pytest.raises(ModelError, match="not finite"):
        sampler.choose(np.array([0, np.nan, 0, 0], "f"))
