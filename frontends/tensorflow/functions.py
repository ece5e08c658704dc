"""Export whatever can be called on tensors: a `tf.function`, a SavedModel, a Keras model."""

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tf2onnx import tf_loader

from frontends.frameworks import explained
from frontends.graph.naming import distinct, listed, name_inputs, pick_outputs
from frontends.protocol import Exported, ExportRequest
from frontends.tensorflow.converting import FRAMEWORK, as_array, convert, declared, known_sizes
from frontends.tensorflow.state import (
    as_function_of_state,
    assigned_variables,
    name_of,
    values_kept,
    variables_kept,
)
from frontends.tracing.calls import Call, find_call
from frontends.tracing.declared import DeclaredInput, declared_examples, settle_inputs
from frontends.tracing.state import named_states, with_states_declared
from frontends.tracing.structures import map_leaves, named_leaves
from pipeline.errors import ModelError, UnsupportedModelError, UsageError

# A graph with more weights than this would outgrow protobuf while TensorFlow optimises it.
_LARGE_BYTES = 10**9
_DEFAULT_SIGNATURE = "serving_default"

Flat = Callable[[Sequence[Any]], Any]


def export_saved_model(source: Any, request: ExportRequest) -> Exported:
    if isinstance(source, Path):
        folder = source if source.is_dir() else source.parent
        remedy = "It must be whole, with its variables. Load any operator library in --custom-ops."
        with explained(f"cannot load the SavedModel {folder}", remedy):
            source = tf.saved_model.load(str(folder))
    names = [name for name in source.signatures if not name.startswith("_")]
    if not names and request.signature is None and callable(source):
        return export_function(source, request)
    default = names[0] if len(names) == 1 else _DEFAULT_SIGNATURE
    if (chosen := request.signature or default) not in names:
        raise UsageError(
            f'the SavedModel has no signature "{chosen}". Its signatures are {listed(names)}.\n'
            "Choose one with --signature."
        )
    # The function does not keep its variables alive, so the closure holds their owner.
    signature = source.signatures[chosen].structured_input_signature
    return _export_typed(lambda *a, **k: source.signatures[chosen](*a, **k), signature, request)


def export_function(function: Any, request: ExportRequest) -> Exported:
    if not callable(function):
        raise UnsupportedModelError(
            f"a {type(function).__name__} cannot be called.\nPass the tf.function to compile."
        )
    inner = function.__call__ if isinstance(function, tf.Module) else function
    if getattr(inner, "input_signature", None) is not None:
        with explained("TensorFlow cannot trace the function", "Check its input_signature."):
            inner = inner.get_concrete_function()
    elif len(traces := getattr(inner, "concrete_functions", [])) == 1:  # A loaded one.
        inner = traces[0]
    if (signature := getattr(inner, "structured_input_signature", None)) is not None:
        return _export_typed(function, signature, request)
    parameters = inspect.signature(getattr(inner, "python_function", inner))
    # A tf.function would keep our trace for unknown sizes, and answer every later call from it.
    with variables_kept(function):
        return export_untyped(getattr(inner, "python_function", function), parameters, request)


