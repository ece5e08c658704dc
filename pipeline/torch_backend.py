"""`torch.compile(module, backend="tvm_pipeline")`, for inference.

Dynamo passes a module's weights as inputs, but our kernels are fast only with constant ones. So a
graph is built at its first call with the weights and sizes of that call, and again if they change.
"""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

import pipeline
from pipeline.errors import UnsupportedModelError, UsageError

# One graph may serve every layer of a kind, each with its own weights.
_BUILDS_KEPT = 128
_VALUES_WATCHED = 16


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> "CompiledGraph":
    """The backend. `options` go to `pipeline.compile`. `mode` is for Inductor, and is ignored."""
    return CompiledGraph(graph, [_is_weight(value) for value in example_inputs], options or {})


def _is_weight(value: Any) -> bool:
    # Dynamo marks a module's buffers as static.
    is_static = getattr(value, "_dynamo_static_input_type", None) is not None
    return is_static or isinstance(value, torch.nn.Parameter)


class CompiledGraph:
    def __init__(
        self, graph: torch.fx.GraphModule, are_weights: list[bool], options: Mapping[str, Any]
    ) -> None:
        self._graph, self._are_weights, self._options = graph, are_weights, dict(options)
        self._builds: OrderedDict[tuple[Any, ...], _Build] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        key = tuple(map(_identity, arguments, self._are_weights))
        with self._lock:
            build = self._builds.pop(key, None)
            if build is None or build.is_stale():
                build = _Build(self._graph, arguments, self._are_weights, self._options)
            self._builds[key] = build
            if len(self._builds) > _BUILDS_KEPT:
                self._builds.popitem(last=False)
        return build.run(arguments)


