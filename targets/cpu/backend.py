"""The CPU target: its kernels, and how the library is made."""

from pathlib import Path

import tvm
import tvm_ffi
from tvm import relax, tirx

from targets.cpu.bfloat16 import with_conversions
from targets.cpu.candidates import candidates, gains_from_bf16, unranked_candidates
from targets.cpu.instructions import multiplies_byte_pairs
from targets.cpu.kernels.generic import schedule_generic
from targets.cpu.kernels.procedures import schedule_procedure
from targets.cpu.spec import BF16_FEATURE, CpuSpec
from targets.ir.dtypes import BF16
from targets.link.built import BuiltKernel
from targets.link.codegen import generate_code, link_library
from targets.link.toolchain import compile_object
from targets.tir.kernels import BackendOptions, KernelLibrary
from targets.tir.loops import PROCEDURE

# LLVM's names for the levels' extensions. Without the second, it splits `vpdpwssd` in two.
_LLVM_FEATURES = {
    "avx512_vnni": ("+avx512vnni", "+fast-dpwssd"),
    "avx_vnni": ("+avxvnni", "+fast-dpwssd"),
    BF16_FEATURE: ("+avx512bf16",),
    "asimddp": ("+dotprod",),
}


def llvm_target(cpu: CpuSpec) -> tvm.target.Target:
    model = cpu.base_level if cpu.machine == "x86_64" else "generic"
    added = [name for feature in cpu.features for name in _LLVM_FEATURES.get(feature, ())]
    if cpu.machine == "x86_64":
        added.append("+prfchw")  # Processors that lack `prefetchw` pass over it.
    return tvm.target.Target(
        {"kind": "llvm", "mtriple": f"{cpu.machine}-linux-gnu", "mcpu": model, "mattr": added}
    )


def _without_assumed_alignment(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM takes every tensor to start on a cache line. numpy's seldom do, and would need a copy."""

    def dropped(attribute: tirx.AttrStmt) -> tirx.Stmt:
        return attribute.body if attribute.attr_key == "storage_alignment" else attribute

    return tvm_ffi.structural_map(function, (tirx.AttrStmt, dropped))


class CpuBackend:
    def __init__(self, cpu: CpuSpec, options: BackendOptions) -> None:
        self._cpu, self._machine, self._options = cpu, cpu.machine, options
        self.tvm_target = llvm_target(cpu)
        self.kernels = KernelLibrary(
            lambda task: candidates(task, cpu, options.uses_winograd),
            unranked=lambda task: unranked_candidates(task, cpu),
            has_fixed_matmuls=True,
            scales_matmuls=True,
            reads_wide_pairs=multiplies_byte_pairs(cpu),
            lowers=lambda shape: gains_from_bf16(shape, cpu, options.uses_winograd),
            keeps_residuals=True,
        )

    def schedule_generic(self, module: tvm.IRModule) -> tvm.IRModule:
        module = module.clone()
        for name, function in module.functions_items():
            if PROCEDURE in function.attrs:
                module[name] = schedule_procedure(function)
            elif isinstance(function, tirx.PrimFunc) and "tirx.is_scheduled" not in function.attrs:
                module[name] = schedule_generic(function, self._options.fuses)
        return module

    def write_library(self, module: tvm.IRModule, path: Path) -> None:
        source = Path(__file__).with_name("thread_pool.cc").read_text()
        pool = compile_object("thread_pool.o", source, ["-fno-exceptions"], machine=self._machine)
        link_library(self.machine_code(module), path, [pool], self._machine)

    def machine_code(self, module: tvm.IRModule) -> relax.VMExecutable:
        return generate_code(module, self.tvm_target, self._finished)

    def _finished(self, _name: str, function: tirx.PrimFunc) -> tirx.PrimFunc:
        function = _without_assumed_alignment(function)
        is_lower = self._options.precision == BF16.name
        return with_conversions(function, self._cpu) if is_lower else function

    def with_resources(self, kernel: BuiltKernel) -> BuiltKernel:
        return kernel

    def tool_versions(self) -> dict[str, str]:
        return {}
