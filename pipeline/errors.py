"""Every failure that the product reports. Any package may import this module."""

from typing import Any

# A compiled model's own checks put their complaint between these, inside TVM's message.
CHECK_START, CHECK_END = "<check>", "</check>"


class PipelineError(Exception):
    """The base of all our errors. The message names the cause and the remedy."""

    exit_code = 2


class UsageError(PipelineError):
    """An option or argument is wrong."""


class ModelError(PipelineError):
    """The model cannot be read, or is not valid."""


class UnsupportedModelError(ModelError):
    """The model is valid, but uses something that cannot be compiled."""


class InputError(PipelineError):
    """The data given to a model does not fit it, or cannot be read."""


class ArtifactError(PipelineError):
    """A `.tvmp` file is damaged, or is not one that this release can open."""


class MachineError(PipelineError):
    """This machine lacks something: a compiler, a library, disk space or memory."""

    exit_code = 3


class DeviceError(MachineError):
    """The device is absent, does not suit the artifact, or failed."""


class DeviceMemoryError(DeviceError):
    """The GPU is out of memory."""


class InternalError(PipelineError):
    """A fault of ours or of a dependency, not the user's."""

    exit_code = 4


class EmulatorError(InternalError):
    """The emulator met an instruction that it does not know, or caught a kernel misbehaving."""


class VerificationError(PipelineError):
    """The compiled model's outputs differ from the reference's. `verification` has the figures.

    `inputs` are those on which they differ, if one run showed it.
    """

    exit_code = 1

    def __init__(self, message: str, verification: Any = None, inputs: Any = None) -> None:
        super().__init__(message)
        self.verification, self.inputs = verification, inputs


class ModelWarning(UserWarning):
    """A note about the user's model. It reaches the user from a worker process too."""


class VerificationWarning(UserWarning):
    """A check was asked for, and showed nothing: it was skipped, or was inconclusive."""

    # That of the `verify` command.
    exit_code = 5


def file_too_large(what: str) -> MachineError:
    return MachineError(
        f"{what}: a file is over the size limit of this process or its file system.\n"
        "Raise the limit (`ulimit -f`), or use another disk (TMPDIR, for temporary files)."
    )


def tells_of_file_size_limit(text: str) -> bool:
    """Whether another program's output does, for the error or for the signal."""
    return "File too large" in text or "File size limit exceeded" in text
