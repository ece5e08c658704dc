"""The instructions that the CPU's micro-kernel multiplies with, and which of them a task gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.bfloat16 import dot_product_by_shifts, vdpbf16ps
from targets.cpu.spec import BF16_FEATURE, CpuSpec
from targets.ir.dtypes import BF16, FP32, FP64, INT8, INT16, DType, MatrixInstruction, TaskTypes
from targets.ir.expressions import Expr, lanes_of, type_of


@dataclass(frozen=True)
class CpuInstruction(MatrixInstruction):
    """It has a column in each lane of a vector, and needs these `features` of the processor.

    `multiply_add(left, right, sums)` emits it. The units that run it are busy only while
    `sums_in_flight` independent vectors are being summed. Where its `depth` is over 1, each 32-bit
    lane of the two factors holds that many integers.
    """

    features: frozenset[str]
    sums_in_flight: int
    multiply_add: Callable[[Expr, Expr, Expr], Expr]
    # The registers that it needs besides its operands.
    temporaries: int = 0
    # For a product of bytes, the type of those on the left. Those on the right are signed.
    left_bytes: DType | None = None


def _add_product(left: Expr, right: Expr, sums: Expr) -> Expr:
    return left * right + sums


def _as_vector_of(dtype: DType, words: Expr) -> Expr:
    return tirx.reinterpret(f"{dtype}x{lanes_of(words) * 4 // np.dtype(dtype).itemsize}", words)


def _in_registers(intrinsic: str, lanes: int, *operands: tuple[DType, Expr]) -> Expr:
    """LLVM's intrinsic on each register's worth of 32-bit lanes, read as the types that it takes.

    One that returns 16-bit lanes gives them back in pairs.
    """
    returned = f"int16x{2 * lanes}" if "ub" in intrinsic else f"int32x{lanes}"
    count = lanes_of(operands[0][1])

    def part(words: Expr, first: int) -> Expr:
        return words if count == lanes else tirx.Shuffle([words], [*range(first, first + lanes)])

    results = []
    for first in range(0, count, lanes):
        arguments = [_as_vector_of(dtype, part(words, first)) for dtype, words in operands]
        result = tirx.call_llvm_pure_intrin(returned, f"llvm.{intrinsic}", *arguments)
        results.append(T.bind(tirx.reinterpret(f"int32x{lanes}", result)))
    return results[0] if count == lanes else tirx.Shuffle(results, [*range(count)])


def dot_product_by_lanes(left_type: DType, right_type: DType) -> Callable[..., Expr]:
    """A dot product in each 32-bit lane, spelt in arithmetic that any processor has."""

    def multiply_add(left: Expr, right: Expr, sums: Expr) -> Expr:
        a, b = _as_vector_of(left_type, left), _as_vector_of(right_type, right)
        count, depth = lanes_of(a), lanes_of(a) // lanes_of(sums)
        for first in range(depth):
            parts = (tirx.Shuffle([x], [*range(first, count, depth)]) for x in (a, b))
            sums = T.bind(tirx.Mul(*(tirx.Cast(type_of(sums), part) for part in parts)) + sums)
        return sums

    return multiply_add


def _dot_product(
    intrinsic: str, feature: str, lanes: int, left_bytes: DType | None = None
) -> CpuInstruction:
    """One that adds to its sums itself. Two units have a latency of four or five cycles."""
    operand = INT8 if left_bytes else INT16

    def multiply_add(left: Expr, right: Expr, sums: Expr) -> Expr:
        factors = (operand.dtype, left), (operand.dtype, right)
        return _in_registers(intrinsic, lanes, ("int32", sums), *factors)

    return CpuInstruction(
        intrinsic.split(".")[2], operand, "int32", rows=1, columns=1, depth=4 // operand.bytes,
        features=frozenset({feature}), sums_in_flight=10, multiply_add=multiply_add,
        left_bytes=left_bytes,
    )  # fmt: skip


@dataclass(frozen=True)
class PairProducts:
    """x86's two instructions that multiply neighbours and add them, for one size of register."""

    feature: str
    lanes: int
    bytes_intrinsic: str
    halves_intrinsic: str

    def of_bytes(self, unsigned: Expr, signed: Expr) -> Expr:
        """`pmaddubsw`, two sums in each lane. It saturates them to 16 bits."""
        return _in_registers(self.bytes_intrinsic, self.lanes, ("int8", unsigned), ("int8", signed))

    def of_halves(self, left: Expr, right: Expr) -> Expr:
        """`pmaddwd`."""
        return _in_registers(self.halves_intrinsic, self.lanes, ("int16", left), ("int16", right))

    @property
    def instruction(self) -> CpuInstruction:
        return CpuInstruction(
            "pmaddwd", INT16, "int32", rows=1, columns=1, depth=2,
            features=frozenset({self.feature}), sums_in_flight=4, temporaries=1,
            multiply_add=lambda left, right, sums: self.of_halves(left, right) + sums,
        )  # fmt: skip


