"""Find out whether a counter or a growing list, which no early result depends on, matters later.

A module may clear its memory at every thousandth call, or wait until a queue is full. Making that
many calls would take too long, so the counter or the list is changed as they would change it.
"""

import collections
import contextlib
import functools
import itertools
import operator
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from frontends.pytorch.eager.running import left_unchanged
from frontends.pytorch.eager.snapshots import Member, Snapshot, WeightKeeper, members_of

# Makes one call of the module, with other inputs for an odd number than for an even one.
NumberedCall = Callable[[int], list[np.ndarray]]
Agree = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], bool]
Edit = Callable[[Member], None]

_STEPS = (11, 101, 1009)
_MOST_DECISIONS = 16
_LONG_LIST, _LONGEST_QUEUE = 256, 4096
_MOST_CALLS, _MOST_SECONDS = 64, 1.0
_ARITHMETIC = ("add", "sub", "mul", "mod", "floordiv", "truediv", "and", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def what_matters_later(
    module: torch.nn.Module, call: NumberedCall, agree: Agree, known: Collection[str] = ()
) -> list[str]:
    """The names of its counters, or of its growing lists, if a result can depend on them.

    Those that are `known` to be state are left alone.
    """

    def outputs(names: Sequence[str], edit: Edit, count: int) -> Generator[Any, None, None]:
        """It edits before every second call."""
        with left_unchanged(module), WeightKeeper(module):
            call(0)
            call(1)
            for number in range(count):
                members = members_of(module) if number % 2 == 0 else {}
                for name in members.keys() & names:
                    edit(members[name])
                yield call(number)

    def differs(usual: list[list[np.ndarray]], names: Sequence[str], edit: Edit) -> bool:
        with contextlib.suppress(Exception):  # Such as an assertion about a counter.
            return not all(map(agree, usual, [*outputs(names, edit, len(usual))]))
        return False

    counters, lists = _what_changes(module, call, known)
    if not counters and not lists:
        return []
    usual: list[list[np.ndarray]] = []
    deadline = time.monotonic() + _MOST_SECONDS
    unedited = outputs((), lambda _: None, _MOST_CALLS if lists else 2)
    with contextlib.suppress(Exception), contextlib.closing(unedited):  # A cache may fill up.
        for each in unedited:
            usual.append(each)
            if len(usual) > 1 and time.monotonic() > deadline:
                break
    if lists and (differs(usual[:2], lists, _fill) or differs(usual, lists, _shorten)):
        return lists
    if counters and any(differs(usual[:2], counters, edit) for edit in _edits_of_counters()):
        return counters
    return []


def _what_changes(
    module: torch.nn.Module, call: NumberedCall, known: Collection[str]
) -> tuple[list[str], list[str]]:
    with left_unchanged(module), WeightKeeper(module), contextlib.suppress(Exception):
        call(0)
        before = Snapshot(module, copies_tensors=False)
        call(1)
        changed = {name: member.value for name, member in members_of(module).items()}
        pairs = [(n, before.value_of(n), now) for n, now in changed.items() if n not in known]
        return [
            name
            for name, old, now in pairs
            if type(now) in (int, float) and type(old) in (int, float) and now != old
        ], [
            name
            for name, old, now in pairs
            if isinstance(now, list | collections.deque | dict) and type(old) is type(now)
            if len(now) > len(old) and "#" not in name and not name.endswith(".__dict__")
        ]
    return [], []


def _fill(member: Member) -> None:
    if isinstance(member.value, dict):
        return
    length = min(getattr(member.value, "maxlen", None) or _LONG_LIST, _LONGEST_QUEUE)
    member.value.extend([member.value[-1]] * (length - len(member.value)))


def _shorten(member: Member) -> None:
    """A module that waits for a certain length then never sees it."""
    items = member.value
    while len(items) > 2:
        del items[next(iter(items)) if isinstance(items, dict) else 0]


def _edits_of_counters() -> Iterator[Edit]:
    def add(step: int, member: Member) -> None:
        member.replace(member.value + step)

    def reverse(decision: int, member: Member) -> None:
        seen = itertools.count()

        def decide(outcome: bool) -> bool:
            reached.add(number := next(seen))
            return outcome != (number == decision)

        member.replace(_watched(member.value, decide))

    yield from (functools.partial(add, step) for step in _STEPS)
    for decision in range(_MOST_DECISIONS):
        reached: set[int] = set()
        yield functools.partial(reverse, decision)
        if decision + 1 not in reached:
            return


def _watched(number: Any, decide: Callable[[bool], bool]) -> Any:
    """An equal number. `decide` gives the outcome of each test of it, or of one made from it."""
    if type(number) not in (int, float):
        return number

    def plain(value: Any) -> Any:
        return getattr(value, "unwatched", value)

    def tested(outcome: Any) -> Any:
        return decide(outcome) if isinstance(outcome, bool) else outcome

    methods: dict[str, Any] = {
        "unwatched": number,
        "__hash__": lambda _: hash(number),
        "__bool__": lambda _: decide(bool(number)),
    }
    for name in _COMPARISONS:
        test = getattr(operator, name)
        methods[f"__{name}__"] = lambda _, other, test=test: tested(test(number, plain(other)))
    for name in _ARITHMETIC:
        f = getattr(operator, f"__{name}__")
        methods[f"__{name}__"] = lambda _, other, f=f: _watched(f(number, plain(other)), decide)
        methods[f"__r{name}__"] = lambda _, other, f=f: _watched(f(plain(other), number), decide)
    return type("Watched", (type(number),), methods)(number)
