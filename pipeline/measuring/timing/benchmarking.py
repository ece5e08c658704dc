"""Time a model beside its references.

Two engines in one process disturb each other's threads, so each has its own. They take turns, so
that a change in the machine's load falls on all.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from frontends.custom.undefined import undefined_nodes
from pipeline.data.input_files import resolve_examples
from pipeline.defaults import BENCH_SECONDS
from pipeline.errors import DeviceError, UsageError
from pipeline.measuring.timing.settings import TimingSettings
from pipeline.progress import Progress, silent
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.artifact import Artifact, write_artifact
from pipeline.runtime.gpus import choose_gpu, query_driver
from pipeline.runtime.host import default_threads
from pipeline.settings import ReferenceSettings
from pipeline.verification.inputs.sampling import Inputs, inputs_to_time
from pipeline.verification.judging.comparison import mean_square_error
from pipeline.verification.oracle.reference import stored_reference
from pipeline.verification.references.choosing import (
    ONNXRUNTIME,
    listed_references,
    loading_options,
    open_reference,
)
from pipeline.verification.references.engine import Engine, EngineSetup
from pipeline.verification.references.in_worker import onnxruntime_engine, our_engine
from pipeline.wording import counted

ROUNDS = 10
# Time for the last engine's threads to stop spinning.
SETTLING_SECONDS = 0.1


@dataclass(frozen=True)
class EngineTiming:
    """Whole calls, from numpy inputs to numpy outputs. An item is one entry of the batch.

    `device` and `threads` are None where the engine chose them itself. `mse` is over all outputs,
    against those of `mse_against`; it is None if their shapes, NaNs or infinities differ.
    """

    name: str
    device: str | None
    threads: int | None
    runs: int
    median_ms: float
    p90_ms: float
    items_per_second: float
    mse: float | None = None
    mse_against: str | None = None
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class BenchSettings(ReferenceSettings, TimingSettings):
    seconds: float = BENCH_SECONDS
    prompt_tokens: int | None = None
    new_tokens: int | None = None


def time_engines(artifact: Artifact, settings: BenchSettings) -> list[EngineTiming]:
    """Times our build first, and then each reference, for about `settings.seconds` each."""
    progress, choice = settings.progress or silent, settings.choice
    inputs, seed = settings.inputs, settings.seed
    gpu_index = gpu_to_time(artifact, choice)
    threads, precision = choice.threads or default_threads(), artifact.manifest.precision
    references = listed_references(settings.reference)
    loading = loading_options(references, settings)

    progress("loading the engines")
    with contextlib.ExitStack() as stack:
        graph, specs = stack.enter_context(stored_reference(artifact)), artifact.manifest.inputs
        given = resolve_examples(specs, inputs, artifact.manifest.processing)
        feeds = given or inputs_to_time(graph.model, artifact.manifest, seed)
        setup = EngineSetup(
            graph, feeds, inputs is not None, threads, gpu_index, loading, precision
        )
        path = graph.folder / "model.tvmp"
        write_artifact(dataclasses.replace(artifact, source=None), path)
        engines = [stack.enter_context(our_engine(path, settings.device, setup))]
        engines += (stack.enter_context(open_reference(each, setup)) for each in references)
        # Only we have code for a tensor expression.
        if not references and not undefined_nodes(graph.model, {}):
            engines.append(stack.enter_context(onnxruntime_engine(ONNXRUNTIME, gpu_index, setup)))
        return _side_by_side(engines, setup, settings.seconds, progress)


def _side_by_side(
    engines: list[Engine], setup: EngineSetup, seconds: float, progress: Progress
) -> list[EngineTiming]:
    saved = [engine for engine in engines if engine.time is None]
    if len(saved) > 1:
        raise UsageError("bench measures errors against one file of outputs.\nGive only one.")
    baseline = next(iter(saved or engines[1:]), None)
    expected = baseline.run(setup.feeds) if baseline else None
    timed = [(engine, engine.time) for engine in engines if engine.time]
    errors = [_mse(e.run(setup.feeds), expected) if expected else None for e, _ in timed]

    progress(f"timing on {counted(setup.threads, 'thread')}")
    times: list[list[float]] = [[] for _ in timed]
    for _ in range(ROUNDS):
        for own, (_, take_turn) in zip(times, timed, strict=True):
            time.sleep(SETTLING_SECONDS)
            own.extend(take_turn(seconds / ROUNDS))
    return [
        _summary(engine, own, setup.feeds, error, baseline)
        for (engine, _), own, error in zip(timed, times, errors, strict=True)
    ]


def _mse(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float | None:
    total = sum(
        mean_square_error(a, b) * max(1, b.size) for a, b in zip(found, expected, strict=True)
    )
    return total / max(1, sum(b.size for b in expected)) if math.isfinite(total) else None


def gpu_to_time(artifact: Artifact, choice: DeviceChoice) -> int | None:
    target = artifact.manifest.target
    choice.check_suits(target.kind)
    if target.kind == "cpu":
        return None
    remedy = "Run bench on a machine with a GPU, or compile with --target cpu."
    if choice.kind == "emulator":
        raise UsageError(f"the emulator says nothing about speed.\n{remedy}")
    driver = query_driver()
    if all(gpu.is_emulated for gpu in driver.gpus):
        problem = driver.problem or "this one is emulated"
        raise DeviceError(f"timing a CUDA build needs a GPU, but {problem}.\n{remedy}")
    return choose_gpu(driver, target, choice.index).index


def _summary(
    engine: Engine, times: list[float], feeds: Inputs, mse: float | None, baseline: Engine | None
) -> EngineTiming:
    first = next(iter(feeds.values()), np.empty(()))
    items = first.shape[0] if first.ndim > 1 else 1
    median, p90 = (float(value) for value in np.percentile(times, [50, 90]))
    return EngineTiming(
        engine.name, engine.device, engine.threads, len(times), median * 1e3, p90 * 1e3,
        items / median, mse, baseline.name if baseline else None, engine.note,
    )  # fmt: skip
