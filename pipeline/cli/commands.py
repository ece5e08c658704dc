"""The commands. Each imports what it needs when it runs, so that `--help` stays quick."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import pipeline
from pipeline.cli import console, flags
from pipeline.defaults import BENCH_SECONDS, EMULATION_LIMIT_SECONDS
from pipeline.errors import MachineError, UsageError, VerificationError

if TYPE_CHECKING:
    from pipeline.data.input_files import InputFiles


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tvm-pipeline {pipeline.__version__}")
        raise typer.Exit


def root(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
    debug: flags.Debug = False,
) -> None:
    pass


def _input_files(
    entries: list[str] | None, scale: str | None, mean: str, std: str
) -> "InputFiles | None":
    from pipeline.data.input_files import InputFiles
    from pipeline.data.pictures import Normalization

    factor, *extra = (None,) if scale is None else flags.parse_numbers("--scale", scale)
    if extra:
        raise UsageError("--scale takes one number.\nUse --std for a factor for each channel.")
    means, deviations = flags.parse_numbers("--mean", mean), flags.parse_numbers("--std", std)
    return InputFiles(entries, Normalization(factor, means, deviations)) if entries else None


def _default_artifact(model: Path) -> Path:
    """Beside the model, or in the current folder if the model's is read-only."""
    folder = model.parent if os.access(model.parent, os.W_OK) else Path()
    return folder / f"{model.stem}.tvmp"


def _check_destination(output: Path, source: Path) -> None:
    if output.is_dir():
        raise UsageError(f"{output} is a folder.\nName the file to write with -o.")
    if output.exists() and source.exists() and output.samefile(source):
        raise UsageError(
            f"writing {output} would destroy the file that it is made from.\n"
            "Choose another with -o."
        )


@contextmanager
def _reporting_mismatch(as_json: bool, artifact: Path | None) -> Iterator[None]:
    from pipeline.cli.reports import verification_report

    try:
        yield
    except VerificationError as error:
        if as_json:
            console.print_json({"artifact": artifact, "verification": error.verification})
        else:
            console.print_lines(verification_report(error.verification))
        raise


def compile_command(
    model: flags.ModelFile,
    target: flags.Target = "auto",
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: MODEL.tvmp, beside the model.")
    ] = None,
    input_shapes: flags.InputShapes = None,
    precision: flags.Precision = "fp32",
    opt_level: flags.OptLevel = 3,
    no_winograd: flags.NoWinograd = False,
    emit: flags.Emit = None,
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

    output = output or _default_artifact(model)
    _check_destination(output, model)
    with _reporting_mismatch(as_json, None), console.showing_progress() as progress:
        compiled = pipeline.compile(
            model,
            target=target,
            input_shapes=flags.parse_input_shapes(input_shapes),
            example_inputs=_input_files(inputs, scale, mean, std),
            precision=precision,
            opt_level=opt_level,
            winograd=not no_winograd,
            verify=not no_verify,
            atol=atol,
            rtol=rtol,
            seed=seed,
            emulation_limit=emulation_limit,
            device=device,
            threads=threads,
            emit=emit,
            progress=progress,
        )
    compiled.save(output)
    if as_json:
        parts = ("target", "inputs", "outputs", "kernels", "verification")
        console.print_json(
            {"artifact": output, **{part: getattr(compiled, part) for part in parts}}
        )
    else:
        console.print_lines(build_report(compiled, output))


