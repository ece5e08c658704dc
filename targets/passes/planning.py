"""The planner's passes, from Relax operators to calls of our own kernels."""

from tvm import relax

from targets.graph.nodes import Graph, relax_functions, variables_in
from targets.graph.symbols import Symbols, combined_hints
from targets.link.emitting import emit
from targets.link.weight_layouts import noting_layouts
from targets.passes.compilation import Compilation
from targets.plan.caches.lowering import cache_operation_of
from targets.plan.kernel_calls import Calls, Kernels
from targets.plan.layers.blocks import unpacked_values
from targets.plan.layers.epilogues import find_fusions
from targets.plan.lowering import FunctionPlan, lowered_function
from targets.plan.precision import Precisions, nodes_named
from targets.plan.reading import computes, formula_of
from targets.plan.siblings import sibling_groups
from targets.tuning.choices import ChosenKernels


def read_formulas(state: Compilation) -> None:
    """Read each node as a formula for one element of its result."""
    state.announce("constructing kernels")
    hints = combined_hints(state.options.size_hints, state.backend.kernels.has_size_ranges)
    state.symbols = Symbols(state.module, hints, state.options.key_sizes)
    for name, function in relax_functions(state.module, dataflow_only=True):
        plan = state.plans[name] = FunctionPlan(function, Graph(function))
        for node in filter(computes, plan.graph.nodes):
            if operation := cache_operation_of(node, state.module):
                plan.cache_operations[node] = operation
                continue
            with state.declines.catching(node.var):
                plan.formulas[node] = formula_of(node, state.module, state.symbols)


def fuse_epilogues(state: Compilation) -> None:
    """Give each convolution, and each matmul with weights, the element-wise nodes after it."""
    for plan in state.plans.values():
        unpacked = unpacked_values(plan.graph, state.module)
        plan.fusions = find_fusions(
            plan.graph, plan.formulas, state.symbols, state.declines, unpacked
        )


def choose_precisions(state: Compilation) -> None:
    """Choose the format that each layer multiplies in, and that each value is stored in."""
    options, library = state.options, state.backend.kernels
    for plan in state.plans.values():
        kept = nodes_named(options.keep_fp32, plan.graph, state.origins)
        plan.precisions = Precisions(
            options.precision, kept, library, plan.graph, plan.formulas, plan.fusions
        )
        for fusion in filter(plan.precisions.is_out_of_range, plan.fusions):
            state.declines.note(fusion.nodes[0].var, "kept in fp32: its weights do not fit fp16")


def merge_siblings(state: Compilation) -> None:
    """Make one layer of those that read the same tensor, such as an attention's Q, K and V."""
    for plan in state.plans.values():
        free = [f for f in plan.fusions if plan.goes_channels_last(f)]
        free = [f for f in free if not plan.concatenation_of(f)]
        plan.siblings = sibling_groups(free, plan.types_of)


def construct_kernels(state: Compilation) -> None:
    """Fuse the other formulas, choose every layout, and have the target build each task."""
    chosen = ChosenKernels(
        state.backend.kernels,
        state.options.choices,
        state.options.are_sizes_requested,
        state.symbols.key_hints,
    )
    library = chosen.library
    if state.options.lists_layouts or state.options.table_shapes:
        only = None if state.options.lists_layouts else state.options.table_shapes
        library = noting_layouts(library, state.layouts, only)
    kernels = Kernels(
        state.module, library, state.symbols, state.options.direct_layers, state.options.packings
    )
    for name, plan in state.plans.items():
        calls = Calls(kernels, state.origins, state.declines)
        kernels.builder.update_func(name, lowered_function(plan, calls))
        _note_fp16_values(state, plan)
    state.module = relax.transform.DeadCodeElimination()(kernels.builder.get())
    emit(state.options.emit, "3-declined.txt", lambda: state.declines.text(state.origins))
    state.tasks, state.tuned = kernels.tasks, chosen.tuned
    state.plans.clear()  # They would keep the unpacked weights in memory.


def _note_fp16_values(state: Compilation, plan: FunctionPlan) -> None:
    """A value that stays inside one of the model's nodes is not that node's result."""
    for node in plan.graph.nodes if plan.narrowed else ():
        formula, reader = plan.formulas.get(node), state.origins.get(node.var, ())
        for value in formula.inputs if formula else variables_in(node.binding.value):
            if value not in plan.narrowed:
                continue
            if not isinstance(value, relax.Var):
                state.narrowed_tables += reader
            elif (maker := state.origins.get(value, ())) != reader:
                state.narrowed_results += maker
