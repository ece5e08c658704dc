"""Ours and onnxruntime, each in a process of its own, where no other's threads disturb it."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frontends.graph.naming import listed
from frontends.graph.onnx_runtime import onnxruntime, safe_threads
from frontends.graph.storage import StoredModel
from pipeline.loading import load
from pipeline.progress import Progress
from pipeline.verification.inputs.sampling import Inputs
from pipeline.verification.oracle.reference import CUDA_PROVIDER, fastest_session, run_session
from pipeline.verification.references.backend_host import repeat_for
from pipeline.verification.references.engine import Engine, EngineSetup
from pipeline.workers.pool import Worker

_INSTALL = "install onnxruntime-gpu in place of onnxruntime"


@contextlib.contextmanager
def _hosted(name: str, setup: EngineSetup, job: str, *arguments: object) -> Iterator[Engine]:
    with contextlib.closing(Worker()) as worker:

        def call(doing: str, job: str, *arguments: object) -> Any:
            return worker.call(f"{doing} {name}", f"{__name__}:{job}", *arguments)

        device, note = call("loading", job, *arguments, setup.threads, setup.feeds)
        run = functools.partial(call, "running", "run_once")
        time = functools.partial(call, "timing", "time_turn")
        yield Engine(name, run, time, device, setup.threads, note)


def our_engine(
    path: Path, device: str, setup: EngineSetup
) -> contextlib.AbstractContextManager[Engine]:
    return _hosted("tvm-pipeline", setup, "start_ours", path, device)


def onnxruntime_engine(
    name: str, gpu: int | None, setup: EngineSetup
) -> contextlib.AbstractContextManager[Engine]:
    tf32 = setup.precision != "fp32"  # It has no mode of 16 bits for a float32 graph.
    return _hosted(name, setup, "start_onnxruntime", setup.graph, gpu, tf32)


def nodes_on_cpu(profile: Path) -> list[str]:
    """The nodes that ran on the CPU, read from a run's profile, onnxruntime's only record of it."""
    events = json.loads(profile.read_bytes())
    on_cpu = (e for e in events if e.get("args", {}).get("provider") == "CPUExecutionProvider")
    return list(dict.fromkeys(event["name"].removesuffix("_kernel_time") for event in on_cpu))


# The rest runs in the workers, each of which holds one engine.
_run: Callable[[Inputs], Sequence[np.ndarray]]
_timed: Callable[[], object]


def start_ours(
    _progress: Progress, path: Path, device: str, threads: int, feeds: Inputs
) -> tuple[str, None]:
    global _run, _timed
    model = load(path, device=device, threads=threads)
    _run, _timed = lambda inputs: [*model.run(inputs).values()], lambda: model.run(feeds)
    return model.device, None


def start_onnxruntime(
    _progress: Progress,
    graph: StoredModel,
    gpu: int | None,
    tf32: bool,
    threads: int,
    feeds: Inputs,
) -> tuple[str, str | None]:
    """Gives the device that it really uses, and says what fell back to the CPU."""
    global _run, _timed
    session, device = fastest_session(graph, threads, gpu, tf32)
    _run, _timed = functools.partial(run_session, session), lambda: session.run(None, feeds)
    if device == "cpu" and (safe := safe_threads(graph.model, threads)) != threads:
        _run = functools.partial(run_session, fastest_session(graph, safe, None)[0])
    if gpu is None:
        return device, None
    if device == "cpu":
        has_cuda = CUDA_PROVIDER in onnxruntime.get_available_providers()
        cause = "its CUDA provider did not start" if has_cuda else _INSTALL
        return device, f"it fell back to the CPU for every node: {cause}"
    profiled, _ = fastest_session(graph, threads, gpu, tf32, profiled=True)
    run_session(profiled, feeds)
    nodes = nodes_on_cpu(Path(profiled.end_profiling()))
    return device, f"it fell back to the CPU for {listed(nodes, len(nodes))}" if nodes else None


def run_once(_progress: Progress, inputs: Inputs) -> Sequence[np.ndarray]:
    return _run(inputs)


def time_turn(_progress: Progress, seconds: float) -> list[float]:
    return repeat_for(_timed, seconds)
