"""The `inspect` command, and its tables."""

import contextlib
import signal
import textwrap
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import pipeline
from pipeline.cli import console, flags
from pipeline.cli.flag_groups import SourceFlags, keywords_from
from pipeline.errors import UsageError

if TYPE_CHECKING:
    from pipeline.diagnostics.inspection.describing import BuildSummary, GraphSummary, Inspection


def inspect_command(
    source: Annotated[str, Argument(metavar="FILE", help="A model of any kind, or a .tvmp file.")],
    *,
    netron: Annotated[bool, Option("--netron", help="Show the graph in a browser.")] = False,
    simplify: Annotated[bool, Option("--simplify", help="Show the simplified graph.")] = False,
    reading: SourceFlags,
    importer: flags.Importer = None,
    as_json: flags.Json = False,
) -> None:
    """Show what is inside a model or an artifact."""
    if simplify and not netron:
        raise UsageError("--simplify chooses the graph that --netron shows.\nAdd --netron.")
    options = keywords_from(reading, importer=importer or "builtin")
    if netron:
        return _show_in_netron(source, simplify, options, as_json)
    with console.showing_progress() as progress:
        inspection = pipeline.inspect(source, progress=progress, **options)
    if as_json:
        console.print_json({"file": source, **vars(inspection)})
    else:
        console.print_lines([source, *inspection_report(inspection)])


def _show_in_netron(source: str, simplify: bool, options: dict, as_json: bool) -> None:
    import webbrowser

    with contextlib.ExitStack() as stack:
        with console.showing_progress() as progress:
            viewer = pipeline.netron(source, simplify=simplify, progress=progress, **options)
            url = stack.enter_context(viewer)
        with contextlib.suppress(KeyboardInterrupt):
            if as_json:
                console.print_json({"file": source, "url": url})
            else:
                console.print_lines([f"Netron is at {url} until you press Ctrl-C."])
            webbrowser.open(url)
            while True:
                signal.pause()


def inspection_report(inspection: "Inspection") -> list[str]:
    from pipeline.cli.reports import state_lines

    lines = [
        *(f"  input       {spec}" for spec in inspection.inputs),
        *(f"  output      {spec}" for spec in inspection.outputs),
        *state_lines(inspection.states, inspection.entries, 12),
    ]
    if inspection.graph:
        is_dynamic = any(isinstance(n, str) for spec in inspection.inputs for n in spec.shape)
        lines += _graph_lines(inspection.graph, is_dynamic)
    if inspection.build:
        return lines + _build_lines(inspection.build)
    if refusal := inspection.unsupported:
        return [*lines, refusal[0].upper() + refusal[1:]]
    return [*lines, "Every operator can be compiled."]


def _graph_lines(graph: "GraphSummary", is_dynamic: bool) -> list[str]:
    from frontends.graph.naming import listed
    from pipeline.cli.reports import format_size

    counts = ", ".join(f"{name}\0{count}" for name, count in graph.operators.items())
    flops = f"{graph.flops:,} in convolutions and matrix products"
    if is_dynamic:
        flops += ", with each dynamic axis as 1"
    if graph.flops_uncounted:
        flops += f"; not counted: {listed(graph.flops_uncounted, 3)}"
    wrapped = textwrap.wrap(f"{graph.nodes}: {counts}", 86, break_long_words=False)
    return [
        f"  opset       {graph.opset}",
        "  nodes       " + f"\n{'':14}".join(wrapped).replace("\0", " "),
        f"  parameters  {graph.parameters:,} ({format_size(graph.parameter_bytes)})",
        f"  FLOPs       {flops}",
    ]


def _build_lines(build: "BuildSummary") -> list[str]:
    from pipeline.cli.reports import format_size, verification_report

    rows = [
        [p.node, p.op_type or "-", p.kernel or "-", p.device or "-", p.origin or "no kernel"]
        for p in build.placements
    ]
    probe = "none" if build.probe_bytes is None else format_size(build.probe_bytes)
    options = dict(build.options)
    precision, kept = options.pop("precision", "fp32"), options.pop("keep_fp32", ())
    kept = ", ".join(f'"{name}"' for name in kept)
    verdict = build.verification.quantization
    named = options.pop("target", build.target)
    return [
        f"  target      {build.target}" + ("" if named in build.target else f" ({named})"),
        *(f"  plan        {p.name}, from driver {p.minimum_driver} on" for p in build.plans),
        *([f"  probe       {probe}"] if build.plans else []),
        f"  precision   {precision}" + (f"; kept in fp32: {kept}" if kept else ""),
        f"  options     {', '.join(f'{name}={value}' for name, value in options.items())}",
        f"  versions    {', '.join(f'{name} {value}' for name, value in build.versions.items())}",
        f"  memory      {format_size(build.weight_bytes)} of weights, "
        f"{format_size(build.library_bytes)} of code",
        *verification_report(build.verification),
        *(f"  note: {note}" for note in (verdict.notes if verdict else ())),
        "Where each node runs",
        *console.table(["node", "operator", "kernel", "device", "origin"], rows),
    ]
