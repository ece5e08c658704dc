import numpy as np
import pytest

import pipeline
from tests.support import oracle
from tests.support.kernels import operators_by_kernel
from tests.support.models import assert_close, run_onnxruntime, shared_file

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tf2onnx")
keras, layers = tf.keras, tf.keras.layers

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 8, 8, 3), "f")


def assert_no_transposes(compiled):
    """No kernel is there only to move a tensor to another layout."""
    kernels = operators_by_kernel(compiled).values()
    assert any("Conv" in operators for operators in kernels)
    assert [
        each for each in kernels if "Transpose" in each and each <= {"Transpose", "Reshape"}
    ] == []


@pytest.fixture(scope="module")
def sequential():
    keras.utils.set_random_seed(0)
    stack = [
        layers.Conv2D(8, 3, padding="same", activation="gelu"),
        layers.Dropout(0.5),
        layers.Conv2D(4, 3, strides=2, name="features"),
    ]
    return keras.Sequential([keras.Input((8, 8, 3), name="image"), *stack])


def saved(model, path):
    model.save(path)
    return path


def as_saved_model(model, path):
    model.export(path, verbose=False)
    return path


def as_tflite(model, path):
    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    return path


FORMATS = {
    "live": lambda model, folder: model,
    "function": lambda model, folder: tf.function(model, [tf.TensorSpec((None, 8, 8, 3), name="image")]),
    "keras": lambda model, folder: saved(model, folder / "m.keras").rename(folder / "told by content"),
    "h5": lambda model, folder: saved(model, folder / "m.h5"),
    "SavedModel": lambda model, folder: as_saved_model(model, folder / "m"),
    "tflite": lambda model, folder: as_tflite(model, folder / "m.tflite"),
}  # fmt: skip


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_matches_tensorflow(sequential, tmp_path, kind):
    """Every format gives ONNX, so one target is enough here."""
    source = FORMATS[kind](sequential, tmp_path)
    compiled = oracle.assert_compiles_to(
        "cpu", source, {"image": X}, {"y": sequential(X)}, output_names="y"
    )
    assert compiled.verification.export.passed
    assert compiled.inputs[0].shape == ("batch", 8, 8, 3)
    assert_no_transposes(compiled)


@pytest.fixture(scope="module")
def frozen():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (1, 12, 12, 2), "input")
        hidden = tf.nn.conv2d(x, RNG.standard_normal((3, 3, 2, 3), "f"), 1, "SAME") + np.ones(
            3, "f"
        )
        hidden = tf.nn.relu(hidden, "hidden")
        y = tf.nn.conv2d(hidden, RNG.standard_normal((3, 3, 3, 1), "f"), 1, "SAME", name="output")
    array = RNG.standard_normal((1, 12, 12, 2), "f")
    with tf.compat.v1.Session(graph=graph) as session:
        return graph.as_graph_def(), array, *session.run([hidden, y], {x: array})


@pytest.mark.parametrize("is_file", [False, True], ids=["GraphDef", "pb"])
def test_a_frozen_graph_s_inputs_and_outputs_are_found(
    assert_compiles_to, frozen, tmp_path, is_file
):
    definition, x, _, y = frozen
    (path := tmp_path / "frozen.pb").write_bytes(definition.SerializeToString())
    assert_no_transposes(
        assert_compiles_to(path if is_file else definition, {"input": x}, {"output": y})
    )


@pytest.mark.parametrize("port", ["", ":0"])
def test_a_frozen_graph_is_cut_at_the_names_given(frozen, port):
    definition, x, hidden, y = frozen
    first = pipeline.export(
        definition, output_names=f"hidden{port}", input_shapes={"input:0": ("n", 12, 12, 2)}
    )
    assert_close(
        run_onnxruntime(first, {"input": x.repeat(2, 0)}), {f"hidden{port}": hidden.repeat(2, 0)}
    )
    second = pipeline.export(definition, input_names=f"hidden{port}")
    assert_close(run_onnxruntime(second, {f"hidden{port}": hidden}), {"output": y})
    with pytest.raises(pipeline.UsageError, match='Did you mean "output"'):
        pipeline.export(definition, output_names=f"outptu{port}")


def test_a_frozen_graph_from_another_project():
    compiled = pipeline.compile(shared_file("samples/frozen_graph.pb"), target="cpu")
    assert compiled.verification.passed and compiled.verification.export.passed
    assert compiled.inputs[0].shape == (1, 12, 12, 2)


def test_graphs_that_lack_a_shape_or_their_weights():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, None, "x")
        tf.negative(x, "plain")
        tf.multiply(x, tf.compat.v1.get_variable("w", ()), "weighted")
    with pytest.raises(pipeline.UsageError, match=r'what shape input "x" has.\n.*--input-shapes'):
        pipeline.export(graph.as_graph_def(), output_names="plain")
    with pytest.raises(pipeline.ModelError, match=r'not frozen.*"w"'):
        pipeline.export(graph.as_graph_def())


def test_a_saved_model_s_signature_is_chosen(tmp_path):
    module, spec = tf.Module(), tf.TensorSpec((2,))
    module.gain = tf.Variable(3.0)
    signatures = {
        "scale": tf.function(lambda x: {"y": x * module.gain}).get_concrete_function(spec),
        "subtract": tf.function(lambda b, a: {"z": a - b}).get_concrete_function(spec, spec),
    }
    tf.saved_model.save(module, tmp_path, signatures)
    a, b = np.array([1, 2], "f"), np.array([5, 7], "f")
    assert_close(
        run_onnxruntime(pipeline.export(tmp_path, signature="scale"), {"x": a}), {"y": 3 * a}
    )
    exported = pipeline.export(tmp_path / "saved_model.pb", signature="subtract")
    assert_close(run_onnxruntime(exported, {"a": a, "b": b}), {"z": a - b})
    with pytest.raises(pipeline.UsageError, match=r'"scale", "subtract".\n.*--signature'):
        pipeline.export(tmp_path)


