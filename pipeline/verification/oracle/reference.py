"""onnxruntime, as the judge of results and as the peer in timings."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from frontends.custom.definitions import Definitions, TensorExpression, key_of
from frontends.graph.onnx_runtime import onnxruntime, safe_threads
from frontends.graph.relax_node import holds_relax_module, require_onnx
from frontends.graph.storage import DATA_FILE, StoredModel
from frontends.graph.traversal import all_graphs, all_nodes, element_types
from frontends.loading import reference_graph
from pipeline.data.onnx_output import with_weights
from pipeline.errors import ModelError
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.mappings import pieces
from pipeline.scratch import scratch_folder
from pipeline.verification.oracle.exact_integers import without_saturation
from pipeline.verification.oracle.numpy_operators import (
    Arrays,
    InParts,
    Step,
    numpy_step,
    one_node_model,
)
from pipeline.verification.oracle.stock_tvm import StockBuild

_FATAL_ONLY = 4
_MISSING_KERNEL = re.compile(
    r"Could not find an implementation for (\w+)\(|NOT_IMPLEMENTED : .* while running (\w+) node"
)
CUDA_PROVIDER = "CUDAExecutionProvider"


class ReferenceFailure(ModelError):
    """The reference cannot load the model, or cannot run it on these inputs."""


@contextmanager
def stored_reference(artifact: Artifact) -> Iterator[StoredModel]:
    """The graph that the artifact was compiled from.

    Its custom operators are bound already, except for tensor expressions.
    """
    source = onnx.ModelProto.FromString(bytes(artifact.required_source()))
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


@dataclass(frozen=True)
class Standard:
    """What each tensor of a build is held to: the graph's, within this `fraction` of its scale.

    Unless it `is_smooth`, right implementations may part ways at a step or a choice.
    """

    graph: StoredModel
    definitions: Definitions
    fraction: float
    is_smooth: bool


class Reference:
    """Runs the graph as it is written, so that onnxruntime's own fusions cannot be the fault.

    An operator for which onnxruntime has no kernel is left to ONNX's own reference implementation.
    """

    def __init__(
        self,
        graph: StoredModel,
        definitions: Definitions | None = None,
        lacking: set[str] | None = None,
    ) -> None:
        """`lacking` gathers the names of such operators."""
        self._graph, self._lacking = graph, set() if lacking is None else lacking
        used = {key_of(node) for node in all_nodes(graph.model.graph)}
        in_numpy = {
            key: definition
            for key, definition in (definitions or {}).items()
            if isinstance(definition, TensorExpression) and key in used
        }
        for nested in list(all_graphs(graph.model.graph))[1:]:
            if any(key_of(node) in in_numpy for node in nested.node):
                raise ReferenceFailure("a numpy reference cannot be run inside a branch or a loop")
        self._run: Callable[[Arrays], list[np.ndarray]]
        self._stock = (
            StockBuild(graph, ReferenceFailure) if holds_relax_module(graph.model) else None
        )
        if self._stock:
            self._run = self._stock.run
            return
        if in_numpy:
            self._run = self._in_parts(lambda node: numpy_step(in_numpy.get(key_of(node)), node))
            return
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = safe_threads(graph.model)
        # Its arena would keep the largest run's memory, and more for each new size.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        try:
            exact = graph.with_graph(without_saturation(graph.model))
            self._run = partial(run_session, _session(exact, options, ["CPUExecutionProvider"]))
        except ReferenceFailure as failure:
            self._do_without(failure)

    @property
    def name(self) -> str:
        if self._stock:
            return self._stock.name
        others = f" and ONNX's reference for {', '.join(sorted(self._lacking))}"
        return f"onnxruntime {onnxruntime.__version__}{others if self._lacking else ''}"

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        try:
            return self._run(inputs)
        except ReferenceFailure as failure:
            if not isinstance(self._run, partial):
                raise
            self._do_without(failure)  # Some kernels refuse a type only when they run.
        return self._run(inputs)

    def _in_parts(self, step_for: Callable[[onnx.NodeProto], Step | None]) -> InParts:
        def open_part(part: onnx.ModelProto) -> Callable[[Arrays], list[np.ndarray]]:
            return Reference(self._graph.with_graph(part), lacking=self._lacking).run

        return InParts(self._graph.model, step_for, open_part)

    def _do_without(self, failure: ReferenceFailure) -> None:
        """Raises the failure again, unless it tells of a missing kernel."""
        if not (found := _MISSING_KERNEL.search(str(failure))):
            raise failure
        operator, model = found[1] or found[2], self._graph.model
        self._lacking.add(operator)
        types = element_types(model)

        def step_for(node: onnx.NodeProto) -> Step | None:
            if node.op_type != operator:
                return None
            return _onnx_reference(one_node_model(model, node), types, failure)

        # numpy cannot carry bfloat16 to and from onnxruntime.
        is_separable = onnx.TensorProto.BFLOAT16 not in types.values()
        if is_separable and any(node.op_type == operator for node in model.graph.node):
            self._run = self._in_parts(step_for)
        else:
            self._run = _onnx_reference(with_weights(self._graph), types, failure)


def _onnx_reference(
    model: onnx.ModelProto, types: Mapping[str, int], failure: ReferenceFailure
) -> Step:
    from onnx.reference import ReferenceEvaluator  # Slow to load.

    try:
        evaluator = ReferenceEvaluator(model)
    except Exception:  # It lacks the operator too.
        raise failure from None
    kinds = [types.get(value.name) for value in model.graph.output]
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(kind) if kind else None for kind in kinds]

    def run(inputs: Arrays) -> list[np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                results = evaluator.run(None, inputs)
            return [np.asarray(x, dtype) for x, dtype in zip(results, dtypes, strict=True)]
        except Exception as error:
            reason = _first_line(error)
            raise ReferenceFailure(f"ONNX's reference cannot run the model: {reason}") from error

    return run


def run_session(session: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return [np.asarray(output) for output in session.run(None, inputs)]
    except Exception as error:
        raise ReferenceFailure(f"onnxruntime cannot run the model: {_first_line(error)}") from error


def fastest_session(
    graph: StoredModel, threads: int, gpu: int | None, tf32: bool = True, profiled: bool = False
) -> tuple[Any, str]:
    """A session with all of onnxruntime's optimisations, and the device that it really uses."""
    require_onnx(graph.model, "onnxruntime", "Name another reference, such as saved outputs.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_profiling, options.profile_file_prefix = profiled, str(graph.folder / "profile")
    wanted = gpu is not None and CUDA_PROVIDER in onnxruntime.get_available_providers()
    cuda = CUDA_PROVIDER, {"device_id": gpu, "use_tf32": int(tf32)}
    cpu = "CPUExecutionProvider"
    session = _session(graph, options, [cuda, cpu] if wanted else [cpu])
    return session, f"cuda:{gpu}" if CUDA_PROVIDER in session.get_providers() else "cpu"
