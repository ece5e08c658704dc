"""Compile PyTorch, TensorFlow and ONNX models for CUDA or the CPU, and check every build."""

import importlib
from typing import TYPE_CHECKING, Any

from pipeline import release, session
from pipeline.session import left_out

__version__ = release.VERSION

if TYPE_CHECKING:
    from frontends.custom.definitions import TensorExpression
    from frontends.protocol import Exported, ExportRequest, Frontend
    from pipeline.compiling.batch import BuildOutcome, compile_many
    from pipeline.compiling.rebuilding import rebuild
    from pipeline.compiling.single import compile
    from pipeline.deploy.bundling import bundle
    from pipeline.deploy.fetching import fetch
    from pipeline.diagnostics.bisection.bisecting import Bisection, bisect
    from pipeline.diagnostics.inspection.describing import Inspection, inspect
    from pipeline.diagnostics.inspection.viewer import netron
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
        VerificationWarning,
    )
    from pipeline.loading import load
    from pipeline.measuring.measure import bench, profile
    from pipeline.measuring.timing.benchmarking import EngineTiming
    from pipeline.measuring.timing.profiling import KernelProfile, Profile
    from pipeline.runtime.format.signature import TensorSpec
    from pipeline.runtime.format.verdict import OutputComparison, Verification
    from pipeline.runtime.generation.answers import Answer, AnswerStream
    from pipeline.runtime.model import Model
    from pipeline.runtime.processing.predicting import Prediction
    from pipeline.runtime.processing.ranking import Label
    from pipeline.runtime.state.state import State
    from pipeline.session.binding import IOBinding
    from pipeline.session.inference import InferenceSession
    from pipeline.session.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from pipeline.session.providers import get_available_providers, get_device
    from pipeline.session.values import OrtValue
    from pipeline.source.exporting import export
    from pipeline.tuning.summary import TunedKernel, Tuning
    from pipeline.tuning.tuner import tune
    from pipeline.verification.verifying import verify

__all__ = [
    "Answer",
    "AnswerStream",
    "ArtifactError",
    "Bisection",
    "BuildOutcome",
    "DeviceError",
    "DeviceMemoryError",
    "EmulatorError",
    "EngineTiming",
    "ExecutionMode",
    "ExportRequest",
    "Exported",
    "Frontend",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "Inspection",
    "InternalError",
    "KernelProfile",
    "Label",
    "MachineError",
    "Model",
    "ModelError",
    "OrtValue",
    "OutputComparison",
    "PipelineError",
    "Prediction",
    "Profile",
    "RunOptions",
    "SessionOptions",
    "State",
    "TensorExpression",
    "TensorSpec",
    "TunedKernel",
    "Tuning",
    "UnsupportedModelError",
    "UsageError",
    "Verification",
    "VerificationError",
    "VerificationWarning",
    "bench",
    "bisect",
    "bundle",
    "compile",
    "compile_many",
    "export",
    "fetch",
    "get_available_providers",
    "get_device",
    "inspect",
    "load",
    "netron",
    "profile",
    "rebuild",
    "tune",
    "verify",
]

# Names load on first use, so that the runtime and `--help` never pay for the compiler's imports.
_HOMES = {
    **session.HOMES,
    **{name: "pipeline.errors" for name in __all__ if name.endswith(("Error", "Warning"))},
    **dict.fromkeys(("ExportRequest", "Exported", "Frontend"), "frontends.protocol"),
    **dict.fromkeys(("KernelProfile", "Profile"), "pipeline.measuring.timing.profiling"),
    **dict.fromkeys(("Inspection", "inspect"), "pipeline.diagnostics.inspection.describing"),
    "netron": "pipeline.diagnostics.inspection.viewer",
    **dict.fromkeys(("Bisection", "bisect"), "pipeline.diagnostics.bisection.bisecting"),
    **dict.fromkeys(("BuildOutcome", "compile_many"), "pipeline.compiling.batch"),
    **dict.fromkeys(("TunedKernel", "Tuning"), "pipeline.tuning.summary"),
    "TensorExpression": "frontends.custom.definitions",
    "EngineTiming": "pipeline.measuring.timing.benchmarking",
    "Label": "pipeline.runtime.processing.ranking",
    **dict.fromkeys(("Answer", "AnswerStream"), "pipeline.runtime.generation.answers"),
    "Model": "pipeline.runtime.model",
    "Prediction": "pipeline.runtime.processing.predicting",
    "State": "pipeline.runtime.state.state",
    "OutputComparison": "pipeline.runtime.format.verdict",
    "TensorSpec": "pipeline.runtime.format.signature",
    "Verification": "pipeline.runtime.format.verdict",
    **dict.fromkeys(("bench", "profile"), "pipeline.measuring.measure"),
    "bundle": "pipeline.deploy.bundling",
    "compile": "pipeline.compiling.single",
    "export": "pipeline.source.exporting",
    "fetch": "pipeline.deploy.fetching",
    "load": "pipeline.loading",
    "rebuild": "pipeline.compiling.rebuilding",
    "tune": "pipeline.tuning.tuner",
    "verify": "pipeline.verification.verifying",
}


def __getattr__(name: str) -> Any:
    if name in left_out.REMEDIES:
        return left_out.placeholder(name)
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
