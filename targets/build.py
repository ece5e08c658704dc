"""The passes from an imported Relax module to a library and its weights, in order."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import tvm

from targets.backend import backend_for
from targets.graph.provenance import Origins
from targets.link.built import Built
from targets.link.emitting import emit
from targets.options import BuildOptions
from targets.passes import finishing, listing, planning, tying
from targets.passes.compilation import Compilation
from targets.tuning.choices import tunable_task

Pass = Callable[[Compilation], None]

_PLANNED, _ALL = (2, 3), (0, 1, 2, 3)
# Each pass, with the optimisation levels at which it runs.
PASSES: dict[Pass, tuple[int, ...]] = {
    planning.read_formulas: _PLANNED,
    planning.fuse_epilogues: _PLANNED,
    planning.choose_precisions: _PLANNED,
    planning.merge_siblings: _PLANNED,
    planning.construct_kernels: _PLANNED,
    tying.tie_tables: _PLANNED,
    finishing.legalize: _ALL,
    finishing.fuse_with_tvm: (1,),
    listing.list_kernels: _ALL,
    listing.list_rounding: _PLANNED,
    finishing.move_weights_out: _ALL,
    finishing.schedule_generic: _ALL,
    finishing.derive_size_formulas: _ALL,
    finishing.plan_memory: _ALL,
    finishing.write_library: _ALL,
}


def build(
    module: tvm.IRModule,
    origins: Origins,
    options: BuildOptions,
    folder: Path,
    announce: Callable[[str], None],
) -> Built:
    """Build `module` into `folder`. `announce` hears of each long step as it starts."""
    backend = backend_for(options)
    emit(options.emit, "2-imported.relax.py", module.script)
    state = Compilation(module, dict(origins), options, backend, folder, announce, imported=module)
    built = run_passes(state, first=planning.read_formulas)
    if not options.lists_tasks:
        return built
    used = (kernel.name for kernel in built.kernels if kernel.name in state.tasks)
    tasks = {
        name: tunable_task(state.tasks[name], backend.kernels, state.symbols.key_hints)
        for name in used
    }
    return dataclasses.replace(built, tasks=tasks)


def run_passes(state: Compilation, first: Pass) -> Built:
    order = list(PASSES)
    for each in order[order.index(first) :]:
        if state.options.opt_level in PASSES[each]:
            each(state)
    return Built(
        library=state.library_file,
        weights_file=state.weights_file,
        weights=tuple(state.weights),
        kernels=tuple(state.kernels),
        tool_versions=state.backend.tool_versions(),
        layouts=state.layouts,
        size_formulas=state.size_formulas,
        rounding=state.rounding,
        packings=packings if (packings := state.options.packings) and packings.has_others else None,
    )
