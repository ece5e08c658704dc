"""Time CPU builds of quantized files beside onnxruntime and OpenVINO, and beside our float32.

    python scripts/benchmark_quantized.py [--threads 2] [--seconds 4] [--build-only] [NAME ...]

It needs the `benchmark` extra and Debian's fortunes-min. All engines run the same file, on a real
picture or real sentences, and take turns as in benchmark.py. onnxruntime's quantizer makes the
files, but for MiniLM's, which is Xenova's. Files and builds are kept in the cache.

Errors are relative L2 errors against onnxruntime on the float file. onnxruntime's own is the lesser
of those with and without its fused kernels, which saturate on processors without VNNI.
"""

import argparse
import functools
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from benchmark_engines import Inputs
from benchmark_race import PEERS, outputs_of, race
from real_samples import Part, sentences, write_crops

import pipeline
from frontends.graph.onnx_file import read_onnx
from frontends.graph.storage import byte_size
from frontends.graph.traversal import all_tensors
from frontends.loading import load_source
from pipeline.data.onnx_signature import tensor_spec
from pipeline.installation import code_digest
from pipeline.runtime.format.processing import Normalization, Processing
from pipeline.runtime.model import artifact_of
from pipeline.runtime.processing.predicting import Preprocessor
from pipeline.scratch import scratch_folder
from pipeline.verification.oracle.reference import Reference
from targets.link.toolchain import cache_folder

# Each model's quantized file is NAME.FORM.onnx.
FORMS = {
    "resnet-18": "qdq", "resnet-50": "qdq", "mobilenet-v2": "qdq", "vit": "qdq",
    "minilm": "dynamic",
}  # fmt: skip
TOKENS = ((1, 8), (1, 128), (8, 128), (32, 128))
IMAGENET = Normalization(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
COLUMNS = (
    "Model", "Ours, ms", "onnxruntime, ms", "OpenVINO, ms", "Speed over the faster",
    "Speed over our float32", "Error", "onnxruntime's error", "Weights over the file's",
)  # fmt: skip


def built(path: Path, label: str = "", **options: Any) -> Path:
    """A CPU build of the file. It is kept until the compiler's code changes."""
    folder = cache_folder() / "benchmarks" / "builds"
    stem = f"{path.stem}{label}-{path.stat().st_size}"
    artifact = folder / f"{stem}-{code_digest()[:12]}.tvmp"
    if not artifact.exists():
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"{stem}-*.tvmp"):
            stale.unlink()
        model = pipeline.compile(path, target="cpu", records=(), **{"verify": False, **options})
        model.save(artifact, source=False)
    return artifact


def pictures(model: Path, part: Part, count: int) -> list[Inputs]:
    specs = [*map(tensor_spec, read_onnx(model).graph.input)]
    preprocessor = Preprocessor(specs, Processing(), IMAGENET)
    with scratch_folder() as folder:
        return [preprocessor.picture(path).inputs for path in write_crops(part, count, folder)]


def tokens(batch: int, length: int) -> Inputs:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    texts = sentences("test", 480)
    rows = (" ".join(texts[15 * row : 15 * (row + 1)]) for row in range(batch))
    ids = np.array([tokenizer.encode(row).ids for row in rows])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def files_of(name: str, folder: Path) -> tuple[Path, Path]:
    """The float file and the quantized one. `name` may end in another form, such as `.qop`."""
    name, _, form = name.partition(".")
    floats, quantized = folder / f"{name}.onnx", folder / f"{name}.{form or FORMS[name]}.onnx"
    if floats.exists() and quantized.exists():
        return floats, quantized
    from benchmark_models import exported
    from pretrained import onnx_file

    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(onnx_file(name) if name == "minilm" else exported(name), floats)
    if name == "minilm":
        shutil.copyfile(onnx_file("minilm-quantized"), quantized)
    else:
        quantize(floats, quantized, form or FORMS[name], only_layers=name == "vit")
    return floats, quantized


def quantize(floats: Path, quantized: Path, form: str, only_layers: bool) -> None:
    """A transformer's other operators do not survive 8 bits."""
    from onnxruntime import quantization

    if form == "dynamic":
        quantization.quantize_dynamic(floats, quantized, ["MatMul"], per_channel=True)
        return
    stream = iter(pictures(floats, "calibration", 14))
    quantization.quantize_static(
        floats, quantized, SimpleNamespace(get_next=functools.partial(next, stream, None)),
        {"qdq": quantization.QuantFormat.QDQ, "qop": quantization.QuantFormat.QOperator}[form],
        ["Conv", "Gemm", "MatMul"] if only_layers else None, per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )  # fmt: skip


def errors(
    files: dict[str, Path], floats: Path, feeds: Inputs, threads: int
) -> tuple[float, float]:
    """Ours and onnxruntime's."""
    right = outputs_of("onnxruntime", floats, feeds, threads)[0]
    found = [outputs_of(each, files[each], feeds, threads)[0] for each in ("ours", "onnxruntime")]
    with scratch_folder() as folder:
        found.append(Reference(load_source(files["onnxruntime"], folder)).run(feeds)[0])
    ours, *theirs = (float(np.linalg.norm(x - right) / np.linalg.norm(right)) for x in found)
    return ours, min(theirs)


def rows(name: str, arguments: argparse.Namespace) -> Iterator[tuple[float, list[str]]]:
    """For each size, the speed over the faster peer, and the table's row."""
    floats, quantized = files_of(name, arguments.files)
    files = {"ours": built(quantized), "float32": built(floats), **dict.fromkeys(PEERS, quantized)}
    if arguments.build_only:
        return
    stored = sum(map(byte_size, all_tensors(read_onnx(quantized))))
    packed = len(artifact_of(pipeline.load(files["ours"])).weights)
    if name.startswith("minilm"):
        cases = {f"{name} {b}x{t}": tokens(b, t) for b, t in TOKENS}
    else:
        cases = {name: pictures(floats, "test", 2)[1]}  # The cat.
    for label, feeds in cases.items():
        ms, _ = race(files, feeds, arguments.threads, arguments.seconds)
        speed = min(ms[peer] for peer in PEERS) / ms["ours"]
        ratios = speed, ms["float32"] / ms["ours"]
        figures = [f"{each:.2f}" for each in (ms["ours"], *map(ms.__getitem__, PEERS), *ratios)]
        figures += [f"{each:.3f}" for each in errors(files, floats, feeds, arguments.threads)]
        yield speed, [label, *figures, f"{packed / stored:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time quantized files beside two peers.")
    names = f"{', '.join(FORMS)}, or another form, such as resnet-18.qop or vit.dynamic"
    parser.add_argument("models", nargs="*", default=list(FORMS), help=names)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=4, help="for each engine")
    parser.add_argument("--files", type=Path, default=cache_folder() / "benchmarks" / "quantized")
    parser.add_argument(
        "--build-only", action="store_true", help="fill the cache, and time nothing"
    )
    arguments = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "| --- " * len(COLUMNS) + "|")
    speeds = []
    for name in arguments.models:
        of_sizes = []
        for speed, row in rows(name, arguments):
            print("| " + " | ".join(row) + " |", flush=True)
            of_sizes.append(speed)
        speeds += [statistics.geometric_mean(of_sizes)] if of_sizes else []
    if speeds:
        print(f"\nGeometric mean over the models: {statistics.geometric_mean(speeds):.2f}")


if __name__ == "__main__":
    main()
