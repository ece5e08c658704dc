"""Describe a model or an artifact, without building the one or loading the other's code."""

import copy
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from frontends.graph.relax_node import holds_relax_module, node_operators
from frontends.graph.storage import StoredModel, byte_size
from frontends.graph.traversal import all_nodes, all_tensors
from frontends.normalize.container import modernize_container, standard_opset
from pipeline.building.cache import worker_environment
from pipeline.building.custom_kernels import may_import_torch, pack_expressions
from pipeline.building.entries import entry_graphs
from pipeline.building.options import checked_importer
from pipeline.data.onnx_signature import tensor_spec
from pipeline.errors import ModelError, UnsupportedModelError, UsageError
from pipeline.loading import artifact_from
from pipeline.measuring.costs import count_flops
from pipeline.progress import Progress, silent
from pipeline.runtime.format.artifact import Artifact, holds_artifact
from pipeline.runtime.format.manifest import KernelInfo
from pipeline.runtime.format.plans import PlanInfo
from pipeline.runtime.format.signature import TensorSpec
from pipeline.runtime.format.verdict import Verification
from pipeline.runtime.model import Model
from pipeline.scratch import scratch_folder
from pipeline.settings import ProgressSettings, SourceSettings, changed_values, keywords_of
from pipeline.source.preparing import Prepared, prepare_source
from pipeline.verification.oracle.reference import stored_reference
from pipeline.workers.pool import borrowed_worker


@dataclass(frozen=True)
class GraphSummary:
    """`flops` covers convolutions and matrix products, with each dynamic axis as 1.

    It leaves out the nodes in `flops_uncounted`.
    """

    opset: int
    nodes: int
    operators: dict[str, int]
    parameters: int
    parameter_bytes: int
    flops: int
    flops_uncounted: tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    """Where a node runs. One without a kernel was folded, or only renames its input's elements."""

    node: str
    op_type: str | None
    kernel: str | None
    device: str | None
    origin: str | None


@dataclass(frozen=True)
class BuildSummary:
    """`kernels` and `placements` are those of the first of a CUDA build's `plans`."""

    target: str
    options: dict[str, Any]
    versions: dict[str, str]
    library_bytes: int
    weight_bytes: int
    verification: Verification
    kernels: tuple[KernelInfo, ...]
    placements: tuple[Placement, ...]
    plans: tuple[PlanInfo, ...]
    probe_bytes: int | None


