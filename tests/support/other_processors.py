"""Another processor's kernels for packed weights, in a form that this one can run."""

import functools
from dataclasses import dataclass, replace

from pipeline.runtime.host import cpu_features
from targets.cpu.spec import CPU_LEVELS, CpuSpec, with_fast_bf16


@dataclass(frozen=True)
class Imitation(CpuSpec):
    """This processor, with the plans of `level`. Its dot product is spelt lane by lane."""

    level: str = ""

    def backend(self, options):
        from targets.cpu.backend import CpuBackend
        from targets.cpu.instructions import dot_product_by_lanes
        from targets.cpu.kernels.blocks.kernel import block_kernel
        from targets.cpu.kernels.blocks.plans import block_plans
        from targets.tir.kernels import Candidate

        other = CPU_LEVELS[self.level]
        if "+" not in self.level and other.machine == self.machine:
            other = replace(other, features=tuple(set(other.features) & set(self.features)))

        def portable(way):
            if way is None or way.product.depth < 4 or way.product.widened:
                return way
            left = "int8" if way.product.takes_signed_bytes else "uint8"
            spelt = dot_product_by_lanes(left, "int8")
            return replace(way, product=replace(way.product, multiply_add=spelt))

        def candidates(task):
            for plan in block_plans(task, other):
                plan = replace(
                    plan, streaming=portable(plan.streaming), staging=portable(plan.staging)
                )
                yield Candidate(str(plan), functools.partial(block_kernel, task, plan, other))

        backend = CpuBackend(self, options)
        backend.kernels = replace(backend.kernels, candidates=candidates)
        return backend


@dataclass(frozen=True)
class WithBf16(CpuSpec):
    """It takes bf16. Where the instruction is missing, the same kernels multiply by shifts."""

    def has_precision(self, precision):
        return precision in ("fp32", "bf16")


def with_bf16(local):
    """With AVX-512's tiles, which LLVM fits to narrower vectors."""
    local = with_fast_bf16(local, cpu_features())
    return WithBf16(**vars(local) | {"lanes": 16, "vector_registers": 32, "processor": ""})
