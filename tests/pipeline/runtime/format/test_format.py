"""Format version 1, as docs/formats.md describes it.

Artifacts that are out in the world look like this. Add keys, but change nothing that is here.
"""

import hashlib
import importlib.metadata
import json
import platform
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.runtime.format.manifest import FORMAT_VERSION, TVM_SERIES
from tests.support.artifacts import MEMBERS, data_offset
from tests.support.commands import in_process
from tests.support.models import assert_close, parse_model, run_onnxruntime, small_upscaler

GRAPH = parse_model("g (float[batch,300] x) => (float[batch,300] y) { y = Mul(x, w) }", w=(300,))
VERSION_1 = {
    "format_version": 1,
    "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 300]}],
    "outputs": [{"name": "y", "dtype": "float32", "shape": ["batch", 300]}],
    "target": {
        "name": "cuda:sm_75", "kind": "cuda", "machine": "x86_64", "cpu_features": [],
        "architectures": [75],
    },
    "options": {
        "precision": "fp32", "opt_level": 1, "winograd": False, "input_shapes": {"x": ["batch", 300]},
    },
    "versions": {"tvm-pipeline": "0.1.0", "apache-tvm": "0.26.0"},
    "kernels": [
        {"name": "multiply", "nodes": ["Mul_0"], "origin": "generic", "calls": 1, "flops_needed": None}
    ],
    "weights": [{"dtype": "float32", "shape": [300], "offset": 0}],
    "verification": {
        "status": "passed", "device": "emulator", "reference": "onnxruntime 1.23.0",
        "outputs": [{"name": "y", "passed": True, "max_abs_error": 0.0}],
        "export": {"status": "passed", "reference": "PyTorch 2.9.0", "outputs": []},
    },
}  # fmt: skip


@pytest.fixture
def old_artifact(tmp_path):
    """Written without our writer. Its library is no code at all, so nothing may load it."""
    graph = onnx.ModelProto.FromString(GRAPH.SerializeToString())
    weights = graph.graph.initializer[0].raw_data
    onnx.external_data_helper.set_external_data(graph.graph.initializer[0], "model.data", 0, 1200)
    graph.graph.initializer[0].ClearField("raw_data")
    contents = [b"of another TVM", weights, graph.SerializeToString(), weights]
    members = dict(zip(MEMBERS[1:], contents, strict=True))
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    target = VERSION_1["target"] | {"machine": platform.machine()}
    manifest = json.dumps(VERSION_1 | {"target": target, "sha256": checksums})
    with zipfile.ZipFile(path := tmp_path / "old.tvmp", "w") as archive:
        for name, content in {"manifest.json": manifest, **members}.items():
            archive.writestr(name, content)
    return path


def missing_keys(pinned, written, where=""):
    if isinstance(pinned, list) and pinned and isinstance(pinned[0], dict):
        return missing_keys(pinned[0], written[0], where)
    if not isinstance(pinned, dict) or not written:
        return []
    inner = (missing_keys(pinned[k], written[k], f"{where}.{k}") for k in pinned if k in written)
    return [f"{where}.{k}" for k in pinned if k not in written] + [k for ks in inner for k in ks]


def test_version_2_is_written_with_every_key_of_version_1(cpu_artifact, tmp_path):
    archive = zipfile.ZipFile(cpu_artifact)
    assert archive.namelist() == MEMBERS
    assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}
    manifest = json.loads(archive.read("manifest.json"))
    assert set(manifest) == {
        *VERSION_1,
        "draws",
        "entries",
        "states",
        "updates",
        "ignored_inputs",
        "independent_rows",
        "metadata",
        "other_plans",
        "probe",
        "processing",
        "rounding",
        "size_formulas",
        "sha256",
    }
    assert missing_keys(VERSION_1, manifest) == []
    assert (manifest["format_version"], manifest["draws"]) == (2, False)
    shape = ["batch", 1, 12, 10]
    assert manifest["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": shape, "guards": [], "source_dtype": None}
    ]
    assert manifest["verification"]["status"] == "passed"
    assert manifest["sha256"] == {
        name: hashlib.sha256(archive.read(name)).hexdigest() for name in MEMBERS[1:]
    }
    assert data_offset(cpu_artifact, "weights.bin") % 4096 == 0
    assert {weight["offset"] % 64 for weight in manifest["weights"]} == {0}
    archive.extractall(tmp_path)
    source = onnx.load(tmp_path / "source/model.onnx")
    for tensor in source.graph.initializer:
        tensor.ClearField("data_location")
    assert source == small_upscaler(batch="batch")


def test_the_model_s_own_metadata_is_kept(tmp_path):
    graph = onnx.ModelProto.FromString(GRAPH.SerializeToString())
    graph.producer_name, graph.model_version, graph.doc_string = "maker", 7, "Scales."
    onnx.helper.set_model_props(graph, {"names": "{0: 'chat 🐈'}"})
    pipeline.compile(graph, target="cpu", verify=False).save(tmp_path / "model.tvmp")
    kept = pipeline.load(tmp_path / "model.tvmp").metadata
    assert (kept.producer_name, kept.graph_name, kept.version) == ("maker", "g", 7)
    assert (kept.description, kept.custom_metadata_map) == ("Scales.", {"names": "{0: 'chat 🐈'}"})


def test_version_1_is_read(old_artifact):
    model = pipeline.load(old_artifact)
    assert model.inputs == (pipeline.TensorSpec("x", "float32", ("batch", 300)),)
    assert (model.target, model.kernels[0].nodes) == ("cuda:sm_75", ("Mul_0",))
    assert model.verification.outputs[0].max_abs_error == 0


def test_another_tvm_s_artifact_is_refused_and_one_command_rebuilds_it(old_artifact):
    inputs = {"x": np.linspace(-1, 1, 600, dtype="f").reshape(2, 300)}
    with pytest.raises(pipeline.ArtifactError, match=r"TVM 0\.26\.0.*\n.*tvm-pipeline rebuild"):
        pipeline.load(old_artifact).run(inputs)
    assert "Verification passed" in in_process("rebuild", old_artifact, exits=0).stdout
    manifest = json.loads(zipfile.ZipFile(old_artifact).read("manifest.json"))
    assert manifest["options"].items() >= VERSION_1["options"].items()
    assert manifest["target"]["name"] == "cuda:sm_75"
    assert manifest["verification"]["export"]["reference"] == "PyTorch 2.9.0"
    for model in (
        pipeline.load(old_artifact, device="emulator"),
        pipeline.rebuild(old_artifact, target="cpu"),
    ):
        assert_close(model.run(inputs), run_onnxruntime(GRAPH, inputs))


def test_a_bundle_s_artifact_cannot_be_rebuilt(cpu_artifact, tmp_path):
    with pytest.raises(pipeline.ArtifactError, match="does not hold its source"):
        pipeline.rebuild(pipeline.bundle(cpu_artifact, tmp_path) / "model.tvmp")


def test_python_and_cpp_accept_the_same_format_and_the_installed_tvm():
    header = (Path(pipeline.__file__).parent / "deploy/cpp/manifest.h").read_text()
    found = re.search(r'kFormatVersion = (\d+);.*kTvmSeries\[\] = "(.*?)"', header, re.S)
    assert (int(found[1]), found[2]) == (FORMAT_VERSION, TVM_SERIES)
    assert importlib.metadata.version("apache-tvm").startswith(f"{TVM_SERIES}.")
