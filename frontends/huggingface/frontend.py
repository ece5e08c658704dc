"""Export a Hugging Face model as its page describes it: its head, its inputs and their limits."""

import contextlib
import dataclasses
import json
import os
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from frontends.frameworks import is_instance, quietly, require
from frontends.graph.guards import read_guards, write_guards
from frontends.graph.ignored_inputs import write_ignored_inputs
from frontends.protocol import Exported, ExportRequest, refuse_options

if TYPE_CHECKING:
    from frontends.huggingface.loading import Loaded

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_FILE_SUFFIXES = re.compile(
    r"\.(onnx|ort|pt2?|pth|bin|ckpt|pkl|tar|safetensors|keras|h5|hdf5|pb|pbtxt|tflite|tvmp|py|json)$",
    re.IGNORECASE,
)
# In the config.json of transformers, and in that of timm.
_CONFIG_KEYS = ("model_type", "pretrained_cfg")


class HuggingFaceFrontend:
    def accepts(self, source: Any) -> bool:
        if isinstance(source, str):
            # A mistyped path must not become a request to the hub.
            found = _HUB_ID.fullmatch(source)
            return bool(found and not Path(found[1]).exists() and not _FILE_SUFFIXES.search(source))
        if isinstance(source, Path):
            with contextlib.suppress(OSError, ValueError, TypeError):
                config = json.loads((source / "config.json").read_bytes())
                return any(key in config for key in _CONFIG_KEYS)
            return (source / "modules.json").is_file()
        return is_instance(source, "transformers.modeling_utils", "PreTrainedModel")

    def export(self, source: Any, request: ExportRequest) -> Exported:
        refuse_options(request, "a Hugging Face model", "signature")
        require_transformers(source)
        with quietly():
            from frontends.huggingface.inputs import usual_inputs
            from frontends.huggingface.loading import load
            from frontends.pytorch.modules import export_module

            loaded = load(source, request)
            if not request.input_shapes and request.example_inputs is None:
                shapes, examples = usual_inputs(loaded.model, loaded.repository)
                request = dataclasses.replace(
                    request, input_shapes=shapes, example_inputs=examples or None
                )
            exported = export_module(loaded.model, request)
        if loaded.warning:
            warnings.warn(loaded.warning, stacklevel=2)
        return _annotated(exported, loaded, request)


def require_transformers(source: Any) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Otherwise, loading an old checkpoint asks a service on the hub to convert it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    is_id = isinstance(source, str)
    require("huggingface", f"{source} is no file, and a hub model" if is_id else "this model")


def _annotated(exported: Exported, loaded: "Loaded", request: ExportRequest) -> Exported:
    """With its inputs' limits, the names that a call may pass in vain, and its preprocessing."""
    from frontends.huggingface.declared import declared_by
    from frontends.huggingface.inputs import unused_inputs
    from frontends.huggingface.positions import position_limits

    path = exported.model
    assert isinstance(path, Path) and exported.run
    model = onnx.load(path, load_external_data=False)
    with quietly():
        limits = position_limits(model.graph, exported.run, loaded.model.config)
        exported = dataclasses.replace(exported, declared=declared_by(loaded, request, model.graph))
    others = [g for g in read_guards(model.graph) if g.text not in map(str, limits)]
    write_guards(model.graph, [*limits, *others])
    write_ignored_inputs(model, unused_inputs(loaded.model))
    path.write_bytes(model.SerializeToString())
    if (other := exported.alternative) is None:
        return exported
    return dataclasses.replace(exported, alternative=lambda: _annotated(other(), loaded, request))
