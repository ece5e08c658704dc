"""Small models with states."""

import functools

import numpy as np
import onnx
from onnx import numpy_helper

import pipeline
from frontends.graph.entries import Entry, State, join_entries

VOCABULARY, WIDTH = 40, 16
_HEADER = '<ir_version: 10, opset_import: ["" : 24]>'


def parsed(text, **weights):
    model = onnx.parser.parse_model(_HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


@functools.cache
def _compiled(make_model, target):
    return pipeline.compile(make_model(), target=target, verify=False)


def saved_build(make_model, target, folder):
    """The path of its artifact. It is built only once, for the tests of Python and of C++."""
    _compiled(make_model, target).save(path := folder / f"{make_model.__name__}.tvmp")
    return path


def decoder_weights():
    rng = np.random.default_rng(0)
    return {
        "table": rng.normal(size=(VOCABULARY, WIDTH)).astype("f"),
        "mix": (rng.normal(size=(WIDTH, WIDTH)) / 4).astype("f"),
    }


def tiny_decoder():
    """Entry points `decode`, `step` and `encode`, with a cache, a memory and tied embeddings."""
    weights = decoder_weights()
    decoder = parsed(
        """g (int64[batch, tokens] input_ids, int64[batch] position,
              float[batch, capacity, 16] cache, float[batch, source, 16] memory)
           => (float[batch, 40] logits, float[batch, capacity, 16] present)
           <int64[1] one = {1}> {
            x = Gather(table, input_ids)
            new = MatMul(x, mix)
            present = TensorScatter <axis = 1> (cache, new, position)
            seen = ReduceSum <keepdims = 0> (present, one)
            heard = ReduceMean <keepdims = 0> (memory, one)
            both = Add(seen, heard)
            hidden = Tanh(both)
            head = Transpose(table)
            logits = MatMul(hidden, head) }""",
        **weights,
    )
    encoder = parsed(
        """g (int64[batch, source] input_ids) => (float[batch, source, 16] y) {
            x = Gather(table, input_ids)
            y = MatMul(x, mix) }""",
        **weights,
    )
    states = State("cache", "cache", "present"), State("memory", "memory")
    return join_entries(
        [
            Entry("decode", decoder, states),
            Entry("step", decoder, states, pinned={"tokens": 1}),
            Entry("encode", encoder, [State("memory", output="y")]),
        ]
    )


def decoder_logits(source, tokens):
    """What `tiny_decoder` gives once it has been given these, for each row."""
    weights = decoder_weights()
    mixed = weights["table"] @ weights["mix"]
    return np.tanh(mixed[tokens].sum(1) + mixed[source].mean(1)) @ weights["table"].T


def swapping_model():
    """Its states trade places, and it gives one's old value, so no write may come early."""
    model = parsed("""
        g (float[batch, 3] x, float[batch, 3] a, float[batch, 3] b)
          => (float[batch, 3] y, float[batch, 3] old, float[batch, 3] a2, float[batch, 3] b2) {
            a2 = Add(b, x)
            b2 = Identity(a)
            y = Sub(a, b)
            old = Identity(b) }""")
    states = State("a", "a", "a2", np.float32([1, 2, 3])), State("b", "b", "b2")
    return join_entries([Entry("main", model, states)])
