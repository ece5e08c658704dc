import collections
import copy

import numpy as np
import pytest

import pipeline
from tests.support.models import assert_close, run_onnxruntime

torch = pytest.importorskip("torch")
onnxscript = pytest.importorskip("onnxscript")
from tests.support.networks.pytorch import Classifier, both_exporters, module_of, traced  # noqa: E402

A, B = torch.arange(6.0).reshape(2, 3), torch.ones(2, 3)


def signature(values):
    return {
        v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values
    }


@both_exporters
def test_structured_inputs_and_outputs(opset):
    Pair = collections.namedtuple("Pair", ["low", "high"])

    def forward(self, x, extra, *, scale=1, mask=None, unused=None):
        y = x * scale + extra["offsets"][0]
        return {"pair": Pair(y * mask, y), "rest": [x, None, y], "count": 3}

    examples = (A, {"offsets": [B]}, {"scale": 2, "mask": A > 2, "unused": B})
    exported = pipeline.export(module_of(forward), example_inputs=examples, opset=opset)
    a, b = A.numpy() - 4, B.numpy() * 3
    outputs = run_onnxruntime(exported, {"x": a, "extra.offsets_0": b, "mask": a < 0, "unused": b})
    y = 2 * a + b
    assert_close(outputs, {"pair.low": y * (a < 0), "pair.high": y, "rest_0": a, "rest_2": y})


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"example_inputs": {"y": B, "x": A}}, ["x", "y"]),
        ({"example_inputs": (A.double().numpy(), B), "input_names": ["p", "q"]}, ["p", "q"]),
        ({"example_inputs": (A, B), "input_shapes": {"p": (2, 3), "q": (2, 3)}}, ["p", "q"]),
        ({"input_shapes": {"y": (2, 3), "x": (2, 3)}}, ["x", "y"]),
        ({"input_shapes": {"q": (2, 3), "p": (2, 3)}, "input_names": ["p", "q"]}, ["p", "q"]),
    ],
)
def test_names_bind_to_the_right_arguments(options, inputs):
    module = module_of(lambda self, x, y: (x - y, x))
    exported = pipeline.export(module, output_names=["less", "same"], opset=17, **options)
    outputs = run_onnxruntime(exported, dict(zip(inputs, (A.numpy(), B.numpy()), strict=True)))
    assert_close(outputs, {"less": (A - B).numpy(), "same": A.numpy()})


@both_exporters
def test_dynamic_axes_stay_dynamic_though_the_example_has_one_item(opset):
    module = module_of(lambda self, x: x.reshape(x.shape[0], x.shape[1], 3, 2).sum(-1))
    exported = pipeline.export(
        module,
        example_inputs=torch.rand(1, 4, 6),
        input_shapes={"x": ("batch", "time", 6)},
        opset=opset,
    )
    assert signature(exported.graph.input) == {"x": ["batch", "time", 6]}
    assert run_onnxruntime(exported, {"x": np.ones((5, 7, 6), "f")})["output"].shape == (5, 7, 3)


def test_a_shape_may_mean_indices_and_recurrent_layers_stay_loops():
    layers = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.GRU(4, 4, batch_first=True))
    exported = pipeline.export(layers, input_shapes={"words": ("batch", "time")})
    assert "GRU" in {node.op_type for node in exported.graph.node}
    words = torch.tensor([[1, 8, 3]])
    outputs = run_onnxruntime(exported, {"words": words.numpy()})
    np.testing.assert_allclose(outputs["output_0"], layers(words)[0].detach(), atol=1e-6)


@both_exporters
def test_the_module_is_exported_for_inference_and_left_as_it_was(opset):
    def forward(self, x):
        self.calls += 1
        self.last = x
        return self.net(x)

    module = module_of(forward, net=Classifier(), last=None)
    module.register_buffer("calls", torch.zeros(()))
    module.net.head.eval()
    x = torch.randn(2, 3, 8, 8)
    before, generator = copy.deepcopy(module), torch.get_rng_state()
    exported = pipeline.export(module, example_inputs=x, opset=opset)
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert module.last is None
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(
        run_onnxruntime(exported, {"x": x.numpy()}), {"output": before.eval()(x).detach().numpy()}
    )


