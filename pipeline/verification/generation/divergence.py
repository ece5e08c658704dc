"""How far a quantized model's probabilities for the next token are from the float model's."""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.runtime.format.verdict import Divergence
from pipeline.verification.generation.scripts import Script

# It stands for NaN, and is past any limit.
_NOT_A_NUMBER = 1e30


@dataclass(frozen=True)
class Yardstick:
    """The float model's `logits` for a `script`, and what onnxruntime `found` for the new one."""

    script: Script
    logits: np.ndarray
    found: Divergence


def distances(logits: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """The figures of a `Divergence`, for arrays whose last axis is the vocabulary."""
    size, totals = expected.shape[-1], np.zeros(4)
    for pair in zip(logits.reshape(-1, size), expected.reshape(-1, size), strict=True):
        ours, theirs = map(_log_softmax, pair)
        right = np.exp(theirs)
        gap, is_possible = np.exp(ours) - right, right > 0
        divergence = right[is_possible] @ (theirs[is_possible] - ours[is_possible])
        totals += divergence, ours.argmax() == theirs.argmax(), gap @ gap, right @ right
    divergence, agreeing, gaps, squares = np.nan_to_num(totals, nan=_NOT_A_NUMBER)
    count = expected.size // size
    return {
        "kl": max(float(divergence) / count, 0.0),
        "top_token_agreement": float(agreeing) / count,
        "error": math.sqrt(gaps / squares),
    }


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
