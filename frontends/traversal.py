"""Walk an ONNX graph together with the graphs nested in its nodes."""

from collections.abc import Iterator

import onnx


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for nested in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from all_graphs(nested)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for nested in all_graphs(graph):
        yield from nested.node


def value_names(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in all_nodes(graph) for name in node.output}
    for nested in all_graphs(graph):
        names.update(value.name for value in (*nested.input, *nested.initializer))
    return names


def unused_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, or a numbered form of it. The result is added to `taken`."""
    name, number = wanted, 0
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name
