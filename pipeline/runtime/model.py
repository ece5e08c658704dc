"""A compiled model, as its user holds it."""

import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from pipeline.defaults import TOP_LABELS
from pipeline.errors import InputError, UsageError
from pipeline.runtime import tensors
from pipeline.runtime.binding import Bind, native_executor
from pipeline.runtime.callers_memory import (
    checked_destinations,
    in_destinations,
    meets_gpu,
    run_on_gpu,
    torch_calls_for,
)
from pipeline.runtime.devices import DeviceChoice, Executor
from pipeline.runtime.format.artifact import Artifact, write_artifact
from pipeline.runtime.format.generation import refuse_generation
from pipeline.runtime.format.manifest import EntryPoint, KernelInfo, Manifest, ModelMetadata
from pipeline.runtime.format.processing import Processing
from pipeline.runtime.format.signature import (
    TensorSpec,
    check_names,
    checked_inputs,
    has_source_dtype,
    quoted,
    widened,
)
from pipeline.runtime.format.verdict import Verification
from pipeline.runtime.generation.answers import AnswerStream
from pipeline.runtime.generation.generator import Generator
from pipeline.runtime.generation.options import Keywords
from pipeline.runtime.generation.steps import Decoder
from pipeline.runtime.processing.batching import Job
from pipeline.runtime.processing.predicting import Prediction, Preprocessor, name_of, predictions
from pipeline.runtime.processing.text import Text
from pipeline.runtime.state.entries import BoundEntries
from pipeline.runtime.state.state import State, contents_of
from pipeline.runtime.state.store import Store, StoredCalls


