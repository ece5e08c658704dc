"""Load an artifact onto the chosen CPU or GPU."""

from collections.abc import Sequence
from typing import Any, Protocol

from pipeline.runtime.devices import DeviceChoice, Executor
from pipeline.runtime.ffi import import_ffi_without_torch
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import check_tvm_version
from pipeline.runtime.format.plans import plan_for
from pipeline.runtime.gpus import Gpu, choose_gpu, start_driver
from pipeline.runtime.host import check_host, default_threads


def plan_on(gpu: Gpu, artifact: Artifact) -> Artifact:
    """The plan that runs on `gpu`, which `choose_gpu` has found suitable."""
    return artifact.plan(plan_for(artifact.manifest.target.plans, gpu.architecture) or 0)


class Bind(Protocol):
    def __call__(
        self, artifact: Artifact, choice: DeviceChoice, siblings: Sequence[Any] = ()
    ) -> Executor:
        """`siblings` run the model's earlier entry points, and lend their weights and threads."""


def native_executor(
    artifact: Artifact, choice: DeviceChoice, siblings: Sequence[Any] = ()
) -> Executor:
    artifact.require_stateless("this command")
    target = artifact.manifest.target
    check_host(target)
    check_tvm_version(artifact.manifest)
    # Imported here, so that a model can be built, inspected and saved without loading TVM.
    import_ffi_without_torch()
    from pipeline.runtime.cuda.executor import GpuExecutor
    from pipeline.runtime.cuda.probing import probed_plan
    from pipeline.runtime.executors import CpuExecutor

    if target.kind == "cpu":
        return CpuExecutor(artifact, choice.threads or default_threads(), siblings)
    gpu = choose_gpu(driver := start_driver(), target, choice.index)
    return GpuExecutor(probed_plan(artifact, driver, gpu), gpu, not choice.checked, siblings)
