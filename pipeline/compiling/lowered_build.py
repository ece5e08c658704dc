"""Build a model in lower precisions, and again in stricter ones until its error is in bounds."""

import contextlib
import dataclasses
from collections.abc import Callable

from pipeline.building.options import with_quantization
from pipeline.compiling.checked_build import built_and_checked
from pipeline.errors import VerificationError
from pipeline.measuring.report.content import Content
from pipeline.progress import Progress
from pipeline.quantizing.accuracy import Run
from pipeline.quantizing.lowering import Lowering
from pipeline.runtime.format.artifact import Artifact
from pipeline.source.preparing import Prepared
from pipeline.verification.options import CheckOptions
from pipeline.verification.running import Runner, Skipped


def lowered_and_built(
    prepared: Prepared,
    lowering: Lowering,
    check: CheckOptions | None,
    progress: Progress,
    report: Callable[[Artifact, Content], None] | None = None,
) -> Artifact:
    """The build is verified against the graph that was compiled, which the artifact keeps."""
    shown: list[tuple[Artifact, Content]] = []

    def note(artifact: Artifact, content: Content) -> None:
        shown[:] = [(artifact, content)]

    while True:
        lowered = lowering.propose()
        assert lowered.options
        try:
            artifact = built_and_checked(
                prepared.with_graph(lowered.graph), lowered.options, check, progress,
                note if report else None,
            )  # fmt: skip
        except VerificationError as failure:
            if lowering.tighten_floats(failure.inputs):
                continue
            if report and shown:
                report(*shown[0])
            raise
        if verdict := lowering.confirmed(lowered, artifact.manifest, *_on_device(artifact, check)):
            break
    artifact = dataclasses.replace(artifact, manifest=with_quantization(artifact.manifest, verdict))
    if report:
        content = dataclasses.replace(shown[0][1], verification=artifact.manifest.verification)
        report(artifact, content)
    return artifact


def _on_device(artifact: Artifact, check: CheckOptions | None) -> tuple[Run | None, str | None]:
    """The emulator and qemu are too slow for many samples."""
    with contextlib.suppress(Skipped):
        if check and (runner := Runner(artifact, check)).is_native:
            return lambda inputs: runner.run(inputs)[0], runner.device
    return None, None
