"""Compile ONNX models for CUDA or the CPU with Apache TVM, and check every build."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.compiling import compile, export
    from pipeline.errors import (
        ArtifactError,
        DeviceError,
        DeviceMemoryError,
        EmulatorError,
        InputError,
        InternalError,
        MachineError,
        ModelError,
        PipelineError,
        UnsupportedModelError,
        UsageError,
        VerificationError,
    )
    from pipeline.loading import load
    from pipeline.measuring import EngineTiming, bench
    from pipeline.runtime.model import Model
    from pipeline.runtime.signature import TensorSpec
    from pipeline.runtime.verdict import OutputComparison, Verification
    from pipeline.verification.checking import verify

__all__ = [
    "ArtifactError",
    "DeviceError",
    "DeviceMemoryError",
    "EmulatorError",
    "EngineTiming",
    "InputError",
    "InternalError",
    "MachineError",
    "Model",
    "ModelError",
    "OutputComparison",
    "PipelineError",
    "TensorSpec",
    "UnsupportedModelError",
    "UsageError",
    "Verification",
    "VerificationError",
    "bench",
    "compile",
    "export",
    "load",
    "verify",
]

# Names load on first use, so that the runtime and `--help` never pay for the compiler's imports.
_HOMES = {
    **{name: "errors" for name in __all__ if name.endswith("Error")},
    "EngineTiming": "measuring",
    "Model": "runtime.model",
    "OutputComparison": "runtime.verdict",
    "TensorSpec": "runtime.signature",
    "Verification": "runtime.verdict",
    "bench": "measuring",
    "compile": "compiling",
    "export": "compiling",
    "load": "loading",
    "verify": "verification.checking",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tvm-pipeline")
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pipeline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
