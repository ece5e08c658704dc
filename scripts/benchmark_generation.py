"""Time generation beside llama.cpp, onnxruntime-genai and CTranslate2, for docs/performance.md.

    python scripts/benchmark_generation.py --llama LLAMA_CPP/build/bin [--folder DIR] [--threads 2]

It needs the `benchmark` extra, espeak-ng, and llama-bench and llama-quantize built for this
processor. Each measurement has a process of its own, and the engines take turns. The folder keeps
the peers' models between runs. Ours are built anew, unless --keep-builds is given.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from generation_benchmark.engines import NEW_TOKENS, PROMPT_TOKENS

DECODERS = ("HuggingFaceTB/SmolLM2-135M-Instruct",)
TRANSCRIBERS = ("openai/whisper-tiny", "openai/whisper-base")
NAMES = {
    "ours": "tvm-pipeline",
    "llama": "llama.cpp",
    "genai": "onnxruntime-genai",
    "ctranslate2": "CTranslate2",
}
LLAMA_FORMATS = {"int4": "Q4_0", "int8": "Q8_0"}
ROOT = Path(__file__).parents[1]
Figures = dict[str, Any]


def output_and_peak(command: Sequence[Any]) -> tuple[str, float]:
    """What a program prints, and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*map(str, command)], cwd=ROOT, stdout=subprocess.PIPE, stderr=log, text=True
        )
        assert process.stdout
        output = process.stdout.read()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-3000:]}")
    return output, usage.ru_maxrss * 1024 / 1e6


def measured(*words: Any) -> Figures:
    command = [sys.executable, "-m", "scripts.generation_benchmark.engines", *words]
    output, peak = output_and_peak(command)
    return json.loads(output.splitlines()[-1]) | {"memory": peak}


@dataclass(frozen=True)
class Benchmark:
    folder: Path
    llama: Path | None
    threads: int
    rounds: int
    engines: Sequence[str]
    keep_builds: bool
    build_only: bool

    def made(self, kind: str, model: str, precision: str = "fp32") -> Path:
        path = self.folder / f"{Path(model).name}.{precision}.{kind}"
        if path.exists() and (kind != "ours" or self.keep_builds):
            return path
        print(f"making {path.name}...", file=sys.stderr)
        # So that an interrupted step leaves nothing that a later run would take for a model.
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            command: list[Any] = [sys.executable, "-m", "scripts.generation_benchmark.models"]
            command += [kind, model, precision, new := Path(scratch, "new.tvmp")]
            if kind == "llama":
                assert self.llama
                source = self.made("gguf", model)
                command = [self.llama / "llama-quantize", source, new, LLAMA_FORMATS[precision]]
            output_and_peak(command)
            new.replace(path)
        return path

    def in_turns(self, jobs: dict[str, Callable[[], Figures]]) -> dict[str, Figures]:
        """The median of each figure."""
        runs: dict[str, list[Figures]] = defaultdict(list)
        for _ in range(self.rounds):
            for name, job in jobs.items():
                runs[name].append(job())
        return {
            name: {key: statistics.median_high(run[key] for run in own) for key in own[0]}
            for name, own in runs.items()
        }

    def llama_speed(self, path: Path) -> Figures:
        assert self.llama
        command = [
            self.llama / "llama-bench",
            "-m",
            path,
            "-t",
            self.threads,
            "-r",
            1,
            "-o",
            "json",
        ]
        fresh, peak = output_and_peak([*command, "-p", PROMPT_TOKENS, "-n", NEW_TOKENS])
        deep, _ = output_and_peak([*command, "-p", 0, "-n", NEW_TOKENS, "-d", PROMPT_TOKENS])
        rates = (test["avg_ts"] for test in json.loads(fresh) + json.loads(deep))
        return dict(zip(("prompt", "decoding", "later"), rates, strict=True)) | {"memory": peak}

    def decoder_rows(self, model: str, precision: str) -> list[list[str]]:
        engines = [each for each in ("ours", "llama", "genai") if each in self.engines]
        paths = {name: self.made(name, model, precision) for name in engines}
        reference = self.made("reference", model)
        if self.build_only:
            return []
        jobs: dict[str, Callable[[], Figures]] = {
            name: partial(self.llama_speed, path)
            if name == "llama"
            else partial(measured, "speed", name, path, precision, self.threads)
            for name, path in paths.items()
        }
        found = self.in_turns(jobs | {"memory": partial(measured, "bandwidth", self.threads)})
        bandwidth, rows = found.pop("memory")["bandwidth"], []
        for name, own in found.items():
            quality = ["-", "-"]
            if name != "llama":
                errors = measured(
                    "divergence", name, paths[name], precision, self.threads, reference
                )
                quality = [f"{errors['divergence']:.4f}", f"{errors['agreement']:.1%}"]
            size, rates = weight_bytes(paths[name]), []
            for key in ("decoding", "later", "prompt"):
                best = max((peer[key] for other, peer in found.items() if other != name), default=0)
                ratio = f" ({own[key] / best:.2f}x)" if name == "ours" and best else ""
                rates.append(f"{own[key]:.0f}{ratio}")
            used = f"{size * own['decoding'] / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
            if name == "genai":  # Its file may hold embeddings that no step reads.
                used = "-"
            sizes = [f"{size / 1e6:.0f}", f"{own['memory']:.0f}"]
            rows.append([Path(model).name, precision, NAMES[name], *rates, used, *sizes, *quality])
        return rows

    def transcriber_rows(self, model: str, precision: str) -> list[list[str]]:
        engines = [each for each in ("ours", "ctranslate2") if each in self.engines]
        paths = {n: self.made(n, model, precision if n == "ours" else "fp32") for n in engines}
        sound = self.made("speech", "espeak")
        if self.build_only:
            return []
        found = self.in_turns({
            name: partial(measured, "transcription", name, path, precision, self.threads, sound)
            for name, path in paths.items()
        })  # fmt: skip
        rows = []
        for name, own in found.items():
            seconds = f"{own['seconds']:.3f}"
            if name == "ours" and "ctranslate2" in found:
                seconds += f" ({found['ctranslate2']['seconds'] / own['seconds']:.2f}x)"
            counts = [f"{own['memory']:.0f}", str(len(own["text"].split()))]
            rows.append([Path(model).name, precision, NAMES[name], seconds, *counts])
            print(f"{NAMES[name]}, {model}, {precision}:{own['text']}", file=sys.stderr)
        return rows


