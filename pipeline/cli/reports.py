"""Results as lines of text."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli.console import table
from pipeline.compiling.winograd_fallback import fallback_note
from pipeline.measuring.timing.benchmarking import EngineTiming
from pipeline.measuring.timing.generation import GenerationTiming
from pipeline.quantizing import describing
from pipeline.runtime.format.processing import PictureSteps, Processing
from pipeline.runtime.format.signature import TensorSpec
from pipeline.runtime.format.verdict import Divergence, Quantization, Verification
from pipeline.runtime.model import Model, artifact_of
from pipeline.source.exporting import ExportReport
from pipeline.verification.concluding import coverage
from pipeline.verification.verifying import Verifications
from pipeline.wording import counted

if TYPE_CHECKING:
    from pipeline.compiling.batch import BuildOutcome


def build_object(model: Model, path: Path, has_source: bool = True) -> dict[str, Any]:
    parts = ("target", "inputs", "outputs", "kernels", "verification")
    found = {"artifact": path, **{part: getattr(model, part) for part in parts}}
    return found | {"bytes": _sizes(model, path, has_source)}


def _sizes(model: Model, path: Path, has_source: bool) -> dict[str, int]:
    """The file's bytes. `other` is the code, the manifest and any tokenizer."""
    artifact, total = artifact_of(model), path.stat().st_size
    weights, source = len(artifact.weights), artifact.source_bytes if has_source else 0
    return {"total": total, "weights": weights, "source": source, "other": total - weights - source}


def _size_line(model: Model, path: Path, has_source: bool) -> str:
    sizes = {part: format_size(size) for part, size in _sizes(model, path, has_source).items()}
    line = f"  size     {sizes['weights']} of weights, {sizes['other']} of code and data"
    if not has_source:
        return f"{line}, no source ONNX"
    return f"{line}, {sizes['source']} of source ONNX (--no-source leaves it out)"


def _kept_lines(processing: Processing) -> list[str]:
    pictures, labels = processing.pictures, processing.labels
    has_steps = pictures != PictureSteps() and not pictures.unreproduced
    kept = ["the preprocessing of pictures"] if has_steps else []
    kept += ["the tokenizer"] if processing.tokenizer else []
    kept += [counted(len(labels.names), "label")] if labels else []
    return [f"  keeps    {', '.join(kept)}"] if kept else []


def state_lines(states: Sequence[TensorSpec], entries: Sequence[Any], width: int) -> list[str]:
    """States of one type and shape share a line. `width` is that of the labels."""
    alike: dict[object, list[TensorSpec]] = {}
    for state in states:
        alike.setdefault((state.dtype, state.shape), []).append(state)
    lines = [
        f"  {'state':{width}}{first}" + (f", and {len(others)} more like it" if others else "")
        for first, *others in alike.values()
    ]
    for entry in entries if len(entries) > 1 else ():
        inputs, outputs = (", ".join(map(str, specs)) for specs in (entry.inputs, entry.outputs))
        lines.append(f"  {'entry':{width}}{entry.name}({inputs}) -> ({outputs})")
    return lines


def build_report(model: Model, path: Path, has_source: bool = True) -> list[str]:
    generic, tuned = (sum(k.origin == each for k in model.kernels) for each in ("generic", "tuned"))
    of_them = f" ({tuned} tuned)" if tuned else ""
    lines = [
        f"Wrote {path} for {model.target} ({format_size(path.stat().st_size)})",
        *(f"  input    {spec}" for spec in model.inputs),
        *(f"  output   {spec}" for spec in model.outputs),
        *state_lines(model.states, [*model.entries.values()], 9),
        f"  kernels  {len(model.kernels) - generic} ours{of_them}, {generic} generic",
        *_kept_lines(artifact_of(model).manifest.processing),
        _size_line(model, path, has_source),
    ]
    is_dynamic = any(isinstance(size, str) for spec in model.inputs for size in spec.shape[1:])
    if generic and is_dynamic and model.target.startswith("cuda"):
        lines.append(
            "  Our CUDA convolution needs a fixed image size. For speed, give --input-shapes."
        )
    if note := fallback_note(artifact_of(model).manifest):
        lines.append(f"  {note}")
    has_past = any(spec.name.startswith("past_key_values") for spec in model.inputs)
    if has_past or artifact_of(model).manifest.processing.could_generate:
        lines.append("  To generate tokens with a cache, compile it with --task generate.")
    return [*lines, *verification_report(model.verification)]


def batch_report(outcomes: Sequence["BuildOutcome"]) -> list[str]:
    def verified(check: Verification | None) -> str:
        if check is None or check.status == "skipped":
            return "skipped" if check else "-"
        return f"{check.status} on {check.device}"

    rows = [
        [o.source, o.target, verified(o.verification), _figure(o.seconds, ".1f"),
         f"FAILED: {str(o.error).splitlines()[0]}" if o.error else str(o.artifact)]
        for o in outcomes
    ]  # fmt: skip
    reasons = {o.verification.reason for o in outcomes if o.artifact and o.verification}
    return [
        f"Wrote {sum(o.error is None for o in outcomes)} of {len(outcomes)} artifacts",
        *table(["model", "target", "verification", "seconds", "artifact"], rows),
        *(f"Not verified: {reason}" for reason in sorted(filter(None, reasons))),
        *(
            f"{o.artifact}: {line}" if position == 0 else line
            for o in outcomes
            if o.verification
            for position, line in enumerate(_quantization_report(o.verification.quantization))
        ),
    ]


