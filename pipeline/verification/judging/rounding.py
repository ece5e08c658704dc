"""How far a quantized model's outputs may move when a value near a step rounds the other way.

Two right implementations differ in the last bits of a float, so now and then they round it to
different integers, and later layers spread that step. The reference measures this on itself: it is
run again with every value moved slightly up, and then down, just before it is rounded.
Such steps go either way. An error that leans one way is a fault, however small its elements are.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import onnx

from frontends.graph.traversal import model_nodes
from pipeline.data.quantized_operators import DYNAMIC, OUTPUT_SCALES
from pipeline.runtime.format.verdict import OutputComparison
from pipeline.verification.judging.block_rounding import block_rounding, may_round_blocks
from pipeline.verification.judging.comparison import Tolerance, compare_output
from pipeline.verification.judging.perturbation import Edit, Editor

# A fifth of what verification allows a float32 result.
_NUDGE = 2e-5
# Of that nudge, run by run.
AMOUNTS = (1, -1, 0.8, -0.8, 0.6, -0.6, 0.4, -0.4)
# The reference's own figures are measured on only a few runs.
_SPREAD_MARGIN, _NOISE_MARGIN, _DRIFT_MARGIN = 2, 3, 4
# A comparison that could not see a gain of this much shows nothing.
_GAIN_TO_SHOW = 0.02
# An operator that chooses its own scale has its input shifted, by this share of its largest value.
# onnxruntime rounds in an LSTM where we do not, so there the shift is half a step.
_SHIFTS = dict.fromkeys(DYNAMIC, _NUDGE) | {"DynamicQuantizeLSTM": 1 / 255}


def _rounds(node: onnx.NodeProto) -> bool:
    if node.op_type in OUTPUT_SCALES:
        return any(node.input[OUTPUT_SCALES[node.op_type] :][:1])
    return node.op_type in _SHIFTS


def rounds_to_integers(model: onnx.ModelProto) -> bool:
    return any(_rounds(node) or may_round_blocks(node) for node in model_nodes(model))


def nudged_rounding(model: onnx.ModelProto, rounds_blocks: bool | None = None) -> Edit:
    """Unless `rounds_blocks` says, the runs take turns to round where that is optional."""
    edit_blocks = block_rounding(model, rounds_blocks)

    def edit(node: onnx.NodeProto, write: Editor) -> None:
        edit_blocks(node, write)
        _nudge(node, write)

    return edit


def _nudge(node: onnx.NodeProto, write: Editor) -> None:
    if _rounds(node) and node.op_type in OUTPUT_SCALES:
        position = OUTPUT_SCALES[node.op_type]
        factor = write.add("Add", write.number(1), write.times_amount(_NUDGE))
        node.input[position] = write.add("Mul", node.input[position], factor)
    elif _rounds(node):
        largest = write.add("ReduceMax", write.add("Abs", node.input[0]), keepdims=0)
        shift = write.add("Mul", largest, write.times_amount(_SHIFTS[node.op_type]))
        node.input[0] = write.add("Add", node.input[0], shift)


def _drifts(error: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The error's components along the output itself and along a constant: a gain and an offset.

    Each is taken over the whole, and in the worst channel. Steps that go either way leave them
    near the size of one element's error, while a drift grows with the root of their number.
    """
    # Both sides have steps. Along either one alone, the other would seem to have shrunk.
    midway, found = right + error / 2, []
    for channels in (None, min(1, error.ndim - 1), error.ndim - 1):
        over = tuple(axis for axis in range(error.ndim) if axis != channels)
        for direction in (midway, np.ones_like(right)):
            length = np.sqrt(np.square(direction).sum(over))
            found.append(
                np.max(np.abs((error * direction).sum(over)) / np.where(length, length, 1))
            )
    return np.array(found)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def allow_for_steps(
    output: OutputComparison,
    ours: np.ndarray,
    expected: np.ndarray,
    plain: np.ndarray,
    nudged: Iterator[np.ndarray],
    tolerance: Tolerance,
) -> OutputComparison:
    """Passes a failed output whose errors are like those between `plain` and its `nudged` runs."""
    runs = [next(nudged), next(nudged)]
    spread = max(compare_output("", run, plain, tolerance).max_abs_error or 0 for run in runs)
    wider = dataclasses.replace(tolerance, floor=_SPREAD_MARGIN * spread)
    if not spread or not (judged := compare_output(output.name, ours, expected, wider)).passed:
        return judged if spread else output

    def finite(array: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.atleast_1d(array).astype(np.float64), posinf=0, neginf=0)

    right = finite(expected)
    error, length = finite(ours) - right, float(np.linalg.norm(right))
    drifts = _drifts(error, right)
    # More runs are made only while the first ones do not account for it.
    theirs, noise = np.zeros_like(drifts), 0.0
    for count, run in enumerate(itertools.chain(runs, nudged), 1):
        if run.shape == plain.shape == expected.shape:
            change = finite(run) - finite(plain)
            theirs, noise = (
                np.maximum(theirs, _drifts(change, finite(plain))),
                max(noise, _rms(change)),
            )
        allowed = _DRIFT_MARGIN * (theirs + _rms(error)) + tolerance.fraction * length
        is_noisier = _rms(error) > _NOISE_MARGIN * noise + tolerance.fraction * _rms(right)
        if count >= len(runs) and not is_noisier and (drifts <= allowed).all():
            break
    else:
        gain = float(np.vdot(error, right)) / (length**2 or 1)
        note = (
            "the error is systematic, which a quantized model's rounding does not explain (gain "
            f"{gain:+.2%}, offset {error.mean():+.3g}, RMS {_rms(error):.3g} against {noise:.3g})"
        )
        return dataclasses.replace(judged, passed=False, note=note)
    note = f"the model is quantized, and rounding moves the reference by {spread:.3g}"
    if allowed[0] < _GAIN_TO_SHOW * length:
        return dataclasses.replace(judged, note=judged.note or note)
    note += f", which would hide an error of {_GAIN_TO_SHOW:.0%}"
    return dataclasses.replace(judged, conclusive=False, compared=False, note=note)
