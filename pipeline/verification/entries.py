"""Check a model with states one entry point at a time, with its states as inputs and outputs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from frontends.custom.definitions import Definitions
from frontends.graph.entries import DeclaredEntry, entry_model, read_entries, updates_of
from frontends.graph.storage import StoredModel
from frontends.loading import reference_graph
from pipeline.building.entries import declared_states, entry_graphs
from pipeline.building.sizes import default_sizes
from pipeline.data.input_files import Examples, resolve_examples
from pipeline.data.onnx_signature import tensor_spec
from pipeline.errors import VerificationError
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import EntryPoint
from pipeline.runtime.format.processing import Processing
from pipeline.runtime.format.verdict import Verification
from pipeline.settings import PlannedSizes
from pipeline.verification.inputs.sampling import Inputs, Sampler, sizes_of
from pipeline.verification.oracle.reference import Reference, ReferenceFailure

# Checks an artifact without states against its graph, on these examples if there are any.
Check = Callable[[Artifact, StoredModel, Inputs | None], Verification]
_WORST_FIRST = ("skipped", "inconclusive", "passed")


class ReferenceCalls:
    """Runs a model's first entry point on onnxruntime, and carries its states from call to call."""

    def __init__(self, graph: StoredModel, definitions: Definitions) -> None:
        self.entry, own = read_entries(graph.model)[0], entry_graphs(graph)[0]
        self._graph, self._definitions = own, definitions
        specs, count = [*map(tensor_spec, own.model.graph.input)], len(self.entry.states)
        self._specs, self.inputs = specs[:count], specs[count:]
        self._initials = declared_states(graph)[1]
        self.states: list[np.ndarray] = []

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(self._graph, self._definitions)

    def start(self, inputs: Inputs) -> None:
        """The states get their first values, at the sizes of these inputs."""
        sizes = default_sizes(self._specs) | sizes_of(self.inputs, inputs)
        self.states = [
            np.full(spec.shape_at(sizes), self._initials.get(state.name, 0), spec.dtype)
            for state, spec in zip(self.entry.states, self._specs, strict=True)
        ]

    def run(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Raises `ReferenceFailure`."""
        if not self.states:
            self.start(inputs)
        states = {spec.name: x for spec, x in zip(self._specs, self.states, strict=True)}
        results = self._reference.run(inputs | states)
        for output, position in updates_of(self._graph.model.graph):
            self.states[position] = results[output]
        return dict(zip(self.entry.outputs, results, strict=False))


def examples_with_states(
    graph: StoredModel, definitions: Definitions, given: Examples | None, processing: Processing
) -> Inputs | None:
    """Examples for all of a graph's inputs. The user may give only those that a call takes.

    The states are then as a call on those leaves them, since zeros would hide a wrong weight.
    """
    specs = [*map(tensor_spec, graph.model.graph.input)]
    is_whole = isinstance(given, Mapping | tuple | list) and len(given) == len(specs)
    if given is None or is_whole or not read_entries(graph.model):
        return resolve_examples(specs, given, processing)
    calls = ReferenceCalls(graph, definitions)
    inputs = resolve_examples(calls.inputs, given, processing) or {}
    calls.start(inputs)
    with contextlib.suppress(ReferenceFailure):  # The check that follows says why.
        calls.run(inputs)
    known = {calls.entry.inputs[name]: array for name, array in inputs.items()}
    known |= {s.input: x for s, x in zip(calls.entry.states, calls.states, strict=True) if s.input}
    sizes = default_sizes(specs) | sizes_of([s for s in specs if s.name in known], known)
    return next(Sampler(graph.model, specs, None, 0).at(sizes)) | known


def entry_with_source(artifact: Artifact, position: int) -> Artifact:
    """One entry point as an artifact of its own, to be timed at the sizes it was planned for."""
    entry, whole = artifact.entry(position), artifact.manifest
    sizes = PlannedSizes(PlannedSizes.of(entry.manifest).sets, are_requested=True)
    manifest = dataclasses.replace(
        entry.manifest,
        options=entry.manifest.options | sizes.to_options(),
        processing=dataclasses.replace(whole.processing, generation=None),
    )
    if artifact.source is None:
        return dataclasses.replace(entry, manifest=manifest)
    source = onnx.ModelProto.FromString(bytes(artifact.source))
    own = entry_model(
        reference_graph(source, whole.options["input_shapes"]), whole.entry_names[position]
    )
    content = memoryview(own.SerializeToString())
    return dataclasses.replace(
        entry, manifest=manifest, source=content, source_data=artifact.source_data
    )


def check_entries(
    artifact: Artifact, graph: StoredModel, examples: Inputs | None, check: Check
) -> Verification:
    """The verdict of the entry point that showed least, with the outputs of all of them.

    `examples` are for all the inputs of `graph`.
    """
    points = artifact.manifest.entries
    if not points:
        return check(artifact, graph, examples)
    results = []
    parts = zip(points, read_entries(graph.model), entry_graphs(graph), strict=True)
    for position, (point, declared, own) in enumerate(parts):
        try:
            results.append(
                check(artifact.entry(position), own, _examples_for(point, declared, examples))
            )
        except VerificationError as failure:
            if len(points) == 1:
                raise
            message = f'{failure}\nThat is in the entry point "{point.name}".'
            raise VerificationError(message, failure.verification) from None
    return results[0] if len(points) == 1 else _merged(points, results)


def _examples_for(
    point: EntryPoint, declared: DeclaredEntry, examples: Inputs | None
) -> Inputs | None:
    """None if they lack one of its states, or are of other sizes than it is pinned to."""
    names = [*(state.input for state in declared.states), *declared.inputs.values()]
    if examples is None or None in names:
        return None
    own = {}
    for spec, name in zip(point.manifest.inputs, names, strict=True):
        own[spec.name] = array = examples[str(name)]
        if any(isinstance(n, int) and n != m for n, m in zip(spec.shape, array.shape, strict=True)):
            return None
    return own


def _merged(points: Sequence[EntryPoint], results: Sequence[Verification]) -> Verification:
    pairs = [*zip(points, results, strict=True)]
    point, weakest = min(pairs, key=lambda pair: _WORST_FIRST.index(pair[1].status))
    return dataclasses.replace(
        weakest,
        reason=weakest.reason and f'in the entry point "{point.name}", {weakest.reason}',
        outputs=tuple(
            dataclasses.replace(output, name=f"{point.name}: {output.name}")
            for point, result in pairs
            for output in result.outputs
        ),
        sizes=tuple(size for result in results for size in result.sizes),
        paths=sum(result.paths for result in results),
        paths_compared=sum(result.paths_compared for result in results),
    )
