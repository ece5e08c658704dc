"""A decoder as optimum and onnxruntime-genai write it: which input and output plays which role."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from frontends.graph.naming import listed
from pipeline.errors import UnsupportedModelError

ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
# The values of these inputs follow from the sizes of a call.
POSITIONAL_INPUTS = ("attention_mask", "position_ids", "cache_position", ENCODER_MASK)
# Outputs with this prefix are the conditions on which a traced model's Python code decided.
DECISION = "decision."

_PRESENT = re.compile(r"present(_key_values)?(?=[._])")
_PAST = re.compile(r"past(_key_values)?(?=[._])")


class UnrecognisedError(Exception):
    """The graph does something that a cache written in place cannot follow. The text says what."""


class Sizes(NamedTuple):
    """Those of one call. `source` is the length of the encoder's result."""

    batch: int
    tokens: int
    past: int
    source: int = 1

    @property
    def total(self) -> int:
        return self.past + self.tokens


@dataclass(frozen=True)
class Cached:
    """One layer's keys, or its values. A decoder that starts afresh at each call has no `past`."""

    present: str
    past: str | None

    @property
    def name(self) -> str:
        return _PRESENT.sub("", self.present)[1:]

    @property
    def is_cross(self) -> bool:
        return "encoder" in self.name


@dataclass(frozen=True)
class Decoder:
    inputs: Mapping[str, onnx.ValueInfoProto]
    logits: str
    cache: tuple[Cached, ...]
    decisions: tuple[str, ...]

    @staticmethod
    def of(graph: onnx.GraphProto) -> "Decoder":
        weights = {tensor.name for tensor in graph.initializer}
        inputs = {value.name: value for value in graph.input if value.name not in weights}
        outputs = [value.name for value in graph.output]
        pasts = {_PAST.sub("", name): name for name in inputs if _PAST.match(name)}
        cache = [Cached(n, pasts.get(_PRESENT.sub("", n))) for n in outputs if _PRESENT.match(n)]
        if "input_ids" not in inputs or "logits" not in outputs or not cache:
            raise UnsupportedModelError(
                f"the graph is no decoder with a cache: it takes {listed(inputs, 4)}, and gives "
                f"{listed(outputs, 4)}.\nGeneration needs input_ids, logits, and past_key_values "
                "with their present values. Export it with its cache, or leave out --task."
            )
        known = {"input_ids", ENCODED, *POSITIONAL_INPUTS, *(each.past for each in cache)}
        if unknown := [name for name in inputs if name not in known]:
            raise UnsupportedModelError(
                f"the decoder takes {listed(unknown, 4)}, which generation cannot supply.\n"
                "Compile the transformers model that it came from, or leave out --task."
            )
        return Decoder(inputs, "logits", tuple(cache), decisions_of(graph))

    @property
    def has_past(self) -> bool:
        return any(each.past for each in self.cache)

    @property
    def length_axes(self) -> tuple[str, ...]:
        """The `Sizes` that grow with the sequence."""
        return ("past", "total") if self.has_past else ("tokens",)

    def dtype(self, name: str) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.inputs[name].type.tensor_type.elem_type)

    def shape(self, name: str) -> list[int]:
        """With 0 for a dynamic size."""
        return [dimension.dim_value for dimension in self.inputs[name].type.tensor_type.shape.dim]

    def cache_shape(self, past: str, batch: int, length: int) -> tuple[int, ...]:
        shape = self.shape(past)
        if len(shape) != 4 or not (shape[1] and shape[3]):
            raise UnsupportedModelError(
                f'"{past}" is not [batch, heads, tokens, width] with fixed heads and width.\n'
                "Keep its genai_config.json beside it, or compile the model that it came from."
            )
        return batch, shape[1], length, shape[3]

    def positional_feeds(self, sizes: Sizes) -> dict[str, np.ndarray]:
        """For rows of equal length, without padding."""
        positions = np.arange(sizes.past, sizes.total)
        feeds = {
            "attention_mask": np.ones((sizes.batch, sizes.total)),
            "position_ids": np.tile(positions, (sizes.batch, 1)),
            "cache_position": positions,
            ENCODER_MASK: np.ones((sizes.batch, sizes.source)),
        }
        return {n: array.astype(self.dtype(n)) for n, array in feeds.items() if n in self.inputs}


def decisions_of(graph: onnx.GraphProto) -> tuple[str, ...]:
    return tuple(value.name for value in graph.output if value.name.startswith(DECISION))


def cache_names(layers: int, cross_layers: int) -> tuple[list[str], list[str]]:
    """The inputs and the outputs of a cache, with cross-attention's outputs last."""
    kinds = ("key", "value")
    own = [f"{layer}.{kind}" for layer in range(layers) for kind in kinds]
    cross = [f"{layer}.encoder.{kind}" for layer in range(cross_layers) for kind in kinds]
    return [f"past_key_values.{n}" for n in own], [f"present.{n}" for n in (*own, *cross)]
