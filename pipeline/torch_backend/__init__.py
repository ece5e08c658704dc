"""`torch.compile(module, backend="tvm_pipeline")`, for inference.

AOTAutograd turns dynamo's graph into ATen operators without side effects, and afterwards applies
the writes to inputs. We compile its arithmetic. What only PyTorch can do as eager does stays with
it: drawing from its generators, and making the views that the caller gets back.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import default_partition
from torch._inductor import config as inductor_config

from pipeline.errors import UnsupportedModelError, UsageError
from pipeline.settings import MIXED_PRECISIONS
from pipeline.torch_backend.memory import (
    correct_layouts,
    keep_views,
    pass_complex_as_pairs,
    refuse_sparse_tensors,
    spell_out_strides,
)
from pipeline.torch_backend.nodes import Editor
from pipeline.torch_backend.numbers import FLOATS_AS_TENSORS, derive_sizes, pass_numbers_as_tensors
from pipeline.torch_backend.packing import with_weights
from pipeline.torch_backend.randomness import leave_random_to_torch
from pipeline.torch_backend.spellings import decompositions, respell
from pipeline.torch_backend.staging import leave_library_operators_to_torch, staged

_SET_BY_THE_CALL = ("example_inputs", "input_shapes", "input_names", "output_names")
_FOR_A_WHOLE_MODEL = {"calibration", "max_error"}


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend. `mode` is for Inductor, and is ignored.

    `options` go to `pipeline.compile`, but for `freezing`: the promise that no weight will change.
    """
    options = dict(options or {})
    if given := [name for name in _SET_BY_THE_CALL if name in options]:
        raise UsageError(
            f"{given[0]} does not apply to torch.compile, which takes it from each call.\n"
            "Leave it out of the options."
        )
    if options.get("precision") in MIXED_PRECISIONS or options.keys() & _FOR_A_WHOLE_MODEL:
        raise UsageError(
            "torch.compile builds a model in parts, so it cannot calibrate the whole or bound its "
            "error.\nGive the module to pipeline.compile, with these options."
        )
    is_frozen = bool(options.pop("freezing", inductor_config.freezing))
    backend = aot_autograd(
        fw_compiler=functools.partial(_compile_forward, options=options, is_frozen=is_frozen),
        bw_compiler=lambda _graph, _inputs: make_boxed_func(_refuse_gradients),
        partition_fn=_without_backward,
        decompositions=decompositions() | FLOATS_AS_TENSORS,
    )
    compiled: Callable[..., Any] = backend(graph, example_inputs)
    return compiled


def _compile_forward(
    module: torch.fx.GraphModule, _inputs: Sequence[Any], options: dict[str, Any], is_frozen: bool
) -> Any:
    facts = torch._guards.TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")[len(facts.tokens) :]
    positions = {*facts.static_input_indices} - {*facts.mutated_inp_runtime_indices}
    weights = {node for position, node in enumerate(inputs) if position in positions}
    try:
        _rewrite(Editor(module.graph), options)
    except UnsupportedModelError as error:
        # At the call, as a build's refusal is. Dynamo would wrap it in an error of its own.
        return make_boxed_func(functools.partial(_refuse, error))
    runner = staged(module, weights, lambda region: with_weights(region, options, is_frozen))
    return make_boxed_func(runner.forward)


def _rewrite(editor: Editor, options: Mapping[str, Any]) -> None:
    refuse_sparse_tensors(editor)
    correct_layouts(editor)
    derive_sizes(editor)
    leave_random_to_torch(editor)
    if "custom_ops" not in options:
        leave_library_operators_to_torch(editor)
    keep_views(editor)
    spell_out_strides(editor)
    pass_complex_as_pairs(editor)
    pass_numbers_as_tensors(editor)
    respell(editor)


def _refuse(error: UnsupportedModelError, *_arguments: Any) -> Any:
    raise error.with_traceback(None)


def _without_backward(
    joint: torch.fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> Any:
    """Outputs still require gradients as eager's do, but nothing is saved for computing them."""
    output = joint.graph.output_node()
    results, gradients = output.args[0][:num_fwd_outputs], output.args[0][num_fwd_outputs:]
    # An input whose gradient is None would be detached, and `backward` would silently pass it by.
    stand_in = joint.graph.find_nodes(op="placeholder")[-1]
    output.args = ([*results, *(gradient and stand_in for gradient in gradients)],)
    joint.graph.eliminate_dead_code()
    joint.recompile()
    return default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)


def _refuse_gradients(*_arguments: Any) -> Any:
    raise UsageError(
        "the tvm_pipeline backend is for inference, and has no gradients.\n"
        "Train with another backend."
    )
