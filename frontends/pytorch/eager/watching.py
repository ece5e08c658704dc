"""Watch a module run, to learn which exporter suits it and whether a trace of it would be true."""

import inspect
import linecache
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from frontends.pytorch.eager.recording import place_of
from frontends.pytorch.eager.symbolic_functions import SymbolicFunctions
from frontends.pytorch.operators.library_operators import as_library_operator

# These turn a tensor's values into Python's, where a tracer loses sight of them.
_READS = frozenset(
    {"__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"}
    | {"allclose", "equal", "is_nonzero", "item", "numpy", "tolist"}
)
_SHAPE_ONLY = ("__len__", "size", "numel", "nelement", "dim", "_shape_as_tensor")
_FIRST_ONLY = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_TORCH = str(Path(torch.__file__).parent) + "/"
_LIBRARY = f"{_TORCH}_library/"


class Watch(TorchFunctionMode):
    """`reads` are the lines of the model's code at which values from its inputs reach Python.

    `calls` are the names of the functions that it calls, but for those that only tell a size.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.reads: list[str] = []
        self.calls: list[str] = []
        self.has_symbolic = False
        self.library_operators: set[Any] = set()
        self._derived = WeakIdKeyDictionary(dict.fromkeys(inputs))
        self._symbolic_functions = SymbolicFunctions()

    def __torch_function__(
        self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        frames = list(callers())
        # What such a function does is replaced by its `symbolic`.
        is_replaced = any(map(self._symbolic_functions.is_forward, frames))
        self.has_symbolic |= is_replaced
        if not is_replaced and (operator := as_library_operator(function)):
            self.library_operators.add(operator)
        sources = args[:1] if name in _FIRST_ONLY else [*args, *kwargs.values()]
        is_derived = any(tensor in self._derived for tensor in _tensors(sources))
        # TorchScript calls a library operator unseen, and then its Python code is in sight.
        is_in_operator = any(frame.f_code.co_filename.startswith(_LIBRARY) for frame in frames)
        if is_derived and name in _READS and not is_replaced and not is_in_operator:
            self._note_read(frames[0])
        result = function(*args, **kwargs)
        if name not in (*_SHAPE_ONLY, "__get__"):
            self.calls.append(name)
        ignores_values = name in _SHAPE_ONLY or name.endswith("_like") or name.startswith("new_")
        if is_derived and not ignores_values:
            changed = args[:1] if name == "__setitem__" else [result]
            self._derived.update(dict.fromkeys(_tensors(changed)))
        return result

    def is_derived(self, tensor: torch.Tensor) -> bool:
        return tensor in self._derived

    def _note_read(self, frame: FrameType) -> None:
        file, number = frame.f_code.co_filename, frame.f_lineno
        # torch's own layers mind the tracer.
        if not is_check(file, number) and not is_torch_code(file):
            self.reads.append(place_of(file, number))


def is_check(file: str, number: int) -> bool:
    """Whether the line only raises or prints, and so changes no result."""
    line, following = (linecache.getline(file, number + i).strip() for i in (0, 1))
    return line.startswith(("assert ", "print(")) or following.startswith("raise ")


def is_torch_code(file: str) -> bool:
    return file.startswith(_TORCH)


def callers() -> Iterator[FrameType]:
    """The frames of the stack, from the one that called torch outwards."""
    frame = inspect.currentframe()
    while frame and (
        frame.f_code.co_filename == __file__
        or frame.f_code.co_name in ("handle_torch_function", "__torch_function__", *_READS)
    ):
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def _tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            yield from _tensors(value)
