"""Export a live module with the exporter that suits it, and keep the other in reserve."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from frontends.frameworks import is_instance, quietly, reason_of
from frontends.graph.naming import pick_outputs, tensor_type
from frontends.protocol import Exported, ExportRequest, Run
from frontends.pytorch import exporters
from frontends.pytorch.eager.observing import device_of, on_threads, tensors_made_by
from frontends.pytorch.eager.running import (
    FlatModule,
    as_array,
    as_tensors,
    evaluating,
    float_type,
    from_numpy,
    to_numpy,
)
from frontends.pytorch.eager.snapshots import WeightKeeper
from frontends.pytorch.eager.state import changes_that_matter
from frontends.pytorch.eager.watching import Watch
from frontends.pytorch.guards.single_items import with_single_items
from frontends.pytorch.operators.library_operators import as_library_operator, has_symbolic
from frontends.pytorch.stateful import export_stateful
from frontends.tracing.calls import Call, find_call
from pipeline.errors import ModelError, UnsupportedModelError

FRAMEWORK = f"PyTorch {torch.__version__}"

Exporter = Callable[..., exporters.Written]
_NAMES = {exporters.capture: "torch.export", exporters.trace: "the TorchScript tracer"}


def export_module(module: torch.nn.Module, request: ExportRequest) -> Exported:
    module = _unwrapped(module)
    if any(weight.is_meta for weight in module.parameters()):
        raise ModelError("the module is on the meta device.\nLoad its weights first.")
    signature = _signature(module)
    constants = _constants(module, signature)

    def run(call: Call, arrays: Sequence[np.ndarray]) -> tuple[dict[str, Any], Watch]:
        tensors = as_tensors(module, arrays)
        # Watching also keeps attention off its fused path, which treats padding differently.
        with evaluating(module), WeightKeeper(module), Watch(tensors) as watch:
            outputs = FlatModule(module, call, constants).named_outputs(tensors)
        return {name: as_array(tensor) for name, tensor in outputs.items()}, watch

    call, arrays, (outputs, watch) = find_call(
        signature, request, as_array, float_type(module), run
    )
    if not outputs:
        raise UnsupportedModelError(
            "the model returns no tensor, so there is nothing to trace.\n"
            "Return a tensor, or a tuple, list, dict or dataclass of them."
        )
    picked = pick_outputs(list(outputs), request.output_names, call.names)
    flat, device = FlatModule(module, call, constants), device_of(module)
    flat.positions = list(picked.values())
    operators = watch.library_operators | _scripted_operators(module)
    types = map(tensor_type, call.names, (array.dtype for array in arrays), call.shapes)
    inputs = dict(zip(exporters.input_placeholders(len(arrays)), types, strict=True))

    def as_it_is(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [to_numpy(tensor) for tensor in flat(*as_tensors(module, inputs))]

    with evaluating(module):
        changed = changes_that_matter(module, as_it_is, arrays)
    if changed:
        return export_stateful(flat, arrays, [*picked], changed, request, export_module)

    def own_outputs(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        results = list(run(call, [feeds[name] for name in call.names])[0].values())
        return [results[position] for position in flat.positions]

    def bare(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        tensors = (from_numpy(feeds[name]).to(device) for name in call.names)
        return [to_numpy(tensor) for tensor in flat(*tensors)]

    def trace(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        with evaluating(module):
            return tensors_made_by(lambda: bare(feeds))

    @contextlib.contextmanager
    def timing(threads: int) -> Iterator[Run]:
        with on_threads(threads), evaluating(module):
            yield bare

    def attempt(order: Sequence[Exporter]) -> Exported:
        failures: dict[Exporter, Exception] = {}
        for position, exporter in enumerate(order):
            try:
                with quietly(), evaluating(module):
                    tensors = as_tensors(module, arrays)
                    written = exporter(flat, tensors, call.shapes, operators, request)
                exporters.refuse_pinned_axes(written.guards)
            except MemoryError:
                raise
            except Exception as error:
                failures[exporter] = error
                continue
            outputs = {name: i for i, name in enumerate(picked)}
            path = exporters.with_signature(written, inputs, outputs)
            with quietly():
                guards = with_single_items(written.guards, flat, arrays, path)
            if guards != written.guards:
                path = exporters.with_signature(
                    exporters.Written(written.path, guards), inputs, outputs
                )
            # The other exporter ignores `symbolic`, and would hide a mistake in one.
            rest = [] if watch.has_symbolic else order[position + 1 :]
            return Exported(
                path,
                own_outputs,
                FRAMEWORK,
                call.examples,
                alternative=functools.partial(attempt, rest) if rest else None,
                trace=trace,
                timing=timing,
                device=device,
            )
        raise export_failure(failures, request) from next(iter(failures.values()))

    return attempt(_exporters_for(module, watch, request))


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    if is_instance(module, "torch._dynamo", "OptimizedModule"):  # From torch.compile.
        return _unwrapped(module._orig_mod)
    return module


def _signature(module: torch.nn.Module) -> inspect.Signature:
    if not hasattr(module.forward, "schema"):
        return inspect.signature(module.forward)
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return inspect.Signature(
        [
            parameter(each.name, default=None) if each.has_default_value() else parameter(each.name)
            for each in module.forward.schema.arguments[1:]
        ]
    )


def _constants(module: torch.nn.Module, signature: inspect.Signature) -> dict[str, Any]:
    """A Hugging Face model returns its cache unless told not to, and that is no tensor."""
    if not is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
        return {}
    takes_it = "use_cache" in signature.parameters
    return {"use_cache": False} if takes_it else {}


def _scripted_operators(module: torch.nn.Module) -> set[Any]:
    """TorchScript runs out of the watch's sight, but lists its operators."""
    scripts = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    inner = {id(child) for script in scripts for child in script.children()}
    operators = set()
    for script in (script for script in scripts if id(script) not in inner):
        for qualified in torch.jit.export_opnames(script):
            namespace, _, name = qualified.partition(".")[0].partition("::")
            operators.add(as_library_operator(getattr(getattr(torch.ops, namespace), name, None)))
    return operators - {None}


def _exporters_for(module: torch.nn.Module, watch: Watch, request: ExportRequest) -> list[Exporter]:
    parts, opset = list(module.modules()), exporters.traced_opset(request)
    if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        return [exporters.trace]
    suits_tracer = (
        watch.has_symbolic
        or any(has_symbolic(operator, opset) for operator in watch.library_operators)
        or opset < exporters.OLDEST_CAPTURED_OPSET
        # torch.export unrolls some of these, and fixes the length of the sequence.
        or any(isinstance(part, torch.nn.RNNBase) for part in parts)
    )
    return [exporters.trace, exporters.capture][:: 1 if suits_tracer else -1]


def export_failure(failures: dict[Exporter, Exception], request: ExportRequest) -> ModelError:
    for error in failures.values():
        if isinstance(error, exporters.UntraceableError):
            return UnsupportedModelError(str(error))
    lines = ["PyTorch cannot export the model."]
    lines += [f"With {_NAMES[e]}: {reason_of(_root_cause(error))}" for e, error in failures.items()]
    remedy = "Rewrite that step with other tensor operations, or make it a custom operator."
    lines.append(f"{remedy} A later --opset may have it." if request.opset else remedy)
    return UnsupportedModelError("\n".join(lines))


def _root_cause(error: BaseException) -> BaseException:
    """torch.onnx wraps it in errors that only say which of its steps failed."""
    while error.__cause__ and type(error).__module__.startswith("torch.onnx"):
        error = error.__cause__
    return error
