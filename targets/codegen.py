"""Generate code for a scheduled module, and link it into one shared library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from targets.loops import HAND_BUILT
from targets.toolchain import run_compiler

_PIPELINE = "tvm_pipeline"
# Our kernels are written in their final form, barriers included. These passes would change nothing
# for the better, and take most of the build's time.
_NOT_FOR_HAND_BUILT = [
    "s_tir.CompactBufferAllocation",
    "s_tir.HoistIfThenElse",
    "s_tir.InjectVirtualThread",
    "s_tir.RenormalizeSplitPattern",
    "s_tir.StmtSimplify",
    "s_tir.ThreadSync",
    "tirx.AnnotateEntryFunc",
    "tirx.CommonSubexprElim",
    "tirx.RemoveNoOp",
    # It may also merge accumulators with a heap buffer, which keeps them out of registers.
    "tirx.StorageRewrite",
]


def _tir_pipeline() -> tuple[Any, ...]:
    stock, *finishers = tirx.get_tir_pipeline("default")

    @tvm.transform.module_pass(opt_level=0)
    def lower(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        generic = stock(tirx.transform.Filter(lambda f: HAND_BUILT not in f.attrs)(module.clone()))
        with tvm.transform.PassContext(disabled_pass=_NOT_FOR_HAND_BUILT):
            generic.update(stock(tirx.transform.Filter(lambda f: HAND_BUILT in f.attrs)(module)))
        return generic

    return lower, *finishers


def generate_code(module: tvm.IRModule, target: tvm.target.Target) -> relax.VMExecutable:
    tirx.register_tir_pipeline(_PIPELINE, _tir_pipeline)
    return relax.build(module, target, relax_pipeline=None, tir_pipeline=_PIPELINE)


def link_library(
    executable: relax.VMExecutable, path: Path, extra: Sequence[str | Path] = ()
) -> None:
    def link(output: str, objects: list[str], options: Sequence[str] = ()) -> None:
        run_compiler(["-shared", "-Wl,--strip-debug", "-o", output, *options, *objects, *extra])

    executable.export_library(str(path), fcompile=link, workspace_dir=str(path.parent))
