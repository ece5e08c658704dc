"""Stop at ONNX: export, check and simplify."""

import copy
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import inliner

from frontends.graph.relax_node import require_onnx
from frontends.graph.storage import DATA_FILE, StoredModel, external_tensors, store_model
from frontends.graph.traversal import all_nodes
from frontends.normalize.container import modernize_container, standard_opset
from frontends.normalize.folding import simplify_graph
from frontends.normalize.opset import convert_opset
from frontends.normalize.shapes import forget_derived_sizes
from pipeline.data.files_read import files_read
from pipeline.data.onnx_output import check_onnx_path, with_weights, write_onnx
from pipeline.errors import UsageError
from pipeline.progress import silent
from pipeline.quantizing.describing import warn_of_notes
from pipeline.quantizing.lowering import FIRST_STANDARD_OPSETS, Lowering
from pipeline.quantizing.request import Request
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.verdict import Verification
from pipeline.scratch import scratch_folder
from pipeline.settings import (
    PathLike,
    ProgressSettings,
    QuantizeSettings,
    SourceSettings,
    keywords_of,
)
from pipeline.source.preparing import check_rewrite, prepare_source
from pipeline.verification.generation.checking import check_export
from pipeline.verification.options import CheckOptions


@dataclass(frozen=True)
class ExportReport:
    """`verification` is against the framework, or for an ONNX source against that."""

    model: onnx.ModelProto
    nodes_before: int
    nodes_after: int
    opset: int
    verification: Verification

    @property
    def data_files(self) -> set[str]:
        entries = (entry for t in external_tensors(self.model) for entry in t.external_data)
        return {entry.value for entry in entries if entry.key == "location"}


@dataclass(frozen=True, kw_only=True)
class ExportSettings(ProgressSettings, QuantizeSettings, SourceSettings):
    precision: str = "fp32"
    output: PathLike | None = None
    simplify: bool = True
    verify: bool = True
    atol: float | None = None
    rtol: float | None = None
    seed: int = 0


@keywords_of(ExportSettings)
def export(source: Any, **keywords: Any) -> onnx.ModelProto:
    """Export a model as simplified ONNX, and check it against the source. `output` also writes it.

    Raises `VerificationError` if the outputs differ. docs/api.md describes each option.
    """
    return export_and_report(source, ExportSettings(**keywords)).model


def export_and_report(source: Any, settings: ExportSettings) -> ExportReport:
    progress, output, simplify = settings.progress or silent, settings.output, settings.simplify
    check, request = None, _quantizing(settings)
    if settings.verify:
        check = CheckOptions(DeviceChoice(), settings.atol, settings.rtol, settings.seed, 0)
    if output is not None:
        check_onnx_path(Path(output), lambda: files_read(source, vars(settings)))
    with scratch_folder() as folder:
        prepared = prepare_source(source, folder, check, progress, settings)
        graph = prepared.reference
        if settings.task:  # It is simple already, and random inputs would not suit its cache.
            simplify, expected = False, prepared.generation.expected
            if check and expected:
                prepared = dataclasses.replace(
                    prepared, export_check=check_export(graph, expected, check)
                )
            check = None
        require_onnx(graph.model, "export", "Export the model that the module was made from.")
        if settings.opset:  # A custom operator's definition may have raised it.
            graph = graph.with_graph(convert_opset(graph.model, settings.opset))
        if simplify:
            graph = _inlined(graph)
        before = _count_nodes(graph)
        if simplify:
            progress("simplifying")
            model = simplify_graph(graph, settings.constant_folding)
            modernize_container(model)
            graph = store_model(model, folder / "simplified", graph.folder / DATA_FILE)
        verification = Verification("skipped", reason="verification was turned off")
        if check and (simplify or not prepared.export_check):
            verification = check_rewrite(
                prepared, graph, check, "simplifying", "Use --no-simplify."
            )
        verification = prepared.export_check or verification
        if request:
            simplified = prepared.with_graph(graph)
            lowering = Lowering.of(simplified, prepared.examples, None, request, folder, progress)
            lowered = lowering.propose()
            graph = lowered.graph or graph
            verification = dataclasses.replace(verification, quantization=lowered.verdict)
            warn_of_notes(lowered.verdict)
        model = with_weights(graph) if output is None else write_onnx(graph, Path(output))
    opset = standard_opset(model).version
    return ExportReport(model, before, _count_nodes(graph), opset, verification)


def _quantizing(settings: ExportSettings) -> Request | None:
    if (precision := settings.precision) not in ("fp32", "int8", "int4"):
        raise UsageError(
            f'an export has no precision "{precision}".\n'
            "Use fp32, int8 or int4. The others are for `compile`, which knows the target."
        )
    least = FIRST_STANDARD_OPSETS.get(precision, 0)
    if isinstance(settings.opset, int) and settings.opset < least:
        raise UsageError(f"{precision} needs opset {least}.\nRaise --opset, or leave it out.")
    return Request.of(precision, settings.seed, settings)


def _inlined(graph: StoredModel) -> StoredModel:
    model = copy.deepcopy(graph.model)
    forget_derived_sizes(model.graph)
    return graph.with_graph(inliner.inline_local_functions(model) if model.functions else model)


def _count_nodes(graph: StoredModel) -> int:
    return sum(1 for _ in all_nodes(graph.model.graph))
