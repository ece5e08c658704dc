import hashlib
import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.runtime.files import replacing
from tests.models import random_inputs, small_upscaler


def repacked(source, destination, edit=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w", compression) as new:
        manifest = json.loads(old.read("manifest.json"))
        if edit:
            edit(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    return destination


def data_offset(path, name):
    start = zipfile.ZipFile(path).getinfo(name).header_offset
    return start + 30 + sum(struct.unpack_from("<HH", path.read_bytes(), start + 26))


def test_format_version_1(cpu_artifact, tmp_path):
    archive = zipfile.ZipFile(cpu_artifact)
    members = ["library.so", "weights.bin", "source/model.onnx", "source/model.data"]
    assert archive.namelist() == ["manifest.json", *members]
    assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}
    manifest = json.loads(archive.read("manifest.json"))
    assert list(manifest) == [
        "format_version", "inputs", "outputs", "target", "options", "versions", "kernels", "weights",
        "verification", "sha256",
    ]  # fmt: skip
    assert manifest["format_version"] == 1
    assert manifest["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 1, 12, 10]}]
    assert manifest["verification"]["status"] == "passed"
    assert manifest["sha256"] == {m: hashlib.sha256(archive.read(m)).hexdigest() for m in members}
    assert data_offset(cpu_artifact, "weights.bin") % 4096 == 0
    assert {weight["offset"] % 64 for weight in manifest["weights"]} == {0}
    archive.extractall(tmp_path)
    source = onnx.load(tmp_path / "source/model.onnx")
    for tensor in source.graph.initializer:
        tensor.ClearField("data_location")
    assert source == small_upscaler(batch="batch")


def test_saving_a_loaded_model_over_its_own_file_changes_nothing(cuda_artifact, tmp_path):
    copy = tmp_path / "copy.tvmp"
    copy.write_bytes(cuda_artifact.read_bytes())
    pipeline.load(copy).save(copy)
    assert copy.read_bytes() == cuda_artifact.read_bytes()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_repacked_artifact_with_new_keys_still_runs(cpu_artifact, tmp_path, compression):
    path = repacked(
        cpu_artifact, tmp_path / "m.tvmp", lambda m: m["target"].update(later=1), compression
    )
    original, copy = pipeline.load(cpu_artifact), pipeline.load(path)
    inputs = random_inputs(copy.inputs)
    np.testing.assert_equal(copy.run(inputs), original.run(inputs))


@pytest.mark.parametrize(
    "member",
    ["manifest.json", "library.so", "weights.bin", "source/model.onnx", "source/model.data"],
)
def test_a_damaged_member_is_refused(cpu_artifact, tmp_path, member):
    content = bytearray(cpu_artifact.read_bytes())
    content[data_offset(cpu_artifact, member) + 100] ^= 1
    (tmp_path / "m.tvmp").write_bytes(content)
    with pytest.raises(pipeline.ArtifactError, match=f"damaged.*{member}"):
        pipeline.load(tmp_path / "m.tvmp")


@pytest.mark.parametrize("length", [0, 5000, -1])
def test_a_truncated_artifact_is_refused(cpu_artifact, tmp_path, length):
    (tmp_path / "m.tvmp").write_bytes(cpu_artifact.read_bytes()[:length])
    with pytest.raises(pipeline.ArtifactError, match="damaged"):
        pipeline.load(tmp_path / "m.tvmp")


@pytest.mark.parametrize(
    ("edit", "error", "complaint"),
    [
        (lambda m: m.update(format_version=2), pipeline.ArtifactError, "Upgrade tvm-pipeline"),
        (lambda m: m["target"].update(machine="s390x"), pipeline.DeviceError, "built for s390x"),
        (
            lambda m: m["target"].update(cpu_features=["avx9000"]),
            pipeline.DeviceError,
            "lacks avx9000",
        ),
    ],
)
def test_an_artifact_for_another_release_or_machine_is_refused(
    cpu_artifact, tmp_path, edit, error, complaint
):
    with pytest.raises(error, match=complaint):
        pipeline.load(repacked(cpu_artifact, tmp_path / "m.tvmp", edit)).run(
            {"x": np.ones((1, 1, 12, 10))}
        )


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "m.tvmp"
    path.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(("before", "after"), [("", ""), ("import tvm", ""), ("", "import tvm")])
def test_running_needs_no_compiler_and_tolerates_one(cpu_artifact, before, after):
    program = f"""
import sys, numpy, pipeline
{before}
pipeline.load(sys.argv[1]).run({{"x": numpy.ones((1, 1, 12, 10))}})
assert {bool(before)} or not {{"tvm", "onnx", "onnxruntime"}} & set(sys.modules)
{after}
"""
    subprocess.run([sys.executable, "-c", program, cpu_artifact], check=True)
