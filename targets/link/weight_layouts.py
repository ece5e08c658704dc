"""Note where each kernel's packing puts its weights, so that one copy can serve several uses."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from targets.ir.conv_task import ConvTask
from targets.ir.dtypes import as_floats
from targets.ir.tasks import Task
from targets.link.built import WeightLayout
from targets.tir.kernels import Candidate, Kernel, KernelLibrary

Pack = Callable[[np.ndarray], np.ndarray]
# A packing may round, and whole numbers up to 256 are exact in every precision.
_BASE = 255


def noting_layouts(
    library: KernelLibrary,
    layouts: dict[bytes, WeightLayout],
    only: Collection[tuple[int, ...]] | None,
) -> KernelLibrary:
    """Its kernels add to `layouts`, under the SHA-256 of each array that they pack.

    With `only`, just the layers with those numbers of filters and of weights in each do.
    """

    def packed(pack: Pack, weights: np.ndarray) -> np.ndarray:
        result = pack(weights)
        is_wanted = only is None or (len(weights), math.prod(weights.shape[1:])) in only
        if is_wanted and (places := _places(pack, weights)):
            layouts[digest_of(result)] = WeightLayout(digest_of(weights), *places)
        return result

    def built(candidate: Candidate) -> Kernel:
        kernel = candidate.build()
        pack = functools.partial(packed, kernel.pack) if kernel.pack else None
        return dataclasses.replace(kernel, pack=pack)

    def candidates(task: Task) -> Iterator[Candidate]:
        if isinstance(task, ConvTask) and task.blocks:  # Their layout is the same for every use.
            yield from library.candidates(task)
            return
        for each in library.candidates(task):
            yield dataclasses.replace(each, build=functools.partial(built, each))

    return dataclasses.replace(library, candidates=candidates)


def digest_of(array: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def _places(pack: Pack, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Packs numbers in place of the first filter and of each filter's first weight, by digits."""
    filters, depth = len(weights), math.prod(weights.shape[1:])
    numbers = np.arange(filters + depth - 1)
    found, unit = None, 1
    while True:
        digits, marked = numbers // unit % _BASE + 1, np.zeros((filters, depth), weights.dtype)
        marked[0], marked[1:, 0] = digits[:depth], digits[depth:]
        result = pack(marked.reshape(weights.shape)).reshape(-1)
        places = np.flatnonzero(result)
        found = np.zeros_like(places) if found is None else found
        if places.size != found.size:
            return None
        found += (as_floats(result[places]).astype(np.int64) - 1) * unit
        if (unit := unit * _BASE) >= numbers.size:
            break
    # A packing may repeat its last filters to fill a vector.
    distinct, first = np.unique(found, return_index=True)
    if not np.array_equal(distinct, numbers):
        return None
    places = places[first]
    return np.append(0, places[depth:] - places[0]), places[:depth]
