"""A model that keeps state is exported as a function of its inputs and of that state."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from frontends.graph.entries import State, declare_states
from frontends.graph.naming import distinct, listed
from pipeline.errors import UnsupportedModelError


def named_states(
    names: Sequence[str], initials: Sequence[np.ndarray], taken: Sequence[str]
) -> list[State]:
    """Each with names for its input and its output that are not `taken`."""
    inputs = distinct(names, taken)
    outputs = distinct((f"{name}.next" for name in inputs), [*taken, *inputs])
    return [*map(State, inputs, inputs, outputs, initials)]


def with_states_declared(path: Path, states: Sequence[State]) -> Path:
    """A copy beside the file, whose weights stay where they are."""
    model = onnx.load(path, load_external_data=False)
    declare_states(model, states)
    (declared := path.with_name("with_states.onnx")).write_bytes(model.SerializeToString())
    return declared


def unsupported_state(names: Sequence[str], reason: str, example: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the model keeps state between calls, in {listed(names, 4)}, and {reason}.\n"
        "Keep the state in tensors of a fixed shape, and change it with tensor operations. "
        f"Or take it as an input and return its new value as an output, as in `{example}`."
    )
