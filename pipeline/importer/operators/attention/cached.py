"""Attention over the filled part of a cache. `targets/graph/caches.py` has the contract."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from pipeline.importer.tensors.elementwise import cast, where
from pipeline.importer.tensors.kernels import call_kernel, empty
from pipeline.importer.tensors.layout import (
    aligned,
    broadcast_index,
    described,
    replaced,
    reshape,
    transpose,
    with_shape,
)
from pipeline.importer.tensors.sizes import MAX_INT32, Shape, Size
from pipeline.importer.tensors.tensor import Tensor
from targets.graph.caches import CachedAttention, as_attribute
from targets.tir.arithmetic import at_least, c_math
from targets.tir.loops import loop
from targets.tir.procedures import Array, parallel, procedure_function, snapshot, variable
from targets.tir.scalars import (
    Scalar,
    all_of,
    any_of,
    as_expression,
    clamp,
    equal,
    is_symbolic,
    larger,
    select,
)


@dataclass(frozen=True)
class Cache:
    """`lengths` counts each row's filled keys. `offsets` has the position of its first query."""

    keys: Tensor
    values: Tensor
    lengths: Tensor
    offsets: Tensor


def window_limit(size: int) -> int | None:
    """None for a negative size, and for one that no sequence reaches."""
    return size if 0 <= size < MAX_INT32 else None


def attend(
    queries: Tensor,
    cache: Cache,
    rule: CachedAttention,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The queries and the result are [batch, head, position, feature].

    The mask is of bools, or of numbers to add. All floats are of 32 or 64 bits.
    """
    builder, (batch, heads, count, depth) = queries.builder, queries.shape
    _, key_heads, capacity, _ = cache.keys.shape
    builder.require(
        all_of(key_heads > 0, equal(heads % larger(key_heads, 1), 0)),
        "its heads are no multiple of its keys' heads",
    )
    shape = batch, count, heads, cache.values.shape[-1]
    inputs = [
        queries,
        with_shape(cache.keys, (batch, key_heads, capacity, depth), "the keys"),
        with_shape(cache.values, (batch, key_heads, capacity, shape[-1]), "the values"),
        with_shape(cache.lengths, [batch], "the list of lengths"),
        with_shape(cache.offsets, [batch], "the list of lengths"),
    ]
    if any(not is_symbolic(size) and size == 0 for size in shape):
        return empty(builder, queries.dtype, (batch, heads, count, shape[-1]))
    if mask is not None:
        inputs.append(_bias(mask, (batch, heads, count), capacity, queries.dtype))
    if sinks is not None:
        inputs.append(with_shape(sinks, [heads], "the list of sinks"))
    rule = dataclasses.replace(rule, has_bias=mask is not None, has_sinks=sinks is not None)
    function = _function(rule, inputs, shape).with_attr(as_attribute(rule))
    (result,) = call_kernel(builder, "attention", function, inputs, [(queries.dtype, shape)])
    return transpose(result, (0, 2, 1, 3))


def _bias(mask: Tensor, rows: Shape, capacity: Size, dtype: str) -> Tensor:
    builder = mask.builder
    complaint = f"its mask is {described(mask.shape)}, for scores of {described((*rows, capacity))}"
    builder.require(0 < mask.rank <= 4, complaint)
    mask = reshape(mask, (*[1] * (4 - mask.rank), *mask.shape))
    pairs = zip(mask.shape, rows, strict=False)
    fits = (any_of(equal(own, 1), equal(own, size)) for own, size in pairs)
    builder.require(all_of(*fits, mask.shape[3] <= capacity), complaint)
    if mask.dtype == "bool":
        mask = where(mask, 0, builder.known(-math.inf, dtype))
    return aligned([cast(mask, dtype)], (*rows, mask.shape[3]))[0]


def _function(rule: CachedAttention, inputs: list[Tensor], shape: Shape) -> tirx.PrimFunc:
    """The definition, which runs where the planner has no kernel for it."""
    dtype = inputs[0].dtype
    specs = [*((x.shape, x.dtype) for x in inputs), (shape, dtype)]
    buffers = [tirx.decl_buffer([*map(as_expression, sizes)], kind) for sizes, kind in specs]
    queries, keys, values, lengths, offsets, *others, result = map(Array, buffers)
    (batch, count, heads, width), (_, key_heads, capacity, depth) = shape, inputs[1].shape
    bias_shape = inputs[5].shape if rule.has_bias else None

    def number(value: float) -> Scalar:
        return as_expression(value, dtype)

    def attend_one(row: Scalar, query: Scalar, head: Scalar) -> None:
        key_head, position = head * key_heads // larger(heads, 1), offsets[row] + query
        end = clamp(lengths[row], 0, bias_shape[3] if bias_shape else capacity)
        end = snapshot(end if rule.after is None else clamp(position + rule.after + 1, 0, end))
        first = 0 if rule.before is None else snapshot(clamp(position - rule.before, 0, end))

        def score(key: Scalar) -> Scalar:
            logit = variable(number(0))
            with loop(depth) as i:
                logit.set(logit.get() + queries[row, head, query, i] * keys[row, key_head, key, i])
            value = logit.get() * number(rule.scale / (rule.softcap or 1))
            value = c_math("tanh", value) * number(rule.softcap) if rule.softcap else value
            if bias_shape:
                whole = replaced((batch, heads, count, 0), 3, bias_shape[3])
                value += others[0][broadcast_index((row, head, query, key), bias_shape, whole)]
            return snapshot(value)

        sink = others[-1][head] if rule.has_sinks else number(-math.inf)
        largest = variable(sink)
        with loop(end - first) as step:
            largest.set(at_least(largest.get(), score(first + step)))
        shift = snapshot(select(largest.get() > number(-math.inf), largest.get(), 0))
        total = variable(c_math("exp", sink - shift))
        with loop(width) as i:
            result[row, query, head, i] = 0
        with loop(end - first) as step:
            weight = snapshot(c_math("exp", score(first + step) - shift))
            total.set(total.get() + weight)
            with loop(width) as i:
                result[row, query, head, i] += weight * values[row, key_head, first + step, i]
        with loop(width) as i:  # Any total but 0 is at least 1.
            result[row, query, head, i] /= at_least(total.get(), number(1))

    def statements() -> list[Any]:
        with parallel(batch, count, heads) as index:
            attend_one(*index)
        return buffers

    return procedure_function(statements)
