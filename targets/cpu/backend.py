"""The CPU target: which kernel a task gets, and how the library is made."""

from pathlib import Path

import tvm
from tvm import tirx

from targets.codegen import generate_code, link_library
from targets.cpu.depthwise import depthwise_kernel, is_depthwise
from targets.cpu.direct import direct_kernel
from targets.cpu.formulas import formula_kernel
from targets.cpu.generic import schedule_generic
from targets.cpu.procedures import schedule_procedure
from targets.cpu.products import attention_kernel, product_kernel
from targets.cpu.spec import CpuSpec
from targets.cpu.winograd import plan_winograd, winograd_kernel
from targets.kernel_calls import KernelLibrary, Task
from targets.loops import PROCEDURE, Candidate, Kernel
from targets.matrix_tasks import AttentionTask, ProductTask
from targets.products import BuildOptions, BuiltKernel
from targets.stages import FormulaTask
from targets.toolchain import compile_cached


def llvm_target(cpu: CpuSpec) -> tvm.target.Target:
    model = cpu.name if cpu.machine == "x86_64" else "generic"
    return tvm.target.Target({"kind": "llvm", "mtriple": f"{cpu.machine}-linux-gnu", "mcpu": model})


class CpuBackend:
    def __init__(self, cpu: CpuSpec, options: BuildOptions) -> None:
        self._cpu, self._options = cpu, options
        self.tvm_target = llvm_target(cpu)
        self.kernels = KernelLibrary(
            candidates=lambda task: [Candidate("rule", lambda: self._kernel(task))],
        )

    def _kernel(self, task: Task) -> Kernel:
        if isinstance(task, FormulaTask):
            return formula_kernel(task, self._cpu)
        if isinstance(task, ProductTask):
            return product_kernel(task, self._cpu)
        if isinstance(task, AttentionTask):
            return attention_kernel(task, self._cpu)
        if is_depthwise(task.shape):
            return depthwise_kernel(task, self._cpu)
        if self._options.uses_winograd and (plan := plan_winograd(task.shape, self._cpu)):
            return winograd_kernel(task, plan, self._cpu)
        return direct_kernel(task, self._cpu)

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
        pool = compile_cached("thread_pool.o", source, ["-c", "-O2", "-fno-exceptions"])
        executable = generate_code(module, self.tvm_target)
        link_library(executable, path, [pool, "-pthread"])

    def with_resources(self, kernel: BuiltKernel) -> BuiltKernel:
        return kernel

    def tool_versions(self) -> dict[str, str]:
        return {}
