"""Build several models for several targets, side by side."""

import dataclasses
import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from frontends.graph.storage import StoredModel
from pipeline.building.artifacts import with_source
from pipeline.building.custom_kernels import pack_with_user_code
from pipeline.building.options import options_for_device
from pipeline.building.records import read_records, with_records
from pipeline.compiling.checked_build import built_and_checked
from pipeline.compiling.destinations import artifact_paths
from pipeline.compiling.lowered_build import lowered_and_built
from pipeline.errors import PipelineError, UsageError
from pipeline.progress import Progress, silent
from pipeline.quantizing.describing import warn_of_notes
from pipeline.quantizing.lowering import Lowering, gather_samples
from pipeline.quantizing.request import Request
from pipeline.quantizing.samples.store import Samples
from pipeline.runtime.format.artifact import Artifact, write_artifact
from pipeline.runtime.format.verdict import Verification
from pipeline.runtime.host import default_threads
from pipeline.scratch import scratch_folder
from pipeline.settings import (
    MIXED_PRECISIONS,
    BuildSettings,
    CheckSettings,
    OptimizeFor,
    PathLike,
    ProgressSettings,
    QuantizeSettings,
    SourceSettings,
    keywords_of,
    values_of,
)
from pipeline.source.planned_sizes import check_optimize_for, with_planned_sizes
from pipeline.source.portable import PortableModel, data_file, unpack_user_code
from pipeline.source.preparing import prepare_source
from pipeline.target_names import describe_target
from pipeline.verification.concluding import warn_unless_shown
from pipeline.verification.options import CheckOptions
from pipeline.wording import counted
from pipeline.workers.jobs.choosing import open_executor
from pipeline.workers.jobs.executor import JobExecutor, Needs
from targets.options import BuildOptions


@dataclass(frozen=True)
class BuildOutcome:
    """One model's build for one target. It has either an `artifact` or an `error`."""

    source: str
    target: str
    artifact: Path | None = None
    verification: Verification | None = None
    error: PipelineError | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class _Export:
    """`source` is the graph that the artifacts keep, unless they are quantized."""

    model: PortableModel
    data: Path
    source: bytes
    samples: Samples | None


@dataclass(frozen=True, kw_only=True)
class BatchSettings(
    ProgressSettings, CheckSettings, QuantizeSettings, BuildSettings, SourceSettings
):
    targets: Sequence[str] = ("auto",)
    output: PathLike | None = None
    ray: str | None = None
    jobs: int | None = None
    verify: bool = True
    source: bool = True


@keywords_of(BatchSettings)
def compile_many(sources: Sequence[PathLike], **keywords: Any) -> list[BuildOutcome]:
    """Compile each saved model for each target, and write the artifacts to the folder `output`.

    A build that fails does not stop the others: its outcome has the error.
    """
    settings, names = BatchSettings(**keywords), _source_names(sources)
    progress, jobs, ray = settings.progress or silent, settings.jobs, settings.ray
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise UsageError(f"{jobs!r} is not a number of jobs.\nUse 1 or more.")
    checking = CheckOptions.of(settings)
    check, builds = checking if settings.verify else None, _builds_by_target(settings)
    check_optimize_for(settings.optimize_for)
    request = Request.of(settings.precision, settings.seed, settings)
    request = request or Request.for_decoder(settings)
    paths = artifact_paths(names, [*builds], settings.output)

    with ExitStack() as stack:
        scratch, width = stack.enter_context(scratch_folder()), jobs or default_threads()
        here = stack.enter_context(open_executor(None, width, progress))
        builder = here if ray is None else stack.enter_context(open_executor(ray, width, progress))
        request = request and request.repeatable(scratch)
        batch = _Batch(builder, builds, paths, check, request, progress, settings.source)
        packed = pack_with_user_code(values_of(SourceSettings, settings))
        exports = {
            here.submit(
                f"exporting {name}", Needs(here.machines), export_job,
                name, packed, settings.optimize_for, check, request, scratch / str(number),
            ): name
            for number, name in enumerate(names)
        }  # fmt: skip
        progress(f"making {counted(len(paths), 'build')}")
        batch.finish(exports)
    outcomes = [batch.outcomes[pair] for pair in paths]
    for outcome in outcomes:
        if check and outcome.verification:
            warn_unless_shown(outcome.verification, str(outcome.artifact))
        if outcome.verification:
            warn_of_notes(outcome.verification.quantization)
    return outcomes


def _builds_by_target(settings: BatchSettings) -> dict[str, BuildOptions]:
    """Two names for one target make one build."""
    targets, known = settings.targets, read_records(settings.records)
    builds: dict[str, BuildOptions] = {}
    for target in [targets] if isinstance(targets, str) else targets:
        options = options_for_device(target, settings, settings.choice)
        if options.target not in (each.target for each in builds.values()):
            builds[target] = with_records(options, known, settings.threads)
    if not builds:
        raise UsageError("no target was given.\nName at least one, such as cpu.")
    return builds


def _source_names(sources: Sequence[PathLike]) -> list[str]:
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not (isinstance(listed, Sequence) and listed):
        raise UsageError("no models were given.\nGive a list of paths or hub ids.")
    for source in listed:
        if not isinstance(source, str | os.PathLike):
            raise UsageError(
                f"a {type(source).__name__} cannot be built in a batch.\n"
                "Save it with `export` and give the path, or use `compile`."
            )
    return [*dict.fromkeys(os.fspath(source) for source in listed)]


