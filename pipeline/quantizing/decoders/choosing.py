"""Choose each layer's bits: as few as were asked for, and more where the error calls for them."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from frontends.graph.storage import StoredModel
from pipeline.data.onnx_metadata import read_processing
from pipeline.errors import UsageError
from pipeline.progress import Progress
from pipeline.quantizing.accuracy import Measurement
from pipeline.quantizing.decoders.float_run import run_floats
from pipeline.quantizing.decoders.half_cache import with_half_cache
from pipeline.quantizing.decoders.samples import measuring_script
from pipeline.quantizing.decoders.smoothing import SmoothingWriter, smoothing_factors
from pipeline.quantizing.graphs.constants import Constants
from pipeline.quantizing.graphs.layers import Layer, find_layers
from pipeline.quantizing.graphs.packed_weights import Packer, can_pack
from pipeline.quantizing.graphs.writing import GraphWriter, WeightFile, standing_alone
from pipeline.quantizing.request import Request
from pipeline.quantizing.search import Rung, Search
from pipeline.runtime.format.verdict import Divergence
from pipeline.verification.generation.divergence import Yardstick, distances
from pipeline.verification.generation.playing import GraphPlayer

Part = tuple[Layer, ...]

_BITS = {"int4": 4, "int8": 8}
# Bits for each weight, and the share of a 4-bit layer's noise. Rounded activations add to int8's.
_RUNGS = (("int4", 4.5, 1.0), ("int8", 8.25, 0.02), ("float", 32.0, 0.0))
# The build rounds its activations otherwise than onnxruntime, which tries the choices. That
# moves a large error little, and a small one, which is mostly such rounding, by a share of itself.
_MARGIN, _ROUNDING_SHARE, _ROUNDING_ERROR = 1.03, 0.25, 0.06
# Under a tighter bound, the rounding of a float16 cache would count.
_HALF_CACHE_ERROR = 0.02
_MOST_PARTS = 20


def quantize_decoder(
    graph: StoredModel,
    request: Request,
    folder: Path,
    progress: Progress,
) -> tuple[StoredModel, Yardstick]:
    """`auto` starts from 4 bits, as int4 does."""
    bound, kept = request.max_error, request.kept
    generation = read_processing(graph.model).generation
    assert generation
    layers = [*filter(can_pack, find_layers(graph.model.graph, Constants(graph)))]
    if not layers:
        raise UsageError("the model has no float weights to quantize.\nLeave out --precision.")
    script, text = measuring_script(graph, request.calibration, request.seed)
    progress("running the float model")
    floats = run_floats(graph, layers, script, generation)
    # Tied weights are rounded once, for the matmul, to which the error matters more.
    squares = {
        each.weights_key: floats.squares.get(each.source)
        for each in layers
        if each.kind == "matmul"
    }
    factors = smoothing_factors(graph.model.graph, layers, floats.squares)
    parts = _parts([layer for layer in layers if layer.name not in kept])
    rungs = _RUNGS[request.precision == "int8" :]

    with WeightFile(graph.folder) as file:
        packer = Packer(file, importance=lambda layer: squares.get(layer.weights_key))

        def written(choice: Mapping[Part, str]) -> StoredModel:
            smoothing = SmoothingWriter(write := GraphWriter(graph.model), packer, factors)
            replacements = {
                layer.result: functools.partial(smoothing.layer, layer, _BITS[kind])
                for part, kind in choice.items()
                for layer in part
                if kind in _BITS
            }
            model = write.rewritten(replacements)
            return graph.with_graph(with_half_cache(model) if bound >= _HALF_CACHE_ERROR else model)

        @functools.cache
        def figures(*choice: tuple[Part, str]) -> dict[str, float]:
            logits = GraphPlayer(written(dict(choice))).play(floats.script)
            return distances(floats.script.steps(logits), floats.logits)

        def measure(choice: Mapping[Part, str]) -> Measurement:
            error = figures(*choice.items())["error"]
            ceiling = _MARGIN * error + _ROUNDING_SHARE * min(error, _ROUNDING_ERROR)
            return Measurement(error=error, ceiling=ceiling)

        def harm(lowered: Sequence[Part]) -> float:
            return measure(dict.fromkeys(lowered, rungs[0][0])).error

        ladders = {
            part: [
                Rung(kind, bits * _size(part), noise / rungs[0][2]) for kind, bits, noise in rungs
            ]
            for part in parts
        }
        progress("quantizing the weights")
        choice, _ = Search(ladders, harm, measure, progress).within(bound)
        found, quantized = figures(*choice.items()), standing_alone(written(choice), folder)
    weights = Counter({"float": _size([layer for layer in layers if layer.name in kept])})
    for part, kind in choice.items():
        weights[kind] += _size(part)
    divergence = Divergence(
        precision=request.precision,
        max_error=bound,
        tokens=floats.logits[..., 0].size,
        text=text,
        engine="onnxruntime",
        weights={kind: weights[kind] for kind, *_ in _RUNGS if weights[kind]},
        **found,
    )
    return quantized, Yardstick(floats.script, floats.logits, divergence)


def _size(layers: Sequence[Layer]) -> int:
    return sum({layer.weights_key: layer.size for layer in layers}.values())


def _parts(layers: Sequence[Layer]) -> list[Part]:
    """Each costs a run to rank. Layers of one role go together, cut by depth if there is room."""
    roles: dict[object, object] = {}
    by_role: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        role = roles.setdefault(layer.weights_key, (re.sub(r"\d+", "", layer.name), layer.shape))
        by_role[role].append(layer)
    repeated = [each for each in by_role.values() if len({x.weights_key for x in each}) > 1]
    cuts = max(1, (_MOST_PARTS - len(by_role) + len(repeated)) // max(len(repeated), 1))
    parts = []
    for members in by_role.values():
        keys = [*dict.fromkeys(layer.weights_key for layer in members)]
        for run in np.array_split(np.arange(len(keys)), min(cuts, len(keys))):
            parts.append(tuple(each for each in members if keys.index(each.weights_key) in run))
    return parts
