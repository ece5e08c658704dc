"""What a module holds besides its weights' values, to see what a call changes and to undo that."""

import collections
import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CONTAINERS = (dict, list, set, collections.deque)
_MOST_DEPTH, _MOST_ITEMS = 3, 1000
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"_buffers", "_parameters"}


@dataclass(frozen=True)
class Member:
    """`replace` puts another value in its place."""

    value: Any
    replace: Callable[[Any], None]


def members_of(module: torch.nn.Module) -> dict[str, Member]:
    """A module's parameters, buffers and attributes, and their contents, by dotted name."""
    members: dict[str, Member] = {}

    def add(name: str, value: Any, replace: Callable[[Any], None], depth: int = 0) -> None:
        members[name] = Member(value, replace)
        if depth == _MOST_DEPTH or isinstance(value, torch.nn.Module | type) or callable(value):
            return
        if isinstance(value, (*_CONTAINERS, tuple)) and len(value) > _MOST_ITEMS:
            return
        if isinstance(value, list | collections.deque):
            for index, item in enumerate(value):
                add(f"{name}[{index}]", item, partial(value.__setitem__, index), depth + 1)
        elif isinstance(value, tuple):
            put = partial(_put_in_tuple, value, list(value), replace)
            for index, item in enumerate(value):
                add(f"{name}[{index}]", item, partial(put, index), depth + 1)
        elif isinstance(value, dict | SimpleNamespace) or _is_plain_object(value):
            own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            if own is not value:
                members[f"{name}.__dict__"] = Member(own, lambda _: None)
            for key, item in list(own.items()):
                add(f"{name}.{key}", item, partial(own.__setitem__, key), depth + 1)

    for path, part in module.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(part, torch.jit.RecursiveScriptModule):
            for key in _script_attributes(part):
                add(prefix + key, getattr(part, key), partial(setattr, part, key))
        # A lazy module takes its shape at the first call, and cannot go back.
        elif not isinstance(part, torch.jit.ScriptModule) and not hasattr(part, "_initialize_hook"):
            for own in (vars(part), part._buffers, part._parameters):
                members[f"{prefix}#{id(own)}"] = Member(own, lambda _: None)
                for key, value in list(own.items()):
                    if key not in _OF_EVERY_MODULE and key not in ("_buffers", "_parameters"):
                        add(prefix + key, value, partial(own.__setitem__, key))
    return members


def _put_in_tuple(
    old: Any, items: list[Any], replace: Callable[[Any], None], index: int, item: Any
) -> None:
    items[index] = item
    replace(old._make(items) if hasattr(old, "_make") else tuple(items))


def _is_plain_object(value: Any) -> bool:
    """Whether it is plain data, unlike a logger or a queue, which others may change meanwhile."""
    package = str(type(value).__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and not torch.is_tensor(value)


def _script_attributes(part: Any) -> list[str]:
    names = part._concrete_type.get_attributes()
    return [name for name in names if name not in _OF_EVERY_MODULE and hasattr(part, name)]


class Snapshot:
    """Parameters are not copied, since they are large. `WeightKeeper` minds those.

    Unless it `copies_tensors`, it runs no operator, so that an exporter does not see it.
    """

    def __init__(self, module: torch.nn.Module, copies_tensors: bool = True) -> None:
        self._module, self.members = module, members_of(module)
        tables = (part._modules for part in module.modules())
        self._children = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        values = {id(member.value): member.value for member in self.members.values()}
        self.contents = {
            key: value.clone() if torch.is_tensor(value) else copy.copy(value)
            for key, value in values.items()
            if isinstance(value, _CONTAINERS) or (copies_tensors and _is_writable(value))
        }

    def value_of(self, name: str) -> Any:
        value = self.members[name].value if name in self.members else None
        return self.contents.get(id(value), value)

    def changes(self, kinds: Any = torch.Tensor | int | float) -> dict[str, Member]:
        """Members of these kinds that are new, or have other values now."""
        return {
            name: member
            for name, member in members_of(self._module).items()
            if isinstance(member.value, kinds) and not is_same(self.value_of(name), member.value)
        }

    def recorded_edits(self) -> Callable[[], None]:
        """A function that makes again the changes that its containers have had since."""
        edits = []
        for value in {id(each.value): each.value for each in self.members.values()}.values():
            before = self.contents.get(id(value))
            if isinstance(before, _CONTAINERS) and not _holds_the_same(value, before):
                now = copy.copy(value)
                if isinstance(before, dict):
                    now = {k: v for k, v in now.items() if k not in before or before[k] is not v}
                edits.append((value, now))

        def apply() -> None:
            for container, content in edits:
                if isinstance(container, dict):
                    container.update(content)
                else:
                    _refill(container, content)

        return apply

    def restore(self) -> None:
        for table, children in self._children:  # A call may swap one layer for another.
            table.update(children)
        for member in self.members.values():
            value, content = member.value, self.contents.get(id(member.value))
            if torch.is_tensor(content) and not is_same(content, value):
                value.resize_as_(content).copy_(content)
            elif isinstance(content, _CONTAINERS) and not _holds_the_same(value, content):
                _refill(value, content)
        if any(isinstance(part, torch.jit.ScriptModule) for part in self._module.modules()):
            now = members_of(self._module)
            for name, member in self.members.items():
                if name in now and now[name].value is not member.value:
                    member.replace(member.value)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)


def _is_writable(value: Any) -> bool:
    if not torch.is_tensor(value) or isinstance(value, torch.nn.Parameter):
        return False
    is_plain = not torch.nn.parameter.is_lazy(value) and value.layout == torch.strided
    return is_plain and not value.is_inference() and not value.is_meta


def _holds_the_same(now: Any, before: Any) -> bool:
    def items(container: Any) -> list[int]:
        return [*map(id, container), *map(id, container.values() if isinstance(now, dict) else ())]

    return items(now) == items(before)


def is_same(a: Any, b: Any) -> bool:
    """Whether two values are equal, with NaN equal to NaN."""
    if a is b or not (torch.is_tensor(a) and torch.is_tensor(b)):
        return a is b or (type(a) is type(b) and a == b)
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


class WeightKeeper(TorchDispatchMode):
    """Copies a parameter just before an operator first writes to it, and restores it on leaving."""

    # Such as `cond`, whose branches may not write to their operands.
    supports_higher_order_operators = True

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        weights = (w for w in module.parameters() if not torch.nn.parameter.is_lazy(w))
        self._weights = {storage_of(weight): weight for weight in weights}
        self.written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for tensor in written_by(operator, args, kwargs or {}):
            if (key := storage_of(tensor)) in self._weights and key not in self.written:
                self.written[key] = self._weights[key], self._weights[key].detach().clone()
        return operator(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for weight, content in self.written.values():
            weight.data.copy_(content)


def storage_of(tensor: torch.Tensor) -> int:
    with contextlib.suppress(RuntimeError):  # A sparse or a nested tensor has none.
        return int(tensor.untyped_storage()._cdata)
    return id(tensor)


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return
    for position, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            yield from filter(torch.is_tensor, tree_leaves(value))
