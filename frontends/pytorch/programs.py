"""Export what `torch.export` captured: a `.pt2` file, or a live `ExportedProgram`."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from frontends.frameworks import explained
from frontends.graph.naming import pick_outputs, tensor_type
from frontends.protocol import Exported, ExportRequest, Run
from frontends.pytorch import exporters
from frontends.pytorch.eager.observing import device_of, on_threads, tensors_made_by
from frontends.pytorch.eager.running import as_array, as_tensors, is_tensor, left_unchanged
from frontends.pytorch.eager.state import changes_that_matter
from frontends.pytorch.guards.captured import input_values, recorded_guards, value_of
from frontends.pytorch.guards.tidying import tidied
from frontends.pytorch.modules import FRAMEWORK, export_failure, export_module
from frontends.pytorch.operators.library_operators import as_library_operator
from frontends.pytorch.stateful import Wrapper, positional_request, with_examples
from frontends.tracing.declared import DeclaredInput, declared_examples, settle_inputs
from frontends.tracing.structures import named_leaves
from pipeline.errors import ModelError

_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_TRAINING_FLAGS = ("train", "training")


def export_program(source: Any, request: ExportRequest) -> Exported:
    program = _load(source, request.trust_pickle) if isinstance(source, Path) else source
    _refuse_training_mode(program)
    module, values = program.module(), input_values(program)
    own = {name: _declared(name, value) for name, value in values.items() if is_tensor(value)}
    remedy = "Export the program again with that shape, or with dynamic_shapes."
    inputs = settle_inputs(list(own.values()), request, fixed=remedy)
    results = program.call_spec.out_spec.unflatten(_output_values(program))
    names = [each.name for each in inputs]
    picked = pick_outputs(list(named_leaves(results, is_tensor)), request.output_names, names)

    def on_tensors(*given: torch.Tensor) -> dict[str, torch.Tensor]:
        tensors = dict(zip(own, given, strict=True))
        args, kwargs = program.call_spec.in_spec.unflatten(list((values | tensors).values()))
        outputs = list(named_leaves(module(*args, **kwargs), is_tensor).values())
        return {name: outputs[position] for name, position in picked.items()}

    def bare(feeds: dict[str, np.ndarray]) -> list[Any]:
        outputs = on_tensors(*as_tensors(module, [feeds[name] for name in names]))
        return [*map(as_array, outputs.values())]

    def run(feeds: dict[str, np.ndarray]) -> list[Any]:
        with left_unchanged(module):
            return bare(feeds)

    def trace(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        with left_unchanged(module):
            return tensors_made_by(lambda: bare(feeds))

    @contextlib.contextmanager
    def timing(threads: int) -> Iterator[Run]:
        with on_threads(threads), left_unchanged(module):
            yield bare

    examples = declared_examples(list(own), names, request.example_inputs, as_array)
    if _may_write(program):
        arrays = [_example(values[name]) for name in own]
        if changes_that_matter(module, lambda x: bare(dict(zip(names, x, strict=True))), arrays):
            # The module of a program keeps its state in buffers, as any other does.
            shapes_by_name = {each.name: each.shape for each in inputs}
            again = positional_request(request, shapes_by_name, as_tensors(module, arrays))
            return with_examples(export_module(Wrapper(module, on_tensors), again), examples)
    operators = {as_library_operator(node.target) for node in _nodes(program)} - {None}
    shapes = [each.shape for each in inputs]
    recorded = list(recorded_guards(program, shapes))
    try:
        captured = exporters.capture(program, (), shapes, operators, request)
    except Exception as error:
        raise export_failure({exporters.capture: error}, request) from error
    types = {old: tensor_type(i.name, i.dtype, i.shape) for old, i in zip(own, inputs, strict=True)}
    written = exporters.Written(captured.path, tidied([*recorded, *captured.guards]))
    model, device = exporters.with_signature(written, types, picked), device_of(module)
    return Exported(model, run, FRAMEWORK, examples, trace=trace, timing=timing, device=device)


def _load(path: Path, trusted: bool) -> Any:
    remedy = (
        "It needs the PyTorch release that saved it, or a later one. Register its custom operators "
        "in the file of --custom-ops. If it holds pickled objects, pass --trust-pickle."
    )
    with explained(f"cannot load {path}", remedy), path.open("rb") as file:
        with contextlib.nullcontext() if trusted else _without_pickles():
            return torch.export.load(file)


@contextlib.contextmanager
def _without_pickles() -> Iterator[None]:
    """The loader has no argument for this, and falls back on plain pickle."""
    before = os.environ.get(_WEIGHTS_ONLY)
    os.environ[_WEIGHTS_ONLY] = "1"
    try:
        yield
    finally:
        del os.environ[_WEIGHTS_ONLY]
        if before is not None:
            os.environ[_WEIGHTS_ONLY] = before


def _nodes(program: Any) -> Iterator[Any]:
    for part in program.graph_module.modules():
        yield from getattr(getattr(part, "graph", None), "nodes", ())


def _may_write(program: Any) -> bool:
    schemas = (getattr(node.target, "_schema", None) for node in _nodes(program))
    outputs = (spec.kind.name for spec in program.graph_signature.output_specs)
    return any(s and s.is_mutable for s in schemas) or any("MUTATION" in kind for kind in outputs)


def _example(value: Any) -> np.ndarray:
    """An example input of the size that the program was captured at."""
    shape = [size if isinstance(size, int) else size.node.hint for size in value.shape]
    return np.asarray(as_array(torch.ones(shape, dtype=value.dtype)))


def _refuse_training_mode(program: Any) -> None:
    for node in _nodes(program):
        if "dropout" in str(node.target) or "batch_norm" in str(node.target):
            parameters = (p.name for p in getattr(node.target, "_schema").arguments)  # noqa: B009
            given: Mapping[str, Any] = dict(zip(parameters, node.args, strict=False)) | node.kwargs
            has_effect = given.get("p") or given.get("running_mean") is not None
            if has_effect and any(given.get(flag) for flag in _TRAINING_FLAGS):
                raise ModelError(
                    f"the program was captured in training mode ({node.target}).\n"
                    "Call model.eval() before torch.export.export."
                )


def _output_values(program: Any) -> list[Any]:
    nodes = {node.name: node for node in program.graph.nodes}
    specs = [s for s in program.graph_signature.output_specs if s.kind.name == "USER_OUTPUT"]
    return [value_of(spec.arg, nodes) for spec in specs]


def _declared(name: str, value: Any) -> DeclaredInput:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return DeclaredInput(name, np.asarray(as_array(torch.empty(0, dtype=value.dtype))).dtype, shape)
