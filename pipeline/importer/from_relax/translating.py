"""Walk a Relax function, and compute each of its values again with our own tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import tvm
from tvm import relax, tirx

from pipeline.errors import PipelineError
from pipeline.importer.from_relax.call import Call, Declined, Value
from pipeline.importer.from_relax.operators import OPERATORS
from pipeline.importer.from_relax.symbolic_sizes import SymbolicSizes
from pipeline.importer.from_relax.tir.calling import call_function
from pipeline.importer.tensors.control import branch, define
from pipeline.importer.tensors.dtypes import NATIVE_DTYPES, tensor_type
from pipeline.importer.tensors.elementwise import cast
from pipeline.importer.tensors.failures import Contradiction, Unsupported
from pipeline.importer.tensors.kernels import truth
from pipeline.importer.tensors.tensor import Builder, Tensor
from targets.graph.nodes import array_of
from targets.tir.scalars import as_expression, is_symbolic, plain

# For each variable, the node of the model that it belongs to, and that node's operator.
NodeNames = Mapping[relax.Var, tuple[str, str]]
# For some variables, another way to their value. It is given a function that evaluates others.
Replacements = Mapping[relax.Var, Callable[[Callable[[relax.Expr], Value]], Value]]

_USE_OPERATORS = "Express it in other Relax operators, or as a TIR function."
_MAX_CALL_DEPTH = 32
# They say where a value lies or how it is differentiated, and do not change it.
_HINTS = (
    "builtin.stop_lift_params", "grad.end_checkpoint", "grad.no_grad", "grad.start_checkpoint",
    "hint_on_device", "to_vdevice", "wrap_param",
)  # fmt: skip


class Untranslatable(Exception):
    """A node, its operator, why it cannot be compiled, and what to do."""

    def __init__(self, node: str, operator: str, reason: str, remedy: str) -> None:
        super().__init__(f'{operator} in "{node}": {reason}.')
        self.remedy = remedy


def translate(
    module: tvm.IRModule,
    function: relax.Function,
    arguments: Sequence[Value],
    builder: Builder,
    names: NodeNames | None = None,
    replacements: Replacements | None = None,
) -> Value:
    """The function's result. Without `names`, each binding is a node, named as its variable."""
    builder.node = ("the inputs", "function")
    try:
        return _Frame(module, builder, names, replacements or {}, depth=0).call(function, arguments)
    except (Unsupported, Contradiction) as cause:
        remedy = getattr(cause, "remedy", "Check that the model allows the inputs' shapes.")
        raise Untranslatable(*builder.node, str(cause), remedy) from cause
    except (PipelineError, MemoryError):
        raise
    except Exception as error:  # TVM tells of a call that it cannot define in many ways.
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise Untranslatable(*builder.node, reason, _USE_OPERATORS) from error


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [""])[0][:300].rstrip(".")


def tensors_in(value: Value, builder: Builder) -> list[Tensor]:
    """Nested tuples in order, with each shape and number as a tensor."""
    if isinstance(value, tuple):
        return [tensor for field in value for tensor in tensors_in(field, builder)]
    if isinstance(value, Tensor):
        return [value]
    return [builder.known(value, "float32" if isinstance(value, float) else None)]


def nested(kind: tvm.ir.Type, leaves: Iterator[Value]) -> Value:
    """The next of the `leaves`, in the tuples that a value of this type has."""
    if isinstance(kind, relax.TupleType):
        return tuple([nested(field, leaves) for field in kind.fields])
    return next(leaves)


def operator_name(value: relax.Expr) -> str:
    if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op):
        return str(value.op.name).removeprefix("relax.")
    return type(value).__name__


def _written_shape(kind: tvm.ir.Type) -> list[Value] | None:
    holder = kind.shape if isinstance(kind, relax.TensorType) else kind
    is_written = isinstance(holder, relax.ShapeExpr | relax.ShapeType) and holder.values is not None
    return list(holder.values) if is_written else None