def export_command(
    model: flags.ModelFile,
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    input_shapes: flags.InputShapes = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Write the upgraded, folded ONNX that compile builds."""
    from pipeline.runtime.files import replacing

    _check_destination(output, model)
    clean = pipeline.export(model, input_shapes=flags.parse_input_shapes(input_shapes))
    with replacing(output) as file:
        file.write(clean.SerializeToString())
    if as_json:
        console.print_json({"model": output, "nodes": len(clean.graph.node)})
    else:
        console.print_lines([f"Wrote {output} ({len(clean.graph.node)} nodes)"])


def run_command(
    artifact: flags.ArtifactFile,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .npz, a .npy or a picture to write.")
    ] = None,
    scale: flags.Scale = None,
    mean: flags.Mean = "0",
    std: flags.Std = "1",
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Run an artifact on arrays or a picture."""
    from pipeline.data.output_files import check_output_path, write_outputs
    from pipeline.data.pictures import Normalization

    model = pipeline.load(artifact, device=device, threads=threads)
    files = _input_files(inputs, scale, mean, std)
    if files is None and model.inputs:
        takes = ", ".join(map(str, model.inputs))
        raise UsageError(
            f"the model takes {takes}.\nGive a .npz, a .npy or a picture with --inputs."
        )
    if output:
        _check_destination(output, artifact)
        check_output_path(output, [spec.name for spec in model.outputs])
    arrays = files.read(model.inputs) if files else {}
    with console.showing_progress() as progress:
        progress(f"running on {model.device}")
        results = model.run(arrays)
    if output:
        normalization = files.normalization if files else Normalization()
        write_outputs(
            output, results, normalization, files.luma_source(model.inputs) if files else None
        )
    specs = [
        pipeline.TensorSpec(name, array.dtype.name, array.shape) for name, array in results.items()
    ]
    if as_json:
        console.print_json(
            {"artifact": artifact, "device": model.device, "outputs": specs, "file": output}
        )
    else:
        ending = f"Wrote {output}" if output else "Nothing was written; name a file with -o."
        console.print_lines(
            [f"Ran on {model.device}", *(f"  output {spec}" for spec in specs), ending]
        )


def verify_command(
    artifact: flags.ArtifactFile,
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
    """Compare an artifact with onnxruntime on this machine."""
    from pipeline.cli.reports import verification_report

    with _reporting_mismatch(as_json, artifact), console.showing_progress() as progress:
        verification = pipeline.verify(
            artifact, inputs=_input_files(inputs, scale, mean, std), device=device, threads=threads,
            atol=atol, rtol=rtol, seed=seed, emulation_limit=emulation_limit, progress=progress,
        )  # fmt: skip
    if as_json:
        console.print_json({"artifact": artifact, "verification": verification})
    else:
        console.print_lines(verification_report(verification))


def bench_command(
    artifact: flags.ArtifactFile,
    inputs: flags.Inputs = None,
    scale: flags.Scale = None,
    mean: flags.Mean = "0",
    std: flags.Std = "1",
    seed: flags.Seed = 0,
    seconds: Annotated[float, Option(help="How long to time each engine.")] = BENCH_SECONDS,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Time an artifact beside onnxruntime."""
    from pipeline.cli.reports import bench_report

    with console.showing_progress() as progress:
        timings = pipeline.bench(
            artifact, inputs=_input_files(inputs, scale, mean, std), device=device, threads=threads,
            seconds=seconds, seed=seed, progress=progress,
        )  # fmt: skip
    if as_json:
        console.print_json({"artifact": artifact, "engines": timings})
    else:
        console.print_lines(bench_report(timings))


def demo_command(
    folder: Annotated[Path, Argument(help="Where to write.")] = Path("tvm-pipeline-demo"),
    inputs: Annotated[Path | None, Option(metavar="PICTURE", help="Default: a test chart.")] = None,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Compile, verify, run and time the embedded model."""
    from pipeline.cli.reports import bench_report, build_report
    from pipeline.demo.tour import run_demo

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


def doctor_command(as_json: flags.Json = False, debug: flags.Debug = False) -> None:
    """Report what this machine has and lacks."""
    from pipeline.diagnosis import examine_machine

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


COMMANDS: dict[str, Callable[..., None]] = {
    "compile": compile_command,
    "export": export_command,
    "run": run_command,
    "verify": verify_command,
    "bench": bench_command,
    "demo": demo_command,
    "doctor": doctor_command,
}
