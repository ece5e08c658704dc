"""The commands that start from a model."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.arguments import check_destination, reporting_mismatch, source_options
from pipeline.cli.bisect_command import bisect_line
from pipeline.defaults import EMULATION_LIMIT_SECONDS


def _default_artifact(source: str) -> Path:
    """Beside the model, or in the current folder if the model's is read-only or on a hub."""
    model = Path(source)
    if model.name in ("", ".."):
        model = model.resolve()
    folder = model.parent if os.access(model.parent, os.W_OK) else Path()
    return folder / f"{model.stem if os.path.isfile(model) else model.name}.tvmp"  # noqa: PTH113


def compile_command(
    source: flags.Source,
    target: flags.Target = "auto",
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: MODEL.tvmp, beside the model.")
    ] = None,
    input_shapes: flags.InputShapes = None,
    frontend: flags.Frontend = None,
    model: flags.ModelCode = None,
    model_args: flags.ModelArgs = None,
    trust_pickle: flags.TrustPickle = False,
    signature: flags.Signature = None,
    input_names: flags.InputNames = None,
    output_names: flags.OutputNames = None,
    custom_ops: flags.CustomOps = None,
    opset: flags.Opset = None,
    no_constant_folding: flags.NoConstantFolding = False,
    precision: flags.Precision = "fp32",
    keep_fp32: flags.KeepFp32 = None,
    opt_level: flags.OptLevel = 3,
    no_winograd: flags.NoWinograd = False,
    emit: flags.Emit = None,
    report: flags.Report = None,
    no_verify: flags.NoVerify = False,
    inputs: flags.Inputs = None,
    scale: flags.Scale = None,
    mean: flags.Mean = "0",
    std: flags.Std = "1",
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    seed: flags.Seed = 0,
    emulation_limit: flags.EmulationLimit = EMULATION_LIMIT_SECONDS,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Build a model, verify it and write a .tvmp artifact."""
    from pipeline.cli.reports import build_report

    given = dict(locals())
    output = output or _default_artifact(source)
    check_destination(output, Path(source))
    with (
        reporting_mismatch(as_json, None, lambda: bisect_line(source, given)),
        console.showing_progress() as progress,
    ):
        compiled = pipeline.compile(
            source, target=target, precision=precision, opt_level=opt_level,
            keep_fp32=keep_fp32 or (),
            winograd=not no_winograd, emulation_limit=emulation_limit, device=device,
            threads=threads, emit=emit, report=report, verify=not no_verify, progress=progress,
            **source_options(given),
        )  # fmt: skip
    compiled.save(output)
    if as_json:
        parts = ("target", "inputs", "outputs", "kernels", "verification")
        console.print_json(
            {"artifact": output, **{part: getattr(compiled, part) for part in parts}}
        )
    else:
        console.print_lines(build_report(compiled, output) + [f"Wrote {report}"] * bool(report))


def export_command(
    source: flags.Source,
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    input_shapes: flags.InputShapes = None,
    frontend: flags.Frontend = None,
    model: flags.ModelCode = None,
    model_args: flags.ModelArgs = None,
    trust_pickle: flags.TrustPickle = False,
    signature: flags.Signature = None,
    input_names: flags.InputNames = None,
    output_names: flags.OutputNames = None,
    custom_ops: flags.CustomOps = None,
    opset: flags.Opset = None,
    no_constant_folding: flags.NoConstantFolding = False,
    no_simplify: Annotated[
        bool, Option("--no-simplify", help="Keep the graph as the exporter wrote it.")
    ] = False,
    no_verify: flags.NoVerify = False,
    inputs: flags.Inputs = None,
    scale: flags.Scale = None,
    mean: flags.Mean = "0",
    std: flags.Std = "1",
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Write a model as simplified ONNX, checked against it."""
    from pipeline.cli.reports import export_report
    from pipeline.exporting import export_and_report

    given = dict(locals())
    check_destination(output, Path(source))
    with (
        reporting_mismatch(as_json, None, lambda: bisect_line(source, given)),
        console.showing_progress() as progress,
    ):
        report = export_and_report(
            source, output=output, simplify=not no_simplify, verify=not no_verify,
            progress=progress, **source_options(given),
        )  # fmt: skip
    if as_json:
        counts = {"nodes_before": report.nodes_before, "nodes": report.nodes_after}
        console.print_json(
            {"model": output, "opset": report.opset, **counts, "verification": report.verification}
        )
    else:
        console.print_lines(export_report(report, output, not no_simplify))
