"""Run a CUDA artifact on a GPU from another process, so that the caller may still fork."""

import functools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.progress import Progress
from pipeline.runtime.binding import native_executor
from pipeline.runtime.devices import DeviceChoice, Executor
from pipeline.runtime.format.artifact import Artifact, read_artifact
from pipeline.runtime.gpus import choose_gpu, is_cuda_initialized, query_driver
from pipeline.workers.artifacts import saved_for_worker
from pipeline.workers.emulation import EmulatedExecutor
from pipeline.workers.pool import Worker


def executor_leaving_cuda_alone(artifact: Artifact, choice: DeviceChoice) -> Executor:
    if choice.kind == "emulator":
        return EmulatedExecutor(artifact, choice)
    if artifact.manifest.target.kind == "cuda" and not is_cuda_initialized():
        return GpuWorker(artifact, choice)
    return native_executor(artifact, choice)


class GpuWorker:
    """An executor in another process.

    The process ends with it, since an idle one would keep memory on the GPU.
    """

    def __init__(self, artifact: Artifact, choice: DeviceChoice) -> None:
        self.device = choose_gpu(query_driver(), artifact.manifest.target, choice.index).device
        self._worker, self._choice = Worker(preload="pipeline.runtime.executors"), choice
        weakref.finalize(self, self._worker.close)
        self._path = saved_for_worker(artifact, self)

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        return self.call(f"{__name__}:run_in_worker", inputs, len(out))

    def call(self, job: str, *arguments: Any) -> Any:
        """Run a job that takes the artifact's path and the device first."""
        stage = f"running on {self.device}"
        return self._worker.call(stage, job, self._path, self._choice, *arguments)


@functools.cache
def _opened(path: Path, choice: DeviceChoice) -> Executor:
    return native_executor(read_artifact(path, share_weights=True), choice)


def run_in_worker(
    _progress: Progress, path: Path, choice: DeviceChoice, inputs: list[np.ndarray], outputs: int
) -> list[np.ndarray]:
    return _opened(path, choice).run(inputs, [None] * outputs)
