"""The graphs are run by onnxruntime here, so that many architectures cost no builds."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import pipeline
from frontends.generation.graphs import value_info
from frontends.generation.weights import WeightFile
from frontends.graph.entries import read_entries
from frontends.graph.naming import rename_values
from pipeline.data.onnx_metadata import read_processing
from pipeline.progress import silent
from pipeline.settings import CheckSettings, SourceSettings
from pipeline.source.preparing import prepare_source
from pipeline.verification.generation.checking import check_export
from pipeline.verification.options import CheckOptions
from tests.support.decoders import tiny_model

CHECK = CheckOptions.of(CheckSettings())


def checked(source, folder):
    prepared = prepare_source(source, folder, CHECK, silent, SourceSettings(task="generate"))
    assert check_export(prepared.reference, prepared.generation.expected, CHECK).passed
    return prepared.reference.model


def attentions(model):
    return [
        {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        for node in model.graph.node
        if node.op_type == "Attention"
    ]


@pytest.mark.parametrize("kind", ["bloom", "cohere", "m2m_100", "t5", "whisper"])
def test_each_way_of_giving_positions(kind, tmp_path):
    pytest.importorskip("transformers")
    assert sum("is_causal" in each for each in attentions(checked(tiny_model(kind), tmp_path))) == 2


def test_windows_and_softcaps_are_found_layer_by_layer(tmp_path):
    pytest.importorskip("transformers")
    found = attentions(checked(tiny_model("gemma2"), tmp_path))
    assert [(each.get("left_window_size"), each["softcap"]) for each in found] == [
        (8, 2),
        (None, 2),
    ]


def test_the_context_ends_where_longrope_changes_its_frequencies(tmp_path):
    pytest.importorskip("transformers")
    assert read_processing(checked(tiny_model("phi3"), tmp_path)).generation.context_length == 128


def test_attention_with_sinks_gets_a_copy_of_its_cache(tmp_path):
    pytest.importorskip("transformers")
    with pytest.warns(UserWarning, match="each step copies the model's cache"):
        assert not attentions(checked(tiny_model("gpt_oss", num_hidden_layers=1), tmp_path))


def test_grouped_query_attention_with_a_window_and_a_short_rotary_table(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (int64[b,t] input_ids, int64[b,n] attention_mask,
           float[b,1,p,32] "past_key_values.0.key", float[b,1,p,32] "past_key_values.0.value")
        => (float[b,t,50] logits, float[b,1,n,32] "present.0.key", float[b,1,n,32] "present.0.value")
        <int64[1] axes = {1}, int64 one = {1}> {
            qkv = Gather(table, input_ids)
            lengths = ReduceSum <keepdims = 0> (attention_mask, axes)
            last = Sub(lengths, one)  last32 = Cast <to = 6> (last)
            shape = Shape(attention_mask)  total = Gather(shape, one)  total32 = Cast <to = 6> (total)
            y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 5>
                (qkv, , , "past_key_values.0.key", "past_key_values.0.value", last32, total32, cos, sin)
            logits = MatMul(y, head)
        }""")
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 6, (70, 8))
    arrays = {"cos": np.cos(angles), "sin": np.sin(angles)}
    arrays |= {"table": rng.normal(size=(50, 128)), "head": rng.normal(size=(64, 50))}
    model.graph.initializer.extend(
        numpy_helper.from_array(x.astype("f"), n) for n, x in arrays.items()
    )
    assert read_processing(checked(model, tmp_path)).generation.context_length == 70


def test_what_cannot_generate_is_refused_by_name():
    plain = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    )
    with pytest.raises(pipeline.UnsupportedModelError, match="no decoder with a cache"):
        pipeline.compile(plain, task="generate", target="cpu")
    with pytest.raises(pipeline.UsageError, match='unknown task "chat"'):
        pipeline.compile(plain, task="chat", target="cpu")
    with pytest.raises(pipeline.UsageError, match="--opset does not apply"):
        pipeline.compile(plain, task="generate", opset=18, target="cpu")


def test_a_folder_with_a_merged_decoder_and_its_encoder(tmp_path):
    pytest.importorskip("transformers")
    from frontends.huggingface.decoders import trace_decoder, trace_encoder

    source, weights = tiny_model("bart", decoder_layers=1), WeightFile(folder := tmp_path / "bart")
    source.config.save_pretrained(folder)
    decoder = trace_decoder(source, None, weights)
    outputs = [value.name for value in decoder.graph.output]
    branch = onnx.helper.make_graph(decoder.graph.node, "branch", [], decoder.graph.output)
    rename_values(branch, {name: f"inner/{name}" for name in outputs})
    branches = {"then_branch": branch, "else_branch": branch}
    del decoder.graph.node[:]
    decoder.graph.node.append(
        onnx.helper.make_node("If", ["use_cache_branch"], outputs, **branches)
    )
    decoder.graph.input.append(value_info("use_cache_branch", bool, [1]))
    onnx.save(decoder, folder / "decoder_model_merged.onnx")
    with pytest.raises(pipeline.ModelError, match="needs its encoder"):
        pipeline.export(folder, task="generate")
    onnx.save(trace_encoder(source, None, weights), folder / "encoder_model.onnx")
    model = pipeline.export(folder, task="generate")
    assert [entry.name for entry in read_entries(model)] == ["prompt", "step", "encode"]
    assert read_processing(model).generation.start_tokens == (1,)
