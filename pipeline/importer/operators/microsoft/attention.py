"""onnxruntime's attention operators and its rotary embedding.

Inside, queries, keys and values are [batch, head, position, feature].
"""

import math
from typing import Literal

from pipeline.importer.node import Node, all_in_float32
from pipeline.importer.operators.attention.group_query import group_query_attention
from pipeline.importer.operators.attention.heads import merge_heads, split_heads
from pipeline.importer.operators.attention.rotary import rotated
from pipeline.importer.tensors.elementwise import where
from pipeline.importer.tensors.failures import Unsupported
from pipeline.importer.tensors.layout import (
    along,
    arange,
    checked_reshape,
    chunks,
    concat,
    expand,
    flatten,
    narrow,
    pick,
    reshape,
    stack,
    transpose,
    unsqueeze,
)
from pipeline.importer.tensors.reductions import matmul, softmax
from pipeline.importer.tensors.sizes import is_static
from pipeline.importer.tensors.tensor import Tensor
from targets.tir.scalars import any_of, equal

_SPELL_OUT = "Export the model without onnxruntime's attention fusion."


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """Each head of `b` serves a run of the heads of `a`."""
    batch, heads, rows, depth = a.shape
    if is_static([heads, b.shape[1]]) and not heads % b.shape[1]:
        # In this form the planner fuses the attention, and reads each head where it lies.
        runs = expand(unsqueeze(b, 2), (*b.shape[:2], heads // b.shape[1], *b.shape[2:]))
        return matmul(a, checked_reshape(runs, (batch, heads, *b.shape[2:])))
    groups = checked_reshape(a, (batch, b.shape[1], heads // b.shape[1] * rows, depth))
    return reshape(matmul(groups, b), (batch, heads, rows, b.shape[3]))


def _scores(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    scale = scale or 1 / math.sqrt(queries.static(3, "the size of a head"))
    return _grouped_product(queries, transpose(keys, (0, 1, 3, 2))) * scale


def _visible_keys(mask: Tensor, scores: Tensor) -> Tensor:
    """From a mask of 0 and 1, from each item's length, or from the ends and then the starts."""
    builder, (batch, _, _, length) = mask.builder, scores.shape
    if mask.rank in (2, 3):
        return unsqueeze(unsqueeze(mask, 1) if mask.rank == 2 else mask, 1) > 0
    if mask.rank != 1:
        raise Unsupported(f"its mask has {mask.rank} dimensions", _SPELL_OUT)
    count, positions = mask.shape[0], arange(builder, length, mask.dtype)
    builder.require(
        any_of(equal(count, batch), equal(count, 2 * batch)), "its mask does not match the batch"
    )
    ends = along(narrow(mask, 0, 0, batch), 0, 4)
    starts = along(narrow(mask, 0, count - batch, batch), 0, 4)
    has_starts = builder.known(count > batch, "bool")
    return (positions < ends) & (~has_starts | (positions >= starts))


def _attended(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
    mask_filter_value: float,
    unidirectional: int,
) -> Tensor:
    builder, scores = queries.builder, _scores(queries, keys, scale)
    rows, columns = scores.shape[2:]
    scores = scores + bias if bias else scores
    if mask:
        scores = scores + where(
            _visible_keys(mask, scores), 0, builder.known(mask_filter_value, scores.dtype)
        )
    if unidirectional:
        last = unsqueeze(arange(builder, rows), 1) + (columns - rows)
        scores = where(arange(builder, columns) <= last, scores, -math.inf)
    return merge_heads(_grouped_product(softmax(scores, 3), values))


def attend_projected(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    widths: tuple[int, ...],
    heads: int,
    *settings: float,
) -> tuple[Tensor, Tensor | None]:
    """`projected` holds the queries, keys and values side by side. Also gives the new past."""
    widths = widths or (projected.static(2, "the hidden size") // 3,) * 3
    projected.builder.require(
        equal(sum(widths), projected.shape[2]), "its weights are not three projections"
    )
    queries, keys, values = (split_heads(x, heads) for x in chunks(projected, 2, widths))
    if past:
        keys, values = (concat([pick(past, 0, i), x], 2) for i, x in enumerate((keys, values)))
    scale, mask_filter_value, unidirectional = settings
    result = _attended(
        queries, keys, values, mask, bias, scale, mask_filter_value, int(unidirectional)
    )
    return result, stack([keys, values], 0) if widths[1] == widths[2] else None


def _attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor | None]:
    projected = matmul(x, weights) + bias if bias else matmul(x, weights)
    settings = scale, mask_filter_value, unidirectional
    return attend_projected(
        projected, mask, past, attention_bias, qkv_hidden_sizes, num_heads, *settings
    )


def _multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    if query.rank == 5:
        query, key, value = (flatten(pick(query, 3, i), 1, 2) for i in range(3))
    elif key and key.rank == 5:
        key, value = (flatten(pick(key, 3, i), 1, 2) for i in range(2))
    node.builder.require(key is not None and value is not None, "it lacks its keys or values")
    assert key is not None and value is not None
    width = query.shape[2]
    biases = chunks(bias, 0, [width, width, bias.shape[0] - 2 * width]) if bias else [None] * 3
    # Keys and values that have heads already come from a cache, bias included.
    queries, keys, values = (
        x if x.rank == 4 else split_heads(x + own if own else x, num_heads)
        for x, own in zip((query, key, value), biases, strict=True)
    )
    if past_key and past_value:
        keys, values = concat([past_key, keys], 2), concat([past_value, values], 2)
    result = _attended(
        queries, keys, values, mask, attention_bias, scale, mask_filter_value, unidirectional
    )
    return result, keys, values


def _rotary_embedding(
    node: Node,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Tensor:
    heads = x
    if x.rank != 4:
        heads = split_heads(
            x, num_heads or x.static(2, "the hidden size") // (2 * cos.static(1, "the rotary size"))
        )
    if positions.rank < 2:  # One number: where the sequence starts.
        positions = unsqueeze(
            arange(node.builder, heads.shape[2]) + checked_reshape(positions, ()), 0
        )
    result = rotated(heads, positions, cos, sin, interleaved, rotary_embedding_dim)
    return result if x.rank == 4 else merge_heads(result)


OPERATORS = {
    **all_in_float32(
        {
            "Attention": _attention,
            "MultiHeadAttention": _multi_head_attention,
            "RotaryEmbedding": _rotary_embedding,
        }
    ),
    "GroupQueryAttention": group_query_attention,
}