_PAIR_PRODUCTS = (
    PairProducts("avx512bw", 16, "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
    PairProducts("avx2", 8, "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    PairProducts("ssse3", 4, "x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd"),
)

# The fastest for each format comes first. `instruction_for` widens it to the processor's vectors.
INSTRUCTIONS = (
    # LLVM makes it one instruction where there is one. Two units have a latency of four cycles.
    CpuInstruction(
        "fma", FP32, "float32", rows=1, columns=1, depth=1, features=frozenset(),
        sums_in_flight=9, multiply_add=_add_product,
    ),
    CpuInstruction(
        "fma", FP64, "float64", rows=1, columns=1, depth=1, features=frozenset(),
        sums_in_flight=9, multiply_add=_add_product,
    ),
    # Two units have a latency of six cycles.
    CpuInstruction(
        "vdpbf16ps", BF16, "float32", rows=1, columns=1, depth=2,
        features=frozenset({BF16_FEATURE}), sums_in_flight=12, multiply_add=vdpbf16ps,
    ),
    # No option asks for this. With it, the same kernels can be tested on any processor.
    CpuInstruction(
        "shifts", BF16, "float32", rows=1, columns=1, depth=2, features=frozenset(),
        sums_in_flight=12, multiply_add=dot_product_by_shifts,
    ),
    _dot_product("x86.avx512.vpdpbusd.512", "avx512_vnni", 16, left_bytes="uint8"),
    _dot_product("x86.avx512.vpdpbusd.256", "avx_vnni", 8, left_bytes="uint8"),
    _dot_product("aarch64.neon.sdot", "asimddp", 4, left_bytes="int8"),
    _dot_product("x86.avx512.vpdpwssd.512", "avx512_vnni", 16),
    _dot_product("x86.avx512.vpdpwssd.256", "avx_vnni", 8),
    *(products.instruction for products in _PAIR_PRODUCTS),
    CpuInstruction(
        "smlal", INT16, "int32", rows=1, columns=1, depth=2, features=frozenset(),
        sums_in_flight=4, multiply_add=dot_product_by_lanes("int16", "int16"), temporaries=6,
    ),
)  # fmt: skip


def instruction_for(types: TaskTypes, cpu: CpuSpec) -> CpuInstruction:
    """Where the processor has no dot product of bytes, they are widened to 16 bits."""
    usable = [each for each in INSTRUCTIONS if each.features.issubset(cpu.features)]
    wanted = (types, replace(types, operand=INT16)) if types.operand == INT8 else (types,)
    found = next(each for kind in wanted for each in usable if each.suits(kind))
    return replace(found, columns=cpu.lanes * FP32.bytes // np.dtype(found.accumulator).itemsize)


def pair_products_for(cpu: CpuSpec) -> PairProducts | None:
    return next((each for each in _PAIR_PRODUCTS if each.feature in cpu.features), None)


def multiplies_byte_pairs(cpu: CpuSpec) -> bool:
    """Whether `pmaddubsw` is its quickest product of bytes."""
    has_dot_product = instruction_for(TaskTypes(INT8, "int32", "int32"), cpu).left_bytes
    return not has_dot_product and pair_products_for(cpu) is not None


# The lanes that `packed_by_avx2` makes one register of.
AVX2_BYTES = 32


def packs_by_avx2(cpu: CpuSpec) -> bool:
    """AVX-512 and NEON narrow a register in an instruction or two anyway."""
    return cpu.lanes == 8 and "avx2" in cpu.features


def packed_by_avx2(floats: Expr, shift: int, dtype: DType) -> Expr:
    """Rounded to even, moved by `shift` and saturated.

    NaN, and what does not fit 32 bits, become the lowest byte.
    """

    def call(returned: str, name: str, *operands: Expr) -> Expr:
        return T.bind(tirx.call_llvm_pure_intrin(returned, f"llvm.{name}", *operands))

    def halves(start: int) -> Expr:
        parts = (tirx.Shuffle([floats], [*range(at, at + 8)]) for at in (start, start + 8))
        whole = (call("int32x8", "x86.avx.cvt.ps2dq.256", part) for part in parts)
        packed = call("int16x16", "x86.avx2.packssdw", *whole)
        return call("int16x16", "sadd.sat", packed, tirx.Broadcast(tirx.const(shift, "int16"), 16))

    name, count = "x86.avx2.packuswb" if dtype == "uint8" else "x86.avx2.packsswb", lanes_of(floats)
    starts = range(0, count, AVX2_BYTES)
    registers = [call(f"{dtype}x32", name, halves(at), halves(at + 16)) for at in starts]
    # Each half of a register was packed on its own.
    order = [4 * word + i for word in (0, 4, 1, 5, 2, 6, 3, 7) for i in range(4)]
    return T.bind(tirx.Shuffle(registers, [at + i for at in starts for i in order]))