def _identity(value: Any, is_weight: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.shape, value.stride(), value.dtype, value.device, is_weight and value.data_ptr()


class _Build:
    """The graph, compiled for one set of weights and sizes."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        arguments: Sequence[Any],
        are_weights: list[bool],
        options: dict[str, Any],
    ) -> None:
        tensors = [i for i, value in enumerate(arguments) if isinstance(value, torch.Tensor)]
        self._inputs = [i for i in tensors if not are_weights[i]]
        # Holding them also keeps other tensors from taking their addresses.
        self._weights = [arguments[i].detach() for i in tensors if are_weights[i]]
        self._samples = [_sample(weight) for weight in self._weights]
        self._state = self._current_state()

        results = _results_of(graph, arguments)
        # What is not computed: sizes, and views, which a caller may go on to write through.
        self._views = {
            position: (i, r.shape, r.stride(), r.storage_offset() - arguments[i].storage_offset())
            for position, r in enumerate(results)
            for i in tensors
            if _is_view(r, arguments[i])
        }
        self._constants = [None if isinstance(r, torch.Tensor) else r for r in results]
        self._computed = [
            position
            for position, result in enumerate(results)
            if isinstance(result, torch.Tensor) and position not in self._views
        ]
        self._devices = [results[position].device for position in self._computed]
        if not self._computed:
            return
        if not {"target", "device"} & options.keys():
            gpus = [device for device in self._devices if device.type == "cuda"]
            options = {"device": str(gpus[0]) if gpus else "cpu", **options}
        module = _Frozen(graph, arguments, self._inputs, self._computed)
        examples = self._inputs_among(arguments)
        self._model = pipeline.compile(module, example_inputs=examples, **options)

    def is_stale(self) -> bool:
        return self._current_state() != self._state

    def _current_state(self) -> tuple[list[int], list[bytes]]:
        """torch counts writes, but not those through `.data`, so a few values are watched too."""
        versions = [weight._version for weight in self._weights if not weight.is_inference()]
        kinds = dict.fromkeys((sample.device, sample.dtype) for sample in self._samples)
        groups = ([s for s in self._samples if (s.device, s.dtype) == kind] for kind in kinds)
        return versions, [torch.cat(g).cpu().view(torch.uint8).numpy().tobytes() for g in groups]

    def run(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        results = list(self._constants)
        for position, (i, shape, stride, offset) in self._views.items():
            base = arguments[i]
            results[position] = base.as_strided(shape, stride, base.storage_offset() + offset)
        if self._computed:
            tracked = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]
            if tracked and torch.is_grad_enabled():
                outputs = _WithoutGradient.apply(lambda: self._compute(arguments), *tracked)
            else:
                outputs = self._compute(arguments)
            for position, output in zip(self._computed, outputs, strict=True):
                results[position] = output
        return tuple(results)

    def _inputs_among(self, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        # An export needs an input, even one that nothing reads.
        return tuple(arguments[i].detach() for i in self._inputs) or (torch.zeros(1),)

    def _compute(self, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        outputs = self._model(*self._inputs_among(arguments))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        pairs = zip(outputs, self._devices, strict=True)
        return tuple(torch.as_tensor(output, device=device) for output, device in pairs)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """A view of a few values, spread over the weight's memory."""
    steps = zip(weight.shape, weight.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if weight.numel() else 0
    count = min(span, _VALUES_WATCHED)
    return weight.as_strided((count,), (max(1, span // _VALUES_WATCHED),))


def _is_view(result: Any, argument: torch.Tensor) -> bool:
    return (
        isinstance(result, torch.Tensor)
        and result.dtype == argument.dtype
        and result.numel() > 0
        and result.untyped_storage().data_ptr() == argument.untyped_storage().data_ptr()
    )


def _results_of(graph: torch.fx.GraphModule, arguments: Sequence[Any]) -> Sequence[Any]:
    """PyTorch's own, once it is clear that a compiled model can do all that the graph does."""
    for node in graph.graph.output_node().all_input_nodes:
        value = node.meta.get("example_value")
        is_number = isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat)
        if is_number and (isinstance(value, torch.SymFloat) or has_free_unbacked_symbols(value)):
            raise UnsupportedModelError(
                f'the graph returns "{node.name}", a Python number that depends on the data.\n'
                "Keep it as a tensor."
            )
    # Copies made outside inference mode count the writes to them.
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        copies = [a.clone() if isinstance(a, torch.Tensor) else a for a in arguments]
        versions = [getattr(copy, "_version", None) for copy in copies]
        graph(*copies)
        nodes = graph.graph.find_nodes(op="placeholder")
        for node, copy, version, original in zip(nodes, copies, versions, arguments, strict=True):
            if isinstance(copy, torch.Tensor) and _was_written(copy, version, original):
                raise UnsupportedModelError(
                    f'the graph changes "{node.name}" in place, which a compiled model cannot.\n'
                    "Call .eval() on the module, and write to a clone of any input."
                )
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        results: Sequence[Any] = graph(*arguments)
    return results


def _was_written(copy: torch.Tensor, version: int | None, original: torch.Tensor) -> bool:
    # Batch norm updates its statistics without counting it as a write.
    return copy._version != version or not torch.allclose(copy, original, 0, 0, equal_nan=True)


class _Frozen(torch.nn.Module):
    """The graph as a function of its true inputs alone."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        arguments: Sequence[Any],
        inputs: list[int],
        outputs: list[int],
    ) -> None:
        super().__init__()
        self.graph_module, self.inputs, self.outputs = graph, inputs, outputs
        self.others = [None if isinstance(a, torch.Tensor) else a for a in arguments]
        with torch.inference_mode(False):
            for position, value in enumerate(arguments):
                if isinstance(value, torch.Tensor) and position not in inputs:
                    self.register_buffer(f"weight{position}", value.detach().clone())

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments = [getattr(self, f"weight{i}", other) for i, other in enumerate(self.others)]
        for position, value in zip(self.inputs, inputs, strict=False):
            arguments[position] = value
        results = self.graph_module(*arguments)
        return tuple(results[position] for position in self.outputs)


class _WithoutGradient(torch.autograd.Function):
    """Plain outputs would let `backward` succeed, with this graph's share silently left out."""

    @staticmethod
    def forward(_context: Any, compute: Any, *_tracked: torch.Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> Any:
        raise UsageError(
            "the tvm_pipeline backend is for inference, and has no gradients.\n"
            "Train with another backend."
        )
