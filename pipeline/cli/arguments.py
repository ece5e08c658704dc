"""What several commands do with their arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli import console, flags
from pipeline.errors import UsageError, VerificationError

if TYPE_CHECKING:
    from pipeline.data.input_files import InputFiles


def input_files(
    entries: list[str] | None, scale: str | None, mean: str, std: str
) -> "InputFiles | None":
    from pipeline.data.input_files import InputFiles
    from pipeline.data.pictures import Normalization

    factor, *extra = (None,) if scale is None else flags.parse_numbers("--scale", scale)
    if extra:
        raise UsageError("--scale takes one number.\nUse --std for a factor for each channel.")
    means, deviations = flags.parse_numbers("--mean", mean), flags.parse_numbers("--std", std)
    return InputFiles(entries, Normalization(factor, means, deviations)) if entries else None


def check_destination(output: Path, source: Path) -> None:
    if output.is_dir():
        raise UsageError(f"{output} is a folder.\nName the file to write with -o.")
    if output.exists() and source.exists() and output.samefile(source):
        raise UsageError(
            f"writing {output} would destroy the file that it is made from.\n"
            "Choose another with -o."
        )


@contextmanager
def reporting_mismatch(as_json: bool, artifact: Path | None) -> Iterator[None]:
    from pipeline.cli.reports import verification_report

    try:
        yield
    except VerificationError as error:
        if as_json:
            console.print_json({"artifact": artifact, "verification": error.verification})
        else:
            console.print_lines(verification_report(error.verification))
        raise
