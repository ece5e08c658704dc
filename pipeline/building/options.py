"""From the user's options to those of a build, or to an error that says why they do not go."""

import contextlib
import dataclasses
import typing
import warnings
from collections.abc import Mapping
from typing import Any

import onnx

from frontends.graph.naming import unknown_name
from frontends.graph.relax_node import node_operators
from frontends.graph.traversal import all_nodes, nested_graphs
from pipeline.data.quantized_operators import is_quantized
from pipeline.errors import MachineError, UsageError
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.manifest import Manifest
from pipeline.runtime.format.verdict import Divergence, Quantization
from pipeline.runtime.host import cpu_features
from pipeline.settings import MIXED_PRECISIONS, RECORDED_KEYWORDS, BuildSettings, PlannedSizes
from pipeline.target_names import cuda_target, describe_target, resolve_target
from targets.cpu.spec import BF16_LEVEL, CpuSpec, with_fast_bf16, without_unused_extension
from targets.cuda.spec import FIRST_WITH, WITHOUT_A_GPU, CudaSpec, for_all
from targets.ir.dtypes import Precision
from targets.options import BuildOptions, Importer

# Where a manifest's options name the layers that fell back from Winograd.
DIRECT_LAYERS = "direct_layers"


def options_for_device(target: str, settings: BuildSettings, choice: DeviceChoice) -> BuildOptions:
    """The options of a build that is to run on the chosen device, which also settles `auto`."""
    options = build_options(target_for_device(target, choice), settings, choice.index)
    choice.check_suits(describe_target(options.target).kind)
    return options


def target_for_device(target: str, choice: DeviceChoice) -> str:
    if target == "auto" and choice.kind != "auto":
        return "cpu" if choice.kind == "cpu" else "cuda"
    return target


def build_options(
    target: str, settings: BuildSettings | None = None, gpu_index: int | None = None
) -> BuildOptions:
    settings = settings or BuildSettings()
    precision, opt_level, kept = settings.precision, settings.opt_level, settings.keep_fp32
    if precision not in (*typing.get_args(Precision), *MIXED_PRECISIONS):
        raise UsageError(
            f'unknown precision "{precision}".\nUse fp32, tf32, fp16, bf16, int8, int4 or auto.'
        )
    precision = "fp32" if precision in MIXED_PRECISIONS else precision
    if not isinstance(opt_level, int) or opt_level not in range(4):
        raise UsageError(f"{opt_level!r} is not an optimisation level.\nUse 0, 1, 2 or 3.")
    spec, name = resolve_target(target, gpu_index), str(target).strip()
    # Nobody asked for the GPUs that lack the precision.
    if spec is WITHOUT_A_GPU and not WITHOUT_A_GPU.has_precision(precision):
        spec = for_all([plan for plan in WITHOUT_A_GPU.plans() if plan.has_precision(precision)])
    if isinstance(spec, CpuSpec) and settings.precision in ("bf16", "auto"):
        spec = with_fast_bf16(spec, cpu_features()) if spec.processor else spec
        precision = _unless_no_faster(precision, spec)
    options = BuildOptions(
        spec,
        opt_level=opt_level,
        importer=checked_importer(settings.importer),
        winograd=bool(settings.winograd),
        precision=typing.cast(Precision, precision),
        keep_fp32=(kept,) if isinstance(kept, str) else tuple(dict.fromkeys(kept)),
        target_name=describe_target(spec).kind if name.lower() == "auto" else name,
    )
    if settings.precision != "fp32":
        _check_lower_precision(options, settings.precision)
    return options


def _unless_no_faster(precision: str, cpu: CpuSpec) -> str:
    if cpu.has_precision(precision):
        return precision
    warnings.warn(
        f"building in fp32, because bf16 would be no faster on {cpu.processor or cpu.label}. It "
        f"gains on AMD's Zen 4 and later, for which the target is {BF16_LEVEL.label}.",
        stacklevel=1,
    )
    return "fp32"


def checked_importer(name: str) -> Importer:
    if name not in typing.get_args(Importer):
        raise UsageError(f'unknown importer "{name}".\nUse builtin or from_onnx.')
    return typing.cast(Importer, name)


def options_to_record(options: BuildOptions) -> dict[str, Any]:
    """What a manifest keeps of `options`. Settings go under their names in `BuildSettings`."""
    return {
        "target": options.target_name,
        "importer": options.importer,
        "precision": options.precision,
        "keep_fp32": list(options.keep_fp32),
        "opt_level": options.opt_level,
        "winograd": options.winograd,
        **({DIRECT_LAYERS: list(options.direct_layers)} if options.direct_layers else {}),
    }


