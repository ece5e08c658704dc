"""Give the TorchScript tracer the formulas of `formulas.py`, in place of its own translations."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from frontends.pytorch.operators.formulas import FORMULAS, aten

# The formulas need Round, and Equal on floats.
_OLDEST_OPSET = 11
_AXES_AS_INPUT = 18
_ELEMENTWISE = (
    "atan2", "expm1", "floor_divide", "log1p", "logaddexp", "logaddexp2", "remainder", "sign",
)  # fmt: skip
# What sizes are made with, and what keeps them from being negative.
_KEEPS_SIGN = (
    "aten::Int", "aten::__getitem__", "aten::add", "aten::floor_divide", "aten::floordiv",
    "aten::mul", "prim::NumToTensor",
)  # fmt: skip
_MEAN, _SUM = 1, 2

# A value of the exporter's graph. A symbolic function gives None to leave a node to the tracer.
Value = Any
Symbolic = Callable[..., Value | None]


def _scalar_types() -> Any:
    from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

    return JitScalarType


def _method(operator: str, reflected: bool = False, **attributes: int) -> Any:
    def method(self: "_Traced", *others: Any) -> "_Traced":
        operands = (*others, self) if reflected else (self, *others)
        return self.node(operator, *operands, **attributes)

    return method


@dataclass(frozen=True, eq=False)
class _Traced:
    """Stands in for a tensor in a formula, and adds its nodes. Numbers take the type `dtype`."""

    graph: Any
    value: Value
    dtype: torch.dtype

    def node(self, operator: str, *operands: Any, **attributes: Any) -> "_Traced":
        def value(x: Any) -> Value:
            if isinstance(x, _Traced):
                return x.value
            return self.graph.op("Constant", value_t=torch.tensor(x, dtype=self.dtype))

        result = self.graph.op(operator, *map(value, operands), **attributes)
        return _Traced(self.graph, result, self.dtype)

    def to(self, dtype: torch.dtype) -> "_Traced":
        return self.node("Cast", self, to_i=_scalar_types().from_dtype(dtype).onnx_type())

    def isinf(self) -> "_Traced":
        return self.abs() > torch.finfo(self.dtype).max

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), _: Any = None) -> Any:
        first = next(x for x in args if isinstance(x, _Traced))
        if function is torch.ones_like:
            return first.node("Identity", 1)
        return first.node({torch.where: "Where", torch.maximum: "Max"}[function], *args)

    __add__, __radd__ = _method("Add"), _method("Add", reflected=True)
    __sub__, __rsub__ = _method("Sub"), _method("Sub", reflected=True)
    __mul__, __rmul__ = _method("Mul"), _method("Mul", reflected=True)
    __lt__, __gt__, __eq__ = _method("Less"), _method("Greater"), _method("Equal")
    __and__, __or__, __xor__ = _method("And"), _method("Or"), _method("Xor")
    __invert__, __truediv__, fmod = _method("Not"), _method("Div"), _method("Mod", fmod_i=1)
    abs, atan, exp, log = _method("Abs"), _method("Atan"), _method("Exp"), _method("Log")
    ceil, floor, round = _method("Ceil"), _method("Floor"), _method("Round")
    reciprocal = _method("Reciprocal")


def _result_type(graph: Any, operands: tuple[Value, ...]) -> torch.dtype | None:
    """A trace records it. In a scripted module it follows from the operands, if they have types."""
    types = _scalar_types()

    def type_of(value: Value) -> torch.dtype | None:
        found = types.from_value(value, types.UNDEFINED)
        return None if found == types.UNDEFINED else found.dtype()

    def sample(value: Value) -> Any:
        if isinstance(_constant(value), float):  # A Python number, held as a double.
            return 1.0
        return torch.zeros([] if value.type().dim() == 0 else [1], dtype=type_of(value))

    node = graph.original_node
    if isinstance(node.output().type(), torch.TensorType) and (dtype := type_of(node.output())):
        return dtype
    if not all(map(type_of, operands)):
        return None
    samples = [*map(sample, operands)][:2]
    return torch.result_type(samples[0], samples[-1])


def _on_floats(formula: Callable[..., Any], graph: Any, *operands: Value) -> Value | None:
    """Halves compute in float32."""
    dtype = _result_type(graph, operands)
    if dtype is None or not dtype.is_floating_point:
        return None
    wide = torch.promote_types(dtype, torch.float32)
    return formula(*(_Traced(graph, x, wide).to(wide) for x in operands)).to(dtype).value


def _constant(value: Value) -> Any:
    from torch.onnx import symbolic_helper

    node = value.node()
    if node.mustBeNone() or node.kind() not in ("onnx::Constant", "prim::Constant"):
        return None
    found = symbolic_helper._node_get(node, "value")
    return found.tolist() if isinstance(found, torch.Tensor) else found


def _is_never_negative(value: Value) -> bool:
    kind, number = value.node().kind(), _constant(value)
    if kind == "aten::size" or (isinstance(number, int) and number >= 0):
        return True
    return kind in _KEEPS_SIGN and all(map(_is_never_negative, value.node().inputs()))


def _floor_divide(graph: Any, a: Value, b: Value) -> Value | None:
    """The tracer rounds toward zero. That is right for sizes, and keeps their formulas plain."""
    if (floats := _on_floats(FORMULAS[aten.floor_divide], graph, a, b)) is not None:
        return floats
    dtype = _result_type(graph, (a, b))
    if dtype is None or all(map(_is_never_negative, [*graph.original_node.inputs()][:2])):
        return None
    dividend, divisor = (_Traced(graph, x, dtype).to(dtype) for x in (a, b))
    return ((dividend - dividend.node("Mod", dividend, divisor)) / divisor).value


def _divide(graph: Any, a: Value, b: Value, rounding: Value | None = None) -> Value | None:
    def truncated(a: _Traced, b: _Traced) -> _Traced:
        quotient = a / b
        return quotient.node("Where", quotient < 0, quotient.ceil(), quotient.floor())

    formulas = {"floor": FORMULAS[aten.floor_divide], "trunc": truncated}
    formula = None if rounding is None else formulas.get(_constant(rounding))
    return formula and _on_floats(formula, graph, a, b)


def _product(graph: Any, _: Value, left: Value, right: Value, beta: Value, alpha: Value) -> Value:
    """With a `beta` of 0 the addend counts for nothing, even if it is NaN."""
    if _constant(beta) != 0:
        return None
    return _on_floats(lambda a, b, scale: a.node("MatMul", a, b) * scale, graph, left, right, alpha)


def _logistic_loss(
    graph: Any, logits: Value, targets: Value, weight: Value, positive: Value, reduction: Value
) -> Value | None:
    def loss(x: _Traced, y: _Traced) -> _Traced:
        def factor(given: Value) -> Any:
            return 1 if given.node().mustBeNone() else _Traced(graph, given, x.dtype).to(x.dtype)

        softplus = FORMULAS[aten.logaddexp](x * -1, x.node("Identity", 0))
        each = ((1 - y) * x + (1 + y * (factor(positive) - 1)) * softplus) * factor(weight)
        operator = {_MEAN: "ReduceMean", _SUM: "ReduceSum"}.get(_constant(reduction))
        return each.node(operator, each, keepdims_i=0) if operator else each

    return _on_floats(loss, graph, logits, targets)


def _diagonal(graph: Any, x: Value, *arguments: Value) -> Value | None:
    """The tracer multiplies by an identity matrix, which spreads an infinity as NaN."""
    (offset, *axes), rank = map(_constant, arguments), x.type().dim()
    if None in (offset, rank, *axes):
        return None
    axes = [axis % rank for axis in axes]
    order = [axis for axis in range(rank) if axis not in axes] + axes
    whole = _Traced(graph, x, torch.int64)  # Its constants are sizes.
    node, starts = whole.node, [max(-offset, 0), max(offset, 0)]
    rest = node("ReduceMin", node("Gather", node("Shape", whole), axes) - starts)
    length = node("Where", rest < 0, 0, rest)
    square = node("Transpose", node("Slice", whole, starts, length + starts, axes), perm_i=order)
    count = length * length
    shape = node("Concat", [0] * (rank - 2), count, axis_i=0) if rank > 2 else count
    return node("Slice", node("Reshape", square, shape), [0], count, [-1], length + 1).value


def _copy(graph: Any, target: Value, source: Value, _non_blocking: Value) -> Value:
    """As in `buffer.copy_(x)`."""
    kind = _scalar_types().from_value(target).onnx_type()
    return graph.op("Expand", graph.op("Cast", source, to_i=kind), graph.op("Shape", target))


def _repeat_interleave(graph: Any, x: Value, repeats: Value, *arguments: Value) -> Value | None:
    """The tracer's own repeats along the wrong axis, if that is counted from the end."""
    count, axis = _constant(repeats), _constant(arguments[0]) if arguments else None
    if not (isinstance(count, int) and count > 0 and isinstance(axis, int) and axis < 0):
        return None
    zero, one, times, which = (
        graph.op("Constant", value_t=torch.tensor(number)) for number in (0, 1, count, axis)
    )
    length = graph.op("Mul", graph.op("Gather", graph.op("Shape", x), which), times)
    places = graph.op("Div", graph.op("Range", zero, length, one), times)
    return graph.op("Gather", x, places, axis_i=axis)


