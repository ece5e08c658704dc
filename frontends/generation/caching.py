"""The inputs of a generation graph, and the nodes that write its states and attend to them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from frontends.generation.decoder import ENCODER_MASK, Cached, UnrecognisedError
from frontends.generation.graphs import value_info
from frontends.generation.observing import Observed
from frontends.generation.scores import Scoring

POSITION, SOURCE_LENGTH = "position", "source_length"


@dataclass(frozen=True)
class CacheState:
    """`written` computes it: in each call, or for cross-attention, once from the encoder."""

    declared: onnx.ValueInfoProto
    written: str
    is_cross: bool


class Caching:
    """`context` is the most tokens that a row can hold. A step of the rewrite may lower it."""

    def __init__(self, observed: Observed, context: int) -> None:
        self.observed, self.graph, self.context = observed, observed.graph, context
        self.states: dict[str, CacheState] = {}
        self._readable: dict[str, str] = {}
        graph = self.graph
        self.tokens = graph.add("Shape", "input_ids", start=1)
        self.lengths = graph.add("Add", POSITION, self.tokens)
        self.first_positions = graph.add("Unsqueeze", POSITION, graph.constant([1]))
        self.positions = graph.add("Add", self.first_positions, self.range(self.tokens))

    def range(self, count: str) -> str:
        graph = self.graph
        return graph.add("Range", graph.constant(0), graph.add("Squeeze", count), graph.constant(1))

    def cast(self, name: str, dtype: Any) -> str:
        return self.graph.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def state(self, cached: Cached, new: str) -> CacheState:
        """`new` is [batch, heads, tokens, width]."""
        sample, name = self.observed.arrays[cached.present], f"cache.{cached.name}"
        if sample.ndim != 4:
            raise UnrecognisedError(f'"{cached.present}" is not [batch, heads, tokens, width]')
        if not cached.is_cross:
            new = self.graph.add(
                "TensorScatter", name, new, POSITION, axis=2, named=f"{name}/write"
            )
        length = "source_tokens" if cached.is_cross else "capacity"
        shape = ("batch", sample.shape[1], length, sample.shape[3])
        self.states[name] = CacheState(value_info(name, sample.dtype, shape), new, cached.is_cross)
        return self.states[name]

    def readable(self, cached: Cached, new: str) -> str:
        """The whole state, once `new` is in it."""
        if cached.name not in self._readable:
            state = self.state(cached, new)
            self._readable[cached.name] = state.declared.name if cached.is_cross else state.written
        return self._readable[cached.name]

    def attend(
        self, queries: str, keys: str, values: str, scoring: Scoring, is_cross: bool, named: str
    ) -> str:
        attributes: dict[str, Any] = {"scale": scoring.scale}
        if scoring.softcap:
            attributes["softcap"] = scoring.softcap
        if scoring.window:
            attributes["left_window_size"] = scoring.window - 1
        rest = []
        if not is_cross:
            attributes["is_causal"] = 1
            rest = ["" if scoring.bias is None else self._bias(scoring.bias), "", "", self.lengths]
        elif ENCODER_MASK in self.observed.decoder.inputs:
            rest = ["", "", "", SOURCE_LENGTH]
        return self.graph.add("Attention", queries, keys, values, *rest, named=named, **attributes)

    @functools.cached_property
    def _distances(self) -> str:
        """[batch, tokens, capacity]."""
        graph = self.graph
        first = next(name for name, state in self.states.items() if not state.is_cross)
        capacity = graph.add("Shape", self.states[first].written, start=2, end=3)
        queries = graph.add("Unsqueeze", self.positions, graph.constant([2]))
        return graph.add("Sub", queries, self.range(capacity))

    def _bias(self, table: np.ndarray) -> str:
        graph, observed = self.graph, self.observed
        dtype = observed.arrays[observed.decoder.cache[0].present].dtype
        last = graph.constant(table.shape[1] - 1)
        columns = graph.add("Clip", self._distances, graph.constant(0), last)
        by_head = graph.add("Gather", graph.constant(table, dtype), columns, axis=1)
        return graph.add("Transpose", by_head, perm=[1, 0, 2, 3])
