"""Run the model and the reference on the same inputs, and pass judgement."""

import dataclasses
import math
import os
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
from frontends.custom.undefined import undefined_nodes
from frontends.naming import listed
from frontends.storage import StoredModel
from pipeline.data.input_files import Examples, resolve_examples
from pipeline.defaults import EMULATION_LIMIT_SECONDS
from pipeline.emulation import EmulatedExecutor
from pipeline.errors import DeviceError, InputError, UsageError, VerificationError
from pipeline.loading import ModelOrPath, artifact_from
from pipeline.progress import Progress, silent
from pipeline.runtime.artifact import Artifact
from pipeline.runtime.devices import DeviceChoice, native_executor
from pipeline.runtime.ffi import import_ffi_without_torch
from pipeline.runtime.gpus import choose_gpu, query_driver
from pipeline.runtime.host import check_host
from pipeline.runtime.verdict import EmulatorCounts, Verification
from pipeline.verification.comparison import Tolerance, compare_output, default_fraction
from pipeline.verification.reference import Reference, ReferenceFailure, stored_reference
from pipeline.verification.sampling import check_seed, sample_inputs

# On the high side, so that only hopeless models are turned away unseen. A timer stops the others.
EMULATED_FLOPS_PER_CORE = 2e9

Inputs = dict[str, np.ndarray]


class _Skipped(Exception):
    """The comparison cannot be made here, through no fault of the model."""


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


def verify(
    model: ModelOrPath,
    *,
    inputs: Examples | None = None,
    custom_ops: CustomOps | None = None,
    device: str = "auto",
    threads: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    seed: int = 0,
    emulation_limit: float = EMULATION_LIMIT_SECONDS,
    progress: Progress | None = None,
) -> Verification:
    """Compare a model, or a `.tvmp` file, with onnxruntime on this machine.

    A CUDA build runs on the emulator where no GPU can run it. Raises `VerificationError` if the
    outputs differ. The artifact is not changed.
    """
    options = CheckOptions(DeviceChoice.parse(device, threads), atol, rtol, seed, emulation_limit)
    artifact = artifact_from(model)
    options.choice.check_suits(artifact.manifest.target.kind)
    check_host(artifact.manifest.target)
    examples = resolve_examples(artifact.manifest.inputs, inputs)
    definitions = load_definitions(custom_ops)
    with stored_reference(artifact) as graph:
        undefined = undefined_nodes(graph.model, {})
        if lacking := [
            k for k in undefined if not isinstance(definitions.get(k), TensorExpression)
        ]:
            raise UsageError(
                f"verifying needs the numpy reference of {listed(map(label, lacking))}.\n"
                "Give the same --custom-ops (custom_ops=) as when it was compiled."
            )
        used = {key: definitions[key] for key in undefined}
        return check_artifact(artifact, graph, used, examples, options, progress or silent)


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
) -> Verification:
    try:
        choice = _device_for(artifact, options)
        progress("running onnxruntime")
        inputs, expected = _expected_outputs(artifact, graph, definitions, examples, options.seed)
        progress("verifying on the emulator" if choice.kind == "emulator" else "verifying")
        device, ours, counts = _run(artifact, choice, inputs, options.emulation_limit)
    except _Skipped as skipped:
        return Verification("skipped", reason=str(skipped))
    tolerance = Tolerance(default_fraction(graph.model), options.atol, options.rtol)
    outputs = tuple(
        compare_output(spec.name, found, wanted, tolerance)
        for spec, found, wanted in zip(artifact.manifest.outputs, ours, expected, strict=True)
    )
    verification = Verification(
        status="passed" if all(output.passed for output in outputs) else "failed",
        device=device,
        reference=Reference.name,
        inputs=f"random, seed {options.seed}" if examples is None else "given",
        outputs=outputs,
        emulator_counts=counts,
    )
    if not verification.passed:
        raise VerificationError(_failure_message(artifact, verification, definitions), verification)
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
    if choice.kind == "emulator" and 0 < options.emulation_limit < seconds:
        raise _too_large(f"its {flops / 1e9:.3g} GFLOP would take", options.emulation_limit)
    return choice


def _too_large(evidence: str, limit: float) -> _Skipped:
    return _Skipped(
        f"the model is too large to emulate: {evidence} over {limit:g} s. "
        "Force it with --emulation-limit 0 (emulation_limit=0), or verify on a GPU."
    )


def _expected_outputs(
    artifact: Artifact,
    graph: StoredModel,
    definitions: Definitions,
    examples: Inputs | None,
    seed: int,
) -> tuple[Inputs, list[np.ndarray]]:
    try:
        reference = Reference(graph, definitions)
    except ReferenceFailure as failure:
        raise _Skipped(str(failure)) from failure
    if examples is not None:
        try:
            return examples, reference.run(examples)
        except ReferenceFailure as failure:
            raise InputError(f"{failure}\nCheck the inputs that you gave.") from failure
    attempts, problem = [], ""
    for inputs in sample_inputs(graph.model, artifact.manifest.inputs, seed):
        try:
            outputs = reference.run(inputs)
        except ReferenceFailure as failure:
            problem = str(failure)
            continue
        attempts.append((sum(np.count_nonzero(~np.isfinite(o)) for o in outputs), inputs, outputs))
        if attempts[-1][0] == 0:
            break
    if not attempts:
        raise _Skipped(f"on random inputs, {problem} Give real ones with --inputs.")
    return min(attempts, key=lambda attempt: attempt[0])[1:]


def _run(
    artifact: Artifact, choice: DeviceChoice, inputs: Inputs, limit: float
) -> tuple[str, list[np.ndarray], EmulatorCounts | None]:
    arrays = [inputs[spec.name] for spec in artifact.manifest.inputs]
    if choice.kind != "emulator":
        executor = native_executor(artifact, choice)
        return executor.device, executor.run(arrays, [None] * len(artifact.manifest.outputs)), None
    try:
        return "emulator", *EmulatedExecutor(artifact, choice).run_counted(
            arrays, timeout=limit or None
        )
    except TimeoutError as error:
        raise _too_large("it was stopped after running for", limit) from error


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


def _failure_message(
    artifact: Artifact, verification: Verification, definitions: Definitions
) -> str:
    lines = [f"the outputs on {verification.device} differ from onnxruntime's."]
    lines += differences(verification)
    if twofold := [label(k) for k, d in definitions.items() if isinstance(d, TensorExpression)]:
        lines.append(f"Check that `compute` and `reference` agree for {listed(twofold)}.")
    if any(kernel.name.startswith("winograd") for kernel in artifact.manifest.kernels):
        lines.append(
            "Winograd convolution rounds more, and spreads NaN and infinity: try --no-winograd."
        )
    lines.append("--opt-level 0 rules out our kernels; --atol and --rtol set the tolerance.")
    return "\n".join(lines)
