"""The commands that start from an artifact, or from nothing.

Each imports what it needs when it runs, so that `--help` stays quick.
"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.arguments import reporting_mismatch
from pipeline.cli.commands.bisect import bisect_line
from pipeline.cli.flag_groups import (
    CheckFlags,
    InputFlags,
    ReferenceFlags,
    RunFlags,
    flags_given,
    keywords_from,
)
from pipeline.defaults import BENCH_NEW_TOKENS, BENCH_PROMPT_TOKENS, BENCH_SECONDS
from pipeline.errors import MachineError, VerificationWarning


def verify_command(
    artifact: flags.ArtifactFile,
    *,
    data: InputFlags,
    references: ReferenceFlags,
    custom_ops: flags.CustomOps = None,
    checking: CheckFlags,
    as_json: flags.Json = False,
) -> None:
    """Compare an artifact with its references on this machine."""
    from pipeline.cli.reports import verification_report

    given = flags_given(data, checking, custom_ops=custom_ops)
    with (
        reporting_mismatch(as_json, artifact, lambda: bisect_line(artifact, given)),
        console.showing_progress() as progress,
    ):
        verification = pipeline.verify(
            artifact, inputs=data.files(), custom_ops=custom_ops, progress=progress,
            **keywords_from(references, checking),
        )  # fmt: skip
    if as_json:
        console.print_json({"artifact": artifact, "verification": verification})
    else:
        console.print_lines(verification_report(verification))
    if not verification.passed:
        raise typer.Exit(VerificationWarning.exit_code)


def bench_command(
    artifact: flags.ArtifactFile,
    *,
    data: InputFlags,
    references: ReferenceFlags,
    seconds: Annotated[float, Option(help="How long to time each engine.")] = BENCH_SECONDS,
    prompt_tokens: Annotated[
        int | None,
        Option(metavar="N", help=f"For a model that generates. Default: {BENCH_PROMPT_TOKENS}."),
    ] = None,
    new_tokens: Annotated[
        int | None, Option(metavar="N", help=f"After that prompt. Default: {BENCH_NEW_TOKENS}.")
    ] = None,
    entry: flags.Entry = None,
    report: flags.Report = None,
    running: RunFlags,
    as_json: flags.Json = False,
) -> None:
    """Time an artifact beside its references."""
    from pipeline.cli.reports import bench_report

    with console.showing_progress() as progress:
        timings = pipeline.bench(
            artifact, inputs=data.files(), seconds=seconds, report=report, progress=progress,
            prompt_tokens=prompt_tokens, new_tokens=new_tokens,
            entry=entry, **keywords_from(references, running),
        )  # fmt: skip
    if as_json:
        console.print_json({"artifact": artifact, "engines": timings})
    else:
        console.print_lines(bench_report(timings))
        if report:
            console.print_lines([f"Wrote {report}"])


def demo_command(
    folder: Annotated[Path, Argument(help="Where to write.")] = Path("tvm-pipeline-demo"),
    inputs: Annotated[Path | None, Option(metavar="PICTURE", help="Default: a test chart.")] = None,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Compile, verify, run and time the embedded model."""
    from pipeline.cli.reports import bench_report, build_report
    from pipeline.diagnostics.demo.tour import run_demo

    with console.showing_progress() as progress:
        demo = run_demo(folder, inputs, threads, progress)
    if as_json:
        builds = [
            {"artifact": path, "verification": m.verification} for path, m in demo.builds.items()
        ]
        engines = [timing for timings in demo.timings for timing in timings]
        console.print_json(
            {"model": demo.source, "builds": builds, "pictures": demo.pictures, "engines": engines}
        )
        return
    sections = [
        [f"Wrote {demo.source}"],
        *(build_report(model, path) for path, model in demo.builds.items()),
        [
            f"Upscaled on {demo.device}",
            *(f"  {role:8} {path}" for role, path in demo.pictures.items()),
        ],
        *map(bench_report, demo.timings),
    ]
    console.print_lines(["\n\n".join("\n".join(section) for section in sections)])


def doctor_command(as_json: flags.Json = False) -> None:
    """Report what this machine has and lacks."""
    from pipeline.diagnostics.doctor import examine_machine

    findings = examine_machine()
    if as_json:
        console.print_json({"checks": findings})
    else:
        lines = []
        for finding in findings:
            lines.append(f"{finding.status:8} {finding.name:13} {finding.detail}")
            lines += [f"{'':22} {finding.remedy}"] if finding.remedy else []
        console.print_lines(lines)
    if any(finding.status == "missing" for finding in findings):
        raise typer.Exit(MachineError.exit_code)
