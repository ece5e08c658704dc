"""The ways to multiply a vector of packed words by activations, and which one a processor gets."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from targets.cpu.instructions import instruction_for, pair_products_for
from targets.cpu.spec import CpuSpec
from targets.ir.blocks.format import BlockFormat
from targets.ir.dtypes import FP32, INT8, DType, TaskTypes
from targets.ir.expressions import Expr, type_of

# The products of this many steps fit 16 bits: 8 steps * 2 codes * 15 * 127 is below 2**15.
NARROW_STEPS = 8


@dataclass(frozen=True)
class Product:
    """A step, `multiply_add(codes, activations, sums)`, takes `depth` codes of each filter.

    They share a 32-bit lane, as bytes or as halves. A depth of 1 is float arithmetic. Sums that
    need to be `widened` are pairs of 16 bits, which hold `NARROW_STEPS` steps.
    """

    depth: int
    multiply_add: Callable[[Expr, Expr, Expr], Expr]
    sums_in_flight: int
    temporaries: int = 0
    widened: Callable[[Expr], Expr] | None = None
    takes_signed_bytes: bool = False

    @property
    def is_float(self) -> bool:
        return self.depth == 1

    @property
    def dtype(self) -> DType:
        return "float32" if self.is_float else "int32"

    def lowers_codes_by(self, kind: BlockFormat) -> int:
        """A whole byte's top bit is flipped, if it must be signed."""
        return kind.middle if self.takes_signed_bytes and kind.bits == 8 else 0


def float_product(cpu: CpuSpec) -> Product:
    fma = instruction_for(TaskTypes(FP32, "float32", "float32"), cpu)
    # Unpacking takes turns with the multiplications, so few sums keep the units busy.
    return Product(1, fma.multiply_add, sums_in_flight=4)


def integer_product(bits: int, cpu: CpuSpec) -> Product | None:
    """None where the processor multiplies integers no faster than floats."""
    dot, pairs = instruction_for(TaskTypes(INT8, "int32", "int32"), cpu), pair_products_for(cpu)
    if dot.left_bytes:
        return Product(dot.depth, dot.multiply_add, 4, takes_signed_bytes=dot.left_bytes == "int8")
    if pairs is None:
        return None
    if bits == 8:  # Two products of whole bytes would saturate 16 bits.
        return Product(dot.depth, dot.multiply_add, 1, dot.temporaries)
    halves = f"int16x{2 * cpu.lanes}"

    def multiply_add(codes: Expr, activations: Expr, sums: Expr) -> Expr:
        products = tirx.reinterpret(halves, pairs.of_bytes(codes, activations))
        return tirx.reinterpret(type_of(sums), products + tirx.reinterpret(halves, sums))

    def widened(sums: Expr) -> Expr:
        return pairs.of_halves(sums, tirx.Broadcast(tirx.const(0x00010001, "int32"), cpu.lanes))

    return Product(4, multiply_add, 1, temporaries=1, widened=widened)
