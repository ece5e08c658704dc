"""Trace a model's decoder and encoder, with the inputs and outputs that optimum gives them.

The tracer takes seconds where `torch.export` takes minutes. It never sees a copy of the weights:
they go from the model straight to a file.
"""

import inspect
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper

from frontends.generation.decoder import DECISION, ENCODED, ENCODER_MASK, cache_names
from frontends.generation.weights import WeightFile
from frontends.pytorch.eager.running import left_unchanged
from frontends.pytorch.eager.watching import Watch, callers, is_check
from frontends.pytorch.exporters import NEWEST_TRACED_OPSET
from frontends.pytorch.operators.library_operators import symbolics
from pipeline.errors import UnsupportedModelError

Tensors = Mapping[str, torch.Tensor]

# No size is 1, where a model may take a short cut.
_BATCH, _PAST, _TOKENS, _SOURCE = 2, 5, 3, 7
# The tracer may write the number that PyTorch has for it, which is another type's in ONNX.
_BFLOAT16 = (TensorProto.BFLOAT16, TensorProto.COMPLEX128)


def trace_encoder(model: Any, example: np.ndarray | None, weights: WeightFile) -> onnx.ModelProto:
    """`example` is a batch of its main input. None means token ids, which come with a mask."""
    encoder, name = model.get_encoder(), model.main_input_name
    if example is None:
        inputs = {name: _ids(model, _SOURCE), "attention_mask": _ones(_SOURCE)}
        axes = {each: {0: "batch", 1: "source_tokens"} for each in inputs}
    else:
        inputs, axes = {name: torch.from_numpy(example)}, {name: {0: "batch"}}

    def encode(given: Tensors) -> list[torch.Tensor]:
        return [encoder(**given)[0]]

    # Only a line's first decision is kept, since a later one would take the layers before it.
    return _traced(model, encode, inputs, axes, [ENCODED], weights, once_a_line=True)


def trace_decoder(model: Any, example: np.ndarray | None, weights: WeightFile) -> onnx.ModelProto:
    """The keys and values of cross-attention are outputs, computed from the encoder's result."""
    if any(getattr(transformers.DynamicCache(config=model.config), "is_linear", ())):
        raise _without_keys(model)
    inputs = {"input_ids": _ids(model, _PAST), **_encoded(model, example)}
    cache = _new_cache(model)
    with left_unchanged(model):
        _decode(model, inputs, cache)
    own, cross = _layers(model, cache)
    inputs |= {"input_ids": _ids(model, _TOKENS), "attention_mask": _ones(_PAST + _TOKENS)}
    if _argument(model, "position_ids"):
        inputs["position_ids"] = torch.arange(_PAST, _PAST + _TOKENS).repeat(_BATCH, 1)
    pasts, presents = cache_names(len(own), len(cross))
    inputs |= dict(zip(pasts, _keys_and_values(own), strict=True))
    axes = {name: {0: "batch", 1: "tokens"} for name in inputs}
    axes |= {name: {0: "batch", 2: "past"} for name in pasts}
    axes |= {name: {0: "batch", 1: "source_tokens"} for name in (ENCODED, ENCODER_MASK)}
    axes["attention_mask"] = {0: "batch", 1: "total"}

    def decode(given: Tensors) -> list[torch.Tensor]:
        cache = _new_cache(model)
        own = getattr(cache, "self_attention_cache", cache)
        for index, names in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            keys, values = (given[name] for name in names)
            own.update(keys, values, index)
            own.layers[index].keys, own.layers[index].values = keys, values
        logits = _decode(model, given, cache)
        return [logits, *(x for layers in _layers(model, cache) for x in _keys_and_values(layers))]

    axes = {name: axes[name] for name in inputs}
    return _traced(model, decode, inputs, axes, ["logits", *presents], weights)


def _ids(model: Any, tokens: int) -> torch.Tensor:
    count = model.get_output_embeddings().weight.shape[0]
    return torch.arange(3, 3 + _BATCH * tokens).reshape(_BATCH, tokens) % count


def _ones(tokens: int) -> torch.Tensor:
    return torch.ones(_BATCH, tokens, dtype=torch.int64)


def _encoded(model: Any, example: np.ndarray | None) -> dict[str, torch.Tensor]:
    if not model.config.is_encoder_decoder:
        return {}
    source = _ids(model, _SOURCE) if example is None else torch.from_numpy(example[:1])
    with left_unchanged(model):
        encoded = model.get_encoder()(source)[0].expand(_BATCH, -1, -1).contiguous()
    return {ENCODED: encoded} | ({ENCODER_MASK: _ones(_SOURCE)} if example is None else {})


def _new_cache(model: Any) -> Any:
    """Without the config, so that no layer drops what has left its window."""
    if model.config.is_encoder_decoder:
        return transformers.EncoderDecoderCache(
            transformers.DynamicCache(), transformers.DynamicCache()
        )
    return transformers.DynamicCache()


