"""Judge all the outputs of one run, allowing for what the reference itself cannot repeat."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from frontends.custom.definitions import Definitions
from frontends.storage import StoredModel
from pipeline.references.engine import Engine
from pipeline.runtime.verdict import OutputComparison
from pipeline.verification.comparison import Tolerance, compare_output, default_fraction
from pipeline.verification.parts import Dissected
from pipeline.verification.reference import Reference, ReferenceFailure
from pipeline.verification.rounding import nudged_models
from pipeline.verification.sampling import Inputs
from pipeline.verification.ties import allow_for_ties

# An output that is the same this many times over does not depend on the random numbers.
_REDRAWS = 64
# The reference's own spread is measured on only two runs.
_SPREAD_MARGIN = 2


class Judge:
    """`draws` says that the model has random operators. Raises `ReferenceFailure`.

    The outputs are judged against those of `engine`, or else of onnxruntime.
    """

    def __init__(
        self,
        graph: StoredModel,
        definitions: Definitions,
        atol: float | None,
        rtol: float | None,
        draws: bool = False,
        engine: Engine | None = None,
        precision: str = "fp32",
    ) -> None:
        self.reference = engine or Reference(graph, definitions)
        self._has_engine, self._is_lower = engine is not None, precision != "fp32"
        self._graph, self._definitions, self._draws = graph, definitions, draws
        self._tolerance = Tolerance(default_fraction(graph.model, precision), atol, rtol)
        self._names = [value.name for value in graph.model.graph.output]

    def compare(
        self, inputs: Inputs, ours: Sequence[np.ndarray], expected: Sequence[np.ndarray]
    ) -> tuple[OutputComparison, ...]:
        outputs = [
            compare_output(name, found, wanted, self._tolerance)
            for name, found, wanted in zip(self._names, ours, expected, strict=True)
        ]
        if self._draws:
            self._set_aside_random(outputs, inputs, ours, expected)
        if self._tolerance.atol is None and not all(output.passed for output in outputs):
            self._allow_for_rounding(outputs, inputs, ours, expected)
        if self._is_lower and not all(output.passed for output in outputs):
            with contextlib.suppress(ReferenceFailure):  # Then nothing is allowed for.
                whole = Dissected(self._graph, self._definitions, inputs)
                each = zip(outputs, ours, expected, strict=True)
                outputs = [allow_for_ties(whole, *one, self._tolerance) for one in each]
        return tuple(outputs)

    def _set_aside_random(
        self,
        outputs: list[OutputComparison],
        inputs: Inputs,
        ours: Sequence[np.ndarray],
        expected: Sequence[np.ndarray],
    ) -> None:
        def is_in_doubt(i: int) -> bool:
            is_same_kind = (ours[i].dtype, ours[i].ndim) == (expected[i].dtype, expected[i].ndim)
            return is_same_kind and not outputs[i].passed

        for _ in range(_REDRAWS):
            if not (doubtful := list(filter(is_in_doubt, range(len(outputs))))):
                return
            again = self.reference.run(inputs)
            for i in doubtful:
                if not compare_output("", again[i], expected[i], self._tolerance).passed:
                    note = "it depends on random numbers, so only its type and rank were compared"
                    outputs[i] = OutputComparison(
                        self._names[i], passed=True, conclusive=False, compared=False, note=note
                    )

    def _allow_for_rounding(
        self,
        outputs: list[OutputComparison],
        inputs: Inputs,
        ours: Sequence[np.ndarray],
        expected: Sequence[np.ndarray],
    ) -> None:
        if not (runs := list(self._nudged_runs(inputs))):
            return
        # From onnxruntime's own result: another reference's distance from it is not rounding.
        plain = (
            Reference(self._graph, self._definitions).run(inputs) if self._has_engine else expected
        )
        for i, output in enumerate(outputs):
            moved = (compare_output("", run[i], plain[i], self._tolerance) for run in runs)
            spread = max((each.max_abs_error or 0 for each in moved), default=0)
            if not output.passed and spread:
                wider = dataclasses.replace(self._tolerance, floor=_SPREAD_MARGIN * spread)
                judged = compare_output(output.name, ours[i], expected[i], wider)
                note = f"the model is quantized, and rounding moves the reference by {spread:.3g}"
                outputs[i] = dataclasses.replace(judged, note=judged.note or note)

    def _nudged_runs(self, inputs: Inputs) -> Iterator[list[np.ndarray]]:
        for model in nudged_models(self._graph.model):
            try:
                yield Reference(self._graph.with_graph(model), self._definitions).run(inputs)
            except ReferenceFailure:  # Then nothing is allowed for.
                return
