"""Put a layer's source in the type that an instruction takes."""

from tvm import tirx

from targets.ir.conv_task import ConvTask
from targets.ir.dtypes import BF16, BYTE_TYPES, DType
from targets.ir.expressions import Expr, type_of
from targets.tir.arithmetic import element_type
from targets.tir.intrinsics import to_stored


class Recoding:
    """Bytes of the other sign are moved by 128, and wider integers have the zero point taken out.

    `zero` is the value that then stands for zero.
    """

    def __init__(self, task: ConvTask, dtype: DType | None = None) -> None:
        own = task.source.parameter.dtype
        self.dtype, self.is_needed = dtype or own, dtype not in (None, own)
        shifts = {"int8": 128, "uint8": -128}
        self._shift = shifts.get(self.dtype, task.source_zero) if self.is_needed else 0
        self.zero = task.source_zero - self._shift

    def __call__(self, value: Expr) -> Expr:
        if not self.is_needed:
            return value
        if self.dtype == BF16.dtype:
            return to_stored(value, self.dtype)
        converted = tirx.Cast(type_of(value).replace(element_type(value), self.dtype), value)
        # Bytes wrap round, so that adding 128 is the same as taking it away.
        shift = -self._shift if self.dtype in BYTE_TYPES else self._shift
        return converted - tirx.const(shift, self.dtype)
