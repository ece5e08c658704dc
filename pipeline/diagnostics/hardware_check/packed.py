"""Check each of this pack's models on the GPU, and time it beside PyTorch.

It exits with 1 if a result is wrong or a step fails, and with 3 if the machine does not suit.
"""

import argparse
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from pipeline.defaults import HARDWARE_CHECK_SECONDS
from pipeline.diagnostics.hardware_check.contents import TOLERANCES, Build, read_builds
from pipeline.diagnostics.hardware_check.running import (
    Report,
    find_gpu,
    try_builds,
    writable_folder,
)
from pipeline.errors import DeviceError, PipelineError
from pipeline.runtime.format.plans import PlanInfo, plan_for


def parse_arguments(builds: Sequence[Build]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    networks = list(dict.fromkeys(build.network for build in builds))
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("hardware-check"), help="a folder"
    )
    parser.add_argument("--models", nargs="+", choices=networks)
    parser.add_argument("--precision", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument(
        "--timeout", type=float, default=HARDWARE_CHECK_SECONDS, help="seconds for a build"
    )
    return parser.parse_args()


def builds_for(builds: Sequence[Build], architecture: int) -> list[Build]:
    """The builds for the target whose plan a GPU of this architecture would run.

    Those with TMA name only their architecture, and go with any target that has it.
    """
    plans = [PlanInfo(tuple(b.architectures), runs_on_later=b.runs_on_later) for b in builds]
    if (chosen := plan_for(plans, architecture)) is None:
        return []
    alike = [b for b in builds if b.architectures == builds[chosen].architectures]
    return [b for b in alike if b.uses_tma or b.target == alike[0].target]


def run(pack: Path) -> Report:
    with zipfile.ZipFile(pack) as archive:
        builds = read_builds(archive)
    arguments = parse_arguments(builds)
    driver, gpu = find_gpu(0)
    # The emulator would take hours over a large batch.
    models = arguments.models or [b.network for b in builds if not (b.batch and gpu.is_emulated)]
    chosen = [
        build
        for build in builds_for(builds, gpu.architecture)
        if build.network in models and build.precision in arguments.precision
    ]
    if not chosen:
        raise DeviceError(
            f"the pack has no such build for {gpu.name} (sm_{gpu.architecture}).\n"
            "Choose other models or precisions, or pack again with --target."
        )
    writable_folder(arguments.output)

    def progress(step: str) -> None:
        print(f"{step}...", file=sys.stderr, flush=True)

    report = Report(driver, gpu)
    return try_builds(pack, chosen, report, arguments.output, arguments.timeout, progress)


def main(pack: Path) -> int:
    try:
        report = run(pack)
    except PipelineError as error:
        print("error:", str(error).replace("\n", "\n       "), file=sys.stderr)
        return error.exit_code
    print(report.markdown(), end="")
    return int(not report.passed)
