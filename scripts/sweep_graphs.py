"""Compare many random graphs with onnxruntime, each built once and run at several sizes.

    python -m scripts.sweep_graphs --device emulator:checked --first 1000 --count 500

The log gets a line for each seed. Seeds that it already shows as clean are skipped, so the same
command resumes a sweep, or tries its failures again. `--show SEED` prints a graph.
"""

import argparse
import importlib
import os
import sys
import time
from pathlib import Path

import onnx

from pipeline.errors import PipelineError
from pipeline.progress import Progress
from pipeline.workers.pool import Worker

# Named as text, since the tests have no type annotations.
_GRAPHS = "tests.support.generators.random_graphs"
_QUANTIZED = "tests.support.generators.quantized_networks"
_SECONDS_FOR_A_GRAPH = 600


def check_seed(_progress: Progress, seed: int, device: str, generator: str) -> str:
    """Runs in a worker, which a wrong kernel may crash."""
    target = "cpu" if device == "cpu" else "cuda:sm_75"
    try:
        runs = importlib.import_module(generator).check_random_graph(seed, target, device)
    except (AssertionError, PipelineError) as error:
        return _failure(error)
    return f"clean {runs} runs"


def _failure(error: Exception) -> str:
    notes = [note for note in getattr(error, "__notes__", []) if note.startswith("seed")]
    return " ".join(f"FAILED {type(error).__name__}: {str(error)[:600]} {notes}".split())


def _clean_seeds(log: Path, device: str) -> set[int]:
    lines = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
    return {int(words[1]) for words in lines if words[:1] + words[3:4] == [device, "clean"]}


def sweep(seeds: range, device: str, generator: str, log: Path) -> int:
    """Returns the number of failures."""
    os.environ["TVM_PIPELINE_CACHE_LIMIT"] = "0"  # No graph comes twice.
    remaining = sorted(set(seeds) - _clean_seeds(log, device))
    worker, failures = Worker(), 0
    for seed in remaining:
        worker, start = worker if worker.is_alive else Worker(), time.monotonic()
        try:
            job = "scripts.sweep_graphs:check_seed"
            outcome = worker.call(
                "checking", job, seed, device, generator, timeout=_SECONDS_FOR_A_GRAPH
            )
        except (PipelineError, TimeoutError) as error:
            outcome = _failure(error)
        line = f"{device} {seed} {time.monotonic() - start:.1f}s {outcome}"
        with log.open("a") as file:
            print(line, file=file)
        if not outcome.startswith("clean"):
            failures += 1
            print(line, flush=True)
    worker.close()
    print(f"{len(seeds) - failures} of {len(seeds)} graphs are clean on {device}")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cpu, emulator:checked or cuda")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--log", type=Path, help="sweep.log, or sweep-quantized.log")
    parser.add_argument(
        "--quantized", action="store_true", help="networks that onnxruntime quantized"
    )
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    generator = _QUANTIZED if options.quantized else _GRAPHS
    log = options.log or Path("sweep-quantized.log" if options.quantized else "sweep.log")
    if options.show is not None:
        graph = importlib.import_module(generator).random_graph(options.show)
        return print(onnx.printer.to_text(graph.model))
    seeds = range(options.first, options.first + options.count)
    sys.exit(bool(sweep(seeds, options.device, generator, log)))


if __name__ == "__main__":
    main()