class Model:
    """What `pipeline.compile` and `pipeline.load` return. Any number of threads may call it.

    It binds to its device on first use, so a CUDA build can be saved where there is no GPU.
    """

    def __init__(
        self,
        artifact: Artifact,
        choice: DeviceChoice,
        bind: Bind = native_executor,
        seed: int = 0,
    ) -> None:
        choice.check_suits(artifact.manifest.target.kind)
        check_seed(seed)
        self._artifact, self._choice, self._bind = artifact, choice, bind
        self._seed, self._runs = seed, itertools.count()
        self._executor: Executor | None = None
        self._state: State | None = None
        self._entries: BoundEntries | None = None
        self._torch_calls: Any = None
        self._binding = threading.Lock()
        self._uses_random = artifact.manifest.uses_random
        self._ignored_inputs = frozenset(artifact.manifest.ignored_inputs)
        self._has_bfloat16_outputs = any(spec.source_dtype for spec in self.outputs)
        self._output_names = [spec.name for spec in self.outputs]
        self._no_destinations: list[Any] = [None] * len(self.outputs)
        # The names, types and shapes of the last inputs that were found to fit.
        self._accepted: list[tuple[str, np.dtype | None, tuple[int, ...]]] = [
            (spec.name, None, ()) for spec in self.inputs
        ]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each input's name, type and shape, in the order that calling the model takes them."""
        return self._artifact.manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Each output's name, type and shape, in the graph's order."""
        return self._artifact.manifest.outputs

    @property
    def target(self) -> str:
        """What the model was built for, such as `cuda:sm_80,sm_90`."""
        return self._artifact.manifest.target.name

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """The compiled kernels, each with the ONNX nodes that it came from."""
        return self._artifact.manifest.kernels

    @property
    def verification(self) -> Verification:
        """The comparison that was made when the model was built."""
        return self._artifact.manifest.verification

    @property
    def metadata(self) -> ModelMetadata:
        """What the ONNX model says about itself: its producer, version and `metadata_props`."""
        return self._artifact.manifest.metadata

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of its classes, as the model declares them or as `compile` was given them."""
        labels = self._artifact.manifest.processing.labels
        return labels.names if labels else ()

    @property
    def device(self) -> str:
        """Where the model runs: `cpu`, `cuda:N` or `emulator`. Asking binds it."""
        return self._bound().device

    @property
    def entries(self) -> dict[str, EntryPoint]:
        """Its entry points by name, each with `inputs` and `outputs`, if it has states."""
        return {entry.name: entry for entry in self._artifact.manifest.entries}

    @property
    def states(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each tensor that it keeps from one call to the next."""
        return tuple(state.spec for state in self._artifact.manifest.states)

    @property
    def state(self) -> State:
        """The state that the model's own calls use."""
        self._bound_entries()
        assert self._state
        return self._state

    def new_state(self, /, **sizes: int) -> State:
        """A state that is independent of all others, with these sizes for its dynamic axes.

        An axis that is left out takes its size from the first call whose inputs have it.
        """
        return self._state_in(Store(self._bound_entries(), sizes))

    def reset(self) -> None:
        """Return the model's own state to its first values. Without one, nothing happens."""
        if self._state:
            self._state.reset()

    def run(
        self, inputs: Mapping[str, ArrayLike], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, np.ndarray]:
        """The outputs by name, in the graph's order.

        They are new arrays, except for those that `out` supplies to be filled. Inputs, and entries
        of `out`, may also be tensors on the model's GPU.
        """
        destinations = (
            self._no_destinations if out is None else checked_destinations(self.outputs, out)
        )
        if self._ignored_inputs and isinstance(inputs, Mapping):
            inputs = {name: inputs[name] for name in inputs if name not in self._ignored_inputs}
        arrays = self._like_the_last(inputs)
        if (arrays is None or out) and meets_gpu(self._artifact.manifest, inputs, destinations):
            check_names(self.inputs, inputs)
            values = [widened(spec, inputs[spec.name]) for spec in self.inputs]
            manifest, executor = self._artifact.manifest, self._executor or self._bound()
            results = run_on_gpu(
                manifest, executor, values, destinations, self._next_state, stay=False
            )
            return dict(zip(self._output_names, results, strict=True))
        if arrays is None:
            arrays = self._checked(inputs)
        if self._uses_random:
            arrays.append(self._next_state())
        results = (self._executor or self._bound()).run(arrays, destinations)
        if self._has_bfloat16_outputs:
            results = self._in_the_callers_bfloat16(results, inputs, destinations)
        if not out:
            if len(results) == 1:
                return {self._output_names[0]: results[0]}
            return dict(zip(self._output_names, results, strict=True))
        return in_destinations(self.outputs, results, destinations)

    def __call__(self, *inputs: Any, out: Mapping[str, Any] | None = None) -> Any:
        """Take the inputs in order, and return the one output or a tuple of them.

        The outputs are torch tensors if any input is one, and else numpy arrays. They stay on the
        GPU if an input is there. `out` is as for `run`.
        """
        if len(inputs) != len(self._accepted):
            refuse_generation(self._artifact.manifest.generation, "a plain call")
            raise InputError(
                f"{len(inputs)} inputs were given, but the model takes {len(self.inputs)}.\n"
                f"Give {quoted([spec.name for spec in self.inputs])}, in that order."
            )
        results: list[Any]
        if self._torch_calls and (results := self._torch_calls.run(inputs, out)):
            return results[0] if len(results) == 1 else tuple(results)
        feeds, are_arrays = {}, True
        for (name, _, _), value in zip(self._accepted, inputs):  # noqa: B905
            feeds[name] = value
            are_arrays = are_arrays and type(value) is np.ndarray
        if are_arrays:
            results = [*self.run(feeds, out=out).values()]
            return results[0] if len(results) == 1 else tuple(results)
        given = self._no_destinations if out is None else checked_destinations(self.outputs, out)
        inputs = tuple(map(widened, self.inputs, inputs))
        if any(map(tensors.is_on_gpu, inputs)):
            manifest, executor = self._artifact.manifest, self._executor or self._bound()
            if not self._torch_calls and (calls := torch_calls_for(manifest, executor, inputs)):
                self._torch_calls = calls
                if results := calls.run(inputs, out):
                    return results[0] if len(results) == 1 else tuple(results)
            results = run_on_gpu(manifest, executor, inputs, given, self._next_state, stay=True)
        else:
            arrays = {n: tensors.as_array(n, x) for n, x in zip(feeds, inputs, strict=True)}
            results = [*self.run(arrays, out=out).values()]
        if any(map(tensors.is_torch, inputs)):
            results = [
                result if result is own else tensors.as_torch(result, spec.source_dtype)
                for spec, result, own in zip(self.outputs, results, given, strict=True)
            ]
        return results[0] if len(results) == 1 else tuple(results)

    def synchronize(self) -> None:
        """Wait for the GPU, and raise `InputError` if a call that has returned had a bad index.

        Only a call with PyTorch's GPU tensors returns before its work is done.
        """
        if synchronize := getattr(self._executor, "synchronize", None):
            synchronize()

    def preprocess(
        self, picture: Any = None, *, text: Text | list[Text] | None = None, truncate: bool = False
    ) -> dict[str, np.ndarray]:
        """The inputs for `run`, made with the preprocessing and the tokenizer that the model keeps.

        A picture is a path, a file's bytes, a Pillow image or an array of height, width and
        channels. A text is a str or a pair of them, and a list becomes a padded batch. One that is
        too long raises `InputError`, unless `truncate` allows cutting it.
        """
        return self._preprocessor.sample(picture, text, truncate).inputs

    def predict(
        self,
        picture: Any = None,
        *,
        text: Text | list[Text] | None = None,
        truncate: bool = False,
        top: int = TOP_LABELS,
    ) -> Prediction:
        """Preprocess and run. A classifier's prediction has its `top` labels."""
        sample = self._preprocessor.sample(picture, text, truncate)
        job = Job(name_of(text if picture is None else picture), lambda: sample)
        (prediction,) = predictions(self.run, self._preprocessor, [job], top)
        if prediction.error:
            raise prediction.error
        return prediction

    def predict_many(
        self,
        pictures: Iterable[Any] | None = None,
        *,
        texts: Iterable[Text] | None = None,
        truncate: bool = False,
        top: int = TOP_LABELS,
        batch_size: int | None = None,
    ) -> Iterator[Prediction]:
        """A prediction for each, in order. They are read and run a batch at a time.

        One that cannot be read, or does not suit the model, has an `error` and costs no other.
        """
        jobs = self._preprocessor.jobs(pictures, texts, truncate)
        return predictions(self.run, self._preprocessor, jobs, top, batch_size)

    def generate(
        self, prompt: Any = None, *, inputs: Any = None, **options: Unpack[Keywords]
    ) -> Any:
        """An `Answer` to text, chat messages or token ids, or a list of them for a list of those.

        A chat model takes text as a user's message, unless it is `raw`. A model of speech takes a
        sound file or an array instead, also as `inputs`. Options default to the model's own.
        """
        return generator_of(self).generate(prompt, inputs, options)

    def stream(
        self, prompt: Any = None, *, inputs: Any = None, **options: Unpack[Keywords]
    ) -> AnswerStream:
        """The text of `generate`, in pieces as it is written. Its `answer` is the whole."""
        return generator_of(self).stream(prompt, inputs, options)

    def __reduce__(self) -> tuple[type["Model"], tuple[Any, ...], Any]:
        """A copy holds the whole artifact and the model's own state, and binds to a device anew."""
        contents = contents_of(self._state) if self._state else ()
        arguments = self._artifact, self._choice, self._bind, self._seed
        return Model, arguments, contents if any(contents) else None

    def __setstate__(self, contents: tuple[dict[str, int], dict[str, np.ndarray]]) -> None:
        self.state.resize(**contents[0])
        for name, array in contents[1].items():
            self.state[name] = array

    def save(self, path: str | os.PathLike[str], *, source: bool = True) -> None:
        """Write the `.tvmp` file. An earlier one is replaced only once the new one is whole.

        Without its `source`, the ONNX, it is about half the size. It runs as before, but cannot be
        verified or rebuilt.
        """
        write_artifact(self._artifact if source else self._artifact.without_source(), Path(path))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Model for {self.target}: ({inputs}) -> ({outputs})>"

    @functools.cached_property
    def _generator(self) -> Generator:
        if self._artifact.manifest.generation is None:
            raise UsageError(
                "the model was not built for generation.\n"
                'Compile it with --task generate (task="generate"), or use `run`.'
            )
        entries = self._bound_entries()
        caller = functools.partial(_caller, self._artifact, self._choice, self._seed)
        return Generator(
            Decoder(self._artifact.manifest, lambda **sizes: State(Store(entries, sizes), caller))
        )

    @functools.cached_property
    def _preprocessor(self) -> Preprocessor:
        refuse_generation(self._artifact.manifest.generation, "a prediction")
        return Preprocessor(self.inputs, self._artifact.manifest.processing)

    def _bound(self) -> Executor:
        with self._binding:
            if self._executor is None and self._artifact.manifest.entries:
                self._entries = BoundEntries(self._artifact, self._choice, self._bind)
                store = Store(self._entries, {})
                self._state, self._executor = self._state_in(store), StoredCalls(store, 0)
            elif self._executor is None:
                self._executor = self._bind(self._artifact, self._choice)
            return self._executor

    def _bound_entries(self) -> BoundEntries:
        if not self._artifact.manifest.entries:
            raise UsageError("the model keeps no state between calls.\nCall it as it is.")
        self._bound()
        assert self._entries
        return self._entries

    def _state_in(self, store: Store) -> State:
        return State(store, functools.partial(_caller, self._artifact, self._choice, self._seed))

    def _like_the_last(self, inputs: Mapping[str, ArrayLike]) -> list[np.ndarray] | None:
        """The full check takes longer than a small model does, so such inputs skip it."""
        accepted = self._accepted
        if type(inputs) is not dict or len(inputs) != len(accepted):
            return None
        arrays = []
        for name, dtype, shape in accepted:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype or array.shape != shape:
                return None
            arrays.append(array)
        return arrays

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> list[np.ndarray]:
        refuse_generation(self._artifact.manifest.generation, "a plain call")
        arrays = checked_inputs(self.inputs, inputs)
        pairs = zip(self.inputs, arrays, strict=True)
        self._accepted = [(spec.name, array.dtype, array.shape) for spec, array in pairs]
        return arrays

    def _in_the_callers_bfloat16(
        self, results: list[Any], inputs: Mapping[str, Any], destinations: Sequence[Any]
    ) -> list[Any]:
        """numpy has no such type, so only a caller who passes arrays of it gets them back."""
        for spec in self.inputs:
            if isinstance(array := inputs[spec.name], np.ndarray) and has_source_dtype(spec, array):
                return [
                    result.astype(array.dtype) if output.source_dtype and own is None else result
                    for output, result, own in zip(self.outputs, results, destinations, strict=True)
                ]
        return results

    def _next_state(self) -> np.ndarray:
        return random_state(self._seed, next(self._runs))


def _caller(
    artifact: Artifact, choice: DeviceChoice, seed: int, position: int, executor: Executor
) -> Model:
    """A model with one entry point's inputs and outputs, whose calls go to that executor."""
    entry = artifact.manifest.entries[position]
    manifest = dataclasses.replace(
        entry.manifest,
        inputs=entry.inputs,
        outputs=entry.outputs,
        ignored_inputs=artifact.manifest.ignored_inputs,
        processing=Processing(),
    )
    caller = Model(dataclasses.replace(artifact, manifest=manifest), choice, seed=seed)
    caller._executor = executor
    return caller


def check_seed(seed: int) -> None:
    if not isinstance(seed, Integral) or seed < 0:
        raise UsageError(f"{seed!r} is not a seed.\nUse a whole number, 0 or more.")


def random_state(seed: int, run: int) -> np.ndarray:
    """The extra input of a model with random operators."""
    return np.array([seed % 2**63, run], np.int64)


def with_random_state(
    manifest: Manifest, inputs: Iterable[np.ndarray], seed: int
) -> list[np.ndarray]:
    """The arguments of a model's first run: its inputs, and the random state if it takes one."""
    return [*inputs, random_state(seed, 0)] if manifest.uses_random else [*inputs]


def artifact_of(model: Model) -> Artifact:
    """The model's artifact. This is for the other stages, and is not public."""
    return model._artifact


def generator_of(model: Model) -> Generator:
    """What generates for the model. This is for the other stages, and is not public."""
    return model._generator


def gpu_index_of(model: Model) -> int | None:
    """The GPU whose memory the model can read in this process, if any. Asking binds the model."""
    return getattr(model._bound(), "gpu_index", None)
