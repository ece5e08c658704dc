"""From the `target` option to a description of the hardware."""

import dataclasses
import functools
import platform
import re
import warnings
from collections.abc import Callable
from importlib.metadata import entry_points

from frontends.frameworks import explained
from pipeline.errors import UsageError
from pipeline.runtime.format.manifest import TargetInfo
from pipeline.runtime.format.plans import PlanInfo
from pipeline.runtime.gpus import Gpu, query_driver
from pipeline.runtime.host import cpu_features
from targets.arm import (
    ARM_PROCESSORS,
    GPUS_BESIDE_ARM,
    OLD_JETSONS,
    THIRTY_TWO_BITS,
)
from targets.cpu.spec import BF16_LEVEL, CPU_LEVELS, CpuSpec, local_cpu
from targets.cuda.compiler.toolkit import expected_assembler, minimum_driver
from targets.cuda.spec import (
    KNOWN_ARCHITECTURES,
    NAMED_GPUS,
    OLDEST_ARCHITECTURE,
    SPECIFIC_ARCHITECTURES,
    TEGRA_ARCHITECTURES,
    TMA_SUFFIX,
    WITHOUT_A_GPU,
    CudaSpec,
    detected_gpu,
    for_all,
    typical_gpu,
)
from targets.options import TargetSpec

GROUP = "tvm_pipeline.targets"
# A target, built in or plugged in: from what follows the colon in its name, to the hardware.
Resolver = Callable[[str | None], TargetSpec]
_MACHINES = {"aarch64": "aarch64", "arm64": "aarch64", "x8664": "x86_64", "amd64": "x86_64"}


def resolve_target(name: str, gpu_index: int | None = None) -> TargetSpec:
    """`gpu_index` picks the local GPU that a bare `cuda` builds for. None means all."""
    kind, colon, detail = str(name).strip().partition(":")
    kind = kind.lower()
    if kind == "auto" and not colon:
        kind = _automatic_kind(gpu_index)
    cuda = functools.partial(cuda_target, gpu_index=gpu_index)
    built_in: dict[str, Resolver] = {"cpu": cpu_target, "llvm": cpu_target, "cuda": cuda}
    if kind in built_in:
        return built_in[kind](detail if colon else None)
    plug_ins = {entry.name.lower(): entry for entry in entry_points(group=GROUP)}
    if kind not in plug_ins:
        # A computer's name says by itself what to build for: its GPU, if it has one.
        if not colon and _plain(kind) in (*GPUS_BESIDE_ARM, *OLD_JETSONS):
            return cuda(kind)
        if not colon and _plain(kind) in (*ARM_PROCESSORS, *THIRTY_TWO_BITS):
            return cpu_target(kind)
        raise UsageError(
            f'unknown target "{name}".\nUse {", ".join(["cpu", "cuda", *plug_ins])}, or a form '
            "such as cuda:sm_90, cuda:a100, cuda:sm_80,sm_90, cpu:x86-64-v3, cpu:arm64, "
            "raspberry-pi-5 or jetson-orin."
        )
    remedy = "Check the target's name, or reinstall the package that provides it."
    with explained(f'the plug-in for target "{name}" failed', remedy, UsageError):
        spec = plug_ins[kind].load()(detail if colon else None)
        if not isinstance(spec, CpuSpec | CudaSpec):
            raise TypeError(f"it returned a {type(spec).__name__}, not a CpuSpec or a CudaSpec")
    return spec


def _automatic_kind(gpu_index: int | None) -> str:
    driver, gpus = query_driver(), _local_gpus(gpu_index)
    plan = min(describe_target(_for_gpus(gpus)).plans, key=lambda plan: plan.minimum_driver)
    if gpus and (driver.version or 0) >= plan.minimum_cuda:
        return "cuda"
    if gpus:
        problem = (
            f"the NVIDIA driver, for CUDA {driver.cuda_version}, is before {plan.minimum_driver}"
        )
    elif driver.gpus:
        problem = f"no chosen GPU is sm_{OLDEST_ARCHITECTURE} or later"
    else:
        return "cpu"
    warnings.warn(f"building for the CPU, because {problem}.", stacklevel=1)
    return "cpu"


def cpu_target(detail: str | None) -> CpuSpec:
    return local_cpu(cpu_features()) if detail is None else _cpu_level(detail.lower())


