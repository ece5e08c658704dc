"""Make one model of the graphs of several entry points."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from frontends.graph.entries.declaration import (
    DeclaredEntry,
    DeclaredState,
    encoded_initial,
    read_entries,
    write_entries,
)
from frontends.graph.naming import rename_values
from frontends.graph.traversal import all_nodes, unused_name, value_names
from pipeline.errors import ModelError

MAIN = "main"


@dataclass(frozen=True)
class State:
    """A tensor that lives on between calls: `output` becomes the next call's `input`.

    It starts as zeros, or as `initial` broadcast to its shape.
    """

    name: str
    input: str | None = None
    output: str | None = None
    initial: np.ndarray | None = None


@dataclass(frozen=True)
class Entry:
    """An entry point. Its build has the axes in `pinned` fixed, and suits `optimize_for` best."""

    name: str
    model: onnx.ModelProto
    states: Sequence[State] = ()
    pinned: Mapping[str, int] = field(default_factory=dict)
    optimize_for: Mapping[str, int] = field(default_factory=dict)


def join_entries(entries: Sequence[Entry]) -> onnx.ModelProto:
    """Entries with the same `model` object share its nodes, and all share equal initializers.

    The first model keeps its names and its metadata. External data must lie in one folder.
    """
    joined = copy.deepcopy(entries[0].model)
    taken = value_names(joined.graph)
    renamings: dict[int, Mapping[str, str]] = {id(entries[0].model): {}}
    declared = []
    for entry in entries:
        if id(entry.model) not in renamings:
            renamings[id(entry.model)] = _add_model(joined, entry, taken)
        declared.append(_declared(entry, renamings[id(entry.model)]))
    write_entries(joined, declared)
    read_entries(joined)
    return joined


def declare_states(model: onnx.ModelProto, states: Sequence[State]) -> None:
    """Make it a model with these states, and one entry point."""
    write_entries(model, [_declared(Entry(MAIN, model, states), {})])
    read_entries(model)


def _declared(entry: Entry, renamed: Mapping[str, str]) -> DeclaredEntry:
    def declared_state(state: State) -> DeclaredState:
        names = (name and renamed.get(name, name) for name in (state.input, state.output))
        return DeclaredState(state.name, next(names), next(names), encoded_initial(state.initial))

    def public(values: Sequence[onnx.ValueInfoProto], hidden: set[str | None]) -> dict[str, str]:
        return {v.name: renamed.get(v.name, v.name) for v in values if v.name not in hidden}

    graph, states = entry.model.graph, entry.states
    return DeclaredEntry(
        entry.name,
        public(graph.input, {s.input for s in states} | {t.name for t in graph.initializer}),
        public(graph.output, {state.output for state in states}),
        tuple(map(declared_state, states)),
        dict(entry.pinned),
        dict(entry.optimize_for),
    )


def _add_model(joined: onnx.ModelProto, entry: Entry, taken: set[str]) -> dict[str, str]:
    """Returns the new name of each of its tensors."""
    _add_definitions(joined, entry)
    graph = copy.deepcopy(entry.model.graph)
    known = {_content_of(tensor): tensor.name for tensor in joined.graph.initializer}
    shared = {t.name: name for t in graph.initializer if (name := known.get(_content_of(t)))}
    own = sorted(value_names(graph) - {"", *shared})
    renamed = {name: unused_name(f"{entry.name}/{name}", taken) for name in own} | shared
    rename_values(graph, renamed)
    for node in all_nodes(graph):
        node.name = node.name and f"{entry.name}/{node.name}"
    weights, old = {tensor.name for tensor in graph.initializer}, {*shared.values()}
    joined.graph.input.extend(value for value in graph.input if value.name not in weights)
    joined.graph.initializer.extend(t for t in graph.initializer if t.name not in old)
    joined.graph.value_info.extend(value for value in graph.value_info if value.name not in old)
    joined.graph.node.extend(graph.node)
    joined.graph.output.extend(graph.output)
    return renamed


def _add_definitions(joined: onnx.ModelProto, entry: Entry) -> None:
    """The opsets and functions of its model."""

    def clash(what: str) -> ModelError:
        return ModelError(
            f'the entry point "{entry.name}" has another {what} than an earlier one.\n'
            "Export them all in the same way."
        )

    joined.ir_version = max(joined.ir_version, entry.model.ir_version)
    versions = {opset.domain: opset.version for opset in joined.opset_import}
    for opset in entry.model.opset_import:
        if opset.domain not in versions:
            joined.opset_import.append(opset)
        elif versions[opset.domain] != opset.version:
            raise clash(f'version of the opset "{opset.domain or "ai.onnx"}"')
    functions = {(f.domain, f.name, f.overload): f for f in joined.functions}
    for function in entry.model.functions:
        if (key := (function.domain, function.name, function.overload)) not in functions:
            joined.functions.append(function)
        elif functions[key] != function:
            raise clash(f'body for the function "{function.name}"')


def _content_of(tensor: onnx.TensorProto) -> bytes:
    """External data counts as equal if it is in the same place."""
    nameless = copy.deepcopy(tensor)
    for name in ("name", "doc_string", "metadata_props"):
        nameless.ClearField(name)
    return hashlib.sha256(nameless.SerializeToString(deterministic=True)).digest()
