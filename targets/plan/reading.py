"""Read a Relax node as a formula: from the table of operators here, or from its own TIR."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from targets.graph.nodes import Node, array_of
from targets.graph.symbols import Symbols
from targets.ir.dtypes import INDEX
from targets.ir.expressions import Buffer
from targets.ir.indexing import own_axes
from targets.ir.tasks import Declined
from targets.ir.terms import (
    MATH_OPS,
    REDUCTION_OPS,
    Axis,
    Binary,
    Call,
    Cast,
    Element,
    Op,
    Polynomial,
    Select,
    Shape,
    Symbol,
    Term,
    Value,
    binary,
    constant,
    dtype_of,
    reduce,
    unary,
)
from targets.ir.traversal import find_all, substituted, walk
from targets.plan.formulas import Formula, view_formula
from targets.tir.loops import PROCEDURE
from targets.tir.parsing import OP_OF_NODE, parse, sigmoid


def _leaky(x: Value, slope: Value) -> Term:
    is_negative = Binary(Op.LESS, "bool", x, constant(0, dtype_of(x)))
    return Select(dtype_of(x), is_negative, binary(Op.MULTIPLY, x, slope), x)


def _intrinsic(function: Callable[[tvm.ir.Expr], tvm.ir.Expr]) -> Callable[[Value], Term]:
    def call(x: Value) -> Term:
        return Call(dtype_of(x), str(function(tirx.Var("x", dtype_of(x))).op.name), (x,))

    return call


_ARITHMETIC = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.MAXIMUM, Op.MINIMUM)
# By Relax operator. These are the formulas for floats.
_ELEMENTWISE: dict[str, Callable[..., Term]] = {
    **{op.value: functools.partial(binary, op) for op in _ARITHMETIC},
    **{op.value: functools.partial(unary, op) for op in MATH_OPS},
    **{name: _intrinsic(getattr(tirx, name)) for name in ("abs", "floor", "ceil", "sqrt")},
    **{name: _intrinsic(getattr(tirx, name)) for name in ("sin", "cos")},
    "negative": lambda x: binary(Op.MULTIPLY, x, constant(-1, dtype_of(x))),
    "nn.relu": lambda x: binary(Op.MAXIMUM, x, constant(0, dtype_of(x))),
    "sigmoid": sigmoid,
}


def computes(node: Node) -> bool:
    """Whether it may need a kernel, as tuples, sizes and checks of them do not."""
    if node.op is None:
        return isinstance(node.binding, relax.MatchCast) and isinstance(
            node.var.ty, relax.TensorType
        )
    return node.op.startswith("call_tir") or isinstance(node.var.ty, relax.TensorType)


def formula_of(node: Node, module: tvm.IRModule, symbols: Symbols) -> Formula:
    """Raises `Declined` for a node that is no formula."""
    if node.op in ("call_tir", "call_tir_inplace") and PROCEDURE in module[node.args[0]].attrs:
        raise Declined("its operator is written as explicit loops, which are not fused")
    if (shape := symbols.shape(node.var)) is None:
        is_tuple = isinstance(node.var.ty, relax.TupleType)
        raise Declined("it has several results" if is_tuple else "its result's shape is not known")
    if 0 in shape:
        raise Declined("its result is empty")
    if isinstance(node.binding, relax.MatchCast):  # The same tensor, under equal sizes.
        source = node.binding.value
        if not isinstance(source, relax.Var | tvm.ir.GenericConst) or symbols.shape(source) is None:
            raise Declined("the shape of its input is not known")
        return view_formula(source, shape, own_axes(shape))
    reader = _Reader(node, shape, symbols)
    return reader.kernel(module[node.args[0]]) if node.op == "call_tir" else reader.operator()


class _Reader:
    def __init__(self, node: Node, shape: Shape, symbols: Symbols) -> None:
        self._node, self._shape, self._symbols = node, shape, symbols
        self._axes, self._dtype = own_axes(shape), str(node.var.ty.dtype)
        self._inputs: list[relax.Expr] = []

    def _read(self, value: relax.Expr, index: Sequence[Value]) -> Value:
        """An element of an input, which is broadcast to the index."""
        if (shape := self._symbols.shape(value)) is None:
            raise Declined("the shape of an input is not known")
        if isinstance(value, tvm.ir.GenericConst) and math.prod(shape) == 1:
            return constant(array_of(value).item(), str(value.ty.dtype))
        if not any(value.same_as(known) for known in self._inputs):
            self._inputs.append(value)
        position = next(i for i, known in enumerate(self._inputs) if value.same_as(known))
        pairs = zip(index[len(index) - len(shape) :], shape, strict=True)
        return Element(str(value.ty.dtype), position, tuple(0 if n == 1 else i for i, n in pairs))

    def _formula(self, body: Value) -> Formula:
        """It leaves out the inputs that only chose a position on an axis of 1."""
        reads = find_all(Element, body)
        used = sorted({read.source for read in reads})
        if len(used) < len(self._inputs):
            moved: dict[Term, Value] = {}
            for read in reads:
                index = tuple(substituted(i, moved) for i in read.index)
                moved[read] = Element(read.dtype, used.index(read.source), index)
            body = substituted(body, moved)
        return Formula(self._shape, self._dtype, tuple(self._inputs[i] for i in used), body)

    def operator(self) -> Formula:
        node, axes = self._node, self._axes
        if node.op in _ELEMENTWISE:
            return self._formula(_ELEMENTWISE[node.op](*(self._read(x, axes) for x in node.args)))
        match node.op:
            case "nn.leakyrelu":
                slope = constant(float(node.attrs.alpha), self._dtype)
                return self._formula(_leaky(self._read(node.args[0], axes), slope))
            case "nn.prelu":
                slope = self._read(node.args[1], [axes[int(node.attrs.axis)]])
                return self._formula(_leaky(self._read(node.args[0], axes), slope))
            case "permute_dims":
                index = [axes[node.permutation.index(i)] for i in range(len(axes))]
                return self._formula(self._read(node.args[0], index))
            case "concat":
                parts = tuple(node.args[0].fields)
                axis = int(node.attrs.axis)
                if axis < len(axes) - 2 and all(part.same_as(parts[0]) for part in parts):
                    return self._tiled(parts[0], axis, len(parts))
                return Formula(self._shape, self._dtype, parts, 0, "concat", axis)
            case "nn.softmax":
                return self._softmax(node.args[0], int(node.attrs.axis) % len(axes))
            case "matmul":
                return self._matmul(*node.args)
        raise Declined(f"the planner has no formula for Relax's {node.op}")

    def _tiled(self, source: relax.Expr, position: int, copies: int) -> Formula:
        """Copies of one tensor side by side, which is one way to repeat an attention's heads."""
        index = list[Value](self._axes)
        length = self._symbols.size(source.ty.shape.values[position])
        if copies > 1:
            index[position] = Binary(Op.REMAINDER, INDEX, index[position], length)
        return self._formula(self._read(source, index))

    def _softmax(self, source: relax.Expr, position: int) -> Formula:
        dtype, axes = self._dtype, self._axes
        first, second = (Axis(name, self._shape[position]) for name in ("largest", "sum"))

        def at(i: Value) -> Value:
            return self._read(source, (*axes[:position], i, *axes[position + 1 :]))

        largest = reduce(Op.MAX, constant(-math.inf, dtype), [first], at(first))

        def power(i: Value) -> Term:
            return unary(Op.EXP, binary(Op.SUBTRACT, at(i), largest))

        total = reduce(Op.ADD, constant(0, dtype), [second], power(second))
        scale = binary(Op.DIVIDE, constant(1, dtype), total)
        formula = self._formula(binary(Op.MULTIPLY, power(axes[position]), scale))
        is_last = position == len(axes) - 1 and formula.inputs
        return dataclasses.replace(formula, kind="softmax") if is_last else formula

    def _matmul(self, left: relax.Expr, right: relax.Expr) -> Formula:
        *batch, row, column = self._axes
        step = Axis("step", self._symbols.size(left.ty.shape.values[-1]))
        factors = self._read(left, (*batch, row, step)), self._read(right, (*batch, step, column))
        wide = [x if dtype_of(x) == self._dtype else Cast(self._dtype, x) for x in factors]
        term = Binary(Op.MULTIPLY, self._dtype, wide[0], wide[1])
        formula = self._formula(reduce(Op.ADD, constant(0, self._dtype), [step], term))
        return dataclasses.replace(formula, kind="matmul") if len(self._inputs) == 2 else formula

    def kernel(self, function: tirx.PrimFunc) -> Formula:
        """Read a TIR function of one block, such as a tensor expression gives."""
        block, result = _only_block(function), function.params[-1]
        arguments = dict(
            zip(function.params, [*self._node.args[1].fields, self._node.var], strict=True)
        )
        leaves = self._sizes_in(arguments)
        spatial = [a.var for a in block.iter_vars if a.iter_type == tirx.IterVar.DataPar]
        store = block.body
        steps: list[Axis] = []
        # A scalar's block may have one axis of length 1.
        if store.indices and not tvm_ffi.structural_equal(list(store.indices), spatial):
            raise Declined("it does not write each element in its place")
        leaves |= dict(zip(spatial, self._axes or [0] * len(spatial), strict=True))

        def variable(var: tvm.ir.Var) -> Value:
            if var not in leaves:
                raise Declined(f"its formula depends on {var}, which is no size of its tensors")
            return leaves[var]

        def load(buffer: Buffer, index: tuple[Value, ...]) -> Value:
            if buffer.same_as(result):
                raise Declined("it reads its own result")
            return self._read(arguments[buffer], index)

        for step in (a for a in block.iter_vars if a.iter_type != tirx.IterVar.DataPar):
            extent = parse(tirx.Cast("int64", step.dom.extent), variable, load)
            if not _is_plain(extent):  # Such as the length that a strided convolution leaves.
                extent = self._size_of_axis(step.dom.extent, arguments)
            if (
                not _is_plain(extent)
                or parse(tirx.Cast("int64", step.dom.min), variable, load) != 0
            ):
                raise Declined("a reduction's range is not a size")
            steps.append(Axis(("step", len(steps)), extent))
            leaves[step.var] = steps[-1]
        if block.init is None and not steps:
            return self._formula(parse(store.value, variable, load))
        combine, total = OP_OF_NODE.get(type(store.value)), getattr(store.value, "a", None)
        is_total = isinstance(total, tvm.ir.TensorLoad) and total.source.same_as(result)
        if combine not in REDUCTION_OPS or not is_total or block.init is None:
            raise Declined("its reduction is not a sum, a product, a maximum or a minimum")
        start, term = (parse(x, variable, load) for x in (block.init.value, store.value.b))
        return self._formula(reduce(combine, start, steps, term))

    def _size_of_axis(self, extent: tvm.ir.Expr, arguments: dict[tvm.ir.Var, relax.Expr]) -> Value:
        """The graph's own term for the size of an argument's axis that is this long."""
        for parameter, argument in arguments.items():
            if not tvm.ir.is_prim_var(parameter) and (shape := self._symbols.shape(argument)):
                for own, size in zip(parameter.shape, shape, strict=True):
                    if tvm_ffi.structural_equal(own, extent):
                        return size
        raise Declined("a reduction's range is not a size")

    def _sizes_in(self, arguments: dict[tvm.ir.Var, relax.Expr]) -> dict[tvm.ir.Var, Value]:
        pairs = []
        for parameter, argument in arguments.items():
            if tvm.ir.is_prim_var(parameter):
                pairs.append((parameter, argument))
            elif self._symbols.shape(argument) is not None:
                pairs += zip(parameter.shape, argument.ty.shape.values, strict=True)
        return {own: self._symbols.size(x) for own, x in pairs if isinstance(own, tvm.ir.Var)}


def _is_plain(size: Value) -> bool:
    return all(isinstance(term, Polynomial | Symbol) for term in walk(size))


def _only_block(function: tirx.PrimFunc) -> s_tir.SBlock:
    statement, blocks = function.body, []
    while isinstance(statement, tirx.For | s_tir.SBlockRealize):
        blocks += [statement.block] if isinstance(statement, s_tir.SBlockRealize) else []
        statement = getattr(statement, "block", statement).body
    if "tirx.is_scheduled" in function.attrs or not isinstance(statement, tirx.BufferStore):
        raise Declined("it is not one nest of loops")
    if (
        not blocks
        or not statement.same_as(blocks[-1].body)
        or not statement.buffer.same_as(function.params[-1])
    ):
        raise Declined("it is not one block")
    return blocks[-1]
