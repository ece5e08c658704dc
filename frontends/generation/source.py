"""What a frontend gives for generation: a decoder, its encoder, and a way to run the original."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from frontends.graph.storage import StoredModel
from pipeline.runtime.format.processing import Processing

# The logits [places, vocabulary] after these places of one row of tokens.
Scorer = Callable[[np.ndarray, Sequence[int]], np.ndarray]


@dataclass(frozen=True)
class Encoder:
    """Its weights are in the decoder's folder. `shape` is that of one sound or picture."""

    model: onnx.ModelProto
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class DecoderSource:
    """`scorer` takes one row of the encoder's input, by its name, and runs `framework` itself."""

    decoder: StoredModel
    encoder: Encoder | None
    processing: Processing
    framework: str
    scorer: Callable[[Mapping[str, np.ndarray]], Scorer]
