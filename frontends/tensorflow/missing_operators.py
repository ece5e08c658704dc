"""Operators of ordinary models that tf2onnx lacks, written in those that it has.

This happens inside tf2onnx, because it cannot move a transpose past an operator that it does not
know.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tf2onnx import utils


class _Writer:
    """Adds element-wise TensorFlow nodes that are shaped and typed like one being replaced."""

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node = graph, node
        self._dtype, self._shape = graph.get_dtype(node.output[0]), graph.get_shape(node.output[0])

    def __call__(self, operator: str, *inputs: str | float) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        made = self.graph.make_node(
            operator, names, skip_conversion=False, op_name_scope=self.node.name,
            shapes=[self._shape], dtypes=[self._dtype],
        )  # fmt: skip
        return str(made.output[0])

    def _constant(self, value: float) -> str:
        array = np.array(value, utils.map_onnx_to_numpy_type(self._dtype))
        return str(self.graph.make_const(utils.make_name(self.node.name), array).output[0])


def _gelu(op: _Writer, x: str) -> str:
    if op.node.get_attr_value("approximate", False):
        cubic = op("Add", x, op("Mul", op("Mul", op("Mul", x, x), x), 0.044715))
        curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op("Erf", op("Mul", x, math.sqrt(0.5)))
    return op("Mul", op("Mul", x, 0.5), op("Add", curve, 1.0))


_FORMULAS: dict[str, Callable[[_Writer, str], str]] = {
    "Erfc": lambda op, x: op("Add", op("Neg", op("Erf", x)), 1.0),
    # Unlike exp(x) - 1, this keeps its digits near zero.
    "Expm1": lambda op, x: op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1.0)),
    "TFL_GELU": _gelu,
}


def write_missing_operators(graph: Any, nodes: list[Any]) -> list[Any]:
    for node in list(nodes):
        if formula := _FORMULAS.get(node.type):
            result = formula(_Writer(graph, node), node.input[0])
            node.type = "Identity"
            node.attr.clear()
            graph.replace_inputs(node, [result])
    return list(graph.get_nodes())
