"""What the shared build asks of a target."""

from pathlib import Path
from typing import Protocol

import tvm

from targets.convolution import KernelLibrary
from targets.products import BuiltKernel


class Backend(Protocol):
    tvm_target: tvm.target.Target
    kernels: KernelLibrary

    def schedule_generic(self, module: tvm.IRModule) -> tvm.IRModule:
        """Schedule the functions that no kernel of ours took."""

    def write_library(self, module: tvm.IRModule, path: Path) -> None:
        """Generate code for a scheduled module, and link it."""

    def with_resources(self, kernel: BuiltKernel) -> BuiltKernel:
        """Add what the code generator reported about a kernel."""

    def tool_versions(self) -> dict[str, str]: ...
