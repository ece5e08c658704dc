"""Time several engines on one model. Each has a process of its own, and they take turns."""

import contextlib
import statistics
import time
from pathlib import Path

import numpy as np
from benchmark_engines import SETTLING_SECONDS, Inputs

from pipeline.workers.pool import Worker

ROUNDS = 12
PEERS = ("onnxruntime", "OpenVINO")


def race(
    files: dict[str, Path], feeds: Inputs, threads: int, seconds: float
) -> tuple[dict[str, float], dict[str, int]]:
    """Each engine's median milliseconds, over the calmer half of the rounds, and peak memory."""
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(contextlib.closing(Worker())) for name in files}
        for name, worker in workers.items():
            worker.call(
                f"loading {name}",
                "benchmark_engines:start_engine",
                name,
                files[name],
                threads,
                feeds,
            )
        rounds, memory = [], {}
        for _ in range(ROUNDS):
            before, times = stolen_ticks(), {}
            for name, worker in workers.items():
                time.sleep(SETTLING_SECONDS)
                job = "benchmark_engines:time_turn"
                times[name], memory[name] = worker.call(f"timing {name}", job, seconds / ROUNDS)
            rounds.append((stolen_ticks() - before, times))
    calm = [times for _, times in sorted(rounds, key=lambda each: each[0])[: ROUNDS // 2]]
    return {
        n: 1e3 * statistics.median(t for times in calm for t in times[n]) for n in files
    }, memory


def stolen_ticks() -> int:
    """The time that a hypervisor has taken from this machine's cores."""
    return int(Path("/proc/stat").read_text().split()[8])


def outputs_of(engine: str, path: Path, feeds: Inputs, threads: int) -> list[np.ndarray]:
    with contextlib.closing(Worker()) as worker:
        worker.call("loading", "benchmark_engines:start_engine", engine, path, threads, feeds)
        return list(worker.call("running", "benchmark_engines:results"))
