"""Turn a clean ONNX graph into an artifact, with one worker process for each plan."""

import ctypes
import dataclasses
import functools
import gc
import mmap
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

from frontends.custom.definitions import TensorExpression
from frontends.graph.entries import read_entries
from frontends.graph.ignored_inputs import read_ignored_inputs
from frontends.graph.storage import DATA_FILE, StoredModel
from pipeline.building.buildable import Buildable
from pipeline.building.cache import configured_cache, worker_environment
from pipeline.building.custom_kernels import may_import_torch, pack_expressions
from pipeline.building.entries import declared_states, entry_builds, joined_entries
from pipeline.building.key import build_key
from pipeline.building.merging_plans import BuiltPlan, merged_entries, merged_plans
from pipeline.building.options import at_the_level_needed, options_to_record
from pipeline.building.sizes import with_size_hints
from pipeline.data.onnx_metadata import read_metadata, read_processing
from pipeline.data.onnx_output import write_onnx
from pipeline.data.onnx_signature import Interface
from pipeline.installation import installed_version, source_is_as_loaded
from pipeline.progress import Progress
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import (
    KernelInfo,
    Manifest,
    Rounding,
    SizeFormulas,
    WeightInfo,
)
from pipeline.runtime.format.mappings import map_file
from pipeline.runtime.format.verdict import Verification
from pipeline.runtime.host import default_threads
from pipeline.scratch import scratch_folder
from pipeline.target_names import describe_target
from pipeline.workers.pool import borrowed_worker
from targets.cuda.host import compile_layer
from targets.cuda.spec import CudaSpec
from targets.link.built import Built, Packings
from targets.link.toolchain import compile_in_background
from targets.options import BuildOptions

EMITTED_ONNX = "1-normalized.onnx"
_RECORDED_VERSIONS = ("tvm-pipeline", "apache-tvm", "apache-tvm-ffi", "onnx", "onnxslim")
# Each plan's build holds the weights several times over, so larger models take turns. Their
# workers end afterwards, since they would keep that memory.
_SIDE_BY_SIDE_BYTES = 512 << 20


def build_artifact(
    model: Buildable,
    options: BuildOptions,
    progress: Progress,
) -> Artifact:
    """Builds the model, or takes it from the cache. The result is unverified and has no source."""
    options = at_the_level_needed(options, model.reference.model)
    cache = None if options.emit else configured_cache()
    expressions = pack_expressions(model.definitions)
    if cache is None or not source_is_as_loaded():
        return _build(model, expressions, options, progress)
    key = build_key(model, expressions, options)
    if artifact := cache.find(key):
        progress("taking the build from the cache")
        return artifact
    # A worker keeps the modules that an expression imports, and would miss an edit to them.
    is_last = any(isinstance(d, TensorExpression) for d in model.definitions.values())
    artifact = _build(model, expressions, options, progress, ends_worker=is_last)
    if source_is_as_loaded():
        cache.store(key, artifact)
    return artifact


def _build(
    model: Buildable,
    expressions: bytes,
    options: BuildOptions,
    progress: Progress,
    ends_worker: bool = False,
) -> Artifact:
    label = options.target.label
    if not (entries := read_entries(model.reference.model)):
        return merged_plans(label, _built_plans(model, expressions, options, progress, ends_worker))
    states, initials = declared_states(model.reference)
    models, built = entry_builds(model), {}
    packings = [Packings(has_others=len(entries) > 1) for _ in options.plans()]
    # An encoder gives no output, and may read an embedding that a decoder's last layer packs.
    for position in sorted(range(len(entries)), key=lambda each: not entries[each].outputs):
        if len(entries) > 1:
            progress(f'building the entry point "{entries[position].name}"')
        emit = options.emit and (options.emit / f"entry_{position}" if position else options.emit)
        own = dataclasses.replace(options, emit=emit)
        plans = _built_plans(models[position], expressions, own, progress, ends_worker, packings)
        packings = [plan.packings.for_the_next() for plan in plans if plan.packings]
        built[position] = [dataclasses.replace(plan, packings=None) for plan in plans]
    builds, placed = merged_entries(label, [built[each] for each in sorted(built)], initials)
    return joined_entries(model, builds, states, placed)


