"""Let a framework's model with bfloat16 ends take and give float32, as its widened graph does."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from frontends.normalize.bfloat16 import BFLOAT16, is_bfloat16, uses_bfloat16
from frontends.protocol import Exported, Run


def as_float32(array: np.ndarray) -> np.ndarray:
    """Widens a bfloat16 array to float32, and leaves any other as it is."""
    return array.astype(np.float32) if array.dtype == BFLOAT16 else array


def with_float32_ends(exported: Exported, model: onnx.ModelProto) -> Exported:
    if not uses_bfloat16(model):
        return exported
    narrow = {value.name for value in model.graph.input if is_bfloat16(value)}

    def narrowed(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: x.astype(BFLOAT16) if name in narrow else x for name, x in feeds.items()}

    def widened(run: Run) -> Run:
        return lambda feeds: [as_float32(np.asarray(output)) for output in run(narrowed(feeds))]

    def run_calls(calls: Sequence[dict[str, np.ndarray]]) -> list[Sequence[np.ndarray]]:
        assert exported.run_calls
        return [[*map(as_float32, each)] for each in exported.run_calls([*map(narrowed, calls)])]

    @contextlib.contextmanager
    def timing(threads: int) -> Iterator[Run]:
        assert exported.timing
        with exported.timing(threads) as run:
            yield widened(run)

    return dataclasses.replace(
        exported,
        run=exported.run and widened(exported.run),
        trace=exported.trace and widened(exported.trace),
        timing=exported.timing and timing,
        run_calls=exported.run_calls and run_calls,
    )
