"""From what `calibration` names to the model's inputs, one sample at a time."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from PIL import Image

from frontends.graph.ignored_inputs import read_ignored_inputs
from frontends.graph.naming import respelt
from pipeline.data.input_folders import folder_contents, is_numpy
from pipeline.data.onnx_metadata import read_processing
from pipeline.data.onnx_signature import tensor_spec
from pipeline.errors import InputError, UsageError
from pipeline.progress import Progress
from pipeline.quantizing.samples import text_files
from pipeline.quantizing.samples.store import (
    MOST_SAMPLES,
    Arrays,
    OnDisk,
    Samples,
    distinct_share,
    with_some_held_out,
)
from pipeline.runtime.array_files import by_name, read_numpy
from pipeline.runtime.format.signature import as_input, check_names, check_shapes, quoted
from pipeline.runtime.processing.predicting import Preprocessor
from pipeline.wording import counted

# An iterable may be endless.
MOST_READ = 10_000
# With fewer, a batch is cut into parts, and the user is told if they are still too few.
_ENOUGH = 16
# A batch of more bytes is cut too, since memory holds all the activations of one sample.
_LARGEST_BATCH = 1 << 20
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def is_path(calibration: Any) -> bool:
    return isinstance(calibration, str | os.PathLike)


def check_calibration(calibration: Any) -> None:
    """Refuses what no model could take, so that the user need not wait for the export."""
    if is_path(calibration):
        if not (os.fspath(calibration) and Path(calibration).expanduser().exists()):
            raise InputError(f'there are no samples at "{calibration}".\nCheck the path.')
    elif not (isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")):
        raise UsageError(
            f"calibration is a {type(calibration).__name__}.\n"
            "Give a folder, a file, or an iterable of input dicts."
        )


def items_of(calibration: Any) -> Iterator[Any]:
    """A dict or an array is one batch, and not an iterable of samples."""
    is_one = isinstance(calibration, Mapping) or hasattr(calibration, "__array__")
    return iter([calibration]) if is_one else itertools.islice(calibration, MOST_READ)


def read_samples(
    calibration: Any, model: onnx.ModelProto, folder: Path, progress: Progress
) -> Samples:
    """An iterable is read once. Raises `InputError`."""
    reader = _Reader(model)
    if is_path(calibration):
        stream = reader.from_path(Path(calibration).expanduser())
    else:
        numbered = enumerate(items_of(calibration), 1)
        stream = (x for n, item in numbered for x in reader.parts(item, f"calibration sample {n}"))
    samples = distinct_share(_counting(stream, progress), folder / "samples")
    if 0 < len(samples) < _ENOUGH:
        count = -(-2 * _ENOUGH // len(samples))
        parts = (part for sample in samples for part in reader.cut(sample, count))
        samples = distinct_share(parts, folder / "smaller-samples")
    return with_some_held_out(samples, [*_doubts(samples, reader), *reader.notes()])


def _counting(stream: Iterable[Arrays], progress: Progress) -> Iterator[Arrays]:
    progress("reading the samples")
    for count, sample in enumerate(stream, 1):
        if count % 100 == 0:
            progress(f"reading the samples ({count})")
        yield sample


def _doubts(samples: OnDisk[Arrays], reader: "_Reader") -> list[str]:
    if not samples and reader.unreadable:
        raise reader.unreadable[0]
    if len(samples) < 2:
        spent = "" if samples else " A generator that has been read before is empty."
        raise InputError(
            f"the calibration data has {counted(len(samples), 'distinct sample')}, and some must "
            "be held out to measure the error on.\n"
            f"Give at least 2 real samples, and better 100.{spent}"
        )
    if len(samples) < _ENOUGH:
        return [f"{len(samples)} samples are too few to trust the scales or the error. Give 100."]
    return []


class _Reader:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._specs, self._processing = (
            [*map(tensor_spec, model.graph.input)],
            read_processing(model),
        )
        self._preprocessor = Preprocessor(self._specs, self._processing)
        self._ignored = read_ignored_inputs(model)
        self._takes_text = self._processing.tokenizer is not None
        self._has_pictures = self._has_whole_batch = False
        self._short_batches = 0
        self.unreadable: list[InputError] = []

    def notes(self) -> Iterator[str]:
        if self._short_batches > 1:
            yield f"{self._short_batches} batches were left out, being shorter than the model's."
        if self.unreadable:
            cause = str(self.unreadable[0]).splitlines()[0]
            yield f"{counted(len(self.unreadable), 'picture')} left out. The first: {cause}"
        spec, stated = self._preprocessor.picture_input(), self._processing.pictures.normalization
        if self._has_pictures and spec and np.dtype(spec.dtype).kind == "f" and not stated.stated:
            yield (
                "the pictures were scaled to 0..1, since the model declares nothing else. If it is "
                "given other values, they will be clipped: give --mean, --std or --scale."
            )

    def from_path(self, path: Path) -> Iterator[Arrays]:
        files = self._files_in(path) if path.is_dir() else [path]
        if len(files) > MOST_SAMPLES:
            chosen = np.random.default_rng(0).choice(len(files), MOST_SAMPLES, replace=False)
            files = [files[position] for position in chosen]
        for file in files:
            if file.suffix.lower() in text_files.SUFFIXES:
                texts = itertools.islice(text_files.read_texts(file), MOST_READ // len(files))
                yield from (x for text in texts for x in self.parts(text, str(file), is_text=True))
            elif is_numpy(file):
                yield from self.parts(file, str(file))
            else:
                try:
                    arrays = self._picture(file)
                except InputError as error:  # One broken download does not spoil a folder.
                    self.unreadable.append(error)
                else:
                    yield from self.parts(arrays, str(file))

    def _files_in(self, folder: Path) -> list[Path]:
        found = sorted(folder.rglob("*")) if self._takes_text else []
        shown = [x for x in found if not any(p[0] == "." for p in x.relative_to(folder).parts)]
        texts = [x for x in shown if x.suffix.lower() in text_files.SUFFIXES and x.is_file()]
        texts = [x for x in texts if x.stem.lower() not in _ABOUT_THE_DATA]
        if arrays := [*filter(is_numpy, shown)]:
            return arrays
        return texts or folder_contents(folder).inputs

    def parts(self, item: Any, origin: str, is_text: bool = False) -> list[Arrays]:
        """The item as inputs that the model takes. A large batch becomes several."""
        try:
            given = respelt(self._named(item, is_text), [spec.name for spec in self._specs])
            given = {name: value for name, value in given.items() if name not in self._ignored}
            check_names(self._specs, given)
            sample = {spec.name: as_input(spec, given[spec.name]) for spec in self._specs}
            if self._has_whole_batch and self._is_short(sample):  # A loader's last one often is.
                self._short_batches += 1
                return []
            size = sum(array.nbytes for array in sample.values())
            parts = self.cut(sample, -(-size // _LARGEST_BATCH))
            check_shapes(self._specs, [array.shape for array in parts[0].values()])
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error
        self._has_whole_batch = True
        return parts

    def _is_short(self, sample: Arrays) -> bool:
        """Whether it has fewer rows than the model's fixed batch."""
        return all(
            array.ndim == len(spec.shape) > 1
            and isinstance(spec.shape[0], int)
            and len(array) < spec.shape[0]
            for spec, array in zip(self._specs, sample.values(), strict=True)
        )

    def _named(self, item: Any, is_text: bool) -> Mapping[str, Any]:
        words = item if isinstance(item, tuple) and item else (item,)
        if is_text or (self._takes_text and all(isinstance(each, str) for each in words)):
            return self._preprocessor.text_encoder.sample([item], truncate=True).inputs
        if is_path(item) and is_numpy(Path(item)):
            content = read_numpy(Path(item), mapped=True)
            item = by_name(self._specs, content) if isinstance(content, dict) else content
        if is_path(item) or isinstance(item, Image.Image):
            return self._picture(item)
        if isinstance(item, Mapping):
            return item
        names = [spec.name for spec in self._specs]
        if len(ordered := item if isinstance(item, tuple | list) else [item]) != len(names):
            raise InputError(
                f"it has {counted(len(ordered), 'array')}, but the model takes {quoted(names)}.\n"
                "Give a dict or a .npz file with those names."
            )
        return dict(zip(names, ordered, strict=True))

    def _picture(self, source: Any) -> Arrays:
        self._has_pictures = True
        return self._preprocessor.picture(source).inputs

    def cut(self, sample: Arrays, count: int) -> list[Arrays]:
        """About so many parts along the first axis, or as many as a fixed batch needs.

        The sample stays whole unless all inputs share that axis and the model takes the parts.
        """
        axes = {spec.shape[:1] for spec in self._specs}
        lengths = {array.shape[:1] for array in sample.values()}
        if len(axes) != 1 or len(lengths) != 1 or () in axes | lengths:
            return [sample]
        ((axis,),), ((length,),) = axes, lengths
        rows = axis if isinstance(axis, int) else -(-length // max(count, 1))
        if not 0 < rows < length:
            return [sample]
        starts = range(0, length - rows + 1, rows)
        parts = [{name: x[at : at + rows] for name, x in sample.items()} for at in starts]
        try:
            check_shapes(self._specs, [array.shape for array in parts[0].values()])
        except InputError:
            return [sample]
        return parts
