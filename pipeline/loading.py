"""Open an artifact as a model, on a real device or on the emulator."""

import os
from pathlib import Path

from pipeline.emulation import EmulatedExecutor
from pipeline.runtime.artifact import Artifact, read_artifact
from pipeline.runtime.devices import DeviceChoice, Executor, native_executor
from pipeline.runtime.model import Model, artifact_of

ModelOrPath = Model | str | os.PathLike[str]


def load(
    path: str | os.PathLike[str], *, device: str = "auto", threads: int | None = None, seed: int = 0
) -> Model:
    """Open a `.tvmp` file. It holds native code, so open only those that you trust.

    `device` is auto, cpu, cuda, cuda:N, emulator or emulator:checked. `threads` is for the CPU.
    `seed` is for the model's random operators.
    """
    choice = DeviceChoice.parse(device, threads)
    return Model(read_artifact(Path(path)), choice, executor_for, seed)


def executor_for(artifact: Artifact, choice: DeviceChoice) -> Executor:
    return (EmulatedExecutor if choice.kind == "emulator" else native_executor)(artifact, choice)


def artifact_from(model: ModelOrPath) -> Artifact:
    return artifact_of(model) if isinstance(model, Model) else read_artifact(Path(model))
