"""Compare a build's logits with a reference's, at every call of the scripts."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from frontends.graph.storage import StoredModel
from frontends.huggingface.generating import read_decoder
from frontends.protocol import ExportRequest
from pipeline.errors import VerificationError
from pipeline.progress import Progress
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.verdict import CheckedSize, Divergence, Verification
from pipeline.scratch import scratch_folder
from pipeline.verification.generation.divergence import Yardstick, distances
from pipeline.verification.generation.playing import GraphPlayer, Played, play_build
from pipeline.verification.generation.scripts import Expected, Script, Writer, expected_of
from pipeline.verification.judging.comparison import Tolerance, compare_output, default_fraction
from pipeline.verification.options import CheckOptions
from pipeline.verification.plans import check_plans
from pipeline.verification.running import Skipped, too_large

# Engines round activations to 8 bits each in its own way, and one step moves all that follows.
_ROUNDED_ACTIVATIONS_FRACTION = 0.08
# A model with outliers may differ by this many times what the rounding itself changes.
_ROUNDING_MARGIN = 2
_INTEGER_PRODUCTS = 4


@dataclass(frozen=True)
class GenerationCheck:
    """Without `expected`, the reference is onnxruntime, on the graphs that were compiled."""

    expected: Expected | None = None
    yardstick: Yardstick | None = None


def check_generation(
    artifact: Artifact,
    graph: StoredModel,
    check: GenerationCheck,
    options: CheckOptions,
    progress: Progress,
) -> Verification:
    """Raises `VerificationError` if the logits differ, or a quantized build is past its limit."""
    expected = check.expected or _by_onnxruntime(graph, options, progress)
    yardstick, precision = check.yardstick, artifact.manifest.precision

    def check_plan(plan: Artifact, own: CheckOptions) -> Verification:
        progress("verifying step by step")
        scripts = [*expected.scripts, *([yardstick.script] if yardstick else [])]
        try:
            device, played = play_build(plan, scripts, own)
            if len(played[0]) < min(2, len(scripts[0].calls)):
                raise too_large(f"a prompt and a step take over {own.emulation_limit:g} s")
        except Skipped as skipped:
            found = yardstick.found if yardstick else None
            return Verification("skipped", reason=str(skipped), divergence=found)
        result = _compared(played, expected, graph, precision, own)
        if result.status == "failed" and _rounds_activations(graph.model):
            floor = _ROUNDING_MARGIN * _rounding_noise(graph, expected.scripts)
            result = _compared(played, expected, graph, precision, own, floor)
        result = dataclasses.replace(result, device=device)
        if result.status == "failed":
            raise _mismatch(result, expected, graph if check.expected else None, own)
        return _with_divergence(result, yardstick, played[-1]) if yardstick else result

    return check_plans(artifact, options, check_plan)


def check_against(
    reference: Any,
    loading: Mapping[str, Any],
    graph: StoredModel,
    recorded: Divergence | None,
    seed: int,
    progress: Progress,
) -> GenerationCheck:
    """For a saved build and a source. A quantized one is held to the limit that it `recorded`."""
    with scratch_folder() as folder:
        found = read_decoder(reference, ExportRequest(folder, **loading), None, progress)
        writer = Writer(graph, seed)
        if not recorded:
            return GenerationCheck(expected_of(found.framework, found.scorer, writer.scripts()))
        measured = expected_of(found.framework, found.scorer, [writer.measuring_script()])
    (script,), (logits,) = measured.scripts, measured.logits
    steps = script.steps(logits)
    figures = dataclasses.replace(recorded, text=writer.origin, tokens=steps[..., 0].size)
    return GenerationCheck(yardstick=Yardstick(script, steps, figures))


def check_export(graph: StoredModel, expected: Expected, options: CheckOptions) -> Verification:
    """Raises `VerificationError` if the graphs, run by onnxruntime, differ from their source."""
    player = GraphPlayer(graph)
    played = [[*player.play(script)] for script in expected.scripts]
    result = _compared(played, expected, graph, "fp32", options)
    if result.status == "failed":
        raise VerificationError(
            f"the export is at fault, not the compiler: with its cache, the model differs from "
            f"{expected.reference} {result.reason}.\nLeave out --task to compile it without a "
            "cache. --atol and --rtol set the tolerance.",
            result,
        )
    return result


def _by_onnxruntime(graph: StoredModel, options: CheckOptions, progress: Progress) -> Expected:
    progress("running onnxruntime")
    scripts, player = Writer(graph, options.seed).scripts(), GraphPlayer(graph)
    return Expected("onnxruntime", scripts, tuple(map(player.play, scripts)))


def _rounds_activations(model: onnx.ModelProto) -> bool:
    return any(
        "Quantize" in node.op_type.replace("BlockQuantized", "")
        or any(a.name == "accuracy_level" and a.i == _INTEGER_PRODUCTS for a in node.attribute)
        for node in model.graph.node
    )


def _rounding_noise(graph: StoredModel, scripts: Sequence[Script]) -> float:
    """The most that onnxruntime's logits move when its matmuls stop rounding their inputs."""
    exact = copy.deepcopy(graph.model)
    for attribute in (a for node in exact.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    players = GraphPlayer(graph), GraphPlayer(graph.with_graph(exact))
    pairs = ([_centred(player.play(script)) for player in players] for script in scripts)
    return max(float(np.abs(rounded - plain).max()) for rounded, plain in pairs)


def _centred(logits: np.ndarray) -> np.ndarray:
    """An offset that softmax ignores must not widen the tolerance."""
    return logits - np.median(logits, axis=-1, keepdims=True)


def tolerance_for(model: onnx.ModelProto, precision: str, options: CheckOptions) -> Tolerance:
    least = _ROUNDED_ACTIVATIONS_FRACTION if _rounds_activations(model) else 0.0
    return Tolerance(max(default_fraction(model, precision), least), options.atol, options.rtol)


def _compared(
    played: Played,
    expected: Expected,
    graph: StoredModel,
    precision: str,
    options: CheckOptions,
    floor: float = 0.0,
) -> Verification:
    tolerance = dataclasses.replace(tolerance_for(graph.model, precision, options), floor=floor)
    is_rounded = _rounds_activations(graph.model)
    outputs, sizes, reason = [], [], None
    for script, ours, theirs in zip(expected.scripts, played, expected.logits, strict=False):
        for call, found, right in zip(script.calls, ours, theirs, strict=False):
            if call.lengths:
                continue
            if is_rounded:
                found, right = _centred(found), _centred(right)
            outputs.append(output := compare_output("logits", found, right, tolerance))
            axes = {"batch": len(right), "tokens": call.count, "position": max(call.positions)}
            sizes.append(CheckedSize(axes))
            if not output.passed and not reason:
                reason = (
                    f"at position {', '.join(map(str, call.positions))}, in a call of {call.count} "
                    f"tokens: {output.note}, by up to {output.max_abs_error or 0:.3g}"
                )
    worst = max(outputs, key=lambda o: (not o.passed, (o.max_abs_error or 0) / (o.scale or 1)))
    is_shown = any(output.conclusive for output in outputs)
    return Verification(
        "failed" if reason else "passed" if is_shown else "inconclusive",
        reference=expected.reference,
        inputs=_described(sizes, Writer(graph, options.seed)),
        outputs=(worst,),
        reason=reason or (None if is_shown else worst.note),
        precision=precision,
        sizes=tuple(sizes),
    )


def _described(sizes: Sequence[CheckedSize], writer: Writer) -> str:
    length = max(size.axes["position"] + size.axes["tokens"] for size in sizes)
    parts = [f"{len(sizes)} calls on {writer.origin}"]
    parts += [f"up to position {length}"]
    parts += ["with rows of different lengths"] if sizes[-1].axes["batch"] > 1 else []
    parts += [f"short of its window of {window}" for window in writer.windows() if window >= length]
    return ", ".join(parts)


def _mismatch(
    result: Verification, expected: Expected, export: StoredModel | None, options: CheckOptions
) -> VerificationError:
    if export:
        check_export(export, expected, options)
    remedy = (
        "--opt-level 0 rules out our kernels"
        if result.precision == "fp32"
        else f"The model may overflow in {result.precision}: try bf16 or fp32"
    )
    return VerificationError(
        f"the logits on {result.device} differ from those of {expected.reference} {result.reason}."
        f"\n{remedy}; --atol and --rtol set the tolerance.",
        result,
    )


def _with_divergence(
    result: Verification, yardstick: Yardstick, played: Sequence[np.ndarray]
) -> Verification:
    """onnxruntime's figures stand if the build had no time to run the whole text."""
    found = yardstick.found
    if len(played) == len(yardstick.script.calls):
        figures = distances(yardstick.script.steps(played), yardstick.logits)
        found = dataclasses.replace(found, engine=str(result.device), **figures)  # type: ignore[arg-type]
    result = dataclasses.replace(result, divergence=found)
    if found.error > found.max_error:
        raise VerificationError(
            f"the quantized model's error is {found.error:.3g}, past the limit of "
            f"{found.max_error:g}.\nRaise --max-error, or use more bits.",
            dataclasses.replace(result, status="failed"),
        )
    return result
