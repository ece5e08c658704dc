import argparse
import inspect
import os
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest

import pipeline
from tests.support import oracle
from tests.support.models import assert_close, run_onnxruntime

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
from tests.support.networks.pytorch import Classifier, ResNet18, scripted  # noqa: E402

NETWORKS = inspect.getfile(Classifier)
X = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
# At this opset the tracer goes first, which is the quicker exporter.
QUICK = {"input_shapes": {"x": X.shape}, "opset": 17}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    network = Classifier(classes=5).requires_grad_(False)
    network(X + 1)  # Gives the batch norm statistics of its own.
    return network.eval()


def captured(network):
    return torch.export.export(network, (X[:2],), dynamic_shapes=({0: torch.export.Dim("n")},))


BUILT = {"model": f"{NETWORKS}:Classifier", "model_args": {"classes": 5}}
FORMATS = {
    "live": (None, {"input_shapes": {"x": ("batch", 3, 8, 8)}}),
    "pt2": (lambda net, path: torch.export.save(captured(net), path.open("wb")), {}),
    "TorchScript": (lambda net, path: scripted(net).save(path), {"example_inputs": X}),
    "safetensors": (lambda net, path: safetensors.save_file(net.state_dict(), path), QUICK | BUILT),
    "whole module": (torch.save, QUICK | {"trust_pickle": True}),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_matches_pytorch(network, tmp_path, kind):
    """Every format gives ONNX, so one target is enough here."""
    save, options = FORMATS[kind]
    source = tmp_path / "told by content" if save else network
    if save:
        save(network, source)
    compiled = oracle.assert_compiles_to("cpu", source, {"x": X}, {"output": network(X)}, **options)
    assert compiled.verification.export.passed
    assert compiled.verification.export.reference.startswith("PyTorch")


def test_a_state_dict_at_batch_8_opset_11_without_folding(assert_compiles_to, network, tmp_path):
    torch.save(network.state_dict(), path := tmp_path / "net.pth")
    options = BUILT | {"input_shapes": {"x": (8, 3, 8, 8)}, "opset": 11, "constant_folding": False}
    assert_compiles_to(path, {"x": X}, {"output": network(X)}, **options)
    exported = pipeline.export(path, simplify=False, **options)
    assert exported.opset_import[0].version == 11
    assert "BatchNormalization" in {node.op_type for node in exported.graph.node}


def test_a_pretrained_resnet_18_at_batch_10(assert_compiles_to):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {type(error).__name__}")
    network = ResNet18().eval().requires_grad_(False)
    network.load_state_dict(safetensors.load_file(path))
    x = torch.randn(10, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert_compiles_to(
        path, {"x": x}, {"output": network(x)}, model=ResNet18, input_shapes={"x": x.shape}
    )


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def save_as_from_a_gpu(weights, path):
    with mock.patch.object(torch.serialization, "location_tag", return_value="cuda:0"):
        torch.save(weights, path)
    assert b"cuda:0" in path.read_bytes()


def zeroed(weights):
    return {key: value * 0 for key, value in weights.items()}


@pytest.mark.parametrize(
    "save",
    [
        lambda w, path: torch.save({"state_dict": prefixed("module.", w), "epoch": 3}, path),
        lambda w, path: torch.save({"ema": zeroed(w), "model": w, "loss": torch.ones(())}, path),
        lambda w, path: torch.save({"state_dict": prefixed("net._orig_mod.", w)}, path),
        lambda w, path: torch.save({"mine": w, "args": argparse.Namespace(lr=1), "best": np.float64(1)}, path),
        save_as_from_a_gpu,
    ],
    ids=["DataParallel", "beside others", "in a trainer", "with objects", "from a GPU"],
)  # fmt: skip
def test_checkpoints_as_people_save_them(network, tmp_path, save):
    save(network.state_dict(), path := tmp_path / "checkpoint.pt")
    factory = {"model": "tests.support.networks.pytorch:Classifier", "model_args": [5]}
    exported = pipeline.export(path, **QUICK, **factory)
    assert_close(run_onnxruntime(exported, {"x": X.numpy()}), {"output": network(X).numpy()})


def test_the_format_from_before_pytorch_1_6(network, tmp_path):
    """It needs trust where PyTorch's own safe loader refuses it."""
    path, options = tmp_path / "old.pth", QUICK | BUILT
    torch.save(network.state_dict(), path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(pipeline.UsageError, match=r"before PyTorch 1.6.*\n.*--trust-pickle"):
            pipeline.export(path, **options)
        options |= {"trust_pickle": True}
    exported = pipeline.export(path, **options)
    assert_close(run_onnxruntime(exported, {"x": X.numpy()}), {"output": network(X).numpy()})


def test_a_state_dict_that_does_not_fit(network, tmp_path):
    weights, path = network.state_dict(), tmp_path / "net.pth"
    torch.save({key.replace("head", "fc"): value for key, value in weights.items()}, path)
    with pytest.raises(
        pipeline.ModelError,
        match=r'Missing keys: "head.weight".*\nUnexpected keys: "fc.weight".*\n.*--model',
    ):
        pipeline.export(path, **QUICK, **BUILT)
    torch.save(weights, path)
    with pytest.raises(
        pipeline.ModelError, match=r'(?s)"head.weight" is \[5, 288\].*\[4, 288\].*--model-args'
    ):
        pipeline.export(path, model=Classifier, **QUICK)
    with pytest.raises(pipeline.UsageError, match=r"no code.\n.*--model file.py:Class"):
        pipeline.export(path, **QUICK)
    with pytest.raises(pipeline.UsageError, match=r'has no "Net".\n.*"Classifier"'):
        pipeline.export(path, model=f"{NETWORKS}:Net", **QUICK)
    torch.save({"student": weights, "teacher": zeroed(weights)}, path)
    with pytest.raises(pipeline.ModelError, match=r'several.*"student", "teacher"'):
        pipeline.export(path, **QUICK, **BUILT)


def test_no_pickle_runs_without_trust(network, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    for content in (network, {"model": network}, MakesFolder()):
        torch.save(content, tmp_path / "m.pt")
        with pytest.raises(pipeline.UsageError, match="--trust-pickle"):
            pipeline.export(tmp_path / "m.pt", **QUICK, **BUILT)
    assert not (tmp_path / "ran").exists()


def test_a_program_keeps_what_it_was_captured_with(network):
    with pytest.raises(pipeline.UsageError, match="was saved as"):
        pipeline.export(captured(network), input_shapes={"x": (1, 3, 9, 9)})
    with pytest.raises(pipeline.ModelError, match=r"training mode.*\n.*eval"):
        pipeline.export(captured(Classifier()))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    model = transformers.BertForSequenceClassification(config).eval().requires_grad_(False)
    model.save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    return model, folder


def test_a_hugging_face_folder(assert_compiles_to, bert):
    model, folder = bert
    inputs = {
        "input_ids": torch.tensor([[3, 9, 27, 0]]),
        "attention_mask": torch.tensor([[1, 1, 1, 0]]),
    }
    shapes = dict.fromkeys(inputs, (1, 4))
    assert_compiles_to(folder, inputs, {"logits": model(**inputs).logits}, input_shapes=shapes)


def test_a_hugging_face_id_needs_no_shapes(bert, tmp_path):
    repository, commit = tmp_path / "models--someone--bert", "0" * 40
    shutil.copytree(bert[1], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    cached = {"cache_dir": str(tmp_path), "local_files_only": True}
    inputs = pipeline.export("someone/bert", model_args=cached, simplify=False).graph.input
    assert [value.name for value in inputs] == ["input_ids", "attention_mask", "token_type_ids"]
    assert [d.dim_param for d in inputs[0].type.tensor_type.shape.dim] == ["batch", "sequence"]
