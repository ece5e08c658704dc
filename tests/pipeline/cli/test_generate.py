import json
import subprocess
import sys

import pytest

import pipeline
from tests.support.commands import in_process
from tests.support.generating import chat_model

CHAT = [{"role": "system", "content": "Sé breve."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    chat_model().save(path := tmp_path_factory.mktemp("chat") / "chat.tvmp")
    return path


def generated(artifact, *flags):
    return json.loads(
        in_process("generate", artifact, "--max-new-tokens", 9, "--json", *flags, exits=0).stdout
    )


def test_it_prints_the_text_that_the_api_gives(artifact):
    flags = (
        "--prompt",
        "Hi",
        "--max-new-tokens",
        9,
        "--temperature",
        0.8,
        "--top-k",
        20,
        "--seed",
        0,
    )
    answer = chat_model().generate("Hi", max_new_tokens=9, temperature=0.8, top_k=20, seed=0)
    assert in_process("generate", artifact, *flags, exits=0).stdout == answer.text + "\n"
    results = generated(artifact, "--prompt", "Hi", "--prompt", "Hello", "--raw")["results"]
    assert (
        results[0]["tokens"]
        == generated(artifact, "--tokens", "39,72")["tokens"]
        != results[1]["tokens"]
    )


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CHAT),
        "\ufeff" + json.dumps({"messages": CHAT}, ensure_ascii=False),
        "\r\n".join(map(json.dumps, CHAT)),
    ],
    ids=["list", "object", "lines"],
)
def test_messages_come_from_a_file_or_from_flags(artifact, tmp_path, text):
    (path := tmp_path / "chat.json").write_text(text, encoding="utf-8")
    answer = generated(artifact, "--messages", path)
    assert answer == generated(artifact, "--system", "Sé breve.", "--prompt", "Hi")
    assert answer["tokens"] == chat_model().generate(CHAT, max_new_tokens=9).tokens


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate"], "--prompt"),
        (["generate", "--inputs", "a.wav"], "reads text"),
        (["generate", "--messages", __file__], "not valid JSON"),
        (["generate", "--tokens", "1,a"], "cannot read --tokens"),
        (["run", "--text", "Hi"], "tvm-pipeline generate"),
        (["bench", "--prompt-tokens", 640], "context of 640"),
    ],
)
def test_a_mistake_names_its_remedy(artifact, words, message):
    assert message in str(in_process(words[0], artifact, *words[1:], exits=2).exception)


def test_bench_gives_the_first_token_and_the_pace(artifact):
    (timing,) = pipeline.bench(artifact, seconds=0.01, prompt_tokens=20, new_tokens=5, threads=1)
    assert (timing.prompt_tokens, timing.new_tokens) == (20, 5)
    assert 0 < timing.first_token_ms < timing.median_ms and timing.tokens_per_second > 0
    report = in_process("bench", artifact, "--seconds", 0.01, "--threads", 1, exits=0).stdout
    assert "a prompt of 256 tokens" in report and "tokens a second" in report


def test_a_bundle_generates_without_the_compiler_or_a_framework(artifact, tmp_path):
    folder = pipeline.bundle(artifact, tmp_path / "bundle")
    requirements = (folder / "requirements.txt").read_text()
    assert "jinja2" in requirements and "tokenizers" in requirements and "soxr" not in requirements
    command = [
        sys.executable,
        "-E",
        "-X",
        "importtime",
        "run.py",
        "--prompt",
        "-",
        "--max-new-tokens",
        "9",
        "--json",
    ]
    done = subprocess.run(
        command, cwd=folder, input="Hi\n", capture_output=True, text=True, check=True
    )
    assert json.loads(done.stdout)["tokens"] == chat_model().generate("Hi", max_new_tokens=9).tokens
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jinja2" in imported and not imported & {"torch.nn", "transformers", "tvm", "onnx"}
