"""Time CPU builds beside onnxruntime and OpenVINO: the tables in docs/performance.md.

    python scripts/benchmark.py [--threads 2] [--seconds 4] [NAME or MODEL.onnx ...]
    python scripts/benchmark.py --avx2 [...]             (on a processor with AVX-512)
    python scripts/benchmark.py --precision bf16 [...]   (beside OpenVINO as it is installed)
    python scripts/benchmark.py --operators [...]        (see benchmark_operators.py)

It needs the `benchmark` extra. Calls go from numpy inputs to numpy outputs. The exit status is 1
if a model is behind its peer, takes more memory than in onnxruntime, or has too large an error.
"""

import argparse
import math
import os
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_engines import DEFAULT_OPENVINO, Inputs
from benchmark_race import PEERS, outputs_of, race

import pipeline
from pipeline.scratch import scratch_folder

# In bf16, as a multiple of OpenVINO's error.
MOST_ERROR = 1.5


@dataclass(frozen=True)
class Method:
    target: str
    precision: str
    threads: int
    seconds: float
    peers: tuple[str, ...]

    def build(self, source: Any, **options: Any) -> pipeline.Model:
        return pipeline.compile(
            source,
            target=self.target,
            precision=self.precision,
            records=(),
            verify=False,
            **options,
        )


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    speed_up: float
    holds: bool


def relative_error(found: list[np.ndarray], right: list[np.ndarray]) -> float:
    """The largest relative L2 error of a float output. NaN if their shapes follow the rounding."""
    pairs = [(a, b) for a, b in zip(found, right, strict=True) if b.dtype.kind == "f"]
    if any(a.shape != b.shape for a, b in pairs):
        return math.nan
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs)


def _errors(
    model: pipeline.Model, files: dict[str, Path], feeds: Inputs, method: Method
) -> tuple[dict[str, str], bool]:
    if method.precision == "fp32":
        result = pipeline.verify(model, inputs=feeds)
        error = max((o.max_abs_error or 0) / (o.scale or 1) for o in result.outputs)
        return {"Error": f"{error:.0e}"}, result.passed
    right, *found = (
        outputs_of(engine, files[engine], feeds, method.threads)
        for engine in ("onnxruntime", "ours", DEFAULT_OPENVINO)
    )
    ours, theirs = (relative_error(each, right) for each in found)
    cells = {"Error": f"{ours:.1e}", "OpenVINO's error": f"{theirs:.1e}"}
    return cells, not ours > MOST_ERROR * theirs


def measure(name: str, folder: Path, method: Method) -> Row:
    import onnx
    from benchmark_models import BENCHMARKS, exported

    from pipeline.verification.inputs.sampling import sample_inputs

    path = exported(name) if name in BENCHMARKS else Path(name)
    files = {"ours": folder / "static.tvmp", **dict.fromkeys(method.peers, path)}
    start = time.perf_counter()
    model = method.build(path)
    build_seconds = time.perf_counter() - start
    model.save(files["ours"])
    if name in BENCHMARKS and (shapes := BENCHMARKS[name].dynamic):
        files["dynamic"] = folder / "dynamic.tvmp"
        method.build(BENCHMARKS[name].source(), input_shapes=shapes).save(files["dynamic"])
    feeds = next(sample_inputs(onnx.load(path, load_external_data=False), model.inputs, seed=0))
    errors, is_close = _errors(model, files, feeds, method)
    ms, memory = race(files, feeds, method.threads, method.seconds)
    rivals = PEERS if method.precision == "fp32" else (DEFAULT_OPENVINO,)
    speed_up = min(ms[peer] for peer in rivals) / ms["ours"]
    cells = {
        "Model": Path(name).name,
        "Ours, ms": f"{ms['ours']:.2f}",
        **{f"{peer}, ms": f"{ms[peer]:.2f}" for peer in method.peers},
        "Speed-up": f"{speed_up:.2f}",
        "Dynamic over static time": f"{ms['dynamic'] / ms['ours']:.2f}" if "dynamic" in ms else "",
        "Memory over onnxruntime's": f"{memory['ours'] / memory['onnxruntime']:.2f}",
        **errors,
        "Build, s": f"{build_seconds:.0f}",
    }
    is_small = memory["ours"] <= memory["onnxruntime"]
    return Row(cells, speed_up, speed_up >= 1 and is_small and is_close)


def _method(parser: argparse.ArgumentParser, given: argparse.Namespace) -> Method:
    from pipeline.runtime.host import cpu_features
    from targets.cpu.spec import BF16_FEATURE, local_cpu, with_fast_bf16

    features = cpu_features()
    if given.precision == "bf16":
        if given.avx2 or not with_fast_bf16(local_cpu(features), features).has_precision("bf16"):
            parser.error("bf16 needs AMD's Zen 4 or later, without --avx2; elsewhere it is fp32")
        return Method("cpu", "bf16", given.threads, given.seconds, (PEERS[0], DEFAULT_OPENVINO))
    if given.avx2:  # onnxruntime has no such switch, and keeps its AVX-512.
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
        return Method("cpu:x86-64-v3", "fp32", given.threads, given.seconds, PEERS)
    peers = (*PEERS, DEFAULT_OPENVINO) if BF16_FEATURE in features else PEERS
    return Method("cpu", "fp32", given.threads, given.seconds, peers)


def main() -> int:
    if sys.argv[1:2] == ["--operators"]:
        import benchmark_operators

        return benchmark_operators.main(sys.argv[2:])

    from benchmark_models import BENCHMARKS

    parser = argparse.ArgumentParser(description="Time CPU builds beside two peers.")
    parser.add_argument("models", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=4, help="for each engine")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--avx2", action="store_true", help="hold our build and OpenVINO to AVX2")
    arguments = parser.parse_args()
    method = _method(parser, arguments)
    os.environ["TVM_PIPELINE_CACHE_LIMIT"] = "0"  # So that each build is timed.
    rows: list[Row] = []
    for name in arguments.models:
        with scratch_folder() as folder:
            rows.append(row := measure(name, folder, method))
        if len(rows) == 1:
            print("| " + " | ".join(row.cells) + " |\n" + "| --- " * len(row.cells) + "|")
        print("| " + " | ".join(row.cells.values()) + " |", flush=True)
    mean = statistics.geometric_mean(row.speed_up for row in rows)
    missed = [row.cells["Model"] for row in rows if not row.holds]
    print(f"\nThe speed-up has a geometric mean of {mean:.2f}.")
    print(f"Behind in speed, memory or error: {', '.join(missed) or 'none'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
