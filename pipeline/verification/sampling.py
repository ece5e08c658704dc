"""Seeded inputs that are valid for a model: indices within their tables, and no zero divisors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Integral

import numpy as np
import onnx

from frontends.traversal import all_nodes
from pipeline.errors import UsageError
from pipeline.runtime.signature import TensorSpec

# Sizes for dynamic axes. A batch above 1 shows mix-ups between items; 32 survives most poolings.
BATCH_SIZE = 2
AXIS_SIZE = 32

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


def check_seed(seed: int) -> None:
    if not isinstance(seed, Integral) or seed < 0:
        raise UsageError(f"{seed!r} is not a seed.\nUse a whole number, 0 or more.")


def sample_inputs(
    model: onnx.ModelProto, specs: Sequence[TensorSpec], seed: int
) -> Iterator[dict[str, np.ndarray]]:
    """First floats of both signs; then positive ones, for a model that takes a log or a root."""
    sizes: dict[str, int] = {}
    for spec in specs:
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str):
                sizes.setdefault(size, AXIS_SIZE if axis else BATCH_SIZE)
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
