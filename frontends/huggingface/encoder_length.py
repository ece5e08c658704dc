"""How long a text may be before a traced encoder parts from the model that it came from.

A trace keeps one side of each of Python's decisions. The other side may be harmless, such as not
padding a length that needs none, so the two are compared wherever the decisions change.
"""

import bisect
from collections.abc import Callable

import numpy as np

from frontends.generation.decoder import ENCODED, decisions_of
from frontends.generation.graphs import Graph
from frontends.graph.storage import StoredModel
from pipeline.errors import UnsupportedModelError

# The length that was traced, and one that shows whether the trace follows the length at all.
_SHORTEST, _OTHER_LENGTH = 7, 11
_FRACTION = 1e-3


def traced_length(
    encoder: StoredModel, original: Callable[[np.ndarray], np.ndarray], most: int
) -> int:
    """`original` encodes a batch of ids. Powers of two are tried, and the `most` that it takes."""
    graph, names = Graph(encoder), decisions_of(encoder.model.graph)

    def ids(length: int) -> np.ndarray:
        return np.random.default_rng(0).integers(3, 12, (1, length))

    def run(outputs: list[str], length: int) -> list[np.ndarray] | None:
        feeds = {"input_ids": ids(length), "attention_mask": np.ones((1, length), np.int64)}
        try:
            return [*graph.run(outputs, feeds).values()]
        except MemoryError:
            raise
        except Exception:  # onnxruntime's errors have no common base.
            return None

    def is_right(length: int) -> bool:
        if (found := run([ENCODED], length)) is None:
            return False
        ours, right = found[0], original(ids(length))
        return ours.shape == right.shape and abs(ours - right).max() <= _FRACTION * abs(right).max()

    if not is_right(min(_OTHER_LENGTH, most)):
        raise UnsupportedModelError(
            "the model's encoder cannot be traced, because its Python code fixes a size of the "
            "text.\nLeave out --task."
        )
    harmless, last = [run([*names], _SHORTEST)], _SHORTEST

    def is_new(length: int) -> bool:
        return run([*names], length) not in harmless

    for bits in range(_SHORTEST.bit_length(), most.bit_length() + 1):
        length = min(2**bits, most)
        while last < length and is_new(length):
            last += 1 + bisect.bisect_left(range(last + 1, length), True, key=is_new)
            if not is_right(last):
                return last - 1
            harmless.append(run([*names], last))
        last = length
    return most
