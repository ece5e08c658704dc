"""Read what a graph does to attention's scores between the first matmul and the softmax.

Exporters spell masks in many ways, so none is matched. The masks are evaluated instead, at the
start, the middle and the end of the context, and must come to a causal mask, perhaps a window, and
perhaps a bias that depends only on the distance between two tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from frontends.generation.decoder import ENCODER_MASK, Sizes, UnrecognisedError
from frontends.generation.observing import Observed

# Old models mask with this, where newer ones use the lowest float.
_MASKED = -1e4
_NEAR = 64
_ROWS = 4


@dataclass(frozen=True)
class Step:
    """An operator, with None for the scores among its inputs."""

    operator: str
    operands: tuple[str | None, ...]


@dataclass(frozen=True)
class Scoring:
    """`window` counts the token itself. `bias` is [heads, distance]; its last column goes on."""

    scale: float
    softcap: float
    window: int | None = None
    bias: np.ndarray | None = None


def self_scoring(observed: Observed, steps: Sequence[Step], context: int) -> Scoring:
    near, rows = min(_NEAR, context), min(_ROWS, context)
    (scale, softcap, start), (*_, end) = _at(observed, steps, [(0, near), (context - 1, 1)])
    start, profile = _by_distance(start), _by_distance(end)[:, 0]
    is_seen = np.isfinite(profile).any(axis=0)
    reach = int(np.flatnonzero(is_seen)[-1]) + 1
    # Far along, a bias such as ALiBi has lost its last bits.
    tolerance = 1e-6 * np.abs(end[end > _MASKED]).max()
    pasts = {0, context // 2, context - rows, max(0, min(reach - 2, context - rows))}
    others = [bias for *_, bias in _at(observed, steps, [(past, rows) for past in pasts])]
    for bias in (start, *map(_by_distance, others)):
        tokens, total = bias.shape[1:]
        exists = np.arange(total) <= np.arange(total - tokens, total)[:, None]
        expected = np.where(exists, profile[:, None, :total], -np.inf)
        if not np.allclose(bias, expected, rtol=0, atol=tolerance):
            raise UnrecognisedError("its mask depends on more than the distance between tokens")
    profile[:, :near] = start[:, -1]
    profile = np.maximum(profile[:, :reach], _MASKED)
    changes = np.flatnonzero((profile != profile[:, -1:]).any(axis=0))
    table = profile[:, : changes[-1] + 2] if changes.size else None
    return Scoring(scale, softcap, reach if reach < context else None, table)


def cross_scoring(observed: Observed, steps: Sequence[Step]) -> Scoring:
    sizes = observed.samples[1]
    feeds, is_real = observed.feeds(sizes), np.ones(sizes.source, bool)
    if ENCODER_MASK in feeds:
        feeds[ENCODER_MASK][:, -2:] = is_real[-2:] = False
    scale, softcap, bias = _folded(steps, observed.evaluate(_operands(steps), [feeds])[0])
    if not np.all(np.where(is_real, bias == 0, bias <= _MASKED)):
        raise UnrecognisedError("its cross-attention has a bias")
    return Scoring(scale, softcap)


def _operands(steps: Sequence[Step]) -> list[str]:
    return [name for step in steps for name in step.operands if name]


def _at(
    observed: Observed, steps: Sequence[Step], places: Sequence[tuple[int, int]]
) -> list[tuple[float, float, np.ndarray]]:
    """The scale, the softcap and the new tokens' bias, for each count of past and new tokens."""
    has_past = observed.decoder.has_past
    calls = [Sizes(1, new, past) if has_past else Sizes(1, past + new, 0) for past, new in places]
    runs = observed.evaluate(_operands(steps), [*map(observed.feeds, calls)])
    results = []
    for (past, new), run in zip(places, runs, strict=True):
        rows = {name: x[..., -new:, :] if x.ndim > 1 else x for name, x in run.items()}
        scale, softcap, bias = _folded(steps, rows)
        if any(
            size not in (1, full)
            for size, full in zip(bias.shape[1:], (new, past + new), strict=True)
        ):
            raise UnrecognisedError("its mask does not have the shape of its scores")
        results.append((scale, softcap, np.broadcast_to(bias, (len(bias), new, past + new))))
    if len({result[:2] for result in results}) > 1:
        raise UnrecognisedError("the scale of its attention changes with the length")
    return results


def _folded(
    steps: Sequence[Step], values: Mapping[str, np.ndarray]
) -> tuple[float, float, np.ndarray]:
    """The steps as softcap * tanh(scale * scores / softcap) + bias[heads, queries, keys]."""
    factor, inner, bias = 1.0, 0.0, np.zeros((1, 1, 1))
    for step in steps:
        arrays = [values[name].astype(np.float64) for name in step.operands if name]
        other, *rest = [x.reshape(-1, *np.atleast_2d(x).shape[-2:]) for x in arrays] or [bias]
        is_first = step.operands[0] is None
        if step.operator == "Add" or (step.operator == "Sub" and is_first):
            bias = bias + (other if step.operator == "Add" else -other)
        elif other.size == 1 and (step.operator == "Mul" or (step.operator == "Div" and is_first)):
            number = other.item() if step.operator == "Mul" else 1 / other.item()
            factor, bias = factor * number, np.where(bias <= _MASKED, -np.inf, bias * number)
        elif step.operator == "Tanh" and not inner and not bias.any():
            factor, inner = 1.0, factor
        elif step.operator == "Where" and not is_first and rest[0].max() <= _MASKED:
            bias = np.where((other != 0) == (step.operands[1] is None), bias, -np.inf)
        elif step.operator != "Max" or other.max() > _MASKED:
            raise UnrecognisedError(f"it applies {step.operator} to the scores of its attention")
    return (inner * factor, factor, bias) if inner else (factor, 0.0, bias)


def _by_distance(bias: np.ndarray) -> np.ndarray:
    """[heads, queries, distance], less each query's bias for itself, which softmax ignores."""
    tokens, total = bias.shape[1:]
    queries = np.arange(total - tokens, total)[:, None]
    # Distances past a query's first key wrap round to the keys after it, which must be masked.
    rows = np.take_along_axis(bias, ((queries - np.arange(total)) % total)[None], axis=2)
    if (rows[..., 0] <= _MASKED).any():
        raise UnrecognisedError("its tokens do not attend to themselves")
    return np.where(rows <= _MASKED, -np.inf, rows - rows[..., :1])
