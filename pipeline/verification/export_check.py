"""Compare ONNX with what it was made from, so that a mismatch is blamed on the right stage."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from frontends.custom.definitions import Definitions
from frontends.frameworks import quietly, reason_of
from frontends.storage import StoredModel
from frontends.traversal import model_nodes
from pipeline.errors import UsageError
from pipeline.onnx_signature import tensor_spec
from pipeline.runtime.signature import TensorSpec, format_shape
from pipeline.runtime.verdict import OutputComparison, Verification
from pipeline.verification.checking import CheckOptions, Inputs
from pipeline.verification.comparison import Tolerance, compare_output, default_fraction
from pipeline.verification.reference import Reference, ReferenceFailure
from pipeline.verification.sampling import sample_inputs

# Sizes for a dynamic first axis and for the others. Of each row, the first that the original
# takes is used. A trace can freeze the size that it saw, so the rows have none in common.
_SIZES = (((2, 32), (2, 224), (2, 8), (1, 32), (1, 1)), ((3, 64), (3, 16), (3, 256), (3, 5)))
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")


@dataclasses.dataclass(frozen=True)
class Original:
    """What a graph must agree with."""

    name: str
    run: Callable[[Inputs], Sequence[np.ndarray]]


def check_graph(
    graph: StoredModel,
    definitions: Definitions,
    original: Original,
    examples: Inputs | None,
    options: CheckOptions,
) -> Verification:
    """Returns a mismatch rather than raising it, since the caller knows the stage to blame."""
    for node in model_nodes(graph.model):
        if node.op_type.startswith(_RANDOM) and not node.domain:
            return Verification("skipped", reason=f'node "{node.name}" draws random numbers')
    try:
        reference = Reference(graph, definitions)
    except ReferenceFailure as failure:
        return Verification("skipped", reason=str(failure))
    tolerance = Tolerance(default_fraction(graph.model), options.atol, options.rtol)
    names = [value.name for value in graph.model.graph.output]
    results, problem = [], ""
    for candidates in _input_sets(graph, examples, options.seed):
        for inputs in candidates:
            try:
                expected = _run(original, inputs)
            except UsageError:
                raise
            except Exception as error:  # Not every size suits every model.
                problem = reason_of(error)
                continue
            outputs = _compare(reference, inputs, names, expected, tolerance)
            passed = all(output.passed for output in outputs)
            shapes = ", ".join(f'"{n}" {format_shape(array.shape)}' for n, array in inputs.items())
            origin = f"random, seed {options.seed}" if examples is None else "given"
            status: Literal["passed", "failed"] = "passed" if passed else "failed"
            results.append(
                Verification(status, "onnxruntime", original.name, f"{origin}; {shapes}", outputs)
            )
            break
    if not results:
        reason = f"{original.name} did not run ({problem}). Give real inputs with --inputs."
        return Verification("skipped", reason=reason)
    return next((result for result in results if not result.passed), results[0])


def _run(original: Original, inputs: Inputs) -> list[np.ndarray]:
    with quietly():  # It gets copies, because a model may write to its input.
        return [*map(np.array, original.run({name: x.copy() for name, x in inputs.items()}))]


def _compare(
    reference: Reference,
    inputs: Inputs,
    names: list[str],
    expected: list[np.ndarray],
    tolerance: Tolerance,
) -> tuple[OutputComparison, ...]:
    try:
        found = reference.run(inputs)
    except ReferenceFailure as failure:
        return tuple(OutputComparison(name, False, note=str(failure)) for name in names)
    if len(found) != len(expected):
        note = f"the graph has {len(found)} outputs, and should have {len(expected)}"
        return tuple(OutputComparison(name, False, note=note) for name in names)
    return tuple(map(compare_output, names, found, expected, [tolerance] * len(names)))


def _input_sets(
    graph: StoredModel, examples: Inputs | None, seed: int
) -> Iterator[Iterator[Inputs]]:
    """One set of candidates for each comparison: two if any axis is dynamic."""
    specs = [*map(tensor_spec, graph.model.graph.input)]
    is_dynamic = any(isinstance(size, str) for spec in specs for size in spec.shape)
    if examples is not None:
        yield iter([examples])
        if is_dynamic:
            yield (_resized(specs, examples, factor) for factor in (2, 0.5, 1))
        return
    for row in _SIZES if is_dynamic else [[(1, 1)]]:
        yield (next(sample_inputs(graph.model, _pinned(specs, *sizes), seed)) for sizes in row)


def _first_axes(specs: Sequence[TensorSpec]) -> set[int | str]:
    return {spec.shape[0] for spec in specs if spec.shape}


def _pinned(specs: Sequence[TensorSpec], batch: int, other: int) -> list[TensorSpec]:
    first = _first_axes(specs)

    def pinned(size: int | str) -> int:
        return size if isinstance(size, int) else batch if size in first else other

    return [dataclasses.replace(spec, shape=tuple(map(pinned, spec.shape))) for spec in specs]


def _resized(specs: Sequence[TensorSpec], examples: Inputs, factor: float) -> Inputs:
    """The examples' own values, repeated or cut: random ones might not suit the model."""
    resized, first = dict(examples), _first_axes(specs)
    for spec in specs:
        for axis, name in enumerate(spec.shape):
            if isinstance(name, str) and (size := examples[spec.name].shape[axis]):
                wanted = size + 1 if name in first else max(1, int(size * factor))
                resized[spec.name] = resized[spec.name].take(range(wanted), axis, mode="wrap")
    return resized
