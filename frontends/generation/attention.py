"""Replace each attention of a decoder with one Attention node that reads the cache in place."""

import dataclasses
import math

import numpy as np
import onnx

from frontends.generation.caching import Caching
from frontends.generation.decoder import Cached, UnrecognisedError
from frontends.generation.graphs import Graph, attributes_of
from frontends.generation.observing import BATCH, TOKENS, Observed, Size
from frontends.generation.scores import Scoring, Step, cross_scoring, self_scoring

_KEEP_VALUES = ("Cast", "Dropout", "Identity", "Reshape")
_GROUPED_ATTRIBUTES = {
    "do_rotary", "kv_num_heads", "local_window_size", "num_heads", "rotary_interleaved", "scale",
    "softcap",
}  # fmt: skip
# The values at which its other attributes do nothing.
_IDLE_VALUES, _IDLE_BY_NAME = (0, -1, b"NONE"), {"causal": (1,)}
_GROUPED_INPUTS = 9


def replace_attention(caching: Caching) -> None:
    observed, scorings = caching.observed, dict[tuple[Step, ...], Scoring]()
    for node in observed.graph.nodes(observed.outputs):
        if node.op_type == "GroupQueryAttention":
            _replace_grouped(caching, node)
    # All are read before any is replaced, since each reads the graph above it.
    found = [(n, spelt) for n in observed.products if (spelt := _spelt_out(observed, n))]
    for second, (first, steps) in found:
        keys, key_factor = _cached_behind(observed, first.input[1], is_transposed=True)
        values, value_factor = _cached_behind(observed, second.input[1], is_transposed=False)
        if value_factor != 1 or keys.is_cross != values.is_cross:
            raise UnrecognisedError("its attention changes the cached values")
        if keys.is_cross:
            scoring = cross_scoring(observed, steps)
        elif (scoring := scorings.get(steps)) is None:  # type: ignore[assignment]
            scoring = scorings[steps] = self_scoring(observed, steps, caching.context)
        scoring = dataclasses.replace(scoring, scale=scoring.scale * key_factor)
        _replace_spelt_out(caching, first, second, keys, values, scoring)
    for cached in observed.decoder.cache:
        if f"cache.{cached.name}" not in caching.states:
            raise UnrecognisedError(f'no plain attention reads "{cached.present}"')


def _spelt_out(
    observed: Observed, second: onnx.NodeProto
) -> tuple[onnx.NodeProto, tuple[Step, ...]] | None:
    """For a matmul that reads a softmax: the matmul of the scores, and the steps after it."""
    graph = observed.graph
    node = graph.producer(second.input[0])
    while node is not None and (node.op_type in _KEEP_VALUES or _clears_nan(graph, node)):
        node = graph.producer(node.input[2 if node.op_type == "Where" else 0])
    if node is None or node.op_type != "Softmax":
        return None
    rank, steps = len(observed.sample_shape(node.output[0])), []
    if attributes_of(node).get("axis", -1) % rank != rank - 1:
        return None
    node = graph.producer(node.input[0])
    while node is not None and node.op_type != "MatMul":
        scores = [name for name in node.input if name in observed.activations]
        if len(scores) != 1:
            break
        if node.op_type not in _KEEP_VALUES:
            steps.append(Step(node.op_type, tuple(None if n in scores else n for n in node.input)))
        node = graph.producer(scores[0])
    if node is None or node.op_type != "MatMul" or node.input[1] not in observed.arrays:
        raise UnrecognisedError("its attention's scores are more than a product and a mask")
    return node, tuple(reversed(steps))


def _clears_nan(graph: Graph, node: onnx.NodeProto) -> bool:
    """PyTorch's export does so for rows that are wholly masked."""
    condition = graph.producer(node.input[0]) if node.op_type == "Where" else None
    return condition is not None and condition.op_type == "IsNaN"


