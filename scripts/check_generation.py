"""Compare greedy tokens with transformers' in float32, and measure what each build takes.

    python -m scripts.check_generation [MODEL ...] [--sound FILE] [--keep FOLDER]

A model is a hub id, or a kind of tiny random model from tests/support/decoders.py. Whisper needs a
sound of up to 30 seconds, or else espeak-ng. benchmark_generation.py compares quantized builds.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers

import pipeline
from pipeline.runtime.processing.sound_files import sound_blocks
from tests.support.decoders import tiny_model

MODELS = (
    "qwen2", "qwen3", "gemma2", "gemma3_text", "phi", "phi3", "mistral",
    "distilbert/distilgpt2", "google/flan-t5-small", "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct",
)  # fmt: skip
PROMPT = "Write a long story about a lighthouse keeper who finds a message in a bottle."
TOKENS, RATE = 100, 16000


def built(name: str, path: Path) -> list[str]:
    """By the command, with no cache. The memory is the peak of the sum over all its processes."""
    command = [sys.executable, "-m", "pipeline", "compile", name, "--task", "generate"]
    command += ["--target", "cpu", "-o", str(path)]
    start, peak, seconds = time.monotonic(), 0, dict[int, float]()
    environment = os.environ | {"TVM_PIPELINE_CACHE_LIMIT": "0"}
    process = psutil.Popen(command, env=environment, stdout=sys.stderr)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
            seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
        time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{name} did not build")
    return [f"{time.monotonic() - start:.0f}", f"{sum(seconds.values()):.0f}", f"{peak / 1e9:.1f}"]


def same_tokens(ours: pipeline.Model, model: Any, prompt: list[int]) -> bool:
    lengths: dict[str, Any] = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    expected = output[0, -TOKENS:].tolist()
    return list(ours.generate(prompt, temperature=0, **lengths).tokens) == expected


def same_text(ours: pipeline.Model, name: str, sound: Path) -> bool:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    samples = np.concatenate([*sound_blocks(sound, RATE)])
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    expected = processor.batch_decode(model.generate(features), skip_special_tokens=True)[0]
    print(expected, file=sys.stderr)
    return bool(expected.strip()) and ours.generate(sound).text.strip() == expected.strip()


def check(name: str, folder: Path, sound: Path | None) -> tuple[bool, list[str]]:
    if "/" not in name:
        model = tiny_model(name)
        ours = pipeline.compile(model, task="generate", target="cpu")
        return same_tokens(ours, model, [*range(3, 16)]), ["-"] * 3
    costs = built(name, path := folder / f"{Path(name).name}.fp32.tvmp")
    config, ours = transformers.AutoConfig.from_pretrained(name), pipeline.load(path)
    if hasattr(config, "num_mel_bins"):
        if sound is None:
            subprocess.run(["espeak-ng", "-w", sound := folder / "speech.wav", PROMPT], check=True)
        return same_text(ours, name, sound), costs
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
    return same_tokens(ours, model, prompt), costs


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare greedy tokens with transformers'.")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--sound", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the artifacts")
    given, results = parser.parse_args(), []
    print("| Model | Same as transformers | Build, s | Its CPU time, s | Its memory, GB |")
    print("| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.models:
            is_same, costs = check(name, given.keep or Path(scratch), given.sound)
            print(f"| {name} | {'yes' if is_same else 'NO'} | {' | '.join(costs)} |", flush=True)
            results.append(is_same)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
