"""Turn a module that keeps state into a function that takes that state and returns the next.

The state is found by watching calls. A form of the function is trusted only once it has given the
module's own results over several calls in a row.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from frontends.pytorch.eager.later_calls import what_matters_later
from frontends.pytorch.eager.running import FlatModule, as_tensors, left_unchanged, to_numpy
from frontends.pytorch.eager.snapshots import Snapshot, WeightKeeper, is_same, members_of
from frontends.pytorch.eager.state import agree, disturb, other_inputs
from frontends.pytorch.eager.watching import Watch

# The state that tells a module's first call from the later ones, where they differ.
STARTED = "has_started"
_CALLS = 7
_DATA: Any = torch.Tensor.data
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Kept:
    """A member of the module that is state. `example` is its value after one call."""

    name: str
    shape: tuple[int | str, ...]
    example: torch.Tensor
    initial: torch.Tensor


@dataclass(frozen=True)
class Stepping:
    """`after_a_call` gives the module the form that a call leaves, such as a tuple for a None.

    With `has_first_call`, the last state is `STARTED`, and chooses between both forms' results.
    """

    flat: FlatModule
    states: tuple[Kept, ...]
    after_a_call: Callable[[], None] = lambda: None
    has_first_call: bool = False

    def __call__(self, *given: torch.Tensor) -> list[torch.Tensor]:
        """The outputs and then the next states, of the inputs and then the states."""
        count = len(given) - len(self.states)
        inputs, values = given[:count], given[count:]
        if not self.has_first_call:
            return self._call(inputs, self.states, values, self.after_a_call)
        states, started = self.states[:-1], values[-1]
        first = self._call([x.clone() for x in inputs], states, None, lambda: None)
        later = self._call(inputs, states, values[:-1], self.after_a_call)
        chosen = [torch.where(started, a, b) for a, b in zip(later, first, strict=True)]
        return [*chosen, torch.ones_like(started)]

    def _call(
        self,
        inputs: Tensors,
        states: Sequence[Kept],
        values: Tensors | None,
        prepare: Callable[[], None],
    ) -> list[torch.Tensor]:
        """Without `values`, it starts from the module's own."""
        module = self.flat.model
        with _containers_kept(module):
            prepare()
            with _containers_kept(module) as before:
                for position, state in enumerate(states):
                    member = before.members.get(state.name)
                    if values is not None:
                        before.members[state.name].replace(values[position].clone())
                    elif member and torch.is_tensor(member.value):
                        member.replace(member.value.clone())
                with _DataAsItself():
                    outputs = self.flat(*inputs)
                after = members_of(module)
                return [*outputs, *(_like(after[s.name].value, s.example) for s in states)]