def with_quantization(manifest: Manifest, verdict: Quantization | Divergence) -> Manifest:
    """Its options then have the precision that was asked for, and that of its floats beside it.

    A divergence that a decoder's own check measured takes precedence.
    """
    options = manifest.options | {"precision": verdict.precision, "floats": manifest.precision}
    found = manifest.verification
    if isinstance(verdict, Divergence):
        found = dataclasses.replace(found, divergence=found.divergence or verdict)
    else:
        found = dataclasses.replace(found, quantization=verdict)
    return dataclasses.replace(manifest, options=options, verification=found)


def with_recorded(manifest: Manifest | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords`, with an artifact's own target and build settings where they give none."""
    recorded: dict[str, Any] = {}
    if manifest:
        recorded = manifest.options | {
            "target": name_with_chips(manifest.target.name, manifest.options.get("target")),
            "optimize_for": PlannedSizes.of(manifest),
            "precision": manifest.precision,  # Any integer layers are in its graph.
        }
    return {name: recorded[name] for name in RECORDED_KEYWORDS if name in recorded} | {
        name: value
        for name, value in keywords.items()
        if value is not None or name not in RECORDED_KEYWORDS
    }


def name_with_chips(label: str, named: str | None) -> str:
    """What to give as the target to build for `label` again, which is all or one plan of `named`.

    It is `label` if the name means other instructions here, as a bare `cuda` may, or nothing.
    """
    if not named:
        return label
    instructions = label.partition("@")[0]
    listed, at, host = named.partition("@")
    kind, colon, chips = listed.partition(":")
    with contextlib.suppress(UsageError, MachineError):
        if "," in chips and kind.lower() == "cuda":
            wanted = {*cuda_target(label.partition(":")[2]).architectures}
            own = (c for c in chips.split(",") if wanted >= {*cuda_target(c).architectures})
            named = f"{kind}{colon}{','.join(own)}{at}{host}"
        found = resolve_target(named)
        is_local = isinstance(found, CpuSpec) and found.processor
        # Its extension depends on the model.
        if is_local and label.partition("+")[0] == found.label.partition("+")[0]:
            return named
        if found.label.partition("@")[0] == instructions:
            return named
    return label


def _check_lower_precision(options: BuildOptions, asked: str) -> None:
    target, precision = options.target, options.precision
    if isinstance(target, CpuSpec) and not target.has_precision(precision):
        raise UsageError(
            f"{target.label} has no {precision} mode.\n"
            "Use --precision fp32 or bf16, or --target cuda."
        )
    if isinstance(target, CudaSpec) and not target.has_precision(precision):
        raise UsageError(
            f"sm_{target.architectures[0]} has no {precision} mode, which came with "
            f"sm_{FIRST_WITH[precision]}.\nUse --precision fp16 or fp32, or a later GPU."
        )
    if not options.uses_own_kernels:
        raise UsageError(
            f"--opt-level {options.opt_level} has no {asked} mode.\n"
            "Use --opt-level 2 or 3, or --precision fp32."
        )
    if asked in MIXED_PRECISIONS and options.importer != "builtin":
        raise UsageError(
            f"--importer {options.importer} has no {asked} mode.\nLeave one of the two out."
        )


def check_kept_nodes(options: BuildOptions, model: onnx.ModelProto) -> None:
    names = list(node_operators(model)) if options.keep_fp32 else []
    for name in options.keep_fp32:
        if name not in names:
            raise unknown_name("node", name, names)


def at_the_level_needed(options: BuildOptions, model: onnx.ModelProto) -> BuildOptions:
    """A build for `cpu` then runs on processors that lack an extension which it would not use."""
    if not isinstance(options.target, CpuSpec):
        return options
    level = without_unused_extension(options.target, is_quantized(model), options.precision)
    return dataclasses.replace(options, target=level)


def with_inner_nodes_kept(options: BuildOptions, model: onnx.ModelProto) -> BuildOptions:
    """Adds to `keep_fp32` every node inside a branch or a loop that it names."""
    kept = (node for node in all_nodes(model.graph) if node.name in options.keep_fp32)
    inner = (each.name for node in kept for body in nested_graphs(node) for each in all_nodes(body))
    return dataclasses.replace(options, keep_fp32=(*options.keep_fp32, *inner))
