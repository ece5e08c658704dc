"""Have a model's entry points pack their weights alike, so that they can share one copy."""

import itertools
from collections.abc import Iterable

import numpy as np

from targets.link.built import Packings
from targets.link.weight_layouts import digest_of
from targets.tir.kernels import Candidate, Kernel

# Of each list of candidates. Later ones vary other things than the packing.
_MOST_TRIED = 6


def kernel_sharing_weights(
    ranked: Iterable[Candidate],
    unranked: Iterable[Candidate],
    weights: np.ndarray,
    packings: Packings,
) -> Kernel:
    """The best kernel that packs such weights as an earlier entry point did, or else the best."""
    kind = weights.shape, weights.dtype.name
    sample = np.resize(np.arange(1, 128).astype(weights.dtype), weights.shape)

    def with_digest(candidate: Candidate) -> tuple[Kernel, bytes]:
        kernel = candidate.build()
        packed = kernel.pack(sample) if kernel.pack else sample
        return kernel, digest_of(packed)

    tried = (itertools.islice(each, _MOST_TRIED) for each in (ranked, unranked))
    built = map(with_digest, itertools.chain(*tried))
    kernel, digest = best = next(built)
    if wanted := packings.earlier.get(kind):
        alike = (each for each in itertools.chain([best], built) if each[1] in wanted)
        kernel, digest = next(alike, best)
    packings.own.setdefault(kind, set()).add(digest)
    return kernel
