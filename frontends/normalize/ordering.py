"""Put a graph's nodes in an order in which they can run, or say why there is none."""

import graphlib

import onnx

from frontends.traversal import all_nodes
from pipeline.errors import ModelError


def _names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and whatever its branches and bodies read."""
    bodies = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return [*node.input, *(name for g in bodies for inner in all_nodes(g) for name in inner.input)]


def sort_nodes(graph: onnx.GraphProto) -> None:
    nodes = list(graph.node)
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    defined = {"", *producers, *(value.name for value in (*graph.input, *graph.initializer))}
    for name in (*(n for node in nodes for n in node.input), *(v.name for v in graph.output)):
        if name not in defined:
            raise ModelError(f'the model uses "{name}", which nothing defines.\nExport it again.')
    needs = {
        i: [producers[n] for n in _names_read(node) if n in producers]
        for i, node in enumerate(nodes)
    }
    if all(earlier < i for i in needs for earlier in needs[i]):
        return
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        names = " -> ".join(f'"{nodes[i].name}"' for i in error.args[1])
        raise ModelError(f"the graph has a cycle: {names}.\nExport it again.") from error
    del graph.node[:]
    graph.node.extend(nodes[i] for i in order)
