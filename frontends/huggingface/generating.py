"""Read a source for generation: a model of transformers, or a decoder in ONNX with its files."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from frontends.discovery import choose_frontend, resolve_source
from frontends.frameworks import explained, quietly
from frontends.generation.onnx_decoders import decoder_file, read_onnx_decoder
from frontends.generation.source import DecoderSource, Encoder, Scorer
from frontends.generation.weights import WeightFile
from frontends.graph.storage import StoredModel
from frontends.huggingface.encoder_length import traced_length
from frontends.huggingface.frontend import HuggingFaceFrontend, require_transformers
from frontends.onnx_frontend import OnnxFrontend
from frontends.protocol import ExportRequest, refuse_options
from pipeline.errors import UnsupportedModelError
from pipeline.runtime.format.processing import Processing


def read_decoder(
    source: Any, request: ExportRequest, frontend: str | None, progress: Callable[[str], None]
) -> DecoderSource:
    source, request = (
        resolve_source(source),
        dataclasses.replace(request, folder=request.folder / "export"),
    )
    request.folder.mkdir()
    is_onnx = frontend in (None, "onnx") and _is_onnx_folder(source)
    if is_onnx or isinstance(choose_frontend(source, frontend), OnnxFrontend):
        progress("reading the model")
        return _from_onnx(source, request)
    progress("exporting to ONNX")
    return _from_transformers(source, request)


def _is_onnx_folder(source: Any) -> bool:
    """A folder that also has the model's own weights counts as a model of transformers."""
    if not (isinstance(source, Path) and source.is_dir()):
        return False
    has_weights = any(source.glob("*.safetensors")) or any(source.glob("pytorch_model*.bin"))
    return not has_weights and decoder_file(source) is not None


def _from_onnx(source: Path | onnx.ModelProto, request: ExportRequest) -> DecoderSource:
    from frontends.huggingface.generation_settings import generation_of_folder

    refuse_options(request, "an ONNX model", "model", "model_args")
    if isinstance(source, Path) and source.is_dir():
        source = decoder_file(source) or source
    home = source.parent if isinstance(source, Path) else request.folder
    return read_onnx_decoder(source, request.folder, lambda size: generation_of_folder(home, size))


def _from_transformers(source: Any, request: ExportRequest) -> DecoderSource:
    if not HuggingFaceFrontend().accepts(source):
        raise UnsupportedModelError(
            "only a model of transformers, or a decoder in ONNX, can be built to generate.\n"
            "Give one of those, or leave out --task."
        )
    require_transformers(source)
    with quietly():
        from frontends.huggingface.declared import declared_by, generation_declared_by
        from frontends.huggingface.decoders import trace_decoder, trace_encoder
        from frontends.huggingface.loading import load

        loaded = load(source, request)
    name = type(loaded.model).__name__
    if not loaded.model.can_generate():
        raise UnsupportedModelError(
            f"{name} does not generate tokens.\n"
            "Leave out --task, or name a class that does, with --model transformers:Class."
        )
    processing = generation_declared_by(loaded)
    model, weights = _in_float32(loaded.model), WeightFile(request.folder)
    what, remedy = f"cannot trace {name} with a cache", "Leave out --task to compile it without."
    with quietly(), explained(what, remedy, UnsupportedModelError), _plain(model, is_traced=True):
        example = _encoder_example(model, loaded.repository, processing)
        decoder, encoder = trace_decoder(model, example, weights), None
        if model.config.is_encoder_decoder:
            shape = None if example is None else example.shape[1:]
            encoder = Encoder(trace_encoder(model, example, weights), shape)
            pictures = declared_by(loaded, request, encoder.model.graph).processing.pictures
            processing = dataclasses.replace(processing, pictures=pictures)
    stored = StoredModel(decoder, request.folder)
    if encoder and (generation := processing.generation) and not encoder.shape:
        encode = functools.partial(_encoded, model)
        assert generation.encoder_length
        length = traced_length(stored.with_graph(encoder.model), encode, generation.encoder_length)
        generation = dataclasses.replace(generation, encoder_length=length)
        processing = dataclasses.replace(processing, generation=generation)
    return DecoderSource(stored, encoder, processing, "transformers", lambda s: _scorer(model, s))


def _in_float32(model: Any) -> Any:
    """A copy, unless it is so already and on the CPU."""
    kinds = {(str(each.dtype), each.device.type) for each in model.parameters()}
    return model if kinds == {("torch.float32", "cpu")} else copy.deepcopy(model).float().cpu()


@contextlib.contextmanager
def _plain(model: Any, is_traced: bool = False) -> Iterator[None]:
    """Plain attention has every feature of the model. A loop over experts cannot be traced."""
    from frontends.pytorch.eager.running import evaluating

    wanted = {"_attn_implementation_internal": "eager"}
    if is_traced:
        wanted["_experts_implementation_internal"] = "batched_mm"
    configs = (getattr(module, "config", None) for module in model.modules())
    with contextlib.ExitStack() as stack:
        for config in {id(each): each for each in configs}.values():
            for name in filter(lambda name: hasattr(config, name), wanted):
                stack.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, wanted[name])
        stack.enter_context(evaluating(model))
        yield


def _encoder_example(model: Any, repository: Any, processing: Processing) -> np.ndarray | None:
    """None unless it has an encoder of sounds or pictures."""
    from frontends.huggingface.inputs import usual_inputs

    if not model.config.is_encoder_decoder or (name := model.main_input_name) == "input_ids":
        return None
    if speech := processing.generation and processing.generation.speech:
        frames = speech.window_samples // speech.hop_length
        return np.zeros((2, speech.mel_bins, frames), np.float32)
    shapes, examples = usual_inputs(model, repository)
    if name not in examples or any(isinstance(size, str) for size in shapes[name][1:]):
        raise UnsupportedModelError(
            f'the encoder takes "{name}" of any size, and generation needs text or one size.\n'
            "Leave out --task."
        )
    return examples[name]


@contextlib.contextmanager
def _running(model: Any) -> Iterator[None]:
    from frontends.pytorch.eager.running import left_unchanged

    with quietly(), explained("transformers cannot run the model", "Leave out --task."):
        with _plain(model), left_unchanged(model):
            yield


def _encoded(model: Any, ids: np.ndarray) -> np.ndarray:
    import torch

    with _running(model):
        return model.get_encoder()(torch.from_numpy(ids))[0].numpy()


def _scorer(model: Any, source: Mapping[str, np.ndarray]) -> Scorer:
    """It runs the whole row at once, without a cache."""
    import torch

    arguments: dict[str, Any] = {"use_cache": False}
    for row in source.values():
        with _running(model):
            arguments["encoder_outputs"] = model.get_encoder()(torch.from_numpy(row[None]))
    name = "decoder_input_ids" if source else "input_ids"
    can_choose = "logits_to_keep" in inspect.signature(model.forward).parameters

    def score(tokens: np.ndarray, places: Sequence[int]) -> np.ndarray:
        chosen = {"logits_to_keep": torch.tensor(places)} if can_choose else {}
        with _running(model):
            logits = model(**{name: torch.from_numpy(tokens[None])}, **arguments, **chosen).logits
        return (logits[0] if can_choose else logits[0, [*places]]).numpy()

    return score
