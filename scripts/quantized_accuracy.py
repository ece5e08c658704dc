"""Quantize pretrained models with `--precision int8`, and compare them with their float32 builds.

    python scripts/quantized_accuracy.py [--threads 2] [--seconds 4] [--max-error E] [NAME ...]

It needs the `benchmark` extra and Debian's fortunes-min. The test inputs come from other
photographs and sentences than the calibration's: see real_samples.py. A classifier's answers count
if the float model gives them a probability over 0.5. With --seconds 0, nothing is timed.
"""

import argparse
from pathlib import Path

import numpy as np
from benchmark_quantized import built
from benchmark_race import race
from real_samples import sentences, write_crops

import pipeline
from pipeline.scratch import scratch_folder
from targets.link.toolchain import cache_folder

# Each model's repository, and the output that is compared.
MODELS = {
    "resnet-50": ("microsoft/resnet-50", "logits"),
    "distilbert-sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "logits"),
    "minilm-sentences": ("sentence-transformers/all-MiniLM-L6-v2", "sentence_embedding"),
}
CALIBRATION_SAMPLES, TEST_SAMPLES = 112, 420
COLUMNS = (
    "Model", "Layers in int8", "Kept in float32", "Stated error", "Error on the test inputs",
    "Agreement", "Speed over our float32",
)  # fmt: skip


def agreement(found: np.ndarray, right: np.ndarray, output: str) -> str:
    if output != "logits":
        cosines = (found * right).sum(1) / np.prod(np.linalg.norm([found, right], axis=2), 0)
        return f"cosine {cosines.mean():.4f}, at least {cosines.min():.4f}"
    is_sure = 1 / np.exp(right - right.max(1, keepdims=True)).sum(1) > 0.5
    same = (found.argmax(1) == right.argmax(1))[is_sure]
    return f"top-1 {same.mean():.1%} of {len(same)}"


def measure(name: str, folder: Path, arguments: argparse.Namespace) -> list[str]:
    (repository, output), path = MODELS[name], arguments.files / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pipeline.export(repository, output=path)
    if takes_pictures := name == "resnet-50":
        write_crops("calibration", CALIBRATION_SAMPLES, calibration := folder / "photos")
    else:
        calibration = folder / "sentences.txt"
        calibration.write_text("\n".join(sentences("calibration", CALIBRATION_SAMPLES)))
    options = {"precision": "int8", "calibration": calibration, "max_error": arguments.max_error}
    files = {"int8": built(path, f"-int8-{arguments.max_error}", **options), "float32": built(path)}
    ours, floats = (pipeline.load(file, threads=arguments.threads) for file in files.values())
    if takes_pictures:
        crops = write_crops("test", arguments.samples, folder / "test")
        tests = (floats.preprocess(crop) for crop in crops)
        timed = [floats.preprocess(next(calibration.iterdir()))]
    else:
        texts = sentences("test", arguments.samples)
        tests = (floats.preprocess(text=text) for text in texts)
        timed = [floats.preprocess(text=texts[0]), floats.preprocess(text=[*texts[:32]])]
    pairs = [[model.run(feeds)[output][0] for model in (ours, floats)] for feeds in tests]
    found, right = np.array(pairs).transpose(1, 0, 2)
    speeds = []
    for feeds in timed if arguments.seconds else ():
        ms, _ = race(files, feeds, arguments.threads, arguments.seconds)
        shape = "x".join(map(str, next(iter(feeds.values())).shape))
        speeds.append(f"{ms['float32'] / ms['int8']:.2f} at {shape}")
    verdict = ours.verification.quantization
    assert verdict
    return [
        name,
        str(verdict.layers.get("int8", 0)),
        str(len(verdict.kept)),
        *(f"{each.error:.3f}" for each in verdict.outputs if each.name == output),
        f"{np.linalg.norm(found - right) / np.linalg.norm(right):.3f}",
        agreement(found, right, output),
        ", ".join(speeds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what --precision int8 costs and gains.")
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=4, help="for each build")
    parser.add_argument("--samples", type=int, default=TEST_SAMPLES, help="to test on")
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--files", type=Path, default=cache_folder() / "benchmarks" / "pretrained")
    arguments = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "| --- " * len(COLUMNS) + "|")
    for name in arguments.models:
        with scratch_folder() as folder:
            print("| " + " | ".join(measure(name, folder, arguments)) + " |", flush=True)


if __name__ == "__main__":
    main()
