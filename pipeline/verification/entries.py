"""Check a model with states one entry point at a time, with its states as inputs and outputs."""

import dataclasses
from collections.abc import Callable, Sequence

from frontends.graph.entries import DeclaredEntry, read_entries
from frontends.graph.storage import StoredModel
from pipeline.building.entries import entry_graphs
from pipeline.errors import VerificationError
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import EntryPoint
from pipeline.runtime.format.verdict import Verification
from pipeline.verification.inputs.sampling import Inputs

# Checks an artifact without states against its graph, on these examples if there are any.
Check = Callable[[Artifact, StoredModel, Inputs | None], Verification]
_WORST_FIRST = ("skipped", "inconclusive", "passed")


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