class _Frame:
    """One call of one function."""

    def __init__(
        self,
        module: tvm.IRModule,
        builder: Builder,
        names: NodeNames | None,
        replacements: Replacements,
        depth: int,
    ) -> None:
        self._module, self._builder, self._names, self._depth = module, builder, names, depth
        self._replacements = replacements
        self._values: dict[relax.Var, Value] = {}
        self._sizes = SymbolicSizes(builder)

    def call(self, function: relax.Function, arguments: Sequence[Value]) -> Value:
        self._match([p.ty for p in function.params], arguments)
        for parameter, argument in zip(function.params, arguments, strict=True):
            self._define(parameter, argument)
        return self._value(function.body)

    def _define(self, var: relax.Var, value: Value) -> None:
        self._values[var] = value
        if tvm.ir.is_prim_var(var):
            self._sizes.define([var], [value])

    def _match(self, kinds: Sequence[tvm.ir.Type], values: Sequence[Value]) -> None:
        written: list[Value] = []
        actual: list[Value] = []
        pending = list(zip(kinds, values, strict=True))
        for kind, value in pending:
            if isinstance(kind, relax.TupleType):
                pending += zip(kind.fields, value, strict=True)
            elif (shape := _written_shape(kind)) is not None:
                sizes = value.shape if isinstance(value, Tensor) else value
                self._builder.require(len(shape) == len(sizes), "a tensor has the wrong rank")
                written += shape
                actual += sizes
        self._sizes.match(written, actual, "a size is not the one that the module declares")

    def _bind(self, binding: relax.Binding) -> None:
        var = binding.var
        if self._names is None:
            self._builder.node = (str(var.name), operator_name(binding.value))
        else:
            self._builder.node = self._names.get(var, self._builder.node)
        replacement = self._replacements.get(var)
        value = replacement(self._value) if replacement else self._value(binding.value)
        if isinstance(binding, relax.MatchCast):
            self._match([binding.ty], [value])
        elif isinstance(value, Tensor) and (shape := _written_shape(var.ty)):
            self._sizes.define(shape, value.shape)
        self._define(var, value)

    def _value(self, expression: relax.Expr) -> Value:
        if isinstance(expression, relax.Var) and expression in self._values:
            return self._values[expression]
        if isinstance(expression, tvm.ir.StringImm):
            return str(expression.value)
        if isinstance(expression, tvm.ir.GenericConst):
            return self._builder.once(
                ("constant", expression), lambda: self._builder.known(constant_array(expression))
            )
        if isinstance(expression, relax.ShapeExpr):
            return [*map(self._sizes.value, expression.values)]
        if isinstance(expression, relax.Tuple):
            return tuple(map(self._value, expression.fields))
        if isinstance(expression, relax.TupleGetItem):
            return self._value(expression.tuple_value)[expression.index]
        if isinstance(expression, relax.SeqExpr):
            for block in expression.blocks:
                for binding in block.bindings:
                    self._bind(binding)
            return self._value(expression.body)
        if isinstance(expression, relax.If):
            return self._branch(expression)
        if isinstance(expression, relax.Call) and not tvm.ir.is_prim_expr(expression):
            return self._called(expression)
        if tvm.ir.is_prim_expr(expression):
            return self._sizes.value(expression)
        raise Unsupported(f"it uses a {type(expression).__name__} as a value", _USE_OPERATORS)

    def _branch(self, choice: relax.If) -> Value:
        builder, sides = self._builder, (choice.true_branch, choice.false_branch)
        holds = truth(tensors_in(self._value(choice.cond), builder)[0], "the condition")
        if not is_symbolic(holds):
            return self._value(sides[0 if holds else 1])

        def routine(side: relax.Expr) -> Value:
            with self._sizes.inner_scope():
                return define(builder, [], lambda *_: tensors_in(self._value(side), builder))

        yes, no = map(routine, sides)
        kinds = [[(r.dtype, len(r.shape)) for r in each.results] for each in (yes, no)]
        if kinds[0] != kinds[1]:
            raise Unsupported("its branches differ in type or rank", "Make them agree.")
        return nested(choice.ty, iter(branch(builder, holds, yes, no)))

    def _called(self, call: relax.Call) -> Value:
        if isinstance(call.op, relax.GlobalVar):
            return self._inlined(self._module, self._module[call.op], map(self._value, call.args))
        name = operator_name(call)
        if name in ("call_tir", "call_tir_with_grad"):
            return self._called_tir(call)
        if name in ("Call", "call_pure_packed", "call_dps_packed"):
            return self._called_packed(call)
        arguments = [*map(self._value, call.args)]
        if name in _HINTS:
            return arguments[0]
        if name == "assert_op":
            holds = truth(tensors_in(arguments[0], self._builder)[0], "the condition")
            texts = (text for text in arguments[1:] if isinstance(text, str) and text != "{}")
            self._builder.require(holds, " ".join(["an assertion fails.", *texts]).rstrip("."))
            return ()
        if name in OPERATORS:
            dtype = call.ty.dtype if isinstance(call.ty, relax.TensorType) else None
            context = Call(self._builder, call.attrs, None if dtype is None else str(dtype))
            try:
                return _as_declared(OPERATORS[name](context, *arguments), call.ty)
            except Declined:
                pass
        return self._defined_by_tvm(call, arguments)

    def _inlined(self, module: tvm.IRModule, function: relax.Function, arguments: Value) -> Value:
        if not isinstance(function, relax.Function) or self._depth > _MAX_CALL_DEPTH:
            raise Unsupported("it calls a function that is recursive, or not Relax", _USE_OPERATORS)
        return _Frame(module, self._builder, {}, {}, self._depth + 1).call(function, [*arguments])

    def _called_tir(self, call: relax.Call) -> Value:
        is_tuple, results = isinstance(call.ty, relax.TupleType), []
        for kind in call.ty.fields if is_tuple else [call.ty]:
            shape = self._builder.shape([*map(self._sizes.value, kind.shape.values)])
            results.append((str(kind.dtype), shape))
        function, arguments = self._module[call.args[0]], self._value(call.args[1])
        tensors = call_function(self._builder, function, arguments, results)
        return tuple(tensors) if is_tuple else tensors[0]

    def _called_packed(self, call: relax.Call) -> Value:
        callee, *arguments = call.args if isinstance(call.op, tvm.ir.Op) else (call.op, *call.args)
        name = str(getattr(callee, "global_symbol", "a local function"))
        if name != "vm.builtin.tensor_to_shape":
            raise Unsupported(f"it calls {name}, which a compiled model lacks", _USE_OPERATORS)
        context = Call(self._builder, None, None)
        return OPERATORS["tensor_to_shape"](context, *map(self._value, arguments))

    def _defined_by_tvm(self, call: relax.Call, arguments: Sequence[Value]) -> Value:
        """Have TVM write the one call as TIR, for the shapes that its arguments really have."""
        tensors: dict[relax.Var, Tensor] = {}
        sizes: dict[object, tvm.ir.Var] = {}

        def stand_in(value: Value, written: relax.Expr | None = None) -> relax.Expr:
            if isinstance(value, Tensor):
                if value.rank == 0 and value.constant is not None:
                    return relax.const(value.constant)
                kind = tensor_type(value.dtype, [*map(size, value.shape)])
                tensors[var := relax.Var("argument", kind)] = value
                return var
            if isinstance(value, tuple):
                return relax.Tuple([*map(stand_in, value)])
            if isinstance(value, list):
                return relax.ShapeExpr([*map(size, value)])
            return size(value) if written is None or is_symbolic(value) else written

        def size(value: Value) -> Value:
            if not is_symbolic(value):
                return as_expression(value)
            return sizes.setdefault(self._builder.size(value), tirx.Var("size", "int64"))

        fields = [*map(stand_in, arguments, call.args)]
        given = relax.Var("sizes", relax.ShapeType([*sizes.values()]))
        maker = relax.BlockBuilder()
        with maker.function("main", [given, *tensors]):
            maker.emit_func_output(maker.emit(relax.Call(call.op, fields, call.attrs)))
        module = relax.transform.LegalizeOps()(maker.get())
        bindings = [binding for block in module["main"].body.blocks for binding in block.bindings]
        if operator_name(call) in (operator_name(binding.value) for binding in bindings):
            raise Unsupported("neither we nor TVM can compile this form of it", _USE_OPERATORS)
        return self._inlined(module, module["main"], [list(sizes), *tensors.values()])


def constant_array(constant: relax.Expr) -> Value:
    """Numpy cannot view the types that it lacks, such as bfloat16."""
    is_native = str(constant.ty.dtype) in NATIVE_DTYPES
    return array_of(constant) if is_native else constant.value.numpy()


def _as_declared(value: Value, kind: tvm.ir.Type) -> Value:
    """With the type that Relax infers. Declines a result whose shape differs from that."""
    if isinstance(kind, relax.TupleType):
        return tuple(_as_declared(*pair) for pair in zip(value, kind.fields, strict=True))
    if not isinstance(kind, relax.TensorType):
        return value
    if (shape := _written_shape(kind)) is not None:
        pairs = zip(map(plain, shape), value.shape, strict=False)
        numbers = [pair for pair in pairs if not any(map(is_symbolic, pair))]
        if len(shape) != value.rank or any(a != b for a, b in numbers):
            raise Declined
    return value if kind.dtype is None else cast(value, str(kind.dtype))
