"""Finish a kernel's sums: fetch the epilogue's operands, apply it, and store, in wide accesses."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from targets.cuda.device import call, named, pointer, registers
from targets.cuda.primitives.addressing import Pixel, channel_width
from targets.cuda.primitives.conversions import with_cheap_conversions
from targets.ir.conv_task import ConvTask, KernelOperand
from targets.ir.dtypes import BYTE_TYPES, FP32, HALF_FORMATS
from targets.ir.expressions import Buffer, Expr
from targets.ir.terms import Value, dtype_of
from targets.ir.views import CHANNEL
from targets.tir.arithmetic import Arithmetic
from targets.tir.epilogue import apply_epilogue
from targets.tir.loops import when
from targets.tir.scalars import all_of, equal


@dataclass(frozen=True)
class Access:
    """`address` takes a row, in whatever form the kernel has it, and a column.

    One access reaches `width` columns.
    """

    buffer: Buffer
    address: Callable[[Any, Expr], Expr]
    width: int
    is_same_in_each_row: bool = False

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)


def computed_as(stored: str) -> str:
    """The type that an epilogue sees a buffer's elements in."""
    return FP32.dtype if any(stored == half.dtype for half in HALF_FORMATS) else stored


class Results:
    """For `count` neighbouring columns at a time.

    Operands wait in one of several slots, so that a thread can have many loads in flight. They stay
    in their stored type until they are used, since a conversion would wait for the load.
    """

    def __init__(
        self, epilogue: Value, operands: Sequence[Access], result: Access, count: int, slots: int
    ) -> None:
        self.count, self.slots = count, slots
        self._epilogue, self._result = with_cheap_conversions(epilogue), result
        self._operands = [(each, registers(slots * count, each.dtype)) for each in operands]

    def fetch(
        self,
        slot: Expr,
        row: Any,
        column: Expr,
        has_row: Expr = True,
        has_column: Expr = True,
        only: Container[int] | None = None,
        rows: int = 1,
    ) -> None:
        """`only` has the positions of the operands to fetch, if not all.

        So many `rows` in turn have the same columns, and share the first one's slot for a bias.
        """
        for position, (access, held) in enumerate(self._operands):
            if only is not None and position not in only:
                continue
            present = all_of(has_column, access.is_same_in_each_row or has_row)
            is_due = rows == 1 or not access.is_same_in_each_row or equal(slot % rows, 0)
            with when(is_due), T.serial(self.count // access.width, unroll=True) as part:
                first = part * access.width
                call(
                    named("fetch", access.width, access.width),
                    pointer(held, slot * self.count + first),
                    pointer(access.buffer, access.address(row, column + first)),
                    0,
                    present,
                )

    def store(
        self, slot: Expr, row: Any, column: Expr, sums: Buffer, start: Expr = 0, rows: int = 1
    ) -> None:
        """Of `sums`, those from `start` on. `rows` is as in `fetch`."""
        values, result = registers(self.count, dtype_of(self._epilogue)), self._result
        widened = [registers(self.count, computed_as(each.dtype)) for each, _ in self._operands]
        for to, (access, held) in zip(widened, self._operands, strict=True):
            convert = named("spread_bytes" if access.dtype in BYTE_TYPES else "convert", self.count)
            own = slot // rows * rows if access.is_same_in_each_row and rows > 1 else slot
            call(convert, pointer(to), pointer(held, own * self.count))
        with T.serial(self.count, unroll=True) as i:
            operands = [each[i] for each in widened]
            value = apply_epilogue(self._epilogue, sums[start + i], operands, Arithmetic("local"))
            T.buffer_store(values, value, [i])
        with T.serial(self.count // result.width, unroll=True) as part:
            first = part * result.width
            place = pointer(result.buffer, result.address(row, column + first))
            call(named("store", result.width, True), place, pointer(values, first))


def conv_results(
    task: ConvTask, buffers: Sequence[Buffer], count: int, slots: int, first_filter: Expr = 0
) -> Results:
    """Rows are pixels, and columns are filters. `buffers` are the operands' and the result's."""

    def access(stored: KernelOperand, buffer: Buffer) -> Access:
        def address(pixel: Pixel, column: Expr) -> Expr:
            placement = stored.placement
            return pixel.offset(placement) + placement.offset(CHANNEL, first_filter + column)

        width = channel_width(stored.placement, count)
        return Access(buffer, address, width, stored.placement.pixel_stride() == 0)

    *operands, result = map(access, (*task.operands, task.result), buffers)
    return Results(task.epilogue, operands, result, count, slots)
