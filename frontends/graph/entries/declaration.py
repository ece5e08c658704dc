"""How entry points and states are written in an ONNX model's metadata. See docs/formats.md."""

import base64
import dataclasses
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from frontends.graph.naming import listed
from pipeline.errors import ModelError

ENTRIES_KEY = "tvm_pipeline.entries"
# On an output of one entry's graph. It names the input whose memory takes that output.
UPDATES_KEY = "tvm_pipeline.updates"


@dataclass(frozen=True)
class DeclaredState:
    """`input` and `output` name tensors of the graph. `initial` is a `.npy` file in base64.

    That is no initializer, because tools remove those that no node reads.
    """

    name: str
    input: str | None = None
    output: str | None = None
    initial: str | None = None

    @property
    def first_value(self) -> np.ndarray | None:
        if self.initial is None:
            return None
        content = io.BytesIO(base64.b64decode(self.initial, validate=True))
        return np.lib.format.read_array(content, allow_pickle=False)


def encoded_initial(value: np.ndarray | None) -> str | None:
    """None stands for zeros. Along an axis where nothing changes, one position is enough."""
    if value is None or not any((value := np.asarray(value)).tobytes()):
        return None
    for axis in range(value.ndim):
        if (value == (first := value.take([0], axis))).all():
            value = first
    np.save(content := io.BytesIO(), value.astype(np.float32) if value.dtype.kind == "V" else value)
    return base64.b64encode(content.getvalue()).decode()


@dataclass(frozen=True)
class DeclaredEntry:
    """`inputs` and `outputs` map the names that a caller uses to those of the graph."""

    name: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    states: tuple[DeclaredState, ...] = ()
    pinned: dict[str, int] = field(default_factory=dict)
    optimize_for: dict[str, int] = field(default_factory=dict)


def write_entries(model: onnx.ModelProto, entries: Sequence[DeclaredEntry]) -> None:
    """They replace the model's."""
    for old in [each for each in model.metadata_props if each.key == ENTRIES_KEY]:
        model.metadata_props.remove(old)
    if entries:
        text = json.dumps([*map(dataclasses.asdict, entries)])
        model.metadata_props.add(key=ENTRIES_KEY, value=text)


def read_entries(model: onnx.ModelProto) -> tuple[DeclaredEntry, ...]:
    """A model without states, and with one entry point, declares none."""
    texts = [each.value for each in model.metadata_props if each.key == ENTRIES_KEY]
    try:
        entries = tuple(_entry(**data) for text in texts for data in json.loads(text))
        _check(entries, model.graph)
    except (ValueError, TypeError, AttributeError, RecursionError, EOFError, MemoryError) as error:
        raise ModelError(
            f"the model's entry points and states are not valid: {error}.\n"
            f'Correct "{ENTRIES_KEY}" in its metadata, or export it again.'
        ) from error
    return entries


def updates_of(graph: onnx.GraphProto) -> tuple[tuple[int, int], ...]:
    """The position of each output that is a state's next value, and that of the state's input."""
    inputs = {value.name: position for position, value in enumerate(graph.input)}
    return tuple(
        (position, inputs[each.value])
        for position, value in enumerate(graph.output)
        for each in value.metadata_props
        if each.key == UPDATES_KEY and each.value in inputs
    )


def _entry(states: Sequence[dict[str, str]] = (), **fields: object) -> DeclaredEntry:
    return DeclaredEntry(states=tuple(DeclaredState(**each) for each in states), **fields)  # type: ignore[arg-type]


def _check(entries: Sequence[DeclaredEntry], graph: onnx.GraphProto) -> None:
    _check_distinct("entry point", [entry.name for entry in entries])
    read = {state.name for entry in entries for state in entry.states if state.input}
    for entry in entries:
        _check_distinct("state", [state.name for state in entry.states])
        inputs = [*entry.inputs.values(), *(s.input for s in entry.states if s.input)]
        outputs = [*entry.outputs.values(), *(s.output for s in entry.states if s.output)]
        _check_distinct("input", inputs)
        for kind, names, values in (
            ("input", inputs, graph.input),
            ("output", outputs, graph.output),
        ):
            if unknown := sorted({*names} - {value.name for value in values}):
                raise ValueError(f"the graph has no {kind} {listed(unknown)}")
        if not outputs:
            raise ValueError(f'"{entry.name}" gives no output and writes no state')
        if unread := [state.name for state in entry.states if state.name not in read]:
            raise ValueError(f"no entry point reads the state {listed(unread)}")
        if any(
            s.first_value is not None and s.first_value.dtype.kind not in "biuf"
            for s in entry.states
        ):
            raise ValueError("the first value of a state is not an array of numbers")
        sizes = (*entry.pinned.values(), *entry.optimize_for.values())
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f'a size in "{entry.name}" is not a whole number of 1 or more')


def _check_distinct(kind: str, names: Sequence[str]) -> None:
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"each {kind} needs a name")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"the {kind} {listed(repeated)} is given twice")
