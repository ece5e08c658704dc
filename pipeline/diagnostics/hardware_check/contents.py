"""What a pack says about itself, and where it keeps each part.

A network's builds have much code in common, so all of it is one member, which is compressed as a
whole. Builds for different GPUs often have the same weights, which are kept once.
"""

import io
import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeline.diagnostics.hardware_check import palette
from pipeline.runtime.format.artifact import MANIFEST, WEIGHTS, Artifact
from pipeline.runtime.format.manifest import Manifest

INDEX = "builds.json"
# A network with an input of this name looks it up in a table, and is also given a bad index.
INDICES = "tokens"
# The network that generates. Its samples are prompts, and the logits of each step.
DECODER = "generation"
# The largest error allowed, as a fraction of an output's largest value.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}


@dataclass(frozen=True)
class Build:
    """One artifact. Its weights are shrunk, and `checksum` is of what they were.

    With a `batch`, each sample's items are repeated to that many. A network that is not PyTorch's
    has no `layer_exponents`.
    """

    network: str
    precision: str
    target: str
    architectures: list[int]
    runs_on_later: bool
    families: list[str]
    samples: int
    batch: int | None
    layer_exponents: dict[str, int] | None
    packed_exponents: list[int | None]
    checksum: str

    @property
    def uses_tma(self) -> bool:
        return "+tma" in self.target

    @property
    def mode(self) -> str:
        return f"{self.precision} with TMA" if self.uses_tma else self.precision

    @property
    def name(self) -> str:
        return f"{self.network}/{self.target}-{self.precision}"

    @property
    def weights_member(self) -> str:
        return f"weights/{self.checksum}"


def _code_member(network: str) -> str:
    return f"{network}/code.zip"


def write_network(
    pack: zipfile.ZipFile, network: str, built: Iterable[tuple[Build, Artifact]]
) -> list[Build]:
    """The artifacts' weights are shrunk already."""
    builds, code = [], io.BytesIO()
    with zipfile.ZipFile(code, "w") as inner:
        for build, artifact in built:
            members = artifact.members()
            if build.weights_member not in pack.namelist():
                pack.writestr(build.weights_member, members[WEIGHTS])
            inner.writestr(f"{build.name}/{MANIFEST}", json.dumps(artifact.manifest.to_json()))
            for name in sorted(members.keys() - {WEIGHTS}):
                inner.writestr(f"{build.name}/{name}", members[name])
            builds.append(build)
    pack.writestr(_code_member(network), code.getvalue())
    return builds


def read_restored(pack: zipfile.ZipFile, build: Build) -> Artifact:
    """A build's artifact, with the weights that were compiled."""
    with zipfile.ZipFile(io.BytesIO(pack.read(_code_member(build.network)))) as inner:
        prefix = f"{build.name}/"
        own = (name for name in inner.namelist() if name.startswith(prefix))
        members = {name.removeprefix(prefix): memoryview(inner.read(name)) for name in own}
    manifest = Manifest.from_json(json.loads(bytes(members.pop(MANIFEST))))
    weights = memoryview(bytearray(pack.read(build.weights_member)))
    palette.restore(weights, manifest.weights, build.packed_exponents)
    if palette.checksum(weights) != build.checksum:
        raise RuntimeError("the weights were not restored to what was compiled")
    return Artifact.of_members(manifest, members | {WEIGHTS: weights})


def sample_member(network: str, sample: int, part: str) -> str:
    """The name of a sample's file in the zip. `part` is "inputs" or "expected"."""
    return f"{network}/{part}-{sample}.npz"


def read_builds(pack: zipfile.ZipFile) -> list[Build]:
    return [Build(**entry) for entry in json.loads(pack.read(INDEX))]


def read_sample(pack: zipfile.ZipFile, build: Build, sample: int, part: str) -> list[np.ndarray]:
    arrays = np.load(io.BytesIO(pack.read(sample_member(build.network, sample, part)))).values()
    return [np.resize(x, (build.batch, *x.shape[1:])) if build.batch else x for x in arrays]
