"""One sequence's tensors, the sizes of their axes, and the calls that update them."""

import itertools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from pipeline.errors import InputError, UsageError
from pipeline.runtime.devices import ByteRun, StateTensor
from pipeline.runtime.format.manifest import StateInfo
from pipeline.runtime.format.signature import check_shapes, quoted
from pipeline.runtime.state.entries import BoundEntries

_Shape = tuple[int, ...]


class Store:
    """A tensor is made when it is first used. Whoever calls a method must hold `lock`.

    `given` are the sizes that the user chose. `sizes` also has those that calls have brought.
    """

    def __init__(self, entries: BoundEntries, sizes: Mapping[str, int]) -> None:
        self.entries, self.lock = entries, threading.Lock()
        shapes = (state.shape for state in entries.states.values())
        self.axes = [*dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, str))]
        self.given = self.checked_sizes(sizes)
        self.sizes = dict(self.given)
        self.tensors: dict[str, StateTensor] = {}
        self._failure: str | None = None
        # By an entry point's position: the shapes of its last inputs, and what runs it.
        self._accepted: dict[int, list[_Shape]] = {}
        self._executors: dict[int, Any] = {}

    def checked_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        for axis, size in sizes.items():
            self.check_axis(axis)
            if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
                raise UsageError(
                    f'{size!r} is not a size for "{axis}".\nGive a whole number, 1 or more.'
                )
        return {axis: int(size) for axis, size in sizes.items()}

    def check_axis(self, axis: str) -> None:
        if axis not in self.axes:
            raise UsageError(
                f'the model\'s states have no axis "{axis}".\n'
                f"Their dynamic axes are {quoted(self.axes)}."
            )

    def check_is_whole(self) -> None:
        if self._failure is not None:
            raise UsageError(
                f"the state is not valid, since a call failed while writing it: {self._failure}\n"
                "Call reset(), or go on from a copy() that was made before."
            )

    def call(self, position: int, method: str, inputs: Sequence[Any], *others: Any) -> Any:
        """Calls that method of the entry point's executor."""
        self.check_is_whole()
        shapes = [each.shape for each in inputs]
        if self._accepted.get(position) != shapes:
            self._prepare(position, shapes)
        try:
            return getattr(self._executors[position], method)(inputs, *others)
        except BaseException as error:
            if self.entries.points[position].manifest.updates:
                self._failure = str(error).partition("\n")[0] or type(error).__name__
            raise

    def tensor(self, name: str) -> StateTensor:
        if name not in self.tensors:
            state = self.entries.states[name]
            self.tensors[name] = self.entries.new_tensor(state, _shape_at(state, self.sizes))
        return self.tensors[name]

    def sizes_with(self, role: str, axes: Sequence[int | str], shape: _Shape) -> dict[str, int]:
        """The sizes that a tensor of this shape gives to the states' axes. They must agree."""
        found = {str(a): n for a, n in zip(axes, shape, strict=False) if a in self.axes}
        for axis, size in found.items():
            if self.sizes.get(axis, size) != size:
                remedy = "resize() it" if axis in self.given else "reset() it"
                raise InputError(
                    f'axis "{axis}" has size {size} in {role}, but {self.sizes[axis]} in the '
                    f"state.\nKeep the size, or else make a new state or {remedy}."
                )
        return found

    def reset(self) -> None:
        if self.sizes != self.given:
            self._adopt(dict(self.given), {})
        for name, tensor in self.tensors.items():
            tensor.clear()
            self.entries.initialize(self.entries.states[name], tensor)
        self._failure = None

    def fill_from(
        self, source: "Store", sizes: Mapping[str, int], rows: Mapping[str, Sequence[int]]
    ) -> None:
        """Takes these sizes, and what fits them of `source`, which may be this store.

        Along an axis in `rows`, it takes those positions. After an error, nothing has changed.
        """
        source.check_is_whole()
        tensors, sizes = {}, {**source.sizes, **sizes}
        for name, old in source.tensors.items():
            state = self.entries.states[name]
            shape = _shape_at(state, sizes)
            if source is self and shape == old.shape and rows.keys().isdisjoint(state.shape):
                tensors[name] = old
                continue
            tensors[name] = self.entries.new_tensor(state, shape)
            runs = _byte_runs(state, old.shape, shape, rows)
            tensors[name].fill_from(old, runs, is_clear=state.initial is None)
        self._adopt(sizes, tensors)

    def _adopt(self, sizes: dict[str, int], tensors: dict[str, StateTensor]) -> None:
        self.sizes, self.tensors = sizes, tensors
        self._accepted.clear()
        self._executors.clear()

    def _prepare(self, position: int, shapes: list[_Shape]) -> None:
        entry, sizes = self.entries.points[position], dict(self.sizes)
        own = [tuple(shape) for shape in shapes[: len(entry.inputs)]]  # A random state may follow.
        for spec, shape in zip(entry.inputs, own, strict=True):
            sizes |= self.sizes_with(f'input "{spec.name}"', spec.shape, shape)
        states = [_shape_at(self.entries.states[name], sizes) for name in entry.states]
        if position in self._executors and not any(spec.guards for spec in entry.manifest.inputs):
            self._accepted[position] = shapes
            return
        check_shapes(entry.manifest.inputs, [*states, *own])
        self.sizes = sizes
        if position not in self._executors:
            tensors = [*map(self.tensor, entry.states)]
            self._executors[position] = self.entries.on_states(position, tensors)
        self._accepted[position] = shapes


