"""What a converter of a Relax operator is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from pipeline.importer.node import Node, contract_of
from pipeline.importer.operators import NEWEST_OPSET, OPERATORS
from pipeline.importer.tensors.tensor import Builder, Tensor

# A tensor, a number or formula of sizes, a shape as a list of those, a tuple of values, or text.
Value = Any
# Takes the `Call`, and then the operator's arguments.
Converter = Callable[..., Value]


class Declined(Exception):
    """This form of the operator is left to TVM's own definition."""


@dataclass(frozen=True)
class Call:
    """One use of an operator. `dtype` is that of its result, if that is one tensor."""

    builder: Builder
    attrs: Any
    dtype: str | None

    def onnx(self, operator: str, *inputs: Value, **attributes: Any) -> Tensor:
        """Compute as this ONNX operator does. An input may be a number, or a list of sizes."""
        return self.onnx_outputs(1, operator, *inputs, **attributes)[0]

    def onnx_outputs(
        self, count: int, operator: str, *inputs: Value, **attributes: Any
    ) -> tuple[Tensor, ...]:
        convert, builder = OPERATORS["", operator], self.builder
        wanted = (True,) * count
        node = Node(builder, builder.node[0], NEWEST_OPSET, wanted, _no_graphs, lambda: True)
        given = [x if x is None or isinstance(x, Tensor) else builder.known(x) for x in inputs]
        given += [None] * (len(contract_of(convert).inputs) - len(given))
        results = convert(node, *given, **attributes)
        return results[:count] if isinstance(results, tuple) else (results,)

    def number(self, value: Value, dtype: str) -> Tensor:
        """A scalar argument as a tensor."""
        if isinstance(value, int | float):
            return self.builder.known(np.asarray(value), dtype)
        return self.builder.known(value, dtype)


def _no_graphs(*_: object) -> NoReturn:
    raise Declined


def whole_numbers(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, values))


def decline_unless(condition: object) -> None:
    if not condition:
        raise Declined
