"""Run a decoder at three small sizes, and learn each tensor's shape as a formula of those.

With the formulas in place of its Shape nodes, the graph falls into two parts. Activations depend
on the tokens. Everything else depends on sizes and positions alone, and is cheap to evaluate at
any length.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from frontends.frameworks import explained
from frontends.generation.decoder import ENCODED, Decoder, Sizes, UnrecognisedError
from frontends.generation.graphs import Graph, attributes_of
from pipeline.errors import UnsupportedModelError

# onnxruntime's GroupQueryAttention takes several rows of several tokens only without a past.
_SAMPLES = (Sizes(3, 5, 0, 11), Sizes(1, 3, 4, 13), Sizes(2, 1, 10, 7))
_AXES = ("batch", "tokens", "total", "past", "source")
_PRODUCTS = [names for count in range(4) for names in itertools.combinations(_AXES, count)]
_NO_TENSORS = ("SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SplitToSequence")


class Size(NamedTuple):
    """A number times a product of the sizes of a call."""

    factor: int
    axes: tuple[str, ...] = ()


BATCH, TOKENS, SOURCE, ONE = (
    Size(1, ("batch",)),
    Size(1, ("tokens",)),
    Size(1, ("source",)),
    Size(1),
)


class Observed:
    """`arrays` has the cache and the operands of matmuls at the first sample, which has no past."""

    def __init__(self, graph: Graph, decoder: Decoder) -> None:
        self.graph, self.decoder = graph, decoder
        self.samples = [s if decoder.has_past else s._replace(past=0) for s in _SAMPLES]
        self.outputs = [decoder.logits, *(each.present for each in decoder.cache)]
        self.size_names = {axis: graph.new_name(f"sizes/{axis}") for axis in _AXES}
        wanted = [*self.outputs, *decoder.decisions]
        nodes = graph.nodes(wanted)
        tensors = [n for node in nodes if node.op_type not in _NO_TENSORS for n in node.output if n]
        shapes = {name: graph.add("Shape", name) for name in (*decoder.inputs, *tensors)}
        varying = graph.dependents(self._sources(), wanted)
        self.products = [n for n in nodes if n.op_type == "MatMul" and varying >= {*n.input}]
        watched = [*self.outputs[1:], *(node.input[1] for node in self.products)]
        what, remedy = "onnxruntime cannot run the decoder on a few tokens", "Leave out --task."
        calls = [*map(self._feeds, self.samples)]
        with explained(what, remedy, UnsupportedModelError):
            runs = graph.run_each([*shapes.values(), *watched], calls)
        self.arrays = {name: runs[0][name] for name in watched}
        self._shapes = {n: tuple((*run[s].tolist(),) for run in runs) for n, s in shapes.items()}
        self._formulas: dict[tuple[int, ...], Size | None] = {}
        self._replace_shapes(nodes, varying)
        self.activations = graph.dependents(self._sources(), wanted)

    def _sources(self) -> list[str]:
        return ["input_ids", ENCODED, *(each.past for each in self.decoder.cache if each.past)]

    def _feeds(self, sizes: Sizes) -> dict[str, np.ndarray]:
        decoder, rng = self.decoder, np.random.default_rng(0)
        feeds = {"input_ids": rng.integers(3, 12, (sizes.batch, sizes.tokens))}
        for past in filter(None, (each.past for each in decoder.cache)):
            feeds[past] = np.zeros(decoder.cache_shape(past, sizes.batch, sizes.past), np.int64)
        feeds = {name: array.astype(decoder.dtype(name)) for name, array in feeds.items()}
        if ENCODED in decoder.inputs:
            shape = sizes.batch, sizes.source, decoder.shape(ENCODED)[-1]
            feeds[ENCODED] = rng.standard_normal(shape).astype(decoder.dtype(ENCODED))
        return feeds | decoder.positional_feeds(sizes)

    def shape(self, name: str) -> tuple[Size, ...] | None:
        """None for a weight, and if no formula fits."""
        seen = self._shapes.get(name, ())
        if len({*map(len, seen)}) != 1:
            return None
        sizes = [self._formula(values) for values in zip(*seen, strict=True)]
        return None if None in sizes else tuple(filter(None, sizes))

    def shape_at(self, name: str, sizes: Sizes) -> tuple[int, ...] | None:
        if (shape := self.shape(name)) is None:
            return None
        return tuple(s.factor * math.prod(getattr(sizes, a) for a in s.axes) for s in shape)

    def spans_the_past(self, name: str) -> bool:
        return any(a in ("past", "total") for size in self.shape(name) or () for a in size.axes)

    def sample_shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name][0]

    def _formula(self, values: tuple[int, ...]) -> Size | None:
        if values not in self._formulas:
            self._formulas[values] = None
            for axes in _PRODUCTS:
                units = [math.prod(getattr(sample, a) for a in axes) for sample in self.samples]
                factor = values[-1] // max(units[-1], 1)
                if tuple(factor * unit for unit in units) == values:
                    self._formulas[values] = Size(factor, axes)
                    break
        return self._formulas[values]

    def shape_tensor(self, shape: Iterable[Size]) -> str:
        graph, parts = self.graph, []
        for size in shape:
            names = [self.size_names[axis] for axis in size.axes]
            part, *others = (
                names if names and size.factor == 1 else [graph.constant([size.factor]), *names]
            )
            for other in others:
                part = graph.add("Mul", part, other)
            parts.append(part)
        return graph.add("Concat", *parts, axis=0) if parts else graph.constant([])

    def _replace_shapes(self, nodes: Sequence[onnx.NodeProto], varying: set[str]) -> None:
        """A size that depends on the tokens' values, as in a mixture of experts, stays."""
        for node in nodes:
            is_read = node.op_type == "Shape" and node.input[0] in varying
            if is_read and (shape := self.shape(node.input[0])) is not None:
                bounds = attributes_of(node)
                part = shape[bounds.get("start") : bounds.get("end")]
                self.graph.define(node.output[0], self.shape_tensor(part))

    def feeds(self, sizes: Sizes) -> dict[str, np.ndarray]:
        """All that the tensors which are not activations read."""
        named = {name: np.array([getattr(sizes, a)]) for a, name in self.size_names.items()}
        return named | self.decoder.positional_feeds(sizes)

    def evaluate(
        self, names: Sequence[str], calls: Sequence[Mapping[str, np.ndarray]]
    ) -> list[dict[str, np.ndarray]]:
        try:
            return self.graph.run_each(names, calls)
        except (UnrecognisedError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's errors have no common base.
            raise UnrecognisedError(f"its positions cannot be computed ({error})") from error
