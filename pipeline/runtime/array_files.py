"""Arrays in numpy's own files."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime.format.signature import TensorSpec


def read_numpy(path: Path, mapped: bool = False) -> np.ndarray | dict[str, np.ndarray]:
    """A `mapped` .npy file is read only as its parts are used."""
    try:
        content = np.load(path, "r" if mapped else None, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or error}.\nCheck the path."
        ) from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged, or does not hold plain arrays.\n"
            "Save it again with numpy.save or numpy.savez."
        ) from error


def by_name(specs: Sequence[TensorSpec], arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`np.savez(file, a, b)` names its arrays arr_0 and arr_1. Those are taken in order."""
    positions = [f"arr_{i}" for i in range(len(specs))]
    if sorted(arrays) == sorted(positions) and not any(spec.name in arrays for spec in specs):
        return {spec.name: arrays[key] for spec, key in zip(specs, positions, strict=True)}
    return arrays


def write_npz(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez takes names as keywords, and an output may well be called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
