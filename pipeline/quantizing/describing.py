"""The verdict on a lower precision, in words."""

import warnings
from collections import defaultdict

from frontends.graph.naming import listed
from pipeline.errors import ModelWarning
from pipeline.runtime.format.verdict import OutputError, Quantization, Reason
from pipeline.wording import counted

ERROR_HEADINGS = ("output", "relative error", "worst sample", "top-1 agreement")
_REASONS: dict[Reason, str] = {
    "asked": "as asked",
    "error": "to bound the error",
    "range": "for NaN or infinity",
    "samples": "for lack of samples",
    "speed": "for speed",
    "unsupported": "for lack of an integer form",
}


def headline(verdict: Quantization) -> str:
    parts = [f"{counted(count, 'layer')} in {name}" for name, count in verdict.layers.items()]
    mix = ", ".join([*parts, f"{'the rest' if parts else 'the model'} in {verdict.floats}"])
    is_calibrated = verdict.layers and verdict.calibration_samples
    samples = f", calibrated on {counted(verdict.calibration_samples, 'sample')}"
    return f"Precision {verdict.precision}: {mix}{samples if is_calibrated else ''}"


def error_caption(verdict: Quantization) -> str:
    count = verdict.held_out_samples
    inputs = counted(count, "held-out sample") if count else "verification's inputs"
    bound = "" if verdict.max_error is None else f", at most {verdict.max_error:g}"
    return (
        f"Error against the float model{bound} ({inputs}, run on {verdict.device or 'onnxruntime'})"
    )


def error_row(output: OutputError) -> list[str]:
    def figure(value: float | None) -> str:
        if value is None:
            return "not finite"
        return f"{value:.3g}" if output.is_float else f"{value:.1%} differ"

    agreement = "-" if output.top1_agreement is None else f"{output.top1_agreement:.1%}"
    return [output.name, figure(output.error), figure(output.worst_error), agreement]


def kept_lines(verdict: Quantization, most: int = 8) -> list[str]:
    """Each names at `most` so many layers."""
    groups = defaultdict(list)
    for layer in verdict.kept:
        groups[layer.precision, layer.reason].append(layer.name)
    return [
        f"kept in {precision} {_REASONS[reason]}: {listed(names, most)}"
        for (precision, reason), names in groups.items()
    ]


def warn_of_notes(verdict: Quantization | None) -> None:
    """A caller may never look at the verdict."""
    for note in verdict.notes if verdict else ():
        warnings.warn(note, ModelWarning, stacklevel=3)
