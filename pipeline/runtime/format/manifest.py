"""What an artifact says about itself, and its JSON form. docs/formats.md describes the format."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pipeline.errors import ArtifactError
from pipeline.runtime.format.generation import Generation
from pipeline.runtime.format.guards import Guard
from pipeline.runtime.format.plans import PlanInfo
from pipeline.runtime.format.probe import Probe, ProbeInput, ProbeOutput
from pipeline.runtime.format.processing import Processing
from pipeline.runtime.format.records import record_from, records_from
from pipeline.runtime.format.signature import TensorSpec
from pipeline.runtime.format.verdict import (
    CheckedSize,
    Divergence,
    EmulatorCounts,
    KeptLayer,
    OutputComparison,
    OutputError,
    PlanVerdict,
    Quantization,
    Verification,
)

FORMAT_VERSION = 2
# Enough to hide the cost of a call of numpy, with indices that still fit in the cache.
_ROWS_AT_A_TIME = 16
# The releases of TVM whose libraries this runtime loads. TVM promises nothing between series.
TVM_SERIES = "0.27"


@dataclass(frozen=True)
class TargetInfo:
    """`name` is as `--target` takes it. `cpu_features` are flags of /proc/cpuinfo.

    `architectures` are those of all the `plans`, of which the main one is first.
    """

    name: str
    kind: Literal["cpu", "cuda"]
    machine: str
    cpu_features: tuple[str, ...] = ()
    architectures: tuple[int, ...] = ()
    plans: tuple[PlanInfo, ...] = ()

    def __post_init__(self) -> None:
        if self.architectures and not self.plans:  # As in format 1.
            object.__setattr__(self, "plans", (PlanInfo(self.architectures),))

    @property
    def minimum_driver(self) -> int | None:
        """The oldest NVIDIA driver on which one of the plans runs."""
        return min((plan.minimum_driver for plan in self.plans), default=None)


@dataclass(frozen=True)
class ModelMetadata:
    """The fields have the names that onnxruntime's `get_modelmeta` gives them.

    `custom_metadata_map` is ONNX's `metadata_props`, where detectors keep their class names.
    """

    producer_name: str = ""
    producer_version: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int | None = None
    custom_metadata_map: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class KernelInfo:
    """One kernel, with totals for one inference. Launches, registers and spills are for CUDA.

    `reason` says why a kernel is generic.
    """

    name: str
    nodes: tuple[str, ...]
    origin: Literal["tuned", "rule", "generic"]
    calls: int
    flops_needed: int | None
    launches: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    reason: str | None = None


@dataclass(frozen=True)
class WeightInfo:
    """Where a weight is stored.

    With `moves`, the array at `offset` is another weight's, and has the values in other places.

    `moves` are a number of rows and of columns, and the offset of four tables of int32: where each
    row and each column is in that array, and then in this one. Places add, and the rest is zeros.

    A weight that is `derived` is not stored. The library's function of that name makes it, of the
    weight at that position.
    """

    dtype: str
    shape: tuple[int, ...]
    offset: int
    moves: tuple[int, int, int] | None = None
    derived: tuple[str, int] | None = None

    @property
    def is_made_at_load(self) -> bool:
        return bool(self.moves or self.derived)

    def array_in(self, weights: memoryview) -> np.ndarray:
        assert self.derived is None
        size = math.prod(self.shape)
        if self.moves is None:
            return np.frombuffer(weights, self.dtype, size, self.offset).reshape(self.shape)
        self.rearrange(weights, array := np.zeros(self.shape, self.dtype))
        return array

    def rearrange(self, weights: memoryview, zeros: np.ndarray) -> None:
        """Make a weight that has `moves`, in that array."""
        assert self.moves
        rows, columns, start = self.moves
        tables = np.frombuffer(weights, np.int32, 2 * (rows + columns), start).reshape(2, -1)
        available = (len(weights) - self.offset) // np.dtype(self.dtype).itemsize
        source = np.frombuffer(weights, self.dtype, available, self.offset)
        move_values(source, tables, rows, zeros.reshape(-1))


def move_values(source: np.ndarray, tables: np.ndarray, rows: int, target: np.ndarray) -> None:
    theirs, ours = tables.astype(np.intp)
    for first in range(0, rows, _ROWS_AT_A_TIME):
        some = slice(first, min(first + _ROWS_AT_A_TIME, rows))
        target[ours[some, None] + ours[rows:]] = source[theirs[some, None] + theirs[rows:]]


@dataclass(frozen=True)
class SizeFormulas:
    """What follows from the sizes of a dynamic build's inputs. Only verification reads it.

    A step is `axis INPUT POSITION`, `number VALUE`, or an operator and the numbers of earlier
    steps. The other fields name steps. The code changes path where one of the `switches` changes
    its value, and refuses sizes for which one of the `required` is 0.

    The others tell the cost of the graph as it is written: `elements` are those of all its tensors,
    and `end_elements` those of its inputs and outputs. Unless it `is_complete`, they leave out
    loops, and tensors whose sizes depend on values.
    """

    steps: tuple[str, ...]
    switches: tuple[int, ...]
    required: tuple[int, ...]
    flops: int
    elements: int
    end_elements: int
    largest_bytes: int
    shortest_axis: int
    is_complete: bool


@dataclass(frozen=True)
class Rounding:
    """Where a build in a lower precision rounds, as the planner decided. Each field names nodes.

    `matmuls` are the nodes of the kernels whose matmuls or convolutions round their operands.
    `results` are those whose result is stored in 16 bits, and `tables` read a constant that is.
    """

    matmuls: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()


@dataclass(frozen=True)
class OtherPlan:
    """The artifact's member that has a plan's code, and the plan's own fields of the manifest."""

    library: str
    kernels: tuple[KernelInfo, ...]
    weights: tuple[WeightInfo, ...]
    size_formulas: SizeFormulas | None
    rounding: Rounding | None

    @staticmethod
    def of(manifest: "Manifest") -> "OtherPlan":
        fields = {f.name: getattr(manifest, f.name) for f in dataclasses.fields(OtherPlan)[1:]}
        return OtherPlan(f"library-sm_{manifest.target.architectures[0]}.so", **fields)


