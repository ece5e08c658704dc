"""Open an artifact as a model, on a real device or on the emulator."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import DeviceError
from pipeline.runtime.binding import native_executor
from pipeline.runtime.devices import DeviceChoice, Executor
from pipeline.runtime.format.artifact import Artifact, read_artifact
from pipeline.runtime.model import Model, artifact_of

ModelOrPath = Model | str | os.PathLike[str]


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    threads: int | None = None,
    seed: int = 0,
    share_weights: bool = False,
) -> Model:
    """Open a `.tvmp` file. It holds native code, so open only those that you trust.

    `device` is auto, cpu, cuda, cuda:N, emulator or emulator:checked. `threads` is for the CPU.
    `seed` is for the model's random operators. `share_weights` maps the weights from the file, so
    that processes share their memory; nothing may then write into that file.
    """
    return model_from(read_artifact(Path(path), share_weights), device, threads, seed)


def model_from(
    artifact: Artifact, device: str = "auto", threads: int | None = None, seed: int = 0
) -> Model:
    return Model(artifact, DeviceChoice.parse(device, threads), executor_for, seed)


def executor_for(
    artifact: Artifact, choice: DeviceChoice, siblings: Sequence[Any] = ()
) -> Executor:
    if choice.kind != "emulator":
        return native_executor(artifact, choice, siblings)
    try:
        from pipeline.workers.emulation import EmulatedExecutor
    except ModuleNotFoundError as error:  # A bundle has this module, but not that one.
        raise DeviceError(
            "the emulator is not part of a bundle.\n"
            "Launch the program under it: python -m targets.cuda.emulator -- COMMAND."
        ) from error
    return EmulatedExecutor(artifact, choice)


def artifact_from(model: ModelOrPath) -> Artifact:
    return artifact_of(model) if isinstance(model, Model) else read_artifact(Path(model))
