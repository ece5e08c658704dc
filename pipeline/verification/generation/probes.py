"""Give each entry point of a decoder the probe with which it checks itself on its first GPU."""

import numpy as np

from frontends.generation.graphs import plain_session
from frontends.graph.storage import StoredModel
from pipeline.building.entries import entry_graphs
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.signature import TensorSpec
from pipeline.verification.concluding import Sample
from pipeline.verification.generation.checking import tolerance_for
from pipeline.verification.judging.comparison import compare_output
from pipeline.verification.options import CheckOptions
from pipeline.verification.probe_making import with_probe

_SIZES = {"batch": 1, "tokens": 3, "capacity": 8, "source_tokens": 4}
# Every integer input is this: a token, a position or a length.
_INTEGER = 4


def with_probes(artifact: Artifact, graph: StoredModel, options: CheckOptions) -> Artifact:
    rng, probed = np.random.default_rng(options.seed), []
    tolerance = tolerance_for(graph.model, artifact.manifest.precision, options)

    def values(spec: TensorSpec) -> np.ndarray:
        shape, is_float = spec.shape_at(_SIZES), np.dtype(spec.dtype).kind == "f"
        return (rng.uniform(-1, 1, shape) if is_float else np.full(shape, _INTEGER)).astype(
            spec.dtype
        )

    for position, own in enumerate(entry_graphs(graph)):
        entry = artifact.entry(position)
        inputs = {spec.name: values(spec) for spec in entry.manifest.inputs}
        expected = plain_session(own).run(None, inputs)
        pairs = zip(entry.manifest.outputs, expected, strict=True)
        outputs = tuple(compare_output(spec.name, right, right, tolerance) for spec, right in pairs)
        probed.append(
            with_probe(entry, own, {}, Sample(inputs, expected, expected, outputs), True, options)
        )
    return artifact.with_entries(probed)