@dataclass(frozen=True)
class StateInfo:
    """A tensor that lives on between calls. It starts as zeros, or as `initial`, broadcast."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    initial: WeightInfo | None = None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.dtype, self.shape)


@dataclass(frozen=True)
class EntryPoint:
    """`manifest` is that of its library, whose first inputs are these `states`."""

    name: str
    states: tuple[str, ...]
    manifest: "Manifest"

    @functools.cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those that the caller gives, without the guards that involve a state's own axes."""
        specs = self.manifest.inputs[len(self.states) :]
        axes = {size for spec in specs for size in spec.shape}
        return tuple(
            dataclasses.replace(spec, guards=tuple(g for g in spec.guards if axes >= {*g.axes}))
            for spec in specs
        )

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Those that the caller gets."""
        return self.manifest.outputs[: len(self.manifest.outputs) - len(self.manifest.updates)]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"{self.name}({inputs}) -> ({outputs})"


@dataclass(frozen=True)
class Manifest:
    """With `entries`, it is the first one's as a caller sees it, and theirs say how to run them.

    `updates` are the positions of an output and an input, where the library writes the one into
    the other's memory.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    target: TargetInfo
    options: dict[str, Any]
    versions: dict[str, str]
    kernels: tuple[KernelInfo, ...]
    weights: tuple[WeightInfo, ...]
    verification: Verification
    uses_random: bool = False
    ignored_inputs: tuple[str, ...] = ()
    independent_rows: bool = False
    other_plans: tuple[OtherPlan, ...] = ()
    size_formulas: SizeFormulas | None = None
    rounding: Rounding | None = None
    probe: Probe | None = None
    metadata: ModelMetadata = dataclasses.field(default_factory=ModelMetadata)
    processing: Processing = dataclasses.field(default_factory=Processing)
    updates: tuple[tuple[int, int], ...] = ()
    states: tuple[StateInfo, ...] = ()
    entries: tuple[EntryPoint, ...] = ()

    @property
    def entry_names(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.entries)

    @property
    def generation(self) -> Generation | None:
        return self.processing.generation

    @property
    def precision(self) -> str:
        """That of the layers in floats. The options have the one that was asked for."""
        return str(self.options.get("floats", self.options.get("precision", "fp32")))

    @property
    def keep_fp32(self) -> tuple[str, ...]:
        return tuple(self.options.get("keep_fp32", ()))

    def plan(self, position: int) -> "Manifest":
        """The manifest of an artifact with only this one of the target's plans, and no probe."""
        if not self.other_plans:
            return dataclasses.replace(self, probe=None)
        plan = self.target.plans[position]
        target = dataclasses.replace(
            self.target, name=f"cuda:{plan.name}", architectures=plan.architectures, plans=(plan,)
        )
        own = dict(vars(self.other_plans[position - 1])) if position else {}
        own.pop("library", None)
        return dataclasses.replace(self, target=target, other_plans=(), probe=None, **own)

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(dataclasses.replace(self, entries=()))
        data["processing"] = self.processing.to_json()
        data["entries"] = [
            {"name": entry.name, "states": entry.states, "manifest": entry.manifest.to_json()}
            for entry in self.entries
        ]
        data["draws"] = data.pop("uses_random")  # Its key since format 1.
        return {"format_version": FORMAT_VERSION, **data}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Manifest":
        return Manifest(
            inputs=tuple(map(_tensor_spec, data["inputs"])),
            outputs=tuple(map(_tensor_spec, data["outputs"])),
            target=_target(data["target"]),
            options=data["options"],
            versions=data["versions"],
            verification=_verification(data["verification"]),
            uses_random=data.get("draws", False),
            ignored_inputs=tuple(data.get("ignored_inputs", ())),
            independent_rows=data.get("independent_rows", False),
            other_plans=tuple(
                OtherPlan(plan["library"], **_plan_fields(plan))
                for plan in data.get("other_plans", ())
            ),
            probe=_probe(data["probe"]) if data.get("probe") else None,
            metadata=record_from(ModelMetadata, data.get("metadata", {})),
            processing=Processing.from_json(data.get("processing", {})),
            updates=tuple((output, source) for output, source in data.get("updates", ())),
            states=tuple(map(_state, data.get("states", ()))),
            entries=tuple(
                record_from(EntryPoint, entry, manifest=Manifest.from_json(entry["manifest"]))
                for entry in data.get("entries", ())
            ),
            **_plan_fields(data),
        )


