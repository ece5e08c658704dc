"""The frame that every hand-built kernel shares: its signature, and flat views of its tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from targets.ir.blocks.format import WORD
from targets.ir.conv_task import ConvTask
from targets.ir.dtypes import NumberFormat
from targets.ir.expressions import Buffer, Expr, in_kernel
from targets.ir.formula_task import Parameter
from targets.ir.indexing import product
from targets.ir.tasks import Task
from targets.ir.terms import Axis, Size, Symbol
from targets.ir.traversal import find_all
from targets.tir.scalars import as_expression

# Tells TVM's operator fusion to leave the function alone.
OPAQUE_PATTERN = 8
# The attribute that marks a function as ours.
HAND_BUILT = "tvm_pipeline.hand_built"
# Marks a function that runs once, when the model is loaded.
AT_LOAD = "tvm_pipeline.at_load"
# Marks a function of plain loops, whose parallel ones a GPU's back end must turn into launches.
PROCEDURE = "tvm_pipeline.procedure"


def passed_symbols(task: Task) -> list[Symbol]:
    """The dynamic sizes that the kernel cannot read off a tensor's shape.

    Their order is the same whatever their hints, so a kernel serves its task at any hints.
    """
    in_shapes = {size for parameter in task.parameters for size in parameter.shape}
    passed = (symbol for symbol in find_all(Symbol, task) if symbol not in in_shapes)
    return sorted(passed, key=lambda symbol: symbol.number)


def kernel_function(
    task: Task, body: Callable[[list[Buffer]], None], extra: Sequence[Parameter] = ()
) -> tirx.PrimFunc:
    """`body` gets the flat buffers, with the `extra` ones before the result. Bools are int8."""
    *inputs, result = task.parameters
    return _function([*inputs, *extra], passed_symbols(task), result, body)


def _function(
    inputs: Sequence[Parameter],
    symbols: Sequence[Symbol],
    result: Parameter,
    body: Callable[[list[Buffer]], None],
) -> tirx.PrimFunc:
    def dimension(size: Size) -> Expr:
        if isinstance(size, int):
            return T.int64(size)
        return in_kernel(size) if isinstance(size, Symbol) else tirx.Var("product", "int64")

    def declared(name: str, parameter: Parameter) -> Buffer:
        return T.arg(name, T.buffer([*map(dimension, parameter.shape)], parameter.dtype))

    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        T.func_attr({"tirx.noalias": True, "op_pattern": OPAQUE_PATTERN, "tirx.is_scheduled": True})
        T.func_attr({HAND_BUILT: True})
        arguments = [declared(f"input{i}", parameter) for i, parameter in enumerate(inputs)]
        for symbol in symbols:
            T.arg(f"size{symbol.number}", in_kernel(symbol))
        arguments.append(declared("result", result))
        with T.sblock("root"):  # Relax's analyses insist on a root block.
            T.reads()
            T.writes()
            body(
                [
                    flat_view(x, in_kernel(product(p.shape)))
                    for x, p in zip(arguments, (*inputs, result), strict=True)
                ]
            )
    return builder.get()


def flat_view(buffer: Buffer, count: Expr) -> Buffer:
    count = T.int64(count) if isinstance(count, int) and count >= 2**31 else count
    return T.decl_buffer((count,), str(buffer.dtype).replace("bool", "int8"), data=buffer.data)


@dataclass(frozen=True)
class ConvBuffers:
    """A convolution's tensors as flat buffers. `batch` is a number or a run-time value."""

    batch: Expr
    source: Buffer
    weights: Buffer
    operands: Sequence[Buffer]
    result: Buffer
    derived: Buffer | None = None


def conv_function(
    task: ConvTask,
    weight_count: int,
    body: Callable[[ConvBuffers], None],
    derived: Parameter | None = None,
    weight_format: NumberFormat | None = None,
) -> tirx.PrimFunc:
    """The stored weights are in the task's operand format, unless another is given."""

    def with_names(buffers: list[Buffer]) -> None:
        made = buffers.pop(-2) if derived else None
        source, *operands, weights, result = buffers
        body(ConvBuffers(in_kernel(task.shape.batch), source, weights, operands, result, made))

    dtype = (weight_format or task.types.operand).dtype
    stored = Parameter(WORD if task.blocks else dtype, (weight_count,))
    return kernel_function(task, with_names, [stored, derived] if derived else [stored])


def deriving_function(
    stored: Parameter, derived: Parameter, body: Callable[[Buffer, Buffer], None]
) -> tirx.PrimFunc:
    """The function of a `Derivation`. `body` gets the two buffers."""
    function = _function([stored], (), derived, lambda buffers: body(*buffers))
    return function.with_attr(AT_LOAD, True)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
        return
    with T.If(condition), T.Then():
        yield


def either(condition: Expr, yes: Callable[[], None], no: Callable[[], None]) -> None:
    if isinstance(condition, bool):
        return yes() if condition else no()
    with T.If(condition):
        with T.Then():
            yes()
        with T.Else():
            no()


@contextmanager
def loop(count: Expr) -> Iterator[Expr]:
    """Counts from 0, in 64 bits."""
    with T.serial(as_expression(0), as_expression(count, "int64")) as position:
        yield position


@contextmanager
def repeat_while(condition: Expr) -> Iterator[None]:
    with T.While(condition):
        yield


def let(value: Expr) -> Expr:
    return value if isinstance(value, int) else T.bind(value)


def unravel_index(index: Expr, *extents: Expr) -> list[Expr]:
    """Split an index that is not negative by these extents, lowest first, and then what remains."""
    found = []
    for extent in extents:
        found.append(let(tirx.truncmod(index, extent)))
        index = let(tirx.truncdiv(index, extent))
    return [*found, index]


def positions(index: Expr, axes: Sequence[Axis]) -> dict[Axis, Expr]:
    """Where on each axis a flat index lies."""
    inner_first = unravel_index(index, *(in_kernel(each.extent) for each in reversed(axes[1:])))
    return dict(zip(reversed(axes), inner_first, strict=False))
