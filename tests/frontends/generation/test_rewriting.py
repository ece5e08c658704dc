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
from pipeline.verification.generation.playing import GraphPlayer
from pipeline.verification.generation.scripts import Call, Script
from pipeline.verification.options import CheckOptions
from tests.support.decoders import tiny_model
from tests.support.models import run_onnxruntime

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


def test_the_context_ends_where_python_would_take_another_branch(tmp_path):
    pytest.importorskip("transformers")
    with pytest.warns(UserWarning, match="each step copies"):
        assert (
            read_processing(checked(tiny_model("doge"), tmp_path)).generation.context_length == 70
        )


@pytest.mark.parametrize(("kind", "length"), [("bigbird_pegasus", 7 * 8), ("pegasus_x", 128)])
def test_an_encoder_ends_only_at_a_branch_that_matters(kind, length, tmp_path):
    pytest.importorskip("transformers")
    source = tiny_model(kind)
    layers = [*source.modules()]
    assert read_processing(checked(source, tmp_path)).generation.encoder_length == length
    assert [*source.modules()] == layers  # BigBird swaps its attention when it reads a short text.


def test_pytorch_s_own_rms_norm_is_traced_and_a_part_in_bfloat16_is_refused(tmp_path):
    pytest.importorskip("transformers")
    with pytest.warns(UserWarning, match="each step copies"):
        checked(tiny_model("diffllama"), tmp_path)
    with pytest.raises(pipeline.UnsupportedModelError, match="a part in bfloat16"):
        pipeline.export(tiny_model("falcon"), task="generate")


def written_decoder(angles="Identity(places)", read="Identity({})", scores="Identity(products)"):
    """It has one head and no settings. `places` are position_ids, and `counted` follow the past."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g (int64[b,t] input_ids, int64[b,n] attention_mask, int64[b,t] position_ids,
           float[b,1,p,8] "past.0.key", float[b,1,p,8] "past.0.value")
        => (float[b,t,50] logits, float[b,1,n,8] "present.0.key", float[b,1,n,8] "present.0.value")
        <int64[1] first = {{1}}, int64[1] second = {{2}}, int64[1] back = {{-300}},
         int64[1] end = {{99999}}, int64[2] middle = {{1,2}}, int64 zero = {{0}}, int64 one = {{1}},
         int64 limit = {{300}}, float lowest = {{-1e30}}, float none = {{0}}> {{
            ts = Shape <start = 1> (input_ids)  tokens = Squeeze(ts)
            ps = Shape <start = 2, end = 3> ("past.0.key")  past = Squeeze(ps)
            total = Add(past, tokens)  counted = Range(past, total, one)
            places = Identity(position_ids)  last = ReduceMax <keepdims = 0> (places)
            is_long = GreaterOrEqual(last, limit)  shifted = Add(places, limit)
            whole = {angles}  real = Cast <to = 1> (whole)
            minus = Neg(first)  column = Unsqueeze(real, minus)  wave = Cos(column)
            words = Gather(table, input_ids)  x = Mul(words, wave)  q = Unsqueeze(x, first)
            v = Tanh(q)
            "present.0.key" = Concat <axis = 2> ("past.0.key", q)
            "present.0.value" = Concat <axis = 2> ("past.0.value", v)
            keys = {read.format('"present.0.key"')}  values = {read.format('"present.0.value"')}
            turned = Transpose <perm = [0,1,3,2]> (keys)  products = MatMul(q, turned)
            ks = Shape <start = 2, end = 3> (keys)  count = Squeeze(ks)  start = Sub(count, tokens)
            across = Range(zero, count, one)  down = Range(start, count, one)
            rows = Unsqueeze(down, first)  earlier = LessOrEqual(across, rows)
            cut = Neg(ks)  ones = Slice(attention_mask, cut, end, first)
            flags = Cast <to = 9> (ones)  wide = Unsqueeze(flags, middle)  seen = And(earlier, wide)
            mask = Where(seen, none, lowest)  scores = {scores}  masked = Add(scores, mask)
            shares = Softmax(masked)  mixed = MatMul(shares, values)
            y = Squeeze(mixed, first)  logits = MatMul(y, head)
        }}""")
    rng = np.random.default_rng(0)
    model.graph.initializer.extend(
        numpy_helper.from_array(rng.normal(size=shape).astype("f"), name)
        for name, shape in (("table", (50, 8)), ("head", (8, 50)))
    )
    return model


