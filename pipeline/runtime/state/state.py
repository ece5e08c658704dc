"""A model's state, as its user holds it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from pipeline.errors import UsageError
from pipeline.runtime.devices import Executor
from pipeline.runtime.format.signature import TensorSpec, as_input, check_shapes, quoted
from pipeline.runtime.state.store import Store, StoredCalls

# Makes a `Model` that checks the calls of the entry point at this position, and runs them there.
CallerFor = Callable[[int, Executor], Any]


class State:
    """The tensors that a model keeps from one call to the next, for one sequence of calls.

    `Model.new_state` makes one. Its calls run one at a time, so give each thread its own.
    """

    def __init__(self, store: Store, caller_for: CallerFor) -> None:
        self._store, self._caller_for = store, caller_for
        self._callers: dict[str | None, Any] = {}

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of its dynamic axes, as far as they were given or calls have shown them."""
        return dict(self._store.sizes)

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        *,
        entry: str | None = None,
        out: Mapping[str, Any] | None = None,
    ) -> dict[str, np.ndarray]:
        """As `Model.run`, for this entry point or else the first."""
        return (self._callers.get(entry) or self._caller(entry)).run(inputs, out=out)

    def __call__(
        self, *inputs: Any, entry: str | None = None, out: Mapping[str, Any] | None = None
    ) -> Any:
        """As calling the model, for this entry point or else the first."""
        return (self._callers.get(entry) or self._caller(entry))(*inputs, out=out)

    def reset(self) -> None:
        """Go back to the first values. Sizes that came from calls are forgotten."""
        with self._store.lock:
            self._store.reset()

    def copy(self) -> "State":
        """An independent state with the same values."""
        with self._store.lock:
            store = Store(self._store.entries, self._store.given)
            store.fill_from(self._store, {}, {})
        return State(store, self._caller_for)

    def resize(self, /, **sizes: int) -> None:
        """Change the sizes of axes. Values that fit stay, and new places have the first value."""
        with self._store.lock:
            sizes = self._store.checked_sizes(sizes)
            self._store.fill_from(self._store, sizes, {})
            self._store.given |= sizes

    def select(self, rows: Sequence[int], axis: str = "batch") -> None:
        """Keep these positions along an axis, in this order. A position may be given twice."""
        store, chosen = self._store, np.asarray(rows)
        with store.lock:
            store.check_axis(axis)
            size = store.sizes.get(axis, 0)
            is_list = chosen.ndim == 1 and chosen.size and chosen.dtype.kind in "iu"
            if not is_list or chosen.min() < 0 or chosen.max() >= size:
                raise UsageError(
                    f'cannot select {rows!r} from "{axis}", whose size is {size}.\n'
                    "Give a list of one or more positions, counted from 0."
                )
            store.fill_from(store, {axis: chosen.size}, {axis: chosen.tolist()})
            if axis in store.given:
                store.given[axis] = chosen.size

    def __getitem__(self, name: str) -> np.ndarray:
        """A copy of one of its tensors."""
        with self._store.lock:
            self._store.check_is_whole()
            return self._store.tensor(self._spec(name).name).read()

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        spec, store = self._spec(name), self._store
        array = as_input(spec, value)
        check_shapes([spec], [array.shape])
        with store.lock:
            store.sizes |= store.sizes_with("the new value", spec.shape, array.shape)
            store.tensor(name).write(array)

    def __deepcopy__(self, _memo: object = None) -> "State":
        return self.copy()

    __copy__, __iter__ = __deepcopy__, None

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a state cannot be pickled, since it belongs to a model on a device.\n"
            "Keep its arrays, state[name], and assign them to a new state."
        )

    def __repr__(self) -> str:
        sizes = "".join(f", {axis}={size}" for axis, size in self.sizes.items())
        return f"<State of {len(self._store.entries.states)} tensors{sizes}>"

    def _spec(self, name: str) -> TensorSpec:
        states = self._store.entries.states
        if name not in states:
            raise UsageError(f'the model has no state "{name}".\nIt has {quoted([*states])}.')
        return states[name].spec

    def _caller(self, entry: str | None) -> Any:
        names = [point.name for point in self._store.entries.points]
        if entry is not None and entry not in names:
            raise UsageError(f'the model has no entry point "{entry}".\nIt has {quoted(names)}.')
        if entry is None:
            self._callers[None] = self._callers.get(names[0]) or self._caller(names[0])
        else:
            position = names.index(entry)
            self._callers[entry] = self._caller_for(position, StoredCalls(self._store, position))
        return self._callers[entry]


def contents_of(state: State) -> tuple[dict[str, int], dict[str, np.ndarray]]:
    """The sizes that were given, and the tensors that have been used. This is not public."""
    with (store := state._store).lock:  # Another thread's call must not come between two reads.
        store.check_is_whole()
        return dict(store.given), {name: tensor.read() for name, tensor in store.tensors.items()}
