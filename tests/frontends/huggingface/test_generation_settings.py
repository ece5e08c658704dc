import json

import pytest

from frontends.huggingface.generation_settings import generation_of_folder
from pipeline.errors import ModelWarning
from pipeline.runtime.format.generation import Decoding
from pipeline.runtime.format.processing import Processing
from tests.support.generating import byte_tokenizer


def folder_with(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def test_a_folder_s_settings_are_read_and_outlast_the_manifest(tmp_path):
    settings = {
        "do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [257, 9000], "num_beams": 4,
        "bad_words_ids": [[257], [3, 4]], "stop_strings": "###",
    }  # fmt: skip
    templates = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    folder_with(
        tmp_path, config={"text_config": {"max_position_embeddings": 99}}, generation_config=settings,
        tokenizer=json.loads(byte_tokenizer().to_str()),
        tokenizer_config={"bos_token": {"content": "<s>"}, "chat_template": templates},
    )  # fmt: skip
    with pytest.warns(ModelWarning, match="num_beams=4"):
        processing = generation_of_folder(tmp_path / "onnx", 260)
    found = processing.generation
    assert found.defaults == Decoding(temperature=0.6, top_p=0.9, stop=("###",))
    assert (found.context_length, found.end_tokens, found.banned) == (99, (257,), ((3, 4),))
    assert (found.chat_template, found.special_tokens) == ("b", {"bos_token": "<s>"})
    stored = json.loads(json.dumps(processing.to_json()))
    assert Processing.from_json(stored, processing.tokenizer) == processing


def test_onnxruntime_genai_s_own_file_serves_too(tmp_path):
    config = {
        "model": {"context_length": 77, "eos_token_id": 2},
        "search": {"do_sample": False, "temperature": 0.7},
    }
    found = generation_of_folder(folder_with(tmp_path, genai_config=config), 10).generation
    assert (found.context_length, found.end_tokens, found.defaults.temperature) == (77, (2,), 0)


@pytest.mark.parametrize(
    "config",
    [
        {"max_encoder_position_embeddings": 90, "max_decoder_position_embeddings": 40},
        {"encoder": {"max_position_embeddings": 90}, "decoder": {"n_positions": 40}},
    ],
)
def test_an_encoder_and_its_decoder_have_their_own_lengths(config, tmp_path):
    folder = folder_with(tmp_path, config=config | {"is_encoder_decoder": True})
    found = generation_of_folder(folder, 10).generation
    assert (found.encoder_length, found.context_length) == (90, 40)
