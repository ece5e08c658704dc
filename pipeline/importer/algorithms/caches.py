"""States: inputs whose memory takes their next value, such as an attention's cache.

Converters never see a state's memory. They read a copy of its old value, and make its next value as
they would any tensor. `with_states_written` then copies that into the state, after all other work.

A cache takes a shorter way. If its next value is `written(old, ...)`, and nothing else reads `old`,
that write goes straight into the state, and both copies fall away. No reader can tell.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tvm import relax

from pipeline.importer.tensors.kernels import (
    compute,
    procedure,
    procedure_in_place,
    require_none,
)
from pipeline.importer.tensors.layout import full, replaced, with_shape
from pipeline.importer.tensors.sizes import Size, key_of, product
from pipeline.importer.tensors.tensor import Builder, Tensor
from targets.graph.caches import CacheWrite, as_attribute
from targets.graph.nodes import variables_in
from targets.ir.rounding import ceil_div
from targets.tir.loops import loop, when
from targets.tir.procedures import Array, parallel, positions_in_block, snapshot
from targets.tir.scalars import Scalar, any_of, guarded, larger, unflattened, within

# The rows in one job of a CPU. A step's few rows then stay on the calling thread.
_ROWS_IN_A_JOB = 64


def is_state(tensor: Tensor) -> bool:
    """Whether it is the old value of a state that this entry point writes."""
    return tensor in tensor.builder.states


def written(
    cache: Tensor, update: Tensor, starts: Tensor | None, axis: int, circular: bool = False
) -> Tensor:
    """`cache`, with `update` at the position along `axis` that `starts` has for each batch row."""
    builder, axis = cache.builder, cache.axis(axis)
    capacity, length = cache.shape[axis], update.shape[axis]
    builder.require(length <= capacity, "the update is longer than the cache")
    update = with_shape(update, replaced(cache.shape, axis, length), "the update")
    first = (
        full(builder, cache.shape[:1], 0, "int64")
        if starts is None
        else with_shape(starts, cache.shape[:1], "the list of indices")
    )
    _require_inside(first, None if circular else capacity - length)

    def element(*index: Scalar) -> Scalar:
        step = (index[axis] - first[index[0]]) % larger(capacity, 1)
        return guarded(within(step, length), update[replaced(index, axis, step)], cache[index])

    def store(state: Array, index: tuple[Scalar, ...]) -> None:
        start = first[index[0]] % larger(capacity, 1) if circular else first[index[0]]
        place = snapshot(start + index[axis])
        place = place % larger(capacity, 1) if circular else place
        # A GPU goes on after a failed check.
        with when(within(place, capacity)):
            state[replaced(index, axis, place)] = update[index]

    result = compute(builder, "scatter", cache.shape, element, cache.dtype)
    if is_state(cache) and cache.scope is builder.scope and result.var is not None:
        call = procedure_in_place(
            "write_cache",
            builder.states[cache],
            lambda state: _for_each(update, state, store),
            first_inputs=(update, first),
            attributes=None if update.is_empty else as_attribute(CacheWrite(axis, circular)),
        )
        builder.writes_in_place[result] = cache, call
    return result


def _require_inside(starts: Tensor, last: Size | None) -> None:
    """Every layer writes at the same positions, so one check serves them all."""

    def check() -> None:
        require_none(
            starts.builder,
            starts.shape,
            lambda i: any_of(starts[i] < 0, last is not None and starts[i] > last),
            "an index is out of range for the cache",
        )

    starts.builder.once(("inside the cache", starts, last is None or key_of(last)), check)


def old_value(state: Tensor) -> Tensor:
    """What the graph reads in place of an input that is a state."""
    builder = state.builder
    if state.is_empty:
        return state
    (old,) = procedure(builder, "read_state", [(state.dtype, state.shape)], _copying(state))
    builder.states[old] = state
    return old


def with_states_written(
    builder: Builder, nexts: Mapping[Tensor, Tensor], results: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    """For each old value in `nexts`, the state's memory once it holds its next value.

    `results` are all that the function gives, those next values included.
    """
    bindings = builder.scope.bindings
    positions = {binding.var: position for position, binding in enumerate(bindings)}
    readers = Counter(var for binding in bindings for var in variables_in(binding.value))
    readers.update(tensor.var for tensor in results)
    finals = {}
    for old, new in nexts.items():
        cache, call = builder.writes_in_place.get(new, (None, None))
        if old not in builder.states:
            finals[old] = old
        elif cache is old and readers[old.var] == 1 and old.var not in variables_in(call):
            bindings[positions[new.var]] = relax.VarBinding(new.var, builder.module.normalize(call))
            finals[old] = new
        else:
            call = procedure_in_place("write_state", builder.states[old], _copying(new))
            finals[old] = builder.emit(call, old.dtype)
    return finals


def _copying(source: Tensor) -> Callable[[Array], None]:
    def store(target: Array, index: tuple[Scalar, ...]) -> None:
        target[index] = source[index]

    return lambda target: _for_each(source, target, store)


def _for_each(
    source: Tensor, target: Array, store: Callable[[Array, tuple[Scalar, ...]], None]
) -> None:
    if source.builder.on_gpu or source.rank < 2:
        with parallel(*source.shape) as index:
            store(target, index)
        return
    *leading, width = source.shape
    rows = product(leading)
    with (
        parallel(ceil_div(rows, _ROWS_IN_A_JOB)) as (job,),
        positions_in_block(job, _ROWS_IN_A_JOB, rows) as row,
    ):
        outer = [*map(snapshot, unflattened(row, [larger(size, 1) for size in leading]))]
        with loop(width) as column:
            store(target, (*outer, column))
