"""From a decoder that appends to its cache, and its encoder if it has one, to generation graphs.

`decode` takes `input_ids` [batch, tokens] and `position` [batch], the tokens that each row has in
its cache already, and gives the `logits` of each row's last token. `encode` writes the keys and
values of cross-attention. A text encoder takes `input_ids`, padded on the right, and `length`.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import compose

from frontends.generation.attention import replace_attention
from frontends.generation.caching import POSITION, SOURCE_LENGTH, Caching
from frontends.generation.decoder import ENCODED, ENCODER_MASK, Decoder, UnrecognisedError
from frontends.generation.graphs import Graph, merge_repeats, value_info
from frontends.generation.last_token import TO_THE_END, last_logits
from frontends.generation.observing import Observed
from frontends.generation.positions.context import limit_context
from frontends.generation.positions.rows import replace_positions
from frontends.generation.source import Encoder
from frontends.graph.naming import rename_values
from frontends.graph.storage import StoredModel
from frontends.normalize.opset import convert_opset
from pipeline.errors import UnsupportedModelError

# The first in which Attention has a window.
OPSET = 25
NEW = "new."
# A decoder without a past shows its masks only in full, and their size is the length squared.
_LONGEST_WITHOUT_PAST = 2048
_ENCODER = "encoder/"


@dataclass(frozen=True)
class GenerationGraphs:
    """A state is read as an input of its name, and written as an output of `NEW` and its name.

    `copies_cache` is the reason why each call has to copy the cache, if it has to.
    """

    decode: onnx.ModelProto
    encode: onnx.ModelProto | None
    states: tuple[str, ...]
    context: int
    copies_cache: str | None = None


def generation_graphs(
    stored: StoredModel, encoder: Encoder | None, context: int
) -> GenerationGraphs:
    model = convert_opset(stored.model, OPSET)
    decoder = Decoder.of(model.graph)
    if (ENCODED in decoder.inputs) != (encoder is not None):
        raise UnsupportedModelError(
            "the decoder and its encoder must be compiled together.\nName their folder."
        )
    graph = Graph(stored.with_graph(model))
    model = graph.model([*decoder.inputs.values()], model.graph.output)
    merge_repeats(model.graph)
    context = context if decoder.has_past else min(context, _LONGEST_WITHOUT_PAST)

    def start() -> Caching:
        caching = Caching(Observed(Graph(stored.with_graph(model)), decoder), context)
        limit_context(caching)
        return caching

    try:
        return _in_place(start(), encoder)
    except UnrecognisedError as error:
        is_grouped = any(node.op_type == "GroupQueryAttention" for node in model.graph.node)
        if encoder or is_grouped or not decoder.has_past or "attention_mask" not in decoder.inputs:
            raise _refusal(error) from error
        reason = str(error)
    try:
        return _padded(start(), reason)
    except UnrecognisedError as error:
        raise _refusal(error) from error


def _refusal(error: UnrecognisedError) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the model cannot be built to generate, because {error}.\nLeave out --task."
    )


def _in_place(caching: Caching, encoder: Encoder | None) -> GenerationGraphs:
    observed, graph = caching.observed, caching.graph
    replace_attention(caching)
    written = [state.written for state in caching.states.values()]
    replace_positions(caching, [observed.decoder.logits, *written])
    encode, source = _encode(caching, encoder) if encoder else (None, 1)
    cross = [name for name, state in caching.states.items() if state.is_cross]
    for name in cross:
        if isinstance(source, int):
            caching.states[name].declared.type.tensor_type.shape.dim[2].dim_value = source
    sources = graph.add("Shape", cross[0], start=2, end=3) if cross else graph.constant([1])
    _define_inputs(caching, "input_ids", caching.tokens, graph.constant([0]), sources)
    decode = _decode(caching)
    states = [*caching.states, *([SOURCE_LENGTH] if _has_source_length(caching) else [])]
    return GenerationGraphs(decode, encode, tuple(states), caching.context)


def _has_source_length(caching: Caching) -> bool:
    return ENCODER_MASK in caching.observed.decoder.inputs


def _define_inputs(caching: Caching, rows: str, tokens: str, past: str, source: str) -> None:
    """The decoder's own inputs, for a batch with the rows of `rows` and no padding."""
    observed, graph, decoder = caching.observed, caching.graph, caching.observed.decoder
    batch, total = graph.add("Shape", rows, end=1), graph.add("Add", past, tokens)
    sizes = {"batch": batch, "tokens": tokens, "past": past, "total": total, "source": source}
    for axis, name in observed.size_names.items():
        graph.define(name, sizes[axis])

    def ones(length: str) -> str:
        return graph.add("Expand", graph.constant(1), graph.add("Concat", batch, length, axis=0))

    inputs = {
        "attention_mask": ones(total),
        "position_ids": caching.positions,
        "cache_position": graph.add("Add", past, caching.range(tokens)),
        ENCODER_MASK: ones(source),
    }
    for name in inputs.keys() & decoder.inputs.keys():
        graph.define(name, caching.cast(inputs[name], decoder.dtype(name)))


