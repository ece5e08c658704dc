"""The jobs that the benchmarks give to their workers: load one engine, run it and time it."""

import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from pipeline.progress import Progress

# Time for the last engine's threads to stop spinning.
SETTLING_SECONDS = 0.06

# As it is installed, it chooses bfloat16 where the processor has it. "OpenVINO" keeps to float32.
DEFAULT_OPENVINO = "OpenVINO's default"

Inputs = dict[str, np.ndarray]

# Each worker holds one engine.
_engine: Callable[[], Any]


def start_engine(_progress: Progress, name: str, path: Path, threads: int, feeds: Inputs) -> None:
    global _engine
    if name == "onnxruntime":
        from frontends.graph.onnx_runtime import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(str(path), options)
        _engine = lambda: session.run(None, feeds)  # noqa: E731
    elif name in ("OpenVINO", DEFAULT_OPENVINO):
        # Importing its converter sends a usage event.
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        if name != DEFAULT_OPENVINO:
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
        _engine = lambda: request.infer(feeds, share_inputs=True)  # noqa: E731
    else:
        model = pipeline.load(path, threads=threads)
        _engine = lambda: model.run(feeds)  # noqa: E731
    _engine()
    # Forget the peak of loading, which is onnxruntime's worst.
    Path("/proc/self/clear_refs").write_text("5")


def time_turn(_progress: Progress, seconds: float) -> tuple[list[float], int]:
    """Seconds for each call, and the process's peak memory."""
    _engine()  # Refill the caches after the other engines' turns.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        _engine()
        times.append(time.perf_counter() - start)
    return times, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def mean_time(_progress: Progress, seconds: float, in_cpu_time: bool) -> float:
    """The seconds of one call, over enough calls that the clock's own cost does not count."""
    clock = time.thread_time if in_cpu_time else time.perf_counter
    start, calls = clock(), 0
    while (elapsed := clock() - start) < seconds:
        for _ in range(batch := calls // 2 + 1):
            _engine()
        calls += batch
    return elapsed / calls


def results(_progress: Progress) -> list[np.ndarray]:
    outputs = _engine()
    return list(outputs.values() if isinstance(outputs, Mapping) else outputs)
