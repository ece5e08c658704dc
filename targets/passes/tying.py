"""Read an embedding from the packed weights of the layer that it is tied to, with no copy of it."""

import dataclasses

import numpy as np
import tvm
from tvm import relax

from targets.graph.nodes import array_of, bindings_of, relax_functions, with_bindings
from targets.graph.provenance import called_function
from targets.ir.dtypes import INDEX
from targets.ir.formula_task import FormulaTask, Parameter
from targets.ir.indexing import MAX_ELEMENTS
from targets.ir.terms import Binary, Cast, Load, Op, Term, Value
from targets.ir.traversal import find_all, substituted
from targets.link.built import PackedTable
from targets.link.weight_layouts import digest_of
from targets.passes.compilation import Compilation
from targets.plan.kernel_calls import Calls, Kernels

_ROWS_AT_A_TIME = 256


def tie_tables(state: Compilation) -> None:
    """Have each kernel that looks up a tied embedding find its elements in the packed weights."""
    if state.options.packings is None or not state.options.table_shapes:
        return
    functions = list(relax_functions(state.module, dataflow_only=True))
    given = (x for _, f in functions for b in bindings_of(f) for x in _arguments(b, state))
    constants = dict.fromkeys(x for x in given if isinstance(x, tvm.ir.GenericConst))
    _note_packed_tables(state, [*map(array_of, constants)])
    tied = {table: found for table in constants if (found := _packed_form(array_of(table), state))}
    if not tied:
        return
    kernels = Kernels(state.module, state.backend.kernels, state.symbols)
    for name, function in functions:
        calls = Calls(kernels, state.origins, state.declines)
        for binding in bindings_of(function):
            _rewrite(binding, calls, tied, state)
        kernels.builder.update_func(name, with_bindings(function, calls.bindings))
    state.module = relax.transform.DeadCodeElimination()(kernels.builder.get())
    state.tasks |= kernels.tasks


def _arguments(binding: relax.Binding, state: Compilation) -> list[relax.Expr]:
    """Those of a call of one of our kernels that makes a new result."""
    is_ours = called_function(binding.value) in state.tasks
    is_plain = is_ours and binding.value.op == tvm.ir.Op.get("relax.call_tir")
    return list(binding.value.args[1].fields) if is_plain else []


def _note_packed_tables(state: Compilation, arrays: list[np.ndarray]) -> None:
    assert state.options.packings
    tables, shapes = state.options.packings.tables, state.options.table_shapes
    smallest, known = min(rows * columns for rows, columns in shapes), {t.digest for t in tables}
    for array in (each for each in arrays if state.layouts and each.size >= smallest):
        layout = state.layouts.get(digest := digest_of(array))
        if layout and (layout.rows.size, layout.columns.size) in shapes and digest not in known:
            tables.append(PackedTable(digest, array.reshape(-1), layout))


def _packed_form(table: np.ndarray, state: Compilation) -> list[relax.Expr] | None:
    """The packed weights that hold the table, and where each row and each column is in them."""
    assert state.options.packings
    for packed in state.options.packings.tables:
        array, rows, columns = packed.array, packed.layout.rows, packed.layout.columns
        fits = table.shape == (rows.size, columns.size) and table.dtype == array.dtype
        # Equal arrays are stored once anyway.
        if not fits or array.size > MAX_ELEMENTS or np.array_equal(array, table.reshape(-1)):
            continue
        parts = (slice(i, i + _ROWS_AT_A_TIME) for i in range(0, len(table), _ROWS_AT_A_TIME))
        if all(array[rows[p, None] + columns].tobytes() == table[p].tobytes() for p in parts):
            arrays = array, rows.astype(np.int32), columns.astype(np.int32)
            return [relax.const(tvm.runtime.tensor(each)) for each in arrays]
    return None


def _rewrite(
    binding: relax.Binding,
    calls: Calls,
    tied: dict[relax.Expr, list[relax.Expr]],
    state: Compilation,
) -> None:
    task = state.tasks.get(called_function(binding.value) or "")
    arguments = _arguments(binding, state)
    if not isinstance(task, FormulaTask) or not any(each in tied for each in arguments):
        return calls.bindings.append(binding)
    buffers = arguments[: len(task.parameters) - 1]
    for position, table in enumerate(list(buffers)):
        if table in tied:
            buffers[position], *places = tied[table]
            task = _through_places(task, position, [*map(calls.parameter, tied[table])])
            buffers += places
    calls.call(task, buffers, [binding.var])
    calls.bindings[-1] = relax.VarBinding(binding.var, calls.bindings[-1].value)


def _through_places(task: FormulaTask, position: int, packed: list[Parameter]) -> FormulaTask:
    """The input at `position` becomes the first of `packed`, and the other two are added."""
    *inputs, result = task.parameters
    rows, width = len(inputs), inputs[position].shape[1]
    inputs[position] = packed[0]

    def place(table: int, op: Op, address: Value) -> Value:
        index = Binary(op, INDEX, address, width)
        return Cast(INDEX, Load("int32", table, index))

    moved: dict[Term, Value] = {}
    for load in find_all(Load, task):
        if load.parameter == position:
            old = substituted(load.address, moved)
            new = place(rows, Op.FLOOR_DIVIDE, old) + place(rows + 1, Op.FLOOR_MOD, old)
            moved[load] = Load(load.dtype, position, new)
    stages = (dataclasses.replace(s, value=substituted(s.value, moved)) for s in task.stages)
    return FormulaTask((*inputs, *packed[1:], result), tuple(stages))
