"""Fill in `page.html`. Jinja escapes every value, so names from the model stay text."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from pipeline.measuring.report import figures
from pipeline.measuring.report.content import Content
from pipeline.quantizing import describing
from pipeline.runtime.format.manifest import Manifest
from pipeline.runtime.format.verdict import OutputComparison
from pipeline.verification.concluding import Sample, coverage

# A decoder has dozens of outputs. All are in the table; the worst are also drawn.
_OUTPUTS_DRAWN = 6
_KERNELS_PLOTTED = 20


@dataclass(frozen=True)
class _Drawing:
    output: OutputComparison
    histogram: str | None
    exact_share: float
    pictures: dict[str, str]


def render_page(title: str, manifest: Manifest, content: Content) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["figure"] = lambda x, form=".3g": "-" if x is None else format(x, form)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    profile = content.profile
    kernels = sorted(
        profile.kernels if profile else (), key=lambda k: -(k.ms or k.flops_executed or 0)
    )
    points = [
        (row, kernel.flops_needed / content.kernel_bytes[kernel.name], kernel.gflops)
        for row, kernel in enumerate(kernels[:_KERNELS_PLOTTED], 1)
        if kernel.flops_needed and kernel.gflops and content.kernel_bytes.get(kernel.name)
    ]
    peak = profile.peak_gflops if profile else None
    return template.render(
        **vars(content),
        title=title,
        manifest=manifest,
        quantization=manifest.verification.quantization,
        describing=describing,
        drawings=list(_drawings(content)),
        kernels=kernels,
        coverage=coverage(content.verification) if content.verification else [],
        roofline=figures.roofline(points, peak, content.gigabytes_per_second) if points else None,
    )


def _drawings(content: Content) -> Iterator[_Drawing]:
    outputs = content.verification.outputs if content.verification else ()
    ranked = sorted(
        enumerate(outputs),
        key=lambda each: (each[1].passed, -(each[1].max_abs_error or 0) / (each[1].scale or 1)),
    )
    for position, output in ranked[:_OUTPUTS_DRAWN]:
        # Of a dynamic model's comparisons, the one whose figures the table shows.
        sample = next((s for s in content.samples if s.outputs[position] == output), None)
        if sample and output.compared and output.max_abs_error is not None:
            yield _drawing(sample, position)


def _drawing(sample: Sample, position: int) -> _Drawing:
    ours, expected = sample.ours[position], sample.expected[position]
    errors, output = figures.absolute_errors(ours, expected), sample.outputs[position]
    pictures = {f'input "{name}"': figures.picture(x, x) for name, x in sample.inputs.items()}
    pictures["output"] = figures.picture(ours, like=expected)
    pictures[f"difference, up to {output.max_abs_error:.3g}"] = figures.picture(errors)
    return _Drawing(
        output,
        figures.histogram(errors, output.atol),
        float(np.mean(ours == expected)),
        {caption: uri for caption, uri in pictures.items() if uri},
    )
