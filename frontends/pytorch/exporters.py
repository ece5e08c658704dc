"""PyTorch's two exporters, each writing a file whose inputs and outputs are in order."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.jit._trace import trace as trace_to_script  # Not public in PyTorch 2.16.

from frontends.graph.guards import with_axes_replaced, write_guards
from frontends.graph.naming import name_output_axes, set_signature
from frontends.graph.onnx_file import read_onnx
from frontends.graph.storage import OWN_FILE, external_tensors
from frontends.graph.traversal import all_nodes
from frontends.protocol import ExportRequest
from frontends.pytorch.eager.aliasing import lost_write
from frontends.pytorch.eager.recording import recording_decisions
from frontends.pytorch.eager.running import FlatModule, left_unchanged
from frontends.pytorch.eager.watching import Watch
from frontends.pytorch.guards.captured import Shapes, decided_guards
from frontends.pytorch.guards.tidying import pinned_axes, tidied
from frontends.pytorch.guards.traced import SizeWatch
from frontends.pytorch.operators.library_operators import symbolics, translations
from frontends.pytorch.operators.respelling import respelled
from pipeline.errors import UnsupportedModelError
from pipeline.runtime.format.guards import Guard

OLDEST_CAPTURED_OPSET = 18
NEWEST_TRACED_OPSET = 20
_OR_SCRIPT_IT = " Or use torch.jit.script." if hasattr(torch.jit, "script") else ""


class UntraceableError(UnsupportedModelError):
    """A trace would hold only what the model did for the example."""


@dataclass(frozen=True)
class Written:
    """An ONNX file, and the conditions on sizes under which it is right."""

    path: Path
    guards: list[Guard]


def input_placeholders(count: int) -> list[str]:
    return [f"tvmp_input_{position}" for position in range(count)]


def traced_opset(request: ExportRequest) -> int:
    return min(request.opset or NEWEST_TRACED_OPSET, NEWEST_TRACED_OPSET)


def capture(
    model: Any,
    inputs: Sequence[Any],
    shapes: Shapes,
    operators: Iterable[Any],
    request: ExportRequest,
) -> Written:
    """Exports with `torch.export`, which fails rather than guess.

    `model` may be a program already.
    """
    options = {}
    if isinstance(model, FlatModule):
        axes = tuple(_dynamic_axes(shape) or None for shape in shapes)
        options = {
            "input_names": input_placeholders(len(inputs)),
            "dynamic_shapes": (axes,) if any(axes) else None,
        }
    convert = functools.partial(
        torch.onnx.export,
        args=tuple(inputs),
        dynamo=True,
        opset_version=request.opset and max(request.opset, OLDEST_CAPTURED_OPSET),
        optimize=request.constant_folding,
        custom_translation_table=translations(operators, OLDEST_CAPTURED_OPSET),
        verbose=False,
    )
    with recording_decisions() as decisions:
        program = convert(model, **options)
    guards = tidied(decided_guards(program.exported_program, shapes, decisions))
    if (safer := respelled(program.exported_program)) is not None:
        program = convert(safer, **options)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        program.model.opset_imports.setdefault(node.domain, 1)
    program.save(path := _new_file(request, "captured"), external_data=True)
    return Written(path, guards)


def trace(
    model: FlatModule,
    inputs: Sequence[Any],
    shapes: Shapes,
    operators: Iterable[Any],
    request: ExportRequest,
) -> Written:
    """Exports with TorchScript's tracer, which knows `symbolic`, old opsets and RNNs."""
    with left_unchanged(model), Watch(()):  # Watching keeps attention off its fused path.
        if place := lost_write(lambda: model(*(tensor.clone() for tensor in inputs))):
            raise UntraceableError(
                f"the model cannot be traced, because it writes through a view at {place}\n"
                "Compute a new tensor there, or assign by indexing, as in `y[:, 0] = v`."
            )
    is_script = any(isinstance(part, torch.jit.ScriptModule) for part in model.modules())
    names, watched = input_placeholders(len(inputs)), _Watched(model, is_script)
    path = _new_file(request, "traced")
    try:
        with symbolics(operators, traced_opset(request)):
            torch.onnx.export(
                # The exporter's own tracer cannot enter TorchScript.
                trace_to_script(watched, inputs, check_trace=False) if is_script else watched,
                tuple(inputs),
                str(path),
                dynamo=False,
                input_names=names,
                dynamic_axes=dict(zip(names, map(_dynamic_axes, shapes), strict=True)),
                opset_version=traced_opset(request),
                do_constant_folding=request.constant_folding,
                keep_initializers_as_inputs=False,
            )
    finally:
        if watched.reads:
            raise UntraceableError(
                "the model cannot be traced, because its Python code is data-dependent.\n"
                f"It reads a tensor's values at {watched.reads[0]}\n"
                "Keep to tensor operations (torch.where or torch.cond for control flow), or make "
                f"that step a custom operator.{_OR_SCRIPT_IT}"
            )
    return Written(path, tidied(watched.sizes.guards(inputs, shapes)) if watched.sizes else [])


def refuse_pinned_axes(guards: list[Guard]) -> None:
    for axis, size, guard in pinned_axes(guards):
        raise UntraceableError(
            f'axis "{axis}" cannot be dynamic: the export would hold only for its size of {size}.\n'
            f"That is from {guard.origin}\n"
            "Pin the axis with --input-shapes, or keep to tensor operations on its size: no len(), "
            f"int() or loop over it.{_OR_SCRIPT_IT}"
        )


class _Watched(torch.nn.Module):
    def __init__(self, flat: FlatModule, is_script: bool) -> None:
        super().__init__()
        self.flat, self.training = flat, False
        self.reads: list[str] = []
        self.sizes: SizeWatch | None = None
        own = (value for part in flat.modules() for value in vars(part).values())
        tensors = [*flat.parameters(), *flat.buffers(), *filter(torch.is_tensor, own)]
        self.constants = tensors if is_script else None

    def forward(self, *inputs: torch.Tensor) -> Any:
        with Watch(inputs) as watch, SizeWatch(inputs, self.constants) as sizes:
            self.reads, self.sizes = watch.reads, sizes
            return self.flat(*inputs)


def _dynamic_axes(shape: Sequence[int | str]) -> dict[int, str]:
    return {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}


def _new_file(request: ExportRequest, name: str) -> Path:
    (request.folder / name).mkdir(exist_ok=True)
    return request.folder / name / "exported.onnx"


def with_signature(
    written: Written, inputs: dict[str, onnx.ValueInfoProto], outputs: dict[str, int]
) -> Path:
    """A graph beside the file, which keeps the weights."""
    model = read_onnx(path := written.path)
    for entry in (entry for tensor in external_tensors(model) for entry in tensor.external_data):
        entry.value = path.name if entry.value == OWN_FILE else entry.value
    for node in all_nodes(model.graph):  # Errors name nodes, and our wrappers mean nothing there.
        node.name = node.name.removeprefix("/flat").removeprefix("/model")
    present = [value.name for value in model.graph.output]
    set_signature(model.graph, inputs, {new: present[i] for new, i in outputs.items()})
    name_output_axes(model)
    write_guards(model.graph, with_axes_replaced(written.guards, {}))
    (named := path.with_name("named.onnx")).write_bytes(model.SerializeToString())
    return named
