"""What each kernel of a model costs: its time on a real device, or its counts on the emulator."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pipeline.data.input_files import Examples, resolve_examples
from pipeline.defaults import PROFILE_SECONDS
from pipeline.errors import DeviceError
from pipeline.measuring.timing.kernel_clock import clocking_kernels
from pipeline.measuring.timing.peak import peak_gflops
from pipeline.measuring.timing.settings import TimingSettings
from pipeline.progress import Progress, silent
from pipeline.runtime.binding import native_executor, plan_on
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.artifact import Artifact, read_artifact
from pipeline.runtime.format.manifest import KernelInfo
from pipeline.runtime.gpus import choose_gpu, is_cuda_initialized, query_driver
from pipeline.runtime.host import check_host, default_threads
from pipeline.runtime.model import with_random_state
from pipeline.verification.inputs.sampling import Inputs, inputs_to_time
from pipeline.verification.oracle.reference import stored_reference
from pipeline.workers.artifacts import saved_for_worker
from pipeline.workers.emulation import EmulatedExecutor
from pipeline.workers.pool import Worker
from targets.cpu.spec import base_of
from targets.cuda.emulator.counters import KernelCounts, Traffic, take_counts
from targets.cuda.emulator.ptx import kernels_using

# Enough for a median, however slow the model is.
_FEWEST_RUNS = 3


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's totals for one inference. What was not measured, or is not known, is None."""

    name: str
    nodes: tuple[str, ...]
    origin: Literal["tuned", "rule", "generic"]
    calls: int
    flops_needed: int | None
    ms: float | None = None
    share: float | None = None
    gflops: float | None = None
    fraction_of_peak: float | None = None
    launches: int | None = None
    flops_executed: int | None = None
    global_bytes: int | None = None
    shared_bytes: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    tensor_core: bool | None = None
    tensor_core_flops: int | None = None
    wgmma_flops: int | None = None
    global_sectors: int | None = None
    sector_use: float | None = None
    read_sector_use: float | None = None
    written_sector_use: float | None = None
    main_loop_sector_use: float | None = None
    shared_wavefronts: int | None = None
    bank_conflicts: int | None = None
    main_loop_bank_conflicts: int | None = None
    integer_tensor_core_flops: int | None = None
    # Why the kernel is generic.
    reason: str | None = None


@dataclass(frozen=True)
class Profile:
    """`ms` is a whole call, with its copies of inputs and outputs, timed without the clock."""

    device: str
    input_shapes: dict[str, tuple[int, ...]]
    kernels: tuple[KernelProfile, ...]
    runs: int = 1
    ms: float | None = None
    threads: int | None = None
    peak_gflops: float | None = None


@dataclass(frozen=True, kw_only=True)
class ProfileSettings(TimingSettings):
    seconds: float = PROFILE_SECONDS


def profile_kernels(artifact: Artifact, settings: ProfileSettings) -> Profile:
    progress, choice = settings.progress or silent, settings.choice
    manifest, seed = artifact.manifest, settings.seed
    choice.check_suits(manifest.target.kind)
    check_host(manifest.target)

    feeds = _feeds(artifact, settings.inputs, seed)
    shapes = {name: array.shape for name, array in feeds.items()}
    arrays = with_random_state(manifest, feeds.values(), seed)
    if _needs_emulator(artifact, choice):
        progress("counting on the emulator")
        return Profile("emulator", shapes, _counted(artifact.plan(0), choice, arrays))
    plan = _plan_to_time(artifact, choice)
    arguments = choice, arrays, shapes, settings.seconds
    if manifest.target.kind == "cpu" or is_cuda_initialized():
        return _timed(plan, *arguments, progress)
    # In another process, since one that has initialised CUDA cannot use it after a fork.
    with contextlib.closing(Worker()) as worker:
        job, path = f"{__name__}:time_in_worker", saved_for_worker(plan, worker)
        timed: Profile = worker.call("profiling", job, path, *arguments, progress=progress)
    return timed


def time_in_worker(
    progress: Progress,
    path: Path,
    choice: DeviceChoice,
    arrays: Sequence[np.ndarray],
    shapes: dict[str, tuple[int, ...]],
    seconds: float,
) -> Profile:
    return _timed(read_artifact(path), choice, arrays, shapes, seconds, progress)


def _feeds(artifact: Artifact, inputs: Examples | None, seed: int) -> Inputs:
    specs = artifact.manifest.inputs
    if (given := resolve_examples(specs, inputs, artifact.manifest.processing)) is not None:
        return given
    with stored_reference(artifact) as reference:
        return inputs_to_time(reference.model, artifact.manifest, seed)


def _needs_emulator(artifact: Artifact, choice: DeviceChoice) -> bool:
    target = artifact.manifest.target
    if target.kind == "cpu" or choice.kind == "emulator":
        return target.kind != "cpu"
    try:
        return choose_gpu(query_driver(), target, choice.index).is_emulated
    except DeviceError:
        if choice.kind == "auto":
            return True
        raise


def _plan_to_time(artifact: Artifact, choice: DeviceChoice) -> Artifact:
    target = artifact.manifest.target
    if target.kind == "cpu":
        return artifact
    return plan_on(choose_gpu(query_driver(), target, choice.index), artifact)


def _belongs_to(kernel: str, device_function: str) -> bool:
    """TVM makes one device function, with a numbered suffix, for each launch in a kernel."""
    return re.fullmatch(re.escape(kernel) + r"_kernel(_\d+)?", device_function) is not None