def _argument(model: Any, name: str) -> str | None:
    """What `forward` calls this input of the decoder. None if it does not take it."""
    name = f"decoder_{name}" if model.config.is_encoder_decoder else name
    return name if name in inspect.signature(model.forward).parameters else None


def _decode(model: Any, given: Tensors, cache: Any) -> torch.Tensor:
    arguments: dict[str, Any] = {
        argument: given[name]
        for name in ("input_ids", "attention_mask", "position_ids")
        if name in given and (argument := _argument(model, name))
    }
    if ENCODED in given:
        encoded = transformers.modeling_outputs.BaseModelOutput(given[ENCODED])
        arguments["encoder_outputs"] = encoded
    if ENCODER_MASK in given:
        arguments["attention_mask"] = given[ENCODER_MASK]
    takes = inspect.signature(model.forward).parameters
    arguments["cache" if "cache" in takes else "past_key_values"] = cache
    return model(**arguments, use_cache=True, return_dict=True).logits


def _layers(model: Any, cache: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Those of self-attention, and those of cross-attention."""
    own = getattr(cache, "self_attention_cache", cache).layers
    cross = cache.cross_attention_cache.layers if model.config.is_encoder_decoder else []
    if not own or any(layer.keys is None or layer.keys.ndim != 4 for layer in (*own, *cross)):
        raise _without_keys(model)
    return own, cross


def _without_keys(model: Any) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(model).__name__} has layers whose state is not keys and values, such as recurrent "
        "ones.\nLeave out --task to compile it without a cache."
    )


def _keys_and_values(layers: Sequence[Any]) -> list[torch.Tensor]:
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


class _Decisions(Watch):
    """Also keeps each condition on sizes and positions that reaches Python, with its line."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__(inputs)
        self.conditions: list[tuple[tuple[str, int], torch.Tensor]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        is_decision = name == "__bool__" or (name == "item" and args[0].dtype == torch.bool)
        if is_decision and not self.is_derived(args[0]):
            frame = next(callers())
            if not is_check(*(line := (frame.f_code.co_filename, frame.f_lineno))):
                self.conditions.append((line, args[0].reshape(()).bool()))
        return super().__torch_function__(function, types, args, kwargs)


class _Call(torch.nn.Module):
    """It gives the function's results, and then the conditions that it decided on."""

    def __init__(self, model: Any, function: Any, names: Sequence[str], once_a_line: bool) -> None:
        super().__init__()
        self.model, self.function, self.names, self.training = model, function, names, False
        self.once_a_line, self.reads = once_a_line, list[str]()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The first input has the data. The others are positions, or get mixed with it at once.
        with _Decisions(inputs[:1]) as watch:
            self.reads = watch.reads
            results = self.function(dict(zip(self.names, inputs, strict=True)))
        kept = dict(reversed(watch.conditions)).items() if self.once_a_line else watch.conditions
        return *results, *(condition for _, condition in kept)


def _traced(
    model: Any,
    function: Any,
    inputs: Tensors,
    axes: Mapping[str, Mapping[int, str]],
    outputs: Sequence[str],
    weights: WeightFile,
    once_a_line: bool = False,
) -> onnx.ModelProto:
    call, file = _Call(model, function, [*inputs], once_a_line), io.BytesIO()
    with left_unchanged(model), symbolics((), NEWEST_TRACED_OPSET):
        torch.onnx.export(
            call,
            tuple(inputs.values()),
            file,
            dynamo=False,
            input_names=[*inputs],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=NEWEST_TRACED_OPSET,
            export_params=False,
            do_constant_folding=False,
        )
    if call.reads:
        raise UnsupportedModelError(
            f"{type(model).__name__} cannot be traced, because its Python code is data-dependent.\n"
            f"It reads a tensor's values at {call.reads[0]}\nLeave out --task."
        )
    graph = onnx.load_from_string(file.getvalue())
    for index, value in enumerate(graph.graph.output[len(outputs) :]):
        graph.graph.node.append(helper.make_node("Identity", [value.name], [f"{DECISION}{index}"]))
        value.name = f"{DECISION}{index}"
    if any(
        a.name == "to" and a.i in _BFLOAT16 for node in graph.graph.node for a in node.attribute
    ):
        raise UnsupportedModelError(
            f"{type(model).__name__} computes a part in bfloat16 even as a float32 model, which "
            "cannot be traced with a cache.\nLeave out --task."
        )
    parameters = call.state_dict()
    arrays = {v.name: parameters[v.name].numpy() for v in graph.graph.input if v.name not in inputs}
    for node in graph.graph.node:
        node.name = node.name.removeprefix("/model")
    weights.attach(graph, arrays)
    return graph
