"""End the context where a decoder stops doing what it does in the small runs.

Its settings may overstate its tables. It may also change its ways at some length: with other rotary
frequencies, by reading only a part of its cache, or by a branch of Python that was not traced.
"""

import bisect
from collections.abc import Mapping

import numpy as np
import onnx

from frontends.generation.caching import Caching
from frontends.generation.decoder import Sizes, UnrecognisedError
from frontends.generation.observing import TOKENS, Observed
from frontends.generation.positions.operands import is_same, positional_operands

_SHORT, _NEW_TOKENS = 8, 3
_FIRST_TOKENS = range(_NEW_TOKENS - 1)

Values = Mapping[str, np.ndarray]


def limit_context(caching: Caching) -> None:
    observed, decoder = caching.observed, caching.observed.decoder
    operands = [*positional_operands(caching, observed.outputs)]
    decisions = [name for name in decoder.decisions if name not in observed.activations]
    slices = _slices_of_lengths(observed)
    names = [*operands, *decisions, *(n for node in slices for n in node.input[1:] if n)]
    try:
        short, longer = observed.evaluate(
            names, [_feeds(observed, n) for n in (_SHORT, _SHORT + 1)]
        )
    except UnrecognisedError:  # The step that needs them says so.
        return

    def keeps_its_start(name: str, values: Values) -> bool:
        return is_same(_start(observed, name, values), _start(observed, name, short))

    steady = [name for name in _placed(observed, operands) if keeps_its_start(name, longer)]

    def fails_at(length: int) -> bool:
        try:
            (values,) = observed.evaluate(names, [_feeds(observed, length)])
        except UnrecognisedError:
            return True
        sizes = _sizes(observed, length)
        return not (
            all(
                observed.shape_at(name, sizes) in (None, np.shape(values[name]))
                for name in operands
            )
            and all(is_same(values[name], short[name]) for name in decisions)
            and all(keeps_its_start(name, values) for name in steady)
            and all(_cuts_as_it_did(observed, node, sizes, values) for node in slices)
        )

    if caching.context > _SHORT and fails_at(caching.context):
        lengths = range(_SHORT + 1, caching.context)
        caching.context = _SHORT + bisect.bisect_left(lengths, True, key=fails_at)


def _sizes(observed: Observed, length: int) -> Sizes:
    tokens = _NEW_TOKENS if observed.decoder.has_past else length
    return Sizes(1, tokens, length - tokens)


def _feeds(observed: Observed, length: int) -> dict[str, np.ndarray]:
    """The first tokens keep their positions, so that what they get can be compared."""
    feeds = observed.feeds(_sizes(observed, length))
    if "position_ids" in feeds:
        feeds["position_ids"][0, _FIRST_TOKENS] = _FIRST_TOKENS
    return feeds


def _placed(observed: Observed, operands: list[str]) -> list[str]:
    """Those of one size, and those by token whose first tokens `_feeds` keeps in their places."""
    by_ids = observed.graph.dependents(["position_ids"], operands)

    def is_placed(name: str) -> bool:
        shape = observed.shape(name)
        if shape is None or observed.spans_the_past(name) or shape.count(TOKENS) > 1:
            return False
        if TOKENS in shape:
            return name in by_ids or not observed.decoder.has_past
        return not any("tokens" in size.axes for size in shape)

    return [*filter(is_placed, operands)]


def _start(observed: Observed, name: str, values: Values) -> np.ndarray:
    shape = observed.shape(name) or ()
    return (
        values[name].take(_FIRST_TOKENS, shape.index(TOKENS)) if TOKENS in shape else values[name]
    )


def _slices_of_lengths(observed: Observed) -> list[onnx.NodeProto]:
    """A slice stops at the end of its axis, so a small run need not show what it cuts."""
    lengths = set(observed.decoder.length_axes)
    return [
        node
        for node in observed.graph.nodes([observed.decoder.logits])
        if node.op_type == "Slice"
        and observed.activations.intersection(node.input) == {node.input[0]}
        and any(lengths.intersection(size.axes) for size in observed.shape(node.input[0]) or ())
        and observed.shape(node.output[0])
    ]


def _cuts_as_it_did(observed: Observed, node: onnx.NodeProto, sizes: Sizes, values: Values) -> bool:
    shape = list(observed.shape_at(node.input[0], sizes) or ())
    names = [*node.input, "", ""][1:5]
    bounds: list[list[int]] = [values[name].tolist() if name else [] for name in names]
    starts, ends, axes, steps = bounds
    for index, axis in enumerate(axes or range(len(starts))):
        part = slice(starts[index], ends[index], steps[index] if steps else 1)
        shape[axis] = len(range(shape[axis])[part])
    return tuple(shape) == observed.shape_at(node.output[0], sizes)
