"""ONNX's Attention, where it reads a cache. Its other forms are compiled from ONNX's own body."""

import math

from pipeline.importer.node import Node, Value
from pipeline.importer.operators.attention.cached import Cache, attend, window_limit
from pipeline.importer.operators.attention.heads import merge_heads, split_heads
from pipeline.importer.tensors.elementwise import cast, narrowed, widened
from pipeline.importer.tensors.kernels import require_none
from pipeline.importer.tensors.layout import broadcast_shape, concat, expand, full, with_shape
from pipeline.importer.tensors.sizes import key_of
from pipeline.importer.tensors.tensor import Tensor
from targets.graph.caches import CachedAttention
from targets.tir.scalars import any_of, is_symbolic

# The opset that brought caches outside the operator.
_CACHES_FROM = 24
_SCORES_OUTPUT = 3
# Up to this many queries look like a step of a decoder.
_FEW_QUERIES = 8


def reads_a_cache(node: Node, *inputs: Value) -> bool:
    """Whether it has a past or lengths, or may be a decoder's step over an encoder's keys."""
    query, key, value, _, past, _, lengths = (*inputs, *[None] * 7)[:7]
    if node.wants(_SCORES_OUTPUT) or not (query and key and value):
        return False
    if not query.rank == key.rank == value.rank in (3, 4) or is_symbolic(query.shape[-1]):
        return lengths is not None
    if past or lengths:
        return True
    count = query.shape[-2]
    may_be_step = is_symbolic(count) or count <= _FEW_QUERIES
    is_cross = not node.builder.sizes.same(count, key.shape[-2])
    is_usual = query.dtype != "float64" and not is_symbolic(value.shape[-1])
    return node.opset >= _CACHES_FROM and may_be_step and is_cross and is_usual


def _attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> tuple[Tensor, ...]:
    builder, queries = node.builder, query
    builder.require(query.rank == key.rank == value.rank in (3, 4), "its inputs differ in rank")
    builder.require(min(left_window_size, right_window_size) >= -1, "a window's size is below -1")
    builder.require(bool(past_key) == bool(past_value), "it has only half of a past")
    builder.require(not (past_key and lengths), "it has both a past and nonpad_kv_seqlen")
    if query.rank == 3:
        queries = split_heads(query, q_num_heads)
        key, value = (split_heads(x, kv_num_heads) for x in (key, value))
    if past_key and past_value:
        key, value = concat([past_key, key], 2), concat([past_value, value], 2)
    batch, _, count, _ = queries.shape
    if lengths:
        lengths = _checked_lengths(with_shape(lengths, [batch], "nonpad_kv_seqlen"), key)
        offsets = lengths - builder.known(count, "int64")
    else:
        lengths = full(builder, [batch], key.shape[2], "int64")
        offsets = full(builder, [batch], past_key.shape[2] if past_key else 0, "int64")
    if mask and node.opset < _CACHES_FROM:  # A short mask is broadcast. Later it is padded.
        whole = broadcast_shape(builder, [mask.shape, key.shape[2:3]])
        mask = expand(mask, whole)
    rule = CachedAttention(
        1 / math.sqrt(queries.static(3, "the size of a head")) if scale is None else scale,
        max(softcap, 0),
        before=window_limit(left_window_size),
        after=0 if is_causal else window_limit(right_window_size),
    )
    queries = widened(queries)
    cache = Cache(cast(key, queries.dtype), cast(value, queries.dtype), lengths, offsets)
    result = attend(queries, cache, rule, mask)
    result = merge_heads(result) if query.rank == 3 else result
    return result if result.dtype == query.dtype else narrowed(result, query.dtype), key, value


def _checked_lengths(lengths: Tensor, keys: Tensor) -> Tensor:
    builder, capacity = lengths.builder, keys.shape[2]

    def check() -> Tensor:
        require_none(
            builder,
            lengths.shape,
            lambda i: any_of(lengths[i] < 0, lengths[i] > capacity),
            "a length in nonpad_kv_seqlen is negative, or more than the cache holds",
        )
        return cast(lengths, "int64")

    return builder.once(("cache lengths", lengths, key_of(capacity)), check)


OPERATORS = {"Attention": _attention}
