"""The `bisect` command, and the line that other commands print to suggest it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.arguments import check_destination
from pipeline.cli.flag_groups import (
    CheckFlags,
    InputFlags,
    QuantizeFlags,
    RebuildFlags,
    SourceFlags,
    flags_given,
    keywords_from,
)
from pipeline.errors import VerificationError
from pipeline.wording import counted

if TYPE_CHECKING:
    from pipeline.diagnostics.bisection.bisecting import Bisection


def bisect_command(
    source: Annotated[str, Argument(metavar="MODEL", help="A model of any kind, or a .tvmp file.")],
    *,
    target: Annotated[
        str | None,
        Option("--target", metavar="TARGET", help="Default: an artifact's own, or auto."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The reproducer's folder. Default: MODEL-bisect."),
    ] = None,
    reading: SourceFlags,
    building: RebuildFlags,
    quantizing: QuantizeFlags,
    data: InputFlags,
    checking: CheckFlags,
    as_json: flags.Json = False,
) -> None:
    """Find the stage and the node at which the outputs go wrong."""
    from pipeline.diagnostics.bisection.trials import EXPECTED_FILE, INPUTS_FILE, MODEL_FILE

    groups = reading, building, quantizing, data, checking
    keywords, given = keywords_from(*groups, target=target), flags_given(*groups, target=target)
    output = output or Path(f"{Path(source).resolve().stem}-bisect")
    for name in (MODEL_FILE, INPUTS_FILE, EXPECTED_FILE):
        check_destination(output / name, source, keywords)
    with console.showing_progress() as progress:
        found = pipeline.bisect(source, output=output, progress=progress, **keywords)
    remedy = _compile_line(source, given, found.keep_fp32) if found.keep_fp32 else None
    if as_json:
        console.print_json({**vars(found), "compile_command": remedy})
    else:
        console.print_lines(bisection_report(found, remedy))
    if found.stage:
        raise typer.Exit(VerificationError.exit_code)


def bisection_report(found: "Bisection", remedy: str | None) -> list[str]:
    from pipeline.cli.reports import verification_report

    lines = verification_report(found.verification)
    if not found.stage:
        return [*lines, "There is no mismatch to look for."]
    lines += ["Where it starts", f"  stage    {found.stage}", f"  cause    {found.cause}"]
    if found.node:
        lines.append(f'  node     "{found.node}" ({found.op_type})')
    lines += (f"  kernel   {name}" for name in found.kernels)
    lines += (f"  {note}" for note in found.notes)
    if found.reproducer:
        lines.append(f"Wrote {found.reproducer}, its inputs and its right outputs. To see it fail:")
        lines += (f"  {command}" for command in found.commands)
    if remedy:
        count = counted(len(found.keep_fp32), "node")
        lines += [f"With {count} in fp32, the whole model passes. To build it:", f"  {remedy}"]
    return lines


def bisect_line(source: object, given: dict[str, Any]) -> str:
    """The command that looks into a failure of the command whose flags were `given`."""
    from pipeline.diagnostics.bisection.trials import command_line

    return command_line("bisect", source, given)


def _compile_line(source: str, given: dict[str, Any], kept: tuple[str, ...]) -> str:
    from pipeline.diagnostics.bisection.trials import command_line
    from pipeline.diagnostics.inspection.describing import names_artifact

    command = "rebuild" if names_artifact(source) else "compile"
    return command_line(command, source, given | {"keep_fp32": kept})