def _decode(caching: Caching) -> onnx.ModelProto:
    observed, graph = caching.observed, caching.graph
    own = {name: state for name, state in caching.states.items() if not state.is_cross}
    logits = last_logits(observed, [state.written for state in own.values()])
    vocabulary = observed.sample_shape(observed.decoder.logits)[-1]
    # The source's own logits have this name, and the result must not be defined by itself.
    result = graph.add("Cast", logits, to=onnx.TensorProto.FLOAT)
    inputs = [
        value_info("input_ids", np.int64, ("batch", "tokens")),
        value_info(POSITION, np.int64, ("batch",)),
        *(state.declared for state in caching.states.values()),
        *([value_info(SOURCE_LENGTH, np.int64, ("batch",))] if _has_source_length(caching) else []),
    ]
    outputs = [value_info(result, np.float32, ("batch", vocabulary))]
    outputs += [_output(caching, state.declared, state.written) for state in own.values()]
    model = graph.model(inputs, outputs)
    rename_values(model.graph, {"logits": "logits/all", result: "logits"})
    merge_repeats(model.graph)
    return model


def _output(caching: Caching, declared: onnx.ValueInfoProto, value: str) -> onnx.ValueInfoProto:
    caching.graph.define(NEW + declared.name, value)
    return onnx.ValueInfoProto(name=NEW + declared.name, type=declared.type)


def _encode(caching: Caching, encoder: Encoder) -> tuple[onnx.ModelProto, int | None]:
    """The graph, and the length of the encoder's result if that is fixed."""
    graph = caching.graph
    model = compose.add_prefix(
        convert_opset(encoder.model, OPSET), _ENCODER, rename_functions=False
    )
    graph.include(model)
    main, result = model.graph.input[0], model.graph.output[0].name
    dtype = onnx.helper.tensor_dtype_to_np_dtype(main.type.tensor_type.elem_type)
    inputs = [value_info(main.name, dtype, ("batch", *(encoder.shape or ["source_tokens"])))]
    fixed, lengths = None, "length"
    if encoder.shape:
        sample = np.zeros((1, *encoder.shape), dtype)
        fixed = graph.run([result], {main.name: sample})[result].shape[1]
        rows = graph.add("Shape", main.name, end=1)
        lengths = graph.add("Expand", graph.constant(fixed), rows)
    else:
        inputs.append(value_info(lengths, np.int64, ("batch",)))
        columns = caching.range(graph.add("Shape", main.name, start=1))
        is_real = graph.add("Less", columns, graph.add("Unsqueeze", lengths, graph.constant([1])))
        graph.define(f"{_ENCODER}attention_mask", caching.cast(is_real, np.int64))
    graph.define(ENCODED, result)
    source = graph.add("Shape", result, start=1, end=2)
    _define_inputs(caching, main.name, graph.constant([1]), graph.constant([0]), source)
    outputs = []
    for state in (state for state in caching.states.values() if state.is_cross):
        outputs.append(_output(caching, state.declared, state.written))
        if fixed:
            outputs[-1].type.tensor_type.shape.dim[2].dim_value = fixed
    if _has_source_length(caching):
        outputs.append(_output(caching, value_info(SOURCE_LENGTH, np.int64, ("batch",)), lengths))
    encode = graph.model(inputs, outputs)
    rename_values(encode.graph, {main.name: main.name.removeprefix(_ENCODER)})
    merge_repeats(encode.graph)
    return encode, fixed


def _padded(caching: Caching, reason: str) -> GenerationGraphs:
    """For any attention: the decoder gets a copy of its cache, with the rows padded on the left."""
    observed, graph, decoder = caching.observed, caching.graph, caching.observed.decoder
    replace_positions(caching, observed.outputs, keeps_past=True)
    # One masked token stands in for an empty past.
    past = graph.add("Max", graph.add("ReduceMax", POSITION), graph.constant([1]))
    shifts = graph.add("Sub", caching.first_positions, past)
    columns = graph.add("Max", graph.add("Add", shifts, caching.range(past)), graph.constant(0))
    indices = graph.add("Unsqueeze", columns, graph.constant([1, 3]))
    for cached in decoder.cache:
        assert cached.past
        bounds = graph.add("Neg", caching.tokens), graph.constant([TO_THE_END]), graph.constant([2])
        state = caching.state(cached, graph.add("Slice", cached.present, *bounds))
        each = graph.add("Expand", indices, graph.constant(decoder.cache_shape(cached.past, 1, 1)))
        rows = graph.add("GatherElements", state.declared.name, each, axis=2)
        graph.define(cached.past, caching.cast(rows, decoder.dtype(cached.past)))
    _define_inputs(caching, "input_ids", caching.tokens, past, graph.constant([1]))
    places = graph.add("Add", shifts, caching.range(observed.size_names["total"]))
    is_real = graph.add("GreaterOrEqual", places, graph.constant(0))
    graph.define("attention_mask", caching.cast(is_real, decoder.dtype("attention_mask")))
    return GenerationGraphs(_decode(caching), None, tuple(caching.states), caching.context, reason)
