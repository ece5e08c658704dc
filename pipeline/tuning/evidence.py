"""Tell a gain from noise, in times that were taken in turns."""

import math
import statistics
from collections.abc import Sequence

# Where code and data land in memory moves a kernel's time by about this much, in every turn alike.
MARGIN = 0.02
# The chance that is accepted of taking noise for a gain.
RISK = 0.01
# With fewer rounds, not even winning them all is enough.
FEWEST_ROUNDS = math.ceil(-math.log2(RISK))


def is_ahead(
    challenger: Sequence[float], incumbent: Sequence[float], margin: float = MARGIN
) -> bool:
    """A sign test, which assumes nothing about the noise but that it favours neither."""
    rounds = len(challenger)
    wins = sum(
        ours < theirs * (1 - margin) for ours, theirs in zip(challenger, incumbent, strict=True)
    )
    return sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) <= RISK * 2**rounds


def typical_ratio(challenger: Sequence[float], incumbent: Sequence[float]) -> float:
    pairs = zip(challenger, incumbent, strict=True)
    return statistics.median(ours / theirs if theirs else 1.0 for ours, theirs in pairs)
