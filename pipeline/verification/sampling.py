"""Seeded inputs that are valid for a model: indices within their tables, and no zero divisors."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from frontends.traversal import all_nodes
from pipeline.runtime.signature import TensorSpec, format_shape

Inputs = dict[str, np.ndarray]

# Sizes for a dynamic first axis and for the others. Of each row, the first that the model takes is
# used. A batch above 1 shows mix-ups between items, and unequal sizes those between axes. A trace
# can freeze the size that it saw, so the rows have none in common.
_SIZES = (
    ((2, 32), (2, 224), (2, 8), (1, 32), (1, 1)),
    ((3, 64, 96), (3, 64), (3, 16), (3, 256), (3, 5), (1, 64), (1, 5)),
)

_KEEPS_VALUES = frozenset(
    {
        "Cast",
        "Concat",
        "Expand",
        "Flatten",
        "Identity",
        "Reshape",
        "Slice",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    }
)


def is_dynamic(specs: Sequence[TensorSpec]) -> bool:
    return any(isinstance(size, str) for spec in specs for size in spec.shape)


def shapes_of(inputs: Inputs) -> str:
    return ", ".join(f'"{name}" {format_shape(array.shape)}' for name, array in inputs.items())


def input_sets(
    model: onnx.ModelProto, specs: Sequence[TensorSpec], examples: Inputs | None, seed: int
) -> Iterator[Iterator[Inputs]]:
    """One set of candidates for each comparison: two if any axis is dynamic."""
    if examples is not None:
        yield iter([examples])
        if is_dynamic(specs):
            yield (_resized(specs, examples, factor) for factor in (2, 0.5, 1))
        return
    for row in _SIZES if is_dynamic(specs) else [_SIZES[0][:1]]:
        yield (inputs for sizes in row for inputs in sample_inputs(model, specs, seed, *sizes))


def _first_axes(specs: Sequence[TensorSpec]) -> set[int | str]:
    return {spec.shape[0] for spec in specs if spec.shape}


def _resized(specs: Sequence[TensorSpec], examples: Inputs, factor: float) -> Inputs:
    """The examples' own values, repeated or cut: random ones might not suit the model."""
    resized, first = dict(examples), _first_axes(specs)
    for spec in specs:
        for axis, name in enumerate(spec.shape):
            if isinstance(name, str) and (size := examples[spec.name].shape[axis]):
                wanted = size + 1 if name in first and factor != 0.5 else size
                wanted = wanted if name in first else max(1, int(size * factor))
                resized[spec.name] = resized[spec.name].take(range(wanted), axis, mode="wrap")
    return resized


def sample_inputs(
    model: onnx.ModelProto,
    specs: Sequence[TensorSpec],
    seed: int,
    batch: int = 2,
    *others: int,
) -> Iterator[Inputs]:
    """First floats of both signs; then positive ones, for a model that takes a log or a root.

    Dynamic first axes get the size `batch`, and the rest get `others` in turn.
    """
    names = dict.fromkeys(size for spec in specs for size in spec.shape if isinstance(size, str))
    first, supply = _first_axes(specs), itertools.cycle(others or _SIZES[0][0][1:])
    sizes = {name: batch if name in first else next(supply) for name in names}
    uses = _Uses(model)
    for lowest in (-1.0, 0.05):
        rng = np.random.default_rng(seed)
        inputs = {}
        for spec in specs:
            shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
            values: np.ndarray
            if np.dtype(spec.dtype).kind == "f":
                values = rng.uniform(lowest, 1, shape)
            else:
                values = rng.integers(*uses.integer_range(spec), shape)
                if _is_mask(spec) and values.ndim and values.size:
                    values[..., 0] = 1  # A row that attends to nothing has no defined result.
            inputs[spec.name] = np.asarray(values).astype(spec.dtype)
        yield inputs


def _is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower()


class _Uses:
    """What the graph does with an integer input."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self._users: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info):
            self._shapes.setdefault(
                value.name, [d.dim_value for d in value.type.tensor_type.shape.dim]
            )
        for node in all_nodes(graph):
            for position, name in enumerate(node.input):
                self._users[name].append((node, position))
            if node.op_type == "Constant":
                self._shapes[node.output[0]] = list(node.attribute[0].t.dims)

    def integer_range(self, spec: TensorSpec) -> tuple[int, int]:
        if spec.dtype == "bool" or _is_mask(spec):
            return 0, 2
        second_inputs = [node for node, position in self._reached(spec.name) if position == 1]
        if tables := [
            self._table_size(n)
            for n in second_inputs
            if n.op_type.startswith(("Gather", "Scatter"))
        ]:
            return 0, min(*tables, np.iinfo(spec.dtype).max)
        is_divisor = any(node.op_type in ("Div", "Mod") for node in second_inputs)
        if np.dtype(spec.dtype).itemsize == 1 and not is_divisor:
            return np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max + 1
        return 1, 8

    def _reached(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        pending, seen = [name], {name}
        while pending:
            for node, position in self._users[pending.pop()]:
                yield node, position
                if node.op_type in _KEEPS_VALUES and node.output[0] not in seen:
                    seen.add(node.output[0])
                    pending.append(node.output[0])

    def _table_size(self, node: onnx.NodeProto) -> int:
        """1 where the size is not known: index 0 is in every table."""
        shape = self._shapes.get(node.input[0]) or [1]
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        is_one_axis = not node.op_type.endswith("ND") and -len(shape) <= axis < len(shape)
        return max(1, shape[axis] if is_one_axis else min(shape))
