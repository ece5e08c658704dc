"""What an export would change without a word: state, and code that asks for a size of 1."""

import numpy as np
import pytest

import pipeline
from frontends.graph.entries import read_entries
from frontends.graph.storage import store_model
from pipeline.data.onnx_signature import tensor_spec
from pipeline.verification.entries import ReferenceCalls

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tf2onnx")
keras = tf.keras


def test_a_stateful_layer_follows_the_original_and_can_be_reset():
    layer = keras.layers.GRU(4, stateful=True, name="memory")
    original = keras.Sequential([keras.Input(batch_shape=(1, 3, 2)), layer])
    model = pipeline.compile(original, target="cpu")
    assert not np.any(layer.states[0])
    assert model.verification.passed
    assert model.verification.export.inputs.endswith("4 calls in a row")
    inputs = np.random.default_rng(0).normal(size=(3, 1, 3, 2)).astype("f")
    expected = [original(x) for x in inputs]
    np.testing.assert_allclose([model(x) for x in inputs], expected, atol=1e-5)
    model.reset()
    np.testing.assert_allclose(model(inputs[0]), expected[0], atol=1e-5)


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_assigned_variable_becomes_a_state_and_keeps_its_value(is_saved, tmp_path):
    module = tf.Module()
    module.gain, module.total = tf.Variable(2.0, name="gain"), tf.Variable(5.0, name="total")

    def source(x):
        before = module.gain * module.total
        return before * x + module.total.assign_add(tf.reduce_sum(x))

    if is_saved:
        signature = tf.function(source, [tf.TensorSpec((3,), name="x")])
        tf.saved_model.save(module, str(tmp_path), signature)
    exported = pipeline.export(
        tmp_path if is_saved else tf.function(source), input_shapes={"x": (3,)}
    )
    assert module.total.numpy() == 5
    calls, x = ReferenceCalls(store_model(exported, tmp_path / "stored"), {}), np.float32([1, 2, 3])
    for _ in range(2):
        np.testing.assert_allclose(*calls.run({"x": x}).values(), source(x))


def test_the_seed_of_unused_dropout_is_no_state():
    original = keras.Sequential([keras.Input((3, 2)), keras.layers.SimpleRNN(4, dropout=0.2)])
    seed = original.layers[0].cell.seed_generator.state
    before = seed.numpy()
    exported = pipeline.export(original)
    assert len(exported.graph.input) == 1 and not read_entries(exported)
    assert not any("Random" in node.op_type for node in exported.graph.node)
    np.testing.assert_array_equal(seed, before)


def test_a_state_may_be_gathered_from_and_may_matter_only_through_another(tmp_path):
    ring, count = tf.Variable(tf.zeros((3, 2))), tf.Variable(0)

    def source(x):
        before = tf.gather(ring, [0, 2])
        ring.scatter_nd_update([[count.assign_add(1) % 3]], [x])
        return before + x

    exported = pipeline.export(tf.function(source), input_shapes={"x": (2,)})
    calls = ReferenceCalls(store_model(exported, tmp_path), {})
    for x in np.arange(10, dtype="f").reshape(5, 2):
        np.testing.assert_array_equal(*calls.run({"x": x}).values(), source(x))


def test_an_assignment_in_a_branch_is_refused():
    total = tf.Variable(0.0, name="total")

    def source(x):
        return tf.cond(x[0] > 0, lambda: x + total.assign_add(1.0), lambda: x)

    with pytest.raises(pipeline.UnsupportedModelError, match='in "total", and uses it in a branch'):
        pipeline.export(tf.function(source), input_shapes={"x": (3,)})


def test_a_branch_for_a_size_of_one_becomes_a_guard():
    def function(x):
        return x * 2 if x.shape[0] == 1 else x * 3

    exported = pipeline.export(tf.function(function), input_shapes={"x": ("batch", "steps")})
    assert str(tensor_spec(exported.graph.input[0])).endswith("steps] where batch != 1")
