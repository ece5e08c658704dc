"""Write one file that checks and times every family of CUDA kernels on a machine with a GPU.

    python scripts/pack_hardware_check.py [-o hardware-check.pyz]
    python3 hardware-check.pyz    # There, with only numpy and PyTorch.

It needs the `torch` extra, and pip, to fetch tvm_ffi for the other machine's Python. It exits with
1 if the pack is too large, or leaves a family out. See docs/commands.md.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import hardware_check_launcher as launcher

import pipeline
from pipeline.diagnostics.hardware_check.building import (
    LAST_ARTIFACT,
    Variant,
    check_networks,
    default_networks,
    variants_of,
    write_builds,
)
from pipeline.diagnostics.hardware_check.contents import TOLERANCES, Build
from pipeline.runtime.format.files import replacing
from pipeline.target_names import cuda_target
from targets.cuda.instructions import FMA, INSTRUCTIONS
from targets.cuda.spec import TMA_SUFFIX, CudaSpec

MAX_BYTES = 50_000_000
# Code for sm_80 also runs on sm_86 and sm_89, and the driver compiles it for GPUs after sm_90.
TARGETS = ("cuda:t4", "cuda:a100", "cuda:h100")
# What each target must have in each precision: kernels' names, and the cases that they handle.
FAMILIES = frozenset({
    "attention", "attention_skipping", "cached_attention", "depthwise", "few_rows", "fused", "gemm",
    "gemm_split", "halo_conv", "implicit_conv", "implicit_conv_split", "matmul", "matmul_split",
    "thin_conv", "generic", "grouped", "transposed", "dynamic batch", "dynamic sequence",
    "gemm_blocks", "gemm_blocks_split", "streamed_blocks",
})  # fmt: skip
# Only where float32 is not on tensor cores.
FP32_FAMILIES = frozenset({"direct_conv"})
# No precision changes these, so they are packed only in fp32.
INT8_FAMILIES = frozenset({
    "int8_depthwise", "int8_few_rows", "int8_gemm", "int8_gemm_split", "int8_halo_conv",
    "int8_implicit_conv", "int8_implicit_conv_split", "int8_thin_conv",
})  # fmt: skip
TMA_FAMILIES = frozenset({
    "gemm_tma", "gemm_tma_split", "halo_conv_tma", "implicit_conv_tma", "implicit_conv_tma_split",
    "thin_conv_tma",
})  # fmt: skip
# Weights in bfloat16 do not shrink, so by default only these networks are packed in it.
SMALL_NETWORKS = (
    "super-resolution", "mobilenet-v2", "dynamic-convolutions", "dynamic-encoder",
    "dynamic-decoder", "long-sums", "generation", "block-layers", "rare-layers",
)  # fmt: skip
# What these check does not depend on the precision.
FP32_NETWORKS = ("int8-layers", "selections", "branches")


def is_packed(network: str, variant: Variant) -> bool:
    """TMA moves the same bits in both of its precisions, and is meant for large layers."""
    target, precision = variant
    if target.endswith(TMA_SUFFIX):
        is_large = "batch" in network or network in ("super-resolution", "rare-layers")
        return precision == "fp16" and is_large
    if network in FP32_NETWORKS:
        return precision == "fp32"
    return precision != "bf16" or network in SMALL_NETWORKS


def needed_by(gpu: CudaSpec, precision: str) -> frozenset[str]:
    """The families, and each tensor core instruction with each type of its left factor."""
    if gpu.prefers_tma:
        return TMA_FAMILIES
    families, factors = FAMILIES, ["f16" if precision == "fp16" else precision]
    if precision == "fp32":
        is_compensated = gpu.gains_from_compensation
        families |= INT8_FAMILIES if is_compensated else INT8_FAMILIES | FP32_FAMILIES
        factors = ["s8", "u8", "tf32", "bf16"] if is_compensated else ["s8", "u8"]
    names = {each.name for each in INSTRUCTIONS if each is not FMA and each.is_on(gpu)}
    return families | {f"{name} {factor}" for name in names for factor in factors}


def uncovered(builds: Sequence[Build]) -> list[str]:
    missing: dict[tuple[str, str], frozenset[str]] = {}
    for build in builds:
        needed = needed_by(cuda_target(build.target.partition(":")[2] or None), build.precision)
        key = build.target, build.precision
        missing[key] = missing.get(key, needed).difference(build.families)
    return [f"{t} in {p} lacks {', '.join(sorted(m))}" for (t, p), m in missing.items() if m]


class Packer:
    def __init__(self, archive: zipfile.ZipFile, scratch: Path) -> None:
        self._archive, self._scratch = archive, scratch

    def add_tvm_ffi(self, python: str) -> None:
        """Its native module is built for one Python, so this machine's copy may not do."""
        folder, version = self._scratch / "wheels", importlib.metadata.version("apache-tvm-ffi")
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        command += ["--only-binary=:all:", "--python-version", python, "--target", str(folder)]
        done = subprocess.run(
            [*command, f"apache-tvm-ffi=={version}"], capture_output=True, text=True
        )
        if done.returncode:
            raise pipeline.MachineError(
                f"pip cannot fetch apache-tvm-ffi for Python {python}: {done.stderr.strip()}\n"
                "Check --python, and that pip reaches its index."
            )
        self._add_files(folder, "**/*")
        self._archive.writestr(launcher.PYTHON, python)

    def add_programs(self) -> None:
        folder = pipeline.bundle(self._scratch / LAST_ARTIFACT, self._scratch / "bundle")
        for pattern in ("pipeline/**/*", "lib/libtvm_runtime*", "licenses/**/*"):
            self._add_files(folder, pattern)
        for pattern in (
            "pipeline/diagnostics/__init__.py",
            "pipeline/diagnostics/hardware_check/**/*.py",
        ):
            self._add_files(Path(pipeline.__file__).parents[1], pattern)
        # Python itself reads this one, and knows no LZMA there.
        self._archive.write(launcher.__file__, "__main__.py", zipfile.ZIP_DEFLATED)

    def _add_files(self, folder: Path, pattern: str) -> None:
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            self._archive.write(path, Path(launcher.RUNTIME, path.relative_to(folder)))


