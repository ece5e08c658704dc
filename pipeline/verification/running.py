"""Run an artifact for its check, on the device that suits it here."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np

from pipeline.defaults import EMULATION_LIMIT_SECONDS
from pipeline.errors import DeviceError, EmulatorError, MachineError
from pipeline.runtime.devices import DeviceChoice, Executor
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.verdict import EmulatorCounts
from pipeline.runtime.gpus import choose_gpu, query_driver
from pipeline.runtime.host import check_host, default_threads
from pipeline.runtime.model import random_state, with_random_state
from pipeline.verification.inputs.sampling import Inputs, Sizes, sizes_of
from pipeline.verification.inputs.size_search import MOST_SECONDS, Pace, facts_at
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.reference import Standard
from pipeline.workers.emulation import EmulatedExecutor, relative_speed
from pipeline.workers.on_gpu import executor_leaving_cuda_alone
from pipeline.workers.qemu import QemuExecutor, needs_qemu

# On the high side, so that only hopeless models are turned away unseen. A timer stops the others.
EMULATED_FLOPS_PER_CORE = 2e9
_QEMU_FLOPS_PER_CORE = 1e9
_REFERENCE_FLOPS_PER_CORE = 2e10
_ON_CPU = Pace(flops=2.5e10, elements=2e8)
# A GPU's check has no bounds to fall back on, so it always gets the whole budget.
_ON_GPU = dataclasses.replace(_ON_CPU, least_seconds=MOST_SECONDS)
_ON_EMULATOR = Pace(flops=3e9, elements=2e7)
_UNDER_QEMU = Pace(flops=2e8, elements=5e6)
# Several results of this size are in memory at once, the reference's and ours.
_SAMPLED_BYTES = 512 << 20
_REMEDY = "Force it with --emulation-limit 0 (emulation_limit=0), or verify on {}."


class Skipped(Exception):
    """The comparison cannot be made here, through no fault of the model."""


class KernelFault(Exception):
    """A kernel was caught at fault, before the run had outputs."""


def device_for(artifact: Artifact, choice: DeviceChoice) -> DeviceChoice:
    target = artifact.manifest.target
    try:
        check_host(target)
    except DeviceError as error:
        raise Skipped(
            f"{str(error).splitlines()[0]} Run `tvm-pipeline verify` where it is deployed."
        ) from error
    if target.kind == "cuda" and choice.kind == "auto":
        try:
            choose_gpu(query_driver(), target, None)
        except DeviceError:
            return dataclasses.replace(choice, kind="emulator")
    return choice


def too_large(evidence: str, hardware: str = "a GPU") -> Skipped:
    return Skipped(f"the model is too large to emulate: {evidence}. {_REMEDY.format(hardware)}")


def under_qemu(artifact: Artifact, choice: DeviceChoice) -> QemuExecutor:
    try:
        return QemuExecutor(artifact, choice.threads or default_threads())
    except MachineError as error:
        cause, _, remedy = str(error).partition("\n")
        raise Skipped(
            f"the model was built for Arm and has not run, because {cause} {remedy} "
            "Then run `tvm-pipeline verify`, or run that where the model is deployed."
        ) from error


class Runner:
    """Runs the artifact, on one set of inputs after another. Raises `Skipped`."""

    def __init__(self, artifact: Artifact, options: CheckOptions) -> None:
        self._artifact, self._manifest, self._options = artifact, artifact.manifest, options
        is_for_arm = needs_qemu(artifact.manifest.target)
        self._qemu = under_qemu(artifact, options.choice) if is_for_arm else None
        self._choice = options.choice if self._qemu else device_for(artifact, options.choice)
        self.is_emulated = self._choice.kind == "emulator"
        self.is_native = not (self.is_emulated or self._qemu)
        self.stage = "verifying on the emulator" if self.is_emulated else "verifying"
        if self._qemu:
            self.stage = "verifying under qemu"
        self._gain = relative_speed(artifact) if self.is_emulated else 1
        # A low limit asks for a sample in place of a whole run, and not for no check.
        self._sample_limit = max(options.emulation_limit, EMULATION_LIMIT_SECONDS)

    @functools.cached_property
    def _executor(self) -> Executor:
        return self._qemu or executor_leaving_cuda_alone(self._artifact, self._choice)

    @property
    def device(self) -> str:
        return self._executor.device

    @property
    def pace(self) -> Pace:
        if self._qemu:
            return _UNDER_QEMU
        if not self.is_emulated:
            return _ON_CPU if self._manifest.target.kind == "cpu" else _ON_GPU
        most = min(self._options.emulation_limit or MOST_SECONDS, MOST_SECONDS)
        flops = _ON_EMULATOR.flops * self._gain
        return dataclasses.replace(_ON_EMULATOR, flops=flops, most_seconds=most)

    def _flops_per_core(self, sizes: Sizes) -> float:
        flops: float = sum(kernel.flops_needed or 0 for kernel in self._manifest.kernels)
        if sizes:
            flops = max(flops, facts_at(self._manifest, [sizes]).flops[0])
        return flops / len(os.sched_getaffinity(0))

    def can_run_whole(self, sizes: Sizes) -> bool:
        if not (self.is_emulated and (limit := self._options.emulation_limit)):
            return True
        return self._flops_per_core(sizes) / EMULATED_FLOPS_PER_CORE / self._gain <= limit

    def check_can_sample(self, sizes: Sizes, largest_bytes: int | None) -> None:
        """The reference runs twice for a sample: whole, and kernel by kernel."""
        if largest_bytes is None:
            raise too_large("it did not run with a sample of its blocks either")
        if largest_bytes > _SAMPLED_BYTES:
            raise too_large(f"one of its tensors has {largest_bytes / 2**30:.3g} GiB")
        if 2 * self._flops_per_core(sizes) / _REFERENCE_FLOPS_PER_CORE > self._sample_limit:
            raise too_large(f"even its reference would take over {self._sample_limit:g} s")

    def _arrays(self, inputs: Inputs) -> list[np.ndarray]:
        arrays = [inputs[spec.name] for spec in self._manifest.inputs]
        return with_random_state(self._manifest, arrays, self._options.seed)

    def run(self, inputs: Inputs) -> tuple[list[np.ndarray], EmulatorCounts | None]:
        executor, limit = self._executor, self._options.emulation_limit
        if self._qemu:
            return self._run_under_qemu(self._qemu, inputs, limit), None
        if not isinstance(executor, EmulatedExecutor):
            return executor.run(self._arrays(inputs), [None] * len(self._manifest.outputs)), None
        try:
            return executor.run_counted(self._arrays(inputs), timeout=limit or None)
        except TimeoutError as error:
            raise too_large(f"it was stopped after running for {limit:g} s") from error

    def _run_under_qemu(self, qemu: QemuExecutor, inputs: Inputs, limit: float) -> list[np.ndarray]:
        flops = self._flops_per_core(sizes_of(self._manifest.inputs, inputs))
        if limit and flops / _QEMU_FLOPS_PER_CORE > limit:
            raise too_large(f"qemu would take over {limit:g} s", "an Arm machine")
        try:
            return qemu.run(self._arrays(inputs), timeout=limit or None)
        except TimeoutError as error:
            raise too_large(f"qemu was stopped after {limit:g} s", "an Arm machine") from error

    def check_bounds(self, sizes: Sizes) -> int | None:
        """The bytes of the largest result, or None if it did not run. Raises `KernelFault`."""
        manifest = self._manifest
        specs = [(spec.shape_at(sizes), spec.dtype) for spec in manifest.inputs]
        if manifest.uses_random:
            specs.append((random_state(0, 0).shape, "int64"))
        try:
            return self._call("bounds:check_bounds_in_worker", (manifest.kernels, specs))
        except (TimeoutError, EmulatorError):
            return None

    def run_sampled(self, inputs: Inputs, standard: Standard) -> list[np.ndarray]:
        """The elements that the sample left out are the reference's. Raises `KernelFault`."""
        request = self._manifest.kernels, self._arrays(inputs), standard, self._sample_limit
        try:
            outputs, fault, obstacle = self._call("block_samples:run_sampled_in_worker", request)
        except TimeoutError as error:
            raise too_large(f"a sample of its blocks took {self._sample_limit:g} s") from error
        if fault or obstacle:
            raise KernelFault(fault) if fault else too_large(obstacle)
        return list(outputs)

    def _call(self, job: str, request: Any) -> Any:
        assert isinstance(self._executor, EmulatedExecutor)
        try:
            return self._executor.call(f"{__package__}.emulated.{job}", request, self._sample_limit)
        except EmulatorError as error:
            if ", in block (" not in str(error):  # It is not about what a thread did.
                raise
            raise KernelFault(str(error).removeprefix("on the emulator: ")) from error
