"""`tune`: check the settings, find the hardware, and start the search."""

import dataclasses
import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

from pipeline.building.entries import entry_builds
from pipeline.building.options import check_kept_nodes, options_for_device, target_for_device
from pipeline.building.records import check_writable, read_records, record_paths
from pipeline.defaults import TUNING_SECONDS
from pipeline.errors import UsageError
from pipeline.progress import silent
from pipeline.quantizing.lowering import Lowering
from pipeline.quantizing.request import Request
from pipeline.runtime.model import check_seed
from pipeline.scratch import scratch_folder
from pipeline.settings import (
    BuildSettings,
    ProgressSettings,
    QuantizeSettings,
    RunSettings,
    SourceSettings,
    keywords_of,
)
from pipeline.source.planned_sizes import check_optimize_for, with_planned_sizes
from pipeline.source.preparing import Prepared, prepare_source
from pipeline.tuning.hardware import find_hardware, plan_to_tune
from pipeline.tuning.search import Search
from pipeline.tuning.summary import Tuning, joined_tunings
from pipeline.workers.jobs.choosing import open_executor
from targets.options import BuildOptions

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True, kw_only=True)
class TuneSettings(ProgressSettings, RunSettings, QuantizeSettings, BuildSettings, SourceSettings):
    target: str = "auto"
    budget: float | str = TUNING_SECONDS
    again: bool = False
    ray: str | None = None


@keywords_of(TuneSettings)
def tune(source: Any, **keywords: Any) -> Tuning:
    """Measure other ways to build a model's kernels, and record the fastest for later builds.

    `budget` is in seconds, or text such as "3m". docs/api.md describes each option.
    """
    settings = TuneSettings(**keywords)
    progress, seconds = settings.progress or silent, _seconds(settings.budget)
    choice, seed, ray = settings.choice, settings.seed, settings.ray
    check_seed(seed)
    check_optimize_for(settings.optimize_for)
    request = Request.of(settings.precision, seed, settings)
    if choice.kind == "emulator":
        raise UsageError(
            "the emulator says nothing about speed.\nTune on a GPU, here or with --ray."
        )
    if not (paths := record_paths(settings.records)):
        raise UsageError("there is no file to write records to.\nName one, or leave out `records`.")

    def options_for(name: str) -> BuildOptions:
        options = options_for_device(name, settings, choice)
        if not options.uses_own_kernels:
            raise UsageError(
                f"--opt-level {options.opt_level} has no kernels to tune.\nUse 2 or 3."
            )
        return options

    target = target_for_device(settings.target, choice)
    with open_executor(ray, 1, progress) as executor, scratch_folder() as folder:
        theirs = next((machine.gpu_target for machine in executor.machines if machine.gpus), None)
        if ray and theirs and target in ("auto", "cuda"):
            options = dataclasses.replace(options_for(theirs.label), target=theirs)
        else:
            options = options_for(target)
        options = plan_to_tune(options, choice, executor.machines)
        hardware = find_hardware(
            options.target, choice, executor.machines, is_cluster=ray is not None
        )
        check_writable(paths[0])
        known = [] if settings.again else read_records(paths)
        prepared = prepare_source(source, folder, None, progress, settings)
        prepared = with_planned_sizes(prepared, settings.optimize_for)
        check_kept_nodes(options, prepared.reference.model)
        if request:
            lowering = Lowering.of(prepared, prepared.examples, options, request, folder, progress)
            lowered = lowering.propose()
            prepared, options = prepared.with_graph(lowered.graph), lowered.options or options
        parts, tunings = _entry_points(prepared), []
        for part in parts:
            share = seconds / len(parts)
            search = Search(executor, hardware, part, options, paths[0], share, seed, progress)
            tunings.append(search.run(known))
            known = [] if settings.again else read_records(paths)
        return tunings[0] if len(parts) == 1 else joined_tunings(tunings)


def _entry_points(prepared: Prepared) -> list[Prepared]:
    """Each is tuned as a model of its own, with its states passed in and out."""
    return [
        dataclasses.replace(
            prepared, reference=own.reference, input_shapes={}, sizes=own.sizes, examples=None
        )
        for own in entry_builds(prepared)
    ] or [prepared]


def _seconds(budget: float | str) -> float:
    seconds = math.nan
    if isinstance(budget, Real):
        seconds = float(budget)
    elif found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(s|m|min|h|)\s*", str(budget).lower()):
        seconds = float(found[1]) * _UNITS[found[2]]
    if not 0 < seconds < math.inf:
        raise UsageError(f'"{budget}" is not a budget.\nGive a time, such as 180s, 3m or 1h.')
    return seconds
