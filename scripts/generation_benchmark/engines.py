"""Measure one engine on one model, and print the figures as JSON.

python -m scripts.generation_benchmark.engines JOB ENGINE MODEL PRECISION THREADS [FILE]
"""

import ctypes
import functools
import json
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

PROMPT_TOKENS, NEW_TOKENS = 256, 128
_TRANSCRIPTIONS = 2
# Far more than any processor's cache holds.
_READ_WORDS = 130_000_000
_STREAMS = (1, 2, 4, 8, 16)


class Ours:
    def __init__(self, path: Path, precision: str, threads: int) -> None:
        import pipeline

        self._model = pipeline.load(path, threads=threads)

    def tokens(self, prompt: list[int], count: int) -> Iterator[Any]:
        from pipeline.runtime.model import generator_of

        options = {"max_new_tokens": count, "min_new_tokens": count, "temperature": 0}
        return generator_of(self._model).pieces(prompt, options)

    def logits(self, tokens: list[int]) -> Iterator[np.ndarray]:
        from pipeline.runtime.generation.steps import Decoder, Rows
        from pipeline.runtime.model import artifact_of

        rows = Rows(Decoder(artifact_of(self._model).manifest, self._model.new_state))
        return (rows.step([token])[0] for token in tokens)

    def transcribe(self, path: Path) -> str:
        return self._model.generate(path, language="en").text


class Genai:
    def __init__(self, path: Path, precision: str, threads: int) -> None:
        import onnxruntime_genai

        self._genai, config = onnxruntime_genai, onnxruntime_genai.Config(str(path))
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model = onnxruntime_genai.Model(config)

    def tokens(self, prompt: list[int], count: int) -> Iterator[Any]:
        generator = self._generator(len(prompt) + count)
        generator.append_tokens(prompt)
        for _ in range(count):
            yield generator.generate_next_token()

    def logits(self, tokens: list[int]) -> Iterator[np.ndarray]:
        generator = self._generator(len(tokens) + 1)
        for token in tokens:
            generator.append_tokens([token])
            yield np.array(generator.get_logits()).reshape(-1)

    def _generator(self, length: int) -> Any:
        settings = self._genai.GeneratorParams(self._model)
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        return self._genai.Generator(self._model, settings)


class CTranslate2:
    """It reads no sound, so it is given our reader and features, and their time counts for both."""

    def __init__(self, path: Path, precision: str, threads: int) -> None:
        sys.modules["torch"] = sys.modules["transformers"] = None  # type: ignore[assignment]
        import ctranslate2
        import tokenizers

        kind = {"fp32": "float32"}.get(precision, precision)
        self._model = ctranslate2.models.Whisper(
            str(path), compute_type=kind, intra_threads=threads
        )
        self._view = ctranslate2.StorageView.from_array
        self._tokenizer = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))

    def transcribe(self, path: Path) -> str:
        from pipeline.runtime.format.generation import Speech
        from pipeline.runtime.processing.log_mel import log_mel
        from pipeline.runtime.processing.sound_files import sound_blocks

        speech = Speech(16000, 480000, 400, 160, self._model.n_mels)
        features = log_mel(np.concatenate([*sound_blocks(path, 16000)]), speech)[None]
        prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        (result,) = self._model.generate(self._view(features), [prompt], beam_size=1)
        return self._tokenizer.decode(result.sequences_ids[0])


def speed(engine: Any) -> dict[str, float]:
    """Tokens a second. Each prompt starts otherwise, so that no engine finds it in a cache."""

    def rates(first: int, length: int, count: int) -> tuple[float, float]:
        prompt = [first, *np.random.default_rng(0).integers(100, 1000, length - 1).tolist()]
        start = time.perf_counter()
        times = [time.perf_counter() for _ in engine.tokens(prompt, count + 1)]
        return length / (times[0] - start), count / (times[-1] - times[0])

    rates(100, PROMPT_TOKENS, 4)
    prompt, after_prompt = rates(101, PROMPT_TOKENS, NEW_TOKENS)
    return {"prompt": prompt, "decoding": rates(102, 1, NEW_TOKENS)[1], "later": after_prompt}


def divergence(engine: Any, path: Path) -> dict[str, float]:
    """From transformers in float32, at every token of the reference's texts."""
    reference = np.load(path)
    texts = np.split(reference["tokens"], np.cumsum(reference["lengths"])[:-1])
    found = np.array([row for tokens in texts for row in engine.logits(tokens.tolist())])
    found -= found.max(-1, keepdims=True)
    found -= np.log(np.exp(found).sum(-1, keepdims=True))
    wanted = reference["log_probabilities"]
    return {
        "divergence": float((np.exp(wanted) * (wanted - found)).sum(-1).mean()),
        "agreement": float((found.argmax(-1) == wanted.argmax(-1)).mean()),
    }


def transcription(engine: Any, path: Path) -> dict[str, Any]:
    text = engine.transcribe(path)
    return {
        "seconds": _least_seconds(lambda: engine.transcribe(path), _TRANSCRIPTIONS),
        "text": text,
    }


def bandwidth(threads: int) -> dict[str, float]:
    """Bytes a second that are only read, as a decoder's weights are, in the best of some orders."""
    from targets.link.toolchain import compile_object, link_cached

    source = Path(__file__).with_name("reading.cc").read_text()
    library = link_cached("reading.so", ["-shared", compile_object("reading.o", source, [])])
    read = ctypes.CDLL(str(library)).read_streams
    read.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long]
    parts = np.array_split(np.ones(_READ_WORDS, np.int64), threads)
    with ThreadPoolExecutor(threads) as pool:

        def read_all(streams: int) -> None:
            [*pool.map(lambda part: read(part.ctypes.data, len(part), streams), parts)]

        seconds = [_least_seconds(functools.partial(read_all, each), 3) for each in _STREAMS]
    return {"bandwidth": 8 * _READ_WORDS / min(seconds)}


def _least_seconds(work: Callable[[], Any], attempts: int) -> float:
    return min(timeit.repeat(work, repeat=attempts, number=1))


def main(words: Sequence[str]) -> dict[str, Any]:
    if words[0] == "bandwidth":
        return bandwidth(int(words[1]))
    job, name, model, precision, threads, *files = words
    kind = {"ours": Ours, "genai": Genai, "ctranslate2": CTranslate2}[name]
    jobs: dict[str, Any] = {each.__name__: each for each in (speed, divergence, transcription)}
    return jobs[job](kind(Path(model), precision, int(threads)), *map(Path, files))


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1:])))
