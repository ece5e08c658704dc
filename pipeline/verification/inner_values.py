"""Look inside a build: compile its graph again, with some of its inner tensors as outputs too."""

import dataclasses
import platform
from collections.abc import Sequence

import numpy as np

from frontends.custom.definitions import Definitions
from frontends.graph.storage import StoredModel
from pipeline.building.artifacts import build_artifact
from pipeline.building.buildable import Buildable
from pipeline.building.options import DIRECT_LAYERS, build_options, with_recorded
from pipeline.building.records import read_records, with_records
from pipeline.errors import PipelineError
from pipeline.progress import Progress, silent
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import Manifest
from pipeline.settings import BuildSettings, PlannedSizes
from pipeline.verification.inputs.sampling import Inputs
from pipeline.verification.judging.choices import with_outputs
from pipeline.verification.options import CheckOptions
from pipeline.verification.running import Runner, Skipped
from targets.cuda.spec import CudaSpec


def built_like(
    manifest: Manifest, graph: StoredModel, definitions: Definitions, threads: int | None
) -> Artifact:
    """Build `graph` as `manifest` records. A CUDA build gets host code for this machine."""
    recorded = with_recorded(manifest, {})
    options = build_options(recorded.pop("target"), BuildSettings(**recorded))
    if isinstance(target := options.target, CudaSpec) and target.machine != platform.machine():
        target = dataclasses.replace(target, host=platform.machine())
    direct_layers = tuple(manifest.options.get(DIRECT_LAYERS, ()))
    options = dataclasses.replace(options, target=target, direct_layers=direct_layers)
    model = Buildable(
        reference=graph,
        input_shapes=manifest.options["input_shapes"],
        definitions=definitions,
        sizes=PlannedSizes.of(manifest),
    )
    return build_artifact(model, with_records(options, read_records(None), threads), silent)


class InnerValues:
    def __init__(
        self,
        manifest: Manifest,
        graph: StoredModel,
        definitions: Definitions,
        options: CheckOptions,
        progress: Progress,
    ) -> None:
        self._manifest, self._graph, self._definitions = manifest, graph, definitions
        self._options, self._progress = options, progress
        self._builds: dict[tuple[str, ...], tuple[Runner, list[str]]] = {}

    def __call__(self, names: Sequence[str], inputs: Inputs) -> dict[str, np.ndarray] | None:
        """The build's own values of these tensors, or None if it cannot be made or run here."""
        try:
            if (key := tuple(names)) not in self._builds:
                self._builds[key] = self._built(names)
            runner, outputs = self._builds[key]
            found = dict(zip(outputs, runner.run(inputs)[0], strict=True))
        except (PipelineError, Skipped):
            return None
        return {name: found[name] for name in names}

    def _built(self, names: Sequence[str]) -> tuple[Runner, list[str]]:
        self._progress("building again, to see the values inside the model")
        graph = self._graph.with_graph(with_outputs(self._graph.model, names))
        built = built_like(self._manifest, graph, self._definitions, self._options.choice.threads)
        return Runner(built, self._options), [spec.name for spec in built.manifest.outputs]
