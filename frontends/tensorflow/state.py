"""A function that assigns variables keeps state. Make those variables its inputs and outputs."""

import contextlib
import functools
import graphlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils, convert_to_constants

from frontends.tracing.state import unsupported_state

_ASSIGNMENTS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "ResourceApply")
# The operator that gives the next value, of the present one and the assignment's other inputs.
_AS_VALUES = {
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
    "ResourceScatterNdAdd": "TensorScatterAdd",
    "ResourceScatterNdUpdate": "TensorScatterUpdate",
}
_BY_HAND = "y, h, c = LSTM(units, return_state=True)(x, initial_state=[h, c])"


def name_of(variable: Any) -> str:
    return str(variable.name).removesuffix(":0")


def assigned_variables(concrete: Any) -> list[Any]:
    graph = concrete.graph.as_graph_def()
    nodes = [*graph.node, *(n for function in graph.library.function for n in function.node_def)]
    if not any(node.op.startswith(_ASSIGNMENTS) for node in nodes):
        return []
    only_read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(concrete.graph)
    read = {id(concrete.graph.inputs[index]) for index in only_read}
    written = {id(outer) for outer, inner in concrete.graph.captures if id(inner) not in read}
    variables = [variable for variable in concrete.variables if id(variable.handle) in written]
    if not variables or not all(variable.shape.is_fully_defined() for variable in variables):
        names = [*map(name_of, variables)] or ["a variable"]
        raise unsupported_state(names, "its shape is not known", _BY_HAND)
    return variables


def as_function_of_state(
    concrete: Any, variables: Sequence[Any]
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """What `tf.function` is to trace, and those of the assigned variables that reach a result.

    It takes and gives their values after its other tensors. The others are no state: Keras draws
    a recurrent layer's dropout masks, and so moves a seed, even where it does not use them.
    """
    graph = convert_to_constants._run_inline_graph_optimization(concrete, False, True)
    inner = {id(outer): placeholder for outer, placeholder in concrete.graph.captures}
    handles = [inner[id(variable.handle)].op.name for variable in variables]
    pairs = zip(handles, variables, strict=True)
    nexts = {handle: _pass_as_value(graph, handle, variable) for handle, variable in pairs}
    reached = _nodes_read(graph, [tensor.name for tensor in concrete.outputs], nexts)
    by_handle = dict(zip(handles, variables, strict=True))
    states = {handle: each for handle, each in by_handle.items() if handle in reached}
    fixed = {f"{handle}:0": by_handle[handle].numpy() for handle in handles if handle not in states}
    count = len(concrete.inputs) - len(concrete.captured_inputs)
    assigned = {id(variable.handle) for variable in variables}

    def function(*given: Any) -> list[Any]:
        own = [*(x.name for x in concrete.inputs[:count]), *(f"{each}:0" for each in states)]
        inputs = dict(zip(own, given, strict=True))
        inputs |= {name: tf.constant(value) for name, value in fixed.items()}
        inputs |= {
            placeholder.name: tf.compat.v1.get_default_graph().capture(outer)
            for outer, placeholder in concrete.graph.captures
            if id(outer) not in assigned
        }
        for variable in concrete.variables:
            if id(variable.handle) not in assigned:
                tf.compat.v1.get_default_graph().watch_variable(variable)
        results = [*(tensor.name for tensor in concrete.outputs), *map(nexts.get, states)]
        return [*map(tf.identity, tf.import_graph_def(graph, inputs, results, name="model"))]

    return function, [*states.values()]


def _nodes_read(graph: Any, results: Sequence[str], nexts: Mapping[str, str]) -> set[str]:
    """Those whose values reach the results, in this call or through a variable in a later one."""
    sources = {node.name: [x for x in node.input if not x.startswith("^")] for node in graph.node}
    sources |= {handle: [value] for handle, value in nexts.items()}
    reached, pending = set(), [*results]
    while pending:
        if (name := _node_of(pending.pop())) not in reached:
            reached.add(name)
            pending += sources[name]
    return reached


def _pass_as_value(graph: Any, handle: str, variable: Any) -> str:
    """Has each use of a variable read the value that it has by then. Returns its last value.

    TensorFlow orders a variable's uses by control edges, so any order that keeps to them will do.
    """
    nodes = {node.name: node for node in graph.node}
    edges = {name: [*map(_node_of, node.input)] for name, node in nodes.items()}
    aliases, value, dtype = {handle}, handle, variable.dtype.as_datatype_enum
    for node in map(nodes.__getitem__, graphlib.TopologicalSorter(edges).static_order()):
        data = [name for name in node.input if not name.startswith("^")]
        if node.name == handle:
            _become(node, "Placeholder", [], dtype=dtype)
            node.attr["shape"].shape.CopyFrom(variable.shape.as_proto())
        elif not aliases.intersection(map(_node_of, data)):
            continue
        elif node.op in ("Identity", "ReadVariableOp"):
            aliases |= {node.name} if node.op == "Identity" else set()
            _become(node, "Identity", [value], T=dtype)
        elif node.op == "AssignVariableOp":
            _become(node, "Identity", data[1:], T=dtype)
            value = node.name
        elif node.op == "ResourceGather" and not node.attr["batch_dims"].i:
            index = node.attr["Tindices"].type
            _become(node, "Gather", [value, *data[1:]], Tparams=dtype, Tindices=index)
        elif node.op in _AS_VALUES:
            indices = {"Tindices": node.attr["Tindices"].type} if "Scatter" in node.op else {}
            _become(node, _AS_VALUES[node.op], [value, *data[1:]], T=dtype, **indices)
            value = node.name
        else:
            where = "a branch or a loop" if node.op.endswith(("If", "While", "Case")) else node.op
            raise unsupported_state([name_of(variable)], f"uses it in {where}", _BY_HAND)
    return f"{value}:0"


def _node_of(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def _become(node: Any, op: str, inputs: Sequence[str], **types: int) -> None:
    """Its control edges stay, since other variables' uses may be ordered through them."""
    controls = [name for name in node.input if name.startswith("^")]
    node.op, node.input[:] = op, [*inputs, *controls]
    node.ClearField("attr")
    node.ClearField("experimental_type")
    for name, kind in types.items():
        node.attr[name].type = kind


@contextlib.contextmanager
def values_kept(variables: Sequence[Any]) -> Iterator[None]:
    """A variable's value is copied only once it is assigned."""
    saved = [(variable, tf.convert_to_tensor(variable)) for variable in variables]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)


def variables_kept(function: Any) -> contextlib.AbstractContextManager[None]:
    """Restores the variables after eager calls before the trace."""
    return values_kept(_variables(function))


def _variables(function: Any) -> list[Any]:
    """The variables of the model, or of the objects that a plain function names."""
    while isinstance(function, functools.partial):
        function = function.func
    inner = getattr(function, "python_function", function)
    owners = [function, getattr(inner, "__self__", None)]
    if inspect.isfunction(inner):
        named = inspect.getclosurevars(inner)
        owners += [*named.nonlocals.values(), *named.globals.values()]
    found = [owner for owner in owners if isinstance(owner, tf.Variable)]
    for owner in owners:
        if isinstance(owner, tf.Module | tf.keras.Layer):
            found += owner.variables
    return found
