"""Find the few parts of a model that must go back to a higher precision for a bound to hold.

The noise of separate parts is nearly independent, so their squared errors add. Each part's is
measured alone, on samples that calibration has seen. The held-out samples only accept or reject.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from pipeline.progress import Progress
from pipeline.quantizing.accuracy import Measurement

Part = TypeVar("Part", bound=Hashable)
# A longer model is measured in runs of neighbours, and the worst of those are then halved.
_MOST_RUNS, _MOST_HALVINGS = 48, 12


@dataclass(frozen=True)
class Rung:
    """A precision that a part may have, the time that it then takes, and its share of the noise.

    A part's first rung has all of the noise, and its last none.
    """

    precision: str
    cost: float
    noise: float


@dataclass(frozen=True)
class _Move(Generic[Part]):
    part: Part
    rung: Rung
    gain: float
    worth: float


class Search(Generic[Part]):
    """`ladders` has the rungs of each part, in the model's order.

    `harm` is the error with only these parts lowered. `measure` tries a choice for all of them.
    """

    def __init__(
        self,
        ladders: Mapping[Part, Sequence[Rung]],
        harm: Callable[[Sequence[Part]], float],
        measure: Callable[[Mapping[Part, str]], Measurement],
        progress: Progress,
    ) -> None:
        self._ladders, self._harm, self._progress = ladders, harm, progress
        self._measure = functools.cache(lambda count: measure(self._after(count)))

    def within(self, bound: float) -> tuple[dict[Part, str], Measurement]:
        """Each part's precision, and what was measured with those."""
        count, rounds = 0 if bound else len(self._moves), 0
        self._progress("measuring the error")
        while (found := self._measure(count)).ceiling > bound and count < len(self._moves):
            # Should the predictions keep falling short, the steps double.
            count = max(self._enough(count, bound / found.ceiling), count + 2 ** max(rounds - 1, 0))
            count, rounds = min(count, len(self._moves)), rounds + 1
            self._progress(f"the error is {found.error:.3g}; raising the costliest layers")
        return self._after(count), found

    def _after(self, count: int) -> dict[Part, str]:
        first = {part: rungs[0].precision for part, rungs in self._ladders.items()}
        return first | {m.part: m.rung.precision for m in (self._moves[:count] if count else ())}

    def _enough(self, count: int, share: float) -> int:
        """How many moves are predicted to cut the error to this share of that after `count`."""
        gains = [move.gain for move in self._moves]
        if not share or math.inf in gains[count:]:
            return max([count, *(n for n, gain in enumerate(gains, 1) if gain == math.inf)])
        left = sum(gains[count:])
        wanted = left * share**2
        while left > wanted and count < len(gains):
            left, count = left - gains[count], count + 1
        return count

    @functools.cached_property
    def _moves(self) -> list[_Move[Part]]:
        """Those that remove the most error for their time come first."""
        moves, harms = [], self._harms()
        for part, rungs in self._ladders.items():
            worth = math.inf
            for lower, higher in itertools.pairwise(rungs):
                gain = harms[part] * (lower.noise - higher.noise)
                worth = min(worth, gain / max(higher.cost - lower.cost, 1e-30))
                moves.append(_Move(part, higher, gain, worth))
        return sorted(moves, key=lambda move: -move.worth)

    def _harms(self) -> dict[Part, float]:
        parts = [*self._ladders]
        length = -(-len(parts) // _MOST_RUNS) or 1
        starts, harms = range(0, len(parts), length), {}
        for number, start in enumerate(starts):
            if number % 8 == 0:
                self._progress(f"ranking the layers by their error ({number} of {len(starts)})")
            run = tuple(parts[start : start + length])
            harms[run] = self._harm(run) ** 2
        for _ in range(_MOST_HALVINGS):
            if run := max(
                (run for run in harms if len(run) > 1), key=harms.__getitem__, default=()
            ):
                del harms[run]
                halves = run[: len(run) // 2], run[len(run) // 2 :]
                harms |= {half: self._harm(half) ** 2 for half in halves}
        return {part: harm / len(run) for run, harm in harms.items() for part in run}
