"""Compile an artifact again, from the ONNX that it holds."""

import dataclasses
from typing import Any

from frontends.graph.storage import DATA_FILE
from pipeline.building.options import (
    build_options,
    with_quantization,
    with_recorded,
)
from pipeline.compiling.single import CompileSettings, compile
from pipeline.errors import UsageError
from pipeline.loading import ModelOrPath, artifact_from, model_from
from pipeline.runtime.format.manifest import Manifest
from pipeline.runtime.format.mappings import pieces
from pipeline.runtime.format.verdict import Quantization
from pipeline.runtime.model import Model, artifact_of
from pipeline.scratch import scratch_folder
from pipeline.settings import RECORDED_KEYWORDS, BuildSettings, keywords_of


@keywords_of(CompileSettings, recorded=RECORDED_KEYWORDS)
def rebuild(model: ModelOrPath, **keywords: Any) -> Model:
    """Compile a model, or a `.tvmp` file, again with this release. None of its old code is loaded.

    The target and options are those that it records, unless keywords of `compile` replace them.
    """
    old = artifact_from(model)
    source = old.required_source()
    options: dict[str, Any] = {"input_shapes": old.manifest.options.get("input_shapes")}
    verdict, keywords = _carried_over(old.manifest, keywords)
    options |= with_recorded(old.manifest, keywords)
    if verdict and verdict.precision == "auto":  # Another target may lack what it chose.
        target = build_options(options["target"], BuildSettings(precision="auto")).target
        options |= {} if target.has_precision(verdict.floats) else {"precision": "fp32"}
    with scratch_folder() as folder:
        (folder / "model.onnx").write_bytes(source)
        with (folder / DATA_FILE).open("wb") as file:
            file.writelines(pieces(old.source_data or memoryview(b"")))
        new = artifact_of(compile(folder / "model.onnx", frontend="onnx", **options))
    # The ONNX is the same, so its comparison with the framework still holds.
    export = old.manifest.verification.export
    verification = dataclasses.replace(new.manifest.verification, export=export)
    manifest = dataclasses.replace(new.manifest, verification=verification)
    if verdict and (verdict.layers or verdict.floats == manifest.precision):
        verdict = dataclasses.replace(verdict, floats=manifest.precision)
        manifest = with_quantization(manifest, verdict)
    if found := old.manifest.verification.divergence:
        manifest = with_quantization(manifest, found)
    placement = {name: options[name] for name in ("device", "threads", "seed") if name in options}
    return model_from(dataclasses.replace(new, manifest=manifest), **placement)


def _carried_over(
    manifest: Manifest, keywords: dict[str, Any]
) -> tuple[Quantization | None, dict[str, Any]]:
    """The verdict on its lower precision, if the keywords leave that as it is, and those to use."""
    found = manifest.verification.divergence
    if found and keywords.get("precision") == found.precision:
        return None, keywords | {"precision": None}
    if (verdict := manifest.verification.quantization) is None:
        return None, keywords
    changes = (keywords.get(name) for name in ("calibration", "max_error", "keep_fp32"))
    if keywords.get("precision") in (None, verdict.precision) and all(x is None for x in changes):
        return verdict, keywords | {"precision": None}
    if verdict.layers:
        raise UsageError(
            "the artifact holds its quantized graph, and not the float weights that another "
            "precision or calibration needs.\nCompile the source model again."
        )
    own = {
        "precision": verdict.precision,
        "keep_fp32": (),
    }  # The nodes that it kept are chosen anew.
    return None, keywords | {name: x for name, x in own.items() if keywords.get(name) is None}
