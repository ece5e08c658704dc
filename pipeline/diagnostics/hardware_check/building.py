"""Build the check's networks into a zip, with their inputs and onnxruntime's outputs."""

import dataclasses
import functools
import importlib.util
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
import onnx

from frontends.frameworks import EXTRAS, require
from frontends.graph.onnx_runtime import onnxruntime
from pipeline.compiling.single import compile
from pipeline.diagnostics.hardware_check import palette
from pipeline.diagnostics.hardware_check.contents import (
    DECODER,
    INDEX,
    Build,
    sample_member,
    write_network,
)
from pipeline.diagnostics.hardware_check.generation import network as decoder
from pipeline.diagnostics.hardware_check.plain_networks import PLAIN_NETWORKS, STAND_INS
from pipeline.errors import UsageError
from pipeline.progress import Progress
from pipeline.runtime.format.artifact import Artifact, write_artifact
from pipeline.runtime.host import default_threads
from pipeline.runtime.model import Model, artifact_of
from pipeline.source.exporting import export
from pipeline.target_names import resolve_target
from targets.cuda.spec import CudaSpec

# A target, and a precision.
Variant = tuple[str, str]
Shapes = dict[str, tuple[int | str, ...]]
# It is left in the scratch folder.
LAST_ARTIFACT = "model.tvmp"
# Each compiler process takes a few hundred megabytes.
_MOST_BUILDERS = 8


@dataclass(frozen=True)
class _Exported:
    """An exported network.

    With a `batch`, it is built for that many items, and each sample is repeated to fill them.
    """

    path: Path
    graph: onnx.GraphProto
    samples: list[dict[str, np.ndarray]]
    layer_exponents: dict[str, int] | None = None
    batch: int | None = None


def default_networks(with_large_batches: bool = True) -> list[str]:
    if not all(map(importlib.util.find_spec, EXTRAS["torch"])):
        return list(PLAIN_NETWORKS)
    from pipeline.diagnostics.hardware_check.networks import NETWORKS

    names = [name for name, each in NETWORKS.items() if with_large_batches or not each.batch]
    return [*names, *(name for name in PLAIN_NETWORKS if name not in STAND_INS)]


def check_networks(names: Sequence[str]) -> None:
    if others := [name for name in names if name not in PLAIN_NETWORKS]:
        require("torch", f'the model "{others[0]}"')
        known = dict.fromkeys([*default_networks(), *PLAIN_NETWORKS])
        if unknown := [name for name in others if name not in known]:
            raise UsageError(f'unknown model "{unknown[0]}".\nUse {", ".join(known)}.')


def variants_of(targets: Sequence[str], precisions: Sequence[str]) -> list[Variant]:
    """A target with several plans counts as several, since each GPU runs only one.

    So does Hopper's, with and without the kernels that use TMA.
    """
    variants = []
    for target in targets:
        if not isinstance(spec := resolve_target(target), CudaSpec):
            raise UsageError(f"{target} is no GPU.\nName a target such as cuda:l4.")
        for plan in (plans := spec.plans()):
            name = target if len(plans) == 1 else plan.label
            variants += [(name, each) for each in precisions if plan.has_precision(each)]
            if plan.has_warpgroups:
                with_tma = dataclasses.replace(plan, prefers_tma=True).label
                variants += [(with_tma, each) for each in precisions if each in ("fp16", "bf16")]
    if not variants:
        raise UsageError(
            f"no target has {' or '.join(precisions)}.\nAdd a precision, or a later GPU."
        )
    return list(dict.fromkeys(variants))


def write_builds(
    archive: zipfile.ZipFile,
    scratch: Path,
    networks: Sequence[str],
    variants: Sequence[Variant],
    progress: Progress,
    device: str = "auto",
    is_wanted: Callable[[str, Variant], bool] = lambda *_: True,
) -> list[Build]:
    """`device` picks the GPU that a plain `cuda` builds for."""

    def compiled(job: tuple[str, _Exported, Variant]) -> tuple[Build, Artifact]:
        name, exported, (target, precision) = job
        shapes: Shapes | None = None
        if exported.batch:
            shapes = {key: (exported.batch, *x.shape[1:]) for key, x in exported.samples[0].items()}
        model = compile(
            exported.path, target=target, precision=precision, input_shapes=shapes, device=device,
            verify=False,
        )  # fmt: skip
        return _shrunk(name, exported, target, model)

    def noted(count: int, built: tuple[Build, Artifact]) -> tuple[Build, Artifact]:
        progress(f"built {built[0].name} ({count} of {len(jobs)})")
        if count == len(jobs):
            write_artifact(built[1], scratch / LAST_ARTIFACT)
        return built

    jobs: list[tuple[str, _Exported, Variant]] = []
    for name in dict.fromkeys(networks):
        progress(f"exporting {name}")
        exported = _export(name, scratch / f"{name}.onnx")
        _write_samples(archive, name, exported)
        jobs += [(name, exported, variant) for variant in variants if is_wanted(name, variant)]
    builds: list[Build] = []
    with ThreadPool(min(default_threads(), _MOST_BUILDERS)) as pool:
        done = itertools.starmap(noted, enumerate(pool.imap(compiled, jobs), 1))
        for network, own in itertools.groupby(done, lambda pair: pair[0].network):
            builds += write_network(archive, network, own)
    archive.writestr(INDEX, json.dumps([*map(dataclasses.asdict, builds)]))
    return builds


