"""A compiled model, as its user holds it."""

import itertools
import os
import threading
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pipeline.errors import InputError, UsageError
from pipeline.runtime.artifact import Artifact, write_artifact
from pipeline.runtime.devices import DeviceChoice, Executor, native_executor
from pipeline.runtime.manifest import KernelInfo
from pipeline.runtime.signature import TensorSpec, checked_inputs, format_shape, quoted
from pipeline.runtime.verdict import Verification


class Model:
    """What `pipeline.compile` and `pipeline.load` return. Any number of threads may call it.

    It binds to its device on first use, so a CUDA build can be saved where there is no GPU.
    """

    def __init__(
        self,
        artifact: Artifact,
        choice: DeviceChoice,
        bind: Callable[[Artifact, DeviceChoice], Executor] = native_executor,
        seed: int = 0,
    ) -> None:
        choice.check_suits(artifact.manifest.target.kind)
        check_seed(seed)
        self._artifact, self._choice, self._bind = artifact, choice, bind
        self._seed, self._runs = seed, itertools.count()
        self._executor: Executor | None = None
        self._binding = threading.Lock()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._artifact.manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._artifact.manifest.outputs

    @property
    def target(self) -> str:
        """What the model was built for, such as `cuda:sm_80,sm_90`."""
        return self._artifact.manifest.target.name

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return self._artifact.manifest.kernels

    @property
    def verification(self) -> Verification:
        """The comparison that was made when the model was built."""
        return self._artifact.manifest.verification

    @property
    def device(self) -> str:
        """Where the model runs: `cpu`, `cuda:N` or `emulator`. Asking binds it."""
        return self._bound().device

    def run(
        self, inputs: Mapping[str, ArrayLike], *, out: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """The outputs by name, in the graph's order.

        They are new arrays, except for those that `out` supplies to be filled.
        """
        arrays = checked_inputs(self.inputs, inputs)
        destinations = self._checked_destinations(out or {})
        if self._artifact.manifest.draws:
            arrays.append(random_state(self._seed, next(self._runs)))
        results = self._bound().run(arrays, destinations)
        outputs = {}
        for spec, result, given in zip(self.outputs, results, destinations, strict=True):
            if given is not None and result is not given:
                if given.shape != result.shape:
                    raise InputError(
                        f'out["{spec.name}"] has shape {format_shape(given.shape)}, but the output '
                        f"has {format_shape(result.shape)}.\nPass an array of that shape."
                    )
                given[...] = result
            outputs[spec.name] = result if given is None else given
        return outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.tvmp` file. An earlier one is replaced only once the new one is whole."""
        write_artifact(self._artifact, Path(path))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Model for {self.target}: ({inputs}) -> ({outputs})>"

    def _bound(self) -> Executor:
        with self._binding:
            if self._executor is None:
                self._executor = self._bind(self._artifact, self._choice)
            return self._executor

    def _checked_destinations(self, out: Mapping[str, np.ndarray]) -> list[np.ndarray | None]:
        dtypes = {spec.name: spec.dtype for spec in self.outputs}
        for name, array in out.items():
            if name not in dtypes:
                raise InputError(
                    f'the model has no output "{name}".\nIts outputs are {quoted([*dtypes])}.'
                )
            is_array = isinstance(array, np.ndarray) and array.dtype == dtypes[name]
            if not (is_array and array.flags.c_contiguous and array.flags.writeable):
                raise InputError(
                    f'out["{name}"] cannot take the output.\n'
                    f"Pass a writable, C-contiguous numpy array of {dtypes[name]}."
                )
        return [out.get(spec.name) for spec in self.outputs]


def check_seed(seed: int) -> None:
    if not isinstance(seed, Integral) or seed < 0:
        raise UsageError(f"{seed!r} is not a seed.\nUse a whole number, 0 or more.")


def random_state(seed: int, run: int) -> np.ndarray:
    """The extra input of a model with random operators."""
    return np.array([seed % 2**63, run], np.int64)


def artifact_of(model: Model) -> Artifact:
    """For the other stages; not part of the public interface."""
    return model._artifact
