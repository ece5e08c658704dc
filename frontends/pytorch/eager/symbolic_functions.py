"""Tell whether running code belongs to a `torch.autograd.Function` that has a `symbolic`."""

import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch


class SymbolicFunctions:
    """It goes by the frame of `forward`, since `apply` is native code and has none."""

    def __init__(self) -> None:
        # For each code, whether the classes with it as their `forward` have a `symbolic`.
        self._answers: dict[CodeType, set[bool]] = {}

    def is_forward(self, frame: FrameType) -> bool:
        if (code := frame.f_code) not in self._answers:
            self._answers[code] = {
                hasattr(function, "symbolic")
                for function in _subclasses(torch.autograd.Function)
                if getattr(inspect.unwrap(function.forward), "__code__", None) is code
            }
        if len(answers := self._answers[code]) < 2:
            return answers == {True}
        # A subclass has added the `symbolic`. Only the context tells which class was applied.
        return any(
            hasattr(getattr(type(value), "_forward_cls", None), "symbolic")
            for value in frame.f_locals.values()
        )


def _subclasses(base: type[Any]) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
