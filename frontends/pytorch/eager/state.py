"""Find out whether a module's results depend on its earlier calls.

Writing is not enough: a module may count its calls, keep its last input or cache a table.
"""

import contextlib
import enum
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from frontends.pytorch.eager.later_calls import what_matters_later
from frontends.pytorch.eager.running import left_unchanged
from frontends.pytorch.eager.snapshots import Member, Snapshot, WeightKeeper, is_same

Run = Callable[[Sequence[np.ndarray]], Sequence[Any]]

# Prime, so that a count taken modulo something changes too.
_MANY_CALLS = 1_000_003
_MOST_CALLS, _MOST_CALLS_OF_A_LOG, _MOST_SECONDS = 1024, 32, 3.0


def other_inputs(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Integers stay, since other values might not suit the model."""
    return [np.asarray(0.5 - 2 * x, x.dtype) if x.dtype.kind in "fV" else x for x in arrays]


def changes_that_matter(
    module: torch.nn.Module, run: Run, arrays: Sequence[np.ndarray]
) -> list[str]:
    """The names of what a call changes, or none if no result depends on that.

    `run` calls the module as it is, and gives its outputs as arrays.
    """

    def outputs_for(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        torch.default_generator.manual_seed(0)
        return [np.array(output) for output in run(inputs)]

    others = other_inputs(arrays)
    with left_unchanged(module), WeightKeeper(module) as weights:
        start = Snapshot(module)
        with contextlib.suppress(Exception):  # A program may take only certain values.
            outputs_for(arrays)
        weights_written = {id(weight) for weight, _ in weights.written.values()}
        names = [*start.changes(torch.Tensor | int | float | str | enum.Enum | np.generic)]
        names += [name for name, w in module.named_parameters() if id(w) in weights_written]
        if not names:
            return []
        after_one = Snapshot(module)
        try:
            second = outputs_for(others)
            moving = after_one.changes()
            for name, member in moving.items():
                disturb(member, after_one.value_of(name))
            later = (
                _first_to_differ(module, lambda: outputs_for(others), second) if moving else second
            )
        except Exception:
            second = later = []
    with left_unchanged(module), WeightKeeper(module):
        try:
            fresh = outputs_for(others)
        except Exception:  # It takes only certain values, which says nothing of state.
            return []
    if not (agree(fresh, second) and agree(fresh, later)):
        return names
    return what_matters_later(module, lambda n: outputs_for(others if n % 2 else arrays), agree)


def _first_to_differ(
    module: torch.nn.Module, call: Callable[[], list[np.ndarray]], usual: list[np.ndarray]
) -> list[np.ndarray]:
    """Calls on while tensors keep changing, since a value may take long to pass a delay line."""
    deadline = time.monotonic() + _MOST_SECONDS
    for count in range(_MOST_CALLS):
        before = Snapshot(module)
        if not agree(usual, outputs := call()):
            return outputs
        changed = [name for name, m in before.changes().items() if torch.is_tensor(m.value)]
        only_grows = before.members.keys().isdisjoint(changed)
        if (
            not changed
            or (only_grows and count > _MOST_CALLS_OF_A_LOG)
            or time.monotonic() > deadline
        ):
            break
    return usual


def disturb(member: Member, before: Any) -> None:
    """What changes at each call gets a value from much later. A warm-up may take many calls."""
    value = member.value
    if not torch.is_tensor(value):
        member.replace(not value if isinstance(value, bool) else value + _MANY_CALLS)
    elif value.dtype != torch.bool and not is_same(before, value):
        is_alike = torch.is_tensor(before) and before.shape == value.shape
        moved = value != before if is_alike else torch.ones_like(value, dtype=torch.bool)
        value.add_((moved * _MANY_CALLS).to(value.dtype))


def agree(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    """A GPU may sum in another order each time."""
    return len(first) == len(second) and all(
        a.shape == b.shape and np.allclose(a.astype(float), b.astype(float), 1e-5, _noise(a), True)
        for a, b in zip(first, second, strict=True)
    )


def _noise(array: np.ndarray) -> float:
    values = array.astype(float)
    return 1e-6 * float(np.abs(values[np.isfinite(values)]).max(initial=0))
