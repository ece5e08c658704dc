"""Check the stages in order, and search the first that is at fault."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from frontends.custom.definitions import Definitions
from frontends.frameworks import explained, quietly
from frontends.graph.entries import read_entries
from frontends.graph.relax_node import require_onnx
from frontends.graph.storage import StoredModel
from frontends.loading import load_source
from frontends.normalize.bfloat16 import widen_bfloat16
from frontends.normalize.container import modernize_container
from frontends.normalize.ordering import sort_nodes
from frontends.normalize.shapes import pin_input_shapes
from pipeline.building.options import (
    build_options,
    check_kept_nodes,
    name_with_chips,
    target_for_device,
    with_recorded,
)
from pipeline.data.input_files import resolve_examples
from pipeline.diagnostics.bisection.finding import Cause, Finding, Stage
from pipeline.diagnostics.bisection.in_builds import BuildSearch
from pipeline.diagnostics.bisection.in_graphs import find_in_export, find_in_normalisation
from pipeline.diagnostics.bisection.in_precision import PrecisionSearch
from pipeline.diagnostics.bisection.trials import MODEL_FILE, Builder
from pipeline.diagnostics.inspection.describing import compiled_already
from pipeline.errors import UsageError, VerificationError
from pipeline.progress import Progress, silent
from pipeline.quantizing.lowering import Lowering
from pipeline.quantizing.request import Request
from pipeline.runtime.format.artifact import Artifact, stateful_refusal
from pipeline.runtime.format.verdict import Verification
from pipeline.runtime.model import artifact_of
from pipeline.scratch import scratch_folder
from pipeline.settings import (
    RECORDED_KEYWORDS,
    BuildSettings,
    CheckSettings,
    PathLike,
    PlannedSizes,
    ProgressSettings,
    QuantizeSettings,
    RunSettings,
    SourceSettings,
    keywords_of,
    values_of,
)
from pipeline.source.export_check import Original, check_graph
from pipeline.source.planned_sizes import planned_sizes
from pipeline.source.preparing import Prepared, prepare_source
from pipeline.verification.checking import check_artifact, load_definitions
from pipeline.verification.concluding import Sample
from pipeline.verification.explaining import differences
from pipeline.verification.inputs.sampling import Inputs
from pipeline.verification.judging.halves import RoundedValues
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.parts import EvaluatedGraph
from pipeline.verification.oracle.reference import Reference, ReferenceFailure, stored_reference
from pipeline.verification.verifying import numpy_definitions
from targets.options import BuildOptions

_FOR_RELAX = "Return inner values from the module, and compile it again to compare them."


@dataclass(frozen=True)
class Bisection:
    """`stage` is None if nothing differs. `verification` is the last comparison of the whole model.

    `reproducer` is an ONNX file, with its inputs and right outputs beside it. `commands` run it.
    `keep_fp32` is a list for `compile`, with which a build of the whole model has passed.
    """

    verification: Verification
    stage: Stage | None = None
    node: str | None = None
    op_type: str | None = None
    cause: Cause | None = None
    kernels: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    reproducer: Path | None = None
    commands: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class BisectSettings(
    ProgressSettings, CheckSettings, QuantizeSettings, BuildSettings, SourceSettings
):
    target: str = "auto"
    output: PathLike | None = None


@keywords_of(BisectSettings, recorded=RECORDED_KEYWORDS)
def bisect(source: Any, **keywords: Any) -> Bisection:
    """Name the stage and the node at which a source, a `Model` or a `.tvmp` file goes wrong.

    The options are those of `compile`; an artifact's own are the default for it. `output` is the
    folder for the reproducer.
    """
    settings = BisectSettings(**with_recorded(None, keywords))
    options = CheckOptions.of(settings)
    artifact = compiled_already(source, settings, allowed=("example_inputs", "custom_ops"))
    folder = None if settings.output is None else Path(settings.output)
    if folder and folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file.\nName a folder for the reproducer.")
    if artifact:
        artifact.require_stateless("bisect")
        settings = BisectSettings(**with_recorded(artifact.manifest, keywords))
    target = target_for_device(settings.target, options.choice)
    built = build_options(target, settings, options.choice.index)
    if len(plans := built.plans()) > 1:  # Each step of the search would build them all.
        built = plans[0]
        target = name_with_chips(built.target.label, built.target_name)
    shared = values_of(BuildSettings, settings) | values_of(RunSettings, settings)
    shared |= {"precision": built.precision, "keep_fp32": built.keep_fp32}
    request = Request.of(settings.precision, settings.seed, settings)
    builder = Builder(target=target, custom_ops=settings.custom_ops, **shared)
    search = _Search(builder, built, options, folder, settings.progress or silent)
    if artifact and request:
        raise UsageError(
            "an artifact's graph is searched as it is, with the layers that it has in integers.\n"
            "Leave out --calibration, --max-error and that --precision, or name the source model."
        )
    if artifact:
        manifest = artifact.manifest
        examples = resolve_examples(manifest.inputs, settings.example_inputs, manifest.processing)
        with stored_reference(artifact) as graph:
            require_onnx(graph.model, "bisect", _FOR_RELAX)
            check_kept_nodes(built, graph.model)
            definitions = numpy_definitions(graph, load_definitions(settings.custom_ops))
            # The examples show the fault, but the artifact was not planned for them.
            sizes = planned_sizes(manifest.inputs, None, settings.optimize_for)
            return search.planned_for(sizes).in_build(graph, definitions, examples, artifact)
    with scratch_folder() as scratch:
        return search.from_source(source, scratch, settings, request)


@dataclass(frozen=True)
class _Checked:
    """`sample` is the first comparison that failed."""

    artifact: Artifact
    result: Verification
    sample: Sample | None


@dataclass(frozen=True)
class _Search:
    builder: Builder
    built: BuildOptions
    options: CheckOptions
    folder: Path | None
    progress: Progress

    def planned_for(self, sizes: PlannedSizes) -> "_Search":
        """The sizes decide which kernels a build gets, so each part must be planned for them."""
        builder = dataclasses.replace(self.builder, optimize_for=sizes)
        return dataclasses.replace(self, builder=builder)

    def from_source(
        self, source: Any, scratch: Path, settings: SourceSettings, request: Request | None
    ) -> Bisection:
        def prepared_in(name: str, check: CheckOptions | None) -> Prepared:
            (scratch / name).mkdir()
            return prepare_source(source, scratch / name, check, self.progress, settings)

        try:
            prepared, has_failed = prepared_in("checked", self.options), False
        except VerificationError:
            prepared, has_failed = prepared_in("unchecked", None), True
        require_onnx(prepared.reference.model, "bisect", _FOR_RELAX)
        if read_entries(prepared.reference.model):
            raise stateful_refusal("bisect")
        check_kept_nodes(self.built, prepared.reference.model)
        sizes = planned_sizes(prepared.inputs, prepared.examples, self.builder.optimize_for)
        search = self.planned_for(sizes)
        # First, because the export is compared with the framework after it has been normalised.
        found = search._in_normalisation(prepared, scratch, settings.opset)
        if not found and has_failed:
            found = search._in_export(prepared)
        if not found and request:
            prepared, search = search._lowered(prepared, request, scratch)
        return found or search.in_build(prepared.reference, prepared.definitions, prepared.examples)

    def _lowered(
        self, prepared: Prepared, request: Request, scratch: Path
    ) -> tuple[Prepared, "_Search"]:
        """The graph and the precision that `compile` would build first."""
        lowered = Lowering.of(
            prepared, prepared.examples, self.built, request, scratch, self.progress
        ).propose()
        built = lowered.options or self.built
        builder = dataclasses.replace(
            self.builder, precision=built.precision, keep_fp32=built.keep_fp32
        )
        search = dataclasses.replace(self, builder=builder, built=built)
        return prepared.with_graph(lowered.graph), search

    def _compared(
        self, prepared: Prepared, original: Original
    ) -> tuple[Verification, Sample | None]:
        samples: list[Sample] = []
        graph, definitions, examples = prepared.reference, prepared.definitions, prepared.examples
        result = check_graph(graph, definitions, original, examples, self.options, samples.append)
        return result, _first_failed(samples)

    def _in_normalisation(
        self, prepared: Prepared, scratch: Path, opset: int | None
    ) -> Bisection | None:
        self.progress("comparing the graph before and after normalisation")
        written = load_source(prepared.exported.model, scratch / "written")
        # Names, order and declared sizes: none of these changes what a node computes.
        modernize_container(written.model)
        sort_nodes(written.model.graph)
        pin_input_shapes(written.model, prepared.input_shapes)
        widen_bfloat16(written.model)  # No reference runs it otherwise.
        if _computation(written.model) == _computation(prepared.reference.model):
            return None
        try:
            original = Original("the graph as it was written", Reference(written).run)
        except ReferenceFailure:  # Which is why it is normalised.
            return None
        result, sample = self._compared(prepared, original)
        if result.status != "failed":
            return None
        finding = Finding("normalisation", tuple(differences(result)))
        if sample:
            normalised = EvaluatedGraph(prepared.reference, prepared.definitions, sample.inputs)
            finding = find_in_normalisation(
                EvaluatedGraph(written, {}, sample.inputs), normalised, self.options
            )
        builder = dataclasses.replace(self.builder.in_fp32(), opset=opset)
        return self._result(result, finding, builder)

    def _in_export(self, prepared: Prepared) -> Bisection | None:
        if (exported := prepared.exported).run is None:
            return None
        self.progress(f"comparing each tensor with {exported.framework}")
        result, sample = self._compared(prepared, Original(exported.framework, exported.run))
        if result.status != "failed":
            return None
        if sample is None:  # The graph did not run at all.
            return self._result(result, Finding("export", tuple(differences(result))), self.builder)
        made = None
        if exported.trace:
            with explained("cannot trace the model", "--debug shows where it failed."), quietly():
                made = exported.trace({name: x.copy() for name, x in sample.inputs.items()})
        pairs = zip(sample.outputs, sample.expected, strict=True)
        failed = {output.name: array for output, array in pairs if not output.passed}
        whole = EvaluatedGraph(prepared.reference, prepared.definitions, sample.inputs)
        finding = find_in_export(whole, failed, made, self.options)
        return self._result(result, finding, self.builder.in_fp32())

    def in_build(
        self,
        graph: StoredModel,
        definitions: Definitions,
        examples: Inputs | None,
        given: Artifact | None = None,
    ) -> Bisection:
        def check(artifact: Artifact) -> _Checked:
            samples: list[Sample] = []
            try:
                # Even in fp32: an error below this tolerance is not the one being looked for.
                result = check_artifact(
                    artifact, graph, definitions, examples, self.options, self.progress,
                    observe=samples.append, judged_as=self.builder.precision,
                )  # fmt: skip
            except VerificationError as failure:
                result = failure.verification
            return _Checked(artifact, result, _first_failed(samples))

        def built_by(builder: Builder, how: str = "") -> _Checked:
            self.progress(f"building the whole model{how}")
            return check(artifact_of(builder.build(graph)))

        # Another precision is a question about another build.
        own = given and (given.manifest.precision, given.manifest.keep_fp32)
        is_asked = own == (self.builder.precision, self.builder.keep_fp32)
        stored = check(given).result if given and is_asked else None
        if stored and stored.status != "failed":
            return Bisection(stored)
        failed = built_by(self.builder)
        result = failed.result
        if failed.sample is None and result.status == "failed":  # A kernel was caught at it.
            kernels = _named_in(str(result.reason), failed.artifact)
            return Bisection(
                result, "kernel", cause="fault", kernels=kernels, notes=(f"{result.reason}.",)
            )
        if failed.sample is None:
            note = "A new build of its graph does not fail, so the fault is in this file alone."
            return (
                Bisection(stored, "artifact", cause="fault", notes=(note,))
                if stored
                else Bisection(result)
            )
        is_open = self.builder.device == "auto" and result.device != "qemu"
        device = str(result.device) if is_open else self.builder.device
        builder, sample = dataclasses.replace(self.builder, device=device), failed.sample
        if (
            builder.precision != "fp32"
            and (exact := built_by(builder.in_fp32(), " in fp32")).sample
        ):
            builder, failed, sample = builder.in_fp32(), exact, exact.sample
        whole = EvaluatedGraph(graph, definitions, sample.inputs)
        if not whole.steps:
            return self._result(
                result, Finding("import", ("No node computes the outputs.",)), builder
            )
        if builder.precision == "fp32":
            finding = BuildSearch(whole, sample, builder, self.options, self.progress).find()
        else:
            rounded = RoundedValues.of(whole, failed.artifact.manifest)
            search = PrecisionSearch(whole, sample, builder, self.options, self.progress, rounded)
            finding = search.with_remedy(search.find(), lambda *a: built_by(*a).result.passed)
        found = self._result(result, finding, builder)
        kernels = tuple(k.name for k in failed.artifact.manifest.kernels if found.node in k.nodes)
        return dataclasses.replace(found, kernels=kernels, keep_fp32=finding.keep_fp32)

    def _result(self, verification: Verification, finding: Finding, builder: Builder) -> Bisection:
        node = finding.node
        name, op_type = (node.name, node.op_type) if node else (None, None)
        found = Bisection(
            verification, finding.stage, name, op_type, finding.cause, (), finding.notes
        )
        if finding.case is None or self.folder is None:
            return found
        commands = builder.write(finding.case, self.folder)
        return dataclasses.replace(found, reproducer=self.folder / MODEL_FILE, commands=commands)


def _first_failed(samples: list[Sample]) -> Sample | None:
    return next((s for s in samples if not all(output.passed for output in s.outputs)), None)


def _computation(model: onnx.ModelProto) -> list[object]:
    return [*model.opset_import, *model.graph.node, *model.graph.initializer, *model.functions]


def _named_in(reason: str, artifact: Artifact) -> tuple[str, ...]:
    names = (kernel.name for kernel in artifact.manifest.kernels)
    return tuple(name for name in names if re.search(rf"\b{re.escape(name)}(_kernel|\b)", reason))
