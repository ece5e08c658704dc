"""Results go to standard output; progress and errors to standard error. Pipes get plain text."""

import argparse
import dataclasses
import json
import os
import signal
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

from pipeline.errors import PipelineError
from pipeline.progress import Progress

_PROGRESS_SECONDS = 2


def printable(text: str) -> str:
    """Names come from the model. They must not steer the terminal, or fail to encode."""
    return encodable("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text))


def encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_lines(lines: Sequence[str]) -> None:
    print(printable("\n".join(lines)), flush=True)


def print_json(value: Any) -> None:
    def plain(item: Any) -> Any:
        return (
            dataclasses.asdict(item)
            if dataclasses.is_dataclass(item) and not isinstance(item, type)
            else str(item)
        )

    print(json.dumps(value, indent=2, default=plain), flush=True)


def error_object(error: Exception) -> dict[str, str]:
    return {"type": type(error).__name__, "message": str(error)}


def print_error(message: str) -> None:
    indented = textwrap.indent(printable(message), " " * len("error: ")).lstrip()
    print(f"error: {indented}", file=sys.stderr)


def format_warning(message: Warning | str, *_where: object, **_line: object) -> str:
    # On a terminal, it takes the place of the progress line.
    clear_line = "\r\x1b[K" if sys.stderr.isatty() else ""
    return f"{clear_line}warning: {printable(str(message))}\n"


def run_script(run: Callable[[argparse.Namespace], int], arguments: argparse.Namespace) -> NoReturn:
    """Run a bundle's script, and report a failure as the commands do."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly, as when piped into `head`.
    warnings.formatwarning = format_warning
    try:
        sys.exit(run(arguments))
    except PipelineError as error:
        print_error(str(error))
        if arguments.json:
            print_json({"error": error_object(error)})
        sys.exit(error.exit_code)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]


@contextmanager
def keeping_output_clean() -> Iterator[None]:
    """Ray tells of a lost node on standard output, and in colour even in a pipe."""
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    with redirect_stdout(sys.stderr):
        yield


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda step: print(f"{printable(step)}...", file=sys.stderr, flush=True)
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
    )
    # A descriptor of its own, since standard error is silenced while a framework runs.
    with (
        os.fdopen(os.dup(sys.stderr.fileno()), "w") as terminal,
        progress.Progress(
            *columns,
            console=Console(file=terminal),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as display,
    ):
        task = display.add_task("starting")
        yield lambda step: display.update(task, description=printable(step))


class Counter:
    """Progress on standard error: one line on a terminal, and else a line now and then."""

    def __init__(self, start: str) -> None:
        self._start, self._is_terminal = start, sys.stderr.isatty()
        self._shown_at = time.monotonic()

    def __enter__(self) -> "Counter":
        if self._is_terminal:
            self._print(self._start)
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def show(self, text: str, is_last: bool) -> None:
        if self._is_terminal or is_last or time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            self._print(text)

    def clear(self) -> None:
        if self._is_terminal:
            self._print("")

    def _print(self, text: str) -> None:
        start, end = ("\r\x1b[K", "") if self._is_terminal else ("", "\n")
        print(start + text, end=end, file=sys.stderr, flush=True)
        self._shown_at = time.monotonic()
