"""The passes after the planner's: TVM's own kernels for what it left, and then the library."""

import tvm
from tvm import relax, tirx

from targets.cpu.spec import CpuSpec
from targets.generic.barriers import insert_barriers
from targets.generic.legalize import legalize_operators
from targets.generic.unit_reductions import remove_unit_reductions
from targets.graph.provenance import origins_after_fusion, spread_origins
from targets.link.emitting import emit
from targets.link.size_formulas import size_formulas
from targets.link.weights import extract_weights
from targets.passes.compilation import Compilation
from targets.passes.virtual_machine import (
    with_tensors_centered,
    with_tensors_reused,
    with_weights_unchecked,
)


def legalize(state: Compilation) -> None:
    """Give each Relax operator that is left its definition in TIR."""
    with state.backend.tvm_target:
        state.module = legalize_operators(copies_reshapes=state.options.uses_tvm_fusion)(
            state.module
        )
    state.origins = spread_origins(state.module, state.origins)


def fuse_with_tvm(state: Compilation) -> None:
    """Run TVM's own operator fusion."""
    with state.backend.tvm_target:
        module = insert_barriers(relax.transform.AnnotateTIROpPattern()(state.module))
        grouped = relax.transform.FuseOps()(module)
        origins = origins_after_fusion(module, grouped, state.origins)
        state.origins = spread_origins(grouped, origins)
        # That step would pass a kernel's sizes a second time, which the next one rejects.
        with tvm.transform.PassContext(disabled_pass=["RemoveUnusedParameters"]):
            module = relax.transform.FuseTIR()(grouped)
        module = relax.transform.RewriteDataflowReshape()(module)
        state.module = relax.transform.DeadCodeElimination()(module)


def move_weights_out(state: Compilation) -> None:
    """Turn the constants into arguments, which come from the weights file."""
    with state.backend.tvm_target:
        state.module, state.weights = extract_weights(
            # A tuning trial repeats a layer, whose copies of the weights must stay apart.
            state.module,
            state.weights_file,
            stores_equal_once=state.imported is not None,
        )


def schedule_generic(state: Compilation) -> None:
    """Give the target's generic schedules to the functions that no kernel of ours took."""
    with state.backend.tvm_target:
        state.module = state.backend.schedule_generic(remove_unit_reductions(state.module))
    emit(state.options.emit, "3-lowered.relax.py", lambda: _text(state.module, relax.Function))
    emit(state.options.emit, "4-kernels.tir.py", lambda: _text(state.module, tirx.PrimFunc))


def _text(module: tvm.IRModule, kind: type) -> str:
    functions = {name: f for name, f in module.functions_items() if isinstance(f, kind)}
    return str(tvm.IRModule(functions).script())


def derive_size_formulas(state: Compilation) -> None:
    """Find the sizes at which a dynamic build changes its path, for verification to try."""
    if state.imported is not None:
        state.size_formulas = size_formulas(state.imported, state.module)


def plan_memory(state: Compilation) -> None:
    """Share the buffers of intermediate values, and lower to calls of TVM's virtual machine."""
    state.announce(f"generating code for {state.options.target.label}")
    planning = [
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        relax.transform.StaticPlanBlockMemory(),
        relax.transform.LowerAllocTensor(),
    ]
    lowering = [
        relax.transform.KillAfterLastUse(),
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.ComputePrimValue(),
        relax.transform.VMShapeLower(),
        relax.transform.AttachGlobalSymbol(),
    ]
    with state.backend.tvm_target:
        module = tvm.transform.Sequential(planning)(state.module)
        if isinstance(state.options.target, CpuSpec):
            module = with_tensors_centered(with_tensors_reused(module))
            module = with_weights_unchecked(module, len(state.weights))
        state.module = tvm.transform.Sequential(lowering)(module)


def write_library(state: Compilation) -> None:
    """Generate machine code, and link it."""
    state.backend.write_library(state.module, state.library_file)
    state.kernels = [*map(state.backend.with_resources, state.kernels)]
