"""The user's files that a command reads, none of which it may replace."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.data.input_files import InputFiles
from pipeline.errors import ModelError

_NAMING_FILES = ("model", "custom_ops", "records", "example_inputs")


def files_read(source: Any, options: Mapping[str, Any]) -> Iterator[Path]:
    """`options` are those of `compile`. Some of the paths may name nothing."""
    for value in (source, *(options.get(name) for name in _NAMING_FILES)):
        yield from _paths(value)
    for value in (options.get("labels"), options.get("calibration")):
        if isinstance(value, str | os.PathLike):
            yield Path(value).expanduser()
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113
        yield from _external_data(Path(source))


def _paths(value: Any) -> Iterator[Path]:
    if isinstance(value, InputFiles):
        yield from value.possible_paths()
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths(item)
    elif isinstance(value, str | os.PathLike):
        yield Path(value).expanduser()
        yield Path(os.fspath(value).rpartition(":")[0]).expanduser()  # Of `net.py:Net`.


def _external_data(model: Path) -> Iterator[Path]:
    from frontends.graph.onnx_file import read_onnx
    from frontends.graph.storage import OWN_FILE, external_tensors

    with contextlib.suppress(ModelError, OSError):  # It is not ONNX.
        entries = (e for tensor in external_tensors(read_onnx(model)) for e in tensor.external_data)
        for location in {entry.value for entry in entries if entry.key == "location"} - {OWN_FILE}:
            yield from (model.parent / location, model.resolve().parent / location)
