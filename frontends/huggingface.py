"""A Hugging Face model: a folder, an id on the hub, or a live one. It knows its usual inputs."""

import contextlib
import dataclasses
import inspect
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frontends.files import check_readable
from frontends.frameworks import explained, is_instance, quietly, require
from frontends.naming import listed
from frontends.protocol import Exported, ExportRequest, refuse_options
from pipeline.errors import ModelError

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_FILE_SUFFIXES = re.compile(
    r"\.(onnx|ort|pt2?|pth|bin|ckpt|pkl|tar|safetensors|keras|h5|hdf5|pb|pbtxt|tflite|tvmp|py|json)$",
    re.IGNORECASE,
)


class HuggingFaceFrontend:
    def accepts(self, source: Any) -> bool:
        if isinstance(source, str):
            # A mistyped path must not become a request to the hub.
            found = _HUB_ID.fullmatch(source)
            return bool(found and not Path(found[1]).exists() and not _FILE_SUFFIXES.search(source))
        if isinstance(source, Path):
            with contextlib.suppress(OSError, ValueError, TypeError):
                return "model_type" in json.loads((source / "config.json").read_bytes())
        return is_instance(source, "transformers.modeling_utils", "PreTrainedModel")

    def export(self, source: Any, request: ExportRequest) -> Exported:
        refuse_options(request, "a Hugging Face model", "signature")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # Otherwise, loading an old checkpoint asks a service on the hub to convert it.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        is_id = isinstance(source, str)
        require("huggingface", f"{source} is no file, and a hub model" if is_id else "this model")
        with quietly():
            from frontends.pytorch.modules import export_module

            model = _load(source, request) if isinstance(source, str | Path) else source
            if not request.input_shapes and request.example_inputs is None:
                request = dataclasses.replace(request, input_shapes=_usual_inputs(model))
            return export_module(model, request)


def _load(source: str | Path, request: ExportRequest) -> Any:
    import torch
    import transformers

    from frontends.building import model_code

    if isinstance(source, Path):
        for weights in (*source.glob("*.safetensors"), *source.glob("pytorch_model*.bin")):
            check_readable(weights)
    what = (
        f"cannot load {source}"
        if isinstance(source, Path)
        else f"{source} is no file, and cannot be fetched from the hub"
    )
    remedy = "Check the name. If the model needs code of its own, load it yourself and pass that."
    options = {"trust_remote_code": False, **(request.model_args or {})}
    with model_code(request.model) as (_, kind), explained(what, remedy), _without_progress_bars():
        if kind is None:
            config = transformers.AutoConfig.from_pretrained(str(source), **options)
            name = (config.architectures or ["AutoModel"])[0]
            kind = getattr(transformers, name, transformers.AutoModel)
        # Plain attention exports to plain operators, and the CPU has no arithmetic for bfloat16.
        defaults = {"dtype": torch.float32, "attn_implementation": "eager"}
        model, report = kind.from_pretrained(
            str(source), output_loading_info=True, **defaults | options
        )
    # transformers fills these at random, and only logs it.
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith(_UNREAD)):
        raise ModelError(
            f"{source} lacks weights that {type(model).__name__} needs: {listed(missing, 4)}.\n"
            "Name the class that was trained, with --model transformers:Class."
        )
    return model


# Weights that only training reads, and that many checkpoints leave out.
_UNREAD = ("masked_spec_embed", "num_batches_tracked")


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    were_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()


def _usual_inputs(model: Any) -> dict[str, tuple[int | str, ...]]:
    """What its tokenizer or processor would make."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    shapes: dict[str, tuple[int | str, ...]] = {}
    if model.main_input_name == "input_ids":
        names = ["input_ids", "attention_mask"]
        names += ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        shapes = {name: ("batch", "sequence") for name in names if name in takes}
    if model.main_input_name == "pixel_values" or hasattr(config, "vision_config"):
        vision = getattr(config, "vision_config", getattr(config, "encoder", config))
        side = getattr(vision, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        batch = "images" if shapes else "batch"
        shapes["pixel_values"] = (batch, getattr(vision, "num_channels", 3), *sides)
    elif model.main_input_name == "input_values":
        shapes["input_values"] = ("batch", 16000)
    elif model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        shapes["input_features"] = ("batch", config.num_mel_bins, 2 * config.max_source_positions)
    if shapes and config.is_encoder_decoder and "decoder_input_ids" in takes:
        shapes["decoder_input_ids"] = ("batch", "decoder_sequence")
    return shapes
