"""The result of comparing a model with its reference, as the artifact stores it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class OutputComparison:
    """An element passes when |ours - reference| <= atol + rtol * |reference|.

    The errors are over the elements that are finite on both sides, and None where there is no such
    figure. `scale` is the reference's largest magnitude. `note` says why the output failed, or why
    its passing proves little. It is not `compared` where the reference disagrees with itself.
    """

    name: str
    passed: bool
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    mse: float | None = None
    cosine: float | None = None
    scale: float | None = None
    atol: float | None = None
    rtol: float | None = None
    conclusive: bool = True
    note: str | None = None
    compared: bool = True
    near_ties: int = 0

    @property
    def shows_something(self) -> bool:
        """An output with `near_ties` is open in those elements alone."""
        return self.conclusive or self.near_ties > 0


@dataclass(frozen=True)
class EmulatorCounts:
    """What one inference did on the emulator. Bytes are those that threads asked for.

    The figures that may be None are missing from the artifacts of earlier releases.
    """

    launches: int
    flops: int
    global_read_bytes: int
    global_written_bytes: int
    shared_read_bytes: int
    shared_written_bytes: int
    tensor_core_flops: int | None = None
    sectors_read: int | None = None
    sector_bytes_read: int | None = None
    sectors_written: int | None = None
    sector_bytes_written: int | None = None
    shared_wavefronts: int | None = None
    bank_conflicts: int | None = None


@dataclass(frozen=True)
class PlanVerdict:
    """The verdict on one plan of a CUDA build that has several. `name` is such as `sm_80,sm_86`."""

    name: str
    status: str
    device: str | None


@dataclass(frozen=True)
class CheckedSize:
    """The dynamic axes of one run, and what was `checked` there.

    That is all `values`; the values of a `sample` of each CUDA kernel's blocks; or only the
    `bounds` of such a sample's accesses.
    """

    axes: dict[str, int]
    checked: Literal["values", "sample", "bounds"] = "values"


@dataclass(frozen=True)
class Divergence:
    """How a quantized decoder's probabilities for the next token differ from the float model's.

    `kl` is the mean KL divergence in nats, and `error` the relative L2 error, over `tokens` tokens
    of `text`, as run on `engine`. `weights` has the count of weights for each number of bits.
    """

    precision: str
    kl: float
    top_token_agreement: float
    error: float
    max_error: float
    tokens: int
    text: str
    engine: str
    weights: dict[str, int]


@dataclass(frozen=True)
class OutputError:
    """An output's relative L2 error against the float model: over all samples, and in the worst.

    None stands for infinity. Unless it `is_float`, they are the share of its values that differ.
    """

    name: str
    error: float | None
    worst_error: float | None
    top1_agreement: float | None = None
    is_float: bool = True


Reason = Literal["asked", "error", "range", "samples", "speed", "unsupported"]


@dataclass(frozen=True)
class KeptLayer:
    """A node that has a higher `precision` than was asked for."""

    name: str
    precision: str
    reason: Reason


@dataclass(frozen=True)
class Quantization:
    """What became of the `precision` that was asked for.

    `layers` counts those in each integer precision, and the others multiply in `floats`. The error
    was measured by running the build on `device`, or without one by running its graph on
    onnxruntime. Without `held_out_samples`, that was on verification's inputs.
    """

    precision: str
    floats: str
    layers: dict[str, int]
    kept: tuple[KeptLayer, ...]
    max_error: float | None
    outputs: tuple[OutputError, ...]
    calibration_samples: int
    held_out_samples: int
    device: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_lowered(self) -> bool:
        return bool(self.layers) or self.floats != "fp32"


@dataclass(frozen=True)
class Verification:
    """`device` is where the model ran, and in what `precision`. `reason` says why nothing was
    shown, or names the overflow or the stray access that made it fail.

    An `inconclusive` check ran the model and found no fault, but would have passed a wrong one too.

    `export` is the comparison of the ONNX with the framework that it came from, if there was one.
    The build's size decides between `paths`, and values were compared on `paths_compared` of them.

    With a `host`, the artifact's kernels were launched by host code for that processor family.
    Its own host code, which is for another, has not run.

    A quantized build is compared with its quantized graph. `quantization` has that one's own error.
    """

    status: Literal["passed", "failed", "inconclusive", "skipped"]
    device: str | None = None
    reference: str | None = None
    inputs: str | None = None
    outputs: tuple[OutputComparison, ...] = ()
    reason: str | None = None
    emulator_counts: EmulatorCounts | None = None
    export: "Verification | None" = None
    precision: str | None = None
    plans: tuple[PlanVerdict, ...] = ()
    sizes: tuple[CheckedSize, ...] = ()
    paths: int = 0
    paths_compared: int = 0
    host: str | None = None
    divergence: Divergence | None = None
    quantization: Quantization | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"
