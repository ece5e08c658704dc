import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline.diagnostics.hardware_check.generation.network import Reference, tiny_decoder
from tests.support.generating import byte_tokenizer, chat_model

REFERENCE, TOKENIZER = Reference(), byte_tokenizer()


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def greedy(prompt, count):
    return REFERENCE.greedy(prompt, count).argmax(-1).tolist()


def test_tokens_are_onnxruntime_s_through_chunks_and_as_the_cache_grows():
    prompt = prompt_of(508)
    answer = chat_model().generate(prompt, max_new_tokens=8)
    assert answer == pipeline.Answer(
        TOKENIZER.decode(answer.tokens), greedy(prompt, 8), "length", 508
    )
    assert len({*answer.tokens}) > 3


def test_the_checked_emulator_generates_the_same_tokens():
    model = pipeline.compile(
        tiny_decoder(), target="cuda:sm_80", device="emulator:checked", verify=False
    )
    assert model.generate(prompt_of(13), max_new_tokens=5).tokens == greedy(prompt_of(13), 5)


def test_a_batch_of_different_lengths_and_ends_gives_each_prompt_s_own_answer():
    prompts = [prompt_of(length, length) for length in (20, 1, 300, 7, 33, 2)]
    wanted = [greedy(prompt, 12) for prompt in prompts]
    ends = (wanted[0][2], wanted[1][4], wanted[3][6])
    answers = chat_model(end_tokens=ends).generate(prompts, max_new_tokens=12)
    for answer, tokens in zip(answers, wanted, strict=True):
        length = next((at + 1 for at, token in enumerate(tokens) if token in ends), 12)
        assert answer.tokens == tokens[:length]
        assert answer.stop_reason == ("end" if answer.tokens[-1] in ends else "length")


def test_a_next_turn_reads_only_what_differs_from_the_cache_or_a_least_chunk():
    model, first = chat_model(), prompt_of(80)
    second = first + model.generate(first, max_new_tokens=40).tokens + prompt_of(35, 1)
    other = first[:40] + prompt_of(50, 2)
    for prompt, cached in ((second, 119), (second, 155), (first, 48), (other, 40), (first[:50], 0)):
        answer = model.generate(prompt, max_new_tokens=4)
        assert (answer.tokens, answer.cached_tokens) == (greedy(prompt, 4), cached)


def test_threads_and_streams_that_are_interleaved_or_abandoned_keep_their_own_caches():
    model, prompts = chat_model(), [prompt_of(70) + prompt_of(4, seed) for seed in range(8)]
    wanted = [greedy(prompt, 12) for prompt in prompts]
    streams = [model.stream(prompt, max_new_tokens=12) for prompt in prompts[:3]]
    for stream in streams:
        next(stream)
    streams.pop().close()
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda prompt: model.generate(prompt, max_new_tokens=12), prompts * 3)
        assert [answer.tokens for answer in answers] == wanted * 3
    assert [stream.answer.tokens for stream in streams] == wanted[:2]


def test_a_dropped_model_is_freed_at_once_and_its_stream_goes_on():
    model = chat_model()
    stream, alive = model.stream([1, 2], max_new_tokens=3), weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()
    assert stream.answer.tokens == greedy([1, 2], 3)


def test_text_is_a_user_s_message_unless_it_is_raw_or_rendered_already():
    model, rendered = chat_model(), "<s>user:Hi</s><s>assistant:"
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    for prompt in ("Hi", [{"role": "user", "content": "Hi"}], parts, rendered):
        assert model.generate(prompt, max_new_tokens=3).tokens == greedy(
            TOKENIZER.encode(rendered).ids, 3
        )
    continued = greedy(TOKENIZER.encode("Hi").ids, 3)
    assert model.generate("Hi", raw=True, max_new_tokens=3).tokens == continued
    assert chat_model(chat_template=None).generate("Hi", max_new_tokens=3).tokens == continued


