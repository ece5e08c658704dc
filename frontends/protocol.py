"""What a frontend is asked, and what it answers. The built-in ones and plug-ins are alike."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from pipeline.errors import UsageError
from pipeline.runtime.format.processing import Processing

Run = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]
RunCalls = Callable[[Sequence[dict[str, np.ndarray]]], list[Sequence[np.ndarray]]]


@dataclass(frozen=True)
class ExportRequest:
    """The user's options, as `pipeline.compile` names them. `folder` is empty, and temporary."""

    folder: Path
    input_shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    example_inputs: Any = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    opset: int | None = None
    constant_folding: bool = True
    model: Any = None
    model_args: Any = None
    signature: str | None = None
    trust_pickle: bool = False


@dataclass(frozen=True)
class Declared:
    """The preprocessing and labels that a source declares.

    `processor` is its own code for a Pillow image, with which the steps are then compared.
    """

    processing: Processing
    processor: Callable[[Any], np.ndarray] | None = None
    processor_name: str = "its processor"


@dataclass(frozen=True)
class Exported:
    """A source as ONNX: a graph, or a file with any external data beside it.

    `run` gives the outputs of `framework` itself, in the graph's order, for arrays by input name.
    `examples` are the user's, by those names. `caveat` says why `run` may round differently.
    `alternative` exports in another way, should this graph not match `run`.
    `trace` is like `run`, but gives every tensor made on the way, in order. `timing` takes a number
    of threads, and lends a `run` that has no overhead of ours. `device` is where these run.

    For a model that keeps state, those take and give the states as its graph does. `run_calls`
    calls the model itself, from its first state, on each set of inputs in turn.
    """

    model: onnx.ModelProto | Path
    run: Run | None = None
    framework: str = "the framework"
    examples: dict[str, np.ndarray] | None = None
    caveat: str | None = None
    alternative: "Callable[[], Exported] | None" = None
    trace: Run | None = None
    timing: Callable[[int], AbstractContextManager[Run]] | None = None
    device: str | None = None
    declared: Declared | None = None
    run_calls: RunCalls | None = None


class Frontend(Protocol):
    """Turns one family of sources into ONNX. A source that exists on disk arrives as a `Path`."""

    def accepts(self, source: Any) -> bool:
        """Judge by the content, quickly, and without importing a framework."""

    def export(self, source: Any, request: ExportRequest) -> Exported: ...


def refuse_options(request: ExportRequest, kind: str, *names: str) -> None:
    """An option that would be ignored is a misunderstanding."""
    for name in names:
        if getattr(request, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {kind}.\nLeave it out.")