def weight_bytes(path: Path) -> int:
    if path.is_dir():
        return (path / "model.onnx.data").stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as artifact:
            return artifact.getinfo("weights.bin").file_size
    return path.stat().st_size


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    header = ["Model", "Precision", "Engine", *header]
    if rows:
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(row)} |")
        print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time generation beside other engines.")
    add = parser.add_argument
    add("--llama", type=Path, help="the folder of llama-bench and llama-quantize")
    add("--folder", type=Path, default=Path("generation-benchmark"), help="keeps the models")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--decoders", nargs="*", default=DECODERS, metavar="ID", help="of Llama's architecture")
    add("--transcribers", nargs="*", default=TRANSCRIBERS, metavar="ID")
    add("--precisions", nargs="+", default=("fp32", "int8", "int4"))
    add("--engines", nargs="+", choices=NAMES, default=[*NAMES])
    add("--keep-builds", action="store_true", help="use our artifacts from an earlier run")
    add("--build-only", action="store_true", help="make the models, and time nothing")
    given = parser.parse_args()
    if "llama" in given.engines and given.decoders and not given.llama:
        parser.error("give --llama, or leave llama out of --engines")
    given.folder.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(
        given.folder.resolve(), given.llama and given.llama.resolve(), given.threads, given.rounds,
        given.engines, given.keep_builds, given.build_only,
    )  # fmt: skip

    def rows(job: Callable[..., list[list[str]]], models: Any, *precisions: str) -> list[list[str]]:
        chosen = [each for each in precisions if each in given.precisions]
        return [row for model in models for each in chosen for row in job(model, each)]

    print_table(
        ["Decoding, tokens/s", "After the prompt", f"A prompt of {PROMPT_TOKENS}", "Bandwidth used",
         "Weights, MB", "Peak memory, MB", "KL divergence", "Same top token"],
        rows(benchmark.decoder_rows, given.decoders, "int4", "int8"),
    )  # fmt: skip
    print_table(
        ["Seconds", "Peak memory, MB", "Words"],
        rows(benchmark.transcriber_rows, given.transcribers, "fp32", "int8"),
    )


if __name__ == "__main__":
    main()
