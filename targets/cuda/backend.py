"""The CUDA target: which kernels it has, and how the library is made."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import tvm
from tvm import relax, tirx

from pipeline.errors import InternalError
from targets.cuda.candidates import candidates, unranked_candidates
from targets.cuda.compiler.cubins import KernelResources
from targets.cuda.compiler.driverless import enable_cuda_builds
from targets.cuda.compiler.nvrtc import Fatbin, compile_fatbin, nvrtc_version
from targets.cuda.compiler.toolkit import expected_assembler
from targets.cuda.device import device_source, reporting_kernel
from targets.cuda.host import layer_objects
from targets.cuda.kernels.generic import schedule_generic
from targets.cuda.kernels.implicit_gemm import takes_prologue
from targets.cuda.primitives.dependent_launch import with_dependent_launch
from targets.cuda.primitives.launch import ONE_LAUNCH, has_all_registers, with_all_registers
from targets.cuda.primitives.limits import with_checked_grids
from targets.cuda.spec import CudaSpec
from targets.graph.nodes import relax_functions
from targets.graph.provenance import all_bindings, called_builtin
from targets.link.built import BuiltKernel
from targets.link.codegen import generate_code, link_library
from targets.link.emitting import emit
from targets.tir.device_layer import CHECK
from targets.tir.intrinsics import CUDA_DEFINITIONS
from targets.tir.kernels import BackendOptions, KernelLibrary


class CudaBackend:
    def __init__(self, gpu: CudaSpec, options: BackendOptions) -> None:
        self._gpu, self._options = gpu, options
        self._resources: dict[str, KernelResources] = {}
        self._fatbin: Fatbin | None = None
        self._has_checks = False
        self._single_launches: set[str] = set()
        self._with_all_registers: set[str] = set()
        # The host code only launches kernels, so it asks nothing of the processor.
        host = {"kind": "llvm", "mtriple": f"{gpu.machine}-linux-gnu"}
        device = {
            "kind": "cuda",
            "arch": f"sm_{gpu.architectures[0]}",
            "max_shared_memory_per_block": gpu.shared_bytes_per_block,
        }
        self.tvm_target = tvm.target.Target(device, host=host)
        self.kernels = KernelLibrary(
            functools.partial(candidates, gpu=gpu),
            compensates=gpu.gains_from_compensation,
            has_size_ranges=True,
            takes_prologue=takes_prologue,
            unranked=functools.partial(unranked_candidates, gpu=gpu),
        )

    def schedule_generic(self, module: tvm.IRModule) -> tvm.IRModule:
        _require_writes_to_last_tensors(module)
        module = module.clone()
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc):
                if ONE_LAUNCH in function.attrs:
                    self._single_launches.add(name.name_hint)
                module[name] = schedule_generic(function, self.tvm_target)
        return module

    def write_library(self, module: tvm.IRModule, path: Path) -> None:
        enable_cuda_builds()
        self._has_checks = CHECK in map(called_builtin, _calls_in(module))
        tvm.register_global_func("tvm_callback_cuda_compile", self._compile, override=True)
        executable = generate_code(module.clone(), self.tvm_target, self._finished)
        spilling = {name for name, found in self._resources.items() if found.spill_bytes}
        # A spill costs far more than another resident block brings.
        if spilling - self._with_all_registers:
            self._with_all_registers |= spilling
            executable = generate_code(module, self.tvm_target, self._finished)
        if _has_device_code(executable.mod) and not self._fatbin:
            raise InternalError(
                "TVM did not compile the CUDA kernels; their source is never shipped."
            )
        image = self._fatbin.image if self._fatbin else b""
        machine = self._gpu.machine
        link_library(executable, path, layer_objects(image, path.parent, machine), machine)

    def _finished(self, name: str, function: tirx.PrimFunc) -> tirx.PrimFunc:
        if has_all_registers(function) or name in self._with_all_registers:
            self._with_all_registers.add(name)
            function = with_all_registers(function)
        if self._gpu.has_dependent_launch:
            function = with_dependent_launch(function)
        return with_checked_grids(function)

    def _compile(self, source: str) -> bytearray:
        """TVM gets only a mark. The device layer has the fatbin, where NVIDIA's tools find it."""
        source = CUDA_DEFINITIONS + device_source(source) + source
        source += reporting_kernel() if self._has_checks else ""
        emit(self._options.emit, "5-kernels.cu", lambda: source)
        fatbin = compile_fatbin(source, self._gpu.architectures)
        emit(self._options.emit, "6-kernels.ptx", lambda: fatbin.ptx)
        self._fatbin, self._resources = fatbin, fatbin.resources
        return bytearray(b"tvmp_fatbin")

    def with_resources(self, kernel: BuiltKernel) -> BuiltKernel:
        # TVM makes one device function, with a numbered suffix, for each launch in a TIR function.
        pattern = re.compile(re.escape(kernel.name) + r"_kernel(_\d+)?")
        parts = [found for name, found in self._resources.items() if pattern.fullmatch(name)]
        return dataclasses.replace(
            kernel,
            launches=(1 if kernel.name in self._single_launches else len(parts)) * kernel.calls,
            registers=max((part.registers for part in parts), default=0),
            spill_bytes=sum(part.spill_bytes for part in parts),
        )

    def tool_versions(self) -> dict[str, str]:
        fatbin, architectures = self._fatbin, self._gpu.architectures
        used = fatbin.assembler if fatbin else expected_assembler(architectures)
        return {"nvrtc": nvrtc_version(), "ptxas": used}


def _calls_in(module: tvm.IRModule) -> Iterator[relax.Call]:
    bindings = (b for _, function in relax_functions(module) for b in all_bindings(function))
    return (binding.value for binding in bindings if isinstance(binding.value, relax.Call))


def _require_writes_to_last_tensors(module: tvm.IRModule) -> None:
    """A CUDA graph would let any other write in place race with that tensor's readers."""
    for call in _calls_in(module):
        written = [int(i) for i in getattr(call.attrs, "inplace_indices", ())]
        if written and written != [len(call.args[1].fields) - 1]:
            raise InternalError(f"{call.args[0]} writes in place to more than its last tensor.")


def _has_device_code(module: tvm.runtime.Module) -> bool:
    return module.kind == "cuda" or any(_has_device_code(part) for part in module.imports)