class StoredCalls:
    """An entry point's executor whose calls update one store. All of them wait for their end."""

    def __init__(self, store: Store, position: int) -> None:
        self._store, self._position = store, position
        executor = store.entries.executors[position]
        self.device = executor.device
        # For tensors that are on the GPU already.
        self.gpu_index, self.memory = (getattr(executor, n, None) for n in ("gpu_index", "memory"))

    def run(
        self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        with self._store.lock:
            return self._store.call(self._position, "run", inputs, out)

    def run_in_stream(
        self, inputs: Sequence[Any], out: Sequence[Any], allocate: Any, stream: int, _wait: bool
    ) -> list[Any]:
        with self._store.lock:
            return self._store.call(self._position, "run_in_stream", inputs, out, allocate, stream)


def _shape_at(state: StateInfo, sizes: Mapping[str, int]) -> _Shape:
    if unknown := [axis for axis in state.shape if isinstance(axis, str) and axis not in sizes]:
        raise UsageError(
            f'axis "{unknown[0]}" of the state "{state.name}" has no size yet.\n'
            f"Give it to new_state(), as in new_state({unknown[0]}=...), or first call an entry "
            "point whose inputs have that axis."
        )
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in state.shape)


def _byte_runs(
    state: StateInfo, old: _Shape, new: _Shape, rows: Mapping[str, Sequence[int]]
) -> Iterator[ByteRun]:
    """The pieces that a tensor of the new shape takes from one of the old."""
    # From this axis on, nothing is selected, and only the first of them may change its size.
    selected = [axis + 1 for axis, name in enumerate(state.shape) if name in rows]
    first = max([0, *selected, *(axis for axis in range(len(old)) if old[axis] != new[axis])])
    item = np.dtype(state.dtype).itemsize
    size = math.prod(map(min, old[first:], new[first:])) * item
    steps = [
        [
            (source * math.prod(old[axis + 1 :]), target * math.prod(new[axis + 1 :]))
            for target, source in enumerate(rows.get(str(name), range(min(old[axis], new[axis]))))
        ]
        for axis, name in enumerate(state.shape[:first])
    ]
    for parts in itertools.product(*steps) if size else ():
        yield sum(part[0] for part in parts) * item, sum(part[1] for part in parts) * item, size
