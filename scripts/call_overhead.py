"""Measure what one call costs, beside onnxruntime, on a model of one tiny operator.

    python scripts/call_overhead.py

The engines take short turns, so that a change in the machine's load falls on both. The operator is
too small for either to start a thread. Exits with 1 if a call of ours costs more.

    python scripts/call_overhead.py --target cuda

That measures calls on GPU tensors instead, as `gpu_call_overhead.py` describes.
"""

import argparse
import contextlib
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx.parser
from gpu_call_overhead import network

import pipeline
from frontends.graph.onnx_runtime import onnxruntime
from pipeline.workers.pool import Worker
from targets.cuda.emulator.environment import EmulatedGpu, emulator_environment

MODEL = """<ir_version: 10, opset_import: ["": 18]>
    g (float[1,16] x) => (float[1,16] y) { y = Relu(x) }"""
CALLS_IN_A_TURN = 200
PEER = "onnxruntime session.run"


def calls() -> dict[str, Callable[[], object]]:
    graph = onnx.parser.parse_model(MODEL)
    model = pipeline.compile(graph, target="cpu")
    ours = pipeline.InferenceSession(model)
    peer = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    x = np.linspace(-1, 1, 16, dtype=np.float32)[None]
    feeds = {"x": x}
    return {
        PEER: lambda: peer.run(None, feeds),
        "model.run": lambda: model.run(feeds),
        "InferenceSession.run": lambda: ours.run(None, feeds),
        "model(x)": lambda: model(x),
    }


def meets_the_goal_on_cuda(turns: int) -> bool:
    import torch

    if torch.version.cuda:
        sys.exit("PyTorch for CUDA cannot load beside the emulator. Install its CPU build.")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.tvmp") for name in ("plain", "text")]
        for path, is_text in zip(paths, (False, True), strict=True):
            pipeline.compile(network(is_text), target="cuda:t4", verify=False).save(path)
        environment = emulator_environment(EmulatedGpu(architecture=75))
        with contextlib.closing(Worker(environment, blocks_torch=False)) as worker:
            lines, is_met = worker.call("measuring", "gpu_call_overhead:measure", paths, turns)
    print(*lines, sep="\n")
    return bool(is_met)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the cost of a call.")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=500)
    options = parser.parse_args()
    if options.target == "cuda":
        sys.exit(not meets_the_goal_on_cuda(options.turns))
    turns, timed = options.turns, calls()
    microseconds: dict[str, list[float]] = {name: [] for name in timed}
    for _ in range(turns):
        for name, call in timed.items():
            seconds = timeit.timeit(call, number=CALLS_IN_A_TURN)
            microseconds[name].append(seconds / CALLS_IN_A_TURN * 1e6)
    medians = {name: float(np.median(times)) for name, times in microseconds.items()}
    for name, times in microseconds.items():
        print(
            f"{name:24} median {medians[name]:.2f} us, p10 {np.percentile(times, 10):.2f} us, "
            f"{medians[name] / medians[PEER]:.2f} times onnxruntime's cost"
        )
    sys.exit(max(medians.values()) > medians[PEER])


if __name__ == "__main__":
    main()
