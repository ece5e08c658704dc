"""`bench` and `profile`: measure an artifact, and write the report if one is asked for."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from frontends.graph.naming import unknown_name
from pipeline.data.input_files import resolve_examples
from pipeline.errors import UsageError
from pipeline.loading import ModelOrPath, artifact_from
from pipeline.measuring.report.content import Content, report_path
from pipeline.measuring.timing.benchmarking import BenchSettings, EngineTiming, time_engines
from pipeline.measuring.timing.generation import time_generation
from pipeline.measuring.timing.profiling import Profile, ProfileSettings, profile_kernels
from pipeline.measuring.timing.settings import TimingSettings
from pipeline.progress import silent
from pipeline.runtime.format.artifact import Artifact
from pipeline.settings import PlannedSizes, keywords_of
from pipeline.verification.entries import entry_with_source
from pipeline.verification.inputs.sampling import sizes_of

Settings = TypeVar("Settings", bound=TimingSettings)


@keywords_of(BenchSettings)
def bench(model: ModelOrPath, **keywords: Any) -> list[EngineTiming]:
    """Time a model and then each reference, by default onnxruntime, for about `seconds` each.

    A model that generates is timed alone, on `new_tokens` after a prompt of `prompt_tokens`.
    """
    settings, artifact = BenchSettings(**keywords), artifact_from(model)
    if artifact.manifest.generation and settings.entry is None:
        return [time_generation(artifact, settings)]
    if settings.prompt_tokens is not None or settings.new_tokens is not None:
        raise UsageError("only a model that generates has tokens to count.\nLeave them out.")
    artifact, settings = _one_entry(artifact, settings)
    page = report_path(settings.report)
    timings = time_engines(artifact, settings)
    if page:
        _write_page(page, artifact, Content(timings=tuple(timings)), settings)
    return timings


@keywords_of(ProfileSettings)
def profile(model: ModelOrPath, **keywords: Any) -> Profile:
    """Find each kernel's median time over about `seconds`. Kernels are in the model's order.

    A CUDA build that no GPU here can run is counted on the emulator instead.
    """
    artifact, settings = _one_entry(artifact_from(model), ProfileSettings(**keywords))
    page = report_path(settings.report)
    result = profile_kernels(artifact, settings)
    if page:
        _write_page(page, artifact, Content(profile=result), settings)
    return result


def _one_entry(artifact: Artifact, settings: Settings) -> tuple[Artifact, Settings]:
    """An entry point is measured with its states passed in and out, as other engines run it."""
    manifest = artifact.manifest
    if not manifest.entries:
        if settings.entry is not None:
            raise UsageError("the model has only one entry point.\nLeave out --entry.")
        return artifact, settings
    name = manifest.entry_names[0] if settings.entry is None else settings.entry
    if name not in manifest.entry_names:
        raise unknown_name("entry point", name, manifest.entry_names)
    point = manifest.entries[position := manifest.entry_names.index(name)]
    if inputs := resolve_examples(point.inputs, settings.inputs, manifest.processing):
        specs, planned = point.manifest.inputs, PlannedSizes.of(point.manifest).sets
        sizes = (planned[0] if planned else {}) | sizes_of(point.inputs, inputs)
        states = {state.name: state for state in manifest.states}
        for state, spec in zip(map(states.__getitem__, point.states), specs, strict=False):
            first = state.initial.array_in(artifact.weights) if state.initial else 0
            inputs[spec.name] = np.full(spec.shape_at(sizes), first, spec.dtype)
    return entry_with_source(artifact, position), dataclasses.replace(settings, inputs=inputs)


def _write_page(page: Path, artifact: Artifact, content: Content, settings: TimingSettings) -> None:
    from pipeline.measuring.report.gathering import write_report  # matplotlib is slow to load.

    write_report(page, artifact, content, settings.inputs, settings, settings.progress or silent)