def _built_plans(
    model: Buildable,
    expressions: bytes,
    options: BuildOptions,
    progress: Progress,
    ends_worker: bool,
    packings: Sequence[Packings] = (),
) -> list[BuiltPlan]:
    """An entry point has `packings` for each plan."""
    plans = dataclasses.replace(options, table_shapes=model.table_shapes).plans()
    for position, own in enumerate(packings):
        plans[position] = dataclasses.replace(plans[position], packings=own)
    if isinstance(options.target, CudaSpec):
        compile_in_background(functools.partial(compile_layer, options.target.machine))
    is_large = (model.reference.folder / DATA_FILE).stat().st_size > _SIDE_BY_SIDE_BYTES
    workers = 1 if is_large else min(len(plans), default_threads())
    if is_large:
        _give_back_memory()

    def build(plan: BuildOptions) -> BuiltPlan:
        with scratch_folder() as folder:
            built, interface = build_in_worker(
                model, expressions, plan, folder, progress, ends_worker or is_large
            )
            with built.library.open("rb") as library, built.weights_file.open("rb") as weights:
                members = map_file(library), map_file(weights)
        manifest = manifest_of(built, interface, plan, model)
        return BuiltPlan(Artifact(manifest, *members, source=None), built.layouts, built.packings)

    if workers == 1:
        return [*map(build, plans)]
    with ThreadPool(workers) as pool:  # Unlike concurrent.futures, it does not hold up a Ctrl-C.
        return [*pool.imap(build, plans)]


def _give_back_memory() -> None:
    """A framework's copy of the model lingers in reference cycles, and then in the C heap."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def build_in_worker(
    model: Buildable,
    expressions: bytes,
    options: BuildOptions,
    folder: Path,
    progress: Progress,
    ends_worker: bool = False,
    most_idle: int = 1,
) -> tuple[Built, Interface]:
    graph, options = model.reference, with_size_hints(options, model)
    if options.emit:
        write_onnx(graph, options.emit / EMITTED_ONNX)
    with borrowed_worker("pipeline.building.job", worker_environment(), most_idle) as worker:
        job, content = "pipeline.building.job:import_and_build", graph.model.SerializeToString()
        arguments = content, graph.folder, expressions, model.undefined, options, folder
        try:
            return worker.call("building", job, *arguments, progress=progress)
        finally:
            # PyTorch's CUDA libraries would meet later builds.
            if ends_worker or may_import_torch(expressions):
                worker.close()


def manifest_of(
    built: Built, interface: Interface, options: BuildOptions, model: Buildable | None = None
) -> Manifest:
    """`model` is None for a build of one kernel."""
    recorded = options_to_record(options)
    if model:
        recorded |= {"input_shapes": model.input_shapes, **model.sizes.to_options()}
    return Manifest(
        inputs=interface.inputs,
        outputs=interface.outputs,
        uses_random=interface.uses_random,
        updates=interface.updates,
        size_formulas=SizeFormulas(**vars(built.size_formulas)) if built.size_formulas else None,
        rounding=None if options.precision == "fp32" else Rounding(**vars(built.rounding)),
        target=describe_target(options.target, built.tool_versions.get("ptxas")),
        options=recorded,
        versions={name: installed_version(name) for name in _RECORDED_VERSIONS}
        | built.tool_versions,
        kernels=tuple(KernelInfo(**vars(kernel)) for kernel in built.kernels),
        weights=tuple(WeightInfo(**vars(weight)) for weight in built.weights),
        verification=Verification("skipped", reason="verification was turned off"),
    )


def with_verification(artifact: Artifact, verification: Verification) -> Artifact:
    manifest = dataclasses.replace(artifact.manifest, verification=verification)
    return dataclasses.replace(artifact, manifest=manifest)


def with_source(artifact: Artifact, original: StoredModel) -> Artifact:
    source = memoryview(original.model.SerializeToString())
    with (original.folder / DATA_FILE).open("rb") as file:
        data = map_file(file, mmap.ACCESS_READ)
    manifest = dataclasses.replace(
        artifact.manifest,
        ignored_inputs=read_ignored_inputs(original.model),
        metadata=read_metadata(original.model),
        processing=read_processing(original.model),
    )
    return dataclasses.replace(artifact, manifest=manifest, source=source, source_data=data)