def _described(artifact: Artifact, calls: Sequence[int]) -> Iterator[KernelProfile]:
    """What the artifact itself says of each kernel. Its library holds the PTX as plain text."""
    on_gpu = artifact.manifest.target.kind == "cuda"
    with_mma = kernels_using("mma.", str(artifact.library, "latin-1")) if on_gpu else []
    for kernel, count in zip(artifact.manifest.kernels, calls, strict=True):
        tensor_core = any(_belongs_to(kernel.name, function) for function in with_mma)
        yield _listed(kernel, count, tensor_core if on_gpu else None)


def _listed(kernel: KernelInfo, calls: int, tensor_core: bool | None) -> KernelProfile:
    """The manifest counts the places that call a kernel; a loop or a branch changes the calls."""

    def scaled(total: int | None) -> int | None:
        return total and total * calls // kernel.calls

    return KernelProfile(
        kernel.name,
        kernel.nodes,
        kernel.origin,
        calls,
        scaled(kernel.flops_needed),
        launches=scaled(kernel.launches),
        registers=kernel.registers,
        spill_bytes=kernel.spill_bytes,
        tensor_core=tensor_core,
        reason=kernel.reason,
    )


def _repeated(run: Callable[[], object], seconds: float) -> Iterator[float]:
    """Repeats `run` for about `seconds`, and yields the time of each run."""
    end, runs = time.perf_counter() + seconds, 0
    while runs < _FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        yield time.perf_counter() - start
        runs += 1


def _timed(
    artifact: Artifact,
    choice: DeviceChoice,
    arrays: Sequence[np.ndarray],
    shapes: dict[str, tuple[int, ...]],
    seconds: float,
    progress: Progress,
) -> Profile:
    manifest, threads, peak = artifact.manifest, None, None
    executor = native_executor(artifact, choice)
    if manifest.target.kind == "cpu":
        progress("measuring the processor's peak")
        threads = choice.threads or default_threads()
        peak = peak_gflops(base_of(manifest.target.name), threads)

    def run() -> None:
        executor.run(arrays, [None] * len(manifest.outputs))

    progress(f"timing on {executor.device}")
    run()  # The first run allocates, and brings the weights into memory.
    whole = float(np.median(list(_repeated(run, seconds / 4))))
    names = [kernel.name for kernel in manifest.kernels]
    with clocking_kernels(executor, names, on_gpu=manifest.target.kind == "cuda") as tallies:
        run()
        calls = tallies["calls"].tolist()
        totals = [tallies["nanoseconds"].copy()]
        totals += (tallies["nanoseconds"].copy() for _ in _repeated(run, seconds * 3 / 4))
    medians = (np.median(np.diff(totals, axis=0), axis=0) / 1e6).tolist()
    kernels = tuple(
        _with_time(kernel, ms, sum(medians), peak)
        for kernel, ms in zip(_described(artifact, calls), medians, strict=True)
    )
    return Profile(executor.device, shapes, kernels, len(totals) - 1, whole * 1e3, threads, peak)


def _with_time(
    kernel: KernelProfile, ms: float, all_ms: float, peak: float | None
) -> KernelProfile:
    gflops = kernel.flops_needed / ms / 1e6 if ms and kernel.flops_needed is not None else None
    return dataclasses.replace(
        kernel,
        ms=ms,
        share=ms / all_ms if ms else 0.0,
        gflops=gflops,
        fraction_of_peak=gflops / peak if gflops is not None and peak else None,
    )


def _counted(
    artifact: Artifact, choice: DeviceChoice, arrays: Sequence[np.ndarray]
) -> tuple[KernelProfile, ...]:
    job = f"{__name__}:count_in_worker"
    calls, counts = EmulatedExecutor(artifact, choice).call(job, arrays)
    return tuple(_with_counts(kernel, counts) for kernel in _described(artifact, calls))


def _with_counts(kernel: KernelProfile, counts: Sequence[KernelCounts]) -> KernelProfile:
    parts = [part for part in counts if _belongs_to(kernel.name, part.name)]
    traffic = sum((part.traffic for part in parts), Traffic())
    main_loop = sum((part.main_loop for part in parts), Traffic())
    return dataclasses.replace(
        kernel,
        launches=sum(part.launches for part in parts),
        flops_executed=sum(part.flops for part in parts),
        global_bytes=sum(part.global_read_bytes + part.global_written_bytes for part in parts),
        shared_bytes=sum(part.shared_read_bytes + part.shared_written_bytes for part in parts),
        tensor_core_flops=sum(part.tensor_core_flops for part in parts),
        wgmma_flops=sum(part.wgmma_flops for part in parts),
        integer_tensor_core_flops=sum(part.integer_tensor_core_flops for part in parts),
        global_sectors=traffic.sectors,
        sector_use=traffic.sector_use,
        read_sector_use=traffic.read_sector_use,
        written_sector_use=traffic.written_sector_use,
        main_loop_sector_use=main_loop.sector_use,
        shared_wavefronts=traffic.shared_wavefronts,
        bank_conflicts=traffic.bank_conflicts,
        main_loop_bank_conflicts=main_loop.bank_conflicts,
    )


def count_in_worker(
    _progress: Progress, path: Path, checked: bool, arrays: Sequence[np.ndarray]
) -> tuple[list[int], list[KernelCounts]]:
    """Runs under the emulator. Gives each kernel's calls, and each device function's counts."""
    artifact = read_artifact(path)
    executor = native_executor(artifact, DeviceChoice("cuda", checked=checked))
    names = [kernel.name for kernel in artifact.manifest.kernels]
    with clocking_kernels(executor, names, on_gpu=True) as tallies:
        take_counts()
        executor.run(arrays, [None] * len(artifact.manifest.outputs))
    return tallies["calls"].tolist(), take_counts()