class _Batch:
    """Starts a model's builds as soon as it is exported, and writes each as soon as it is done."""

    def __init__(
        self,
        executor: JobExecutor,
        builds: dict[str, BuildOptions],
        paths: dict[tuple[str, str], Path],
        check: CheckOptions | None,
        request: Request | None,
        progress: Progress,
        keeps_source: bool,
    ) -> None:
        self._executor, self._builds, self._paths = executor, builds, paths
        self._check, self._progress, self._keeps_source = check, progress, keeps_source
        self._request = request and dataclasses.replace(request, calibration=None)
        self._building: dict[Future[Any], tuple[str, str, _Export]] = {}
        self.outcomes: dict[tuple[str, str], BuildOutcome] = {}

    def finish(self, exports: dict[Future[Any], str]) -> None:
        while exports or self._building:
            for future in wait([*exports, *self._building], return_when=FIRST_COMPLETED).done:
                if future in exports:
                    self._start(exports.pop(future), future)
                else:
                    self._write(*self._building.pop(future), future)

    def _start(self, source: str, exported: Future[Any]) -> None:
        data = samples = None
        for target, options in self._builds.items():
            try:
                export, needs = exported.result(), self._needs(options)
            except PipelineError as error:
                self._note(source, target, error=error)
                continue
            data = data or self._executor.share(export.data)
            samples = samples or (export.samples and self._executor.share(export.samples.path))
            lowering = self._request, export.samples, samples
            arguments = export.model, data, options, self._check, *lowering
            future = self._executor.submit(f"building {source}", needs, build_job, *arguments)
            self._building[future] = source, target, export

    def _needs(self, options: BuildOptions) -> Needs:
        """A machine that can also verify the build, if there is one."""
        target, machines = describe_target(options.target), self._executor.machines
        is_emulated = self._check is not None and self._check.choice.kind == "emulator"
        able = tuple(machine for machine in machines if machine.can_run(target))
        if able and self._check and not is_emulated:
            return Needs(able, gpu=target.kind == "cuda")
        if alike := tuple(machine for machine in machines if machine.family == target.machine):
            return Needs(alike)
        return Needs(tuple(machines))  # Any machine can cross-compile.

    def _write(self, source: str, target: str, export: _Export, built: Future[Any]) -> None:
        try:
            (artifact, seconds), path = built.result(), self._paths[source, target]
            original = StoredModel(onnx.ModelProto.FromString(export.source), export.data.parent)
            artifact = with_source(artifact, original) if artifact.source is None else artifact
            write_artifact(artifact if self._keeps_source else artifact.without_source(), path)
            verification = artifact.manifest.verification
            self._note(source, target, artifact=path, verification=verification, seconds=seconds)
        except PipelineError as error:
            self._note(source, target, error=error)
        if not any(source == other for other, *_ in self._building.values()):
            shutil.rmtree(export.data.parent, ignore_errors=True)

    def _note(self, source: str, target: str, **fields: Any) -> None:
        outcome = BuildOutcome(source, self._builds[target].target.label, **fields)
        if mismatch := getattr(outcome.error, "verification", None):
            outcome = dataclasses.replace(outcome, verification=mismatch)
        self.outcomes[source, target] = outcome
        what = "could not build" if outcome.error else "built"
        count = f"{len(self.outcomes)} of {len(self._paths)}"
        self._progress(f"{what} {source} for {outcome.target} ({count})")


def export_job(
    source: str,
    packed_settings: bytes,
    optimize_for: OptimizeFor,
    check: CheckOptions | None,
    request: Request | None,
    folder: Path,
) -> _Export:
    """Runs on the caller's machine, where the model's files and its framework are."""
    folder.mkdir()
    settings = SourceSettings(**unpack_user_code(packed_settings))
    is_for_decoder = request and settings.task and request.precision in MIXED_PRECISIONS
    quantizing, request = (request, None) if is_for_decoder else (None, request)
    prepared = prepare_source(source, folder, check, silent, settings, quantizing=quantizing)
    prepared = with_planned_sizes(prepared, optimize_for)
    graph = prepared.source.model.SerializeToString()
    data = data_file(prepared)
    samples = None
    if request:
        samples = gather_samples(prepared, prepared.examples, request, data.parent, silent)
    return _Export(PortableModel.of(prepared), data, graph, samples)


def build_job(
    model: PortableModel,
    data: Path,
    options: BuildOptions,
    check: CheckOptions | None,
    request: Request | None = None,
    samples: Samples | None = None,
    samples_file: Path | None = None,
) -> tuple[Artifact, float]:
    """The artifact, without its source if the caller has that, and the seconds that it took."""
    start, prepared = time.monotonic(), model.restored(data)
    if request and samples and samples_file:
        with scratch_folder() as folder:
            samples = samples.moved_to(samples_file)
            lowering = Lowering(prepared, options, request, samples, folder, silent)
            artifact = lowered_and_built(prepared, lowering, check, silent)
    else:
        artifact = built_and_checked(prepared, options, check, silent)
    verdict = artifact.manifest.verification.quantization
    artifact = artifact if verdict and verdict.layers else artifact.without_source()
    return artifact, time.monotonic() - start
