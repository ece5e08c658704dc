"""Keep a fair share of a stream of samples on disk, and hold some out of calibration."""

import contextlib
import hashlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from pipeline.errors import InputError
from pipeline.verification.oracle.reference import ReferenceFailure

Arrays = dict[str, np.ndarray]
Item = TypeVar("Item")

# More would take longer, and hardly move a scale. One in four is held out.
MOST_SAMPLES, _HELD_OUT_EVERY = 320, 4


@dataclass(frozen=True)
class OnDisk(Generic[Item]):
    """Items in a scratch file of ours. Only the one that is being read is in memory."""

    path: Path
    offsets: tuple[int, ...]

    @staticmethod
    def written(items: Iterable[Any], path: Path) -> "OnDisk[Any]":
        return OnDisk(path, tuple(_appended(item, path) for item in items))

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Item]:
        for offset in self.offsets:
            with self.path.open("rb") as file:
                file.seek(offset)
                yield pickle.load(file)

    def first(self, count: int) -> "OnDisk[Item]":
        return OnDisk(self.path, self.offsets[:count])


def _appended(item: Any, path: Path) -> int:
    with path.open("ab") as file:
        offset = file.tell()
        pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
    return offset


@dataclass(frozen=True)
class Samples:
    """All parts are in one file. `trial` has the inputs that verification will start with.

    With nothing to calibrate on, those are also the ones that are held out.
    """

    calibration: OnDisk[Arrays]
    held_out: OnDisk[Arrays]
    trial: OnDisk[Arrays]
    notes: tuple[str, ...] = ()

    @property
    def are_real(self) -> bool:
        return bool(self.calibration)

    @property
    def path(self) -> Path:
        return self.held_out.path

    def moved_to(self, path: Path) -> "Samples":
        parts = self.calibration, self.held_out, self.trial
        calibration, held_out, trial = (OnDisk[Arrays](path, each.offsets) for each in parts)
        return Samples(calibration, held_out, trial, self.notes)


def distinct_share(samples: Iterable[Arrays], path: Path) -> OnDisk[Arrays]:
    """Those with the smallest digests, in that order.

    So the choice is even over a sorted stream and the same in any order, and a sample that comes
    twice cannot be both calibrated on and held out.
    """
    kept: dict[bytes, int] = {}
    for sample in samples:
        digest = _digest(sample)
        if digest in kept or (len(kept) == MOST_SAMPLES and digest > max(kept)):
            continue
        kept[digest] = _appended(sample, path)
        if len(kept) > MOST_SAMPLES:
            del kept[max(kept)]
    return OnDisk(path, tuple(kept[digest] for digest in sorted(kept)))


def with_some_held_out(samples: OnDisk[Arrays], notes: Sequence[str] = ()) -> Samples:
    held_out = samples.offsets[::_HELD_OUT_EVERY]
    others = tuple(offset for offset in samples.offsets if offset not in held_out)
    return Samples(
        OnDisk(samples.path, others), OnDisk(samples.path, held_out), samples.first(0), tuple(notes)
    )


@contextlib.contextmanager
def blaming_the_samples() -> Iterator[None]:
    """For running the float model on them."""
    try:
        yield
    except ReferenceFailure as failure:
        raise InputError(
            f"on a calibration sample, {failure}\nGive only samples that the model runs on."
        ) from failure


def refuse_unless_finite(sample: Arrays, reached: str) -> None:
    for name, array in sample.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(
                f'a calibration sample has NaN or infinity in input "{name}", and it reaches '
                f"{reached}.\nLeave such samples out: no scale or error can be taken from them."
            )


def _digest(sample: Arrays) -> bytes:
    digest = hashlib.sha256()
    for array in sample.values():
        digest.update(repr(array.shape).encode())
        digest.update(array.tobytes())
    return digest.digest()
