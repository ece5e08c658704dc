import onnx
import pytest

import pipeline
from frontends.huggingface.repository import Repository
from frontends.protocol import ExportRequest
from pipeline.cli.reports import build_report
from pipeline.data.onnx_metadata import write_processing
from pipeline.progress import silent
from pipeline.runtime.model import artifact_of
from pipeline.settings import CheckSettings
from pipeline.verification.generation.checking import GenerationCheck, check_generation
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.reference import stored_reference
from tests.support.decoders import tiny_model


@pytest.fixture(scope="module")
def built():
    pytest.importorskip("transformers")
    source = tiny_model("mistral", num_hidden_layers=1, sliding_window=45).train()
    return source, pipeline.compile(source, task="generate", target="cpu")


def test_a_live_model_is_checked_past_its_window_and_left_as_it_was(built):
    source, model = built
    assert (model.verification.status, model.verification.reference) == ("passed", "transformers")
    calls = [size.axes for size in model.verification.sizes]
    assert {44, 45, 63, 64, 127} <= {call["position"] for call in calls if call["tokens"] == 1}
    assert any(call["batch"] > 1 for call in calls)
    assert source.training


def test_a_saved_build_is_verified_against_onnxruntime_or_a_source(built, tmp_path):
    source, model = built
    model.save(path := tmp_path / "model.tvmp")
    assert pipeline.verify(path).passed
    assert pipeline.verify(path, reference=source).passed
    other = tiny_model("mistral", num_hidden_layers=1, sliding_window=46)
    with pytest.raises(
        pipeline.VerificationError, match="differs from transformers at position 45"
    ):
        pipeline.verify(path, reference=other)


def test_a_build_whose_window_is_one_too_wide_fails(built):
    artifact, options = artifact_of(built[1]), CheckOptions.of(CheckSettings())
    with stored_reference(artifact) as graph:
        for node in graph.model.graph.node:
            for attribute in (a for a in node.attribute if a.name == "left_window_size"):
                attribute.i -= 1
        with pytest.raises(pipeline.VerificationError, match=r"logits on cpu .* at position 44"):
            check_generation(artifact, graph, GenerationCheck(), options, silent)


def test_a_build_without_the_task_mentions_it(built, tmp_path):
    from frontends.huggingface.declared import declared_by
    from frontends.huggingface.loading import Loaded

    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    )
    declared = declared_by(Loaded(built[0], Repository("")), ExportRequest(tmp_path), graph.graph)
    write_processing(graph, declared.processing)
    pipeline.compile(graph, target="cpu").save(path := tmp_path / "plain.tvmp")
    assert "--task generate" in "".join(build_report(pipeline.load(path), path))
