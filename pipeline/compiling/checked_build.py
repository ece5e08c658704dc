"""Build a prepared model, verify it, and build it again if Winograd rounded too much."""

import dataclasses
import functools
import platform
from collections.abc import Callable

from frontends.graph.storage import StoredModel
from pipeline.building.artifacts import build_artifact, with_source, with_verification
from pipeline.building.options import check_kept_nodes, with_quantization
from pipeline.compiling.winograd_fallback import Outcome, with_fallback
from pipeline.errors import InternalError, VerificationError
from pipeline.measuring.report.content import Content
from pipeline.progress import Progress
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.verdict import Verification
from pipeline.runtime.gpus import query_driver
from pipeline.source.preparing import Prepared
from pipeline.verification.checking import check_artifact
from pipeline.verification.concluding import Sample
from pipeline.verification.entries import check_entries
from pipeline.verification.generation.checking import check_generation
from pipeline.verification.generation.probes import with_probes
from pipeline.verification.host_twin import by_twin, has_same_kernels, needs_twin
from pipeline.verification.inputs.sampling import Inputs
from pipeline.verification.options import CheckOptions
from pipeline.verification.plans import check_plans
from pipeline.verification.probe_making import needs_probe, with_probe
from targets.cuda.emulator.native_code import build_driver
from targets.cuda.spec import CudaSpec
from targets.link.toolchain import compile_in_background
from targets.options import BuildOptions


def built_and_checked(
    prepared: Prepared,
    options: BuildOptions,
    check: CheckOptions | None,
    progress: Progress,
    report: Callable[[Artifact, Content], None] | None = None,
) -> Artifact:
    """`report` gets the comparison, whether it passed or failed."""
    check_kept_nodes(options, prepared.reference.model)
    if check and isinstance(options.target, CudaSpec) and not query_driver().gpus:
        compile_in_background(build_driver)
    attempt = functools.partial(_attempt, prepared, check, progress, bool(report))
    outcome = with_fallback(attempt, options, prepared.reference.model, progress)
    if report:
        verification = (outcome.failure or outcome.artifact.manifest).verification
        report(outcome.artifact, Content(verification, outcome.samples))
    if outcome.failure:
        raise outcome.failure
    if (yardstick := prepared.generation.yardstick) is None:
        return outcome.artifact
    manifest = with_quantization(outcome.artifact.manifest, yardstick.found)
    return dataclasses.replace(outcome.artifact, manifest=manifest)


def _attempt(
    prepared: Prepared,
    check: CheckOptions | None,
    progress: Progress,
    keeps_samples: bool,
    options: BuildOptions,
) -> Outcome:
    artifact = with_source(build_artifact(prepared, options, progress), prepared.source)
    if not check:
        return Outcome(artifact)
    if not needs_twin(artifact.manifest.target):
        return _checked(artifact, prepared, check, progress, keeps_samples)
    assert isinstance(options.target, CudaSpec)
    here = dataclasses.replace(options.target, host=platform.machine())
    twin = build_artifact(prepared, dataclasses.replace(options, target=here, emit=None), progress)
    if not has_same_kernels(artifact, twin):
        raise InternalError(f"the kernels for {options.target.label} and {here.label} differ.")
    outcome = _checked(with_source(twin, prepared.source), prepared, check, progress, keeps_samples)
    twin = outcome.artifact
    artifact, verification = _with_probes_of(artifact, twin), by_twin(twin.manifest.verification)
    return dataclasses.replace(outcome, artifact=with_verification(artifact, verification))


def _with_probes_of(artifact: Artifact, twin: Artifact) -> Artifact:
    if positions := range(len(artifact.manifest.entries)):
        return artifact.with_entries(
            [_with_probes_of(artifact.entry(i), twin.entry(i)) for i in positions]
        )
    manifest = dataclasses.replace(artifact.manifest, probe=twin.manifest.probe)
    return dataclasses.replace(artifact, manifest=manifest, probe_data=twin.probe_data)


def _checked_by_entry(
    artifact: Artifact,
    prepared: Prepared,
    check: CheckOptions,
    progress: Progress,
    keeps_samples: bool,
) -> Outcome:
    outcomes: list[Outcome] = []

    def check_entry(entry: Artifact, graph: StoredModel, examples: Inputs | None) -> Verification:
        own = dataclasses.replace(prepared, reference=graph, examples=examples)
        outcomes.append(outcome := _checked(entry, own, check, progress, keeps_samples))
        if outcome.failure:
            raise outcome.failure
        return outcome.artifact.manifest.verification

    try:
        verification = check_entries(artifact, prepared.reference, prepared.examples, check_entry)
    except VerificationError as failure:
        return Outcome(artifact, outcomes[-1].samples, failure)
    artifact = artifact.with_entries([outcome.artifact for outcome in outcomes])
    return Outcome(with_verification(artifact, verification), outcomes[0].samples)


def _checked_by_steps(
    artifact: Artifact, prepared: Prepared, check: CheckOptions, progress: Progress
) -> Outcome:
    try:
        found = check_generation(artifact, prepared.reference, prepared.generation, check, progress)
    except VerificationError as failure:
        return Outcome(artifact, failure=failure)
    if found.passed and needs_probe(artifact, found):
        artifact = with_probes(artifact, prepared.reference, check)
    verification = dataclasses.replace(found, export=prepared.export_check)
    return Outcome(with_verification(artifact, verification))


def _checked(
    artifact: Artifact,
    prepared: Prepared,
    check: CheckOptions,
    progress: Progress,
    keeps_samples: bool,
) -> Outcome:
    if artifact.manifest.generation:
        return _checked_by_steps(artifact, prepared, check, progress)
    if artifact.manifest.entries:
        return _checked_by_entry(artifact, prepared, check, progress, keeps_samples)
    samples_by_plan: list[list[Sample]] = []

    def check_plan(plan: Artifact, settings: CheckOptions) -> Verification:
        samples_by_plan.append(samples := [])

        def observe(sample: Sample) -> None:
            if keeps_samples or not any(samples_by_plan):  # The first makes the probe.
                samples.append(sample)

        return check_artifact(
            plan, prepared.reference, prepared.definitions, prepared.examples, settings,
            progress, observe=observe,
        )  # fmt: skip

    try:
        verification = check_plans(artifact, check, check_plan)
    except VerificationError as failure:
        return Outcome(artifact, tuple(samples_by_plan[-1]), failure)
    samples = next(filter(None, samples_by_plan), [])
    if samples and needs_probe(artifact, verification):
        graph, is_random = prepared.reference, prepared.examples is None
        artifact = with_probe(artifact, graph, prepared.definitions, samples[0], is_random, check)
    verification = dataclasses.replace(verification, export=prepared.export_check)
    return Outcome(with_verification(artifact, verification), tuple(samples))
