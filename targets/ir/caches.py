"""How the importer tells the planner of an attention over a cache.

It calls a function whose attribute `CACHED_ATTENTION` holds a `CachedAttention`. The function's own
loops are right, but plain. It takes these tensors, and gives [batch, query, head, width]:

    queries  [batch, head, query, depth]
    keys     [batch, key head, capacity, depth]
    values   [batch, key head, capacity, width]
    lengths  [batch], the keys that are filled in
    offsets  [batch], the position of the first query among the keys
    bias     [batch or 1, head or 1, query or 1, at most the capacity], if it has one
    sinks    [head], if it has them

A key beyond the bias's end is hidden.
"""

import dataclasses
import json
from dataclasses import dataclass

CACHED_ATTENTION = "tvm_pipeline.cached_attention"


@dataclass(frozen=True)
class CachedAttention:
    """A query sees up to `before` keys before its own position, and `after` keys after it.

    None is no limit, and a `softcap` of 0 is none.
    """

    scale: float
    softcap: float = 0.0
    before: int | None = None
    after: int | None = None
    has_bias: bool = False
    has_sinks: bool = False

    def as_attribute(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def of_attribute(text: str) -> "CachedAttention":
        return CachedAttention(**json.loads(text))
