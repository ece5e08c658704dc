"""Cut the graph of one entry point out of a model."""

import copy
from collections.abc import Iterable, Mapping

import onnx

from frontends.graph.entries.declaration import (
    UPDATES_KEY,
    DeclaredEntry,
    DeclaredState,
    read_entries,
    write_entries,
)
from frontends.graph.guards import read_guards, with_axes_replaced, write_guards
from frontends.graph.naming import listed, set_signature, unknown_name
from frontends.graph.traversal import all_graphs, names_read, unused_name
from pipeline.errors import ModelError


def entry_model(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """A graph that any engine can run.

    It takes the entry's states and then its inputs. It gives its outputs, and then the next values
    of the states that it writes.
    """
    entries = {entry.name: entry for entry in read_entries(model)}
    if name not in entries:
        raise unknown_name("entry point", name, [*entries])
    entry, own = entries[name], copy.deepcopy(model)
    write_entries(own, ())
    graph, declared = own.graph, {value.name: value for value in model.graph.input}
    readers = {s.name: s.input for each in entries.values() for s in each.states if s.input}
    taken, present = {*entry.inputs, *entry.outputs}, {*declared}
    inputs: dict[str, onnx.ValueInfoProto] = {}
    updates: dict[str, tuple[str, str]] = {}
    for state in entry.states:
        value = _named(declared[state.input or readers[state.name]], unused_name(state.name, taken))
        inputs[state.input or unused_name(f"{name}/{state.name}/unread", present)] = value
        if state.output and _is_written(state):
            updates[unused_name(f"{state.name}.next", taken)] = state.output, value.name
    inputs |= {old: _named(declared[old], new) for new, old in entry.inputs.items()}
    outputs = entry.outputs | {new: old for new, (old, _) in updates.items()}
    if unlisted := sorted(_prune(graph, outputs.values()) & {*declared} - {*inputs}):
        raise ModelError(
            f'the entry point "{name}" depends on {listed(unlisted)}, which it does not take.\n'
            "List that among its inputs or states."
        )
    set_signature(graph, inputs, outputs)
    for value in graph.output:
        if value.name in updates:
            value.metadata_props.add(key=UPDATES_KEY, value=updates[value.name][1])
    _pin_axes(graph, entry)
    return own


def _is_written(state: DeclaredState) -> bool:
    return state.output != state.input


def _named(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    value = copy.deepcopy(value)
    value.name = name
    return value


def _prune(graph: onnx.GraphProto, outputs: Iterable[str]) -> set[str]:
    """Removes what the outputs do not need, and returns the names that they do."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            nodes.append(node)
            needed.update(names_read(node))
    kept = {
        "node": nodes[::-1],
        "initializer": [tensor for tensor in graph.initializer if tensor.name in needed],
        "value_info": [value for value in graph.value_info if value.name in needed],
    }
    for field, parts in kept.items():
        graph.ClearField(field)
        getattr(graph, field).extend(parts)
    return needed


def _pin_axes(graph: onnx.GraphProto, entry: DeclaredEntry) -> None:
    sizes: Mapping[str, int] = entry.pinned
    axes = {d.dim_param for value in graph.input for d in value.type.tensor_type.shape.dim}
    # A state may bring a guard on the axes of another entry point's inputs.
    guards = with_axes_replaced((g for g in read_guards(graph) if axes >= {*g.axes}), sizes)
    for nested in all_graphs(graph):
        for value in (*nested.input, *nested.value_info, *nested.output):
            for dimension in value.type.tensor_type.shape.dim:
                if dimension.dim_param in sizes:
                    dimension.dim_value = sizes[dimension.dim_param]
    write_guards(graph, guards)
