"""Print, as JSON, the emulator's counts for a model as TVM alone compiles it for an A100.

    python -m targets.cuda.emulator -- python scripts/stock_tvm.py MODEL.onnx INPUTS.npz

That is `from_onnx` and the default CUDA pipeline, in fp32.
"""

import dataclasses
import json
import sys

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from targets.cuda.emulator.counters import take_counts
from targets.cuda.nvrtc import compile_fatbin


def main() -> None:
    model, inputs = onnx.load(sys.argv[1]), np.load(sys.argv[2])
    tvm.register_global_func(
        "tvm_callback_cuda_compile",
        lambda source: bytearray(compile_fatbin(source, (80,)).image),
        override=True,
    )
    target = tvm.target.Target("nvidia/nvidia-a100", host="llvm")
    module = relax.transform.DecomposeOpsForInference()(from_onnx(model))
    executable = tvm.compile(module, target, relax_pipeline=relax.get_default_pipeline(target))
    machine = relax.VirtualMachine(executable, tvm.cuda())
    machine["main"](*(tvm.runtime.tensor(inputs[x.name], tvm.cuda()) for x in model.graph.input))
    tvm.cuda().sync()
    print(json.dumps([dataclasses.asdict(counts) for counts in take_counts()]))


if __name__ == "__main__":
    main()
