"""Measure whatever the command itself did not, and write the page."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from pipeline.data.input_files import Examples, resolve_examples
from pipeline.defaults import EMULATION_LIMIT_SECONDS
from pipeline.errors import PipelineError, VerificationError
from pipeline.measuring.costs import extents_of, least_bytes
from pipeline.measuring.report.content import Content
from pipeline.measuring.report.page import render_page
from pipeline.measuring.timing.bandwidth import memory_gigabytes_per_second
from pipeline.measuring.timing.benchmarking import BenchSettings, time_engines
from pipeline.measuring.timing.profiling import ProfileSettings, profile_kernels
from pipeline.progress import Progress
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.files import replacing
from pipeline.settings import RunSettings, values_of
from pipeline.verification.checking import check_artifact
from pipeline.verification.concluding import Sample
from pipeline.verification.entries import entry_with_source
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.reference import stored_reference
from pipeline.verification.verifying import numpy_definitions

# For each timing that the command was not asked for.
_SECONDS = 1.0


def write_report(
    path: Path,
    artifact: Artifact,
    content: Content,
    inputs: Examples | None,
    run: RunSettings,
    progress: Progress,
) -> None:
    if artifact.manifest.entries:
        artifact, inputs = entry_with_source(artifact, 0), None
    gaps: dict[str, str] = {}

    @contextlib.contextmanager
    def section(name: str) -> Iterator[None]:
        try:
            yield
        except PipelineError as error:
            gaps[name] = str(error).splitlines()[0]

    if content.verification is None:
        content = dataclasses.replace(content, verification=artifact.manifest.verification)
        with section("verification"):
            options = CheckOptions(run.choice, None, None, run.seed, EMULATION_LIMIT_SECONDS)
            content = _verified(artifact, content, inputs, options, progress)
    shared = values_of(RunSettings, run)
    shared |= {"inputs": inputs, "seconds": _SECONDS, "progress": progress}
    if not content.timings:
        with section("latency"):
            timings = time_engines(artifact, BenchSettings(**shared))
            content = dataclasses.replace(content, timings=tuple(timings))
    # A model that has not run yet may be too large to emulate.
    has_run = content.timings or (content.verification and content.verification.device)
    if content.profile is None and not has_run:
        gaps["kernels"] = "the model did not run here. `profile` counts on the emulator."
    elif content.profile is None:
        with section("kernels"):
            profiled = profile_kernels(artifact, ProfileSettings(**shared))
            content = dataclasses.replace(content, profile=profiled)
    progress("writing the report")
    with section("roofline"):
        content = _with_traffic(artifact, content)
    page = render_page(path.stem, artifact.manifest, dataclasses.replace(content, gaps=gaps))
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _verified(
    artifact: Artifact,
    content: Content,
    inputs: Examples | None,
    options: CheckOptions,
    progress: Progress,
) -> Content:
    samples: list[Sample] = []
    examples = resolve_examples(artifact.manifest.inputs, inputs, artifact.manifest.processing)
    with stored_reference(artifact) as graph:
        try:
            verification = check_artifact(
                artifact, graph, numpy_definitions(graph, {}), examples, options, progress,
                observe=samples.append,
            )  # fmt: skip
        except VerificationError as failure:
            verification = failure.verification
    return dataclasses.replace(content, verification=verification, samples=tuple(samples))


def _with_traffic(artifact: Artifact, content: Content) -> Content:
    if (profiled := content.profile) is None or profiled.ms is None:
        return content
    with stored_reference(artifact) as graph:
        extents = extents_of(graph, profiled.input_shapes)
    moved = {k.name: least_bytes(graph.model.graph, k.nodes, extents) for k in profiled.kernels}
    bandwidth = memory_gigabytes_per_second(profiled.threads) if profiled.threads else None
    return dataclasses.replace(content, kernel_bytes=moved, gigabytes_per_second=bandwidth)
