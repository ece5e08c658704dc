"""Time a model beside onnxruntime.

Two engines in one process disturb each other's threads, so each has its own. They take turns, so
that a change in the machine's load falls on both.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from frontends.custom.undefined import undefined_nodes
from frontends.storage import StoredModel
from pipeline.data.input_files import Examples, resolve_examples
from pipeline.defaults import BENCH_SECONDS
from pipeline.errors import DeviceError, UsageError
from pipeline.loading import ModelOrPath, artifact_from, load
from pipeline.progress import Progress, silent
from pipeline.runtime.artifact import Artifact, write_artifact
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.gpus import choose_gpu, query_driver
from pipeline.runtime.host import default_threads
from pipeline.runtime.model import check_seed
from pipeline.verification.reference import fastest_session, stored_reference
from pipeline.verification.sampling import Inputs, sample_inputs
from pipeline.workers import Worker

ROUNDS = 10
# Time for the last engine's threads to stop spinning.
SETTLING_SECONDS = 0.1


@dataclass(frozen=True)
class EngineTiming:
    """Whole calls, from numpy inputs to numpy outputs. An item is one entry of the batch."""

    name: str
    device: str
    threads: int
    runs: int
    median_ms: float
    p90_ms: float
    items_per_second: float


def bench(
    model: ModelOrPath,
    *,
    inputs: Examples | None = None,
    device: str = "auto",
    threads: int | None = None,
    seconds: float = BENCH_SECONDS,
    seed: int = 0,
    progress: Progress | None = None,
) -> list[EngineTiming]:
    """Ours first, then onnxruntime's on as many threads. Each is timed for about `seconds`."""
    progress = progress or silent
    choice, artifact = DeviceChoice.parse(device, threads), artifact_from(model)
    check_seed(seed)
    if not 0 < seconds < math.inf:
        raise UsageError(f"cannot time for {seconds} seconds.\nGive a positive number.")
    gpu_index = _gpu_to_time(artifact, choice)
    threads = choice.threads or default_threads()

    progress("loading the engines")
    with contextlib.ExitStack() as stack:
        reference, specs = stack.enter_context(stored_reference(artifact)), artifact.manifest.inputs
        feeds = resolve_examples(specs, inputs) or next(sample_inputs(reference.model, specs, seed))
        path = reference.folder / "model.tvmp"
        write_artifact(dataclasses.replace(artifact, source=None), path)
        starts = {
            "tvm-pipeline": ("start_ours", path, device),
            "onnxruntime": ("start_onnxruntime", reference, gpu_index),
        }
        if undefined_nodes(reference.model, {}):  # Only we have code for a tensor expression.
            del starts["onnxruntime"]
        workers = {name: stack.enter_context(contextlib.closing(Worker())) for name in starts}
        devices = {
            name: workers[name].call(
                f"loading {name}", f"{__name__}:{job}", *arguments, threads, feeds
            )
            for name, (job, *arguments) in starts.items()
        }
        progress(f"timing on {threads} thread{'s' * (threads > 1)}")
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(ROUNDS):
            for name, worker in workers.items():
                time.sleep(SETTLING_SECONDS)
                times[name] += worker.call(
                    f"timing {name}", f"{__name__}:time_turn", seconds / ROUNDS
                )

    first = next(iter(feeds.values()), np.empty(()))
    items = first.shape[0] if first.ndim > 1 else 1
    return [_summary(name, devices[name], threads, times[name], items) for name in times]


def _gpu_to_time(artifact: Artifact, choice: DeviceChoice) -> int | None:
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


def _summary(name: str, device: str, threads: int, times: list[float], items: int) -> EngineTiming:
    median, p90 = (float(value) for value in np.percentile(times, [50, 90]))
    return EngineTiming(name, device, threads, len(times), median * 1e3, p90 * 1e3, items / median)


# The rest runs in the workers, each of which holds one engine.
_engine: Callable[[], object]


def start_ours(_progress: Progress, path: Path, device: str, threads: int, feeds: Inputs) -> str:
    global _engine
    model = load(path, device=device, threads=threads)
    _engine = lambda: model.run(feeds)  # noqa: E731
    return model.device


def start_onnxruntime(
    _progress: Progress, graph: StoredModel, gpu: int | None, threads: int, feeds: Inputs
) -> str:
    global _engine
    session, device = fastest_session(graph, threads, gpu)
    _engine = lambda: session.run(None, feeds)  # noqa: E731
    return device


def time_turn(_progress: Progress, seconds: float) -> list[float]:
    _engine()  # Refill the caches after the other engine's turn.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        _engine()
        times.append(time.perf_counter() - start)
    return times
