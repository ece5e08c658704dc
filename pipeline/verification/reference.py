"""onnxruntime, as the judge of results and as the peer in timings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from frontends.custom.definitions import Definitions, TensorExpression, key_of
from frontends.loading import reference_graph
from frontends.onnx_runtime import onnxruntime
from frontends.storage import DATA_FILE, StoredModel
from frontends.traversal import all_graphs
from pipeline.errors import ArtifactError, ModelError
from pipeline.runtime.artifact import Artifact, pieces
from pipeline.scratch import scratch_folder
from pipeline.verification.numpy_operators import run_in_parts

_FATAL_ONLY = 4
CUDA_PROVIDER = "CUDAExecutionProvider"


class ReferenceFailure(ModelError):
    """The reference cannot load the model, or cannot run it on these inputs."""


@contextmanager
def stored_reference(artifact: Artifact) -> Iterator[StoredModel]:
    """Its custom operators are bound already, but for those that are tensor expressions."""
    if artifact.source is None:
        raise ArtifactError(
            "the artifact does not hold its source model.\nUse the one that `compile` wrote."
        )
    source = onnx.ModelProto.FromString(bytes(artifact.source))
    with scratch_folder() as folder:
        with (folder / DATA_FILE).open("wb") as file:
            file.writelines(pieces(artifact.source_data or memoryview(b"")))
        shapes = artifact.manifest.options["input_shapes"]
        yield StoredModel(reference_graph(source, shapes), folder)


def _session(graph: StoredModel, options: Any, providers: list[Any]) -> Any:
    options.log_severity_level = _FATAL_ONLY
    # From a file, because only then does it find the external data of nested graphs.
    path = graph.folder / "reference.onnx"
    path.write_bytes(graph.model.SerializeToString())
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=providers)
    except Exception as error:  # Its exception classes have no common base.
        raise ReferenceFailure(
            f"onnxruntime cannot load the model: {_first_line(error)}"
        ) from error


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [""])[0]


class Reference:
    """Runs the graph as it is written, so that onnxruntime's own fusions cannot be the fault."""

    name = f"onnxruntime {onnxruntime.__version__}"

    def __init__(self, graph: StoredModel, definitions: Definitions | None = None) -> None:
        self._graph = graph
        self._in_numpy = {
            key: definition
            for key, definition in (definitions or {}).items()
            if isinstance(definition, TensorExpression)
        }
        for nested in list(all_graphs(graph.model.graph))[1:]:
            if any(key_of(node) in self._in_numpy for node in nested.node):
                raise ReferenceFailure("a numpy reference cannot be run inside a branch or a loop")
        if not self._in_numpy:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            self._session = _session(graph, options, ["CPUExecutionProvider"])

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        if self._in_numpy:
            return run_in_parts(
                self._graph.model,
                self._in_numpy,
                inputs,
                lambda part, feeds: Reference(self._graph.with_graph(part)).run(feeds),
            )
        return run_session(self._session, inputs)


def run_session(session: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return [np.asarray(output) for output in session.run(None, inputs)]
    except Exception as error:
        raise ReferenceFailure(f"onnxruntime cannot run the model: {_first_line(error)}") from error


def fastest_session(
    graph: StoredModel, threads: int, gpu: int | None, tf32: bool = True, profiled: bool = False
) -> tuple[Any, str]:
    """A session with all of onnxruntime's optimisations, and the device that it really uses."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_profiling, options.profile_file_prefix = profiled, str(graph.folder / "profile")
    wanted = gpu is not None and CUDA_PROVIDER in onnxruntime.get_available_providers()
    cuda = CUDA_PROVIDER, {"device_id": gpu, "use_tf32": int(tf32)}
    session = _session(graph, options, [cuda] * wanted + ["CPUExecutionProvider"])
    return session, f"cuda:{gpu}" if CUDA_PROVIDER in session.get_providers() else "cpu"
