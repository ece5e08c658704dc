"""Builds in which tasks take other candidates than their rule's."""

import dataclasses
from collections import defaultdict
from unittest import mock

import numpy as np

import pipeline
from pipeline.target_names import resolve_target
from targets.cuda.spec import CudaSpec
from tests.conftest import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "emulator:checked"


@dataclasses.dataclass(frozen=True)
class _TakingTurns(CudaSpec):
    """Each task of a kind takes the next candidate. A kernel's name says which, and of how many."""

    first: int = 0

    def backend(self, options):
        from targets.cuda.backend import CudaBackend

        backend, seen = CudaBackend(self, options), defaultdict(dict)
        stock = backend.kernels.candidates

        def candidates(task):
            found, kind = list(stock(task)), seen[type(task)]
            assert len({each.name for each in found}) == len(found)
            if found:
                turn = (self.first + kind.setdefault(task, len(kind))) % len(found)
                yield dataclasses.replace(found[turn], build=lambda: numbered(found, turn))

        def numbered(found, turn):
            kernel = found[turn].build()
            return dataclasses.replace(kernel, name=f"{kernel.name}_no{turn}of{len(found)}")

        backend.kernels = dataclasses.replace(backend.kernels, candidates=candidates)
        return backend


def compile_in_turns(model, target, precision, first=0):
    spec = _TakingTurns(**vars(resolve_target(target)), first=first)
    with mock.patch("pipeline.build_options.resolve_target", return_value=spec):
        return pipeline.compile(model, precision=precision, device=DEVICE, verify=False)


def eighths(rng, *shape):
    """Numbers that are halves too, and whose sums of products are exact. So any error is a fault."""
    return (rng.integers(-8, 9, shape) / 8).astype(np.float32)
