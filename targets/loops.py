"""The frame that every hand-built kernel shares: its signature, and flat views of its tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from targets.convolution import ConvTask
from targets.epilogue import Expr
from targets.graph import Extents

# Tells TVM's operator fusion to leave the function alone.
OPAQUE_PATTERN = 8
# The attribute that marks a function as ours.
HAND_BUILT = "tvm_pipeline.hand_built"
# Marks a function of plain loops, whose parallel ones a GPU's back end must turn into launches.
PROCEDURE = "tvm_pipeline.procedure"


@dataclass(frozen=True)
class ConvBuffers:
    """A convolution's tensors as flat buffers. `batch` is a number or a run-time value."""

    batch: Expr
    source: Expr
    weights: Expr
    operands: Sequence[Expr]
    result: Expr


def conv_function(
    task: ConvTask, weight_count: int, body: Callable[[ConvBuffers], None]
) -> tirx.PrimFunc:
    batch = task.shape.batch or tirx.Var("batch", "int64")
    tensors = {
        "source": task.source.extents,
        "weights": Extents((weight_count,)),
        **{f"operand{i}": stored.extents for i, stored in enumerate(task.operands)},
        "result": task.result.extents,
    }
    shapes = [(batch, *e.shape[1:]) if e.batched else e.shape for e in tensors.values()]
    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        T.func_attr({"tirx.noalias": True, "op_pattern": OPAQUE_PATTERN, "tirx.is_scheduled": True})
        T.func_attr({HAND_BUILT: True})
        arguments = [
            T.arg(
                name, T.buffer([T.int64(s) if isinstance(s, int) else s for s in shape], "float32")
            )
            for name, shape in zip(tensors, shapes, strict=True)
        ]
        with T.sblock("root"):  # Relax's analyses insist on a root block.
            T.reads()
            T.writes()
            source, weights, *operands, result = (
                T.decl_buffer((math.prod(shape),), data=argument.data)
                for argument, shape in zip(arguments, shapes, strict=True)
            )
            body(ConvBuffers(batch, source, weights, operands, result))
    return builder.get()


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
        return
    with T.If(condition), T.Then():
        yield


def all_of(*conditions: Expr) -> Expr:
    """The conjunction, without the conditions that are already known to hold."""
    open_conditions = [c for c in conditions if c is not True]
    return tirx.all(*open_conditions) if open_conditions else True


def ramp(start: Expr, lanes: int) -> Expr:
    start = tirx.const(start, "int32") if isinstance(start, int) else start
    return tirx.Ramp(start, tirx.const(1, str(start.ty)), lanes)
