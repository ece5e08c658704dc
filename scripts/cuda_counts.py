"""Measure the CUDA counts in docs/performance.md, and hold them to their limits.

    python scripts/cuda_counts.py [--only accuracy,counts,spills,int8,stock] [NAME | FILE.onnx ...]

It needs no GPU, and the `benchmark` extra. It exits with 1 if a limit is passed.
cuda_batches.py has the limits for large batches.
"""

import argparse
import functools
import importlib
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_models import BENCHMARKS, exported

import pipeline
from pipeline.diagnostics.hardware_check.contents import TOLERANCES
from pipeline.runtime.format.verdict import Verification
from pipeline.runtime.model import artifact_of
from pipeline.scratch import scratch_folder
from pipeline.verification.inputs.sampling import sample_inputs
from pipeline.verification.oracle.reference import stored_reference
from targets.cuda.spec import NAMED_GPUS

MODELS = ("super-resolution", "resnet-18", "resnet-50", "mobilenet-v2", "minilm", "u-net")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
GPUS = ("t4", "a100", "l4", "rtx4090", "h100")
MOST_LAUNCHES = {"super-resolution": 5, "resnet-18": 26, "minilm": 48}
LEAST_ON_TENSOR_CORES, MOST_PADDING, LEAST_SECTOR_USE = 0.9, 1.25, 0.9
# On tensor cores, a float32 product is one in tf32 and two in bfloat16.
PRODUCTS_IN_FP32 = 3
_NOT_DENSE = ("fused", "depthwise", "int8_depthwise")
MOST_WEIGHTS_IN_INT8 = 1.15


@functools.cache
def _built(path: Path, gpu: str, precision: str) -> pipeline.Model:
    return pipeline.compile(path, target=f"cuda:{gpu}", precision=precision, verify=False)


def _total(figures: Iterable[int | None]) -> int:
    return sum(figure or 0 for figure in figures)


def _verified(model: pipeline.Model) -> Verification:
    try:
        return pipeline.verify(model, device="emulator:checked", emulation_limit=3600)
    except pipeline.VerificationError as error:
        return error.verification


def accuracy(path: Path) -> bool:
    holds = True
    for precision in PRECISIONS:
        result = _verified(_built(path, "a100", precision))
        error = max(((o.max_abs_error or 0) / (o.scale or 1) for o in result.outputs), default=0)
        print(f"  {precision}: {result.status}, error {error:.2e} of scale")
        holds &= result.passed and error <= TOLERANCES[precision]
    return holds


def counts(path: Path) -> bool:
    holds = True
    for precision in PRECISIONS:
        kernels = pipeline.profile(_built(path, "a100", precision), device="emulator").kernels
        dense = [k for k in kernels if not k.name.startswith(_NOT_DENSE)]
        launches = _total(k.launches for k in kernels)
        holds &= launches <= MOST_LAUNCHES.get(path.stem, launches)
        print(
            f"  {precision}: {launches} launches, "
            f"{_total(k.flops_executed for k in kernels) / 1e9:.2f} GFLOP, "
            f"{_total(k.global_bytes for k in kernels) / 1e6:.0f} MB of global traffic, "
            f"{_total(k.main_loop_bank_conflicts for k in dense)} conflicts in main loops"
        )
        if cores := [k for k in dense if k.tensor_core]:
            needed = _total(k.flops_needed for k in cores)
            share = needed / _total(k.flops_needed for k in dense)
            padding = _total(k.tensor_core_flops for k in cores) / needed
            padding /= PRODUCTS_IN_FP32 if precision == "fp32" else 1
            # A shallow kernel loads all its tiles before its main loop, and so has no figure.
            use = min(k.main_loop_sector_use for k in cores if k.main_loop_sector_use is not None)
            print(
                f"        {share:.1%} on tensor cores, padded by {padding - 1:.1%}, "
                f"worst sector use in a main loop {use:.1%}"
            )
            holds &= share >= LEAST_ON_TENSOR_CORES or precision == "fp32"
            holds &= padding <= MOST_PADDING
            holds &= use >= LEAST_SECTOR_USE and not any(k.main_loop_bank_conflicts for k in cores)
    return holds


def spills(path: Path) -> bool:
    builds = [(gpu, p) for gpu in GPUS for p in PRECISIONS if NAMED_GPUS[gpu].has_precision(p)]
    spilled = {
        build: _total(k.spill_bytes for k in _built(path, *build).kernels) for build in builds
    }
    print(f"  {len(builds)} builds, with spills: {[b for b, n in spilled.items() if n] or 'none'}")
    return not any(spilled.values())


