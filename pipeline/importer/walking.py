"""Convert a graph's nodes in order, going on past a refusal so that all are found at once."""

import keyword
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from frontends.custom.undefined import is_experimental
from frontends.graph.traversal import names_read, nested_graphs
from pipeline.errors import InternalError, PipelineError
from pipeline.importer.constants import StoredTensors, evaluate
from pipeline.importer.functions import has_standard_body, standard_body, standard_schema
from pipeline.importer.node import Converter, Node, Value, contract_of
from pipeline.importer.operators import (
    EXPERIMENTAL,
    FOLDING,
    NEWEST_OPSET,
    ONLY_SOME_FORMS,
    OPERATORS,
    RANDOM,
)
from pipeline.importer.refusals import NO_CONVERTER, Refusal, Refused, check_contract, refusal_for
from pipeline.importer.tensors.failures import Contradiction, Unsupported
from pipeline.importer.tensors.tensor import Builder, Tensor

# Takes the node, its inputs and its attributes.
CustomConverter = Callable[[Node, list[Value], onnx.NodeProto], tuple[Value, ...]]

# The value of an output whose node was refused.
_UNKNOWN = object()


@dataclass(frozen=True)
class Frame:
    """Where nodes stand: in the model, or in a function that `caller` called with `attributes`."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    caller: onnx.NodeProto | None = None
    is_standard_body: bool = False


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if e.domain == "ai.onnx" else e.domain: e.version for e in owner.opset_import}


def live_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
) -> Iterator[tuple[onnx.NodeProto, tuple[bool, ...]]]:
    """The nodes that the outputs need, in order, each with which of its own outputs are read."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if any(wanted := tuple(bool(name) and name in needed for name in node.output)):
            live.append((node, wanted))
            needed.update(names_read(node))
    return reversed(live)


