"""Have a model's entry points pack their weights alike, so that they can share one copy."""

import itertools
from collections.abc import Collection, Iterable

import numpy as np

from targets.link.weight_layouts import digest_of
from targets.tir.kernels import Candidate, Kernel

# Of each list of candidates. Later ones vary other things than the packing.
_MOST_TRIED = 6
# Of the weights, to tell one layer's from another's. A mistake would only cost their sharing.
_SAMPLED = 4096


def identity_of(weights: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    """Layers of one shape may pack differently, so each is known by its own weights."""
    return weights.shape, digest_of(weights.flat[:: weights.size // _SAMPLED + 1])


def kernel_packing_as(
    wanted: Collection[bytes],
    ranked: Iterable[Candidate],
    unranked: Iterable[Candidate],
    weights: np.ndarray,
) -> tuple[Kernel, bytes]:
    """The best kernel with one of the `wanted` packings, or else the best, and its packing."""
    sample = np.resize(np.arange(1, 128).astype(weights.dtype), weights.shape)

    def with_digest(candidate: Candidate) -> tuple[Kernel, bytes]:
        kernel = candidate.build()
        packed = kernel.pack(sample) if kernel.pack else sample
        return kernel, digest_of(packed)

    tried = (itertools.islice(each, _MOST_TRIED) for each in (ranked, unranked))
    built = map(with_digest, itertools.chain(*tried))
    best = next(built)
    alike = (each for each in itertools.chain([best], built) if each[1] in wanted)
    return next(alike, best) if wanted else best
