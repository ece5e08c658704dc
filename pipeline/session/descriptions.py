"""A model's inputs, outputs, metadata and types, as onnxruntime describes them."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.runtime.format.manifest import ModelMetadata
from pipeline.runtime.format.signature import TensorSpec
from pipeline.session.left_out import left_out

__all__ = ["ModelMetadata", "NodeArg"]

# The numbers of ONNX's TensorProto.DataType.
ELEMENT_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7,
    "bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13,
}  # fmt: skip
_DTYPES = {number: name for name, number in ELEMENT_TYPES.items()}
_TYPE_NAMES = {"float32": "float", "float64": "double"}
# What the compiler calls an axis that the model leaves without a name.
_UNNAMED_AXIS = re.compile(r"\?|input\d+_axis\d+(_\d+)?")
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` is such as `tensor(float)`, and an unnamed axis is None."""

    name: str
    type: str
    shape: list[int | str | None]


def node_arg(spec: TensorSpec) -> NodeArg:
    shape = [None if _UNNAMED_AXIS.fullmatch(str(size)) else size for size in spec.shape]
    return NodeArg(spec.name, type_name(spec.dtype), shape)


def model_metadata(kept: ModelMetadata) -> ModelMetadata:
    version = _NO_VERSION if kept.version is None else kept.version
    return dataclasses.replace(
        kept, version=version, custom_metadata_map=dict(kept.custom_metadata_map)
    )


def type_name(dtype: str) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype, dtype)})"


def numpy_type(element_type: Any) -> np.dtype:
    """`element_type` is a type of numpy's, or the number of one of ONNX's."""
    is_number = isinstance(element_type, int)
    name = _DTYPES.get(element_type) if is_number else np.dtype(element_type).name
    if name not in ELEMENT_TYPES:
        raise left_out(f"element type {element_type}", f"Use one of {', '.join(ELEMENT_TYPES)}.")
    return np.dtype(name)