class _DataAsItself(TorchFunctionMode):
    """Code often updates state through `.data`, to avoid gradients. Exporters lose such a write."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function == _DATA.__get__:
            return args[0]
        if function == _DATA.__set__:
            args[0].copy_(args[1])
            return None
        return function(*args, **kwargs or {})


def _like(value: Any, example: torch.Tensor) -> torch.Tensor:
    return value.to(example.dtype) if torch.is_tensor(value) else example.new_full((), value)


@contextlib.contextmanager
def _containers_kept(module: torch.nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(module, copies_tensors=False)
    try:
        yield snapshot
    finally:
        snapshot.restore()


@contextlib.contextmanager
def trial(module: torch.nn.Module) -> Iterator[WeightKeeper]:
    """Whatever the calls inside it do to the module is undone."""
    with left_unchanged(module), WeightKeeper(module) as weights:
        torch.default_generator.manual_seed(0)
        yield weights


def stepping_form(
    flat: FlatModule, arrays: Sequence[np.ndarray], left_out: Collection[str]
) -> Stepping | None:
    """The simplest form that does what the module does, without the members that are `left_out`."""
    module, others = flat.model, other_inputs(arrays)
    states, after_a_call = _candidates(flat, arrays)
    states = tuple(state for state in states if state.name not in left_out)
    calls = [others if number % 3 == 1 else arrays for number in range(_CALLS)]
    expected = []
    with trial(module), contextlib.suppress(Exception):  # A small cache may fill up.
        for each in calls:
            expected.append(_copies(flat(*as_tensors(module, each))))
    started = Kept(STARTED, (), *as_tensors(module, [np.array(True), np.array(False)]))
    forms = (
        Stepping(flat, states),
        Stepping(flat, states, after_a_call),
        Stepping(flat, (*states, started), after_a_call, has_first_call=True),
    )
    return next((f for f in forms if len(expected) > 1 and _gives(f, calls, expected)), None)


def missed_by(form: Stepping, arrays: Sequence[np.ndarray]) -> list[str]:
    """The names of members that are none of its states, but that a later result depends on."""
    flat, inputs = form.flat, (arrays, other_inputs(arrays))

    def call(number: int) -> list[np.ndarray]:
        torch.default_generator.manual_seed(0)
        return _copies(flat(*as_tensors(flat.model, inputs[number % 2])))

    return what_matters_later(flat.model, call, agree, [state.name for state in form.states])


def _copies(tensors: Tensors) -> list[np.ndarray]:
    return [np.array(to_numpy(tensor)) for tensor in tensors]


def _gives(
    form: Stepping, calls: Sequence[Sequence[np.ndarray]], expected: Sequence[list[np.ndarray]]
) -> bool:
    module = form.flat.model
    values = [state.initial.expand(state.example.shape) for state in form.states]
    with trial(module), contextlib.suppress(Exception):
        for arrays, right in zip(calls, expected, strict=False):
            results = form(*as_tensors(module, arrays), *values)
            values = results[len(right) :]
            kept = all(v.shape == s.example.shape for v, s in zip(values, form.states, strict=True))
            if not (kept and agree(right, _copies(results[: len(right)]))):
                return False
        return True
    return False


def _values(module: torch.nn.Module) -> dict[str, Any]:
    members = members_of(module).items()
    return {n: m.value for n, m in members if isinstance(m.value, torch.Tensor | int | float)}


def _version(value: Any) -> int:
    return value._version if torch.is_tensor(value) and not value.is_inference() else 0


def _written_by_a_call(flat: FlatModule, inputs: Tensors, weights: WeightKeeper) -> set[str]:
    """A write counts even where it leaves the same values."""
    snapshot, before = Snapshot(flat.model), _values(flat.model)
    versions = {name: _version(value) for name, value in before.items()}
    flat(*inputs)
    parameters = {id(weight) for weight, _ in weights.written.values()}
    written = {*snapshot.changes()} | {
        name
        for name, value in _values(flat.model).items()
        if torch.is_tensor(value)
        and (
            value is not before.get(name)
            or _version(value) != versions[name]
            or id(value) in parameters
        )
    }
    # In a queue that starts with one tensor many times, most places keep it for a while.
    queues = {name.rpartition("[")[0] for name in written if name.endswith("]")}
    return written | {
        name
        for name, value in _values(flat.model).items()
        if torch.is_tensor(value) and name.endswith("]") and name.rpartition("[")[0] in queues
    }


def _candidates(
    flat: FlatModule, arrays: Sequence[np.ndarray]
) -> tuple[tuple[Kept, ...], Callable[[], None]]:
    """What calls write, and has a steady shape. With the edits that the first call makes."""
    module, inputs = flat.model, as_tensors(flat.model, arrays)
    at_first = _values(module)
    with trial(module) as weights:
        start = Snapshot(module, copies_tensors=False)
        with Watch(inputs) as watch:
            first = _written_by_a_call(flat, inputs, weights)
        after_a_call, once = start.recorded_edits(), _values(module)
        examples = {name: _as_tensor(once[name], inputs[0]) for name in once if name in first}
        second = set[str]()
        with contextlib.suppress(Exception):
            second = _written_by_a_call(flat, as_tensors(module, other_inputs(arrays)), weights)
        twice = _values(module)
    # A number or a tensor that was 0 twice has not been seen to change before the second call.
    examples |= {n: _as_tensor(once[n], inputs[0]) for n in once if n in second - first}

    def is_state(name: str) -> bool:
        if not torch.is_tensor(value := once[name]):
            return name in second and _matters(flat, arrays, name)
        is_table = name not in second and name not in at_first and not watch.is_derived(value)
        return not is_table and getattr(twice.get(name), "shape", None) == examples[name].shape

    shapes = _shapes(flat, arrays, {n: x for n, x in examples.items() if is_state(n)})
    return tuple(
        Kept(name, shape, examples[name], _initial(at_first.get(name), examples[name], shape))
        for name, shape in shapes.items()
    ), after_a_call


def _as_tensor(value: Any, beside: torch.Tensor) -> torch.Tensor:
    if torch.is_tensor(value):
        return value.detach().clone()
    dtype = next(dtype for kind, dtype in _NUMBER_TYPES.items() if isinstance(value, kind))
    return torch.tensor(value, dtype=dtype, device=beside.device)


def _initial(value: Any, example: torch.Tensor, shape: Sequence[int | str]) -> torch.Tensor:
    """Zeros, unless the module starts with a value that suits the state at any size."""
    given = _as_tensor(0 if value is None else value, example).to(example.dtype)
    pairs = zip(reversed(given.shape), reversed(shape), strict=False)
    fits = given.ndim <= len(shape) and all(have in (1, want) for have, want in pairs)
    return given if fits else example.new_zeros(())


def _matters(flat: FlatModule, arrays: Sequence[np.ndarray], name: str) -> bool:
    """Whether a number reaches a result or a tensor, unlike a mere count of the calls."""
    module, found = flat.model, []
    for disturbs in (False, True):
        with trial(module):
            flat(*as_tensors(module, arrays))
            if disturbs:
                disturb(members_of(module)[name], None)
            try:
                outputs = flat(*as_tensors(module, other_inputs(arrays)))
            except Exception:
                return True
            kept = (x for x in _values(module).values() if torch.is_tensor(x))
            found.append(
                [x.clone() for x in (*outputs, *kept) if not isinstance(x, torch.nn.Parameter)]
            )
    return len(found[0]) != len(found[1]) or not all(map(is_same, *found))


def _shapes(
    flat: FlatModule, arrays: Sequence[np.ndarray], examples: dict[str, torch.Tensor]
) -> dict[str, tuple[int | str, ...]]:
    """With the names of the inputs' dynamic axes. One that follows them otherwise is left out."""
    shapes: dict[str, list[int | str]] = {name: [*x.shape] for name, x in examples.items()}
    pairs = (
        zip(names, x.shape, strict=True) for names, x in zip(flat.call.shapes, arrays, strict=True)
    )
    for axis, size in {a: n for each in pairs for a, n in each if isinstance(a, str)}.items():
        longer = [
            np.pad(x, [(0, int(name == axis)) for name in names], "edge") if axis in names else x
            for names, x in zip(flat.call.shapes, arrays, strict=True)
        ]
        with trial(flat.model), contextlib.suppress(Exception):  # Then the export pins the axis.
            flat(*as_tensors(flat.model, longer))
            values = _values(flat.model)
            for name in [*shapes]:
                sizes = zip(examples[name].shape, np.shape(values[name]), strict=True)
                moved = {place: pair for place, pair in enumerate(sizes) if pair[0] != pair[1]}
                for place in moved:
                    shapes[name][place] = axis
                if any(pair != (size, size + 1) for pair in moved.values()):
                    del shapes[name]
    return {name: tuple(shape) for name, shape in shapes.items()}
