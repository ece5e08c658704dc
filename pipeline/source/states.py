"""Declare the states that the user names, and compare consecutive calls with the original's."""

import dataclasses
from collections.abc import Mapping

import onnx

from frontends.custom.definitions import Definitions
from frontends.frameworks import quietly
from frontends.graph.entries import State, declare_states, read_entries
from frontends.graph.naming import spelt_as, unknown_name
from frontends.graph.storage import StoredModel
from frontends.protocol import Exported
from pipeline.errors import UsageError
from pipeline.runtime.format.verdict import Verification
from pipeline.verification.entries import ReferenceCalls
from pipeline.verification.inputs.sampling import Inputs, Sampler, input_sets, sizes_of
from pipeline.verification.judging.comparison import Tolerance, compare_output, framework_fraction
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.reference import ReferenceFailure

CONSECUTIVE_CALLS = 4


def declare_named_states(model: onnx.ModelProto, named: Mapping[str, str] | None) -> None:
    """`named` has, for each input that is a state, the output that is its next value."""
    if not named:
        return
    if not isinstance(named, Mapping):
        raise UsageError(f'states is {named!r}.\nGive a dict, such as {{"h": "next_h"}}.')
    if read_entries(model):
        raise UsageError("the model has states of its own.\nLeave out --state (states=).")

    def known(kind: str, name: str, values: list[onnx.ValueInfoProto]) -> str:
        weights = {tensor.name for tensor in model.graph.initializer}
        names = [value.name for value in values if value.name not in weights]
        if (spelt := spelt_as(name, names)) not in names:
            raise unknown_name(kind, str(name), names)
        return spelt

    inputs = [known("input", name, [*model.graph.input]) for name in named]
    outputs = [known("output", name, [*model.graph.output]) for name in named.values()]
    declare_states(model, [*map(State, inputs, inputs, outputs)])


def check_calls(
    graph: StoredModel,
    definitions: Definitions,
    exported: Exported,
    examples: Inputs | None,
    options: CheckOptions,
    one_call: Verification,
) -> Verification:
    """Adds to the check of `one_call` that of several, which shows any state that was missed."""
    assert exported.run_calls
    ours = ReferenceCalls(graph, definitions)
    specs, tolerance = ours.inputs, framework_fraction(graph.model)
    limits = Tolerance(tolerance, options.atol, options.rtol)
    given = examples and {spec.name: examples[spec.name] for spec in specs}
    for first in next(input_sets(graph.model, specs, given, options.seed)):
        seeds = range(options.seed + 1, options.seed + CONSECUTIVE_CALLS)
        later = (Sampler(graph.model, specs, given, s).at(sizes_of(specs, first)) for s in seeds)
        calls = [first, *map(next, later)]
        with quietly():
            expected = exported.run_calls([{n: x.copy() for n, x in c.items()} for c in calls])
        if len(expected) > 1:
            break
    else:
        reason = f"{exported.framework} did not run twice in a row. Give real inputs with --inputs."
        return Verification("skipped", reason=reason)
    for number, (inputs, right) in enumerate(zip(calls, expected, strict=False), 1):
        try:
            found = ours.run(inputs)
        except ReferenceFailure as failure:
            return Verification("skipped", reason=f"in call {number} of several, {failure}")
        pairs = zip(found.items(), right, strict=True)
        outputs = tuple(compare_output(name, a, b, limits) for (name, a), b in pairs)
        if not all(output.passed for output in outputs):
            where = f"{one_call.inputs}; call {number} of several in a row"
            return dataclasses.replace(one_call, status="failed", inputs=where, outputs=outputs)
    return dataclasses.replace(
        one_call, inputs=f"{one_call.inputs}; {len(expected)} calls in a row"
    )
