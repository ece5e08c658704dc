"""New kernels: a formula for one element, which the planner fuses, or a procedure of loops."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm_ffi.serialization import from_json_graph_str, to_json_graph_str

from pipeline.importer.tensors.dtypes import empty_view, storage_dtype, tensor_type
from pipeline.importer.tensors.host_formulas import host_formula
from pipeline.importer.tensors.sizes import Shape, Size, product
from pipeline.importer.tensors.tensor import Builder, Tensor
from targets.tir.device_layer import CHECK
from targets.tir.procedures import Array, Index, procedure_function
from targets.tir.scalars import (
    Scalar,
    any_of,
    as_expression,
    clamp,
    converted,
    dtype_of,
    is_symbolic,
    larger,
    unflattened,
)

Reducer = Literal["sum", "product", "max", "min"]

# Integers that are read back from the device are cut to this, so that sums of them cannot overflow.
_MAX_INTEGER = 2**48


@contextmanager
def reading(builder: Builder, declare: Callable[..., Any]) -> Iterator[dict[Tensor, Any]]:
    """Collect the tensors whose elements a kernel reads, each with its stand-in."""
    inputs: dict[Tensor, Any] = {}

    def read(tensor: Tensor, index: Index) -> Scalar:
        if tensor.is_empty:
            return as_expression(0, storage_dtype(tensor.dtype))
        if tensor not in inputs:
            shape = [as_expression(size) for size in tensor.shape]
            inputs[tensor] = declare(shape, storage_dtype(tensor.dtype), f"input{len(inputs)}")
        source, at = inputs[tensor], [as_expression(i, "int64") for i in index]
        return source(*at) if isinstance(source, te.Tensor) else tirx.BufferLoad(source, at)

    builder.read = read
    yield inputs


def _add_kernel(
    builder: Builder, name: str, function: tirx.PrimFunc, inputs: Sequence[Tensor]
) -> tuple[relax.GlobalVar, list[relax.Expr]]:
    """The kernel in the module, and what it takes before its results."""
    parameters, count = list(function.params), len(inputs)
    dimensions = [size for parameter in parameters for size in parameter.shape]
    given = {size for size in dimensions if isinstance(size, tvm.ir.Var)}
    used = [v for part in (*dimensions, function.body) for v in tirx.analysis.undefined_vars(part)]
    sizes = [v for v in dict.fromkeys(used) if v in builder.sizes and v not in given]
    parameters[count:count] = sizes
    function = tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)
    # The copy has variables of its own, which TVM's fusion relies on.
    copy = from_json_graph_str(to_json_graph_str(function.without_attr("global_symbol")))
    return builder.module.add_func(copy, name), [*map(builder.value, inputs), *sizes]


def call_kernel(
    builder: Builder,
    name: str,
    function: tirx.PrimFunc,
    inputs: Sequence[Tensor],
    results: Sequence[tuple[str, Shape]],
) -> list[Tensor]:
    """`function` takes the inputs and then the results. Other sizes that it uses are added."""
    kinds = [tensor_type(dtype, shape) for dtype, shape in results]
    call = relax.call_tir(*_add_kernel(builder, name, function, inputs), kinds)
    if len(results) == 1:
        return [builder.emit(call, results[0][0])]
    whole = builder.bind(call)
    return [builder.emit(relax.TupleGetItem(whole, i), r[0]) for i, r in enumerate(results)]


def compute(
    builder: Builder,
    name: str,
    shape: Sequence[Size],
    element: Callable[..., Scalar],
    dtype: str | None = None,
) -> Tensor:
    """The tensor whose elements are `element(*index)`. `dtype` is theirs unless it is given."""
    shape = builder.shape(shape)

    def formula(*index: Scalar) -> Scalar:
        return as_expression(element(*index), dtype and storage_dtype(dtype))

    with reading(builder, te.placeholder) as inputs:
        result = te.compute([as_expression(size) for size in shape], formula, name)
    dtype = dtype or str(result.dtype)
    if any(not is_symbolic(size) and size == 0 for size in shape):
        return empty(builder, dtype, shape)
    function = te.create_prim_func([*inputs.values(), result], "int64")
    return call_kernel(builder, name, function, list(inputs), [(dtype, shape)])[0]


def procedure(
    builder: Builder,
    name: str,
    results: Sequence[tuple[str, Sequence[Size]]],
    write: Callable[..., None],
) -> list[Tensor]:
    """`write` gets an `Array` for each (dtype, shape) of `results`, and emits the statements."""
    specs = [(dtype, builder.shape(shape)) for dtype, shape in results]
    return call_kernel(builder, name, *_procedure_function(builder, specs, write), specs)


def procedure_in_place(
    name: str,
    target: Tensor,
    write: Callable[[Array], None],
    first_inputs: Sequence[Tensor] = (),
    attributes: Mapping[str, str] | None = None,
) -> relax.Expr:
    """A call that has yet to be bound. Nothing may read what `target` held once it has run."""
    builder, spec = target.builder, (target.dtype, target.shape)

    def statements(array: Array) -> None:
        for each in first_inputs:
            builder.read(each, (0,) * each.rank)
        write(array)

    function, inputs = _procedure_function(builder, [spec], statements)
    symbol, arguments = _add_kernel(builder, name, function.with_attr(attributes or {}), inputs)
    given = [*arguments, builder.value(target)]
    return relax.call_tir_inplace(symbol, given, len(arguments), tensor_type(*spec))


def _procedure_function(
    builder: Builder, specs: Sequence[tuple[str, Shape]], write: Callable[..., None]
) -> tuple[tirx.PrimFunc, list[Tensor]]:
    """With the tensors that it reads."""
    outputs = [
        tirx.decl_buffer([as_expression(s) for s in shape], storage_dtype(dtype), f"result{i}")
        for i, (dtype, shape) in enumerate(specs)
    ]
    with reading(builder, tirx.decl_buffer) as inputs:

        def statements() -> list[Any]:
            write(*map(Array, outputs))
            return [*inputs.values(), *outputs]

        return procedure_function(statements), list(inputs)


def empty(builder: Builder, dtype: str, shape: Shape) -> Tensor:
    """A tensor with no elements."""
    if not any(map(is_symbolic, shape)):
        return builder.known(np.empty(shape, dtype))
    return builder.emit(empty_view(dtype, shape), dtype)


def _identity(reducer: Reducer, dtype: str) -> Scalar:
    if reducer in ("sum", "product"):
        return as_expression(int(reducer == "product"), dtype)
    return tirx.min_value(dtype) if reducer == "max" else tirx.max_value(dtype)


@functools.cache
def _combiner(reducer: Reducer) -> Any:
    if reducer == "product":
        return te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t), name="product")
    return getattr(te, reducer)


def reduce(
    builder: Builder,
    name: str,
    shape: Sequence[Size],
    extents: Sequence[Size],
    term: Callable[[Index, Index], Scalar],
    reducer: Reducer = "sum",
) -> Tensor:
    """Each element combines `term(index, step)` over the steps. `max` and `min` take integers."""
    extents = builder.shape(extents)

    def element(*index: Scalar) -> Scalar:
        steps = [
            size if not is_symbolic(size) and size <= 1 else None for size in extents
        ]  # fmt: skip
        axes = [
            te.reduce_axis((as_expression(0), as_expression(size)), f"step{position}")
            for position, size in enumerate(extents)
            if steps[position] is None
        ]
        remaining = iter(axes)
        value = as_expression(
            term(index, tuple(next(remaining).var if s is None else 0 for s in steps))
        )
        if 0 in steps:
            return _identity(reducer, dtype_of(value))
        return _combiner(reducer)(value, axis=axes) if axes else value

    return compute(builder, name, shape, element)


def host_elements(tensor: Tensor) -> list[Scalar] | None:
    """Its elements as numbers or as formulas of sizes, or None if only a kernel can tell them."""
    if tensor.known is None:
        return None
    elements = [host_formula(element) for element in tensor.known.ravel().tolist()]
    return None if any(element is None for element in elements) else elements


def integers(tensor: Tensor, role: str, signed: bool = True) -> list[Size]:
    """The elements, for use as sizes. If they are not known, the run reads them from the device.

    TVM takes every size to be non-negative, so a signed number is the difference of two.
    """
    builder = tensor.builder
    if (elements := host_elements(tensor)) is not None:
        return [converted(e, "int64") if is_symbolic(e) else int(e) for e in elements]
    count = product(tensor.static(axis, f"the length of {role}") for axis in range(tensor.rank))

    def part(position: Scalar) -> Scalar:
        value = converted(tensor[unflattened(position % count, tensor.shape)], "int64")
        value = clamp(value, -_MAX_INTEGER, _MAX_INTEGER)
        return larger(value * (1 - 2 * (position // count)), 0)

    def read_back() -> list[Size]:
        parts = compute(builder, "sizes", [count * (1 + signed)], part)
        sizes = [builder.new_size(high=_MAX_INTEGER) for _ in range(parts.shape[0])]
        kind = relax.ShapeType(sizes)
        call = relax.call_pure_packed(
            "vm.builtin.tensor_to_shape",
            builder.value(parts),
            ty_args=relax.ShapeType(ndim=len(sizes)),
        )
        binding = relax.MatchCast(relax.DataflowVar("sizes", kind), builder.bind(call), kind)
        builder.scope.bindings.append(binding)
        return [sizes[i] - sizes[count + i] for i in range(count)] if signed else sizes

    return list(builder.once(("integers", tensor, signed), read_back)) if count else []


def integer(tensor: Tensor, role: str, signed: bool = True) -> Size:
    values = integers(tensor, role, signed)
    tensor.builder.require(len(values) == 1, f"{role} must be one number")
    return values[0]


def truth(tensor: Tensor, role: str) -> Scalar:
    """A tensor of one bool as a condition: True, False or an expression."""
    if (elements := host_elements(tensor)) is not None and len(elements) == 1:
        (value,) = elements
        return tensor.builder.sizes.decided(value) if is_symbolic(value) else bool(value)
    if any(map(is_symbolic, tensor.shape)):
        tensor.builder.require(
            as_expression(product(tensor.shape)).equal(1), f"{role} must be one value"
        )
        tensor = tensor.builder.relabel(tensor, [1] * tensor.rank)
    return integer(tensor, role, signed=False) > 0


def require_none(
    builder: Builder, shape: Sequence[Size], is_wrong: Callable[..., Scalar], complaint: str
) -> None:
    """Fail the run if `is_wrong(*index)` holds anywhere in `shape`.

    On a GPU the run first goes on to its end, so that the host need not wait here. Later kernels
    must therefore stay inside their tensors whatever the wrong values are.
    """
    found = reduce(
        builder, "check", (), shape, lambda _, i: as_expression(is_wrong(*i), "int32"), "max"
    )
    if not builder.on_gpu:
        builder.require(integer(found, "a check", signed=False) < 1, complaint)
        return
    message, kind = tvm.ir.StringImm(builder.marked(complaint)), relax.AnyType()
    call = relax.call_pure_packed(CHECK, builder.value(found), message, ty_args=kind)
    # A match is never removed as dead.
    check = relax.MatchCast(relax.DataflowVar("check", kind), builder.module.normalize(call), kind)
    builder.scope.bindings.append(check)


def require_entries(builder: Builder, size: Size, lookups: Sequence[Size], complaint: str) -> None:
    """Goes with `require_none`. A wrong index is clamped, and an empty table has nowhere for it."""
    if builder.on_gpu and is_symbolic(size):
        builder.require(any_of(size > 0, *(count < 1 for count in lookups)), complaint)