def _export(name: str, path: Path) -> _Exported:
    if name in PLAIN_NETWORKS:
        plain = PLAIN_NETWORKS[name]
        onnx.save(model := plain.build(), path)
        if name == DECODER:
            return _Exported(path, model.graph, decoder.prompts())
        shapes: Shapes = {
            each.name: tuple(a.dim_param or a.dim_value for a in each.type.tensor_type.shape.dim)
            for each in model.graph.input
        }
        return _Exported(path, model.graph, [_sample(shapes, s, plain.limits) for s in plain.sizes])
    from pipeline.diagnostics.hardware_check.networks import (
        NETWORKS,
        calibrated_exponents,
        with_weights,
    )

    network = NETWORKS[name]
    samples = [_sample(network.shapes, sizes, network.limits) for sizes in network.sizes]
    exponents = calibrated_exponents(name, [*samples[-1].values()])
    graph = export(
        with_weights(name, exponents),
        output=path,
        input_names=[*network.shapes],
        input_shapes=network.shapes,
        example_inputs=tuple(samples[-1].values()),
    ).graph
    return _Exported(path, graph, samples, exponents, network.batch)


def _sample(shapes: Shapes, sizes: dict[str, int], limits: dict[str, int]) -> dict[str, np.ndarray]:
    """Floats take 256 values, as a picture's do, so that they compress."""
    generator, inputs = np.random.default_rng(0), {}
    for name, axes in shapes.items():
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in axes]
        values = generator.integers(limits.get(name, 256), size=shape)
        inputs[name] = values if name in limits else (values / 127.5 - 1).astype("f")
    return inputs


def _write_samples(archive: zipfile.ZipFile, name: str, exported: _Exported) -> None:
    if name == DECODER:
        expected = decoder.Reference().run
    else:
        session = onnxruntime.InferenceSession(exported.path, providers=["CPUExecutionProvider"])
        expected = functools.partial(session.run, None)
    for index, inputs in enumerate(exported.samples):
        for part, arrays in (("inputs", inputs.values()), ("expected", expected(inputs))):
            with archive.open(sample_member(name, index, part), "w") as member:
                np.savez(member, *arrays)


def _shrunk(name: str, exported: _Exported, target: str, model: Model) -> tuple[Build, Artifact]:
    artifact = artifact_of(model)
    manifest, weights = artifact.manifest, memoryview(bytearray(artifact.weights))
    build = Build(
        name,
        manifest.precision,
        target,
        list(manifest.target.architectures),
        manifest.target.plans[0].runs_on_later,
        sorted({*_families(model, exported.graph), *_matrix_instructions(artifact)}),
        len(exported.samples),
        exported.batch,
        exported.layer_exponents,
        palette.shrink(weights, manifest.weights),
        palette.checksum(artifact.weights),
    )
    return build, dataclasses.replace(artifact, weights=weights, source=None)


def _families(model: Model, graph: onnx.GraphProto) -> Iterator[str]:
    yield from (f"dynamic {a}" for spec in model.inputs for a in spec.shape if isinstance(a, str))
    nodes = {node.name: node for node in graph.node}
    for kernel in model.kernels:
        family = "generic" if kernel.origin == "generic" else re.sub(r"_\d+$", "", kernel.name)
        yield family
        if family in ("generic", "fused", "depthwise", "int8_depthwise"):
            continue
        for node in (nodes[name] for name in kernel.nodes if name in nodes):
            if node.op_type == "ConvTranspose":
                yield "transposed"
            if any(each.name == "group" and each.i > 1 for each in node.attribute):
                yield "grouped"


def _matrix_instructions(artifact: Artifact) -> Iterator[str]:
    """Those in its PTX, each with the type of its left factor, as in "wgmma bf16"."""
    for name, left in re.findall(rb"\b(mma|wgmma)\.\S*?\.[fs]32\.(\w+)", artifact.library):
        yield f"{name.decode()} {left.decode()}"
