"""Compile one model: export and check it, import and build it, and verify the build."""

import dataclasses
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.building.artifacts import EMITTED_ONNX
from pipeline.building.cache import configured_cache
from pipeline.building.options import options_for_device
from pipeline.building.records import read_records, with_records
from pipeline.compiling.checked_build import built_and_checked
from pipeline.compiling.lowered_build import lowered_and_built
from pipeline.compiling.winograd_fallback import fallback_note
from pipeline.data.files_read import files_read
from pipeline.data.onnx_output import check_onnx_path
from pipeline.loading import executor_for
from pipeline.measuring.report.content import Content, report_path
from pipeline.progress import silent
from pipeline.quantizing.describing import warn_of_notes
from pipeline.quantizing.lowering import Lowering
from pipeline.quantizing.request import Request
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.model import Model
from pipeline.scratch import scratch_folder
from pipeline.settings import (
    BuildSettings,
    CheckSettings,
    PathLike,
    ProgressSettings,
    QuantizeSettings,
    SourceSettings,
    keywords_of,
)
from pipeline.source.planned_sizes import check_optimize_for, with_planned_sizes
from pipeline.source.preparing import prepare_source
from pipeline.verification.concluding import warn_unless_shown
from pipeline.verification.options import CheckOptions


@dataclass(frozen=True, kw_only=True)
class CompileSettings(
    ProgressSettings, CheckSettings, QuantizeSettings, BuildSettings, SourceSettings
):
    target: str = "auto"
    verify: bool = True
    emit: PathLike | None = None
    report: PathLike | None = None


@keywords_of(CompileSettings)
def compile(source: Any, **keywords: Any) -> Model:
    """Compile a PyTorch, TensorFlow or ONNX model, live or saved, and check the result.

    Raises `VerificationError` if the outputs differ. docs/api.md describes each option.
    """
    settings = CompileSettings(**keywords)
    progress, check = settings.progress or silent, CheckOptions.of(settings)
    options = options_for_device(settings.target, settings, check.choice)
    options = with_records(options, read_records(settings.records), settings.threads)
    check_optimize_for(settings.optimize_for)
    request = Request.of(settings.precision, settings.seed, settings)
    page = report_path(settings.report)
    if settings.emit is not None:
        options = dataclasses.replace(options, emit=Path(settings.emit).absolute())
    if options.emit:
        check_onnx_path(options.emit / EMITTED_ONNX, lambda: files_read(source, {}))
    configured_cache()  # A bad setting is reported before the export, which may be long.

    with scratch_folder() as scratch:
        wanted = check if settings.verify else None
        prepared = prepare_source(source, scratch, wanted, progress, settings)
        prepared = with_planned_sizes(prepared, settings.optimize_for)

        def write_page(artifact: Artifact, content: Content) -> None:
            from pipeline.measuring.report.gathering import write_report  # Slow to load.

            assert page
            write_report(page, artifact, content, prepared.examples, settings, progress)

        report = write_page if page else None
        if request:
            lowering = Lowering.of(prepared, prepared.examples, options, request, scratch, progress)
            artifact = lowered_and_built(prepared, lowering, wanted, progress, report)
        else:
            artifact = built_and_checked(prepared, options, wanted, progress, report)
    warn_of_notes(artifact.manifest.verification.quantization)
    if settings.verify:
        warn_unless_shown(artifact.manifest.verification)
    if note := fallback_note(artifact.manifest):
        warnings.warn(note, stacklevel=2)
    return Model(artifact, check.choice, executor_for, settings.seed)
