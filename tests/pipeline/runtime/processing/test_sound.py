import numpy as np
import pytest
import soundfile

from pipeline.errors import PipelineError
from pipeline.runtime.format.generation import Speech
from pipeline.runtime.processing.log_mel import log_mel
from pipeline.runtime.processing.recordings import Recording
from pipeline.runtime.processing.sound_files import sound_blocks


def tone(rate, seconds=11):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


def assert_is_the_tone(source, tolerance, seconds=11):
    samples = np.concatenate([*sound_blocks(source, 16000)])
    assert samples.dtype == np.float32
    np.testing.assert_allclose(
        samples[2000:-2000], tone(16000, seconds)[2000:-2000], atol=tolerance
    )


@pytest.mark.parametrize(
    ("suffix", "rate", "tolerance"),
    [
        ("wav", 44100, 1e-3),
        ("wav", 16000, 1e-3),
        ("flac", 8000, 1e-3),
        ("mp3", 22050, 0.03),
        ("ogg", 22050, 0.03),
    ],
)
def test_a_stereo_file_becomes_one_channel_without_a_click_between_blocks(
    tmp_path, suffix, rate, tolerance
):
    soundfile.write(path := tmp_path / f"a.{suffix}", tone(rate)[:, None] * [0.5, 1.5], rate)
    assert_is_the_tone(path, tolerance)
    assert_is_the_tone(path.read_bytes(), tolerance)


def test_arrays_come_in_the_forms_of_the_usual_libraries():
    sound = tone(48000, 1)
    for source in (
        (sound, 48000), (48000, (sound * 32768).astype(np.int16)), (np.stack([sound, sound]), 48000),
        {"array": sound, "sampling_rate": 48000}, tone(16000, 1), tone(16000, 1).tolist(),
    ):  # fmt: skip
        assert_is_the_tone(source, 1e-3, seconds=1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.wav", "No such file"), (b"not a sound", "ffmpeg"), (np.zeros(0), "no sound"),
        (np.array([np.nan]), "not finite"), ((np.zeros(9), 44.1), "not a sampling rate"),
        (np.zeros((80, 3000)), "is no sound"), (np.zeros(9, np.int64), "no usual range"),
        (np.array([9000.0]), "32768"),
    ],
)  # fmt: skip
def test_what_is_no_sound_is_refused(source, message):
    with pytest.raises(PipelineError, match=message):
        [*sound_blocks(source, 16000)]


@pytest.mark.parametrize(("bins", "length"), [(80, 1), (80, 20011), (128, 48000)])
def test_the_features_are_those_of_transformers(bins, length):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(bins, chunk_length=3)
    samples = (tone(16000, 3) + np.random.default_rng(0).normal(0, 0.01, 48000))[:length].astype(
        "f"
    )
    expected = extractor(samples, sampling_rate=16000)["input_features"][0]
    np.testing.assert_allclose(
        log_mel(samples, Speech(16000, 48000, 400, 160, bins)), expected, atol=1e-4
    )


def test_a_long_pause_is_skipped_but_not_speech_that_is_quiet():
    rate = 8000
    noise = np.random.default_rng(0).normal(0, 0.002, 70 * rate)
    syllables = 0.02 * tone(rate, 9) * (np.arange(9 * rate) % 3200 < 1600)
    parts = np.zeros(5 * rate), noise, syllables + noise[: 9 * rate], 50 * syllables, noise
    sound = np.concatenate(parts)
    recording = Recording(iter(np.array_split(sound, 50)), rate, 30 * rate)
    recording.skip_pause()
    np.testing.assert_array_equal(recording.window, sound[int(4.5 * rate) :][: 30 * rate])
    recording.advance(rate)
    recording.skip_pause()
    np.testing.assert_array_equal(recording.window, sound[int(74.5 * rate) :][: 30 * rate])
    recording.advance(19 * rate)
    recording.skip_pause()
    assert recording.is_last and not len(recording.window)


def test_speech_under_a_loud_hum_is_no_pause():
    rate = 8000
    sound = 0.5 * np.sin(2 * np.pi * 50 * np.arange(80 * rate) / rate)
    sound[40 * rate : 49 * rate] += 0.01 * tone(rate, 9) * (np.arange(9 * rate) % 3200 < 1600)
    recording = Recording(iter([sound]), rate, 30 * rate)
    recording.skip_pause()
    np.testing.assert_array_equal(recording.window, sound[int(39.5 * rate) :][: 30 * rate])
