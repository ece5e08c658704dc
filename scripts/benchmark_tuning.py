"""Tune each benchmark model, and time it before and after, for docs/performance.md.

    python scripts/benchmark_tuning.py FOLDER [--budget 180s] [NAME or MODEL.onnx ...]

Each model's records go to the folder, and a model that has some there is only timed. The timing is
that of scripts/benchmark.py, and uses none of the tuner's own figures.
"""

import argparse
import statistics
from pathlib import Path

import onnx
from benchmark_models import BENCHMARKS, exported
from benchmark_race import race

import pipeline
from pipeline.building.records import read_records
from pipeline.cli.commands.tune import tuning_report
from pipeline.scratch import scratch_folder
from pipeline.verification.inputs.sampling import sample_inputs

COLUMNS = ("Model", "Kernels tuned", "Changed", "Rule, ms", "Tuned, ms", "Speed")
# Where a process's memory happens to lie changes its speed by more than tuning does.
LOADS = 5


def measure(name: str, folder: Path, budget: str, threads: int, seconds: float) -> list[str]:
    path = exported(name) if name in BENCHMARKS else Path(name)
    if not (records := folder / f"{path.stem}.jsonl").exists():
        tuning = pipeline.tune(path, target="cpu", budget=budget, threads=threads, records=records)
        records.with_suffix(".txt").write_text("\n".join(tuning_report(tuning)) + "\n")
    with scratch_folder() as scratch:
        files = {"rule": scratch / "rule.tvmp", "tuned": scratch / "tuned.tvmp"}
        pipeline.compile(path, target="cpu", records=(), verify=False).save(files["rule"])
        tuned = pipeline.compile(path, target="cpu", records=records, threads=threads)
        tuned.save(files["tuned"])
        feeds = next(sample_inputs(onnx.load(path, load_external_data=False), tuned.inputs, 0))
        races = [race(files, feeds, threads, seconds)[0] for _ in range(LOADS)]
    ms = {build: statistics.median(each[build] for each in races) for build in files}
    speeds = sorted(each["rule"] / each["tuned"] for each in races)
    latest = {record.kernel: record for record in read_records(records)}.values()
    return [
        path.stem,
        f"{sum(kernel.origin == 'tuned' for kernel in tuned.kernels)} of {len(tuned.kernels)}",
        str(sum(record.candidate != record.rule for record in latest)),
        *(f"{ms[build]:.2f}" for build in files),
        f"{statistics.median(speeds):.2f} ({speeds[0]:.2f} to {speeds[-1]:.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time CPU builds before and after tuning.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    parser.add_argument("--budget", default="180s")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="for each load of each build")
    given = parser.parse_intermixed_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "| --- " * len(COLUMNS) + "|")
    for name in given.models:
        row = measure(name, given.folder, given.budget, given.threads, given.seconds)
        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
