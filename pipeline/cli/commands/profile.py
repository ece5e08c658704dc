"""The `profile` command, and its tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.flag_groups import InputFlags, RunFlags
from pipeline.defaults import PROFILE_SECONDS
from pipeline.wording import counted

if TYPE_CHECKING:
    from pipeline.measuring.timing.profiling import KernelProfile, Profile

_NAME_WIDTH = 40
_NODES_WIDTH = 60

# Each column's heading, the field that it shows, and its format.
Column = tuple[str, str, str]
_TIMES: tuple[Column, ...] = (
    ("ms", "ms", ".4f"),
    ("share", "share", ".1%"),
    ("GFLOP/s", "gflops", ".1f"),
)
_PEAK: tuple[Column, ...] = (("of peak", "fraction_of_peak", ".0%"),)
_COUNTS: tuple[Column, ...] = (
    ("launches", "launches", ","),
    ("FLOP needed", "flops_needed", ","),
    ("FLOP executed", "flops_executed", ","),
    ("on tensor cores", "tensor_core_flops", ","),
    ("global bytes", "global_bytes", ","),
    ("sector use", "sector_use", ".0%"),
    ("in main loop", "main_loop_sector_use", ".0%"),
    ("shared bytes", "shared_bytes", ","),
    ("bank conflicts", "bank_conflicts", ","),
    ("in main loop", "main_loop_bank_conflicts", ","),
)
_RESOURCES: tuple[Column, ...] = (
    ("registers", "registers", ","),
    ("spill bytes", "spill_bytes", ","),
)


def profile_command(
    artifact: flags.ArtifactFile,
    *,
    data: InputFlags,
    seconds: Annotated[float, Option(help="How long to time the model.")] = PROFILE_SECONDS,
    entry: flags.Entry = None,
    report: flags.Report = None,
    running: RunFlags,
    as_json: flags.Json = False,
) -> None:
    """Show what each kernel of an artifact costs."""
    with console.showing_progress() as progress:
        profile = pipeline.profile(
            artifact, inputs=data.files(), seconds=seconds, report=report, progress=progress,
            entry=entry, **running.keywords(),
        )  # fmt: skip
    if as_json:
        console.print_json({"artifact": artifact, **vars(profile)})
    else:
        console.print_lines(profile_report(profile))
        if report:
            console.print_lines([f"Wrote {report}"])


def profile_report(profile: "Profile") -> list[str]:
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in profile.input_shapes.items())
    inputs = f"(inputs: {shapes or 'none'})"
    if profile.ms is None:
        kernels = sorted(profile.kernels, key=lambda kernel: -(kernel.flops_executed or 0))
        return [
            f"Counts on the emulator, which says nothing about speed {inputs}",
            *_table(kernels, _COUNTS + _RESOURCES),
            _totals(kernels),
        ]
    kernels = sorted(profile.kernels, key=lambda kernel: -(kernel.ms or 0))
    where, columns = profile.device, _TIMES + _RESOURCES
    if profile.threads:
        threads = counted(profile.threads, "CPU thread")
        where, columns = f"{threads}, peak {profile.peak_gflops:.0f} GFLOP/s", _TIMES + _PEAK
    generic = sum(kernel.share or 0 for kernel in kernels if kernel.origin == "generic")
    return [
        f"Medians of {profile.runs} runs on {where} {inputs}",
        *_table(kernels, columns),
        f"  {sum(kernel.ms or 0 for kernel in kernels):.3f} ms in kernels, {generic:.1%} of it in "
        f"generic ones; {profile.ms:.3f} ms for a whole call",
    ]


def _totals(kernels: Sequence["KernelProfile"]) -> str:
    def total(field: str) -> str:
        return f"{sum(getattr(kernel, field) or 0 for kernel in kernels):,}"

    return (
        f"  {total('launches')} launches; {total('flops_executed')} FLOP, "
        f"{total('tensor_core_flops')} on tensor cores; {total('global_bytes')} global bytes in "
        f"{total('global_sectors')} sectors; {total('bank_conflicts')} bank conflicts, "
        f"{total('main_loop_bank_conflicts')} in main loops"
    )


def _table(kernels: Sequence["KernelProfile"], figures: Sequence[Column]) -> list[str]:
    columns = [
        ["kernel", *(_shortened(kernel.name) for kernel in kernels)],
        ["origin", *(kernel.origin for kernel in kernels)],
        *(_figures(kernels, *column) for column in (("calls", "calls", ","), *figures)),
        ["nodes", *(_listed(kernel.nodes) for kernel in kernels)],
    ]
    header, *rows = zip(*columns, strict=True)
    reasons = (f"  {_shortened(k.name)} is generic: {k.reason}" for k in kernels if k.reason)
    return [*console.table(header, rows), *reasons]


def _figures(kernels: Sequence["KernelProfile"], heading: str, field: str, form: str) -> list[str]:
    values = (getattr(kernel, field) for kernel in kernels)
    cells = [heading, *("-" if value is None else format(value, form) for value in values)]
    width = max(map(len, cells))
    return [cell.rjust(width) for cell in cells]


def _shortened(name: str) -> str:
    """Keeps the end, where a number tells similar kernels apart."""
    half = (_NAME_WIDTH - len("..")) // 2
    return name if len(name) <= _NAME_WIDTH else f"{name[:half]}..{name[-half:]}"


def _listed(nodes: Sequence[str]) -> str:
    shown = min(1, len(nodes))
    while shown < len(nodes) and len(", ".join(nodes[: shown + 1])) <= _NODES_WIDTH:
        shown += 1
    rest = f" and {len(nodes) - shown} more" if shown < len(nodes) else ""
    return ", ".join(nodes[:shown]) + rest
