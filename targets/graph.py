"""A Relax function as a list of nodes with their users, for the planners to read."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

# Stands for a dynamic batch when shapes are compared. Above 1, so that it never broadcasts.
NOMINAL_BATCH = 2

RESHAPES = ("reshape", "expand_dims", "squeeze")


@dataclass(frozen=True)
class Extents:
    """A float32 tensor's shape. If `batched`, its first dimension is known only at run time."""

    shape: tuple[int, ...]
    batched: bool = False


@dataclass(frozen=True, eq=False)
class Node:
    """One binding. `op` is the operator's name without `relax.`; other values have none."""

    position: int
    binding: relax.Binding
    op: str | None

    @property
    def var(self) -> relax.Var:
        return self.binding.var

    @property
    def args(self) -> list[relax.Expr]:
        return list(self.binding.value.args)

    @property
    def attrs(self) -> Any:
        return self.binding.value.attrs

    @property
    def permutation(self) -> tuple[int, ...]:
        """The axes of a `permute_dims`, counted from the front."""
        rank = self.var.ty.ndim
        axes = self.attrs.axes
        return tuple(int(a) % rank for a in (reversed(range(rank)) if axes is None else axes))


def extents_of(value: relax.Expr) -> Extents | None:
    """None unless `value` is a non-empty float32 tensor whose shape is static but for the batch."""
    kind = value.ty
    if not isinstance(kind, relax.TensorType) or str(kind.dtype) != "float32":
        return None
    if not isinstance(kind.shape, relax.ShapeExpr):
        return None
    sizes = [int(s) if isinstance(s, tirx.IntImm) else None for s in kind.shape.values]
    if None in sizes[1:] or 0 in sizes:
        return None
    return Extents(tuple(size or NOMINAL_BATCH for size in sizes), batched=None in sizes)


def relax_functions(
    module: tvm.IRModule, dataflow_only: bool = False
) -> Iterator[tuple[relax.GlobalVar, relax.Function]]:
    """Those that compute are one dataflow block. The others only branch, loop and call."""
    for symbol, function in sorted(module.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(function, relax.Function) and "Primitive" not in function.attrs:
            kinds = [type(block) for block in function.body.blocks]
            if not dataflow_only or kinds == [relax.DataflowBlock]:
                yield symbol, function


def with_bindings(function: relax.Function, bindings: list[relax.Binding]) -> relax.Function:
    body = relax.SeqExpr([relax.DataflowBlock(bindings)], function.body.body)
    body = relax.BlockBuilder().normalize(body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def array_of(constant: relax.Expr) -> np.ndarray:
    """A view, not a copy."""
    return np.from_dlpack(constant.value)


def bindings_of(function: relax.Function) -> Iterator[relax.Binding]:
    for block in function.body.blocks:
        yield from block.bindings


def variables_in(value: relax.Expr) -> list[relax.Var]:
    return [v for v in relax.analysis.free_vars(value) if not tvm.ir.is_prim_var(v)]


class Graph:
    def __init__(self, function: relax.Function) -> None:
        self.function = function
        self.nodes: list[Node] = []
        self.users: dict[relax.Var, list[Node]] = defaultdict(list)
        self._constants: dict[relax.Var, np.ndarray] = {}
        for position, binding in enumerate(bindings_of(function)):
            node = Node(position, binding, _operator_name(binding))
            if (folded := self._fold(node)) is not None:
                self._constants[node.var] = folded
                continue
            self.nodes.append(node)
            for var in variables_in(binding.value):
                self.users[var].append(node)

    def constant(self, value: relax.Expr) -> np.ndarray | None:
        """The value as an array, if it is known at compile time."""
        if isinstance(value, tvm.ir.GenericConst):
            return array_of(value)
        if isinstance(value, tirx.FloatImm | tirx.IntImm):
            return np.asarray(value.value)
        return self._constants.get(value)

    def is_folded(self, value: relax.Expr) -> bool:
        """Whether this is a variable whose binding was replaced by a constant."""
        return value in self._constants

    def _fold(self, node: Node) -> np.ndarray | None:
        """Rearrange the weights and biases that the importer wraps in reshapes and transposes."""
        if node.op not in (*RESHAPES, "permute_dims") or not (extents := extents_of(node.var)):
            return None
        if (array := self.constant(node.args[0])) is None or extents.batched:
            return None
        if node.op == "permute_dims":
            return array.transpose(node.permutation)
        return array.reshape(extents.shape)


def _operator_name(binding: relax.Binding) -> str | None:
    value = binding.value
    is_call = isinstance(binding, relax.VarBinding) and isinstance(value, relax.Call)
    if is_call and isinstance(value.op, tvm.ir.Op):
        return str(value.op.name).removeprefix("relax.")
    return None
