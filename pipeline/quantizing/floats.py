"""Choose between fp16 and bf16, and the nodes that stay in fp32.

A build tells where it rounds. onnxruntime then rounds in the same places, so no GPU is needed.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx

from frontends.graph.traversal import element_types
from pipeline.progress import Progress
from pipeline.quantizing.accuracy import Measurement, Run
from pipeline.quantizing.gauges import Gauges
from pipeline.quantizing.graphs.short_floats import rounding_nodes, with_short_floats
from pipeline.quantizing.search import Rung, Search
from pipeline.runtime.format.manifest import Rounding
from pipeline.verification.judging.comparison import Tolerance, compare_output, default_fraction
from pipeline.verification.judging.halves import factors_of

# Keeping a matmul in fp32 costs this much more than keeping another node's result.
_PRODUCT_COST = 16
# Verification's own inputs are held to this share of its tolerance, so that the build passes.
_TOLERANCE_SHARE = 0.75
# An error counts as this many times the bound if they fail, so the search aims that much lower.
_EXCESS = 1.5


@dataclass(frozen=True)
class Floats:
    precision: str = "fp32"
    kept: tuple[str, ...] = ()
    measurement: Measurement = dataclasses.field(default_factory=Measurement, compare=False)


class FloatChooser:
    """`precisions` are those to try, the best first. `rounding_of` builds the model in one."""

    def __init__(
        self,
        precisions: Sequence[str],
        rounding_of: Callable[[str], Rounding],
        gauges: Gauges,
        progress: Progress,
    ) -> None:
        self._precisions, self._gauges, self._progress = precisions, gauges, progress
        self._model, self._rounding = gauges.graph.model, rounding_of(precisions[0])
        self._nodes = rounding_nodes(self._model, self._rounding)
        self._types = element_types(self._model)

    def within(self, bound: float, strictness: float) -> Floats:
        """A precision that holds everywhere is preferred to one that needs nodes in fp32.

        `strictness` divides both the bound and the tolerance.
        """
        bound, names = bound / strictness, [node.name for node in self._nodes]

        @functools.cache
        def measure(precision: str, lowered: tuple[str, ...]) -> Measurement:
            if not lowered:
                return Measurement()
            run = self._gauges.runner(self._rounded(precision, lowered))
            found = self._gauges.measure(run)
            if found.ceiling > bound or self._would_verify(run, precision, strictness):
                return found
            return dataclasses.replace(found, ceiling=_EXCESS * bound)

        for precision in self._precisions:
            self._progress(f"measuring the error of {precision}")
            if (found := measure(precision, (*names,))).ceiling <= bound:
                return Floats(precision, (), found)
        first = self._precisions[0]

        def measure_choice(choice: Mapping[str, str]) -> Measurement:
            return measure(first, tuple(name for name in names if choice[name] == first))

        def harm(lowered: Sequence[str]) -> float:
            return self._gauges.harm(self._rounded(first, lowered), with_trial=True)

        ladders = {
            node.name: [
                Rung(first, 0, 1),
                Rung("fp32", _PRODUCT_COST if factors_of(node) else 1, 0),
            ]
            for node in self._nodes
        }
        choice, found = Search(ladders, harm, measure_choice, self._progress).within(bound)
        kept = tuple(name for name in names if choice[name] != first)
        return Floats(first if len(kept) < len(names) else "fp32", kept, found)

    def _rounded(self, precision: str, names: Collection[str]) -> onnx.ModelProto:
        return with_short_floats(self._model, self._types, precision, self._rounding, names)

    def _would_verify(self, run: Run, precision: str, strictness: float) -> bool:
        fraction = default_fraction(self._model, precision) * _TOLERANCE_SHARE / strictness
        return all(
            compare_output("", found, right, Tolerance(fraction)).passed
            for trial in self._gauges.trials
            for inputs, expected in zip(trial.samples, trial.expected, strict=True)
            for found, right in zip(run(inputs), expected, strict=True)
            if right.dtype.kind == "f"
        )
