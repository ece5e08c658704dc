import pytest
from tokenizers import Tokenizer, decoders, models

from pipeline.runtime.format.processing import Processing
from pipeline.runtime.generation.text import TextWriter, Vocabulary
from tests.support.generating import byte_tokenizer


def written(tokenizer, tokens, stop=(), cleans=False):
    writer, pieces = (
        TextWriter(Vocabulary(Processing(tokenizer=tokenizer.to_str())), stop, cleans),
        [],
    )
    for token in tokens:
        if not writer.has_stopped:
            pieces.append(writer.add(token))
    pieces.append(writer.finish())
    assert "".join(pieces) == writer.text
    return [*filter(None, pieces)]


def pieces_of(text, **options):
    return written(byte_tokenizer(), byte_tokenizer().encode(text).ids, **options)


def test_a_character_is_never_split():
    assert pieces_of("é<s>東🐈a") == ["é", "東", "🐈", "a"]


def test_spaces_and_bytes_of_a_sentencepiece_tokenizer_come_out_as_in_one_decode():
    words = ["▁", "▁a", "b", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(
        models.BPE({word: at for at, word in enumerate(words)}, [], byte_fallback=True)
    )
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    tokenizer.decoder = decoders.Sequence([*steps])
    tokenizer.add_special_tokens(["<s>"])
    tokens = [0, 1, 5, 1, 3, 4, 3, 4, 0, 0, 2, 99, 1]
    assert "".join(written(tokenizer, tokens)) == tokenizer.decode(tokens) == " a aéé  b a"


@pytest.mark.parametrize(
    ("text", "stop", "pieces"),
    [
        ("xaaabz", ["aab"], ["x", "a"]),
        ("xaacaa", ["aab"], ["x", "aac", "aa"]),
        ("abcd", ["abcx", "bc"], ["a"]),
        ("a東b", ["東"], ["a"]),
        ("ab<s>c", ["<s>", "bx"], ["a", "b"]),
    ],
)
def test_what_may_become_a_stop_string_is_held_back(text, stop, pieces):
    assert pieces_of(text, stop=stop) == pieces


def test_spaces_are_cleaned_up_across_tokens():
    pieces = pieces_of("Well , it 's so . I do n ' t know ", cleans=True)
    assert "".join(pieces) == "Well, it's so. I don't know "
    assert len(pieces) > 4