def _cached_behind(observed: Observed, name: str, is_transposed: bool) -> tuple[Cached, float]:
    """The cached tensor of which this operand is a multiple, with its heads repeated in turn."""
    operand = observed.arrays[name].astype(np.float64)
    operand = operand.swapaxes(-1, -2) if is_transposed else operand
    precision = 8 * np.finfo(observed.arrays[name].dtype).eps
    for cached in observed.decoder.cache:
        array = observed.arrays[cached.present].astype(np.float64)
        if array.ndim == 4 and array.shape[2:] == operand.shape[-2:] and array.any():
            if operand.size % array.size:
                continue
            repeated = np.repeat(array, operand.size // array.size, axis=1).ravel()
            factor = repeated @ operand.ravel() / (repeated @ repeated)
            if np.abs(operand.ravel() - factor * repeated).max() < precision * abs(operand).max():
                return cached, 1.0 if abs(factor - 1) < precision else float(factor)
    raise UnrecognisedError("its attention does not read the cache as it is stored")


def _new_part(graph: Graph, cached: Cached) -> str:
    if cached.past is None:
        return cached.present
    node = graph.producer(cached.present)
    while node is not None and node.op_type == "Cast":  # The tracer keeps those that do nothing.
        node = graph.producer(node.input[0])
    if node is None or node.op_type != "Concat" or node.input[:-1] != [cached.past]:
        raise UnrecognisedError(f'"{cached.present}" is not its past with new tokens after it')
    return node.input[1]


def _replace_spelt_out(
    caching: Caching,
    first: onnx.NodeProto,
    second: onnx.NodeProto,
    keys: Cached,
    values: Cached,
    scoring: Scoring,
) -> None:
    observed, graph, queries = caching.observed, caching.graph, first.input[0]
    shape, result_shape = observed.shape(queries), observed.shape(second.output[0])
    if not shape or not result_shape or shape[-2] != TOKENS or shape[0].axes != BATCH.axes:
        raise UnrecognisedError("its queries are not [batch, heads, tokens, width]")
    is_plain = len(shape) == 4 and shape[0] == BATCH
    if not is_plain:
        heads = Size(math.prod(size.factor for size in shape[:-2]))
        queries = graph.add("Reshape", queries, observed.shape_tensor((BATCH, heads, *shape[-2:])))
    whole = [caching.readable(each, _new_part(graph, each)) for each in (keys, values)]
    result = caching.attend(queries, whole[0], whole[1], scoring, keys.is_cross, second.name)
    if not is_plain:
        result = graph.add("Reshape", result, observed.shape_tensor(result_shape))
    graph.define(second.output[0], result)


def _replace_grouped(caching: Caching, node: onnx.NodeProto) -> None:
    """onnxruntime's GroupQueryAttention, which also rotates and caches its keys."""
    observed, graph, options = caching.observed, caching.graph, attributes_of(node)
    extra = [
        n
        for n, value in options.items()
        if n not in _GROUPED_ATTRIBUTES and value not in _IDLE_BY_NAME.get(n, _IDLE_VALUES)
    ]
    if extra := [*extra, *filter(None, node.input[_GROUPED_INPUTS:])]:
        raise UnrecognisedError(f'its GroupQueryAttention has "{extra[0]}"')
    by_present = {each.present: each for each in observed.decoder.cache}
    if len(cache := [by_present[name] for name in node.output[1:3] if name in by_present]) != 2:
        raise UnrecognisedError("its GroupQueryAttention does not write the cache")
    width = observed.arrays[cache[0].present].shape[3]
    counts = options["num_heads"], options["kv_num_heads"], options["kv_num_heads"]
    parts = list(node.input[:3])
    if not parts[1]:
        ends = np.cumsum([0, *counts]) * width
        bounds = ([[ends[i]], [ends[i + 1]], [2]] for i in range(3))
        parts = [graph.add("Slice", parts[0], *map(graph.constant, each)) for each in bounds]
    for index, count in enumerate(counts):
        split = graph.add("Reshape", parts[index], graph.constant([0, 0, count, width]))
        parts[index] = graph.add("Transpose", split, perm=[0, 2, 1, 3])
    if options.get("do_rotary"):
        tables, sizes = node.input[7:9], observed.samples[0]
        rows, pairs = observed.evaluate(tables[:1], [observed.feeds(sizes)])[0][tables[0]].shape
        caching.context = min(caching.context, rows)
        rotation = {
            "interleaved": options.get("rotary_interleaved", 0),
            "rotary_embedding_dim": 2 * pairs,
        }
        for index in (0, 1):
            inputs = parts[index], *tables, caching.positions
            parts[index] = graph.add("RotaryEmbedding", *inputs, **rotation)
    window = options.get("local_window_size", -1)
    scale = options.get("scale") or width**-0.5
    scoring = Scoring(scale, options.get("softcap", 0.0), window if window > 0 else None)
    keys, values = map(caching.readable, cache, parts[1:])
    result = caching.attend(parts[0], keys, values, scoring, False, node.name)
    result = graph.add("Transpose", result, perm=[0, 2, 1, 3])
    merged = graph.constant([0, 0, counts[0] * width])
    graph.define(node.output[0], graph.add("Reshape", result, merged))
