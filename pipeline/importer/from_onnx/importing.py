"""An ONNX model through `from_onnx`, and then into the forms that the planner reads."""

import bisect
import copy
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.onnx import from_onnx

from frontends.graph.traversal import all_nodes, names_read, nested_graphs
from frontends.normalize.container import standard_opset
from pipeline.errors import UnsupportedModelError
from pipeline.importer.constants import StoredTensors
from pipeline.importer.from_onnx.corrections import corrections
from pipeline.importer.from_onnx.faults import (
    fault_in_a_branch,
    foreign_operator,
    known_fault,
    reflected_widths,
    wrong_type,
)
from pipeline.importer.from_onnx.normalizing import normalized
from pipeline.importer.from_relax.call import Value
from pipeline.importer.from_relax.translating import (
    NodeNames,
    Untranslatable,
    first_line,
    tensors_in,
    translate,
)
from pipeline.importer.main_function import Imported, with_main_function
from pipeline.importer.tensors.builder import ModuleBuilder
from pipeline.importer.tensors.failures import Contradiction
from pipeline.importer.tensors.tensor import Tensor
from targets.cpu.spec import CpuSpec
from targets.graph.nodes import bindings_of, variables_in

_USE_THE_DEFAULT = "Leave out --importer from_onnx: the default importer takes far more models."
_FAULTS_SHOWN = 8


def import_through_tvm(
    source: onnx.ModelProto, folder: Path, cpu: CpuSpec | None = None
) -> Imported:
    """`folder` holds the model's external data."""
    try:
        model, weights = normalized(source, folder)
    except UnsupportedModelError as error:
        raise _refusal([first_line(error) + "."]) from error
    _refuse([(node, foreign_operator(node)) for node in all_nodes(model.graph)])
    module, imported = _imported(model)
    _check(model.graph, imported, standard_opset(model).version)
    stored, main = StoredTensors(folder), module["main"]
    builder = ModuleBuilder(stored.release_pages, cpu)
    names = _node_names(model.graph, main, imported)

    def compute(inputs: list[Tensor]) -> list[Value]:
        arguments = [*inputs, *(builder.known(stored.array(tensor)) for tensor in weights)]
        redone = corrections(model.graph, imported, names, builder)
        values = translate(module, main, arguments, builder, names, redone)
        results = dict(zip(imported, values, strict=False))
        for node in model.graph.node:
            builder.node = node.name, node.op_type
            for axis, width in reflected_widths(node, [*map(imported.get, node.input)]):
                size = results[node.input[0]].shape[axis]
                builder.require(size > width, "from_onnx cannot reflect more than an axis holds")
        outputs = (results[value.name] for value in model.graph.output)
        return [x if isinstance(x, tuple) else tensors_in(x, builder)[0] for x in outputs]

    try:
        return with_main_function(builder, source.graph, compute)
    except Untranslatable as error:
        raise _refusal([str(error)]) from error
    except Contradiction as error:
        raise _refusal([f'{builder.node[1]} in "{builder.node[0]}": {error}.']) from error


def _refusal(lines: Sequence[str]) -> UnsupportedModelError:
    heading = "TVM's importer, from_onnx, cannot take the model."
    return UnsupportedModelError("\n".join([heading, *lines, _USE_THE_DEFAULT]))


def _described(node: onnx.NodeProto, reason: str) -> str:
    operator = f"{node.domain}::{node.op_type}".removeprefix("::")
    return f'{operator} in "{node.name}": {reason}.'


def _refuse(findings: Sequence[tuple[onnx.NodeProto, str | None]]) -> None:
    """Names the first node that has each fault, if any has one."""
    lines: dict[tuple[str, str], str] = {}
    for node, reason in findings:
        if reason:
            lines.setdefault((node.op_type, reason), _described(node, reason))
    if lines:
        raise _refusal(list(lines.values())[:_FAULTS_SHOWN])


