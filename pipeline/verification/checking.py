"""Run the model and the reference on the same inputs, and pass judgement."""

import dataclasses
from collections.abc import Callable

from frontends.custom.definitions import (
    CustomOps,
    Definitions,
    read_definitions,
)
from frontends.graph.relax_node import holds_relax_module
from frontends.graph.storage import StoredModel
from pipeline.errors import VerificationError
from pipeline.progress import Progress
from pipeline.runtime.ffi import import_ffi_without_torch
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.verdict import Verification
from pipeline.verification.concluding import Sample, verdict
from pipeline.verification.explaining import failure_message, fault_message, precision_advice
from pipeline.verification.inner_values import InnerValues
from pipeline.verification.inputs.sampling import Inputs, Sampler
from pipeline.verification.judging.judge import Judge
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.reference import ReferenceFailure
from pipeline.verification.references.engine import Engine
from pipeline.verification.running import Runner, Skipped
from pipeline.verification.trials import Trials, has_windows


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
    own = "TVM" if holds_relax_module(graph.model) else "onnxruntime"
    name = engine.name if engine else own
    manifest, precision = artifact.manifest, judged_as or artifact.manifest.precision
    try:
        runner = Runner(artifact, options)
        inside = InnerValues(manifest, graph, definitions, options, progress)
        judge = Judge(graph, definitions, options, inside, manifest.uses_random, engine, precision)
    except (Skipped, ReferenceFailure) as skipped:
        return Verification("skipped", reason=str(skipped))
    sampler = Sampler(graph.model, manifest.inputs, examples, options.seed)
    trials = Trials(manifest, sampler, judge, runner, progress, observe)
    progress(f"running {name}")
    trials.run_all(examples, has_windows(graph.model))
    origin = f"random, seed {options.seed}" if examples is None else "given"
    note = f" ({engine.note})" if engine and engine.note else ""
    verification = verdict(trials.findings, origin, manifest, judge.reference.name + note)
    if verification.status != "failed":
        return verification
    if (sample := trials.findings.mismatch) is None:
        raise VerificationError(fault_message(verification), verification)
    overflow, advice = precision_advice(manifest, graph, definitions, sample)
    verification = dataclasses.replace(verification, reason=overflow)
    message = failure_message(artifact, verification, definitions, name, advice)
    raise VerificationError(message, verification, sample.inputs)
