"""Run the model and the reference on the same inputs, and pass judgement."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from frontends.custom.definitions import (
    CustomOps,
    Definitions,
    TensorExpression,
    label,
    read_definitions,
)
from frontends.naming import listed
from frontends.storage import StoredModel
from pipeline.emulation import EmulatedExecutor
from pipeline.errors import DeviceError, InputError, UsageError, VerificationError
from pipeline.loading import executor_for
from pipeline.progress import Progress
from pipeline.references.engine import Engine
from pipeline.runtime.artifact import Artifact
from pipeline.runtime.devices import DeviceChoice, Executor
from pipeline.runtime.ffi import import_ffi_without_torch
from pipeline.runtime.gpus import choose_gpu, query_driver
from pipeline.runtime.host import check_host
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.model import check_seed, random_state
from pipeline.runtime.verdict import EmulatorCounts, OutputComparison, Verification
from pipeline.verification.halves import Halves
from pipeline.verification.judging import Judge
from pipeline.verification.overflow import OVERFLOW_REMEDY, find_overflow
from pipeline.verification.parts import Dissected
from pipeline.verification.reference import ReferenceFailure
from pipeline.verification.sampling import Inputs, input_sets, is_dynamic, shapes_of
from pipeline.verification.ties import first_choice

# On the high side, so that only hopeless models are turned away unseen. A timer stops the others.
EMULATED_FLOPS_PER_CORE = 2e9
# One `mma` does the work of many multiply-adds, so tf32 and fp16 builds emulate this much faster.
_TENSOR_CORE_GAIN = 4


class _Skipped(Exception):
    """The comparison cannot be made here, through no fault of the model."""


@dataclass(frozen=True)
class Sample:
    """The arrays of one comparison, with the outputs in the graph's order."""

    inputs: Inputs
    ours: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]
    outputs: tuple[OutputComparison, ...]