def _imported(model: onnx.ModelProto) -> tuple[tvm.IRModule, dict[str, relax.Expr]]:
    """The module, and what each tensor that is read became in it.

    `from_onnx` keeps no names, so every such tensor is made an output.
    """
    graph = model.graph
    read = (name for node in graph.node for name in names_read(node) if name)
    names = list(dict.fromkeys([*(value.name for value in graph.output), *read]))
    try:
        # The last is a repeat, because only several outputs make a tuple.
        module = _first_nodes(model, len(graph.node), [*names, names[0]])
    except MemoryError:
        raise
    except Exception as error:  # Its converters fail with errors of every kind.
        raise _refusal([_blamed(model, error)]) from error
    main = module["main"]
    values, result = {binding.var: binding.value for binding in bindings_of(main)}, main.body.body
    while isinstance(result, relax.Var):
        result = values[result]
    return module, dict(zip(names, result.fields, strict=False))


def _first_nodes(model: onnx.ModelProto, count: int, outputs: Sequence[str]) -> tvm.IRModule:
    part = copy.deepcopy(model)
    del part.graph.node[count:], part.graph.output[:]
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    # Left to itself, it would read an axis's name as a formula, and a size of 0 as dynamic.
    axes: dict[str, tvm.ir.Var] = {}
    shapes = {
        value.name: [
            d.dim_value
            if d.HasField("dim_value")
            else axes.setdefault(d.dim_param, tirx.Var(f"axis{len(axes)}", "int64"))
            for d in value.type.tensor_type.shape.dim
        ]
        for value in part.graph.input
    }
    for value in part.graph.input:
        value.type.tensor_type.ClearField("shape")
    return from_onnx(part, shapes, sanitize_input_names=False)


def _blamed(model: onnx.ModelProto, error: Exception) -> str:
    """Its errors seldom name a node, so find the shortest start of the graph that fails."""
    if isinstance(error, tvm.error.OpNotImplemented):
        return first_line(error) + "."
    nodes = model.graph.node

    def fails_with(position: int) -> bool:
        try:
            _first_nodes(model, position + 1, [name for name in nodes[position].output[:1] if name])
        except Exception:
            return True
        return False

    position = bisect.bisect_left(range(len(nodes)), True, key=fails_with)
    reason = first_line(error)
    if not reason or isinstance(error, LookupError | AttributeError):  # Not meant for a reader.
        reason = f"it fails with {type(error).__name__}: {reason}".rstrip(": ")
    return _described(nodes[position], reason) if position < len(nodes) else f"{reason}."


def _check(graph: onnx.GraphProto, imported: Mapping[str, relax.Expr], opset: int) -> None:
    types = {value.name: value.type for value in (*graph.value_info, *graph.output)}
    findings = [
        (node, known_fault(node, [imported.get(name) for name in node.input], opset))
        for node in all_nodes(graph)
    ]
    inner = (each for node in graph.node for g in nested_graphs(node) for each in all_nodes(g))
    findings += [
        (node, fault_in_a_branch(node, [*map(imported.get, node.input)])) for node in inner
    ]
    mistyped = (
        (node, reason)
        for node in graph.node
        for name in node.output
        if name in imported
        and name in types
        and (reason := wrong_type(imported[name], types[name]))
    )
    _refuse(findings)
    _refuse([*itertools.islice(mistyped, 1)])  # Those after the first follow from it.


def _node_names(
    graph: onnx.GraphProto, main: relax.Function, imported: Mapping[str, relax.Expr]
) -> NodeNames:
    """A node has the bindings that its outputs need, and that no earlier node has."""
    values = {binding.var: binding.value for binding in bindings_of(main)}
    names: dict[relax.Var, tuple[str, str]] = {}
    for node in graph.node:
        pending = [
            var for name in node.output if name in imported for var in variables_in(imported[name])
        ]
        for var in pending:
            if var in values and var not in names:
                names[var] = node.name, node.op_type
                pending += variables_in(values[var])
    return names