class _Samples:
    """What onnxruntime's quantizer reads its calibration from."""

    def __init__(self, inputs: dict[str, np.ndarray]) -> None:
        self._left = [inputs]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self._left.pop() if self._left else None


def _sample(path: Path) -> dict[str, Any]:
    artifact = artifact_of(_built(path, "a100", "fp16"))
    with stored_reference(artifact) as reference:
        return next(sample_inputs(reference.model, artifact.manifest.inputs, 0))


def int8(path: Path) -> bool:
    """onnxruntime quantizes it on a random input, since no count depends on the scales."""
    in_fp16 = _built(path, "a100", "fp16").kernels
    if any(kernel.name.startswith("attention") for kernel in in_fp16):
        print("  int8: only for networks of convolutions")
        return True
    # Only now has the reference loaded onnxruntime, with its telemetry off.
    inputs, quantizer = _sample(path), importlib.import_module("onnxruntime.quantization")
    with scratch_folder() as folder:
        quantizer.quantize_static(
            path, file := folder / "int8.onnx", _Samples(inputs), per_channel=True,
            activation_type=quantizer.QuantType.QUInt8,
        )  # fmt: skip
        builds, file_bytes = {gpu: _built(file, gpu, "fp32") for gpu in GPUS}, file.stat().st_size
    verification = _verified(model := builds["a100"])
    kernels = pipeline.profile(model, device="emulator").kernels
    cores = [k for k in kernels if k.integer_tensor_core_flops]
    dense = [k for k in kernels if not k.name.startswith(_NOT_DENSE)]
    needed = _total(k.flops_needed for k in cores)
    share = needed / _total(k.flops_needed for k in dense)
    padding = _total(k.integer_tensor_core_flops for k in cores) / needed
    launches, most = (_total(k.launches for k in each) for each in (kernels, in_fp16))
    conflicts = _total(k.main_loop_bank_conflicts for k in cores)
    weights = len(artifact_of(model).weights) / file_bytes
    spilling = [gpu for gpu, each in builds.items() if any(k.spill_bytes for k in each.kernels)]
    print(
        f"  int8: {verification.status}, {launches} launches (fp16 has {most}), "
        f"{_total(k.global_bytes for k in kernels) / 1e6:.0f} MB of global traffic, "
        f"{conflicts} conflicts in main loops\n"
        f"        {share:.2%} on integer tensor cores, padded by {padding - 1:.1%}, "
        f"weights {weights:.2f} times the file, with spills: {spilling or 'none'}"
    )
    holds = verification.passed and launches <= most and share >= LEAST_ON_TENSOR_CORES
    return holds and weights <= MOST_WEIGHTS_IN_INT8 and not spilling and not conflicts


def stock(path: Path) -> bool:
    with scratch_folder() as folder:
        np.savez(folder / "x.npz", **_sample(path))
        script = [sys.executable, Path(__file__).with_name("stock_tvm.py"), path, folder / "x.npz"]
        done = subprocess.run([*map(str, script)], capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"  stock TVM fails: {done.stderr.strip().splitlines()[-1][:200]}")
        return True
    kernels = json.loads(done.stdout.splitlines()[-1])
    moved = sum(k["global_read_bytes"] + k["global_written_bytes"] for k in kernels)
    print(
        f"  stock TVM: {sum(k['launches'] for k in kernels)} launches, "
        f"{sum(k['flops'] for k in kernels) / 1e9:.2f} GFLOP, {moved / 1e6:.0f} MB of global "
        f"traffic, {sum(k['main_loop']['bank_conflicts'] for k in kernels)} conflicts in main loops"
    )
    return True


def main() -> int:
    checks = {check.__name__: check for check in (accuracy, counts, spills, int8, stock)}
    parser = argparse.ArgumentParser(description="Measure CUDA counts.")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", default=",".join(checks))
    arguments, failed = parser.parse_args(), []
    for name in arguments.models:
        print(name, flush=True)
        path = exported(name) if name in BENCHMARKS else Path(name)
        failed += [f"{name} {c}" for c in arguments.only.split(",") if not checks[c](path)]
        _built.cache_clear()
    print(f"Beyond their limits: {', '.join(failed)}" if failed else "All within their limits.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
