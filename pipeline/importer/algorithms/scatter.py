"""Writing updates to addresses. Those that meet are applied in order, so results are repeatable."""

from collections.abc import Callable

from pipeline.importer.algorithms.ordering import first_positions
from pipeline.importer.tensors.kernels import compute, procedure
from pipeline.importer.tensors.layout import flatten, reshape, transpose
from pipeline.importer.tensors.sizes import Size, product
from pipeline.importer.tensors.tensor import Tensor
from targets.ir.rounding import ceil_div
from targets.tir.loops import loop, repeat_while, when
from targets.tir.procedures import Array, parallel, positions_in_block, snapshot, variable
from targets.tir.scalars import Scalar, equal, larger, negated, smaller

# Of the old value and an update. None keeps the last update.
Combine = Callable[[Scalar, Scalar], Scalar] | None

# The elements in one job of a CPU: of the copy, and of each update.
_COPIED, _UPDATED = 4096, 256
# In unpooling: the addresses that share their lowest and highest, and the jobs that may read them.
_RUN, _MOST_PARTS = 256, 32
# A GPU's thread applies this many updates in turn, or any number if there are this many threads.
_FEW_STEPS, _MANY_THREADS = 32, 16384


def scattered(
    source: Tensor,
    size: Size,
    addresses: Tensor | Callable[..., Scalar],
    updates: Tensor,
    combine: Combine,
    are_distinct: bool = False,
) -> Tensor:
    """`size` elements, in rows to which `updates[before, step, after, :]` are applied.

    They start as those of `source`, a vector or a scalar.
    `addresses[before, step, after]` names the rows. Those that meet differ in `step` alone.
    It may be a function of those three, where storing it would cost more than it saves.
    """
    builder, (before, steps, after, width) = source.builder, updates.shape
    copied, span = (1, 1) if builder.on_gpu else (_COPIED, _UPDATED)
    sorts = builder.on_gpu and not (
        are_distinct
        or builder.sizes.proves(steps <= _FEW_STEPS)
        or builder.sizes.proves(product([before, after, width]) >= _MANY_THREADS)
    )
    if sorts:
        if not isinstance(addresses, Tensor):
            addresses = compute(builder, "addresses", (before, steps, after), addresses)
        order = first_positions(flatten(transpose(addresses, (0, 2, 1)), 2), steps)

    def address(at: tuple[Scalar, ...]) -> Scalar:
        return addresses[at] if isinstance(addresses, Tensor) else addresses(*at)

    def apply(result: Array, at: tuple[Scalar, ...], column: Scalar) -> None:
        place, new = snapshot(address(at) * width + column), updates[(*at, column)]
        result[place] = combine(result[place], new) if combine else new

    def in_order(result: Array) -> None:
        run = max(span // 8, 1) if are_distinct else larger(steps, 1)
        blocks = ceil_div(steps, run), ceil_div(after, span), ceil_div(width, span)
        with (
            parallel(before, *blocks) as (outer, *block),
            positions_in_block(block[0], run, steps) as step,
            positions_in_block(block[1], span, after) as inner,
            positions_in_block(block[2], span, width) as column,
        ):
            apply(result, (outer, step, inner), column)

    def by_address(result: Array) -> None:
        """Sorted by address, updates that meet lie side by side, and one thread takes them."""
        with parallel(before, after, steps, width) as (outer, inner, rank, column):

            def at(i: Scalar) -> tuple[Scalar, ...]:
                return outer, order[outer * after + inner, i], inner

            def meets(i: Scalar) -> Scalar:
                other = address(at(smaller(larger(i, 0), steps - 1)))
                return (i >= 0) & (i < steps) & equal(other, address(at(rank)))

            with when(negated(meets(rank - 1 if combine else rank + 1))):
                i = variable(rank)
                with repeat_while(meets(i.get())):
                    apply(result, at(i.get()), column)
                    i.set(i.get() + 1)

    def write(result: Array) -> None:
        with (
            parallel(ceil_div(size, copied)) as (block,),
            positions_in_block(block, copied, size) as i,
        ):
            result[i] = source[(i,) * source.rank]
        (by_address if sorts else in_order)(result)

    return procedure(builder, "scatter", [(source.dtype, [size])], write)[0]


def unpooled(values: Tensor, address: Callable[[Scalar], Scalar], size: Size) -> Tensor:
    """`size` zeros, among which each of a vector's values is written. The last at a place stays.

    On a CPU, each job fills one part of the result. A pool's addresses rise nearly in step with
    its values, so a job reads only the few runs of them that reach into its part.
    """
    builder, (count,) = values.builder, values.shape
    if builder.on_gpu:
        zero, updates = builder.known(0, values.dtype), reshape(values, (1, count, 1, 1))
        return scattered(zero, size, lambda *i: address(i[1]), updates, None)
    runs, part = ceil_div(count, _RUN), larger(ceil_div(size, _MOST_PARTS), _COPIED)

    def find_ends(lowest: Array, highest: Array) -> None:
        with parallel(runs) as (run,):
            low, high = variable(address(run * _RUN)), variable(address(run * _RUN))
            with positions_in_block(run, _RUN, count) as step:
                low.set(smaller(low.get(), place := snapshot(address(step))))
                high.set(larger(high.get(), place))
            lowest[run], highest[run] = low.get(), high.get()

    lowest, highest = procedure(builder, "ends", [("int64", [runs])] * 2, find_ends)

    def write(result: Array) -> None:
        with parallel(ceil_div(size, part)) as (block,):
            start, end = snapshot(block * part), snapshot((block + 1) * part)
            with positions_in_block(block, part, size) as i:
                result[i] = 0
            with (
                loop(runs) as run,
                when((lowest[run,] < end) & (highest[run,] >= start)),
                positions_in_block(run, _RUN, count) as step,
                when(((place := snapshot(address(step))) >= start) & (place < end)),
            ):
                result[place] = values[step,]

    return procedure(builder, "unpool", [(values.dtype, [size])], write)[0]
