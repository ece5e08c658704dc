"""Judge all the outputs of one run, allowing for what the reference itself cannot repeat."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from frontends.custom.definitions import Definitions
from frontends.graph.storage import StoredModel
from pipeline.runtime.format.verdict import OutputComparison
from pipeline.runtime.model import random_state
from pipeline.verification.inputs.sampling import Inputs
from pipeline.verification.judging.block_rounding import may_round_blocks
from pipeline.verification.judging.choices import cut_at, find_choices
from pipeline.verification.judging.comparison import (
    FLOAT32_FRACTION,
    Tolerance,
    compare_output,
    default_fraction,
    scale_of,
)
from pipeline.verification.judging.perturbation import Nudged
from pipeline.verification.judging.quantized_layers import differs_only_by_steps, layer_inputs
from pipeline.verification.judging.rounding import (
    AMOUNTS,
    allow_for_steps,
    nudged_rounding,
    rounds_to_integers,
)
from pipeline.verification.judging.saturation import (
    exact_sigmoids,
    has_sigmoid,
    with_exact_sigmoids,
)
from pipeline.verification.judging.ties import allow_for_ties, direct_choice
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.noise import NOISE, has_own_noise, with_shared_noise
from pipeline.verification.oracle.parts import Arrays, EvaluatedGraph, nodes_for
from pipeline.verification.oracle.reference import Reference, ReferenceFailure, Standard
from pipeline.verification.references.engine import Engine

# An output that is the same this many times over does not depend on the random numbers.
_REDRAWS = 64
# The reference's own spread is measured on only a few runs.
_SPREAD_MARGIN, _JITTERS = 2, 3
_FEW_ELEMENTS = 64

# The build's own values of these inner tensors on these inputs, if they can be had.
LookInside = Callable[[Sequence[str], Inputs], Arrays | None]


@dataclass
class _Case:
    inputs: Inputs
    ours: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]
    outputs: list[OutputComparison]

    @property
    def failed(self) -> list[int]:
        return [i for i, output in enumerate(self.outputs) if not output.passed]


class Judge:
    """`uses_random` says that the model has random operators. Raises `ReferenceFailure`.

    The outputs are judged against those of `engine`, or else of onnxruntime.
    """

    def __init__(
        self,
        graph: StoredModel,
        definitions: Definitions,
        options: CheckOptions,
        look_inside: LookInside,
        uses_random: bool = False,
        engine: Engine | None = None,
        precision: str = "fp32",
    ) -> None:
        self._written, self._look_inside, self._uses_random = graph, look_inside, uses_random
        self._engine, self._is_lower = engine, precision != "fp32"
        self._state = random_state(options.seed, 0).tolist()
        # Noise is drawn in float32, whatever it is then cast to.
        fraction = default_fraction(graph.model, precision)
        if uses_random:
            fraction = max(fraction, FLOAT32_FRACTION)
        self._tolerance = Tolerance(fraction, options.atol, options.rtol)
        if uses_random:
            graph = graph.with_graph(with_shared_noise(graph.model, self._state))
        self._graph, self._definitions = graph, {**definitions, **(NOISE if uses_random else {})}
        self.reference = engine or self._onnxruntime
        self._names = [value.name for value in graph.model.graph.output]
        self._scales: dict[str, float] = {}
        self._has_compared = False

    @functools.cached_property
    def _onnxruntime(self) -> Reference:
        return Reference(self._graph, self._definitions)

    @functools.cached_property
    def _choices(self) -> list[tuple[onnx.NodeProto, list[str]]]:
        return find_choices(self._written.model)

    @property
    def _is_smooth(self) -> bool:
        return not (self._choices or rounds_to_integers(self._graph.model))

    @property
    def standard(self) -> Standard:
        """What a result is judged by, for another process, which is not given the user's code."""
        graph = self._graph.with_graph(with_exact_sigmoids(self._graph.model))
        is_repeatable = self._is_smooth and not has_own_noise(graph.model)
        return Standard(
            graph, NOISE if self._uses_random else {}, self._tolerance.fraction, is_repeatable
        )

    def compare(
        self, inputs: Inputs, ours: Sequence[np.ndarray], expected: Sequence[np.ndarray]
    ) -> tuple[OutputComparison, ...]:
        pairs = enumerate(zip(ours, expected, strict=True))
        case = _Case(inputs, ours, expected, [self._compared(i, *pair) for i, pair in pairs])
        # The user's own `atol` is never widened.
        may_widen = self._tolerance.atol is None
        for applies, allow in (
            (True, self._allow_for_saturation),
            (may_widen, self._allow_for_rounding),
            (self._is_lower, self._allow_for_direct_ties),
            (True, self._follow_our_choices),
            (self._uses_random, self._set_aside_random),
            (may_widen, self._set_aside_unstable),
        ):
            if applies and case.failed:
                with contextlib.suppress(ReferenceFailure):  # Then nothing is allowed for.
                    allow(case)
        if may_widen and not all(output.passed and output.conclusive for output in case.outputs):
            with contextlib.suppress(ReferenceFailure):
                self._follow_our_steps(case)
        self._has_compared = True
        return tuple(case.outputs)

    def _compared(
        self, index: int, ours: np.ndarray, expected: np.ndarray, floor: float = 0
    ) -> OutputComparison:
        name = self._names[index]
        if expected.dtype.kind == "f" and name not in self._scales:
            self._scales[name] = scale_of(expected[np.isfinite(expected)])
        elif expected.dtype.kind == "f" and expected.size < _FEW_ELEMENTS:
            # So few may all be small by chance, so they keep the scale of the first comparison.
            floor = max(floor, self._tolerance.fraction * self._scales[name])
        return compare_output(
            name, ours, expected, dataclasses.replace(self._tolerance, floor=floor)
        )

    def _spread(self, runs: Sequence[np.ndarray], plain: np.ndarray) -> float:
        moved = (compare_output("", run, plain, self._tolerance) for run in runs)
        return max(each.max_abs_error or 0 for each in moved)

    def _plain(self, case: _Case) -> Sequence[np.ndarray]:
        """onnxruntime's own result: another reference's distance from it is not rounding."""
        return self._onnxruntime.run(case.inputs) if self._engine else case.expected

    @functools.cached_property
    def _with_exact_sigmoids(self) -> Nudged:
        return Nudged(self._graph, self._definitions, exact_sigmoids(self._graph.model))

    def _allow_for_saturation(self, case: _Case) -> None:
        if not has_sigmoid(self._graph.model):
            return
        amounts = 0, self._tolerance.fraction, -self._tolerance.fraction
        exact, *moved = (self._with_exact_sigmoids.run(case.inputs, each) for each in amounts)
        for i in case.failed:
            if exact[i].dtype.kind != "f":
                continue
            floor = self._spread([run[i] for run in moved], exact[i]) + np.finfo(np.float32).tiny
            expected = case.expected[i] if self._engine else exact[i]
            judged = self._compared(i, case.ours[i], expected, float(floor))
            if judged.passed:
                note = "a sigmoid is saturated, so it was computed exactly and judged by its input"
                case.outputs[i] = dataclasses.replace(judged, note=judged.note or note)

    @functools.cached_property
    def _with_nudged_rounding(self) -> Nudged:
        return Nudged(self._graph, self._definitions, nudged_rounding(self._graph.model))

    def _allow_for_rounding(self, case: _Case) -> None:
        if not rounds_to_integers(self._graph.model):
            return
        plain = self._plain(case)
        run = functools.cache(functools.partial(self._with_nudged_rounding.run, case.inputs))
        for i in case.failed:
            runs = (run(amount)[i] for amount in AMOUNTS)
            case.outputs[i] = allow_for_steps(
                case.outputs[i], case.ours[i], case.expected[i], plain[i], runs, self._tolerance
            )

    def _follow_our_steps(self, case: _Case) -> None:
        """Passes the outputs of a quantized model if each piece between two layers is right."""
        cuts = layer_inputs(self._graph.model)
        if not cuts or self._engine or self._uses_random:
            return
        if (inner := self._look_inside([*dict.fromkeys(cuts + self._names)], case.inputs)) is None:
            return
        # The build that shows its inner tensors must be as good as the same one.
        pairs = zip(self._names, case.ours, strict=True)
        if not all(compare_output(n, x, inner[n], self._tolerance).passed for n, x in pairs):
            return
        given, fraction = {name: inner[name] for name in cuts}, self._tolerance.fraction
        pieces = self._graph.with_graph(cut_at(self._graph.model, given))
        amount = max(fraction / FLOAT32_FRACTION, 1)
        has_choice = any(map(may_round_blocks, pieces.model.graph.node))
        for rounds_blocks in (True, False) if has_choice else (False,):
            edit = nudged_rounding(pieces.model, rounds_blocks)
            reference = Nudged(pieces, self._definitions, edit)
            plain, *nudged = (reference.run(case.inputs | given, x * amount) for x in (0, 1, -1))
            if all(
                differs_only_by_steps(ours, plain[i], [run[i] for run in nudged], fraction)
                for i, ours in enumerate([*case.ours, *given.values()])
            ):
                break
        else:
            return
        note = f"the model is quantized, so it was compared in pieces, cut at {len(cuts)} layers"
        for i, ours in enumerate(case.ours):
            floor = _SPREAD_MARGIN * self._spread([run[i] for run in nudged], plain[i])
            judged = self._compared(i, ours, plain[i], floor)
            case.outputs[i] = dataclasses.replace(judged, note=judged.note or note)

    def _allow_for_direct_ties(self, case: _Case) -> None:
        graph = self._graph.model.graph
        if direct := [i for i in case.failed if direct_choice(graph.node, self._names[i])]:
            whole = EvaluatedGraph(self._graph, self._definitions, case.inputs)
            for i in direct:
                case.outputs[i] = allow_for_ties(
                    whole, case.outputs[i], case.ours[i], case.expected[i], self._tolerance
                )

    def _choices_behind(self, index: int) -> list[onnx.NodeProto]:
        behind = {node.name for node in nodes_for(self._written.model.graph, [self._names[index]])}
        return [node for node, _ in self._choices if node.name in behind]

    def _may_follow_from_tie(self, index: int) -> bool:
        behind, nodes = self._choices_behind(index), self._written.model.graph.node
        is_judged = self._is_lower and len(behind) == 1 and direct_choice(nodes, self._names[index])
        return bool(behind) and not is_judged

    def _follow_our_choices(self, case: _Case) -> None:
        given = {value.name for value in self._graph.model.graph.input}
        names = [*dict.fromkeys(n for _, floats in self._choices for n in floats if n not in given)]
        if not names or not all(map(self._may_follow_from_tie, case.failed)):
            return
        plain = self._plain(case)
        if not all(self._compared(i, plain[i], case.expected[i]).passed for i in case.failed):
            return
        if (inner := self._look_inside(names, case.inputs)) is None:
            return
        cut = self._graph.with_graph(cut_at(with_exact_sigmoids(self._graph.model), inner))
        results = Reference(cut, self._definitions).run(case.inputs | inner)
        before = zip(inner.items(), results[len(self._names) :], strict=True)
        tolerance = Tolerance(self._tolerance.fraction)
        if not all(compare_output(*ours, right, tolerance).passed for ours, right in before):
            return
        for i in case.failed:
            if (judged := self._compared(i, case.ours[i], results[i])).passed:
                first, *others = self._choices_behind(i)
                note = (
                    f'rounding tips a near tie in node "{first.name}" ({first.op_type})'
                    f"{' or a later one' if others else ''}, so the reference chose from the "
                    "build's own values, which are within the tolerance"
                )
                case.outputs[i] = dataclasses.replace(judged, note=judged.note or note)

    @functools.cached_property
    def _with_own_noise(self) -> Reference | Engine | None:
        """The last bit of a long running sum decides some of a Multinomial's draws."""
        model = with_shared_noise(self._written.model, self._state, but=["Multinomial"])
        if self._engine or not has_own_noise(model):
            return self._engine
        return Reference(self._graph.with_graph(model), self._definitions)

    def _set_aside_random(self, case: _Case) -> None:
        def is_same_kind(i: int) -> bool:
            ours, expected = case.ours[i], case.expected[i]
            return (ours.dtype, ours.ndim) == (expected.dtype, expected.ndim)

        for _ in range(_REDRAWS):
            doubtful = [*filter(is_same_kind, case.failed)]
            if not doubtful or self._with_own_noise is None:
                return
            again = self._with_own_noise.run(case.inputs)
            for i in doubtful:
                if not self._compared(i, again[i], case.expected[i]).passed:
                    note = "it depends on random numbers, so only its type and rank were compared"
                    case.outputs[i] = OutputComparison(
                        self._names[i], passed=True, conclusive=False, compared=False, note=note
                    )

    def _set_aside_unstable(self, case: _Case) -> None:
        """A size at which the model is ill-conditioned shows nothing. If that is the first, the
        output still fails, since a user would get no better.

        Past a step, a jitter of the inputs would excuse a wrong rule for exact ties.
        """
        if self._engine or self._is_lower or not self._is_smooth:
            return
        rng = np.random.default_rng(0)

        def jittered(x: np.ndarray) -> np.ndarray:
            if x.dtype.kind != "f":
                return x
            return np.asarray(
                x * (1 + np.finfo(x.dtype).eps * rng.integers(-1, 2, x.shape)), x.dtype
            )

        def run(inputs: Inputs) -> Sequence[np.ndarray]:
            if has_sigmoid(self._graph.model):
                return self._with_exact_sigmoids.run(inputs, 0)
            return self.reference.run(inputs)

        plain = run(case.inputs)
        runs = [run({n: jittered(x) for n, x in case.inputs.items()}) for _ in range(_JITTERS)]
        for i in case.failed:
            spread = self._spread([each[i] for each in runs], plain[i])
            judged = self._compared(i, case.ours[i], plain[i], _SPREAD_MARGIN * spread)
            if judged.passed:
                note = f"the last bit of the inputs moves the reference by {spread:.3g}"
                case.outputs[i] = dataclasses.replace(
                    judged if self._has_compared else case.outputs[i],
                    conclusive=False, compared=False, note=note,
                )  # fmt: skip
