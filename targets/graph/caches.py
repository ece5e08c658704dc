"""How the importer tells the planner of an operation on a cache.

It calls a function whose attribute `CACHE_OPERATION` describes the operation. The function's own
loops are right, but plain, and run where the planner has no kernel.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import TypeAlias

CACHE_OPERATION = "tvm_pipeline.cache_operation"


@dataclass(frozen=True)
class CachedAttention:
    """It takes these tensors, and gives [batch, query, head, width]:

        queries  [batch, head, query, depth]
        keys     [batch, key head, capacity, depth]
        values   [batch, key head, capacity, width]
        lengths  [batch], the keys that are filled in
        offsets  [batch], the position of the first query among the keys
        bias     [batch or 1, head or 1, query or 1, at most the capacity], if it has one
        sinks    [head], if it has them

    A query sees up to `before` keys before its own position, `after` keys after it, and none beyond
    the bias's end. None is no limit, and a `softcap` of 0 is none.
    """

    scale: float
    softcap: float = 0.0
    before: int | None = None
    after: int | None = None
    has_bias: bool = False
    has_sinks: bool = False


@dataclass(frozen=True)
class CacheWrite:
    """It takes an update, where that starts on `axis` for each batch row, and last the cache."""

    axis: int
    is_circular: bool


CacheOperation: TypeAlias = CachedAttention | CacheWrite
_KINDS = {kind.__name__: kind for kind in (CachedAttention, CacheWrite)}


def as_attribute(operation: CacheOperation) -> dict[str, str]:
    return {CACHE_OPERATION: json.dumps([type(operation).__name__, dataclasses.asdict(operation)])}


def of_attribute(text: str) -> CacheOperation:
    kind, fields = json.loads(text)
    return _KINDS[kind](**fields)
