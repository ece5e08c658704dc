"""Export a module that keeps state, by way of one that takes the state and returns the next."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from frontends.graph.entries import State
from frontends.graph.traversal import names_read
from frontends.protocol import Exported, ExportRequest
from frontends.pytorch.eager.running import FlatModule, as_tensors, evaluating, to_numpy
from frontends.pytorch.eager.stepping import missed_by, stepping_form, trial
from frontends.tracing.state import named_states, unsupported_state, with_states_declared
from pipeline.errors import UnsupportedModelError

_BY_HAND = "y, state = model(x, state)"


class Wrapper(torch.nn.Module):
    """Its `forward` is a function of tensors that uses `model`, whose mode it leaves alone."""

    def __init__(self, model: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)

    def train(self, mode: bool = True) -> "Wrapper":
        if not isinstance(self.model, torch.fx.GraphModule):  # A program's mode cannot change.
            self.model.train(mode)
        return self


def positional_request(
    request: ExportRequest, shapes: Mapping[str, Sequence[int | str]], examples: Sequence[Any]
) -> ExportRequest:
    """For a `Wrapper` that takes these inputs, and names its outputs itself."""
    return dataclasses.replace(
        request,
        example_inputs=tuple(examples),
        input_shapes=shapes,
        input_names=[*shapes],
        output_names=(),
    )


def with_examples(exported: Exported, examples: dict[str, np.ndarray] | None) -> Exported:
    other = exported.alternative
    alternative = (lambda: with_examples(other(), examples)) if other else None
    return dataclasses.replace(exported, examples=examples, alternative=alternative)


def export_stateful(
    flat: FlatModule,
    arrays: Sequence[np.ndarray],
    outputs: Sequence[str],
    changed: Sequence[str],
    request: ExportRequest,
    export: Callable[[torch.nn.Module, ExportRequest], Exported],
    left_out: Sequence[str] = (),
) -> Exported:
    """`changed` are the members that a call changes, and `export` takes a module without state."""
    module, call = flat.model, flat.call
    changed = [
        name.removeprefix("model.") if isinstance(module, Wrapper) else name for name in changed
    ]
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise unsupported_state(changed, "TorchScript hides how it changes", _BY_HAND)
    with evaluating(module):
        form = stepping_form(flat, arrays, left_out)
        missed = missed_by(form, arrays) if form else []
    prefix = "model." if isinstance(module, Wrapper) else ""
    if missed:
        missed = [name.removeprefix(prefix) for name in missed]
        raise unsupported_state(missed, "its Python code decides on that", _BY_HAND)
    if form is None or not form.states:
        raise unsupported_state(changed, "that state grows, or is not all in tensors", _BY_HAND)
    states = named_states(
        [kept.name.removeprefix(prefix) for kept in form.states],
        [to_numpy(kept.initial) for kept in form.states],
        [*call.names, *outputs],
    )
    names = [*outputs, *(state.output for state in states)]
    shapes = dict(zip(call.names, call.shapes, strict=True))
    shapes |= {state.name: kept.shape for state, kept in zip(states, form.states, strict=True)}
    examples = [*as_tensors(module, arrays), *(kept.example for kept in form.states)]
    wrapper = Wrapper(module, lambda *given: dict(zip(names, form(*given), strict=True)))

    def run_calls(calls: Sequence[dict[str, np.ndarray]]) -> list[Sequence[np.ndarray]]:
        results: list[Sequence[np.ndarray]] = []
        with evaluating(module), trial(module), contextlib.suppress(Exception):
            for feeds in calls:
                found = flat(*as_tensors(module, [feeds[name] for name in call.names]))
                results.append([np.array(to_numpy(tensor)) for tensor in found])
        return results

    def declared(exported: Exported) -> Exported:
        assert isinstance(exported.model, Path)
        other = exported.alternative
        return dataclasses.replace(
            exported,
            model=with_states_declared(exported.model, states),
            alternative=(lambda: declared(other())) if other else None,
            run_calls=run_calls,
        )

    try:
        exported = export(wrapper, positional_request(request, shapes, examples))
    except UnsupportedModelError as error:
        cause, _, details = str(error).partition("\n")
        refusal = unsupported_state(
            changed, f"with that as an input, {cause.rstrip('.')}", _BY_HAND
        )
        raise UnsupportedModelError(f"{refusal}\n{details}") from error
    needed = _needed_states(exported.model, outputs, states)
    pairs = zip(states, form.states, strict=True)
    # Such as a copy of the last result, which would tie later calls to its sizes.
    if unused := [kept.name for state, kept in pairs if state.name not in needed]:
        return export_stateful(
            flat, arrays, outputs, changed, request, export, [*left_out, *unused]
        )
    return with_examples(declared(exported), call.examples)


def _needed_states(path: Any, outputs: Sequence[str], states: Sequence[State]) -> set[str]:
    """Those that reach an output, in this call or a later one."""
    graph = onnx.load(path, load_external_data=False).graph
    sources = {name: names_read(node) for node in graph.node for name in node.output}
    sources |= {state.name: [str(state.output)] for state in states}
    reached, pending = set(outputs), list(outputs)
    while pending:
        new = set(sources.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached & {state.name for state in states}