@dataclass(frozen=True)
class CheckOptions:
    choice: DeviceChoice
    atol: float | None
    rtol: float | None
    seed: int
    emulation_limit: float

    def __post_init__(self) -> None:
        check_seed(self.seed)
        for name in ("atol", "rtol", "emulation_limit"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise UsageError(f"{name} is {value!r}.\nGive a finite number, 0 or more.")


def load_definitions(custom_ops: CustomOps | None) -> Definitions:
    if custom_ops is not None:
        import_ffi_without_torch()  # A file of definitions may import tvm.
    return read_definitions(custom_ops)


def check_artifact(
    artifact: Artifact,
    graph: StoredModel,
    definitions: Definitions,
    examples: Inputs | None,
    options: CheckOptions,
    progress: Progress,
    engine: Engine | None = None,
    observe: Callable[[Sample], None] | None = None,
    judged_as: str | None = None,
) -> Verification:
    """`engine` takes the place of onnxruntime. `observe` sees each comparison's arrays.

    `judged_as` is the precision whose tolerance applies, if not the artifact's own.
    """
    name = engine.name if engine else "onnxruntime"
    manifest, precision = artifact.manifest, judged_as or artifact.manifest.precision
    try:
        runner = _Runner(artifact, _device_for(artifact, options), options)
        judge = Judge(
            graph, definitions, options.atol, options.rtol, manifest.draws, engine, precision
        )
    except (_Skipped, ReferenceFailure) as skipped:
        return Verification("skipped", reason=str(skipped))
    trials: list[_Trial] = []
    reason = ""
    for position, candidates in enumerate(
        input_sets(graph.model, manifest.inputs, examples, options.seed)
    ):
        try:
            progress(f"running {name}")
            trials.append(_try_on(candidates, judge, runner, progress, observe))
        except (ReferenceFailure, InputError) as failure:
            if examples is not None and position == 0:
                raise InputError(f"{failure}\nCheck the inputs that you gave.") from failure
            problem = str(failure).splitlines()[0]
            reason = f"on random inputs, {problem} Give real ones with --inputs."
        except _Skipped as skipped:
            reason = str(skipped)
            break
    if not trials:
        return Verification("skipped", reason=reason)
    origin = f"random, seed {options.seed}" if examples is None else "given"
    note = f" ({engine.note})" if engine and engine.note else ""
    verification = _verdict(trials, origin, artifact, judge.reference.name + note)
    if verification.status == "failed":
        sample = next(trial.failure for trial in trials if trial.failure)
        overflow, advice = _precision_advice(manifest, graph, definitions, sample)
        verification = dataclasses.replace(verification, reason=overflow)
        message = _failure_message(artifact, verification, definitions, name, advice)
        raise VerificationError(message, verification)
    return verification


def _device_for(artifact: Artifact, options: CheckOptions) -> DeviceChoice:
    target, choice = artifact.manifest.target, options.choice
    try:
        check_host(target)
    except DeviceError as error:
        raise _Skipped(
            f"{str(error).splitlines()[0]} Run `tvm-pipeline verify` where it is deployed."
        ) from error
    if target.kind == "cuda" and choice.kind == "auto":
        try:
            choose_gpu(query_driver(), target, None)
        except DeviceError:
            choice = dataclasses.replace(choice, kind="emulator")
    flops = sum(kernel.flops_needed or 0 for kernel in artifact.manifest.kernels)
    seconds = flops / EMULATED_FLOPS_PER_CORE / len(os.sched_getaffinity(0))
    if artifact.manifest.precision != "fp32":
        seconds /= _TENSOR_CORE_GAIN
    if choice.kind == "emulator" and 0 < options.emulation_limit < seconds:
        raise _too_large(f"its {flops / 1e9:.3g} GFLOP would take", options.emulation_limit)
    return choice


def _too_large(evidence: str, limit: float) -> _Skipped:
    return _Skipped(
        f"the model is too large to emulate: {evidence} over {limit:g} s. "
        "Force it with --emulation-limit 0 (emulation_limit=0), or verify on a GPU."
    )


class _Runner:
    """Runs the artifact, on one set of inputs after another."""

    def __init__(self, artifact: Artifact, choice: DeviceChoice, options: CheckOptions) -> None:
        self._artifact, self._choice, self._options = artifact, choice, options
        self.stage = "verifying on the emulator" if choice.kind == "emulator" else "verifying"

    @functools.cached_property
    def _executor(self) -> Executor:
        return executor_for(self._artifact, self._choice)

    def run(self, inputs: Inputs) -> tuple[str, list[np.ndarray], EmulatorCounts | None]:
        manifest, executor, limit = (
            self._artifact.manifest,
            self._executor,
            self._options.emulation_limit,
        )
        arrays = [inputs[spec.name] for spec in manifest.inputs]
        arrays += [random_state(self._options.seed, 0)] * manifest.draws
        if not isinstance(executor, EmulatedExecutor):
            return executor.device, executor.run(arrays, [None] * len(manifest.outputs)), None
        try:
            return executor.device, *executor.run_counted(arrays, timeout=limit or None)
        except TimeoutError as error:
            raise _too_large("it was stopped after running for", limit) from error


@dataclass(frozen=True)
class _Trial:
    shapes: str
    device: str
    outputs: tuple[OutputComparison, ...]
    counts: EmulatorCounts | None
    failure: Sample | None


def _try_on(
    candidates: Iterable[Inputs],
    judge: Judge,
    runner: _Runner,
    progress: Progress,
    observe: Callable[[Sample], None] | None,
) -> _Trial:
    """Of the first two candidates that the reference takes, use the more finite one."""
    attempts, failures = [], []
    for inputs in candidates:
        try:
            expected = judge.reference.run(inputs)
        except ReferenceFailure as failure:
            failures.append(failure)
            continue
        attempts.append(
            (sum(np.count_nonzero(~np.isfinite(x)) for x in expected), inputs, expected)
        )
        if attempts[-1][0] == 0 or len(attempts) == 2:
            break
    if not attempts:
        raise failures[0]
    _, inputs, expected = min(attempts, key=lambda attempt: attempt[0])
    progress(runner.stage)
    device, ours, counts = runner.run(inputs)
    outputs = judge.compare(inputs, ours, expected)
    sample = Sample(inputs, ours, expected, outputs)
    if observe:
        observe(sample)
    has_passed = all(output.passed for output in outputs)
    return _Trial(shapes_of(inputs), device, outputs, counts, None if has_passed else sample)


def _verdict(trials: list[_Trial], origin: str, artifact: Artifact, reference: str) -> Verification:
    """Each output is reported from the trial in which it did worst."""

    def badness(output: OutputComparison) -> tuple[bool, bool, float]:
        return (
            not output.passed,
            output.conclusive,
            (output.max_abs_error or 0) / (output.scale or 1),
        )

    outputs = tuple(
        max(each, key=badness) for each in zip(*(t.outputs for t in trials), strict=True)
    )
    if is_dynamic(artifact.manifest.inputs):
        origin += "; " + ", and then ".join(trial.shapes for trial in trials)
    verification = Verification(
        status="passed" if all(output.passed for output in outputs) else "failed",
        device=trials[0].device,
        reference=reference,
        inputs=origin,
        outputs=outputs,
        emulator_counts=trials[0].counts,
        precision=artifact.manifest.precision,
    )
    if any(output.compared for output in outputs):
        return verification
    reason = "every output depends on random numbers. The model ran, and their types are right."
    return dataclasses.replace(verification, status="skipped", reason=reason)


def differences(verification: Verification) -> list[str]:
    lines = []
    for output in verification.outputs:
        if not output.passed:
            error = (
                ""
                if not output.max_abs_error
                else f"; largest error {output.max_abs_error:.3g}, scale {output.scale:.3g}"
            )
            lines.append(f'"{output.name}": {output.note}{error}.')
    return lines


def _precision_advice(
    manifest: Manifest, graph: StoredModel, definitions: Definitions, failure: Sample
) -> tuple[str | None, list[str]]:
    """The overflow that is the cause, if one is; and the lines for the error."""
    if (precision := manifest.precision) == "fp32":
        return None, []
    lines = [f"`bisect` tells the rounding of {precision} from a fault of ours."]
    with contextlib.suppress(ReferenceFailure):
        whole = Dissected(graph, definitions, failure.inputs)
        ours = dict(zip(whole.outputs, failure.ours, strict=True))
        halves = Halves(whole, manifest)
        if precision == "fp16" and (found := find_overflow(halves, ours, failure.outputs)):
            return str(found), [str(found), OVERFLOW_REMEDY]
        if node := first_choice(whole, [o.name for o in failure.outputs if not o.passed]):
            lines.append(
                f'Node "{node.name}" ({node.op_type}) makes a choice, which rounding can change '
                "near a tie. Try real --inputs, or compare the values before it."
            )
    return None, [*lines, "--atol and --rtol set the tolerance."]


def _failure_message(
    artifact: Artifact,
    verification: Verification,
    definitions: Definitions,
    name: str,
    advice: list[str],
) -> str:
    lines = [
        f"the outputs on {verification.device} differ from {name}'s "
        f"(inputs: {verification.inputs})."
    ]
    lines += differences(verification)
    if twofold := [label(k) for k, d in definitions.items() if isinstance(d, TensorExpression)]:
        lines.append(f"Check that `compute` and `reference` agree for {listed(twofold)}.")
    if any(kernel.name.startswith("winograd") for kernel in artifact.manifest.kernels):
        lines.append(
            "Winograd convolution rounds more, and spreads NaN and infinity: try --no-winograd."
        )
    lines += advice or ["--opt-level 0 rules out our kernels; --atol and --rtol set the tolerance."]
    return "\n".join(lines)