def export_report(report: ExportReport, path: Path, simplified: bool) -> list[str]:
    counts = f"{report.nodes_before} before simplification, {report.nodes_after} after"
    return [
        f"Wrote {path} (opset {report.opset}, {format_size(path.stat().st_size)})",
        f"  nodes    {counts if simplified else f'{report.nodes_after}, not simplified'}",
        *(f"  weights  {path.with_name(name)}" for name in report.data_files),
        *verification_report(report.verification),
    ]


def _export_line(check: Verification) -> str:
    if check.status == "skipped":
        return f"Export not checked: {check.reason}"
    error = max((output.max_abs_error or 0 for output in check.outputs), default=0)
    return f"Export matches {check.reference} (max abs error {_figure(error)})"


def verification_report(verification: Verification) -> list[str]:
    if isinstance(verification, Verifications):
        return [line for each in verification.references for line in verification_report(each)]
    return [*_comparison_report(verification), *_quantization_report(verification.quantization)]


def _quantization_report(verdict: Quantization | None) -> list[str]:
    if verdict is None:
        return []
    lines = [describing.headline(verdict), *(f"  {x}" for x in describing.kept_lines(verdict))]
    if rows := [*map(describing.error_row, verdict.outputs)]:
        lines += [describing.error_caption(verdict), *table([*describing.ERROR_HEADINGS], rows)]
    return lines


def _comparison_report(verification: Verification) -> list[str]:
    export = [_export_line(verification.export)] if verification.export else []
    quantized = _divergence_lines(verification.divergence) if verification.divergence else []
    if verification.status == "skipped":
        return [f"Not verified: {verification.reason}", *export, *quantized]
    device = {
        "emulator": "the emulator (no GPU)",
        "cpu": "the CPU",
        "qemu": "qemu (no Arm processor)",
    }.get(str(verification.device), verification.device)
    rows = [
        [o.name, *map(_figure, (o.max_abs_error, o.max_rel_error, o.mse)), _figure(o.cosine, ".7f"),
         _figure(o.scale), "DIFFERS" if not o.passed else "ok" if o.compared else "not compared"]
        for o in verification.outputs
    ]  # fmt: skip
    mode = "" if verification.precision in (None, "fp32") else f" in {verification.precision}"
    header = ["output", "max abs error", "max rel error", "MSE", "cosine", "scale", ""]
    is_inconclusive = verification.status == "inconclusive"
    lines = [
        *([f"Not verified: {verification.reason}"] if is_inconclusive else []),
        *export,
        f"Verification {verification.status}{mode} on {device}, against {verification.reference} "
        f"(inputs: {verification.inputs})",
        *(table(header, rows) if rows else []),
        *(f"  {line}" for line in coverage(verification)),
        *(
            f'  {"note" if o.conclusive else "warning"}: "{o.name}": {o.note}'
            for o in verification.outputs
            if o.note and o.passed
        ),
    ]
    if verification.plans:
        verdicts = (f"{p.name} {p.status} on {p.device or 'no device'}" for p in verification.plans)
        lines.append(f"  plans: {'; '.join(verdicts)}")
    if counts := verification.emulator_counts:
        lines.append(
            f"  {counts.launches} launches, {counts.flops / 1e9:.3g} GFLOP, "
            f"{format_size(counts.global_read_bytes)} of global and "
            f"{format_size(counts.shared_read_bytes)} of shared reads"
        )
    return [*lines, *quantized]


def _divergence_lines(found: Divergence) -> list[str]:
    total = sum(found.weights.values())
    shares = (f"{count / total:.0%} in {kind}" for kind, count in found.weights.items())
    return [
        f"Quantized weights: {', '.join(shares)}",
        f"  KL divergence {found.kl:.3g}, the same top token in {found.top_token_agreement:.1%}, "
        f"error {found.error:.3g} (--max-error {found.max_error:g})",
        f"  against the float model, for {found.tokens} tokens of {found.text}, on {found.engine}",
    ]


def _generation_speed(timing: GenerationTiming) -> list[str]:
    source = "the encoder"
    if timing.prompt_tokens:
        pace = 1e3 * timing.prompt_tokens / timing.first_token_ms
        source = f"a prompt of {counted(timing.prompt_tokens, 'token')} ({pace:.0f} a second)"
    threads = f" with {counted(timing.threads, 'thread')}" if timing.threads else ""
    return [
        f"Speed on {timing.device}{threads}, the median of {counted(timing.runs, 'run')}",
        f"  first token  {timing.first_token_ms:.1f} ms, with {source}",
        f"  decoding     {timing.tokens_per_second:.1f} tokens a second, over {timing.new_tokens}",
    ]


def bench_report(timings: Sequence[EngineTiming]) -> list[str]:
    ours, *peers = timings
    if isinstance(ours, GenerationTiming):
        return _generation_speed(ours)
    rows = [
        [
            t.name,
            t.device or "-",
            f"{t.median_ms:.3f}",
            f"{t.p90_ms:.3f}",
            f"{t.items_per_second:.1f}",
            _figure(t.mse),
            str(t.runs),
        ]
        for t in timings
    ]
    lines = [
        f"Speed with {counted(ours.threads or 1, 'CPU thread')}",
        *table(["engine", "device", "median ms", "p90 ms", "items/s", "MSE", "runs"], rows),
    ]
    for peer in peers:
        elsewhere = (
            f", which ran on {peer.device}" if peer.device not in (ours.device, None) else ""
        )
        ratio = peer.median_ms / ours.median_ms
        lines.append(f"  {ratio:.2f} times the speed of {peer.name}{elsewhere}")
        if peer.note:
            lines.append(f"  note: {peer.name}: {peer.note}")
        if peer.threads is None:
            lines.append(f"  note: {peer.name} chose its own threads")
    if ours.mse_against:
        lines.append(f"  MSE is against the outputs of {ours.mse_against}")
    return lines


def _figure(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None else format(value, form)


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