@dataclass(frozen=True)
class EntrySummary:
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Inspection:
    """`unsupported` tells all that cannot be compiled. Without ONNX there is no `graph`.

    `minimum_driver` is the oldest NVIDIA driver that runs a CUDA build, such as 525.
    An artifact with `states` has `entries`, and its `inputs` and `outputs` are the first one's.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    graph: GraphSummary | None
    unsupported: str | None = None
    build: BuildSummary | None = None
    minimum_driver: int | None = None
    states: tuple[TensorSpec, ...] = ()
    entries: tuple[EntrySummary, ...] = ()


@dataclass(frozen=True, kw_only=True)
class InspectSettings(ProgressSettings, SourceSettings):
    importer: str = "builtin"


@keywords_of(InspectSettings)
def inspect(source: Any, **keywords: Any) -> Inspection:
    """What is inside a source of any kind, a `Model` or a `.tvmp` file.

    The keywords mean what they do in `compile`. Nothing is built, and no artifact's code is loaded.
    """
    settings = InspectSettings(**keywords)
    progress, importer = settings.progress or silent, checked_importer(settings.importer)
    if artifact := compiled_already(source, settings):
        if importer != InspectSettings.importer:
            raise UsageError("--importer does not apply to an artifact.\nLeave it out.")
        return _of_artifact(artifact)
    with scratch_folder() as folder:
        prepared = prepare_source(source, folder, None, progress, settings, keep_frozen=True)
        return _of_source(prepared, importer, progress)


def names_artifact(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return is_path and (Path(source).suffix == ".tvmp" or holds_artifact(Path(source)))


def compiled_already(
    source: Any, settings: SourceSettings, allowed: Collection[str] = ()
) -> Artifact | None:
    """The artifact, if `source` is one. Of the source settings, only those `allowed` suit it."""
    if not (names_artifact(source) or isinstance(source, Model)):
        return None
    for name, value in changed_values(SourceSettings, settings).items():
        if name not in allowed:
            flag = (f"no_{name}" if value is False else name).replace("_", "-")
            raise UsageError(f"--{flag} does not apply to an artifact.\nLeave it out.")
    return artifact_from(source)


@contextmanager
def graph_of(source: Any, settings: InspectSettings) -> Iterator[StoredModel]:
    """The graph that is, or would be, compiled."""
    if artifact := compiled_already(source, settings):
        with stored_reference(artifact) as graph:
            yield graph
    else:
        with scratch_folder() as folder:
            progress = settings.progress or silent
            prepared = prepare_source(source, folder, None, progress, settings, keep_frozen=True)
            yield prepared.reference


def _of_source(prepared: Prepared, importer: str, progress: Progress) -> Inspection:
    graph, expressions = prepared.reference, pack_expressions(prepared.definitions)
    inputs = tuple(map(tensor_spec, graph.model.graph.input))
    summary, stage = _summary(prepared.source.model, graph, inputs), "checking each operator"
    if prepared.frozen:
        outputs = tuple(map(_declared, graph.model.graph.output))
        return Inspection(inputs, outputs, summary, prepared.frozen)
    progress(stage)
    with borrowed_worker("pipeline.building.job", worker_environment()) as worker:
        arguments = graph.model.SerializeToString(), graph.folder, expressions, prepared.undefined
        try:
            job = "pipeline.building.job:import_only"
            interface = worker.call(stage, job, *arguments, importer)
        except ModelError as refusal:
            inferred = onnx.shape_inference.infer_shapes(graph.model).graph.output
            return Inspection(inputs, tuple(map(_declared, inferred)), summary, str(refusal))
        finally:
            if may_import_torch(expressions):  # Its CUDA libraries would meet later builds.
                worker.close()
    return Inspection(interface.inputs, interface.outputs, summary)


def _declared(value: onnx.ValueInfoProto) -> TensorSpec:
    try:
        return tensor_spec(value)
    except UnsupportedModelError:
        return TensorSpec(value.name, "unknown", ())


def _of_artifact(artifact: Artifact) -> Inspection:
    manifest, summary = artifact.manifest, None
    op_types: dict[str, str] = {}
    if artifact.source is not None:
        with stored_reference(artifact) as graph:
            written = onnx.ModelProto.FromString(bytes(artifact.source))
            first = entry_graphs(graph)[0] if manifest.entries else graph
            specs = manifest.entries[0].manifest.inputs if manifest.entries else manifest.inputs
            summary = _summary(written, first, specs)
        modernize_container(written)
        op_types = node_operators(written)
    probes = [
        artifact.probe_data,
        *(artifact.entry(i).probe_data for i in range(len(manifest.entries))),
    ]
    build = BuildSummary(
        target=manifest.target.name,
        options=manifest.options,
        versions=manifest.versions,
        library_bytes=sum(map(len, artifact.libraries)),
        weight_bytes=len(artifact.weights),
        verification=manifest.verification,
        kernels=manifest.kernels,
        placements=tuple(_placements(op_types, manifest.kernels, manifest.target.kind)),
        plans=manifest.target.plans,
        probe_bytes=sum(len(probe) for probe in probes if probe is not None) or None,
    )
    driver = manifest.target.minimum_driver
    states = tuple(state.spec for state in manifest.states)
    entries = tuple(EntrySummary(e.name, e.inputs, e.outputs) for e in manifest.entries)
    return Inspection(
        manifest.inputs, manifest.outputs, summary, None, build, driver, states, entries
    )


def _placements(
    op_types: dict[str, str], kernels: tuple[KernelInfo, ...], device: str
) -> Iterator[Placement]:
    homes: dict[str, dict[str, KernelInfo]] = {name: {} for name in op_types}
    for kernel in kernels:
        for name in kernel.nodes:
            # A function's nodes are named after the node that calls it.
            callers = (name[:end] for end in range(len(name), 0, -1) if name[end:][:1] in "/")
            owner = next((caller for caller in callers if caller in op_types), name)
            homes.setdefault(owner, {})[kernel.name] = kernel
    for name, own in homes.items():
        if not own:
            yield Placement(name, op_types[name], None, None, None)
        for kernel in own.values():
            yield Placement(name, op_types.get(name), kernel.name, device, kernel.origin)


def _summary(
    written: onnx.ModelProto, graph: StoredModel, inputs: tuple[TensorSpec, ...]
) -> GraphSummary | None:
    """The counts are of the user's own nodes, and not of those that upgrading them added."""
    if holds_relax_module(written):
        return None
    written = copy.deepcopy(written)
    modernize_container(written)
    nodes, tensors = list(all_nodes(written.graph)), list(all_tensors(written))
    operators = Counter(f"{node.domain}::{node.op_type}".removeprefix("::") for node in nodes)
    shapes = {s.name: [1 if isinstance(n, str) else n for n in s.shape] for s in inputs}
    flops, uncounted = count_flops(graph, shapes)
    numeric = [tensor for tensor in tensors if tensor.data_type != onnx.TensorProto.STRING]
    return GraphSummary(
        opset=standard_opset(written).version,
        nodes=len(nodes),
        operators=dict(operators.most_common()),
        parameters=sum(math.prod(tensor.dims) for tensor in numeric),
        parameter_bytes=sum(map(byte_size, numeric)),
        flops=flops,
        flops_uncounted=tuple(uncounted),
    )