@pytest.mark.parametrize(
    ("change", "context"),
    [
        ({}, 4096),
        ({"angles": "Where(is_long, shifted, places)"}, 300),  # As LongRoPE does.
        ({"read": "Slice({}, back, end, second)"}, 300),
    ],
)
def test_the_context_ends_where_a_graph_changes_its_ways(change, context, tmp_path):
    model = checked(written_decoder(**change), tmp_path)
    assert attentions(model)
    assert read_processing(model).generation.context_length == context


def test_padding_does_not_move_a_position_that_is_counted_from_the_past(tmp_path):
    source = written_decoder(angles="Div(counted, limit)", scores="Abs(products)")
    with pytest.warns(UserWarning, match="each step copies"):
        graph = prepare_source(
            source, tmp_path, None, silent, SourceSettings(task="generate")
        ).reference
    tokens = np.random.default_rng(0).integers(50, size=(2, 400))
    script = Script(tokens, (Call((0, 0), 399, (399, 9)), Call((399, 9), 1)))
    found = GraphPlayer(graph).play(script)[1]
    for row, length in enumerate((400, 10)):
        feeds = {
            "input_ids": tokens[row : row + 1, :length],
            "position_ids": np.arange(length)[None],
        }
        feeds["attention_mask"] = np.ones((1, length), np.int64)
        feeds |= dict.fromkeys(("past.0.key", "past.0.value"), np.zeros((1, 1, 0, 8), "f"))
        right = run_onnxruntime(source, feeds)["logits"][0, -1]
        np.testing.assert_allclose(found[row], right, atol=1e-4)


_CHOSEN = """If(is_long) <then_branch = a () => (float[] x) { x = Sin(angles) },
    else_branch = b () => (float[] z) { z = Cos(angles) }>"""


@pytest.mark.parametrize(("cosines", "context"), [("Cos(angles)", 70), (_CHOSEN, 50)])
def test_grouped_query_attention_with_a_window_and_short_rotary_tables(cosines, context, tmp_path):
    model = onnx.parser.parse_model(
        """
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (int64[b,t] input_ids, int64[b,n] attention_mask,
           float[b,1,p,32] "past_key_values.0.key", float[b,1,p,32] "past_key_values.0.value")
        => (float[b,t,50] logits, float[b,1,n,32] "present.0.key", float[b,1,n,32] "present.0.value")
        <int64[1] axes = {1}, int64 one = {1}, int64 limit = {50}> {
            qkv = Gather(table, input_ids)
            lengths = ReduceSum <keepdims = 0> (attention_mask, axes)
            last = Sub(lengths, one)  last32 = Cast <to = 6> (last)
            shape = Shape(attention_mask)  total = Gather(shape, one)  total32 = Cast <to = 6> (total)
            is_long = Greater(total, limit)  cos = COSINES  sin = Sin(angles)
            y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 5,
                 sliding_window_cache = 1, causal = 1>
                (qkv, , , "past_key_values.0.key", "past_key_values.0.value", last32, total32, cos, sin)
            logits = MatMul(y, head)
        }""".replace("COSINES", cosines)
    )
    rng = np.random.default_rng(0)
    arrays = {"angles": rng.uniform(0, 6, (70, 8))}
    arrays |= {"table": rng.normal(size=(50, 128)), "head": rng.normal(size=(64, 50))}
    model.graph.initializer.extend(
        numpy_helper.from_array(x.astype("f"), n) for n, x in arrays.items()
    )
    rewritten = checked(model, tmp_path)
    assert read_processing(rewritten).generation.context_length == context
    assert "If" not in {node.op_type for node in rewritten.graph.node}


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