def write_pack(arguments: argparse.Namespace) -> list[Build]:
    check_networks(networks := arguments.models or default_networks())
    variants = variants_of(arguments.target, arguments.precision)
    with (
        tempfile.TemporaryDirectory(prefix="tvm-pipeline-") as scratch,
        replacing(arguments.output) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_LZMA) as archive,
    ):
        packer = Packer(archive, Path(scratch))
        packer.add_tvm_ffi(arguments.python)
        builds = write_builds(
            archive,
            Path(scratch),
            networks,
            variants,
            lambda step: print(step, file=sys.stderr),
            is_wanted=lambda *job: bool(arguments.models) or is_packed(*job),
        )
        packer.add_programs()
    return builds


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Pack the hardware check.")
    parser.add_argument("-o", "--output", type=Path, default=Path("hardware-check.pyz"))
    parser.add_argument("--target", nargs="+", default=TARGETS, help="such as cuda:l4")
    parser.add_argument("--precision", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--models", nargs="+", help="by default, all")
    parser.add_argument("--python", default="3.12", help="the version on the GPU's machine")
    arguments = parser.parse_args(words)
    if not re.fullmatch(r"3\.\d+", arguments.python):
        parser.error("--python takes a version such as 3.12")
    try:
        builds = write_pack(arguments)
    except pipeline.PipelineError as error:
        print("error:", str(error).replace("\n", "\n       "), file=sys.stderr)
        return error.exit_code
    size, faults = arguments.output.stat().st_size, uncovered(builds)
    print(f"Wrote {arguments.output}: {len(builds)} builds in {size / 1e6:.1f} MB")
    if faults:
        faults[-1] += ".\n       Pack every model, or add layers to the check's networks.py."
    if size >= MAX_BYTES:
        faults.append(f"it must be under {MAX_BYTES / 1e6:.0f} MB; pack fewer targets")
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
