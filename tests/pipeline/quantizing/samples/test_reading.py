import itertools
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from pipeline.data.onnx_metadata import write_processing
from pipeline.errors import InputError
from pipeline.progress import silent
from pipeline.quantizing.samples.reading import read_samples
from pipeline.quantizing.samples.text_files import read_texts
from pipeline.runtime.format.processing import Processing, TextSteps
from tests.support.generating import byte_tokenizer
from tests.support.models import parse_model
from tests.support.quantizing import samples


def taking(*inputs):
    return parse_model(f"g ({', '.join(inputs)}) => (y) {{ y = Identity(x) }}")


def firsts(part):
    return [float(sample["x"].flat[0]) for sample in part]


def test_a_long_sorted_stream_is_sampled_evenly_in_bounded_memory(tmp_path):
    stream = ({"x": np.full((1, 10_000), number // 2, np.float32)} for number in range(2000))
    tracemalloc.start()
    found = read_samples(stream, taking("float[1,10000] x"), tmp_path, silent)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2e6
    used, held_out = firsts(found.calibration), firsts(found.held_out)
    assert (len({*used}), len({*held_out}), len({*used, *held_out})) == (240, 80, 320)
    assert 400 < np.mean(used) < 600 and 400 < np.mean(held_out) < 600


def test_an_endless_stream_ends(tmp_path):
    stream = itertools.cycle([*samples(20, 4)])
    assert len(read_samples(stream, taking("float[4] x"), tmp_path, silent).held_out) == 5


@pytest.mark.parametrize(("batch", "shape"), [("n", (2, 4)), ("1", (1, 4)), ("8", (8, 4))])
def test_one_file_of_many_rows_is_cut_into_samples(tmp_path, batch, shape):
    np.savez(tmp_path / "all.npz", np.random.default_rng(0).random((64, 4)))
    found = read_samples(tmp_path / "all.npz", taking(f"float[{batch},4] x"), tmp_path, silent)
    arrays = [sample["x"] for sample in (*found.calibration, *found.held_out)]
    assert {(x.shape, str(x.dtype)) for x in arrays} == {(shape, "float32")}
    assert len(np.unique(np.vstack(arrays), axis=0)) == 64


def test_a_large_npy_file_is_not_read_whole(tmp_path):
    np.save(path := tmp_path / "all.npy", np.random.default_rng(0).random((64, 50_000), "f"))
    tracemalloc.start()
    found = read_samples(path, taking("float[1,50000] x"), tmp_path, silent)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(found.held_out) == 16 and peak < path.stat().st_size / 4


def test_a_loaders_short_last_batch_is_left_out(tmp_path):
    stream = [*samples(20, 8, 4), *samples(1, 3, 4)]
    found = read_samples(stream, taking("float[8,4] x"), tmp_path, silent)
    assert (len(found.calibration), len(found.held_out), found.notes) == (15, 5, ())


def test_bad_samples_are_named(tmp_path):
    model = taking("float[1,4] x")
    for stream, message in [
        ([], "0 distinct samples"),
        ([*samples(1, 1, 4)] * 9, "1 distinct sample"),
        ([*samples(2, 1, 4), *samples(1, 1, 5)], r'sample 3: input "x" has shape \[1, 5\]'),
        ([{"z": 1}], 'no input "z"'),
    ]:
        with pytest.raises(InputError, match=message):
            read_samples(stream, model, tmp_path, silent)


def test_the_user_hears_of_few_broken_and_unnormalized_pictures(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for shade in range(5):
        Image.new("RGB", (9, 9), (shade, 0, 0)).save(folder / f"{shade}.png")
    (folder / "broken.jpg").write_text("<html>")
    few, broken, scaled = read_samples(folder, taking("float[1,3,8,8] x"), tmp_path, silent).notes
    assert "5 samples are too few" in few and "broken.jpg" in broken and "--mean" in scaled


def test_a_folder_of_text_goes_through_the_models_tokenizer(tmp_path):
    model, tokenizer = taking("int64[n,t] x"), byte_tokenizer().to_str()
    steps = TextSteps({"x": "input_ids"}, max_tokens=4)
    write_processing(model, Processing(text=steps, tokenizer=tokenizer))
    (folder := tmp_path / "texts").mkdir()
    (folder / "a.txt").write_text("a\nbb\n\nfar too long\n")
    (folder / ".hidden.txt").write_text("ccc")
    (folder / "README.txt").write_text("ddd")
    found = read_samples(folder, model, tmp_path, silent)
    assert sorted(x["x"].size for x in (*found.calibration, *found.held_out)) == [1, 2, 4]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffOne, two\r\n\r\n Três \r\n".encode()),
        ("a.txt", "One, two\nTrês".encode("utf-16")),
        ("a.jsonl", '{"id": "1", "text": "One, two"}\n\n"Três"\n'.encode()),
        ("a.json", '["One, two", {"review": "Três", "stars": 3}]'.encode()),
        ("a.csv", '\ufeffLabel,Text\r\n0,"One, two"\r\n1,Três\r\n'.encode()),
        ("a.csv", "sentence;label\nOne, two;0\nTrês;1\n;\n".encode()),
        ("a.csv", "# From a shop\ntext\nOne, two\nTrês\n".encode()),
        ("a.csv", "sep=;\ntext;label\nOne, two;0\nTrês;1\n".encode()),
        ("a.jsonl", '"One, two"\n{"id": "7", "text": null}\n"Três"'.encode()),
        ("a.tsv", "sentence\tlabel\nOne, two\t0\nTrês\t1\n".encode()),
    ],
)
def test_text_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [*read_texts(tmp_path / name)] == ["One, two", "Três"]


def test_a_table_without_a_known_column_of_text_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("title,body\nx,y\n")
    with pytest.raises(InputError, match='"title", "body"'):
        [*read_texts(tmp_path / "a.csv")]
