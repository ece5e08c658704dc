"""Allow an axis of 1 that Python code has asked about, where it did the same as for longer ones.

Much code asks, such as attention that wants no causal mask for a single token, and then computes
what the exported graph does. The graph is trusted at 1 only if the module makes the same calls
there, gives the graph's results, and takes no further decision that cannot be guarded.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from frontends.graph.onnx_file import read_onnx
from frontends.graph.onnx_runtime import onnxruntime, safe_threads
from frontends.loading import load_source, reference_graph
from frontends.normalize.bfloat16 import uses_bfloat16
from frontends.pytorch.eager.running import FlatModule, as_tensors, evaluating, to_numpy
from frontends.pytorch.eager.watching import Watch
from frontends.pytorch.guards.stand_ins import StandInOperators, stand_ins
from frontends.pytorch.guards.tidying import tidied
from frontends.tracing.float32_ends import as_float32
from pipeline.runtime.format.guards import Guard

# A clamp or a threshold shows only on values that reach it.
_SCALES = (1, -100, 100)
# One comparison shows what these do, whatever the values and the other sizes.
_KEEP_VALUES = (
    "clone",
    "contiguous",
    "expand",
    "expand_as",
    "reshape",
    "squeeze",
    "unsqueeze",
    "view",
)
_FRACTION, _FLOAT16_FRACTION, _BFLOAT16_FRACTION = 1e-4, 1e-2, 5e-2
_FATAL_ONLY = 4


def with_single_items(
    guards: list[Guard], flat: FlatModule, arrays: Sequence[np.ndarray], graph: Path
) -> list[Guard]:
    """`graph` was exported from `flat` with `arrays`, and has its inputs and outputs in order."""
    original = guards
    for axis in dict.fromkeys(guard.axes[0] for guard in guards if len(guard.axes) == 1):
        own = [guard for guard in original if guard.axes == (axis,)]
        against = [guard for guard in own if not guard.holds({axis: 1})]
        if not against or any(g.text not in (f"{axis} >= 2", f"{axis} != 1") for g in against):
            continue
        shapes = [[1 if size == axis else size for size in shape] for shape in flat.call.shapes]
        single = [
            np.ascontiguousarray(array[tuple(slice(1 if n == axis else None) for n in shape)])
            for array, shape in zip(arrays, flat.call.shapes, strict=True)
        ]
        with contextlib.suppress(Exception):  # Then nothing is shown, and the guard stays.
            if _calls(flat, single) == _calls(flat, arrays) and _matches(flat, single, graph):
                known = {guard.text for guard in original}
                further = [g for g in _guards_at(flat, single, shapes) if g.text not in known]
                guards = [guard for guard in guards if guard not in against] + [
                    Guard(("or", ("!=", axis, 1), g.condition), g.origin) for g in further
                ]
    return guards


def _calls(flat: FlatModule, arrays: Sequence[np.ndarray]) -> list[str]:
    tensors = as_tensors(flat.model, arrays)
    with evaluating(flat.model), Watch(tensors) as watch:
        flat(*tensors)
    return [name for name in watch.calls if name not in _KEEP_VALUES]


def _matches(flat: FlatModule, arrays: Sequence[np.ndarray], graph: Path) -> bool:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    fraction, model = _FRACTION, read_onnx(graph)
    options.intra_op_num_threads = safe_threads(model)
    if uses_bfloat16(model):  # onnxruntime lacks the type, and PyTorch rounds each result to it.
        stored, fraction = load_source(graph, graph.parent / "widened"), _BFLOAT16_FRACTION
        graph = stored.folder / "model.onnx"
        graph.write_bytes(reference_graph(stored.model, {}).SerializeToString())
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    has_floats = any(array.dtype.kind in "fV" for array in arrays)
    for scale in _SCALES if has_floats else _SCALES[:1]:
        scaled = [np.asarray(a * scale, a.dtype) if a.dtype.kind in "fV" else a for a in arrays]
        found = session.run(None, dict(zip(names, map(as_float32, scaled), strict=True)))
        tensors = as_tensors(flat.model, scaled)
        with evaluating(flat.model), Watch(tensors):
            expected = [as_float32(to_numpy(output)) for output in flat(*tensors)]
        if not all(_is_close(a, b, fraction) for a, b in zip(found, expected, strict=True)):
            return False
    return True


def _is_close(found: np.ndarray, expected: np.ndarray, fraction: float) -> bool:
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    fraction = _FLOAT16_FRACTION if expected.dtype == np.float16 else fraction
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, fraction, fraction * scale, equal_nan=True)


def _guards_at(
    flat: FlatModule, arrays: Sequence[np.ndarray], shapes: Sequence[Sequence[int | str]]
) -> list[Guard]:
    """What the code goes on to ask of the other axes, as in `if batch == 1 and length > 100`."""
    if not any(isinstance(size, str) for shape in shapes for size in shape):
        return []
    examples = as_tensors(flat.model, arrays)
    with evaluating(flat.model), stand_ins(examples, shapes) as (inputs, symbols, decisions):
        with StandInOperators():
            flat(*inputs)
        return tidied(symbols.guards(decisions))
