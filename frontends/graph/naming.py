"""Give an exported graph's inputs and outputs the names that the user expects."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import onnx

from frontends.graph.traversal import all_graphs, unused_name, value_names
from pipeline.errors import UsageError

Value = TypeVar("Value")


def listed(names: Iterable[str], most: int = 8) -> str:
    quoted = [f'"{name}"' for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + more


def unknown_name(kind: str, name: str, known: Sequence[str]) -> UsageError:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f'Did you mean "{close[0]}"?' if close else "Use one of those names."
    return UsageError(f'the model has no {kind} "{name}". Its {kind}s are {listed(known)}.\n{hint}')


def spelt_as(name: str, known: Sequence[str] | set[str]) -> str:
    """TensorFlow's "x:0" and "x" are the same tensor."""
    spellings = (name, f"{name}:0", str(name).removesuffix(":0"))
    return next((spelling for spelling in spellings if spelling in known), name)


def respelt(given: Mapping[str, Value], known: Sequence[str]) -> dict[str, Value]:
    return {spelt_as(name, known): value for name, value in given.items()}


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    used = set(taken)
    return [unused_name(name, used) for name in names]


def name_inputs(own: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """`wanted` renames them in order, unless it only lists the model's own names."""
    if not wanted or sorted(wanted) == sorted(own):
        return list(own)
    if len(wanted) != len(own):
        raise UsageError(
            f"--input-names has {len(wanted)} names, but the inputs are {listed(own)}.\n"
            "Give one name for each, in that order."
        )
    return list(wanted)


def pick_outputs(
    own: Sequence[str], wanted: Sequence[str], inputs: Sequence[str]
) -> dict[str, int]:
    """Each output's position, by name. `wanted` picks some by their own names, or renames all."""
    own = distinct(own, inputs)
    if all(spelt_as(name, own) in own for name in wanted):
        return {name: own.index(spelt_as(name, own)) for name in wanted or own}
    if len(wanted) != len(own) or set(wanted) & set(inputs):
        raise UsageError(
            f"--output-names has {listed(wanted)}, but the outputs are {listed(own)}.\n"
            "Pick some of those, or give each a new name that no input has."
        )
    return {name: position for position, name in enumerate(wanted)}


def tensor_type(name: str, dtype: Any, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_tensor_value_info(name, kind, shape)


def set_signature(
    graph: onnx.GraphProto, inputs: Mapping[str, onnx.ValueInfoProto], outputs: Mapping[str, str]
) -> None:
    """`inputs` are by their present names; `outputs` maps each new name to the present one.

    An input that the exporter dropped as unused comes back.
    """
    renamed = {old: value.name for old, value in inputs.items()}
    produced = {name for node in graph.node for name in node.output}
    for new, old in outputs.items():
        if old in produced:
            renamed.setdefault(old, new)
    final = {*outputs, *(value.name for value in inputs.values())}
    present = value_names(graph)
    taken = present | final
    renamed |= {name: unused_name(name, taken) for name in sorted(final & present - {*renamed})}
    types = {value.name: value.type for value in graph.output}
    results = [onnx.helper.make_value_info(new, types[old]) for new, old in outputs.items()]
    del graph.input[:], graph.output[:]
    rename_values(graph, renamed)
    for new, old in outputs.items():
        if (now := renamed.get(old, old)) != new:  # An input, a weight, or another output.
            graph.node.append(onnx.helper.make_node("Identity", [now], [new]))
    graph.input.extend(inputs.values())
    graph.output.extend(results)


def rename_values(graph: onnx.GraphProto, renamed: Mapping[str, str]) -> None:
    for nested in all_graphs(graph):
        for value in (*nested.input, *nested.output, *nested.value_info, *nested.initializer):
            value.name = renamed.get(value.name, value.name)
        for node in nested.node:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]


def name_output_axes(model: onnx.ModelProto) -> None:
    """Exporters invent names for outputs' dynamic axes. Use the inputs' where they fit."""
    names = {d.dim_param for value in model.graph.input for d in value.type.tensor_type.shape.dim}
    invented = [
        (position, axis, dimension)
        for position, value in enumerate(model.graph.output)
        for axis, dimension in enumerate(value.type.tensor_type.shape.dim)
        if dimension.dim_param and dimension.dim_param not in names
    ]
    for _, _, dimension in invented:
        dimension.Clear()
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output
    for position, axis, dimension in invented:
        found = inferred[position].type.tensor_type.shape.dim[axis]
        if found.dim_value or found.dim_param in names:
            dimension.CopyFrom(found)
