"""Join the builds for several families of GPUs into one artifact, with each weight stored once.

An embedding that is also a layer's weights is stored once too, even in a single build.
"""

import dataclasses
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import OtherPlan, WeightInfo, move_values
from pipeline.runtime.format.mappings import map_file
from targets.link.built import Packings, WeightLayout

_ALIGNMENT = 64


@dataclass(frozen=True)
class BuiltPlan:
    """`layouts` are those of its weights, by their SHA-256."""

    artifact: Artifact
    layouts: Mapping[bytes, WeightLayout]
    packings: Packings | None = None


def merged_plans(name: str, built: Sequence[BuiltPlan]) -> Artifact:
    """The first is the main one. `name` is the whole target's."""
    if len(built) == 1 and not built[0].layouts:
        return built[0].artifact
    return merged_entries(name, [built], {})[0][0]


def merged_entries(
    name: str, entries: Sequence[Sequence[BuiltPlan]], arrays: Mapping[str, np.ndarray]
) -> tuple[list[Artifact], dict[str, WeightInfo]]:
    """An artifact for each entry point's plans, all with the same weights, which hold `arrays`."""
    with tempfile.TemporaryFile() as file:
        store = _WeightStore(file)
        tables = iter(store.add_all([plan for plans in entries for plan in plans]))
        placed = {key: store.add(array) for key, array in arrays.items()}
        file.flush()
        weights = map_file(file)
    return [
        _joined(name, [plan.artifact for plan in plans], [next(tables) for _ in plans], weights)
        for plans in entries
    ], placed


def _joined(
    name: str,
    builds: Sequence[Artifact],
    weight_tables: Sequence[tuple[WeightInfo, ...]],
    weights: memoryview,
) -> Artifact:
    (main, *others), (table, *tables) = builds, weight_tables
    if not others:
        manifest = dataclasses.replace(main.manifest, weights=table)
        return dataclasses.replace(main, manifest=manifest, weights=weights)
    plans = tuple(plan for build in builds for plan in build.manifest.target.plans)
    architectures = tuple(sorted(each for plan in plans for each in plan.architectures))
    manifest = dataclasses.replace(
        main.manifest,
        target=dataclasses.replace(
            main.manifest.target, name=name, architectures=architectures, plans=plans
        ),
        weights=table,
        other_plans=tuple(
            OtherPlan.of(dataclasses.replace(build.manifest, weights=own))
            for build, own in zip(others, tables, strict=True)
        ),
    )
    libraries = tuple(build.library for build in others)
    return dataclasses.replace(main, manifest=manifest, weights=weights, other_libraries=libraries)


@dataclass(frozen=True)
class _Stored:
    offset: int
    array: np.ndarray
    layout: WeightLayout


class _WeightStore:
    """A weight that it has already, even in another layout, is not written again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._by_content: dict[tuple[bytes, str], WeightInfo] = {}
        self._by_source: dict[tuple[bytes, str], _Stored] = {}

    def add_all(self, built: Sequence[BuiltPlan]) -> list[tuple[WeightInfo, ...]]:
        """Each plan's table. Packed weights go first, so that an embedding can be made of one."""
        keys, unpacked = {}, {}
        for position, plan in enumerate(built):
            for weight in (each for each in plan.artifact.manifest.weights if not each.derived):
                array = weight.array_in(plan.artifact.weights).reshape(-1)
                digest = hashlib.sha256(array.view(np.uint8).data).digest()
                key = keys[position, weight] = digest, weight.dtype
                if not (layout := plan.layouts.get(digest)):
                    unpacked[key] = weight, array
                elif key not in self._by_content:
                    self._by_content[key] = self._packed(weight, array, layout)
        for key, (weight, array) in unpacked.items():
            if key not in self._by_content:
                self._by_content[key] = self._unpacked(weight, array)
        return [
            tuple(
                weight
                if weight.derived
                else dataclasses.replace(
                    self._by_content[keys[position, weight]], shape=weight.shape
                )
                for weight in plan.artifact.manifest.weights
            )
            for position, plan in enumerate(built)
        ]

    def add(self, array: np.ndarray) -> WeightInfo:
        return WeightInfo(array.dtype.name, array.shape, self._write(array))

    def _packed(self, weight: WeightInfo, array: np.ndarray, layout: WeightLayout) -> WeightInfo:
        kin = self._by_source.get((layout.source, weight.dtype))
        if moved := kin and self._moved(weight, array, layout, kin):
            return moved
        offset = self._write(array)
        self._by_source.setdefault((layout.source, weight.dtype), _Stored(offset, array, layout))
        return dataclasses.replace(weight, offset=offset)

    def _unpacked(self, weight: WeightInfo, array: np.ndarray) -> WeightInfo:
        for kin in self._by_source.values():
            rows, columns = kin.layout.rows.size, kin.layout.columns.size
            if (rows * columns, kin.array.dtype) != (array.size, array.dtype):
                continue
            # The first row rules out other weights of the same size, at little cost.
            if np.array_equal(kin.array[kin.layout.columns], array[:columns]):
                plain = WeightLayout(b"", np.arange(rows) * columns, np.arange(columns))
                if moved := self._moved(weight, array, plain, kin):
                    return moved
        return dataclasses.replace(weight, offset=self._write(array))

    def _moved(
        self, weight: WeightInfo, array: np.ndarray, layout: WeightLayout, kin: _Stored
    ) -> WeightInfo | None:
        if (tables := _tables(kin.array, kin.layout, array, layout)) is None:
            return None
        moves = layout.rows.size, layout.columns.size, self._write(tables)
        return dataclasses.replace(weight, offset=kin.offset, moves=moves)

    def _write(self, array: np.ndarray) -> int:
        if not array.size:
            return 0
        offset = self._file.seek(-(-self._file.tell() // _ALIGNMENT) * _ALIGNMENT)
        self._file.write(array.reshape(-1).view(np.uint8).data)
        return offset


def _tables(
    source: np.ndarray, theirs: WeightLayout, array: np.ndarray, ours: WeightLayout
) -> np.ndarray | None:
    """The index tables that rebuild `array` from `source`.

    None unless they are exact and smaller than it.
    """
    try:
        tables = np.array([np.append(each.rows, each.columns) for each in (theirs, ours)], np.int32)
        move_values(source, tables, ours.rows.size, made := np.zeros_like(array))
    except (IndexError, ValueError):
        return None
    is_right = np.array_equal(made.view(np.uint8), array.view(np.uint8))
    return tables if is_right and tables.nbytes < array.nbytes else None
