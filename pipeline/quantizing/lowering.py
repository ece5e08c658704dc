"""The stage: from a float graph to one in the lowest precisions that keep its error in bounds."""

import contextlib
import dataclasses
import functools
import math
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from frontends.graph.entries.declaration import read_entries
from frontends.graph.relax_node import require_onnx
from frontends.graph.storage import DATA_FILE, StoredModel
from frontends.graph.traversal import element_types, model_nodes
from frontends.normalize.container import modernize_container, standard_opset
from frontends.normalize.opset import convert_opset
from pipeline.building.artifacts import build_artifact
from pipeline.building.buildable import Buildable
from pipeline.building.options import check_kept_nodes
from pipeline.data.quantized_operators import is_quantized
from pipeline.defaults import MAX_ERROR_OF_SCORES
from pipeline.errors import ModelError, UsageError
from pipeline.progress import Progress
from pipeline.quantizing.accuracy import Measurement, Run
from pipeline.quantizing.floats import FloatChooser, Floats
from pipeline.quantizing.gauges import Gauges
from pipeline.quantizing.graphs import packed_weights, qdq
from pipeline.quantizing.graphs.short_floats import rounding_nodes, with_short_floats
from pipeline.quantizing.graphs.writing import WeightFile, standing_alone
from pipeline.quantizing.integers import Int4, Int8, Integers, Quantizer, StandardInt4
from pipeline.quantizing.request import Request, needs_samples
from pipeline.quantizing.samples.reading import read_samples
from pipeline.quantizing.samples.store import OnDisk, Samples
from pipeline.runtime.format.manifest import Manifest, Rounding
from pipeline.runtime.format.verdict import KeptLayer, Quantization
from pipeline.verification.inputs.sampling import Inputs, input_sets
from pipeline.verification.oracle.reference import Reference, ReferenceFailure
from targets.options import BuildOptions

FIRST_STANDARD_OPSETS = {"int8": qdq.FIRST_OPSET, "int4": packed_weights.FIRST_OPSET_WITH_BLOCKS}
# Of these, `auto` takes the first that the target has and the model bears.
_SHORT_FLOATS = ("fp16", "bf16")
# Where integers follow, short floats may take this share of the bound, which leaves those 0.8.
_SHARE_OF_FLOATS = 0.6
# Each build that fails takes the next of these. With the last, nothing is lowered.
_STRICTNESS = (1, 1.3, 2, 4, math.inf)
_FLOAT_STRICTNESS = (1, 1.3, 3, 10, math.inf)


def gather_samples(
    model: Buildable,
    examples: Inputs | None,
    request: Request,
    folder: Path,
    progress: Progress,
) -> Samples:
    """Without calibration data, they are verification's inputs. No scale is taken from those."""
    graph, folder = model.reference, Path(tempfile.mkdtemp(prefix="samples-", dir=folder))
    require_onnx(graph.model, "quantizing", "Compile the model that the module was made from.")
    if read_entries(graph.model):
        raise UsageError(
            "the error of a model with states or several entry points cannot be bounded: it builds "
            "up from call to call.\nUse --precision fp32 or fp16 alone, or quantize the model with "
            "its states as inputs and outputs."
        )
    if model.undefined:
        raise ModelError(model.undefined)
    if request.calibration is None:
        trial = OnDisk.written([_trial_inputs(model, examples, request.seed)], folder / "samples")
        return Samples(trial.first(0), trial, trial)
    samples = read_samples(request.calibration, graph.model, folder, progress)
    if request.precision in ("int8", "int4"):  # Only short floats must allow for verification.
        return samples
    try:
        trial = OnDisk.written([_trial_inputs(model, examples, request.seed)], samples.path)
    except ReferenceFailure:  # Random inputs do not suit the model, so they will verify nothing.
        return samples
    return dataclasses.replace(samples, trial=trial)


def _trial_inputs(model: Buildable, examples: Inputs | None, seed: int) -> Inputs:
    """Raises `ReferenceFailure` if the model runs on none of verification's candidates."""
    reference = Reference(model.reference, model.definitions)
    *others, last = next(input_sets(model.reference.model, model.inputs, examples, seed))
    for inputs in others:
        with contextlib.suppress(ReferenceFailure):
            if not any(x.dtype.kind == "f" and np.isnan(x).any() for x in reference.run(inputs)):
                return inputs
    reference.run(last)
    return last


