"""A target for tests. The compiler's process imports this, so it must not ask for a driver."""

import dataclasses
from collections import defaultdict

from targets.cuda.spec import CudaSpec


@dataclasses.dataclass(frozen=True)
class TakingTurns(CudaSpec):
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
