"""Read TVM's scalar expressions as terms."""

import operator
from collections.abc import Callable

import tvm
from tvm import tirx

from targets.ir.dtypes import INDEX, DType
from targets.ir.expressions import Buffer
from targets.ir.tasks import Declined
from targets.ir.terms import (
    DIVISION_OPS,
    MATH_OPS,
    Axis,
    Binary,
    Branch,
    Call,
    Cast,
    Constant,
    Element,
    Load,
    Op,
    Placeholder,
    Select,
    Symbol,
    Term,
    Unary,
    Value,
    binary,
    constant,
    dtype_of,
    unary,
)
from targets.ir.traversal import walk

# TIR's node for each operation that has one. Its operands are called `a` and `b`.
TIR_NODES = {
    Op.ADD: tirx.Add, Op.SUBTRACT: tirx.Sub, Op.MULTIPLY: tirx.Mul, Op.DIVIDE: tirx.Div,
    Op.REMAINDER: tirx.Mod, Op.FLOOR_DIVIDE: tirx.FloorDiv, Op.FLOOR_MOD: tirx.FloorMod,
    Op.MIN: tirx.Min, Op.MAX: tirx.Max, Op.EQUAL: tirx.EQ, Op.UNEQUAL: tirx.NE, Op.LESS: tirx.LT,
    Op.LESS_EQUAL: tirx.LE, Op.GREATER: tirx.GT, Op.GREATER_EQUAL: tirx.GE, Op.AND: tirx.And,
    Op.OR: tirx.Or, Op.NOT: tirx.Not, Op.BIT_AND: tirx.BitwiseAnd, Op.BIT_OR: tirx.BitwiseOr,
    Op.BIT_XOR: tirx.BitwiseXor, Op.BIT_NOT: tirx.BitwiseNot, Op.SHIFT_LEFT: tirx.LShift,
    Op.SHIFT_RIGHT: tirx.RShift,
}  # fmt: skip
OP_OF_NODE = {node: op for op, node in TIR_NODES.items()}
_POLYNOMIAL = {Op.ADD: operator.add, Op.SUBTRACT: operator.sub, Op.MULTIPLY: operator.mul}
# By their names in TVM and in C.
_FUNCTIONS = {
    op.value + suffix: op for op in (*MATH_OPS, Op.MAXIMUM, Op.MINIMUM) for suffix in ("", "f")
}


def sigmoid(x: Value) -> Term:
    one, negative = constant(1, dtype_of(x)), binary(Op.MULTIPLY, x, constant(-1, dtype_of(x)))
    return binary(Op.DIVIDE, one, binary(Op.ADD, one, unary(Op.EXP, negative)))


def sigmoid_argument(term: Term) -> Value | None:
    """The float32 value that this term is the `sigmoid` of, if there is one."""
    match term:
        case Binary(Op.DIVIDE, "float32", right=Binary(right=Unary(value=Binary(left=x)))):
            return x if term is sigmoid(x) else None
    return None


def parse(
    expression: tvm.ir.Expr,
    variable: Callable[[tvm.ir.Var], Value],
    load: Callable[[Buffer, tuple[Value, ...]], Value],
) -> Value:
    """`variable` and `load` give the leaves. Raises `Declined` for a form that terms lack."""

    # By address, since TVM takes equal numbers of different types for equal keys.
    done: dict[int, tuple[tvm.ir.Expr, Value]] = {}

    def read(node: tvm.ir.Expr) -> Value:
        if (address := node.__chandle__()) not in done:
            done[address] = node, convert(node)
        return done[address][1]

    def convert(node: tvm.ir.Expr) -> Value:
        dtype = str(node.ty)
        if isinstance(node, tvm.ir.Var):
            return variable(node)
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return constant(node.value, dtype)
        if isinstance(node, tvm.ir.TensorLoad):
            return load(node.source, tuple(_as(INDEX, read(i)) for i in node.indices))
        if isinstance(node, tirx.Cast):
            return _as(dtype, read(node.value))
        if isinstance(node, tirx.Select):
            condition, *choices = map(read, (node.condition, node.true_value, node.false_value))
            kind = Branch if _relies_on(condition, choices) else Select
            return _choice(kind, dtype, condition, *choices)
        if isinstance(node, tvm.ir.Call):
            return _call(node, dtype, read)
        if (op := OP_OF_NODE.get(type(node))) is None:
            raise Declined(f"its formula has a TIR {type(node).__name__}")
        if op in (Op.NOT, Op.BIT_NOT):
            return Unary(op, dtype, read(node.a))
        if dtype == INDEX and op in _POLYNOMIAL:
            return _POLYNOMIAL[op](read(node.a), read(node.b))
        return Binary(op, dtype, read(node.a), read(node.b))

    return read(expression)


def _choice(
    kind: type[Select | Branch], dtype: DType, condition: Value, if_true: Value, if_false: Value
) -> Term:
    assert isinstance(condition, Term)  # Only int64 values are plain numbers.
    return kind(dtype, condition, if_true, if_false)


def _relies_on(condition: Value, choices: list[Value]) -> bool:
    """TVM simplifies a selection's choices as if only the chosen one were computed.

    So an index or a divisor may have lost a bound that the condition implies.
    """

    def leaves(*values: object) -> set[Term]:
        found = walk(*values, enters=lambda term: not isinstance(term, Element | Load | Axis))
        return {t for t in found if isinstance(t, Element | Load | Axis | Symbol | Placeholder)}

    def risky_part(term: Term) -> object:
        if isinstance(term, Binary) and term.op in DIVISION_OPS and "int" in term.dtype:
            return term.right
        return term.operands if isinstance(term, Element | Load) else ()

    tested = {term for term in leaves(condition) if "int" in term.dtype}
    return bool(tested) and any(tested & leaves(risky_part(term)) for term in walk(*choices))


def _as(dtype: DType, value: Value) -> Value:
    if dtype_of(value) == dtype:
        return value
    if dtype == INDEX and isinstance(value, Constant) and value.dtype == "int32":
        return int(value.number)
    return Cast(dtype, value)


def _call(node: tvm.ir.Expr, dtype: DType, read: Callable[[tvm.ir.Expr], Value]) -> Value:
    full_name, arguments = str(node.op.name), list(node.args)
    name = full_name.rpartition(".")[2]
    if is_extern := name == "call_pure_extern":
        name = full_name = str(arguments.pop(0).value)
    elif node.op.get_attr("TCallEffectKind") != tirx.CallEffectKind.Pure.value:
        raise Declined(f"its formula calls {full_name}, which has side effects")
    operands = [read(argument) for argument in arguments]
    if name == "opaque":  # Nothing simplifies terms, so they need no hiding.
        return operands[0]
    if name == "if_then_else":
        return _choice(Branch, dtype, *operands)
    if name == "sigmoid":
        return sigmoid(*operands)
    if op := _FUNCTIONS.get(name):
        return Unary(op, dtype, *operands) if op in MATH_OPS else Binary(op, dtype, *operands)
    return Call(dtype, full_name, tuple(operands), is_intrinsic=not is_extern)