@dataclass(frozen=True)
class Lowered:
    """`graph` is None if it has no new integer layers. `options` are None for an export."""

    graph: StoredModel | None
    options: BuildOptions | None
    verdict: Quantization


class Lowering:
    """Proposes a graph and options, and stricter ones if their build turns out too far off.

    Without `options` the graph is for other engines, and has only standard operators.
    """

    def __init__(
        self,
        model: Buildable,
        options: BuildOptions | None,
        request: Request,
        samples: Samples,
        folder: Path,
        progress: Progress,
    ) -> None:
        self._model, self._options, self._request = model, options, request
        self._samples, self._progress = samples, progress
        if options:
            check_kept_nodes(options, model.reference.model)
        # Trials are written beside the weights, which other builds of a batch may be reading.
        self._folder = Path(tempfile.mkdtemp(prefix="lowering-", dir=folder))
        shutil.copyfile(model.reference.folder / DATA_FILE, self._folder / DATA_FILE)
        graph = StoredModel(model.reference.model, self._folder)
        self._gauges = Gauges(graph, model.definitions, samples, self._folder)
        self._strictness, self._float_strictness = [*_STRICTNESS], [*_FLOAT_STRICTNESS]
        self._floats: Floats | None = None
        self._failed_floats: list[Floats] = []
        self._is_quantized = is_quantized(graph.model)
        if request.precision == "auto" and not (samples.are_real or self._float_precisions):
            raise needs_samples("for this target, auto chooses layers for int8 by real samples")

    @staticmethod
    def of(
        model: Buildable,
        examples: Inputs | None,
        options: BuildOptions | None,
        request: Request,
        folder: Path,
        progress: Progress,
    ) -> "Lowering":
        """It reads the samples first."""
        samples = gather_samples(model, examples, request, folder, progress)
        return Lowering(model, options, request, samples, folder, progress)

    @property
    def _float_precisions(self) -> list[str]:
        options, asked = self._options, self._request.precision
        if options is None or asked in ("int8", "int4"):
            return []
        wanted = _SHORT_FLOATS if asked == "auto" else (asked,)
        return [each for each in wanted if options.target.has_precision(each)]

    @functools.cached_property
    def _bound(self) -> float:
        """No layer is kept out of integers for the sake of inputs that are not real."""
        if not (self._samples.are_real or self._float_precisions):
            return math.inf
        is_for_scores = self._request.has_default_bound and self._gauges.held_out.has_scores
        return MAX_ERROR_OF_SCORES if is_for_scores else self._request.max_error

    @functools.cached_property
    def _quantizer(self) -> Quantizer | None:
        asked, options = self._request.precision, self._options
        kind: type[Quantizer]
        if self._is_quantized:
            return None
        if asked == "int4" and options:
            kind, opset = Int4, 0
        elif asked == "int4":
            kind, opset = StandardInt4, packed_weights.FIRST_OPSET_WITH_BLOCKS
        elif asked == "int8" or (asked == "auto" and self._samples.are_real):
            kind, opset = Int8, qdq.FIRST_OPSET
        else:
            return None
        graph = self._gauges.graph
        if standard_opset(graph.model).version < opset:
            graph = graph.with_graph(convert_opset(graph.model, opset))
            modernize_container(graph.model)
        kept = options.keep_fp32 if options else ()
        return kind(graph, self._gauges, WeightFile(self._folder), kept, self._progress)

    @functools.cached_property
    def _float_chooser(self) -> FloatChooser:
        def rounding_of(precision: str) -> Rounding:
            options = dataclasses.replace(self._with_floats(Floats(precision)), emit=None)
            built = build_artifact(self._model, options, self._progress)
            return built.manifest.rounding or Rounding()

        return FloatChooser(self._float_precisions, rounding_of, self._gauges, self._progress)

    def _with_floats(self, floats: Floats) -> BuildOptions:
        assert self._options
        kept = (*self._options.keep_fp32, *(floats.kept if floats.precision != "fp32" else ()))
        precision: Any = floats.precision
        return dataclasses.replace(self._options, precision=precision, keep_fp32=kept)

    def _chosen_floats(self) -> Floats:
        strictness = max(self._strictness[0], self._float_strictness[0])
        if not self._float_precisions or strictness == math.inf:
            return Floats()
        bound = self._bound * (_SHARE_OF_FLOATS if self._quantizer else 1)
        floats = self._float_chooser.within(bound, strictness)
        if floats not in self._failed_floats:
            return floats
        del self._float_strictness[0]
        return self._chosen_floats()

    def propose(self) -> Lowered:
        self._floats = floats = self._chosen_floats()
        integers = Integers(None, {}, (), floats.measurement)
        if self._quantizer:
            bound = self._bound / self._strictness[0]
            left = math.sqrt(max(bound**2 - floats.measurement.ceiling**2, 0))
            integers = self._quantizer.within(left, floats.precision)
        graph = None
        if integers.model:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            graph = standing_alone(self._gauges.graph.with_graph(integers.model), folder)
        options = self._options and self._with_floats(floats)
        if graph and options:  # An older opset's node may have been replaced.
            names = {node.name for node in model_nodes(graph.model)}
            kept = tuple(name for name in options.keep_fp32 if name in names)
            options = dataclasses.replace(options, keep_fp32=kept)
        return Lowered(graph, options, self._verdict(integers, floats))

    def _verdict(self, integers: Integers, floats: Floats) -> Quantization:
        asked = self._options.keep_fp32 if self._options else ()
        kept = {
            each.name: dataclasses.replace(each, precision="fp32") if each.name in asked else each
            for each in integers.kept
        }
        in_fp32 = (name for name in floats.kept if name not in integers.precisions)
        kept |= {name: KeptLayer(name, "fp32", "error") for name in in_fp32}
        measurement = integers.measurement if integers.model else floats.measurement
        samples = self._samples
        verdict = Quantization(
            precision=self._request.precision,
            floats=floats.precision,
            layers=dict(Counter(integers.precisions.values())),
            kept=tuple(kept.values()),
            max_error=self._bound if math.isfinite(self._bound) else None,
            outputs=measurement.outputs,
            calibration_samples=len(samples.calibration),
            held_out_samples=len(samples.held_out) if samples.are_real else 0,
        )
        return dataclasses.replace(verdict, notes=(*samples.notes, *self._notes(verdict)))

    def _notes(self, verdict: Quantization) -> list[str]:
        if verdict.is_lowered and verdict.max_error is None:
            return ["no error is bounded without real samples. Give some with --calibration."]
        if verdict.is_lowered:
            return []
        if self._is_quantized:
            return ["the model is quantized already, and is left as it is."]
        if self._failed_floats:
            return ["no build in a lower precision passed verification, so none is used."]
        if self._strictness[0] > 1 or any(each.reason == "error" for each in verdict.kept):
            return ["no lower precision keeps the error within --max-error, so none is used."]
        return [f"no layer of the model gains from {verdict.precision}, so none is lowered."]

    def tighten_floats(self, inputs: Inputs | None) -> bool:
        """After a build failed its verification on `inputs`, which later choices must pass.

        False if short floats cannot be the cause.
        """
        if self._floats is None or self._floats.precision == "fp32":
            return False
        if inputs is not None:
            self._gauges.add_trial(inputs)
        self._failed_floats.append(self._floats)
        del self._float_strictness[0]
        return True

    def confirmed(
        self, lowered: Lowered, manifest: Manifest, run: Run | None, device: str | None
    ) -> Quantization | None:
        """The verdict on a build, or None if it is too far off. Then the next proposal is stricter.

        `run` is the build on a real `device`, if this machine has one for it.
        """
        verdict, found = lowered.verdict, None
        if run and verdict.is_lowered:
            self._progress("measuring the build's error")
            found = self._gauges.held_out.measure(run)
        elif manifest.rounding:
            found, device = self._simulated(lowered, manifest.rounding), None
        if found is None:
            return verdict
        if found.error <= self._bound:
            return dataclasses.replace(verdict, outputs=found.outputs, device=device)
        del self._strictness[0]
        return None

    def _simulated(self, lowered: Lowered, rounding: Rounding) -> Measurement:
        graph = lowered.graph or self._gauges.graph
        names = [node.name for node in rounding_nodes(graph.model, rounding)]
        model: onnx.ModelProto = with_short_floats(
            graph.model, element_types(graph.model), lowered.verdict.floats, rounding, names
        )
        run = Reference(graph.with_graph(model), self._model.definitions).run
        return self._gauges.held_out.measure(run)
