"""Have a model's entry points pack their weights alike, so that they can share one copy."""

import itertools
from collections.abc import Iterable

import numpy as np

from targets.link.built import Packings
from targets.link.weight_layouts import digest_of
from targets.tir.kernels import Candidate, Kernel

# Candidates that rank lower than this would cost more time than a second copy is worth.
_MOST_TRIED = 24


def kernel_sharing_weights(
    candidates: Iterable[Candidate], weights: np.ndarray, packings: Packings
) -> Kernel:
    """The best kernel that packs such weights as an earlier entry point did, or else the best."""
    kind = weights.shape, weights.dtype.name
    sample = np.resize(np.arange(1, 128).astype(weights.dtype), weights.shape)

    def with_digest(candidate: Candidate) -> tuple[Kernel, bytes]:
        kernel = candidate.build()
        packed = kernel.pack(sample) if kernel.pack else sample
        return kernel, digest_of(packed)

    built = map(with_digest, itertools.islice(candidates, _MOST_TRIED))
    kernel, digest = best = next(built)
    if wanted := packings.earlier.get(kind):
        alike = (each for each in itertools.chain([best], built) if each[1] in wanted)
        kernel, digest = next(alike, best)
    packings.own.setdefault(kind, set()).add(digest)
    return kernel
