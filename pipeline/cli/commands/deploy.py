"""The commands that ready an artifact for another machine or another release."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.arguments import check_destination, reporting_mismatch
from pipeline.cli.flag_groups import (
    CheckFlags,
    InputFlags,
    QuantizeFlags,
    RebuildFlags,
    keywords_from,
)


def bundle_command(
    artifact: flags.ArtifactFile,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    for_: Annotated[
        str | None,
        Option("--for", metavar="SERVER", help="triton: write into a Triton model repository."),
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's name in the server. Default: the artifact's.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Write a folder that runs an artifact from Python, C++, Docker or Triton."""
    from pipeline.deploy.bundling import write_bundle

    bundled = write_bundle(artifact, output, for_, name)
    facts: dict[str, object] = {"artifact": artifact, "bundle": output}
    reason = bundled.why_no_batching
    if for_:
        facts |= {"name": bundled.folder.name, "batching": not reason, "why_no_batching": reason}
        batching = f"off, because {reason}" if reason else "on, as the rows are proved independent"
        lines = [
            f"Wrote {bundled.folder}. Dynamic batching is {batching}.",
            f"  pip install -r {shlex.quote(str(bundled.folder / 'requirements.txt'))}",
            f"  tritonserver --model-repository {shlex.quote(str(output))}",
        ]
    else:
        example = bundled.example
        lines = [
            f"Wrote {output}. In it:",
            f"  Python  pip install -r requirements.txt && python run.py {example}",
            f"  C++     cmake -B build && cmake --build build && build/{bundled.cpp_example}",
            "  Docker  docker build -t model .",
        ]
    if as_json:
        console.print_json(facts)
    else:
        console.print_lines(lines)


def fetch_command(
    target: Annotated[str, Argument(help="As for compile, such as arm64 or jetson-orin.")],
    as_json: flags.Json = False,
) -> None:
    """Download TVM's runtime for another processor, to bundle and verify builds for it."""
    with console.showing_progress() as progress:
        progress("downloading")
        libraries = pipeline.fetch(target)
    if as_json:
        console.print_json({"target": target, "libraries": libraries})
    else:
        console.print_lines([f"TVM's runtime for {target}:", *(f"  {path}" for path in libraries)])


def rebuild_command(
    artifact: flags.ArtifactFile,
    *,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: the artifact itself.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="TARGET", help="As for compile. Default: the artifact's own.")
    ] = None,
    building: RebuildFlags,
    quantizing: QuantizeFlags,
    custom_ops: flags.CustomOps = None,
    labels: flags.Labels = None,
    no_verify: flags.NoVerify = False,
    data: InputFlags,
    checking: CheckFlags,
    as_json: flags.Json = False,
) -> None:
    """Compile an artifact again from the ONNX inside it."""
    from pipeline.cli.reports import build_object, build_report
    from pipeline.runtime.format.artifact import check_artifact_path

    keywords = keywords_from(building, quantizing, data, checking, target=target)
    keywords |= {"custom_ops": custom_ops, "labels": labels}
    if output:  # It may be the artifact itself, whose source the new one keeps.
        check_destination(output, None, keywords)
        check_artifact_path(output)
    with reporting_mismatch(as_json, None), console.showing_progress() as progress:
        model = pipeline.rebuild(artifact, verify=not no_verify, progress=progress, **keywords)
    model.save(output := output or artifact)
    if as_json:
        console.print_json(build_object(model, output))
    else:
        console.print_lines(build_report(model, output))
