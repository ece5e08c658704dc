"""A decoder of two layers with grouped heads, the second of which has a sliding window."""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from frontends.graph.entries import Entry, State, entry_model, join_entries
from frontends.graph.onnx_runtime import onnxruntime
from pipeline.data.onnx_metadata import write_processing
from pipeline.runtime.format.generation import Generation
from pipeline.runtime.format.processing import Processing

GENERATION = Generation(vocabulary_size=260, context_length=640)
# For each sample, its prompts' lengths. They end before, on and after the edges of tiles.
_PROMPT_LENGTHS = ((59,), (5, 33, 16))
_NEW_TOKENS = 10
_WINDOWS = (-1, 20)
_CACHE = "float[batch, 2, capacity, 32]"
_START = """
<ir_version: 11, opset_import: ["" : 25]>
decoder (int64[batch, tokens] input_ids, int64[batch] position, {inputs})
  => (float[batch, 260] logits, {outputs})
<int64 zero = {{0}}, int64 one = {{1}}, int64 last = {{-1}}, int64[1] across = {{1}},
 int64[4] four = {{0, 0, 4, 32}}, int64[4] two = {{0, 0, 2, 32}}, int64[3] whole = {{0, 0, 128}}>
{{
    sizes = Shape(input_ids)             count = Gather(sizes, one)
    filled = Add(position, count)        offsets = Range(zero, count, one)
    starts = Unsqueeze(position, across) places = Add(starts, offsets)
    meaning = Gather(words, input_ids)   order = Gather(positions, places)
    x0 = Add(meaning, order)
"""
_LAYER = """
    n{0} = RMSNormalization(x{0}, gain)
    q{0} = MatMul(n{0}, query{0})   qh{0} = Reshape(q{0}, four)
    k{0} = MatMul(n{0}, key{0})     kh{0} = Reshape(k{0}, two)
    v{0} = MatMul(n{0}, value{0})   vh{0} = Reshape(v{0}, two)
    qt{0} = Transpose <perm = [0,2,1,3]> (qh{0})
    kt{0} = Transpose <perm = [0,2,1,3]> (kh{0})
    vt{0} = Transpose <perm = [0,2,1,3]> (vh{0})
    new_keys{0} = TensorScatter <axis = 2> (keys{0}, kt{0}, position)
    new_values{0} = TensorScatter <axis = 2> (values{0}, vt{0}, position)
    a{0} = Attention <is_causal = 1, scale = 0.5, left_window_size = {2}>
        (qt{0}, new_keys{0}, new_values{0}, "", "", "", filled)
    at{0} = Transpose <perm = [0,2,1,3]> (a{0})   af{0} = Reshape(at{0}, whole)
    m{0} = MatMul(af{0}, mix{0})    t{0} = Tanh(m{0})   x{1} = Add(x{0}, t{0})
"""
_END = "final = Gather <axis = 1> (x{0}, last)   logits = MatMul(final, head) }}"
_LAYER_WEIGHTS = {"query": (128, 128), "key": (128, 64), "value": (128, 64), "mix": (128, 128)}
_WEIGHTS = {"words": (260, 128), "positions": (640, 128), "head": (128, 260)}


def tiny_decoder(processing: Processing | None = None) -> onnx.ModelProto:
    layers = range(len(_WINDOWS))
    caches = [f"{kind}{layer}" for layer in layers for kind in ("keys", "values")]
    inputs, outputs = (", ".join(f"{_CACHE} {p}{name}" for name in caches) for p in ("", "new_"))
    body = "".join(_LAYER.format(layer, layer + 1, _WINDOWS[layer]) for layer in layers)
    text = _START.format(inputs=inputs, outputs=outputs) + body + _END.format(len(layers))
    graph, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    shapes = _WEIGHTS | {f"{n}{layer}": s for layer in layers for n, s in _LAYER_WEIGHTS.items()}
    weights = {n: random.standard_normal(s) / math.sqrt(s[0]) for n, s in shapes.items()}
    for name, values in (weights | {"gain": np.ones(128)}).items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f"), name))
    states = [State(name, name, f"new_{name}") for name in caches]
    model = join_entries(
        [Entry("prompt", graph, states), Entry("step", graph, states, pinned={"tokens": 1})]
    )
    write_processing(model, processing or Processing(generation=GENERATION))
    return model


class Reference:
    """onnxruntime, which reads all of a sequence for each token and so needs no cache."""

    def __init__(self) -> None:
        graph = entry_model(tiny_decoder(), "prompt").SerializeToString()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # It warns at each step that it copies the cache.
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        empty = np.zeros((1, 2, len(tokens), 32), np.float32)
        inputs = dict.fromkeys((each.name for each in self._session.get_inputs()), empty)
        given = {"input_ids": np.array([tokens]), "position": np.array([0])}
        return self._session.run(["logits"], inputs | given)[0][0]

    def greedy(self, prompt: Sequence[int], count: int) -> np.ndarray:
        """The logits from which each of that many tokens is chosen."""
        tokens, steps = [*prompt], []
        for _ in range(count):
            steps.append(self.logits(tokens))
            tokens.append(int(steps[-1].argmax()))
        return np.array(steps)

    def run(self, prompts: dict[str, np.ndarray]) -> list[np.ndarray]:
        """A sample's one result: its logits, as [steps, prompts, vocabulary]."""
        return [np.stack([self.greedy(p.tolist(), _NEW_TOKENS) for p in prompts.values()], axis=1)]


def prompts() -> list[dict[str, np.ndarray]]:
    random, size = np.random.default_rng(0), GENERATION.vocabulary_size
    return [
        {f"prompt {row}": random.integers(size, size=each) for row, each in enumerate(lengths)}
        for lengths in _PROMPT_LENGTHS
    ]
