"""The program that the driver runs when a module is loaded: PTX in, one library per kernel out."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.errors import PipelineError
from targets.cuda.emulator.native_code import build_driver, build_kernel
from targets.cuda.emulator.ptx import parse
from targets.cuda.emulator.translation import translate_kernel


def compile_module(ptx: str, checked: bool) -> dict[str, Path]:
    module = parse(ptx)
    kernels = [function for function in module.functions.values() if function.is_kernel]
    sources = [translate_kernel(module, kernel) for kernel in kernels]
    driver = build_driver()[-1]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        libraries = pool.map(lambda source: build_kernel(source, checked, driver), sources)
        return {kernel.name: library for kernel, library in zip(kernels, libraries, strict=True)}


def main() -> None:
    """Arguments: `checked` or `plain`, and a file. Its PTX is replaced by the answer.

    The answer is each kernel's name and library, each ended by a zero byte, or else the error.
    """
    mode, file = sys.argv[-2], Path(sys.argv[-1])
    try:
        libraries = compile_module(file.read_text(), checked=mode == "checked")
    except PipelineError as error:
        file.write_text(str(error))
        sys.exit(1)
    file.write_bytes(b"".join(os.fsencode(f"{name}\0{path}\0") for name, path in libraries.items()))
