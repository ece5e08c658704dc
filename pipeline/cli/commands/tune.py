"""The `tune` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.flag_groups import (
    BuildFlags,
    InputFlags,
    QuantizeFlags,
    RunFlags,
    SourceFlags,
    keywords_from,
)
from pipeline.defaults import TUNING_SECONDS
from pipeline.wording import counted

if TYPE_CHECKING:
    from pipeline.tuning.summary import TunedKernel, Tuning


def tune_command(
    source: flags.Source,
    *,
    target: flags.Target = "auto",
    budget: Annotated[
        str, Option(metavar="TIME", help="About how long to take, such as 180s, 10m or 1h.")
    ] = f"{TUNING_SECONDS:.0f}s",
    again: Annotated[
        bool, Option("--again", help="Also measure the kernels that have a record.")
    ] = False,
    ray: flags.Ray = None,
    reading: SourceFlags,
    building: BuildFlags,
    quantizing: QuantizeFlags,
    data: InputFlags,
    running: RunFlags,
    as_json: flags.Json = False,
) -> None:
    """Time other kernels on this hardware, and record the fastest."""
    keywords = keywords_from(reading, building, quantizing, data, running)
    with console.keeping_output_clean(), console.showing_progress() as progress:
        tuning = pipeline.tune(
            source, target=target, budget=budget, again=again, ray=ray, progress=progress,
            **keywords,
        )  # fmt: skip
    if as_json:
        console.print_json(tuning)
    else:
        console.print_lines(tuning_report(tuning))


def tuning_report(tuning: "Tuning") -> list[str]:
    if not tuning.kernels:
        return [f"The model has no kernel that {tuning.target} can build in more than one way."]
    threads = f" with {counted(tuning.threads, 'thread')}" if tuning.threads else ""
    rows = [
        [k.name, str(k.calls), *_times(k.before_ms, k.after_ms), k.status, _choice(k)]
        for k in tuning.kernels
    ]
    if tuning.before_ms:
        rows.append(["whole model", "", *_times(tuning.before_ms, tuning.after_ms), "", ""])
    lines = [
        f"Tuned for {tuning.target} on {tuning.device}{threads}, in {tuning.seconds:.0f} s",
        *console.table(
            ["kernel", "calls", "before ms", "after ms", "speed", "status", "choice"], rows
        ),
        f"{tuning.kernels_measured} measured and {tuning.kernels_cached} already recorded, "
        f"in {tuning.records}",
    ]
    if untried := sum(kernel.status == "untried" for kernel in tuning.kernels):
        lines.append(f"The time ran out with {untried} left. Run the command again to go on.")
    return lines


def _times(before: float | None, after: float | None) -> list[str]:
    speed = f"{before / after:.2f}x" if before and after else "-"
    return [
        *("-" if ms is None else f"{ms:.{3 if ms >= 0.1 else 4}f}" for ms in (before, after)),
        speed,
    ]


def _choice(kernel: "TunedKernel") -> str:
    if kernel.candidate is None:
        return ""
    name = "the rule's" if kernel.candidate == kernel.rule else kernel.candidate
    return f"{name}, of {kernel.candidates_tried}"
