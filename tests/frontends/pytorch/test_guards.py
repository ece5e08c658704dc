"""Python's logic on a dynamic size: an export is right at a size, or its guards refuse that."""

import numpy as np
import pytest

import pipeline
from frontends.pytorch.guards.tidying import tidied
from pipeline.data.onnx_signature import tensor_spec
from pipeline.runtime.format.guards import Guard
from pipeline.runtime.format.signature import allows
from tests.support.models import assert_close, run_onnxruntime

torch = pytest.importorskip("torch")
from tests.support.networks.pytorch import both_exporters, module_of, scripted  # noqa: E402

SHAPES = {"x": ("batch", "steps", 4)}
Dim = torch.export.Dim


def allowed_sizes(exported, module, sizes):
    """Those (batch, steps) that the guards allow. At each, the graph must equal the module."""
    specs = [*map(tensor_spec, exported.graph.input)]
    allowed = [size for size in sizes if allows(specs, dict(zip(specs[0].shape, size)))]  # noqa: B905
    for size in allowed:
        x = 10 * torch.randn(*size, 4, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            expected = {"output": module(x).numpy()}
        assert_close(run_onnxruntime(exported, {"x": x.numpy()}), expected, 1e-4)
    return allowed


def exported_from(module, **options):
    return pipeline.export(module, input_shapes=SHAPES, verify=False, simplify=False, **options)


@both_exporters
def test_branches_on_sizes_become_guards(opset):
    def forward(self, x):
        # Reshaping makes PyTorch assume a batch above 1 before the model asks.
        x = x.transpose(0, 1).reshape(-1, x.shape[0], 4).transpose(0, 1)
        if x.shape[0] == 1:
            x = x.clamp(max=6)
        halved = torch.nn.functional.avg_pool1d(x.transpose(1, 2), 2)
        if halved.shape[2] % 2:
            halved = halved[..., 1:]
        return halved[..., -64:] if x.shape[1] > 128 else halved

    module = module_of(forward)
    sizes = [(1, 32), (2, 4), (2, 6), (3, 33), (2, 128), (2, 132)]
    exported = exported_from(module, opset=opset)
    # Before 2.13, PyTorch's own pooling decides on whether the length is even.
    odd = [(3, 33)] if torch.__version__ >= "2.13" else []
    assert allowed_sizes(exported, module, sizes) == [(2, 4), *odd, (2, 128)]
    origins = {guard.text: guard.origin for guard in tensor_spec(exported.graph.input[0]).guards}
    assert "if x.shape[0] == 1:" in origins["batch != 1"]


@both_exporters
def test_a_size_of_one_is_allowed_where_the_code_does_the_same_for_it(opset):
    def forward(self, x):
        offset = x.new_ones(1, 1, 4)
        if x.shape[0] != offset.shape[0]:
            offset = offset.expand(x.shape[0], -1, -1)
        return x.relu() if x.shape[0] == 1 and x.shape[1] > 100 else x + offset

    module, sizes = module_of(forward), [(1, 1), (1, 100), (1, 101), (2, 101)]
    allowed = allowed_sizes(exported_from(module, opset=opset), module, sizes)
    assert allowed == [(1, 1), (1, 100), (2, 101)]


def test_a_size_of_one_is_allowed_in_bfloat16_too():
    def forward(self, x):
        return self.layer(x if x.shape[0] == 1 else x.contiguous())

    module = module_of(forward, layer=torch.nn.Linear(4, 4).bfloat16())
    assert not tensor_spec(exported_from(module, opset=17).graph.input[0]).guards


def test_choices_of_memory_layout_are_no_guards():
    def forward(self, x):
        return self.layer(x)[:, :40].reshape(x.shape[0], -1)

    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    module, sizes = module_of(forward, layer=layer).eval(), [(1, 1), (1, 50), (3, 1)]
    assert allowed_sizes(exported_from(module), module, sizes) == sizes


def test_the_tracer_follows_sizes_through_a_recurrent_layer():
    def forward(self, x):
        y = self.gru(x)[0]
        assert y.size(2) == 6
        return y[:, -50:] if 2 * y.size(1) > 100 else y

    module = module_of(forward, gru=torch.nn.GRU(4, 3, batch_first=True, bidirectional=True))
    exported = exported_from(module)
    assert "GRU" in {node.op_type for node in exported.graph.node}
    assert allowed_sizes(exported, module, [(1, 1), (3, 50), (3, 51)]) == [(1, 1), (3, 50)]


@pytest.mark.parametrize(
    ("forward", "allowed"),
    [
        (lambda self, x: x / len(x), [(1, 25), (3, 32), (2, 40)]),
        (lambda self, x: torch.cat([c.softmax(1) for c in x.split(8, 1)], 1), [(1, 25), (3, 32)]),
    ],
    ids=["len", "chunks"],
)
def test_what_the_tracer_would_freeze_goes_to_the_other_exporter(forward, allowed):
    module = module_of(forward)
    exported = exported_from(module, opset=17)
    assert allowed_sizes(exported, module, [(1, 25), (3, 32), (2, 40)]) == allowed


def test_an_axis_that_the_code_fixes_is_refused_with_its_line():
    def forward(self, x):
        return sum(x[:, i : i + 8].sum(1) for i in range(0, x.shape[1], 8))

    with pytest.raises(
        pipeline.UnsupportedModelError, match=r'"steps" cannot be dynamic.*\n.*range\(0'
    ):
        exported_from(module_of(forward))


class Recent(torch.nn.Module):
    def forward(self, x):
        return x[:, -128:].sum(1) if x.shape[1] > 128 else x.sum(1)


def test_torchscript_keeps_its_branches_and_the_python_around_it_is_guarded():
    script = scripted(Recent())
    assert allowed_sizes(exported_from(script), script, [(1, 5), (2, 200)]) == [(1, 5), (2, 200)]
    module = module_of(lambda self, x: self.inner(x) * (2 if x.size(0) > 4 else 1), inner=script)
    assert allowed_sizes(exported_from(module), module, [(4, 200), (5, 200)]) == [(4, 200)]
    hidden = module_of(lambda self, x: x * (2 if self.inner(x).size(0) > 4 else 1), inner=script)
    with pytest.raises(pipeline.UnsupportedModelError, match="cannot be dynamic"):
        exported_from(hidden)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_program_keeps_its_ranges_and_guards(is_saved, tmp_path):
    def forward(self, x):
        return x + 1 if x.shape[1] % 3 else x - 1

    module, axes = module_of(forward), {0: Dim("b", max=8), 1: Dim.AUTO}
    source = torch.export.export(module, (torch.ones(2, 7, 4),), dynamic_shapes=(axes,))
    if is_saved:
        torch.export.save(source, source := tmp_path / "m.pt2")
    exported = pipeline.export(source, verify=False)
    sizes = [(1, 1), (8, 5), (9, 5), (2, 6)]
    assert allowed_sizes(exported, module, sizes) == [(1, 1), (8, 5)]


def test_a_program_s_derived_sizes_are_checked():
    half = Dim("half", max=50)
    program = torch.export.export(
        module_of(lambda self, a, b: a[::2] + b["c"][1:]),
        (torch.ones(8), {"c": torch.ones(5)}),
        dynamic_shapes=({0: 2 * half}, {"c": {0: half + 1}}),
    )
    shapes = {"a": ("n",), "b_c": ("m",)}
    specs = [*map(tensor_spec, pipeline.export(program, input_shapes=shapes).graph.input)]
    sizes = [(6, 4), (7, 4), (6, 5), (100, 51), (102, 52)]
    assert [(n, m) for n, m in sizes if allows(specs, {"n": n, "m": m})] == [(6, 4), (100, 51)]


def test_guards_reach_the_artifact_through_an_exported_file(tmp_path):
    pipeline.export(Recent(), input_shapes=SHAPES, opset=17, output=tmp_path / "m.onnx")
    model = pipeline.compile(tmp_path / "m.onnx", target="cpu")
    assert model.verification.status == "passed"
    np.testing.assert_array_equal(model(np.ones((1, 128, 4))), np.full((1, 4), 128))
    with pytest.raises(pipeline.InputError, match=r'"steps" has size 129.*steps <= 128.\n.*> 128'):
        model(np.ones((1, 129, 4)))


def test_guards_on_one_axis_become_its_range():
    conditions = [
        (">=", ("+", ("//", ("-", "n", 3), 2), 1), 1),
        ("and", ("<", 4, "n"), ("==", "n", ("min", 512, "n"))),
        ("<", ("*", 2, "n"), 5000),
        ("!=", ("%", "n", 2), 1),
    ]
    assert [*map(str, tidied(map(Guard, conditions)))] == ["n >= 5", "n <= 512", "n % 2 != 1"]
