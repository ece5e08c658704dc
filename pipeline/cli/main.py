"""The entry point: the list of commands, and how a failure is reported."""

import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.commands import artifacts as commands
from pipeline.cli.commands import deploy as deploy_commands
from pipeline.cli.commands import models as model_commands
from pipeline.cli.commands.bisect import bisect_command
from pipeline.cli.commands.generate import generate_command
from pipeline.cli.commands.hardware_check import hardware_check_command
from pipeline.cli.commands.inspect import inspect_command
from pipeline.cli.commands.profile import profile_command
from pipeline.cli.commands.run import run_command
from pipeline.cli.commands.tune import tune_command
from pipeline.cli.flag_groups import with_groups_spread
from pipeline.errors import InternalError, MachineError, PipelineError, VerificationWarning

app = typer.Typer(
    help="Compile PyTorch, TensorFlow and ONNX models for CUDA or the CPU, and check every build.",
    no_args_is_help=True,
    add_completion=False,
    # Rich would double the time that --help takes.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tvm-pipeline {pipeline.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
    debug: flags.Debug = False,
) -> None:
    pass


_COMMANDS: dict[str, Callable[..., None]] = {
    "compile": model_commands.compile_command,
    "export": model_commands.export_command,
    "run": run_command,
    "generate": generate_command,
    "verify": commands.verify_command,
    "bench": commands.bench_command,
    "profile": profile_command,
    "tune": tune_command,
    "inspect": inspect_command,
    "bisect": bisect_command,
    "bundle": deploy_commands.bundle_command,
    "fetch": deploy_commands.fetch_command,
    "rebuild": deploy_commands.rebuild_command,
    "demo": commands.demo_command,
    "doctor": commands.doctor_command,
    "hardware-check": hardware_check_command,
}
for name, command in _COMMANDS.items():
    app.command(name)(with_groups_spread(command))


def main() -> None:
    warnings.formatwarning = console.format_warning
    warnings.simplefilter("ignore", VerificationWarning)  # The commands' own reports say it.
    warnings.filterwarnings("ignore", "Winograd convolution")
    try:
        app(prog_name="tvm-pipeline")
    except PipelineError as error:
        _fail(error)
    except MemoryError:
        _fail(MachineError("this machine is out of memory.\nFree some, or use a smaller batch."))
    except Exception as error:
        _fail(InternalError(f"{type(error).__name__}: {error}"))


def _fail(error: PipelineError) -> NoReturn:
    message = str(error)
    if "--debug" in sys.argv:
        traceback.print_exc()
    elif isinstance(error, InternalError):
        message += (
            "\nThis is a fault in tvm-pipeline. Please report it, with the output of --debug."
        )
    console.print_error(message)
    # A mismatch has printed its own object, with the figures.
    if "--json" in sys.argv and error.exit_code != 1:
        console.print_json({"error": console.error_object(error)})
    sys.exit(error.exit_code)