def test_keras_models_with_named_inputs_or_none():
    a, b = keras.Input((3,)), keras.Input((3,))
    functional = keras.Model({"b": b, "a": a}, {"less": a - b, "more": a + b})
    exported, feeds = pipeline.export(functional, output_names="less"), {"a": X[0, 0], "b": X[0, 1]}
    assert_close(run_onnxruntime(exported, feeds), {"less": X[0, 0] - X[0, 1]})

    class Doubler(keras.Model):
        def call(self, x, training=None):
            return x * (3 if training else 2)

    exported = pipeline.export(Doubler(), input_shapes={"x": ("n", 3)})
    assert_close(run_onnxruntime(exported, {"x": X[0, 0]}), {"output": 2 * X[0, 0]})
    with pytest.raises(pipeline.UsageError, match="--input-shapes"):
        pipeline.export(Doubler())


def test_a_lambda_layer_needs_trust(tmp_path):
    path = saved(
        keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: -x)]), tmp_path / "m.keras"
    )
    with pytest.raises(pipeline.ModelError, match="--trust-pickle"):
        pipeline.export(path)
    assert [node.op_type for node in pipeline.export(path, trust_pickle=True).graph.node] == ["Neg"]


@pytest.mark.parametrize("activation", ["gelu", "celu", "softsign", "hard_sigmoid", "hard_swish"])
def test_no_transpose_is_left_between_convolutions(activation):
    convolutions = [layers.Conv2D(4, 3, activation=activation), layers.Conv2D(4, 3)]
    exported = pipeline.export(keras.Sequential([keras.Input((8, 8, 3)), *convolutions]))
    assert [node.op_type for node in exported.graph.node].count("Transpose") == 2


def convolved(x):
    return layers.Conv2D(4, 3, padding="same")(x)


def gated(x):
    gate = layers.Dense(4, activation="sigmoid")(layers.GlobalAveragePooling2D()(x))
    return convolved(x * layers.Reshape((1, 1, 4))(gate))


TAILS = {
    "flatten": lambda x: layers.Dense(5)(layers.Flatten()(layers.MaxPool2D()(x))),
    "upsampling": lambda x: convolved(layers.UpSampling2D((2, 3))(x)),
    "gate": gated,
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("tail", TAILS)
def test_no_transpose_becomes_a_kernel_around_other_layers(tail, opset):
    keras.utils.set_random_seed(0)
    image, x = keras.Input((8, 6, 3), name="image"), X[:, :, :6]
    model = keras.Model(image, TAILS[tail](convolved(image)))
    compiled = pipeline.compile(model, target="cpu", opset=opset, output_names="y")
    assert_close(compiled.run({"image": x}), {"y": np.asarray(model(x))})
    assert_no_transposes(compiled)


def test_a_vector_along_the_width_is_not_taken_for_a_bias():
    weights, ramp = RNG.standard_normal((1, 1, 3, 8), "f"), np.arange(8, dtype="f")[:, None]
    function = tf.function(lambda x: tf.nn.relu(tf.nn.conv2d(x, weights, 1, "SAME") + ramp))
    exported = pipeline.export(function, example_inputs=X)
    assert_close(run_onnxruntime(exported, {"x": X}), {"output": function(X).numpy()})


def test_an_operator_that_tf2onnx_does_not_know(assert_compiles_to):
    onnxscript = pytest.importorskip("onnxscript")
    op = onnxscript.opset18

    @onnxscript.script()
    def xlogy(x, y):
        return op.Where(x == 0.0, x, x * op.Log(y))

    function = tf.function(lambda x: tf.math.xlogy(x, x * x + 1))
    with pytest.raises(pipeline.UnsupportedModelError, match=r"def Xlogy\(x0, x1\)"):
        pipeline.compile(function, target="cpu", example_inputs=X)
    assert_compiles_to(
        function, {"x": X}, {"output": function(X)}, example_inputs=X, custom_ops={"Xlogy": xlogy}
    )


@pytest.fixture(scope="module")
def mobilenet():
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(
        (32, 32, 3), 0.35, weights=None, classes=10, classifier_activation=None
    )
    # Untrained, its outputs are about 1e-11. One batch's statistics bring each layer to scale.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    x = np.random.default_rng(0).uniform(-1, 1, (64, 32, 32, 3)).astype("f")
    model(x, training=True)
    return pipeline.export(model, input_shapes={"image": (2, 32, 32, 3)}), x[:2], model(x[:2])


def test_keras_mobilenet_v2(assert_compiles_to, mobilenet):
    exported, x, logits = mobilenet
    assert np.abs(logits).max() > 0.1
    assert_no_transposes(
        assert_compiles_to(exported, {"image": x}, {"predictions": logits}, fraction=1e-4)
    )


def test_a_dynamic_range_tflite_model_keeps_its_bias_in_floats(tmp_path):
    model = keras.Sequential([keras.Input((64,), batch_size=1), dense := layers.Dense(32)])
    dense.bias.assign(bias := np.geomspace(1e-3, 100, 32, dtype="f"))
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    (path := tmp_path / "m.tflite").write_bytes(converter.convert())
    exported = pipeline.export(path, verify=False, simplify=False)
    assert "DynamicQuantizeLinear" in {node.op_type for node in exported.graph.node}
    (y,) = run_onnxruntime(
        exported, {exported.graph.input[0].name: np.zeros((1, 64), "f")}
    ).values()
    np.testing.assert_allclose(y[0], bias, rtol=1e-6)
