"""The one kind of value that converters handle, and the Relax module that it belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax

from pipeline.errors import CHECK_END, CHECK_START
from pipeline.importer.tensors.dtypes import empty_view, shapeless_type, storage_dtype, tensor_type
from pipeline.importer.tensors.failures import Contradiction, Unsupported
from pipeline.importer.tensors.sizes import (
    MAX_SIZE,
    Shape,
    Size,
    Sizes,
    alike,
    is_simple,
    is_static,
    key_of,
    variables_of,
)
from targets.cpu.spec import CpuSpec
from targets.graph.provenance import Origins
from targets.tir.scalars import (
    Scalar,
    as_expression,
    choose,
    clamp,
    flat_index,
    is_symbolic,
    larger,
    plain,
    select,
)

# Larger tensors of sizes are computed on the device like any other.
MAX_SYMBOLIC_ELEMENTS = 64


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: "Tensor", *others: Any) -> "Tensor":
        return self.builder.apply(name, *((*others, self) if reflected else (self, *others)))

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """Its rank is always known. It has a variable of `scope`, or else its `known` elements.

    Those are numbers, or objects of which some are expressions of sizes, as Shape gives.
    Floats that were made from integers keep those, in `quantization`.
    """

    builder: "Builder"
    dtype: str
    shape: Shape
    known: np.ndarray | None = None
    var: relax.Var | None = None
    scope: "Scope | None" = None
    quantization: "Quantization | None" = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> np.ndarray | None:
        """The elements, if all are numbers."""
        return None if self.known is None or self.known.dtype == object else self.known

    @property
    def is_constant(self) -> bool:
        """Unlike `constant`, this does not make dequantized weights compute their floats."""
        return self.constant is not None

    @property
    def is_empty(self) -> bool:
        return any(not is_symbolic(size) and size == 0 for size in self.shape)

    def axis(self, axis: int, extra: int = 0) -> int:
        """Counted from the front, in a tensor of `extra` more dimensions."""
        rank = self.rank + extra
        if not -rank <= axis < rank:
            raise Contradiction(f"axis {axis} is out of range for {rank} dimensions")
        return axis % rank

    def static(self, axis: int, role: str) -> int:
        if is_symbolic(self.shape[axis]):
            raise Unsupported(
                f"{role} is known only at run time",
                "Pin the inputs with --input-shapes, or make it constant in the export.",
            )
        return int(self.shape[axis])

    def __getitem__(self, index: Any) -> Scalar:
        """One element, inside a kernel."""
        index = index if isinstance(index, tuple) else (index,)
        if self.known is not None and self.known.size:
            dtype = storage_dtype(self.dtype)
            if self.known.size == 1 or is_static(index):
                return as_expression(self.known.item(0 if self.known.size == 1 else index), dtype)
            if self.constant is None:
                elements = [as_expression(element, dtype) for element in self.known.flat]
                return choose(flat_index(index, self.shape), elements)
        return self.builder.read(self, index)

    __iter__ = None
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__, __invert__ = _operator("and"), _operator("or"), _operator("not")
    __mod__, __neg__ = _operator("modulo"), _operator("negative")


@dataclass(frozen=True, eq=False)
class Quantization:
    """The floats `(integers - zero) * scale`. The scale is float32.

    The scale and the zero point have no axes, or as many as the integers, to which they broadcast.
    With a `block_size`, they have one entry along `axis` for that many integers.
    """

    integers: Tensor
    scale: Tensor
    zero: Tensor | None = None
    axis: int = 0
    block_size: int = 0


@dataclass(eq=False)
class Scope:
    """One function: a single dataflow block, since only those are fused and given our kernels.

    What depends only on its parameters' sizes goes in `prologue`, out of the way of fusion.
    """

    sizes: list[tvm.ir.Var]
    parent: "Scope | None" = None
    prologue: list[relax.Binding] = field(default_factory=list)
    bindings: list[relax.Binding] = field(default_factory=list)
    late_sizes: set[tvm.ir.Var] = field(default_factory=set)
    captured: dict[Tensor, relax.Var] = field(default_factory=dict)
    remembered: dict[Hashable, Any] = field(default_factory=dict)


class Builder(ABC):
    """The module under construction. `builder.py` adds the operations, which build on this."""

    def __init__(
        self, after_copy: Callable[[], None] = lambda: None, cpu: CpuSpec | None = None
    ) -> None:
        """`after_copy` is called once a weight has been handed to TVM.

        `cpu` is the processor that the algorithms must suit. Without one, they suit a GPU.
        """
        self.cpu, self.on_gpu = cpu, cpu is None
        self.sizes = Sizes()
        self.scope = Scope([])
        self.module = relax.BlockBuilder()
        self.origins: Origins = {}
        # The model's node that is being converted, and its operator.
        self.node = ("", "")
        # Sizes of inputs that the import had to assume, and whether it chose between branches.
        self.pinned: dict[tvm.ir.Var, int] = {}
        self.has_chosen = False
        # The extra input of a model that draws random numbers, and the loops around this node.
        self.random_state: list[Tensor] = []
        self.iterations: list[Size] = []
        # For `caches.py`: each state's memory by its old value, and for a tensor that a kernel
        # could make in that memory, the old value and the kernel's call.
        self.states: dict[Tensor, Tensor] = {}
        self.writes_in_place: dict[Tensor, tuple[Tensor, relax.Expr]] = {}
        self.read: Callable[[Tensor, tuple[Scalar, ...]], Scalar]
        self._constants: dict[Tensor, relax.Expr] = {}
        self._after_copy = after_copy

    @abstractmethod
    def apply(self, name: str, *operands: Any) -> Tensor:
        """An element-wise function, which is what a tensor's arithmetic operators call."""

    @abstractmethod
    def computed(self, tensor: Tensor) -> Tensor:
        """A tensor of sizes, as the result of a kernel."""

    def known(self, values: Any, dtype: str | None = None) -> Tensor:
        """A tensor of numbers, or of expressions of sizes."""
        if not isinstance(values, np.ndarray | np.generic):
            elements = values if isinstance(values, list | tuple) else [values]
            array = np.empty(len(elements), object)
            for position, element in enumerate(elements):
                array[position] = element
            values = array if elements is values else array.reshape(())
            dtype = dtype or "int64"
        values, dtype = np.asarray(values), dtype or values.dtype.name
        if values.dtype == object:
            values = values.copy()
            for index in np.ndindex(values.shape):
                values[index] = plain(values[index])
        if values.dtype != object or not any(map(is_symbolic, values.flat)):
            with np.errstate(all="ignore"):
                values = values.astype(dtype, copy=False)
        return Tensor(self, dtype, values.shape, values)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave for this key before, in this function or one that has called it."""
        scope: Scope | None = self.scope
        while scope is not None:
            if key in scope.remembered:
                return scope.remembered[key]
            scope = scope.parent
        self.scope.remembered[key] = made = make()
        return made

    def value(self, tensor: Tensor) -> relax.Expr:
        """The tensor as the current function can name it."""
        if tensor.known is not None and tensor.is_empty:
            return self.bind(empty_view(tensor.dtype, tensor.shape))
        if tensor.constant is not None:
            if tensor not in self._constants:
                array = np.asarray(tensor.constant, storage_dtype(tensor.dtype), order="C")
                self._constants[tensor] = relax.const(tvm.runtime.tensor(array))
                self._after_copy()
            return self._constants[tensor]
        if tensor.known is not None:
            return self.value(self.once(("on the device", tensor), lambda: self.computed(tensor)))
        if tensor.scope is self.scope:
            return tensor.var
        if tensor not in self.scope.captured:
            self.scope.captured[tensor], local = self.parameter(tensor.dtype, tensor.shape)
            self.scope.remembered["captured", self.scope, tensor] = local
        return self.scope.remembered["captured", self.scope, tensor].var

    def parameter(self, dtype: str, shape: Shape) -> tuple[relax.Var, Tensor]:
        """A parameter whose type says only its rank, and the tensor that it is inside."""
        parameter = relax.Var("argument", shapeless_type(dtype, len(shape)))
        var = relax.DataflowVar("value", tensor_type(dtype, shape))
        self.scope.prologue.append(relax.MatchCast(var, parameter, var.ty))
        self.scope.sizes += [v for v in variables_of(shape) if v not in set(self.scope.sizes)]
        return parameter, Tensor(self, dtype, shape, var=var, scope=self.scope)

    def bind(self, expression: relax.Expr) -> relax.Var:
        normalized = self.module.normalize(expression)
        var = relax.DataflowVar("value", normalized.ty)
        self.scope.bindings.append(relax.VarBinding(var, normalized))
        self.origins[var] = self.node[:1]
        return var

    def emit(self, expression: relax.Expr, dtype: str) -> Tensor:
        """The result has the shape that Relax infers."""
        var = self.bind(expression)
        shape = tuple(plain(size) for size in var.ty.shape.values)
        return Tensor(self, dtype, shape, var=var, scope=self.scope)

    def match(self, expression: relax.Expr, dtype: str, shape: Sequence[Size | None]) -> Tensor:
        """Give a value this shape. A size of None is whatever the run finds there."""
        sizes = tuple(self.new_size() if size is None else size for size in shape)
        var = relax.DataflowVar("value", tensor_type(dtype, sizes))
        self.scope.bindings.append(relax.MatchCast(var, self.module.normalize(expression), var.ty))
        return Tensor(self, dtype, sizes, var=var, scope=self.scope)

    def relabel(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """The same tensor, under sizes that are known to equal its own."""
        if alike(tensor.shape, shape):
            return tensor
        return self.match(self.value(tensor), tensor.dtype, shape)

    def new_size(self, **bounds: Any) -> tvm.ir.Var:
        """A size that a binding in the function's body is about to define."""
        var = self.sizes.new(**bounds)
        self.scope.sizes.append(var)
        self.scope.late_sizes.add(var)
        return var

    def size(self, size: Size) -> Size:
        """A size as a shape may hold it: simplified, or else given a name."""
        if is_simple(size := self.sizes.simplified(size)):
            return size

        def name() -> Size:
            var, value = self.sizes.new(definition=size), self.sizes.simplified(larger(size, 0))
            # Passes would put a formula that they can see back in the place of its name.
            hidden = relax.call_pure_packed(
                "vm.builtin.copy", relax.ShapeExpr([value]), ty_args=relax.ShapeType(ndim=1)
            )
            if self._host_binding(hidden, relax.ShapeType([var]), value):
                self.scope.late_sizes.add(var)
            self.scope.sizes.append(var)
            return var

        return self.once(("size", key_of(size)), name)

    def signed(self, value: Scalar) -> Scalar:
        """A short form of a number of either sign. Simplifying nested formulas takes very long."""
        if is_simple(value):
            return value
        return self.size(clamp(value, 0, MAX_SIZE)) - self.size(clamp(-value, 0, MAX_SIZE))

    def shape(self, sizes: Sequence[Size]) -> Shape:
        return tuple(map(self.size, sizes))

    def require(self, condition: Scalar, complaint: str) -> None:
        """Stop the build, or else any run, in which the condition is false."""
        condition = self.sizes.decided(condition)
        if not is_symbolic(condition):
            if not condition:
                raise Contradiction(complaint)
            return

        def check() -> None:
            # The virtual machine has no assertion, but this check of a rank reports our text.
            message = tvm.ir.StringImm(self.marked(complaint))
            arguments = relax.ShapeExpr([]), select(condition, 0, 1), message
            call = relax.call_pure_packed(
                "vm.builtin.check_shape_info", *arguments, ty_args=relax.AnyType()
            )
            self._host_binding(call, relax.AnyType(), condition)

        self.once(("required", key_of(condition)), check)

    def marked(self, complaint: str) -> str:
        """The complaint with its node, marked so that the runtime finds it in TVM's message."""
        return f'{CHECK_START}node "{self.node[0]}" ({self.node[1]}): {complaint}{CHECK_END}'

    def _host_binding(self, value: relax.Expr, kind: tvm.ir.Type, reads: Scalar) -> bool:
        """A match is never removed as dead. Returns whether it had to wait for the body."""
        is_late = not self.scope.late_sizes.isdisjoint(variables_of([reads]))
        binding = relax.MatchCast(
            relax.DataflowVar("sizes", kind), self.module.normalize(value), kind
        )
        (self.scope.bindings if is_late else self.scope.prologue).append(binding)
        return is_late

    @contextmanager
    def inner_scope(self) -> Iterator[Scope]:
        outer = self.scope
        self.scope = Scope(list(outer.sizes), outer)
        try:
            yield self.scope
        finally:
            self.scope = outer

    def function(
        self, parameters: Sequence[relax.Var], result: relax.Expr, kind: tvm.ir.Type | None = None
    ) -> relax.Function:
        """Close the current scope."""
        result = self.module.normalize(result)
        output = relax.Var("output", result.ty)
        bindings = [*self.scope.prologue, *self.scope.bindings, relax.VarBinding(output, result)]
        body = self.module.normalize(relax.SeqExpr([relax.DataflowBlock(bindings)], output))
        return relax.Function(list(parameters), body, kind)
