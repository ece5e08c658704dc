"""Hold CUDA builds at batch 1 and 32 to their limits, on samples of the emulator's blocks.

    python scripts/cuda_batches.py [--only right,shares,dynamic,tiles] [--gpus a100,h100]
        [--precisions fp32,fp16] [--batches 1,32] [NAME ...]

The networks are the hardware check's, with seeded weights, and BERT-base. It needs no GPU, and the
`benchmark` extra. A whole run takes hours. It exits with 1 if a limit is passed.
"""

import argparse
import functools
import itertools
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from sampled_counts import global_bytes, sampled_counts

import pipeline
from pipeline.diagnostics.hardware_check import networks
from pipeline.target_names import cuda_target
from targets.cuda.spec import TMA_SUFFIX
from targets.link.toolchain import cache_folder

MODELS = (
    "super-resolution", "resnet-18", "resnet-50", "mobilenet-v2", "minilm", "u-net", "bert-base",
)  # fmt: skip
LARGE_BATCH = 32
# The shares of the dense arithmetic that these models must have on tensor cores, and in `wgmma`.
LEAST_SHARE = 0.8
ON_TENSOR_CORES, IN_WGMMA = (
    ("super-resolution", "resnet-50", "bert-base"),
    ("resnet-50", "bert-base"),
)
MOST_TRAFFIC, MOST_SLOWDOWN = 1.2, 1.1
# As emulation limits. A large batch is compared on samples of its blocks, kernel by kernel.
WHOLE, SAMPLED = 0, 0.01
_NOT_DENSE = ("fused", "depthwise")

networks.NETWORKS["bert-base"] = networks.Network(
    lambda: networks.Encoder(30522, 768, 12, 12),
    networks.NETWORKS["minilm"].shapes,
    limits=networks.NETWORKS["minilm"].limits,
)


def _inputs(name: str, batch: int) -> dict[str, np.ndarray]:
    network, generator, inputs = networks.NETWORKS[name], np.random.default_rng(0), {}
    for key, (_, *sizes) in network.shapes.items():
        values = generator.integers(network.limits.get(key, 256), size=(batch, *map(int, sizes)))
        inputs[key] = values if key in network.limits else (values / 127.5 - 1).astype("f")
    return inputs


