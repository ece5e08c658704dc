"""`bench` and `profile`: measure an artifact, and write the report if one is asked for."""

from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.loading import ModelOrPath, artifact_from
from pipeline.measuring.report.content import Content, report_path
from pipeline.measuring.timing.benchmarking import BenchSettings, EngineTiming, time_engines
from pipeline.measuring.timing.generation import time_generation
from pipeline.measuring.timing.profiling import Profile, ProfileSettings, profile_kernels
from pipeline.measuring.timing.settings import TimingSettings
from pipeline.progress import silent
from pipeline.runtime.format.artifact import Artifact
from pipeline.settings import keywords_of


@keywords_of(BenchSettings)
def bench(model: ModelOrPath, **keywords: Any) -> list[EngineTiming]:
    """Time a model and then each reference, by default onnxruntime, for about `seconds` each.

    A model that generates is timed alone, on `new_tokens` after a prompt of `prompt_tokens`.
    """
    settings, artifact = BenchSettings(**keywords), artifact_from(model)
    if artifact.manifest.generation:
        return [time_generation(artifact, settings)]
    if settings.prompt_tokens is not None or settings.new_tokens is not None:
        raise UsageError("only a model that generates has tokens to count.\nLeave them out.")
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
    settings, artifact = ProfileSettings(**keywords), artifact_from(model)
    page = report_path(settings.report)
    result = profile_kernels(artifact, settings)
    if page:
        _write_page(page, artifact, Content(profile=result), settings)
    return result


def _write_page(page: Path, artifact: Artifact, content: Content, settings: TimingSettings) -> None:
    from pipeline.measuring.report.gathering import write_report  # matplotlib is slow to load.

    write_report(page, artifact, content, settings.inputs, settings, settings.progress or silent)
