"""The commands that start from a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.arguments import check_destination, reporting_mismatch
from pipeline.cli.commands.bisect import bisect_line
from pipeline.cli.flag_groups import (
    BuildFlags,
    CheckFlags,
    InputFlags,
    QuantizeFlags,
    SourceFlags,
    ToleranceFlags,
    flags_given,
    keywords_from,
)
from pipeline.compiling.destinations import default_artifact
from pipeline.errors import UsageError


def compile_command(
    sources: flags.Sources,
    *,
    targets: flags.Targets = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="The file, or a folder for several builds. Default: MODEL.tvmp, beside the model.",
        ),
    ] = None,
    reading: SourceFlags,
    building: BuildFlags,
    quantizing: QuantizeFlags,
    ray: flags.Ray = None,
    jobs: Annotated[
        int | None, Option(metavar="N", help="Local builds at a time. Default: one for each core.")
    ] = None,
    emit: flags.Emit = None,
    report: flags.Report = None,
    no_source: flags.NoSource = False,
    no_verify: flags.NoVerify = False,
    data: InputFlags,
    checking: CheckFlags,
    as_json: flags.Json = False,
) -> None:
    """Build models, verify them and write .tvmp artifacts."""
    from pipeline.cli.reports import build_object, build_report
    from pipeline.runtime.format.artifact import check_artifact_path

    groups, targets = (reading, building, quantizing, data, checking), targets or ["auto"]
    options = keywords_from(*groups, verify=not no_verify)
    if len(sources) > 1 or len(targets) > 1 or ray is not None:
        if emit or report:
            raise UsageError(
                f"{'--emit' if emit else '--report'} is for one build on this machine.\n"
                "Give one model and one target, without --ray."
            )
        options |= {"targets": targets, "output": output, "ray": ray, "jobs": jobs}
        return _compile_many(sources, options | {"source": not no_source}, as_json)

    (source,), (target,) = sources, targets
    given = flags_given(*groups, target=None if target == "auto" else target)
    output = output or default_artifact(source)
    check_destination(output, source, options)
    check_artifact_path(output)
    with (
        reporting_mismatch(as_json, None, lambda: bisect_line(source, given)),
        console.showing_progress() as progress,
    ):
        compiled = pipeline.compile(
            source, target=target, emit=emit, report=report, progress=progress, **options
        )
    compiled.save(output, source=not no_source)
    if as_json:
        console.print_json(build_object(compiled, output, not no_source))
    else:
        console.print_lines(build_report(compiled, output, not no_source))
        if report:
            console.print_lines([f"Wrote {report}"])


def _compile_many(sources: list[str], options: dict[str, Any], as_json: bool) -> None:
    from pipeline.cli.reports import batch_report

    with console.keeping_output_clean(), console.showing_progress() as progress:
        outcomes = pipeline.compile_many(sources, progress=progress, **options)
    for outcome in outcomes:
        if outcome.error:
            console.print_error(f"{outcome.source} for {outcome.target}: {outcome.error}")
    if as_json:
        builds = [vars(o) | {"error": o.error and console.error_object(o.error)} for o in outcomes]
        console.print_json({"builds": builds})
    else:
        console.print_lines(batch_report(outcomes))
    if codes := [outcome.error.exit_code for outcome in outcomes if outcome.error]:
        raise Exit(max(codes))


def export_command(
    source: flags.Source,
    *,
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    reading: SourceFlags,
    precision: flags.ExportPrecision = "fp32",
    quantizing: QuantizeFlags,
    no_simplify: Annotated[
        bool, Option("--no-simplify", help="Keep the graph as the exporter wrote it.")
    ] = False,
    no_verify: flags.NoVerify = False,
    data: InputFlags,
    checking: ToleranceFlags,
    as_json: flags.Json = False,
) -> None:
    """Write a model as simplified ONNX, checked against it."""
    from pipeline.cli.reports import export_report
    from pipeline.source.exporting import ExportSettings, export_and_report

    groups = reading, data, checking
    check_destination(output, source, {})
    with (
        reporting_mismatch(as_json, None, lambda: bisect_line(source, flags_given(*groups))),
        console.showing_progress() as progress,
    ):
        settings = ExportSettings(
            output=output, simplify=not no_simplify, verify=not no_verify, progress=progress,
            precision=precision, **keywords_from(*groups, quantizing),
        )  # fmt: skip
        report = export_and_report(source, settings)
    if as_json:
        counts = {"nodes_before": report.nodes_before, "nodes": report.nodes_after}
        console.print_json(
            {"model": output, "opset": report.opset, **counts, "verification": report.verification}
        )
    else:
        console.print_lines(export_report(report, output, not no_simplify))