def _export_typed(function: Callable[..., Any], signature: Any, request: ExportRequest) -> Exported:
    specs = named_leaves(signature, _is_spec)
    names = distinct(spec.name or f"input_{i}" for i, spec in enumerate(specs.values()))
    batch = "batch" if len(specs) == 1 else None
    own = [declared(name, spec, batch) for name, spec in zip(names, specs.values(), strict=True)]

    def flat(tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        args, kwargs = map_leaves(signature, "", lambda _, x: next(remaining) if _is_spec(x) else x)
        return function(*args, **kwargs)

    remedy = "Save the model again with None for that axis in its signature."
    return export_declared(flat, own, request, fixed=remedy)


def _is_spec(leaf: Any) -> bool:
    return isinstance(leaf, tf.TensorSpec)


def export_declared(
    flat: Flat, own: Sequence[DeclaredInput], request: ExportRequest, fixed: str | None = None
) -> Exported:
    old = [each.name for each in own]
    names = name_inputs(old, request.input_names)
    examples = declared_examples(old, names, request.example_inputs, as_array)
    return _export(flat, settle_inputs(own, request, examples, fixed), examples, request)


def export_untyped(
    function: Callable[..., Any], parameters: inspect.Signature, request: ExportRequest
) -> Exported:
    def apply(call: Call, values: Sequence[Any]) -> Any:
        args, kwargs = call.arguments([*map(tf.convert_to_tensor, values)])
        return function(*args, **kwargs)

    with variables_kept(function):
        call, arrays, _ = find_call(parameters, request, as_array, "float32", apply)
    inputs = [*map(DeclaredInput, call.names, (array.dtype for array in arrays), call.shapes)]
    return _export(lambda tensors: apply(call, tensors), inputs, call.examples, request)


def _export(
    flat: Flat,
    inputs: Sequence[DeclaredInput],
    examples: dict[str, np.ndarray] | None,
    request: ExportRequest,
) -> Exported:
    own_outputs: list[str] = []

    def traced(*tensors: Any) -> list[Any]:
        outputs = named_leaves(flat(tensors), tf.is_tensor)
        own_outputs[:] = outputs
        return [tf.identity(tensor) for tensor in outputs.values()]

    concrete = _traced(traced, inputs)
    if not own_outputs:
        raise ModelError("the model returns no tensor.\nReturn one, or a tuple or dict of them.")
    names = [each.name for each in inputs]
    picked = pick_outputs(own_outputs, request.output_names, names)

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        results = flat([tf.constant(feeds[name]) for name in names])
        tensors = list(named_leaves(results, tf.is_tensor).values())
        return [np.asarray(tensors[position]) for position in picked.values()]

    if not (assigned := assigned_variables(concrete)):
        return Exported(_converted(concrete, inputs, picked, request), run, FRAMEWORK, examples)
    function, variables = as_function_of_state(concrete, assigned)
    values = [np.asarray(variable) for variable in variables]
    states = named_states([*map(name_of, variables)], values, [*names, *picked])
    own = (DeclaredInput(s.name, x.dtype, x.shape) for s, x in zip(states, values, strict=True))
    inputs = [*inputs, *own]
    nexts = {str(state.output): len(own_outputs) + i for i, state in enumerate(states)}
    path = _converted(_traced(function, inputs), inputs, picked | nexts, request)

    def run_from_state(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        with values_kept(assigned):
            for state, variable in zip(states, variables, strict=True):
                variable.assign(feeds[state.name])
            return [*run(feeds), *map(np.array, variables)]

    def run_calls(calls: Sequence[dict[str, np.ndarray]]) -> list[Sequence[np.ndarray]]:
        results: list[Sequence[np.ndarray]] = []
        with values_kept(assigned), contextlib.suppress(tf.errors.OpError):
            for feeds in calls:
                results.append(run(feeds))
        return results

    if not states:
        return Exported(path, run_from_state, FRAMEWORK, examples)
    path = with_states_declared(path, states)
    return Exported(path, run_from_state, FRAMEWORK, examples, run_calls=run_calls)


def _traced(function: Callable[..., list[Any]], inputs: Sequence[DeclaredInput]) -> Any:
    # Under names of ours, since TensorFlow allows only some characters in them.
    specs = [
        tf.TensorSpec(known_sizes(each.shape), each.dtype, f"tvmp_input_{position}")
        for position, each in enumerate(inputs)
    ]
    remedy = "Check --input-shapes. The model must run inside tf.function, so without .numpy()."
    with explained("TensorFlow cannot trace the model", remedy, UnsupportedModelError):
        return tf.function(function).get_concrete_function(*specs)


def _converted(
    concrete: Any, inputs: Sequence[DeclaredInput], picked: dict[str, int], request: ExportRequest
) -> Path:
    """`picked` has the position of each of the graph's outputs."""
    placeholders = {
        tensor.name: each for tensor, each in zip(concrete.inputs, inputs, strict=False)
    }
    outputs = {name: concrete.outputs[position].name for name, position in picked.items()}
    size = sum(math.prod(weight.shape) * weight.dtype.size for weight in concrete.variables)
    remedy = "Export a model for inference, without lookup tables."
    with explained("cannot freeze the model's variables", remedy, UnsupportedModelError):
        frozen = tf_loader.from_function(
            concrete, [*placeholders], [*outputs.values()], large_model=size > _LARGE_BYTES
        )
    return convert(frozen, placeholders, outputs, request)
