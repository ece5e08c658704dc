"""Time every operator beside onnxruntime, at a size from real models and at ten times that.

    python scripts/benchmark_operators.py [--threads 2 | --cpu-time] [--scales 1 10] [PATTERN ...]

A pattern is a regular expression for the names of cases, such as `TopK` or `^Reduce`. Each engine
has a process of its own, and they take turns. The exit status is 1 if a case takes over 1.5 times
onnxruntime's time, or if its result differs.
"""

import argparse
import contextlib
import math
import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from benchmark_engines import SETTLING_SECONDS
from operator_cases import Case, all_cases

import pipeline
from frontends.graph.onnx_runtime import safe_threads
from pipeline.errors import PipelineError
from pipeline.scratch import scratch_folder
from pipeline.workers.pool import Worker

LIMIT = 1.5
ROUNDS = 3
ENGINES = ("ours", "onnxruntime")
# Of the largest value. The tests hold results to far less; this only keeps a wrong one untimed.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Method:
    threads: int
    in_cpu_time: bool
    seconds: float


@dataclass(frozen=True)
class Timing:
    ours: float
    theirs: float
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def cells(self) -> list[str]:
        if self.theirs == math.inf:
            return [f"{self.ours * 1e3:.3f}", "cannot run it", ""]
        ratio = f"{self.ratio:.2f}" if self.agrees else f"{self.ratio:.2f}, and it differs"
        return [f"{self.ours * 1e3:.3f}", f"{self.theirs * 1e3:.3f}", ratio]


def agree(ours: np.ndarray, theirs: np.ndarray, case: Case) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if not case.is_compared:
        return True
    if ours.dtype.kind != "f":  # A quantized value may round to its neighbour.
        return np.allclose(ours, theirs, rtol=0, atol=case.is_quantized)
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * largest, equal_nan=True)


def measure(case: Case, workers: Mapping[str, Worker], folder: Path, method: Method) -> Timing:
    model, feeds = case.model_and_inputs()
    files = {"ours": folder / "model.tvmp", "onnxruntime": folder / "model.onnx"}
    onnx.save(model, files["onnxruntime"])
    pipeline.compile(model, target="cpu", records=(), verify=False).save(files["ours"])

    def on(engine: str, job: str, *arguments: object) -> Any:
        return workers[engine].call(f"running {engine}", f"benchmark_engines:{job}", *arguments)

    if not case.has_peer:
        on("ours", "start_engine", "ours", files["ours"], method.threads, feeds)
        return Timing(on("ours", "mean_time", method.seconds, method.in_cpu_time), math.inf, True)

    def results(engine: str, threads: int) -> Any:
        on(engine, "start_engine", engine, files[engine], threads, feeds)
        return on(engine, "results")

    ours, theirs = results("ours", method.threads), results("onnxruntime", method.threads)
    if (safe := safe_threads(model, method.threads)) != method.threads:
        theirs = results("onnxruntime", safe)
        results("onnxruntime", method.threads)  # This is the engine that is timed.
    agrees = all(agree(a, b, case) for a, b in zip(ours, theirs, strict=True))
    times: dict[str, list[float]] = {engine: [] for engine in ENGINES}
    for _ in range(ROUNDS):
        for engine in ENGINES:
            time.sleep(SETTLING_SECONDS if method.threads > 1 else 0)
            times[engine].append(
                on(engine, "mean_time", method.seconds / ROUNDS, method.in_cpu_time)
            )
    # Other work on the machine only ever adds time.
    return Timing(min(times["ours"]), min(times["onnxruntime"]), agrees)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description="Time every operator beside onnxruntime.")
    parser.add_argument("patterns", nargs="*", default=[""], help="for the names of cases")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a busy machine")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--seconds", type=float, default=0.15, help="for each engine and size")
    given = parser.parse_args(words)
    method = Method(1 if given.cpu_time else given.threads, given.cpu_time, given.seconds)
    rows = [
        sizes
        for sizes in zip(*map(all_cases, given.scales), strict=True)
        if any(re.search(pattern, sizes[0].name) for pattern in given.patterns)
    ]
    if not rows:
        parser.error("no case has such a name")
    headings = [f"{h} at {n}x" for n in given.scales for h in ("Ours, ms,", "Theirs", "Ratio")]
    print("| Case | " + " | ".join(headings) + " |\n" + "| --- " * (1 + len(headings)) + "|")
    ratios, missed = [], []
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        workers = {name: stack.enter_context(contextlib.closing(Worker())) for name in ENGINES}
        for sizes in rows:
            name = sizes[0].name
            try:
                timings = [measure(case, workers, folder, method) for case in sizes]
            except PipelineError as error:
                print(f"| {name} | failed: {str(error).splitlines()[0]} |", flush=True)
                missed.append(name)
                for engine in (each for each in ENGINES if not workers[each].is_alive):
                    workers[engine] = stack.enter_context(contextlib.closing(Worker()))
                continue
            print(
                f"| {name} | " + " | ".join(c for t in timings for c in t.cells()), "|", flush=True
            )
            ratios += [timing.ratio for timing in timings if timing.ratio]
            if not all(timing.agrees and timing.ratio <= LIMIT for timing in timings):
                missed.append(name)
    mean = statistics.geometric_mean(ratios) if ratios else math.nan
    print(f"\nOur time over onnxruntime's has a geometric mean of {mean:.2f}.")
    print(f"{len(missed)} of {len(rows)} cases are over {LIMIT}, or differ: {'; '.join(missed)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
