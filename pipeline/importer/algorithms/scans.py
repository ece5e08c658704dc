"""Running totals, and finding the true elements of a mask."""

import operator

from pipeline.importer.tensors.kernels import integer, procedure
from pipeline.importer.tensors.layout import flatten, pick, reshape
from pipeline.importer.tensors.sizes import Size
from pipeline.importer.tensors.tensor import Tensor
from targets.ir.rounding import ceil_div
from targets.tir.loops import loop, repeat_while, when
from targets.tir.procedures import Array, parallel, positions_in_block, snapshot, variable
from targets.tir.scalars import Scalar, as_expression, guarded, is_float, select

# The columns that one job of a CPU carries down together, in vectors.
_COLUMNS = 1024
# One thread of a GPU adds 2 to this power elements, in each level of a tree.
_TREE_BITS = 5
# The elements of a mask that one job counts and lists, on a CPU and on a GPU.
_CPU_BLOCK, _GPU_BLOCK = 256, 16


def running_total(
    rows: Tensor, multiplies: bool = False, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Along the middle axis of [before, length, after].

    Floats are added in order on every target, since another order would round differently.
    """
    builder, (before, length, after) = rows.builder, rows.shape
    combine, start = operator.mul if multiplies else operator.add, int(multiplies)

    def at(outer: Scalar, step: Scalar, inner: Scalar) -> tuple[Scalar, ...]:
        return outer, length - 1 - step if reverse else step, inner

    def in_order(result: Array) -> None:
        with parallel(before, after) as (outer, inner):
            total = variable(as_expression(start, rows.dtype))
            with loop(length) as step:
                earlier = snapshot(total.get())
                total.set(combine(earlier, rows[at(outer, step, inner)]))
                result[at(outer, step, inner)] = earlier if exclusive else total.get()

    def by_columns(result: Array) -> None:
        with parallel(before, ceil_div(after, _COLUMNS)) as (outer, block), when(length > 0):
            with positions_in_block(block, _COLUMNS, after) as inner:
                result[at(outer, 0, inner)] = start if exclusive else rows[at(outer, 0, inner)]
            with loop(length - 1) as step, positions_in_block(block, _COLUMNS, after) as inner:
                term = rows[at(outer, step + 1 - exclusive, inner)]
                result[at(outer, step + 1, inner)] = combine(result[at(outer, step, inner)], term)

    def as_tree(result: Array) -> None:
        """Brent and Kung's scan. A level holds the last element of each block of the one below."""
        block, levels = 2**_TREE_BITS, builder.size(_tree_levels(length))

        def place(outer: Scalar, level: Scalar, i: Scalar, inner: Scalar) -> tuple[Scalar, ...]:
            return at(outer, ((i + 1) << level * _TREE_BITS) - 1, inner)

        with parallel(*rows.shape) as (outer, step, inner):
            term = rows[at(outer, step - exclusive, inner)]
            result[at(outer, step, inner)] = guarded(step >= int(exclusive), term, start)
        with loop(levels) as level:
            count = length >> level * _TREE_BITS
            with parallel(before, ceil_div(count, block), after) as (outer, own, inner):
                total = variable(as_expression(start, rows.dtype))
                with positions_in_block(own, block, count) as i:
                    total.set(combine(total.get(), result[place(outer, level, i, inner)]))
                    result[place(outer, level, i, inner)] = total.get()
        with loop(levels - 1) as step:
            level = levels - 2 - step
            with parallel(before, length >> level * _TREE_BITS, after) as (outer, i, inner):
                with when((i >= block) & (i % block < block - 1)):
                    own = place(outer, level, i, inner)
                    earlier = place(outer, level + 1, i // block - 1, inner)
                    result[own] = combine(result[earlier], result[own])

    if builder.on_gpu:
        is_short = builder.sizes.proves(length <= 2 ** (2 * _TREE_BITS - 2))
        write = in_order if is_float(rows.dtype) or is_short else as_tree
    else:
        write = in_order if builder.sizes.proves(after < 8) else by_columns
    return procedure(builder, "running_total", [(rows.dtype, rows.shape)], write)[0]


def _tree_levels(length: Size) -> Size:
    return 1 + sum(select(length > 2**bits, 1, 0) for bits in range(_TREE_BITS, 40, _TREE_BITS))


def running_sum(vector: Tensor) -> Tensor:
    return flatten(running_total(reshape(vector, (1, *vector.shape, 1))))


def last_of(totals: Tensor) -> Size:
    """The last of a running sum that is not empty, as a size."""
    return integer(pick(totals, 0, totals.shape[0] - 1), "the count", signed=False)


def positions_of(mask: Tensor) -> Tensor:
    """Where a vector of bools is true. Blocks are counted first, so that each knows its place."""
    builder, (length,) = mask.builder, mask.shape
    size = _GPU_BLOCK if builder.on_gpu else _CPU_BLOCK
    blocks = builder.size(length // size + 1)

    def count(counts: Array) -> None:
        with parallel(blocks) as (block,):
            total = variable(as_expression(0, "int32"))
            with positions_in_block(block, size, length) as i:
                total.set(total.get() + as_expression(mask[i], "int32"))
            counts[block] = total.get()

    (counts,) = procedure(builder, "count", [("int64", [blocks])], count)
    ends = running_sum(counts)

    def write(positions: Array) -> None:
        with parallel(blocks) as (block,):
            slot, i = variable(ends[block] - counts[block]), variable(block * size)
            # Each position is written, and a false one is overwritten: there is no branch to miss.
            with repeat_while(slot.get() < ends[block]):
                positions[slot.get()] = i.get()
                slot.set(slot.get() + as_expression(mask[i.get()], "int64"))
                i.set(i.get() + 1)

    return procedure(builder, "positions", [("int64", [last_of(ends)])], write)[0]
