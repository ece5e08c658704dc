"""onnxruntime, as the judge of results and as the peer in timings."""

from typing import Any

import numpy as np
import onnx

from frontends.loading import reference_graph
from frontends.onnx_runtime import onnxruntime
from pipeline.errors import ArtifactError, ModelError
from pipeline.runtime.artifact import Artifact

_FATAL_ONLY = 4


class ReferenceFailure(ModelError):
    """onnxruntime cannot load the model, or cannot run it on these inputs."""


def stored_reference(artifact: Artifact) -> onnx.ModelProto:
    if artifact.source is None:
        raise ArtifactError(
            "the artifact does not hold its source model.\nUse the one that `compile` wrote."
        )
    source = onnx.ModelProto.FromString(bytes(artifact.source))
    return reference_graph(source, artifact.manifest.options["input_shapes"])


def _session(graph: bytes, options: Any, providers: list[Any]) -> Any:
    options.log_severity_level = _FATAL_ONLY
    try:
        return onnxruntime.InferenceSession(graph, options, providers=providers)
    except Exception as error:  # Its exception classes have no common base.
        raise ReferenceFailure(
            f"onnxruntime cannot load the model: {_first_line(error)}"
        ) from error


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [""])[0]


class Reference:
    """Runs the graph as it is written, so that onnxruntime's own fusions cannot be the fault."""

    name = f"onnxruntime {onnxruntime.__version__}"

    def __init__(self, graph: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = _session(graph.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return [np.asarray(output) for output in self._session.run(None, inputs)]
        except Exception as error:
            raise ReferenceFailure(
                f"onnxruntime cannot run the model: {_first_line(error)}"
            ) from error


def fastest_session(graph: bytes, threads: int, gpu: int | None) -> tuple[Any, str]:
    """A session with all of onnxruntime's optimisations, and the device that it really uses."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    cuda = "CUDAExecutionProvider"
    wanted = gpu is not None and cuda in onnxruntime.get_available_providers()
    session = _session(
        graph, options, [(cuda, {"device_id": gpu})] * wanted + ["CPUExecutionProvider"]
    )
    return session, f"cuda:{gpu}" if cuda in session.get_providers() else "cpu"
