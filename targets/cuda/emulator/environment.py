"""The environment variables that put the emulator in front of a process, in place of CUDA."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import MachineError
from targets.cuda.emulator.native_code import build_driver


@dataclass(frozen=True)
class EmulatedGpu:
    """What the driver reports, and holds programs to. Other values rehearse other machines."""

    checked: bool = False
    architecture: int = 90
    devices: int = 1
    memory_bytes: int = 16 << 30
    driver_version: int = 13000


def emulator_environment(gpu: EmulatedGpu) -> dict[str, str]:
    """This process's environment, changed so that a child's CUDA calls go to the emulator."""
    folders = [str(library.parent) for library in build_driver()]
    if any(separator in folder for folder in folders for separator in ":;"):
        raise MachineError(
            "the loader cannot search a cache folder whose path has `:` or `;` in it.\n"
            "Set TVM_PIPELINE_CACHE to another folder."
        )
    root = str(Path(__file__).parents[3])
    start = (
        f"import sys; sys.path.insert(1, {root!r}); "
        "from targets.cuda.emulator.jit import main; main()"
    )
    settings = (gpu.checked, gpu.architecture, gpu.devices, gpu.memory_bytes, gpu.driver_version)
    return {
        **os.environ,
        "LD_LIBRARY_PATH": ":".join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")])),
        "TVM_PIPELINE_EMULATOR_GPU": " ".join(str(int(setting)) for setting in settings),
        "TVM_PIPELINE_EMULATOR_JIT": shlex.join([sys.executable, "-P", "-c", start]),
    }