def _rms_norm(graph: Any, x: Value, shape: Value, weight: Value, epsilon: Value) -> Value | None:
    """The tracer has none. Without an epsilon, PyTorch takes that of the type it computes in."""
    if not isinstance(sizes := _constant(shape), list):
        return None

    def normalized(x: _Traced, gain: Any = 1) -> _Traced:
        axes = [*range(-len(sizes), 0)]
        if graph.opset < _AXES_AS_INPUT:
            mean = x.node("ReduceMean", x * x, axes_i=axes)
        else:
            mean = _Traced(graph, x.value, torch.int64).node("ReduceMean", x * x, axes)
        small = torch.finfo(x.dtype).eps if epsilon.node().mustBeNone() else _constant(epsilon)
        return x / x.node("Sqrt", x.node("Add", mean, small)) * gain

    return _on_floats(normalized, graph, x, *([] if weight.node().mustBeNone() else [weight]))


_SYMBOLICS: dict[str, Symbolic] = {
    **{name: functools.partial(_on_floats, FORMULAS[getattr(aten, name)]) for name in _ELEMENTWISE},
    **dict.fromkeys(("addmm", "baddbmm"), _product),
    "binary_cross_entropy_with_logits": _logistic_loss,
    "copy": _copy,
    "diagonal": _diagonal,
    "div": _divide,
    **dict.fromkeys(("floor_divide", "floordiv"), _floor_divide),
    "repeat_interleave": _repeat_interleave,
    "rms_norm": _rms_norm,
}


def formula_symbolics(opset: int) -> dict[str, Symbolic]:
    """Our symbolic functions. An operator for which the user has registered one keeps that."""
    from torch.onnx._internal.torchscript_exporter.registration import registry

    for version in range(_OLDEST_OPSET, opset + 1):  # The tracer would register them only later.
        importlib.import_module(
            f"torch.onnx._internal.torchscript_exporter.symbolic_opset{version}"
        )

    def or_else(ours: Symbolic, name: str, theirs: Symbolic | None) -> Symbolic:
        def symbolic(graph: Any, *arguments: Value) -> Value:
            if (result := ours(graph, *arguments)) is not None:
                return result
            if theirs is None:
                raise torch.onnx.errors.UnsupportedOperatorError(name, opset, None)
            return theirs(graph, *arguments)

        return symbolic

    symbolics = {}
    for operator, ours in _SYMBOLICS.items() if opset >= _OLDEST_OPSET else ():
        group = registry.get_function_group(name := f"aten::{operator}")
        theirs = group and group.get(opset)
        if theirs is None or theirs.__module__.startswith("torch.onnx"):
            symbolics[name] = or_else(ours, name, theirs)
    return symbolics
