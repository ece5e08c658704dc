"""Open an artifact as a model, on a real device or on the emulator."""

import os
from pathlib import Path

from pipeline.emulation import EmulatedExecutor
from pipeline.runtime.artifact import Artifact, read_artifact
from pipeline.runtime.devices import DeviceChoice, native_executor
from pipeline.runtime.model import Model, artifact_of

ModelOrPath = Model | str | os.PathLike[str]


def load(
    path: str | os.PathLike[str], *, device: str = "auto", threads: int | None = None
) -> Model:
    """Open a `.tvmp` file. It holds native code, so open only those that you trust.

    `device` is auto, cpu, cuda, cuda:N, emulator or emulator:checked. `threads` is for the CPU.
    """
    choice = DeviceChoice.parse(device, threads)
    return open_model(read_artifact(Path(path)), choice)


def open_model(artifact: Artifact, choice: DeviceChoice) -> Model:
    return Model(
        artifact, choice, EmulatedExecutor if choice.kind == "emulator" else native_executor
    )


def artifact_from(model: ModelOrPath) -> Artifact:
    return artifact_of(model) if isinstance(model, Model) else read_artifact(Path(model))
