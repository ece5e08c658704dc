"""The part of a build that uses TVM. It runs in a worker process."""

import dataclasses
from pathlib import Path

import onnx
import tvm
from tvm import relax, tirx

from pipeline.custom_kernels import unpack_expressions
from pipeline.importer.relax_frontend import import_model
from pipeline.onnx_signature import UNKNOWN_SIZE, tensor_spec
from pipeline.progress import Progress
from pipeline.runtime.signature import TensorSpec
from targets.build import build
from targets.products import BuildOptions, Built


def import_and_build(
    progress: Progress,
    graph: bytes,
    data: Path,
    expressions: bytes,
    options: BuildOptions,
    folder: Path,
) -> tuple[Built, tuple[TensorSpec, ...]]:
    """What was built, and the model's outputs. `data` is the folder of its external data."""
    progress("importing into Relax")
    model = onnx.ModelProto.FromString(graph)
    module, origins = import_model(model, data, unpack_expressions(expressions))
    module = _with_plain_names(module)
    outputs = _outputs(model, module)
    return build(module, origins, options, folder, progress), outputs


def _with_plain_names(module: tvm.IRModule) -> tvm.IRModule:
    """TVM names a tensor expression's kernel after a Python function, which may be "<lambda>"."""
    names = (variable.name_hint for variable in module.get_global_vars())
    odd = [name for name in names if not (name.isidentifier() and name.isascii())]
    return (
        module.replace_global_vars({n: f"custom_{i}" for i, n in enumerate(odd)}) if odd else module
    )


def _outputs(model: onnx.ModelProto, module: tvm.IRModule) -> tuple[TensorSpec, ...]:
    result = module["main"].ret_ty
    kinds = result.fields if len(model.graph.output) > 1 else [result]
    declared = map(tensor_spec, model.graph.output)
    return tuple(_refined(spec, kind) for spec, kind in zip(declared, kinds, strict=True))


def _refined(spec: TensorSpec, kind: tvm.ir.Type) -> TensorSpec:
    """Relax knows the sizes that will really come out; the graph has the names of the rest."""
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        return spec
    names = spec.shape if len(spec.shape) == kind.ndim else [UNKNOWN_SIZE] * kind.ndim
    shape = tuple(
        int(size)
        if isinstance(size, tirx.IntImm)
        else name
        if isinstance(name, str)
        else UNKNOWN_SIZE
        for size, name in zip(kind.shape.values, names, strict=True)
    )
    return dataclasses.replace(spec, shape=shape)
