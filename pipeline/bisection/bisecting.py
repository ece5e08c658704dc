"""Check the stages in order, and search the first that is at fault."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from frontends.custom.definitions import CustomOps, Definitions
from frontends.frameworks import explained, quietly
from frontends.loading import load_source
from frontends.normalize.container import modernize_container
from frontends.normalize.ordering import sort_nodes
from frontends.normalize.shapes import pin_input_shapes
from frontends.storage import StoredModel
from pipeline.bisection.finding import Cause, Finding, Stage
from pipeline.bisection.in_builds import BuildSearch
from pipeline.bisection.in_graphs import find_in_export, find_in_normalisation
from pipeline.bisection.parts import Dissected
from pipeline.bisection.trials import MODEL_FILE, Builder
from pipeline.data.input_files import resolve_examples
from pipeline.defaults import EMULATION_LIMIT_SECONDS
from pipeline.errors import UsageError, VerificationError
from pipeline.inspection.describing import compiled_already
from pipeline.preparing import Prepared, prepare_source
from pipeline.progress import Progress, silent
from pipeline.runtime.artifact import Artifact
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.model import artifact_of
from pipeline.runtime.verdict import Verification
from pipeline.scratch import scratch_folder
from pipeline.verification.checking import (
    CheckOptions,
    Sample,
    check_artifact,
    differences,
    load_definitions,
)
from pipeline.verification.export_check import Original, check_graph
from pipeline.verification.reference import Reference, ReferenceFailure, stored_reference
from pipeline.verification.sampling import Inputs
from pipeline.verification.verifying import numpy_definitions


@dataclass(frozen=True)
class Bisection:
    """`stage` is None if nothing differs. `verification` is the last comparison of the whole model.

    `reproducer` is an ONNX file, with its inputs and right outputs beside it. `commands` run it.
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


def bisect(
    source: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    target: str | None = None,
    opt_level: int | None = None,
    winograd: bool = True,
    example_inputs: Any = None,
    custom_ops: CustomOps | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    seed: int = 0,
    emulation_limit: float = EMULATION_LIMIT_SECONDS,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
    **source_options: Any,
) -> Bisection:
    """Name the stage and the node at which a source, a `Model` or a `.tvmp` file goes wrong.

    The options are those of `compile`; an artifact's own are the default for it. `output` is the
    folder for the reproducer.
    """
    options = CheckOptions(DeviceChoice.parse(device, threads), atol, rtol, seed, emulation_limit)
    artifact = compiled_already(source, source_options)
    folder = None if output is None else Path(output)
    if folder and folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file.\nName a folder for the reproducer.")
    recorded = artifact.manifest.options if artifact else {"opt_level": 3, "winograd": True}
    builder = Builder(
        target or (artifact.manifest.target.name if artifact else "auto"),
        recorded["opt_level"] if opt_level is None else opt_level,
        winograd and bool(recorded["winograd"]),
        device, threads, seed, custom_ops,
    )  # fmt: skip
    search = _Search(builder, options, folder, progress or silent)
    if artifact:
        examples = resolve_examples(artifact.manifest.inputs, example_inputs)
        with stored_reference(artifact) as graph:
            definitions = numpy_definitions(graph, load_definitions(custom_ops))
            return search.in_build(graph, definitions, examples, artifact)
    with scratch_folder() as scratch:
        source_options |= {"example_inputs": example_inputs, "custom_ops": custom_ops}
        return search.from_source(source, scratch, source_options)


@dataclass(frozen=True)
class _Search:
    builder: Builder
    options: CheckOptions
    folder: Path | None
    progress: Progress

    def from_source(self, source: Any, scratch: Path, source_options: dict[str, Any]) -> Bisection:
        def prepared_in(name: str, check: CheckOptions | None) -> Prepared:
            (scratch / name).mkdir()
            return prepare_source(source, scratch / name, check, self.progress, **source_options)

        try:
            prepared, has_failed = prepared_in("checked", self.options), False
        except VerificationError:
            prepared, has_failed = prepared_in("unchecked", None), True
        # First, because the export is compared with the framework after it has been normalised.
        found = self._in_normalisation(prepared, scratch, source_options.get("opset"))
        if not found and has_failed:
            found = self._in_export(prepared)
        return found or self.in_build(prepared.reference, prepared.definitions, prepared.examples)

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
            normalised = Dissected(prepared.reference, prepared.definitions, sample.inputs)
            finding = find_in_normalisation(
                Dissected(written, {}, sample.inputs), normalised, self.options
            )
        return self._result(result, finding, dataclasses.replace(self.builder, opset=opset))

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
        whole = Dissected(prepared.reference, prepared.definitions, sample.inputs)
        return self._result(result, find_in_export(whole, failed, made, self.options), self.builder)

    def in_build(
        self,
        graph: StoredModel,
        definitions: Definitions,
        examples: Inputs | None,
        given: Artifact | None = None,
    ) -> Bisection:
        def check(artifact: Artifact) -> tuple[Verification, Sample | None]:
            samples: list[Sample] = []
            try:
                return check_artifact(
                    artifact, graph, definitions, examples, self.options, self.progress,
                    observe=samples.append,
                ), None  # fmt: skip
            except VerificationError as failure:
                return failure.verification, _first_failed(samples)

        stored = check(given)[0] if given else None
        if stored and stored.status != "failed":
            return Bisection(stored)
        self.progress("building the whole model")
        artifact = artifact_of(self.builder.build(graph))
        result, sample = check(artifact)
        if sample is None:
            note = "A new build of its graph does not fail, so the fault is in this file alone."
            return (
                Bisection(stored, "artifact", cause="fault", notes=(note,))
                if stored
                else Bisection(result)
            )
        device = str(result.device) if self.builder.device == "auto" else self.builder.device
        builder = dataclasses.replace(self.builder, device=device)
        whole = Dissected(graph, definitions, sample.inputs)
        if not whole.steps:
            return self._result(
                result, Finding("import", ("No node computes the outputs.",)), builder
            )
        finding = BuildSearch(whole, sample, builder, self.options, self.progress).find()
        found = self._result(result, finding, builder)
        kernels = tuple(k.name for k in artifact.manifest.kernels if found.node in k.nodes)
        return dataclasses.replace(found, kernels=kernels)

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
