"""onnxruntime's GroupQueryAttention, which also rotates its inputs and writes the cache."""

import math
from dataclasses import dataclass
from typing import Literal

from pipeline.importer.algorithms.caches import is_state, written
from pipeline.importer.node import Node
from pipeline.importer.operators.attention.cached import Cache, attend, window_limit
from pipeline.importer.operators.attention.heads import merge_heads, split_heads
from pipeline.importer.operators.attention.rotary import rotated
from pipeline.importer.tensors.elementwise import apply, cast, narrowed, where, widened
from pipeline.importer.tensors.kernels import compute, integer, require_none
from pipeline.importer.tensors.layout import (
    arange,
    checked_reshape,
    chunks,
    full,
    narrow,
    replaced,
    unsqueeze,
    with_shape,
)
from pipeline.importer.tensors.sizes import Size, key_of
from pipeline.importer.tensors.tensor import Tensor
from targets.graph.caches import CachedAttention
from targets.tir.scalars import Scalar, all_of, any_of, guarded, larger, smaller, within


@dataclass(frozen=True)
class _Places:
    """For each row: where its new tokens start, how many it then has, and each one's position."""

    starts: Tensor
    lengths: Tensor
    positions: Tensor


def _places(last_positions: Tensor, total_length: Tensor, batch: Size, count: Size) -> _Places:
    """They stay on the device, and serve every layer."""
    builder = last_positions.builder

    def work_out() -> _Places:
        lengths = cast(checked_reshape(last_positions, [batch]), "int64") + 1
        longest = cast(checked_reshape(total_length, [1]), "int64")
        new = builder.known(count, "int64")
        # A first call has no past, and its shorter rows are padded on the right.
        starts = where(apply("equal", longest, new), 0, lengths - new)
        require_none(
            builder,
            [batch],
            lambda i: any_of(starts[i] < 0, lengths[i] > longest[0]),
            "a length is out of range",
        )
        return _Places(starts, lengths, unsqueeze(starts, 1) + arange(builder, count))

    key = "places in the cache", last_positions, total_length, key_of(batch), key_of(count)
    return builder.once(key, work_out)


def _present(past: Tensor | None, new: Tensor, starts: Tensor, total_length: Tensor) -> Tensor:
    """A state is written in place. Any other past is copied, and grows if it has to."""
    if past and is_state(past):
        return written(past, new, starts, axis=2)
    builder = new.builder
    capacity = builder.size(integer(total_length, "the total length", signed=False))
    if past:
        capacity = builder.size(larger(capacity, past.shape[2]))
        past = with_shape(past, replaced(new.shape, 2, past.shape[2]), "the past")

    def element(*index: Scalar) -> Scalar:
        step = index[2] - starts[index[0]]
        earlier = guarded(all_of(step < 0, index[2] < past.shape[2]), past[index], 0) if past else 0
        return guarded(within(step, new.shape[2]), new[replaced(index, 2, step)], earlier)

    return compute(builder, "append", replaced(new.shape, 2, capacity), element, new.dtype)


def _require_covered(lengths: Tensor, size: Size) -> None:
    builder, complaint = lengths.builder, "its attention_bias is shorter than a row's keys"
    builder.once(
        ("covered by a bias", lengths, key_of(size)),
        lambda: require_none(builder, lengths.shape, lambda i: lengths[i] > size, complaint),
    )


def group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> tuple[Tensor, ...]:
    builder, counts = node.builder, (num_heads, kv_num_heads, kv_num_heads)
    if key and value:
        queries, keys, values = map(split_heads, map(widened, (query, key, value)), counts)
    else:
        queries, keys, values = chunks(split_heads(widened(query), sum(counts)), 1, counts)
    (batch, _, count, _), dtype = queries.shape, queries.dtype
    places = _places(last_positions, total_length, batch, count)
    if do_rotary:
        builder.require(cos is not None and sin is not None, "it lacks its rotary tables")
        assert cos is not None and sin is not None
        angles = positions or places.positions, widened(cos), widened(sin)
        queries, keys = (rotated(x, *angles, rotary_interleaved) for x in (queries, keys))
    keys, values = (
        _present(past, cast(new, (past or query).dtype), places.starts, total_length)
        for past, new in ((past_key, keys), (past_value, values))
    )
    if attention_bias:  # It may cover more than the cache holds.
        _require_covered(places.lengths, attention_bias.shape[-1])
        covered = smaller(attention_bias.shape[-1], keys.shape[2])
        attention_bias = narrow(attention_bias, -1, 0, covered)
    sinks = head_sink and cast(head_sink, dtype)
    if not sinks and smooth_softmax > 0:
        sinks = full(builder, [num_heads], 0, dtype)
    rule = CachedAttention(
        scale or 1 / math.sqrt(queries.static(3, "the size of a head")),
        max(softcap, 0),
        before=window_limit(local_window_size - 1),
        after=0,
    )
    cache = Cache(cast(keys, dtype), cast(values, dtype), places.lengths, places.starts)
    result = merge_heads(attend(queries, cache, rule, attention_bias, sinks))
    return result if dtype == query.dtype else narrowed(result, query.dtype), keys, values
