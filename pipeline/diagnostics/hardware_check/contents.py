"""What a pack says about itself, and where it keeps each part."""

import io
import json
import zipfile
from dataclasses import dataclass

import numpy as np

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
    def gpus(self) -> str:
        """Its target, without the request for TMA."""
        return self.target.removesuffix("+tma")

    @property
    def mode(self) -> str:
        return self.precision if self.gpus == self.target else f"{self.precision} with TMA"

    @property
    def member(self) -> str:
        return f"{self.network}/{self.target}-{self.precision}.tvmp"


def sample_member(network: str, sample: int, part: str) -> str:
    """The name of a sample's file in the zip. `part` is "inputs" or "expected"."""
    return f"{network}/{part}-{sample}.npz"


def read_builds(pack: zipfile.ZipFile) -> list[Build]:
    return [Build(**entry) for entry in json.loads(pack.read(INDEX))]


def read_sample(pack: zipfile.ZipFile, build: Build, sample: int, part: str) -> list[np.ndarray]:
    arrays = np.load(io.BytesIO(pack.read(sample_member(build.network, sample, part)))).values()
    return [np.resize(x, (build.batch, *x.shape[1:])) if build.batch else x for x in arrays]
