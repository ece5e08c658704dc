"""Other libraries' tensors, to and from a model through DLPack."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime.devices import Executor
from pipeline.runtime.signature import TensorSpec, as_input, check_shapes

_CUDA = 2
# DLPack's name for CUDA's default stream, on which the kernels run.
_DEFAULT_STREAM = 1
# What producers and consumers of DLPack raise for a tensor that they cannot exchange.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


def _is_torch(value: Any) -> bool:
    # Whoever has a torch tensor has imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_gpu(value: Any) -> bool:
    if _is_torch(value):
        return bool(value.is_cuda)
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA


def _plain(value: Any) -> Any:
    """DLPack carries neither a gradient nor torch's lazy negation."""
    return value.detach().resolve_neg() if _is_torch(value) else value


def _unusable(name: str, error: Exception) -> InputError:
    return InputError(
        f'input "{name}" cannot be read through DLPack: {error}\n'
        "Pass a dense tensor of the model's type."
    )


def as_array(name: str, value: Any) -> Any:
    """A view of a tensor in the host's memory. Anything else is left for numpy to convert."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    try:
        return np.from_dlpack(_plain(value))
    except _REFUSALS as error:
        raise _unusable(name, error) from error


def gpu_inputs(specs: Sequence[TensorSpec], values: Sequence[Any], executor: Executor) -> list[Any]:
    """Checked against the model: TVM's views of the tensors on its GPU, and arrays for the rest."""
    inputs = [
        _on_gpu(spec, value, executor)
        if is_on_gpu(value)
        else as_input(spec, as_array(spec.name, value))
        for spec, value in zip(specs, values, strict=True)
    ]
    check_shapes(specs, [tuple(each.shape) for each in inputs])
    return inputs


def _on_gpu(spec: TensorSpec, value: Any, executor: Executor) -> Any:
    import tvm_ffi

    index = value.__dlpack_device__()[1]
    if index != getattr(executor, "gpu_index", None):
        raise InputError(
            f'input "{spec.name}" is on cuda:{index}, but the model runs on {executor.device}.\n'
            "Move it there, or to the CPU."
        )
    try:
        compact = _plain(value).contiguous() if _is_torch(value) else value
        # Naming the stream makes it wait for whatever is still writing the tensor.
        capsule = compact.__dlpack__(stream=_DEFAULT_STREAM)
        tensor = tvm_ffi.from_dlpack(capsule, require_contiguous=True)
    except _REFUSALS as error:
        raise _unusable(spec.name, error) from error
    if str(tensor.dtype) != spec.dtype:
        raise InputError(
            f'input "{spec.name}" has dtype {tensor.dtype}, but the model takes {spec.dtype}.\n'
            "Convert it: tensors on a GPU are used as they are."
        )
    return tensor


def like(inputs: Sequence[Any], results: list[Any]) -> list[Any]:
    """The results as torch tensors, in the same memory, if any input is one."""
    if not any(map(_is_torch, inputs)):
        return results
    torch = sys.modules["torch"]
    return [
        torch.from_numpy(result) if isinstance(result, np.ndarray) else torch.from_dlpack(result)
        for result in results
    ]