class Walk:
    def __init__(
        self,
        model: onnx.ModelProto,
        builder: Builder,
        stored: StoredTensors,
        custom: Mapping[tuple[str, str], CustomConverter],
        choose: Callable[[], bool],
    ) -> None:
        self._builder, self._stored, self._custom, self._choose = builder, stored, custom, choose
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def graph(
        self,
        graph: onnx.GraphProto,
        inputs: Sequence[Value],
        frame: Frame,
        outer: Mapping[str, Value],
    ) -> list[Value]:
        """Raises `Refused`."""
        if len(inputs) != len(graph.input):
            raise Contradiction(f"its graph takes {len(graph.input)} inputs, not {len(inputs)}")
        own = {t.name: self._builder.known(self._stored.array(t)) for t in graph.initializer}
        own |= {
            t.values.name: self._builder.known(self._stored.array(t))
            for t in graph.sparse_initializer
        }
        own |= {declared.name: value for declared, value in zip(graph.input, inputs, strict=True)}
        values = ChainMap[str, Value](own, outer)  # type: ignore[arg-type]
        return self._nodes(graph.node, [v.name for v in graph.output], values, frame)

    def _nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        values: MutableMapping[str, Value],
        frame: Frame,
    ) -> list[Value]:
        refusals: list[Refusal] = []
        for written, wanted in live_nodes(nodes, outputs):
            node, results = self._resolved(written, frame), None
            try:
                results = self._node(node, wanted, values, frame)
            except Refused as refused:
                refusals += refused.refusals
            except (Unsupported, Contradiction) as cause:
                if frame.is_standard_body:  # It is reported under the operator that the user wrote.
                    raise
                refusals.append(refusal_for(node, frame.opsets.get(node.domain, 1), cause))
            except PipelineError:
                raise
            except Exception as error:
                reason = (str(error).strip().splitlines() or [""])[0][:500]
                raise InternalError(
                    f'failed to import node "{node.name}" ({node.op_type}): '
                    f"{type(error).__name__}: {reason}"
                ) from error
            results = [_UNKNOWN] * len(wanted) if results is None else results
            values.update(
                (name, value) for name, value in zip(node.output, results, strict=False) if name
            )
        if refusals:
            raise Refused(refusals)
        return [values.get(name) for name in outputs]

    def _resolved(self, node: onnx.NodeProto, frame: Frame) -> onnx.NodeProto:
        """A function's node, with its caller's attributes and a name."""
        if frame.caller is None:
            return node
        name = frame.caller.name + (
            "" if frame.is_standard_body else f"/{node.name or node.op_type}"
        )
        resolved = helper.make_node(
            node.op_type, node.input, node.output, name, overload=node.overload
        )
        resolved.domain = "" if node.domain == "ai.onnx" else node.domain
        for attribute in node.attribute:
            given = (
                frame.attributes.get(attribute.ref_attr_name)
                if attribute.ref_attr_name
                else attribute
            )
            if given is not None:
                resolved.attribute.append(given)
                resolved.attribute[-1].name = attribute.name
        return resolved

    def _node(
        self,
        node: onnx.NodeProto,
        wanted: tuple[bool, ...],
        values: Mapping[str, Value],
        frame: Frame,
    ) -> Sequence[Value] | None:
        """None if it reads the result of a refused node. It has still been checked."""
        if undefined := [name for name in node.input if name and name not in values]:
            raise Contradiction(f'it reads "{undefined[0]}", which nothing defines')
        inputs = [values[name] if name else None for name in node.input]
        is_blocked = any(values.get(name) is _UNKNOWN for name in names_read(node))
        key, opset = (node.domain, node.op_type), frame.opsets.get(node.domain, 1)
        if function := self._functions.get((*key, node.overload)):
            return self._call(function, node, inputs, wanted, frame, is_standard=False)

        def run(graph: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]:
            caller = self._builder.node
            try:
                return self.graph(graph, arguments, frame, values)
            finally:
                self._builder.node = caller

        context = Node(self._builder, node.name, opset, wanted, run, self._choose)
        if not frame.is_standard_body:
            self._builder.node = (node.name, node.op_type)
        if key in self._custom:
            return None if is_blocked else self._custom[key](context, inputs, node)
        schema = None if node.domain else standard_schema(node.op_type, opset)
        convert = OPERATORS.get(key)
        if schema is None and is_experimental(node, opset):
            convert = EXPERIMENTAL[node.op_type]
        if convert and key in ONLY_SOME_FORMS and not is_blocked:
            convert = convert if ONLY_SOME_FORMS[key](context, *inputs) else None
        if convert is None or (schema is not None and schema.since_version > NEWEST_OPSET):
            if schema is None or not has_standard_body(schema):
                raise Unsupported("there is no converter for it", NO_CONVERTER)
            if unknown := [a.name for a in node.attribute if a.name not in schema.attributes]:
                raise Unsupported(
                    f"attribute {unknown[0]} is not supported", "Export the model without it."
                )
            if is_blocked:
                return None
            body = standard_body(schema, node, inputs, opset)
            if not body.node:
                raise Unsupported("ONNX does not define this form of it", NO_CONVERTER)
            return self._call(body, node, inputs, wanted, frame, is_standard=True)
        attributes = self._attributes(node)
        check_contract(contract_of(convert), node.input, attributes)
        if not is_blocked:
            return self._converted(convert, context, node, inputs, attributes, frame)
        for graph in nested_graphs(node):
            self.graph(
                graph,
                [_UNKNOWN] * len(graph.input),
                frame,
                dict.fromkeys(names_read(node), _UNKNOWN),
            )
        return None

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Value],
        wanted: tuple[bool, ...],
        frame: Frame,
        is_standard: bool,
    ) -> list[Value]:
        attributes = {a.name: a for a in (*function.attribute_proto, *node.attribute)}
        inner = Frame(
            {**frame.opsets, **opsets_of(function)},
            attributes,
            node,
            is_standard or frame.is_standard_body,
        )
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        outputs = [
            name if read else "" for name, read in zip(function.output, wanted, strict=False)
        ]
        return _complete(self._nodes(function.node, outputs, values, inner), wanted)

    def _attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        def decoded(value: Any) -> Any:
            if isinstance(value, list):
                return tuple(map(decoded, value))
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return self._stored.array(value)
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return {
            a.name + "_" * keyword.iskeyword(a.name): decoded(helper.get_attribute_value(a))
            for a in node.attribute
        }

    def _converted(
        self,
        convert: Converter,
        context: Node,
        node: onnx.NodeProto,
        inputs: list[Value],
        attributes: dict[str, Any],
        frame: Frame,
    ) -> list[Value]:
        is_pure = node.op_type not in RANDOM and not any(nested_graphs(node))
        tensors = [x for x in inputs if x is not None]
        is_constant = all(isinstance(x, Tensor) and x.is_constant for x in tensors)
        if is_pure and is_constant and (node.domain or node.op_type not in FOLDING):
            named = onnx.NodeProto.FromString(node.SerializeToString())
            named.input[:] = [
                name if x is not None else "" for name, x in zip(node.input, inputs, strict=True)
            ]
            if arrays := evaluate(named, [x and x.constant for x in inputs], frame.opsets):
                return [None if array is None else self._builder.known(array) for array in arrays]

        def make() -> list[Value]:
            contract = contract_of(convert)
            padded = [*inputs, *[None] * (len(contract.inputs) - len(inputs))]
            for position, role in enumerate(contract.inputs):
                if role in attributes:
                    padded[position] = self._builder.known(np.asarray(attributes.pop(role)))
            results = convert(
                context,
                *(padded if contract.takes_more else padded[: len(contract.inputs)]),
                **attributes,
            )
            return _complete(results if isinstance(results, tuple) else [results], context.wanted)

        if not is_pure or not tensors or not all(isinstance(x, Tensor) for x in tensors):
            return make()
        # Exporters repeat the same work, above all on shapes.
        written = tuple(a.SerializeToString() for a in node.attribute)
        return list(
            self._builder.once((convert, context.opset, context.wanted, written, *inputs), make)
        )


def _complete(results: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    padded = [*results, *[None] * (len(wanted) - len(results))]
    if missing := [i for i, read in enumerate(wanted) if read and padded[i] is None]:
        raise Unsupported(
            f"its output {missing[0]} is not supported", "Export the model without that output."
        )
    return padded
