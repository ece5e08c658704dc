"""Read a decoder in ONNX, and its encoder, as optimum and onnxruntime-genai write them."""

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from frontends.generation.decoder import ENCODED, Decoder, Sizes
from frontends.generation.graphs import Graph, attributes_of, plain_session
from frontends.generation.source import DecoderSource, Encoder, Scorer
from frontends.graph.naming import listed
from frontends.graph.storage import DATA_FILE, StoredModel, external_tensors
from frontends.loading import load_source, reference_graph
from pipeline.errors import ModelError, UnsupportedModelError
from pipeline.runtime.format.processing import Processing

# In order of preference. A merged decoder holds both of the last two.
_DECODERS = ("model", "decoder_model_merged", "decoder_model", "decoder_with_past_model")
_BRANCH = "use_cache_branch"


def decoder_file(folder: Path) -> Path | None:
    """Hub repositories keep their graphs in a folder `onnx`."""
    names = [f"{name}.onnx" for name in _DECODERS]
    if isinstance(named := _genai_settings(folder).get("filename"), str):
        names.insert(0, named)
    for place in (folder, folder / "onnx"):
        files = sorted(place.glob("*.onnx"))
        if found := [place / name for name in names if place / name in files]:
            return found[0]
        if len(files) > 1:
            raise ModelError(
                f"{place} has several graphs: {listed((file.name for file in files), 4)}.\n"
                "Name the decoder's file."
            )
        if files:
            return files[0]
    return None


def _genai_settings(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"])
    return {}


def read_onnx_decoder(
    source: Path | onnx.ModelProto, folder: Path, declared: Callable[[int], Processing]
) -> DecoderSource:
    """`declared` gives the settings that lie beside it, for a size of the vocabulary."""
    stored = load_source(source, folder)
    stored = _one_branch(stored.with_graph(reference_graph(stored.model, {})))
    if any(".encoder." in value.name for value in stored.model.graph.input):
        raise UnsupportedModelError(
            "this decoder takes the keys of its cross-attention from another graph.\n"
            "Name the folder, or its decoder_model.onnx."
        )
    decoder = Decoder.of(stored.model.graph)
    _keep_whole_caches(stored.model.graph)
    # onnxruntime-genai's graphs leave the width of the cache to its settings.
    if width := isinstance(source, Path) and _genai_settings(source.parent).get("head_size"):
        for past in filter(None, (each.past for each in decoder.cache)):
            last = decoder.inputs[past].type.tensor_type.shape.dim[-1]
            last.dim_value = last.dim_value or width
    logits = next(value for value in stored.model.graph.output if value.name == decoder.logits)
    sizes = [dimension.dim_value for dimension in logits.type.tensor_type.shape.dim]
    processing = declared(sizes[-1] if sizes and sizes[-1] else np.iinfo(np.int32).max)
    encoder = _encoder(source, folder, processing) if ENCODED in decoder.inputs else None
    original = _Original(stored, decoder, encoder)
    return DecoderSource(stored, encoder, processing, "onnxruntime", original.scorer)


def _keep_whole_caches(graph: onnx.GraphProto) -> None:
    """A GroupQueryAttention that holds only its window gives the same, but needs a fixed buffer."""
    for node in graph.node:
        for attribute in [a for a in node.attribute if a.name == "sliding_window_cache"]:
            node.attribute.remove(attribute)


def _one_branch(stored: StoredModel) -> StoredModel:
    """Of a merged decoder. Only the branch without a past shows cross-attention's keys."""
    source = stored.model.graph
    branches = [node for node in source.node if node.op_type == "If" and _BRANCH in node.input]
    if not branches:
        return stored
    has_encoder = any(value.name == ENCODED for value in source.input)
    branch = attributes_of(branches[0])["else_branch" if has_encoder else "then_branch"]
    model = copy.deepcopy(stored.model)
    model.graph.node.remove(branches[0])
    model.graph.node.extend(branch.node)
    model.graph.initializer.extend(branch.initializer)
    for inner, outer in zip(branch.output, branches[0].output, strict=True):
        if inner.name != outer:
            model.graph.node.append(helper.make_node("Identity", [inner.name], [outer]))
    graph = Graph(stored.with_graph(model))
    read = {name for node in graph.nodes(v.name for v in source.output) for name in node.input}
    inputs = [value for value in source.input if value.name in read]
    return stored.with_graph(graph.model(inputs, source.output))


def _encoder(source: Path | onnx.ModelProto, folder: Path, processing: Processing) -> Encoder:
    """Its file has the suffix of the decoder's, as in encoder_model_fp16.onnx."""
    path = None
    if isinstance(source, Path):
        suffix = source.name.partition("_model")[2].removeprefix("_merged") or ".onnx"
        path = source.with_name(f"encoder_model{suffix}")
    if path is None or not path.is_file():
        raise ModelError(
            f"the decoder needs its encoder, {path or 'encoder_model.onnx'}.\n"
            "Keep both files in one folder, and name that."
        )
    model = reference_graph(load_source(path, folder / "encoder").model, {})
    for entry in (entry for tensor in external_tensors(model) for entry in tensor.external_data):
        entry.value = f"encoder/{DATA_FILE}" if entry.key == "location" else entry.value
    main, speech = model.graph.input[0], processing.generation and processing.generation.speech
    if main.name == "input_ids":
        return Encoder(model)
    if speech:
        return Encoder(model, (speech.mel_bins, speech.window_samples // speech.hop_length))
    shape = tuple(dimension.dim_value for dimension in main.type.tensor_type.shape.dim[1:])
    if not all(shape):
        raise UnsupportedModelError(
            f'the encoder does not say what size "{main.name}" has.\n'
            "Put its config.json beside it, or compile the transformers model that it came from."
        )
    return Encoder(model, shape)


class _Original:
    def __init__(self, stored: StoredModel, decoder: Decoder, encoder: Encoder | None) -> None:
        self._stored, self._decoder, self._encoder = stored, decoder, encoder

    @functools.cached_property
    def _sessions(self) -> list[Any]:
        models = [self._stored.model, *([self._encoder.model] if self._encoder else [])]
        return [plain_session(self._stored.with_graph(model), packs=True) for model in models]

    def scorer(self, source: Mapping[str, np.ndarray]) -> Scorer:
        decoder, session, fixed = self._decoder, self._sessions[0], {}
        for past in filter(None, (each.past for each in decoder.cache)):
            fixed[past] = np.zeros(decoder.cache_shape(past, 1, 0), decoder.dtype(past))
        if source:
            (row,), encoder = source.values(), self._sessions[1]
            names = [value.name for value in encoder.get_inputs()]
            feeds = dict(zip(names, (row[None], np.ones_like(row)[None]), strict=False))
            fixed[ENCODED] = encoder.run(None, feeds)[0]

        def logits(tokens: np.ndarray) -> np.ndarray:
            sizes = Sizes(1, len(tokens), 0, fixed[ENCODED].shape[1] if source else 1)
            ids = {"input_ids": tokens[None].astype(decoder.dtype("input_ids"))}
            feeds = ids | fixed | decoder.positional_feeds(sizes)
            return session.run([decoder.logits], feeds)[0][0].astype(np.float32)

        def score(tokens: np.ndarray, places: Sequence[int]) -> np.ndarray:
            if len(found := logits(tokens)) == len(tokens):
                return found[[*places]]
            return np.stack([logits(tokens[: place + 1])[-1] for place in places])

        return score
