"""Cut a model into one build for each entry point, and join what they give."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from frontends.graph.entries import DeclaredEntry, entry_model, read_entries
from frontends.graph.storage import StoredModel
from pipeline.building.buildable import Buildable
from pipeline.building.sizes import default_sizes
from pipeline.data.onnx_signature import tensor_spec
from pipeline.errors import ModelError
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import EntryPoint, StateInfo, WeightInfo
from pipeline.runtime.format.signature import format_shape
from pipeline.settings import PlannedSizes


def entry_graphs(graph: StoredModel) -> list[StoredModel]:
    """One for each entry point, with its states as plain inputs and outputs."""
    return [graph.with_graph(entry_model(graph.model, e.name)) for e in read_entries(graph.model)]


def entry_builds(model: Buildable) -> list[Buildable]:
    builds = []
    for entry, graph in zip(
        read_entries(model.reference.model), entry_graphs(model.reference), strict=True
    ):
        own = Buildable(
            reference=graph,
            input_shapes={},
            definitions=model.definitions,
            undefined=model.undefined,
        )
        builds.append(dataclasses.replace(own, sizes=_planned_sizes(own, entry, model.sizes)))
    return builds


def _planned_sizes(own: Buildable, entry: DeclaredEntry, whole: PlannedSizes) -> PlannedSizes:
    """What the user asked for comes before what the entry point declares."""
    usual = default_sizes(own.inputs)
    sets = (
        entry.optimize_for | sizes if whole.are_requested else sizes | entry.optimize_for
        for sizes in whole.sets or ({},)
    )
    kept = ({axis: sizes.get(axis, size) for axis, size in usual.items()} for sizes in sets)
    distinct = {tuple(sizes.items()): sizes for sizes in kept}
    return PlannedSizes(tuple(distinct.values()), whole.are_requested) if usual else PlannedSizes()


def declared_states(graph: StoredModel) -> tuple[list[StateInfo], dict[str, np.ndarray]]:
    """With the first values that are not zeros, by the state's name."""
    inputs = {value.name: value for value in graph.model.graph.input}
    declared = [state for entry in read_entries(graph.model) for state in entry.states]
    states: dict[str, StateInfo] = {}
    for state in declared:
        if state.input:
            spec = tensor_spec(inputs[state.input])
            own = StateInfo(state.name, spec.dtype, spec.shape)
            if (first := states.setdefault(state.name, own)) != own:
                raise ModelError(
                    f'the state "{state.name}" is {first.dtype}{format_shape(first.shape)} in one '
                    f"entry point, and {own.dtype}{format_shape(own.shape)} in another.\n"
                    "Give it one type and one shape, with the same names for its dynamic axes."
                )
    firsts = ((state.name, state.first_value) for state in declared)
    initials = {name: _fitted(states[name], value) for name, value in firsts if value is not None}
    return [*states.values()], initials


def _fitted(state: StateInfo, initial: np.ndarray) -> np.ndarray:
    pairs = zip(reversed(initial.shape), reversed(state.shape), strict=False)
    if initial.ndim > len(state.shape) or any(have not in (1, want) for have, want in pairs):
        raise ModelError(
            f'the first value of the state "{state.name}" has shape {format_shape(initial.shape)}, '
            f"and the state has {format_shape(state.shape)}.\n"
            "Give it the state's sizes, with 1 for each dynamic axis."
        )
    return initial.astype(state.dtype)


def joined_entries(
    model: Buildable,
    builds: Sequence[Artifact],
    states: Sequence[StateInfo],
    initials: Mapping[str, WeightInfo],
) -> Artifact:
    """`builds` have the same weights, among which the `initials` are."""
    points = tuple(
        EntryPoint(entry.name, tuple(state.name for state in entry.states), build.manifest)
        for entry, build in zip(read_entries(model.reference.model), builds, strict=True)
    )
    first = builds[0].manifest
    sized = ("planned_for", "optimized_for")
    options = {name: value for name, value in first.options.items() if name not in sized}
    manifest = dataclasses.replace(
        first,
        inputs=points[0].inputs,
        outputs=points[0].outputs,
        options=options | {"input_shapes": model.input_shapes, **model.sizes.to_options()},
        size_formulas=None,
        updates=(),
        states=tuple(dataclasses.replace(s, initial=initials.get(s.name)) for s in states),
        entries=points,
    )
    return dataclasses.replace(builds[0], manifest=manifest).with_entries(builds)
