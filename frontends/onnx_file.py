"""Read an ONNX file, and say what is wrong with one that cannot be read."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from pipeline.errors import ModelError, UnsupportedModelError

_FRAMEWORK_SUFFIXES = (".pt", ".pt2", ".pth", ".safetensors", ".keras", ".h5", ".tflite")
_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer.\nFetch the model with `git lfs pull`.",
    b"<!doctype html": "is an HTML page, not a model.\nDownload the raw file instead.",
    b"<html": "is an HTML page, not a model.\nDownload the raw file instead.",
}


def read_onnx(path: Path) -> onnx.ModelProto:
    """The model, with any external data loaded into it."""
    if path.is_dir() or path.suffix.lower() in _FRAMEWORK_SUFFIXES:
        raise UnsupportedModelError(
            f"{path} is not an ONNX file.\nExport the model to ONNX, and compile that."
        )
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from error
    if not content:
        raise ModelError(f"{path} is empty.\nDownload or export it again.")
    for start, complaint in _LOOKALIKES.items():
        if content[:256].lstrip().lower().startswith(start):
            raise ModelError(f"{path} {complaint}")
    try:
        model = onnx.ModelProto.FromString(content)
        if not model.graph.output:
            raise DecodeError("it holds no graph")
    except DecodeError as error:
        raise ModelError(
            f"{path} is truncated, or is not an ONNX model.\nDownload or export it again."
        ) from error
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"cannot read the external data of {path}: {error}\n"
            "Its data files must be whole, and in the model's own folder."
        ) from error
    return model
