"""An ONNX graph's inputs and outputs as our own descriptions."""

from dataclasses import dataclass

import onnx

from frontends.graph.guards import guards_of
from frontends.normalize.bfloat16 import is_bfloat16
from pipeline.errors import UnsupportedModelError
from pipeline.runtime.format.signature import TensorSpec

UNKNOWN_SIZE = "?"

_DTYPES = {
    getattr(onnx.TensorProto, name.upper()): name
    for name in (
        "bool",
        "float16",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
    )
} | {
    onnx.TensorProto.BFLOAT16: "float32",
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.DOUBLE: "float64",
}


@dataclass(frozen=True)
class Interface:
    """What a build takes and gives. If it `uses_random`, the random state follows the inputs."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    uses_random: bool
    # As in the manifest.
    updates: tuple[tuple[int, int], ...] = ()


def tensor_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    if tensor.elem_type not in _DTYPES:
        kind = (
            onnx.TensorProto.DataType.Name(tensor.elem_type) if tensor.elem_type else "not a tensor"
        )
        raise UnsupportedModelError(
            f'the type of "{value.name}" is {kind.lower()}.\n'
            "Export the model with tensors of bool, integers or floats as its inputs and outputs."
        )
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or UNKNOWN_SIZE
        for d in tensor.shape.dim
    )
    source_dtype = "bfloat16" if is_bfloat16(value) else None
    return TensorSpec(value.name, _DTYPES[tensor.elem_type], shape, guards_of(value), source_dtype)
