"""A scripted model stands in for Whisper. It hears a tone as a word, whose token is its pitch."""

import types

import numpy as np
import pytest

from pipeline.errors import UsageError
from pipeline.runtime.format.generation import Generation, Speech
from pipeline.runtime.format.processing import Processing
from pipeline.runtime.generation.generator import Generator

END, START, ENGLISH, FRENCH, TRANSCRIBE, TRANSLATE, NO_SPEECH, UNTIMED, TIME_ZERO = range(80, 89)
SPEECH = Speech(
    16000, 6 * 16000, 400, 160, 80, UNTIMED, languages={"en": ENGLISH, "fr": FRENCH},
    language_names={"english": "en"}, tasks={"transcribe": TRANSCRIBE, "translate": TRANSLATE},
)  # fmt: skip
GENERATION = Generation(400, 60, end_tokens=(END,), start_tokens=(START,), speech=SPEECH)


class Listener:
    def __init__(self):
        self.prompts = []

    def run(self, inputs, entry):
        if entry == "encode":
            (features,), self._fed = inputs["input_features"], []
            is_loud = np.pad(features.max(0) > 1, 1)
            spans = np.flatnonzero(np.diff(is_loud)).reshape(-1, 2).tolist()
            self._words = [
                (a // 2, int(features[:, (a + b) // 2].argmax()), b // 2) for a, b in spans
            ]
            return {}
        self._fed[inputs["position"][0] :] = inputs["input_ids"][0].tolist()
        logits = np.zeros((1, 400), "f")
        if len(self._fed) == 1:
            logits[0, FRENCH] = 50
        elif UNTIMED in self._fed:
            self.prompts.append(self._fed[:4])
            logits[0, [*(word for _, word, _ in self._words), END][len(self._fed) - 4]] = 50
        else:
            timed = [t for a, word, b in self._words for t in (TIME_ZERO + a, word, TIME_ZERO + b)]
            logits[0, [*timed, END][len(self._fed) - 3]] = 50
        return {"logits": logits}


def transcribe(sound, listener=None, **options):
    decoder = types.SimpleNamespace(
        generation=GENERATION,
        manifest=types.SimpleNamespace(processing=Processing(generation=GENERATION)),
        encoder=types.SimpleNamespace(inputs=[types.SimpleNamespace(name="input_features")]),
        entry_for=lambda role: types.SimpleNamespace(name=role),
        has_axis=lambda axis: False,
        can_rewind=True,
        new_state=lambda: listener or Listener(),
    )
    return Generator(decoder).generate(sound, None, options)


def spoken(pitches):
    tone = np.arange(14000) / 16000
    return np.concatenate(
        [np.pad(0.5 * np.sin(2 * np.pi * pitch * tone), 2000) for pitch in pitches]
    )


def test_no_word_of_a_long_sound_is_lost_or_doubled_at_a_border_or_after_a_pause():
    pitches = range(500, 3500, 150)
    words = [transcribe(spoken([pitch])).tokens[0] for pitch in pitches]
    assert len({*words}) == 20
    sound = np.concatenate([spoken(pitches[:13]), np.zeros(20 * 16000), spoken(pitches[13:])])
    answer = transcribe(sound)
    assert (answer.tokens, answer.language, answer.stop_reason) == (words, "fr", "end")
    assert transcribe(sound, max_new_tokens=9).tokens == words[:9]


def test_the_language_is_detected_unless_it_is_given():
    listener, sound = Listener(), spoken([500])
    assert transcribe(sound, listener).language == "fr"
    assert listener.prompts[-1] == [START, FRENCH, TRANSCRIBE, UNTIMED]
    assert transcribe(sound, listener, language="English", translate=True).language == "en"
    assert listener.prompts[-1] == [START, ENGLISH, TRANSLATE, UNTIMED]
    with pytest.raises(UsageError, match="en, fr"):
        transcribe(sound, language="xx")
