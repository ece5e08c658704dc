"""Put factors of 16 bits in pairs along the depth, as their instructions take them."""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from targets.cpu.primitives.vectors import Vectors
from targets.ir.dtypes import BF16, FP32, INT16
from targets.ir.expressions import Buffer, Expr, lanes_of
from targets.ir.rounding import ceil_div
from targets.tir.arithmetic import element_type
from targets.tir.intrinsics import from_stored, to_stored
from targets.tir.scalars import smaller

# The address of the element at a position along the depth, and one across it.
Address = Callable[[Expr, Expr], Expr]


def word_at(buffer: Buffer, index: Expr) -> Expr:
    """The 32 bits from this element on, at any alignment."""
    return tirx.reinterpret("int32", Vectors(32 // buffer.dtype.bits).load(buffer, index))


def _halves(source: Buffer, index: Expr, vectors: Vectors) -> Expr:
    """Floats become bfloat16."""
    value = vectors.load(source, index)
    if element_type(value) in (BF16.dtype, INT16.dtype):
        return value
    return to_stored(T.bind(from_stored(value, FP32.dtype)), BF16.dtype)


def interleaved(source: Buffer, at: Address, depth: Expr, across: Expr, lanes: int) -> Buffer:
    """`interleave` into a new buffer of bfloat16."""
    target = T.alloc_buffer((2 * ceil_div(depth, 2) * across,), BF16.dtype)
    interleave(source, at, target, depth, across, lanes)
    return target


def in_pairs(upper: Expr, lower: Expr) -> Expr:
    """Each lane of one vector beside the same lane of the other."""
    lanes = lanes_of(upper)
    return tirx.Shuffle([upper, lower], [i + half * lanes for i in range(lanes) for half in (0, 1)])


def interleave(
    source: Buffer, at: Address, target: Buffer, depth: Expr, across: Expr, lanes: int
) -> None:
    """[pairs, across, 2], with a zero after an odd depth. `lanes` neighbours lie side by side."""
    pairs, vectors = ceil_div(depth, 2), Vectors(lanes)
    with T.serial(pairs) as pair, T.serial(across // lanes) as turn:
        second = 2 * pair + 1
        upper, lower = (
            T.bind(_halves(source, at(i, turn * lanes), vectors))
            for i in (2 * pair, smaller(second, depth - 1))
        )
        if not isinstance(depth, int) or depth % 2:
            lower = vectors.materialize(
                tirx.Select(second < depth, lower, vectors.constant(0, element_type(lower)))
            )
        place = 2 * (pair * across + turn * lanes)
        Vectors(2 * lanes).store(target, place, in_pairs(upper, lower))


def in_even_rows(source: Buffer, at: Address, depth: Expr, across: Expr, lanes: int) -> Buffer:
    """[across, pairs, 2], with a zero after an odd depth. `lanes` steps lie side by side."""
    length, vectors = 2 * ceil_div(depth, 2), Vectors(lanes)
    target = T.alloc_buffer((across * length,), BF16.dtype)
    with T.serial(across) as row:
        with T.serial(depth // lanes) as i:
            halves = _halves(source, at(i * lanes, row), vectors)
            vectors.store(target, row * length + i * lanes, halves)
        with T.serial(length - depth):
            T.buffer_store(target, tirx.const(0, BF16.dtype), [row * length + depth])
    return target
