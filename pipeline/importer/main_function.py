"""The function that every importer ends with, and the interface that it has."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
import tvm
from tvm import relax

from frontends.graph.entries import updates_of
from frontends.graph.guards import with_axes_replaced
from pipeline.data.onnx_signature import UNKNOWN_SIZE, Interface, tensor_spec
from pipeline.errors import ModelError, UnsupportedModelError
from pipeline.importer.algorithms.caches import old_value, with_states_written
from pipeline.importer.node import Value
from pipeline.importer.tensors.dtypes import NATIVE_DTYPES, tensor_type
from pipeline.importer.tensors.failures import Contradiction
from pipeline.importer.tensors.layout import with_shape
from pipeline.importer.tensors.sizes import Size
from pipeline.importer.tensors.tensor import Builder, Tensor
from pipeline.runtime.format.signature import TensorSpec
from targets.graph.provenance import Origins
from targets.tir.scalars import is_symbolic

# Its `main` returns the one output, or a tuple of them.
Imported = tuple[tvm.IRModule, Origins, Interface]


def with_main_function(
    builder: Builder, graph: onnx.GraphProto, compute: Callable[[list[Tensor]], list[Value]]
) -> Imported:
    """The builder's module, with a `main` that gives what `compute` makes of the inputs."""
    specs = [tensor_spec(value) for value in graph.input]
    names = dict.fromkeys(size for spec in specs for size in spec.shape if isinstance(size, str))
    axes = {name: builder.sizes.new() for name in names}
    builder.scope.sizes += axes.values()
    inputs = []
    for position, spec in enumerate(specs):
        shape = tuple(axes[size] if isinstance(size, str) else size for size in spec.shape)
        # The inputs' own names are any text, and stay out of generated code.
        var = relax.Var(f"input{position}", tensor_type(spec.dtype, shape))
        inputs.append(Tensor(builder, spec.dtype, shape, var=var, scope=builder.scope))
    updates = updates_of(graph)
    for _, position in updates:
        builder.node = _state_as_node(graph, position)
        inputs[position] = old_value(inputs[position])
    results = compute(inputs)
    outputs = [
        _output_spec(declared, result, axes, builder.has_chosen)
        for declared, result in zip(graph.output, results, strict=True)
    ]
    if updates:
        results = _with_updates(builder, graph, inputs, results)
    values = [builder.value(result) for result in results]
    parameters = [builder.states.get(x, x).var for x in (*inputs, *builder.random_state)]
    main = builder.function(parameters, values[0] if len(values) == 1 else relax.Tuple(values))
    builder.module.add_func(main.with_attr("global_symbol", "main"), "main")
    sizes = {name: builder.pinned.get(axis, name) for name, axis in axes.items()}
    pinned = [
        TensorSpec(
            s.name,
            s.dtype,
            tuple(sizes[n] if isinstance(n, str) else n for n in s.shape),
            tuple(with_axes_replaced(s.guards, sizes)),
            s.source_dtype,
        )
        for s in specs
    ]
    module = relax.transform.DeadCodeElimination()(builder.module.get())
    return (
        module,
        builder.origins,
        Interface(tuple(pinned), tuple(outputs), bool(builder.random_state), updates),
    )


def _state_as_node(graph: onnx.GraphProto, position: int) -> tuple[str, str]:
    """What errors and the list of kernels name as the origin of a state's copies and checks."""
    return graph.input[position].name, "State"


def _with_updates(
    builder: Builder, graph: onnx.GraphProto, inputs: list[Tensor], results: list[Any]
) -> list[Value]:
    """The results, with each state's next value in the state's own memory."""
    olds = {output: inputs[position] for output, position in updates_of(graph)}
    nexts = {}
    for output, position in updates_of(graph):
        old, new, name = inputs[position], results[output], graph.input[position].name
        builder.node = _state_as_node(graph, position)
        try:
            builder.require(new.dtype == old.dtype, f"it is {old.dtype}, and becomes {new.dtype}")
            nexts[old] = with_shape(new, old.shape, f'the next value of "{name}"')
        except Contradiction as error:
            raise UnsupportedModelError(
                f'the state "{name}" does not keep its shape and type: {error}.\n'
                "Give it a fixed capacity, and write into that."
            ) from error
    builder.node = ("next states", "State")
    finals = with_states_written(builder, nexts, results)
    return [finals[olds[i]] if i in olds else result for i, result in enumerate(results)]


def _output_spec(
    declared: onnx.ValueInfoProto, result: Value, axes: Mapping[str, Size], has_chosen: bool
) -> TensorSpec:
    """The sizes that will really come out, under the names that the model has for them."""
    if not isinstance(result, Tensor) or result.dtype not in NATIVE_DTYPES:
        kind = result.dtype if isinstance(result, Tensor) else "a sequence"
        raise UnsupportedModelError(
            f'output "{declared.name}" is {kind}.\n'
            "Export the model with tensors of bool, integers or floats as its outputs."
        )
    tensor = declared.type.tensor_type
    if tensor.elem_type and (dtype := tensor_spec(declared).dtype) != result.dtype:
        raise ModelError(
            f'output "{declared.name}" is declared as {dtype}, but its node gives {result.dtype}.\n'
            "Export the model again."
        )
    written = [dimension.dim_param for dimension in tensor.shape.dim]
    if has_chosen and tensor.HasField("shape") and len(written) != result.rank:
        raise ModelError(
            f'output "{declared.name}" has {result.rank} dimensions, not {len(written)}.\n'
            "Pin the inputs with --input-shapes."
        )
    names = {var: name for name, var in axes.items()}
    shape = tuple(
        names.get(size, name if name and name not in axes else UNKNOWN_SIZE)
        if is_symbolic(size)
        else size
        for size, name in zip(
            result.shape,
            written if len(written) == result.rank else [""] * result.rank,
            strict=True,
        )
    )
    source_dtype = tensor_spec(declared).source_dtype if tensor.elem_type else None
    return TensorSpec(declared.name, result.dtype, shape, source_dtype=source_dtype)