def check_tvm_version(manifest: Manifest) -> None:
    built_with = manifest.versions.get("apache-tvm", "unknown")
    if built_with != "unknown" and not f"{built_with}.".startswith(f"{TVM_SERIES}."):
        raise ArtifactError(
            f"the model was built with TVM {built_with}, and this release runs {TVM_SERIES}.\n"
            "Run `tvm-pipeline rebuild` on the artifact."
        )


def _plan_fields(data: dict[str, Any]) -> dict[str, Any]:
    formulas, rounding = data.get("size_formulas"), data.get("rounding")
    return {
        "size_formulas": formulas and record_from(SizeFormulas, formulas),
        "rounding": rounding and record_from(Rounding, rounding),
        "kernels": records_from(KernelInfo, data["kernels"]),
        "weights": records_from(WeightInfo, data["weights"]),
    }


def _state(data: dict[str, Any]) -> StateInfo:
    initial = data.get("initial")
    return record_from(StateInfo, data, initial=initial and record_from(WeightInfo, initial))


def _probe(data: dict[str, Any]) -> Probe:
    inputs, outputs = (
        records_from(ProbeInput, data["inputs"]),
        records_from(ProbeOutput, data["outputs"]),
    )
    return record_from(Probe, data, inputs=inputs, outputs=outputs)


def _target(data: dict[str, Any]) -> TargetInfo:
    return record_from(TargetInfo, data, plans=records_from(PlanInfo, data.get("plans", [])))


def _tensor_spec(data: dict[str, Any]) -> TensorSpec:
    return record_from(TensorSpec, data, guards=tuple(map(Guard.from_json, data.get("guards", ()))))


def _quantization(data: dict[str, Any]) -> Quantization:
    kept, outputs = (
        records_from(KeptLayer, data["kept"]),
        records_from(OutputError, data["outputs"]),
    )
    return record_from(Quantization, data, kept=kept, outputs=outputs)


def _verification(data: dict[str, Any]) -> Verification:
    counts, export = data.get("emulator_counts"), data.get("export")
    return record_from(
        Verification,
        data,
        outputs=records_from(OutputComparison, data["outputs"]),
        emulator_counts=counts and record_from(EmulatorCounts, counts),
        plans=records_from(PlanVerdict, data.get("plans", [])),
        sizes=records_from(CheckedSize, data.get("sizes", [])),
        export=export and _verification(export),
        divergence=data.get("divergence") and record_from(Divergence, data["divergence"]),
        quantization=_quantization(data["quantization"]) if data.get("quantization") else None,
    )
