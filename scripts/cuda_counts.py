"""Measure the CUDA figures in docs/performance.md for these ONNX files, or for the embedded model.

    python scripts/cuda_counts.py [MODEL.onnx ...]

It prints the emulator's counts, and the speed beside onnxruntime if there is a GPU.
"""

import argparse
from pathlib import Path

import pipeline
from pipeline.demo.tour import EMBEDDED_MODEL
from pipeline.runtime.gpus import query_driver


def speed_row(label: str, model: pipeline.Model) -> str:
    ours, peer = pipeline.bench(model)
    ratio = peer.median_ms / ours.median_ms
    return (
        f"{label}: {ours.median_ms:.2f} ms on {ours.device}, onnxruntime {peer.median_ms:.2f} ms "
        f"on {peer.device}, {ratio:.2f} times its speed, {error_of(model)}"
    )


def count_row(label: str, model: pipeline.Model, needed: int) -> str:
    if (counts := model.verification.emulator_counts) is None:
        return f"{label}: {model.verification.reason}"
    spills = sum(kernel.spill_bytes or 0 for kernel in model.kernels)
    return (
        f"{label}: {counts.launches} launches, {spills} bytes spilled, "
        f"{counts.flops / needed:.2f} times the needed arithmetic, "
        f"{counts.global_read_bytes / 1e6:.0f} MB of global and "
        f"{counts.shared_read_bytes / 1e9:.2f} GB of shared reads, {error_of(model)}"
    )


def error_of(model: pipeline.Model) -> str:
    errors = [(o.max_abs_error or 0) / (o.scale or 1) for o in model.verification.outputs]
    return f"error {max(errors):.1e} of scale" if errors else "not verified"


def measure(path: Path) -> None:
    print(path.name, flush=True)
    ours, generic = (
        pipeline.compile(path, target="cuda", device="emulator", opt_level=level)
        for level in (3, 1)
    )
    needed = sum(kernel.flops_needed or 0 for kernel in ours.kernels) or 1
    print(" ", count_row("cuda", ours, needed))
    print(" ", count_row("cuda --opt-level 1", generic, needed))
    if query_driver().gpus:
        print(" ", speed_row("cuda", ours))


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure CUDA counts.")
    parser.add_argument("models", nargs="*", type=Path, default=[EMBEDDED_MODEL])
    for path in parser.parse_args().models:
        measure(path)


if __name__ == "__main__":
    main()
