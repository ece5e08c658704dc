"""Tuning records: JSON Lines that are only ever appended to. docs/formats.md has the format."""

import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pipeline.errors import InternalError, UsageError
from pipeline.runtime.gpus import query_driver
from pipeline.runtime.host import default_threads
from pipeline.settings import RecordFiles
from targets.cpu.spec import CpuSpec, processor_name
from targets.link.toolchain import cache_folder
from targets.options import BuildOptions, TargetSpec
from targets.tuning.messages import Choice

VERSION = 1
# `cat` joins the next file's first record to a last line that has no end.
_START = re.compile(r'(?=\{\s*"version")')


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Record:
    """On `device`, one call of `candidate` took `ms`, and one of the rule's choice `rule_ms`.

    A winner is `confirmed` once it has also won inside a model. `threads` is None on a GPU.
    `sizes` are those that a dynamic kernel was measured at, and are empty for the defaults.
    """

    kernel: str
    shapes: tuple[str, ...]
    precision: str
    target: str
    device: str
    threads: int | None
    rule: str
    candidate: str
    rule_ms: float
    ms: float
    tried: tuple[str, ...]
    confirmed: bool
    time: str = field(default_factory=now)
    sizes: tuple[int, ...] = ()
    are_sizes_requested: bool = False

    @property
    def choice(self) -> Choice:
        return Choice(self.kernel, self.candidate, self.tried, self.sizes, self.are_sizes_requested)


def target_key(target: TargetSpec) -> str:
    """GPUs of one architecture and different sizes want different tiles."""
    if isinstance(target, CpuSpec):
        return f"cpu:{target.base_level}"  # An extension changes only the kernels on integers.
    # The host plays no part, so what was tuned on a Jetson applies to a build for it elsewhere.
    return f"{target.label.partition('@')[0]} with {target.multiprocessors} multiprocessors"


def record_paths(files: RecordFiles) -> list[Path]:
    if files is None:
        return [cache_folder() / "tuning.jsonl"]
    listed = [files] if isinstance(files, str | os.PathLike) else files
    if not (isinstance(listed, Sequence) and all(isinstance(f, str | os.PathLike) for f in listed)):
        raise UsageError(f"records is {files!r}.\nGive a file's path, or a list of them.")
    return [*map(Path, listed)]


def read_records(files: RecordFiles) -> list[Record]:
    """The oldest first. A file that the user names must be there; the cache's need not."""
    records: list[Record] = []
    for path in record_paths(files):
        try:
            content = path.read_bytes()
        except OSError as error:
            if files is None:
                continue
            raise UsageError(
                f"cannot read the records in {path}: {error.strerror}.\n"
                "Check the path, or write them with `tvm-pipeline tune --records`."
            ) from error
        records += _parsed(path, content)
    return sorted(records, key=lambda record: record.time)


def _parsed(path: Path, content: bytes) -> Iterator[Record]:
    text = content.decode(errors="replace").replace("\ufeff", "")
    torn, later = [], []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        for part in filter(str.strip, _START.split(line)):
            try:
                data = json.loads(part)
                if data["version"] > VERSION:
                    later.append(number)
                else:
                    yield _record(data)
            except (ValueError, LookupError, TypeError, RecursionError):
                torn.append(number)
    for numbers, why in ((torn, "torn, or not a record"), (later, "from a later release")):
        if numbers:
            others = f", and {len(numbers) - 1} more like it" if len(numbers) > 1 else ""
            warnings.warn(f"skipped line {numbers[0]} of {path}{others}: {why}.", stacklevel=1)


def _record(data: dict[str, Any]) -> Record:
    """Keys that a later release added within the same version are ignored. Sizes are optional."""
    data = {"sizes": (), **data, "are_sizes_requested": bool(data.get("are_sizes_requested"))}
    values = {each.name: data[each.name] for each in dataclasses.fields(Record)}
    values |= {name: tuple(map(str, values[name])) for name in ("shapes", "tried")}
    values["sizes"] = tuple(values["sizes"])
    record = Record(**values)
    texts = record.kernel, record.target, record.device, record.rule, record.candidate, record.time
    if not all(isinstance(text, str) for text in texts):
        raise TypeError
    if not all(0 < ms < math.inf for ms in (record.ms, record.rule_ms)):
        raise ValueError
    if not all(isinstance(size, int) and 0 < size < 2**63 for size in record.sizes):
        raise ValueError
    return record


def check_writable(path: Path) -> None:
    _append(path, b"")


def append_record(path: Path, record: Record) -> None:
    if "emulator" in record.device.lower():
        raise InternalError("an emulator's time was about to be recorded.")
    _append(path, json.dumps({"version": VERSION, **dataclasses.asdict(record)}).encode() + b"\n")


def _append(path: Path, line: bytes) -> None:
    """Appends the line in one write, so that the lines of runs that share a file stay whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            is_torn = line and size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if is_torn else line)
    except OSError as error:
        raise UsageError(
            f"cannot write records to {path}: {error.strerror}.\nName another file with --records."
        ) from error


def choices_of(records: Iterable[Record]) -> tuple[Choice, ...]:
    """Turns records, least trusted first, into choices, most trusted first for each kernel."""
    best_first = dict.fromkeys(record.choice for record in reversed([*records]))
    return tuple(sorted(best_first, key=lambda choice: choice.key))


def with_records(
    options: BuildOptions, records: Sequence[Record], threads: int | None
) -> BuildOptions:
    """Gives each plan the choices of its own records.

    Records for the whole target go to the main plan.
    """
    main, *others = options.plans()
    choices = _choices_for(main, {target_key(options.target)}, records, threads)
    other_choices = tuple(_choices_for(plan, set(), records, threads) for plan in others)
    if not (choices or any(other_choices)):
        return options
    return dataclasses.replace(options, choices=choices, other_choices=other_choices)


def _choices_for(
    options: BuildOptions, other_keys: set[str], records: Sequence[Record], threads: int | None
) -> tuple[Choice, ...]:
    """Records from this machine's kind of device count most, then those with as many threads."""
    target = options.target
    suitable = [record for record in records if record.target in {target_key(target), *other_keys}]
    if not suitable or not options.uses_own_kernels:
        return ()
    if isinstance(target, CpuSpec):
        suitable = [record for record in suitable if target.processor in ("", record.device)]
        here = {processor_name()}
    else:
        here = {gpu.name for gpu in query_driver().gpus}
    threads = threads or default_threads()
    suitable.sort(key=lambda record: (record.device in here, record.threads == threads))
    return choices_of(suitable)