def _exported(name: str) -> Path:
    """With a dynamic batch. It is kept in the cache."""
    if not (path := cache_folder() / "benchmarks" / f"seeded-{name}.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        inputs = _inputs(name, 2)
        module = networks.with_weights(
            name, networks.calibrated_exponents(name, [*inputs.values()])
        )
        shapes: networks.Shapes = {key: ("batch", *x.shape[1:]) for key, x in inputs.items()}
        pipeline.export(
            module, output=path, input_names=[*shapes], input_shapes=shapes,
            example_inputs=tuple(inputs.values()), verify=False,
        )  # fmt: skip
    return path


@functools.lru_cache(maxsize=2)
def _built(name: str, gpu: str, precision: str, batch: int | None) -> pipeline.Model:
    """Without a `batch` it is dynamic, and planned for a batch of 1."""
    shapes = {key: x.shape for key, x in _inputs(name, batch).items()} if batch else None
    return pipeline.compile(
        _exported(name),
        target=f"cuda:{gpu}",
        precision=precision,
        input_shapes=shapes,
        verify=False,
    )


def right(name: str, gpu: str, precision: str, batch: int) -> tuple[str, bool]:
    model, limit = _built(name, gpu, precision, batch), WHOLE if batch == 1 else SAMPLED
    try:
        result = pipeline.verify(
            model, inputs=_inputs(name, batch), device="emulator:checked", emulation_limit=limit
        )
    except pipeline.VerificationError as error:
        result = error.verification
    worst = max(((o.max_abs_error or 0) / (o.scale or 1) for o in result.outputs), default=0)
    spilled = sum(kernel.spill_bytes or 0 for kernel in model.kernels)
    text = f"{result.status}, error {worst:.1e}, {spilled} bytes spilled. {result.reason or ''}"
    return text, result.passed and not spilled


def shares(name: str, gpu: str, precision: str, batch: int) -> tuple[str, bool]:
    counts = sampled_counts(model := _built(name, gpu, precision, batch), batch)
    dense = {
        k.name: k.flops_needed or 0 for k in model.kernels if not k.name.startswith(_NOT_DENSE)
    }
    on_cores, in_wgmma = (
        sum(flops for k, flops in dense.items() if any(getattr(c, kind) for c in counts[k]))
        / sum(dense.values())
        for kind in ("tensor_core_flops", "wgmma_flops")
    )
    spilled = sum(kernel.spill_bytes or 0 for kernel in model.kernels)
    holds = not spilled
    if name in ON_TENSOR_CORES and gpu in ("a100", "h100"):
        holds &= on_cores >= LEAST_SHARE
    if name in IN_WGMMA and (gpu, precision, batch) == ("h100", "fp16", LARGE_BATCH):
        holds &= in_wgmma >= LEAST_SHARE
    return (
        f"{on_cores:.1%} on tensor cores, {in_wgmma:.1%} in wgmma, {spilled} bytes spilled",
        holds,
    )


def dynamic(name: str, gpu: str, precision: str, batch: int) -> tuple[str, bool]:
    builds = [_built(name, gpu, precision, each) for each in (batch, None)]
    fixed, free = (global_bytes(model, sampled_counts(model, batch)) for model in builds)
    spilled = sum(kernel.spill_bytes or 0 for model in builds for kernel in model.kernels)
    text = (
        f"{free / fixed:.2f} times the static build's {fixed / 1e6:.0f} MB, {spilled} bytes spilled"
    )
    return text, free <= MOST_TRAFFIC * fixed and not spilled


def _slowdown(path: Path, batch: int) -> float:
    from nvidia_estimate import slowdown

    return slowdown(path, batch)


def tiles(name: str, _gpu: str, _precision: str, batch: int) -> tuple[str, bool]:
    # NVIDIA's library crashes as it is unloaded, and a forked process ends without unloading it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        ratio = child.submit(_slowdown, _exported(name), batch).result()
    return f"{ratio:.2f} times the best by NVIDIA's estimate", ratio <= MOST_SLOWDOWN


def _cases(arguments: argparse.Namespace) -> Iterator[tuple[str, str, int, str]]:
    choices = arguments.gpus, arguments.precisions, arguments.batches, arguments.only
    for gpu, precision, batch, check in itertools.product(*(x.split(",") for x in choices)):
        is_due = int(batch) == LARGE_BATCH or check in ("right", "shares")
        is_due &= check != "tiles" or (gpu, precision) == ("a100", "fp16")
        is_due &= not gpu.endswith(TMA_SUFFIX) or precision in ("fp16", "bf16")
        if is_due and cuda_target(gpu).has_precision(precision):
            yield gpu, precision, int(batch), check


def main() -> int:
    checks = {check.__name__: check for check in (right, shares, dynamic, tiles)}
    parser = argparse.ArgumentParser(description="Check CUDA builds at small and large batches.")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", default=",".join(checks))
    parser.add_argument("--gpus", default="t4,a100,l4,h100,h100+tma,b200")
    parser.add_argument("--precisions", default="fp32,tf32,fp16,bf16")
    parser.add_argument("--batches", default=f"1,{LARGE_BATCH}")
    arguments, failures = parser.parse_args(), 0
    for name in arguments.models:
        for gpu, precision, batch, check in _cases(arguments):
            text, holds = checks[check](name, gpu, precision, batch)
            mark = "" if holds else " (beyond its limit)"
            print(f"{name}, {gpu}, {precision}, batch {batch}, {check}: {text}{mark}", flush=True)
            failures += not holds
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
