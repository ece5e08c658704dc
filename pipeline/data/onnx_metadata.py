"""What an ONNX model says about itself. Its preprocessing and labels travel in its metadata too.

So they outlast `export` and `rebuild`, and reach a build on another machine.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import onnx

from pipeline.data.label_files import parse_literal, read_class_names
from pipeline.errors import ModelError, UsageError
from pipeline.runtime.format.manifest import ModelMetadata
from pipeline.runtime.format.processing import (
    Labels,
    Normalization,
    PictureSteps,
    Processing,
    Resize,
)

# Entries with this prefix are notes from our own frontends, not the model's.
_OWN_PREFIX = "tvm_pipeline."
_PROCESSING, _TOKENIZER = f"{_OWN_PREFIX}processing", f"{_OWN_PREFIX}tokenizer"
_LETTERBOX_GREY = 114
# The values of Image.NominalPixelRange, from ONNX's MetadataProps.md.
_PIXEL_RANGES = {
    "nominalrange_0_255": Normalization(scale=1),
    "normalized_0_1": Normalization(mean=(0.0,)),
    "normalized_1_1": Normalization(mean=(0.5,), std=(0.5,)),
    "nominalrange_16_235": Normalization(scale=219 / 255, mean=(-16.0,)),
}


def read_metadata(model: onnx.ModelProto) -> ModelMetadata:
    entries = _entries(model)
    return ModelMetadata(
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        graph_name=model.graph.name,
        graph_description=model.graph.doc_string,
        domain=model.domain,
        description=model.doc_string,
        version=model.model_version if model.HasField("model_version") else None,
        custom_metadata_map={k: v for k, v in entries.items() if not k.startswith(_OWN_PREFIX)},
    )


def read_processing(model: onnx.ModelProto) -> Processing:
    """From our own entries, or else from those of ONNX's standard and of Ultralytics."""
    entries = _entries(model)
    if _PROCESSING not in entries:
        entries = {key.lower(): value for key, value in entries.items()}
        return Processing(_picture_steps(entries), labels=_labels(entries, model.graph))
    try:
        return Processing.from_json(json.loads(entries[_PROCESSING]), entries.get(_TOKENIZER))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(
            f"the model's metadata entry {_PROCESSING} is damaged ({error}).\nExport it again."
        ) from error


def write_processing(model: onnx.ModelProto, processing: Processing) -> None:
    """A model that says the same already is left as it is."""
    if processing == read_processing(model):
        return
    for entry in [each for each in model.metadata_props if each.key in (_PROCESSING, _TOKENIZER)]:
        model.metadata_props.remove(entry)
    model.metadata_props.add(key=_PROCESSING, value=json.dumps(processing.to_json()))
    if processing.tokenizer:
        model.metadata_props.add(key=_TOKENIZER, value=processing.tokenizer)


def _picture_steps(entries: Mapping[str, str]) -> PictureSteps:
    pixel_format, pixel_range, gamma = (
        entries.get(f"image.{key}", "").lower()
        for key in ("bitmappixelformat", "nominalpixelrange", "colorspacegamma")
    )
    unreproduced = ["Image.ColorSpaceGamma is Linear"] if gamma == "linear" else []
    if pixel_range and pixel_range not in _PIXEL_RANGES:
        unreproduced.append(f"Image.NominalPixelRange is {pixel_range}")
    resize, crop = _ultralytics_geometry(entries)
    return PictureSteps(
        resize=resize,
        crop=crop,
        rounding="nearest" if crop else "down",
        fill=(_LETTERBOX_GREY,) if resize and resize.rule == "fit" else (),
        bgr=pixel_format.startswith("bgr"),
        normalization=_PIXEL_RANGES.get("normalized_0_1" if crop else pixel_range, Normalization()),
        unreproduced=tuple(unreproduced),
    )


def _ultralytics_geometry(
    entries: Mapping[str, str],
) -> tuple[Resize, tuple[int, int]] | tuple[None, None]:
    """Its classifiers crop the centre. Its other models get a letterbox, but for RT-DETR."""
    match parse_literal(entries.get("imgsz", "")), entries.get("task"):
        case [int(height), int(width)], str(task) if height > 0 and width > 0:
            if task == "classify" and height == width:
                return Resize("shortest_edge", height, width, "bilinear"), (height, width)
            is_detr = "rtdetr" in entries.get("description", "").lower().replace("-", "")
            rule: Any = "stretch" if task == "classify" or is_detr else "fit"
            return Resize(rule, height, width, "bilinear"), (height, width)
    return None, None


def _labels(entries: Mapping[str, str], graph: onnx.GraphProto) -> Labels | None:
    if (names := parse_literal(entries.get("names", ""))) is None:
        return None
    with contextlib.suppress(UsageError):  # Another producer may mean something else by the key.
        output = graph.output[0].name if entries.get("task") == "classify" else None
        return Labels(read_class_names(names).for_count(None) or (), output)
    return None


def _entries(model: onnx.ModelProto) -> dict[str, str]:
    return {_text(entry.key): _text(entry.value) for entry in model.metadata_props}


def _text(value: str | bytes) -> str:
    """Protocol Buffers returns bytes for a string that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
