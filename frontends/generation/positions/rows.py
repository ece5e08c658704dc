"""Give each row of a batch its own position.

A decoder's rows share one count of past tokens, and some models take their positions from that.
What such a model computes from it is made into a table, which each row reads at its own position.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from frontends.generation.caching import POSITION, SOURCE_LENGTH, Caching
from frontends.generation.decoder import POSITIONAL_INPUTS, Sizes, UnrecognisedError
from frontends.generation.observing import BATCH, ONE, TOKENS, Observed
from frontends.graph.traversal import names_read

_ROWS = 3


def limit_context(caching: Caching) -> None:
    """To the positions that the graph's own tables hold, which its settings may overstate."""
    observed = caching.observed
    names = [*_positional_operands(caching, observed.outputs)]

    def fails_at(length: int) -> bool:
        sizes = Sizes(1, 1, length - 1) if observed.decoder.has_past else Sizes(1, length, 0)
        try:
            observed.evaluate(names, [observed.feeds(sizes)])
        except UnrecognisedError:
            return True
        return False

    if fails_at(caching.context):
        longest = bisect.bisect_left(range(1, caching.context), True, key=fails_at)
        caching.context = longest or caching.context


def replace_positions(caching: Caching, outputs: Sequence[str]) -> None:
    """Afterwards the graph is right with no past, a mask of ones, and each row's position_ids."""
    observed, graph, context = caching.observed, caching.graph, caching.context
    rows = min(_ROWS, context)
    places = [Sizes(1, rows, past) for past in {0, min(1, context - rows), context - rows}]
    readers = _positional_operands(caching, outputs)
    real = [size if observed.decoder.has_past else Sizes(1, size.total, 0) for size in places]
    expected = observed.evaluate([*readers], [*map(observed.feeds, real)])
    for name, reader in readers.items():
        shape = observed.shape(name) or ()
        axis = shape.index(TOKENS) if shape.count(TOKENS) == 1 else None
        if axis is None and not observed.decoder.has_past:
            continue  # Its one length stands for the new tokens and for all of them alike.
        values = [run[name] for run in expected]
        if axis is not None:
            values = [x.take(range(-rows, 0), axis) for x in values]
        if _follows_position_ids(observed, name, places, values):
            continue
        result = observed.shape(reader) or ()
        if [x.tolist() for x in values] == [size.past for size in places] and result[:1] == (
            BATCH,
        ):
            by_row = graph.constant([-1] + [1] * (len(result) - 1))
            graph.define(
                name, caching.cast(graph.add("Reshape", POSITION, by_row), values[0].dtype)
            )
        elif axis is not None:
            graph.define(name, _from_table(caching, name, len(result), places, values))
        else:
            raise UnrecognisedError(f'"{name}" depends on the number of past tokens')


def _positional_operands(caching: Caching, outputs: Sequence[str]) -> dict[str, str]:
    """What activations read that may depend on a position, each with one such activation."""
    observed, graph = caching.observed, caching.graph
    sources = ["input_ids", POSITION, SOURCE_LENGTH, *caching.states, *observed.activations]
    activations = graph.dependents(sources, outputs)
    counts = ("past", "total") if observed.decoder.has_past else ("tokens",)
    lengths = [*POSITIONAL_INPUTS, *(observed.size_names[axis] for axis in counts)]
    positional = graph.dependents(lengths, outputs) - activations
    return {
        name: node.output[0]
        for node in graph.nodes(outputs)
        if node.output[0] in activations
        for name in names_read(node)
        if name in positional
    }


def _follows_position_ids(
    observed: Observed, name: str, places: Sequence[Sizes], values: Sequence[np.ndarray]
) -> bool:
    calls = []
    for sizes in places:
        feeds = observed.feeds(sizes._replace(past=0))
        if "position_ids" in feeds:
            feeds["position_ids"] += sizes.past
        calls.append(feeds)
    try:
        runs = observed.evaluate([name], calls)
    except UnrecognisedError:  # A table that was cut to the past's length is too short now.
        return False
    return all(_is_same(run[name], x) for run, x in zip(runs, values, strict=True))


def _is_same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """A vectorized sine may round differently in the tail of an array."""
    if ours.shape != theirs.shape or ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    return np.allclose(
        ours, theirs, rtol=0, atol=8 * np.finfo(ours.dtype).eps * abs(theirs).max(initial=0)
    )


def _from_table(
    caching: Caching,
    name: str,
    reader_rank: int,
    places: Sequence[Sizes],
    values: Sequence[np.ndarray],
) -> str:
    observed, graph = caching.observed, caching.graph
    shape = observed.shape(name) or ()
    table = observed.evaluate([name], [observed.feeds(Sizes(1, caching.context, 0))])[0][name]
    axis = shape.index(TOKENS)
    is_tabular = all(
        _is_same(table.take(range(sizes.past, sizes.total), axis), value)
        for sizes, value in zip(places, values, strict=True)
    )
    if axis == 0 or shape[0] not in (BATCH, ONE):  # It gets a batch axis by broadcasting.
        added = reader_rank - len(shape)
        shape, axis = (ONE,) * added + shape, axis + added
        table = table.reshape((1,) * added + table.shape)
    others = (*shape[1:axis], *shape[axis + 1 :])
    if not is_tabular or axis == 0 or any(size.axes for size in others):
        raise UnrecognisedError(f'"{name}" depends on more than the position of each token')
    by_position = graph.constant(np.moveaxis(table[0], axis - 1, 0), table.dtype)
    gathered = graph.add("Gather", by_position, caching.positions)
    order = [0, *range(2, axis + 1), 1, *range(axis + 1, len(shape))]
    return gathered if axis == 1 else graph.add("Transpose", gathered, perm=order)
