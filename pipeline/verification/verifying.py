"""Verify an artifact against each of its references."""

from dataclasses import dataclass
from typing import Any

from frontends.custom.definitions import CustomOps, Definitions, TensorExpression, label
from frontends.custom.undefined import undefined_nodes
from frontends.graph.naming import listed
from frontends.graph.relax_node import holds_relax_module, require_onnx
from frontends.graph.storage import StoredModel
from pipeline.data.input_files import Examples, resolve_examples
from pipeline.errors import DeviceError, UsageError, VerificationError
from pipeline.loading import ModelOrPath, artifact_from
from pipeline.progress import silent
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.verdict import Verification
from pipeline.runtime.host import check_host, default_threads
from pipeline.settings import CheckSettings, ProgressSettings, ReferenceSettings, keywords_of
from pipeline.verification.checking import check_artifact, load_definitions
from pipeline.verification.concluding import warn_unless_shown
from pipeline.verification.entries import check_entries, examples_with_states
from pipeline.verification.generation.checking import (
    GenerationCheck,
    check_against,
    check_generation,
)
from pipeline.verification.host_twin import by_twin, has_same_kernels, needs_twin
from pipeline.verification.inner_values import built_like
from pipeline.verification.inputs.sampling import Inputs, sample_inputs
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.reference import stored_reference
from pipeline.verification.plans import check_plans
from pipeline.verification.references.choosing import (
    ONNXRUNTIME,
    is_named,
    listed_references,
    loading_options,
    open_reference,
)
from pipeline.verification.references.engine import Engine, EngineSetup
from pipeline.workers.qemu import needs_qemu

_WORST_FIRST = ("failed", "skipped", "inconclusive", "passed")


@dataclass(frozen=True)
class Verifications(Verification):
    """One result for each reference. Its own fields are those of the worst."""

    references: tuple[Verification, ...] = ()


@dataclass(frozen=True, kw_only=True)
class VerifySettings(ProgressSettings, CheckSettings, ReferenceSettings):
    inputs: Examples | None = None
    custom_ops: CustomOps | None = None


@keywords_of(VerifySettings)
def verify(model: ModelOrPath, **keywords: Any) -> Verification:
    """Compare a model, or a `.tvmp` file, with onnxruntime or with each `reference`.

    A CUDA build runs on the emulator where no GPU can run it, and a build for Arm under qemu-user.
    Raises `VerificationError` if the outputs differ, and warns if nothing was shown. The artifact
    is not changed.
    """
    settings = VerifySettings(**keywords)
    progress, options = settings.progress or silent, CheckOptions.of(settings)
    artifact, references = artifact_from(model), listed_references(settings.reference)
    specs, choice = artifact.manifest.inputs, options.choice
    choice.check_suits(artifact.manifest.target.kind)
    is_by_twin = needs_twin(target := artifact.manifest.target)
    if not (is_by_twin or needs_qemu(target)):
        check_host(target)
    loading = loading_options(references, settings)
    if artifact.manifest.generation and settings.inputs is not None:
        raise UsageError("a model that generates is checked on its own text.\nLeave out --inputs.")
    processing = artifact.manifest.processing
    examples = resolve_examples(specs, settings.inputs, processing)
    definitions = load_definitions(settings.custom_ops)
    with stored_reference(artifact) as graph:
        if artifact.manifest.entries:
            examples = examples_with_states(graph, definitions, examples, processing)
        runnable = (
            _twin_of(artifact, graph, definitions, choice.threads) if is_by_twin else artifact
        )

        def against(used: Definitions, engine: Engine | None) -> Verification:
            def check_entry(
                entry: Artifact, part: StoredModel, given: Inputs | None
            ) -> Verification:
                def check_plan(plan: Artifact, own: CheckOptions) -> Verification:
                    return check_artifact(plan, part, used, given, own, progress, engine)

                return check_plans(entry, options, check_plan)

            result = check_entries(runnable, graph, examples, check_entry)
            return by_twin(result) if is_by_twin else result

        def by_steps(each: Any) -> Verification:
            wanted, recorded = GenerationCheck(), artifact.manifest.verification.divergence
            if not is_named(each, ONNXRUNTIME):
                wanted = check_against(each, loading, graph, recorded, options.seed, progress)
            result = check_generation(runnable, graph, wanted, options, progress)
            return by_twin(result) if is_by_twin else result

        def check(each: Any) -> Verification:
            if artifact.manifest.generation:
                return by_steps(each)
            if is_named(each, ONNXRUNTIME):
                if references:
                    require_onnx(graph.model, ONNXRUNTIME, "Leave it out, to compare with TVM.")
                used = numpy_definitions(graph, definitions)
                return against(used, None)
            artifact.require_stateless("verifying against another reference than onnxruntime")
            progress("loading the reference")
            feeds = examples or next(sample_inputs(graph.model, specs, options.seed))
            threads = choice.threads or default_threads()
            setup = EngineSetup(graph, feeds, examples is not None, threads, choice.index, loading)
            with open_reference(each, setup) as engine:
                return against({}, engine)

        if not references:
            warn_unless_shown(result := check(ONNXRUNTIME))
            return result
        results, failures = [], []
        for each in references:
            try:
                results.append(check(each))
            except VerificationError as failure:
                results.append(failure.verification)
                failures.append(failure)
    worst = min(results, key=lambda result: _WORST_FIRST.index(result.status))
    verifications = Verifications(**vars(worst), references=tuple(results))
    if failures:
        raise VerificationError(str(failures[0]), verifications)
    warn_unless_shown(verifications)
    return verifications


def _twin_of(
    artifact: Artifact, graph: StoredModel, definitions: Definitions, threads: int | None
) -> Artifact:
    manifest = artifact.manifest
    twin = built_like(manifest, graph, definitions, threads)
    if not has_same_kernels(artifact, twin):
        raise DeviceError(
            f"the model was built for {manifest.target.machine}, and a build for this machine has "
            "other kernels.\nVerify it where it is deployed, or `rebuild` it, which verifies too."
        )
    return twin


def numpy_definitions(graph: StoredModel, definitions: Definitions) -> Definitions:
    """The numpy definitions that onnxruntime needs. An artifact's graph holds all other kinds."""
    undefined = {} if holds_relax_module(graph.model) else undefined_nodes(graph.model, {})
    if lacking := [k for k in undefined if not isinstance(definitions.get(k), TensorExpression)]:
        raise UsageError(
            f"verifying needs the numpy reference of {listed(map(label, lacking))}.\n"
            "Give the same --custom-ops (custom_ops=) as when it was compiled."
        )
    return {key: definitions[key] for key in undefined}
