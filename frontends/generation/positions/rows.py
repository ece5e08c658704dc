"""Give each row of a batch its own position.

A decoder's rows share one count of past tokens, and some models take their positions from that.
What such a model computes from it is made into a table, which each row reads at its own position.
"""

from collections.abc import Sequence

import numpy as np

from frontends.generation.caching import POSITION, Caching
from frontends.generation.decoder import Sizes, UnrecognisedError
from frontends.generation.observing import BATCH, ONE, TOKENS, Observed
from frontends.generation.positions.operands import is_same, positional_operands

_ROWS = 3


def replace_positions(caching: Caching, outputs: Sequence[str], keeps_past: bool = False) -> None:
    """Afterwards the graph is right with no past, a mask of ones, and each row's position_ids.

    One that `keeps_past` is right with any padding before its rows. Its masks and sizes stay.
    """
    observed, graph, context = caching.observed, caching.graph, caching.context
    rows = min(_ROWS, context)
    places = [Sizes(1, rows, past) for past in {0, min(1, context - rows), context - rows}]
    readers = positional_operands(caching, outputs)
    if keeps_past:
        readers = {n: reader for n, reader in readers.items() if _is_by_token(observed, n)}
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
        if _is_fixed(observed, name, values):
            graph.define(name, graph.constant(values[0], values[0].dtype))
            continue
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


def _is_by_token(observed: Observed, name: str) -> bool:
    return (observed.shape(name) or ()).count(TOKENS) == 1 and not observed.spans_the_past(name)


def _is_fixed(observed: Observed, name: str, values: Sequence[np.ndarray]) -> bool:
    """Whether it is a table that a branch chooses by the length, and one serves the context."""
    node, shape = observed.graph.producer(name), observed.shape(name)
    is_chosen = node is not None and node.op_type == "If" and len(shape or ()) > 1
    is_static = not any(size.axes for size in shape or ())
    return is_chosen and is_static and all(np.array_equal(x, values[0]) for x in values)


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
    return all(is_same(run[name], x) for run, x in zip(runs, values, strict=True))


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
        is_same(table.take(range(sizes.past, sizes.total), axis), value)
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
