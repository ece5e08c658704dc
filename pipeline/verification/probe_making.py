"""Make the probe with which a build that no GPU has verified checks itself on the first one."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import onnx

from frontends.custom.definitions import Definitions
from frontends.graph.storage import StoredModel
from frontends.graph.traversal import names_read, nested_graphs
from pipeline.errors import InputError
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.probe import Probe, ProbeInput, ProbeOutput
from pipeline.runtime.format.verdict import OutputComparison, Verification
from pipeline.runtime.model import with_random_state
from pipeline.verification.concluding import Sample
from pipeline.verification.judging.choices import find_choices, is_step
from pipeline.verification.judging.comparison import scale_of
from pipeline.verification.judging.perturbation import Nudged
from pipeline.verification.judging.rounding import nudged_rounding, rounds_to_integers
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.reference import Reference, ReferenceFailure
from pipeline.workers.emulation import EmulatedExecutor
from targets.cuda.emulator.native_code import emulator_digest

# With its entries in the manifest, a probe stays under 100 KB.
_INPUT_BYTES, _CHECKSUMS, _MOST_OUTPUTS = 40_000, 4093, 32
_MOST_ELEMENTS_READ = 1 << 20
# A GPU rounds otherwise than the emulator, and a false alarm would stop a sound model.
_MARGIN = 2
# One step of a quantized tensor, and what later layers make of it.
_QUANTIZED_FRACTION = 0.05
# Half of a quantized output's elements must agree to this share of their spread, unless right
# results typically differ by over a quarter of that, or its own steps are as large.
_SPREAD_SHARE, _TYPICAL_MARGIN, _STEP_MARGIN = 0.5, 4, 1.5
# After these, one near tie moves every later element.
_REORDERING = ("NonMaxSuppression", "NonZero", "TopK", "Unique", "Compress")


def needs_probe(artifact: Artifact, verification: Verification) -> bool:
    """Whether it has a plan that no GPU has run."""
    devices = [each.device for each in verification.plans or (verification,)]
    on_gpus = [each for each in devices if each and each.startswith("cuda")]
    return len(on_gpus) < len(artifact.manifest.target.plans)


def with_probe(
    artifact: Artifact,
    graph: StoredModel,
    definitions: Definitions,
    sample: Sample,
    is_random: bool,
    options: CheckOptions,
) -> Artifact:
    """`sample` is a comparison that passed. `is_random` says that its inputs were not given.

    Inputs that are too large to store are drawn anew from some of their own values.
    """
    manifest, data = artifact.manifest, bytearray()
    names = [spec.name for spec in manifest.inputs]
    arrays = with_random_state(manifest, (sample.inputs[name] for name in names), options.seed)
    inputs = tuple(_stored(*each, data) for each in zip(arrays, _shares(arrays), strict=True))
    redrawn = [each for each in inputs if each.count != math.prod(each.shape)]
    ours: Sequence[np.ndarray] | None = sample.ours
    expected = sample.expected
    if redrawn:
        arrays, ours = [each.made_from(memoryview(data)) for each in inputs], None
        # Random floats are as good as those that were checked. Others have to be tried.
        are_alike = is_random and all(np.dtype(each.dtype).kind == "f" for each in redrawn)
        try:
            expected = [*Reference(graph, definitions).run(dict(zip(names, arrays, strict=False)))]
            if manifest.uses_random or not are_alike:
                emulator = EmulatedExecutor(artifact.plan(0), DeviceChoice("emulator"))
                ours = emulator.run_counted(arrays, options.emulation_limit or None)[0]
        except (ReferenceFailure, InputError, TimeoutError):
            return artifact

    jumping, reordered = _after_choices(graph.model)
    is_stepped = rounds_to_integers(graph.model)
    # What other right implementations give for a quantized model, on the probe's own inputs.
    others: list[Sequence[np.ndarray]] = []
    if is_stepped:
        nudged = Nudged(graph, definitions, nudged_rounding(graph.model))
        with contextlib.suppress(ReferenceFailure):
            others = [nudged.run(dict(zip(names, arrays, strict=False)), x) for x in (1, -1)]
        others += [] if ours is None else [ours]
    judged = [
        (position, compared)
        for position, compared in enumerate(sample.outputs)
        if compared.compared
        and compared.name not in reordered
        and expected[position].size
        and expected[position].dtype.kind in "biuf"
        # A note tells of an allowance that was made for those very inputs.
        and not (ours is None and not others and compared.note and compared.name not in jumping)
    ][:_MOST_OUTPUTS]
    outputs = []
    for position, compared in judged:
        right, most_sums = expected[position], _CHECKSUMS // len(judged)
        output = _summary(
            position, right, compared, most_sums, compared.name in jumping, is_stepped
        )
        if others:
            limit = _limit_for_steps(output.limit, right, [x[position] for x in others], compared)
            output = dataclasses.replace(output, limit=limit)
        if ours is None:  # A few of the untried inputs may lie where a function is ill-conditioned.
            output = dataclasses.replace(output, misses=max(output.misses, output.count // 500))
        sums = output.sums_of(right)
        if ours is None or not output.fault_in(ours[position], sums):
            outputs.append(dataclasses.replace(output, offset=_append(data, sums)))
    probe = Probe(inputs, tuple(outputs), emulator_digest())
    manifest = dataclasses.replace(manifest, probe=probe)
    return dataclasses.replace(artifact, manifest=manifest, probe_data=memoryview(bytes(data)))


def _shares(arrays: Sequence[np.ndarray]) -> list[int]:
    """How many elements of each are stored. Small ones, such as sizes and masks, stay whole."""
    counts, room = [0] * len(arrays), _INPUT_BYTES
    for done, index in enumerate(sorted(range(len(arrays)), key=lambda i: arrays[i].nbytes)):
        array, share = arrays[index], room // (len(arrays) - done)
        counts[index] = min(array.size, max(share // array.itemsize, 1))
        room -= counts[index] * array.itemsize
    return counts


def _stored(array: np.ndarray, count: int, data: bytearray) -> ProbeInput:
    values = array.reshape(-1)
    if count < array.size:
        values = values[np.random.default_rng(0).integers(array.size, size=count)]
    return ProbeInput(array.dtype.name, array.shape, _append(data, values), count)


def _append(data: bytearray, values: np.ndarray) -> int:
    data += bytes(-len(data) % 8)
    offset = len(data)
    data += values.tobytes()
    return offset


def _summary(
    position: int,
    right: np.ndarray,
    compared: OutputComparison,
    most_sums: int,
    can_jump: bool,
    is_stepped: bool,
) -> ProbeOutput:
    """An output that rounding can make jump is judged by single elements. Half must agree."""
    scale = scale_of(right[np.isfinite(right)].astype(np.float64))
    growth = max(scale / compared.scale, 1) if compared.scale else 1
    tolerance = _MARGIN * ((compared.atol or 0) * growth + (compared.rtol or 0) * scale)
    if is_stepped:
        tolerance = max(tolerance, _QUANTIZED_FRACTION * scale)
    is_lenient = can_jump or is_stepped
    step = math.ceil(right.size / (most_sums if is_lenient else _MOST_ELEMENTS_READ))
    step += step % 2 == 0  # An even one would meet only some columns of most shapes.
    taken = math.ceil(right.size / step)
    count = min(taken, most_sums)
    # Errors with scrambled signs add up as the root of their number.
    terms = math.ceil(taken / count)
    limit = tolerance * min(terms, 3 * math.sqrt(terms))
    misses = math.ceil(count / 2) if is_lenient else 0
    return ProbeOutput(position, right.shape, step, 4 * scale or 1.0, count, limit, misses)


def _limit_for_steps(
    widest: float, right: np.ndarray, others: Sequence[np.ndarray], compared: OutputComparison
) -> float:
    """The limit that half of a quantized output's elements must keep. The `others` are right too.

    A share of the scale alone would pass values in any order, since most logits lie close together.
    """
    finite = np.isfinite(right)
    if not finite.any() or any(each.shape != right.shape for each in others):
        return widest
    values = right[finite].astype(np.float64)
    spread = np.median(np.abs(values - np.median(values)))
    step = np.diff(np.unique(values)).min(initial=math.inf)
    rounding = _MARGIN * (compared.rtol or 0) * scale_of(values)
    telling = max(_SPREAD_SHARE * spread, _STEP_MARGIN * step, rounding)
    typical = max(np.median(np.nan_to_num(np.abs(each[finite] - values))) for each in others)
    return float(max(min(widest, telling), _TYPICAL_MARGIN * typical))


def _after_choices(model: onnx.ModelProto) -> tuple[set[str], set[str]]:
    """The tensors that follow a choice between floats, and those of them that it can reorder."""
    choices = {name for node, _ in find_choices(model) for name in node.output}
    jumping: set[str] = set()
    reordered: set[str] = set()
    for node in model.graph.node:
        read = set(names_read(node))
        inner = (each for body in nested_graphs(node) for each in body.node)
        if choices.intersection(node.output) or read & jumping or any(map(is_step, inner)):
            jumping.update(node.output)
            if node.op_type in _REORDERING or read & reordered:
                reordered.update(node.output)
    return jumping, reordered