def test_a_seed_repeats_a_sample_and_the_stream_joins_to_its_text():
    model, options = chat_model(), {"temperature": 1.0, "max_new_tokens": 60}
    answer = model.generate("Hi", seed=1, **options)
    assert (
        "".join(model.stream("Hi", seed=1, **options))
        == answer.text
        == TOKENIZER.decode(answer.tokens)
    )
    first, second = model.generate(["Hi", "Hi"], seed=1, **options)
    assert first.tokens == answer.tokens != second.tokens
    assert model.generate("Hi", **options).tokens != model.generate("Hi", **options).tokens


def test_why_it_stops():
    prompt = prompt_of(9)
    tokens = greedy(prompt, 20)
    model = chat_model(end_tokens=(tokens[0],))
    assert model.generate(prompt) == pipeline.Answer("", tokens[:1], "end", 9)
    assert tokens[0] not in model.generate(prompt, min_new_tokens=5, max_new_tokens=5).tokens
    assert model.generate(prompt, max_new_tokens=0).tokens == []
    text = TOKENIZER.decode(tokens)
    letter = next(each for each in text[3:] if each.isascii())
    answer = chat_model().generate(prompt, stop=letter)
    assert (answer.text, answer.stop_reason) == (text[: text.index(letter)], "stop")
    answer = chat_model().generate(prompt_of(637))
    assert (len(answer.tokens), answer.stop_reason) == (3, "context")


def test_a_model_without_a_tokenizer_works_by_ids():
    model = chat_model(has_tokenizer=False)
    assert model.generate(np.array([3, 4]), max_new_tokens=2).tokens == greedy([3, 4], 2)
    for call in (
        lambda: model.generate("Hi"),
        lambda: model.stream([3]),
        lambda: model.generate([3], stop="a"),
    ):
        with pytest.raises(pipeline.UsageError, match="no tokenizer"):
            call()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 640, {}, "640 tokens, but the model's context is 640"),
        ("a" * 10**7, {}, "characters, but the model's context"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([260], {}, "token 260"),
        ([1.5], {}, "no token id"),
        ("\udc80", {}, "not valid Unicode"),
        ([{"content": "Hi"}], {}, 'message 1 needs a "role"'),
        ("Hi", {"temperature": -1}, "temperature cannot be -1"),
        ("Hi", {"top_p": float("nan")}, "top_p cannot be nan"),
        ("Hi", {"stop": ""}, "none of them empty"),
        ("Hi", {"do_sample": True}, "temperature=0"),
        ("Hi", {"language": "fr"}, "speech"),
        (["Hi", "Ho"], {}, "one prompt"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_is_refused_before_the_stream_is_read(prompt, options, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        chat_model().stream(prompt, **options)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "unsafe"),
        ("{% if %}", "cannot be read"),
    ],
)
def test_a_template_runs_in_a_sandbox(template, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        chat_model(chat_template=template).generate("Hi")


def test_a_template_sees_that_a_call_of_a_tool_has_no_content():
    model = chat_model(chat_template="{{ 'call' if messages[0].content is none else 'x' }}")
    message = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    assert model.generate([message], max_new_tokens=0).prompt_tokens == len("call")


def test_options_may_be_numpy_s_numbers():
    model, options = chat_model(), {"max_new_tokens": 30, "seed": 1}
    expected = model.generate("Hi", top_k=5, **options).tokens
    assert model.generate("Hi", top_k=np.uint8(5), **options).tokens == expected


def test_what_cannot_generate_points_to_what_can(tmp_path, cpu_artifact):
    model = chat_model()
    for call in (
        lambda: model.run({"input_ids": [[1]]}),
        lambda: model(np.array([[1]])),
        lambda: model.predict(text="Hi"),
        lambda: pipeline.InferenceSession(model),
        lambda: pipeline.bundle(model, tmp_path, for_="triton"),
    ):
        with pytest.raises(pipeline.UsageError, match=r"Model\.generate"):
            call()
    with pytest.raises(pipeline.UsageError, match="--task generate"):
        pipeline.load(cpu_artifact).generate("Hi")
