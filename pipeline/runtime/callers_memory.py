"""The parts of a call that use its caller's memory: the arrays of `out`, and tensors on a GPU."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime import tensors
from pipeline.runtime.format.manifest import Manifest
from pipeline.runtime.format.signature import TensorSpec, format_shape, quoted
from pipeline.runtime.state.store import StoredCalls


def checked_destinations(outputs: Sequence[TensorSpec], out: Mapping[str, Any]) -> list[Any]:
    """The entry of `out` for each output, or None."""
    dtypes = {spec.name: spec.dtype for spec in outputs}
    if not isinstance(out, Mapping):
        raise InputError(
            f"out must be a dict from name to array, not a {type(out).__name__}.\n"
            f"The model's outputs are {quoted([*dtypes])}."
        )
    for name, array in out.items():
        if name not in dtypes:
            raise InputError(
                f'the model has no output "{name}".\nIts outputs are {quoted([*dtypes])}.'
            )
        if tensors.is_on_gpu(array):
            continue
        is_array = isinstance(array, np.ndarray) and array.dtype == dtypes[name]
        if not (is_array and array.flags.c_contiguous and array.flags.writeable):
            raise InputError(
                f'out["{name}"] cannot take the output.\n'
                f"Pass a writable, C-contiguous numpy array of {dtypes[name]}, "
                "or a tensor on the model's GPU."
            )
    return [out.get(spec.name) for spec in outputs]


def in_destinations(
    outputs: Sequence[TensorSpec], results: Sequence[Any], destinations: Sequence[Any]
) -> dict[str, Any]:
    """The results by name. One that was not computed in its destination is copied there."""
    named = {}
    for spec, result, given in zip(outputs, results, destinations, strict=True):
        if given is not None and result is not given:
            _check_takes(spec, given, result)
            given[...] = result
        named[spec.name] = result if given is None else given
    return named


def meets_gpu(manifest: Manifest, inputs: object, destinations: Sequence[Any]) -> bool:
    """For a CPU, numpy is left to fetch inputs from a GPU, as it can JAX's and TensorFlow's."""
    values = [*destinations]
    if isinstance(inputs, Mapping) and manifest.target.kind == "cuda":
        values += inputs.values()
    return any(map(tensors.is_on_gpu, values))


def run_on_gpu(
    manifest: Manifest,
    executor: Any,
    values: Sequence[Any],
    given: Sequence[Any],
    random_state: Callable[[], np.ndarray],
    stay: bool,
) -> list[Any]:
    """`given` are the destinations. The other results `stay` on the GPU, or become arrays."""
    for spec, value in zip(manifest.inputs, values, strict=True):
        tensors.check_device(f'input "{spec.name}"', value, executor)
    for spec, value in zip(manifest.outputs, given, strict=True):
        tensors.check_device(f'out["{spec.name}"]', value, executor)
    from pipeline.runtime.cuda.borrowing import GpuCall  # It loads TVM, as binding has done.

    call = GpuCall(executor, [*values, *given])
    inputs, out = call.inputs(manifest.inputs, values), call.destinations(manifest.outputs, given)
    results = call.run(inputs + ([random_state()] if manifest.uses_random else []), out, stay)
    for spec, own, view, result in zip(manifest.outputs, given, out, results, strict=True):
        if view is not None and result is not own:
            _check_takes(spec, view, result)
    return results


def torch_calls_for(manifest: Manifest, executor: Any, inputs: Sequence[Any]) -> Any:
    """The short way for calls with PyTorch's tensors, if it suits these inputs and the model."""
    if manifest.uses_random or any(spec.source_dtype for spec in manifest.outputs):
        return None
    if isinstance(executor, StoredCalls) or getattr(executor, "gpu_index", None) is None:
        return None
    if not all(map(tensors.is_torch, inputs)):
        return None
    from pipeline.runtime.cuda.torch_calls import TorchCalls

    return TorchCalls(sys.modules["torch"], executor, manifest)


def _check_takes(spec: TensorSpec, given: Any, result: Any) -> None:
    if given.shape != result.shape:
        raise InputError(
            f'out["{spec.name}"] has shape {format_shape(given.shape)}, but the output '
            f"has {format_shape(result.shape)}.\nPass an array of that shape."
        )
