import pytest

import pipeline

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The models that the backend has compiled."""
    torch.compiler.reset()
    torch.manual_seed(0)
    models, compile_model = [], pipeline.compile

    def recording(*arguments, **options):
        models.append(compile_model(*arguments, **options))
        return models[-1]

    monkeypatch.setattr(pipeline, "compile", recording, raising=False)
    return models


def compiled(module, **options):
    return torch.compile(module, backend="tvm_pipeline", **options)


def test_a_module_runs_on_our_kernels_and_follows_its_weights(builds):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    fast = compiled(module)
    with torch.inference_mode():
        x = torch.randn(2, 3, 8, 8)
        for each in (x, -x):
            torch.testing.assert_close(fast(each), module(each))
    (model,) = builds
    assert (len(model.inputs), model.verification.status) == (1, "passed")
    assert "rule" in {kernel.origin for kernel in model.kernels}

    module[1].running_mean.data.add_(0.5)  # A write that torch does not count.
    with torch.inference_mode():
        torch.testing.assert_close(fast(x), module(x))
    assert len(builds) == 2


def test_modules_that_share_a_graph_keep_their_own_weights_and_refuse_gradients():
    first, second, x = nn.Linear(40, 4), nn.Linear(40, 4), torch.randn(2, 40)
    fast = compiled(lambda layer, x: layer(x), options={"verify": False})
    for layer in (first, second, first):
        torch.testing.assert_close(fast(layer, x), layer(x))
    with torch.no_grad():
        first.weight[0, 1] = 5
    torch.testing.assert_close(y := fast(first, x), first(x))
    with pytest.raises(pipeline.UsageError, match="for inference"):
        y.sum().backward()


def test_sizes_and_views_pass_through_a_dynamic_graph(builds):
    def function(x):
        return x.sum(0) / x.shape[0], x[1:].T, x.shape[0] * 2

    fast = compiled(function, dynamic=True, options={"verify": False})
    for x in (torch.randn(3, 4), torch.randn(5, 4), torch.randn(3, 4)):
        results = fast(x)
        torch.testing.assert_close(results, function(x))
        assert results[1].data_ptr() == x[1].data_ptr()
    assert len(builds) == 2


def test_a_graph_may_have_no_input():
    fast = compiled(lambda: torch.arange(4.0) * 2, options={"verify": False})
    assert fast().tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("module", [nn.BatchNorm1d(4), nn.ReLU(inplace=True)])
def test_a_graph_that_writes_to_its_inputs_is_refused(module):
    x = torch.ones(3, 4)
    with pytest.raises(pipeline.UnsupportedModelError, match="in place"):
        compiled(lambda x: module(x) + 1)(x)
    assert all(buffer.sum() in (0, 4) for buffer in module.buffers())


def test_a_precision_goes_to_the_build():
    module, x = nn.Linear(32, 32).eval(), torch.randn(32, 32)
    options = {"target": "cuda:sm_80", "device": "emulator", "precision": "fp16"}
    with torch.no_grad():
        error = (compiled(module, options=options)(x) - module(x)).abs().max()
    assert 1e-4 < error < 1e-2