def test_each_exporter_stands_in_for_the_other():
    # The tracer has no translation for this, and torch.export cannot decide the assertion.
    def checked(self, x):
        assert x.abs().max() < 100
        return x + 1

    for forward, opset in ((lambda self, x: torch.diff(x), 17), (checked, 18)):
        exported = pipeline.export(module_of(forward), example_inputs=A, opset=opset)
        assert exported.opset_import[0].version == opset
        assert_close(
            run_onnxruntime(exported, {"x": A.numpy()}), {"output": forward(None, A).numpy()}
        )


def test_an_export_that_differs_is_replaced_by_the_other_exporter_s():
    module = module_of(lambda self, x: x + 1 if torch.jit.is_tracing() else x * 2)
    exported = pipeline.export(module, example_inputs=A, opset=17)
    assert_close(run_onnxruntime(exported, {"x": A.numpy()}), {"output": 2 * A.numpy()})


def test_a_mismatch_is_blamed_on_the_export():
    def forward(self, x):
        return x + 1 if torch.onnx.is_in_onnx_export() else x * 2

    with pytest.raises(pipeline.VerificationError, match="export is at fault") as caught:
        pipeline.compile(module_of(forward), target="cpu", input_shapes={"x": ("batch", 3)})
    assert caught.value.verification.reference.startswith("PyTorch")


@both_exporters
def test_an_untraceable_model_is_refused_with_its_line(opset):
    def forward(self, x):
        if x.sum() > 0:
            return x + 1
        return x - 1

    with pytest.raises(
        pipeline.UnsupportedModelError,
        match=r"cannot be traced.*\n.*`if x.sum\(\) > 0:`\n.*torch.cond",
    ):
        pipeline.export(module_of(forward), example_inputs=A, opset=opset, verify=False)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({}, pipeline.UsageError, r'what shape input "x" has.\n.*--input-shapes.*x:1x3'),
        ({"input_shapes": {"x": (1, 4, 8, 8)}}, pipeline.ModelError, r"does not run on.*3 channels"),
        ({"input_shapes": {"x": (1, 3, 8, 8), "z": (1,)}}, pipeline.UsageError, 'no input "z"'),
        ({"input_shapes": {"x": (1, 3, 8, 8)}, "output_names": ["a", "b"]}, pipeline.UsageError, 'outputs are "output"'),
    ],
)  # fmt: skip
def test_shapes_and_names_that_are_missing_or_wrong(options, error, complaint):
    with pytest.raises(error, match=complaint):
        pipeline.export(Classifier(), **options)


@torch.library.custom_op("tvmp_test::mix", mutates_args=())
def mix(x: torch.Tensor, y: torch.Tensor, alpha: float = 2.0) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * alpha + y.numpy())


mix.register_fake(lambda x, y, alpha=2.0: torch.empty_like(x))


@onnxscript.script(default_opset=onnxscript.opset18)
def mix_in_onnx(x, y, alpha: float):
    return x * alpha + y


@pytest.mark.parametrize("route", ["captured", "traced", "program", "TorchScript"])
def test_a_library_operator_becomes_a_custom_node(route):
    module = module_of(lambda self, x: mix(mix(x, x.sin(), alpha=3), x) + 1)
    source = {
        "program": lambda: torch.export.export(module, (A,)),
        "TorchScript": lambda: traced(module, A),
    }.get(route, lambda: module)()
    compiled = pipeline.compile(
        source, target="cpu", example_inputs=A, opset=17 if route == "traced" else None,
        custom_ops={"tvmp_test::mix": mix_in_onnx},
    )  # fmt: skip
    assert compiled.verification.export.passed
    assert_close(compiled.run({"x": B.numpy()}), {"output": module(B).numpy()})