def cuda_target(detail: str | None, gpu_index: int | None = None) -> CudaSpec:
    if detail is None:
        return _for_gpus(_local_gpus(gpu_index))
    listed, at, host = detail.lower().partition("@")
    if at and _plain(host) not in _MACHINES:
        raise UsageError(f'unknown host "{host}" in "cuda:{detail}".\nUse aarch64 or x86_64.')
    names = [part.strip() for part in listed.removesuffix(TMA_SUFFIX).split(",")]
    spec = for_all([*map(_named_gpu, names)])
    if listed.endswith(TMA_SUFFIX):
        if not any(plan.has_warpgroups for plan in spec.plans()):
            raise UsageError(f'"cuda:{detail}" has no TMA kernels.\nUse cuda:h100{TMA_SUFFIX}.')
        spec = dataclasses.replace(spec, prefers_tma=True)
    is_tegra = TEGRA_ARCHITECTURES.issuperset(spec.architectures)
    is_beside_arm = is_tegra or all(_plain(name) in GPUS_BESIDE_ARM for name in names)
    implied = "aarch64" if is_beside_arm else platform.machine()
    machine = _MACHINES[_plain(host)] if at else implied
    is_plain = machine == implied == platform.machine()
    return spec if is_plain else dataclasses.replace(spec, host=machine)


def describe_target(target: TargetSpec, assembler: str | None = None) -> TargetInfo:
    """`assembler` is the release of CUDA that made the cubins, once that is known."""
    if isinstance(target, CpuSpec):
        return TargetInfo(target.label, "cpu", target.machine, cpu_features=target.features)
    plans = tuple(_planned(plan, assembler) for plan in target.plans())
    return TargetInfo(target.label, "cuda", target.machine, (), target.architectures, plans)


def _planned(gpu: CudaSpec, assembler: str | None = None) -> PlanInfo:
    driver = minimum_driver(assembler or expected_assembler(gpu.architectures), gpu.architectures)
    return PlanInfo(gpu.architectures, driver, gpu.architectures not in SPECIFIC_ARCHITECTURES)


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name)


def _cpu_level(level: str) -> CpuSpec:
    levels = {BF16_LEVEL.name: BF16_LEVEL, **CPU_LEVELS}
    if spec := levels.get(level) or ARM_PROCESSORS.get(_plain(level)):
        return spec
    if _plain(level) in THIRTY_TWO_BITS:
        raise UsageError(
            f'"{level}" is 32-bit Arm, which is not supported.\n'
            "Use cpu:arm64, on a 64-bit system. A Raspberry Pi has one from model 3 on."
        )
    raise UsageError(
        f'unknown target "cpu:{level}".\nThe levels are {", ".join(levels)}. '
        "The last serves every 64-bit Arm computer, and has names such as arm64, graviton3 and "
        "raspberry-pi-5."
    )


def _local_gpus(index: int | None) -> list[Gpu]:
    chosen = [gpu for gpu in query_driver().gpus if index in (None, gpu.index)]
    return [gpu for gpu in chosen if gpu.architecture >= OLDEST_ARCHITECTURE]


def _for_gpus(gpus: list[Gpu]) -> CudaSpec:
    specs = [detected_gpu(gpu.name, gpu.architecture, gpu.multiprocessors) for gpu in gpus]
    return for_all(specs) if specs else WITHOUT_A_GPU


def _named_gpu(name: str) -> CudaSpec:
    if spec := NAMED_GPUS.get(_plain(name)) or GPUS_BESIDE_ARM.get(_plain(name)):
        return spec
    if _plain(name) in OLD_JETSONS:
        raise UsageError(
            f'the GPU of "{name}" is older than sm_{OLDEST_ARCHITECTURE}, the first that CUDA 13 '
            "builds for.\nUse cpu:arm64 for its processor. For an Orin Nano, use jetson-orin-nano."
        )
    if (found := re.fullmatch(r"sm_?(\d+)", name)) and int(found[1]) in KNOWN_ARCHITECTURES:
        return typical_gpu(int(found[1]))
    known = ", ".join([*(f"sm_{a}" for a in KNOWN_ARCHITECTURES), *NAMED_GPUS, "thor", "gh200"])
    raise UsageError(f'unknown target "cuda:{name}".\nCUDA 13 builds for {known}.')
