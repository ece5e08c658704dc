"""Run the float model once: for its logits, and for how large each layer's inputs are."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frontends.graph.storage import StoredModel
from pipeline.quantizing.graphs.layers import Layer
from pipeline.runtime.format.generation import Generation
from pipeline.verification.generation.playing import GraphPlayer
from pipeline.verification.generation.scripts import Script

_SQUARES = "squares of "


@dataclass(frozen=True)
class FloatRun:
    """`logits` are those of the script's steps.

    `squares` has each channel's sum of squares, by the name of a layer's input. They come from the
    calls before the steps, so the error is measured on other tokens than they were.
    """

    script: Script
    logits: np.ndarray
    squares: Mapping[str, np.ndarray]


def run_floats(
    graph: StoredModel, layers: Sequence[Layer], script: Script, generation: Generation
) -> FloatRun:
    """After an encoder, the tokens are the model's own answer, since no other text fits."""
    sources = {layer.source: layer.shape[1] for layer in layers if layer.kind == "matmul"}
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
    is_fitting = True

    def watch(model: onnx.ModelProto) -> None:
        computed = {name for node in model.graph.node for name in node.output}
        for name in sorted(computed & sources.keys()):
            _add_squares(model.graph, name, sources[name])

    def see(outputs: Mapping[str, np.ndarray]) -> None:
        for name in sources if is_fitting else ():
            squares[name] = squares[name] + outputs.get(_SQUARES + name, 0)

    player = GraphPlayer(graph, watch, see)
    decode, tokens, logits = player.started(script), script.tokens.copy(), []
    is_answer = bool(script.source)
    for call in script.calls:
        is_fitting = call.count > 1
        if is_answer:
            for at in range(call.positions[0], call.end):
                found = decode(
                    dataclasses.replace(call, positions=(at,) * len(tokens), count=1).feeds(tokens)
                )
                chosen = found.copy()
                chosen[:, [*generation.end_tokens, *generation.suppressed]] = -np.inf
                tokens[:, at + 1 : at + 2] = chosen.argmax(axis=1, keepdims=True)
        else:
            found = decode(call.feeds(tokens))
        logits.append(found)
    return FloatRun(dataclasses.replace(script, tokens=tokens), script.steps(logits), dict(squares))


def _add_squares(graph: onnx.GraphProto, name: str, channels: int) -> None:
    result = _SQUARES + name
    shape, axes, wide, rows = (f"{result}/{part}" for part in ("shape", "axes", "wide", "rows"))
    graph.initializer.append(numpy_helper.from_array(np.array([-1, channels]), shape))
    graph.initializer.append(numpy_helper.from_array(np.array([0]), axes))
    graph.node.extend(
        [
            helper.make_node("Cast", [name], [wide], to=onnx.TensorProto.FLOAT),
            helper.make_node("Reshape", [wide, shape], [rows]),
            helper.make_node("ReduceSumSquare", [rows, axes], [result], keepdims=0),
        ]
    )
    graph.output.add(name=result)
