"""Time a model that generates: the wait for its first token, and the pace of the others."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.data.input_files import InputFiles
from pipeline.defaults import BENCH_NEW_TOKENS, BENCH_PROMPT_TOKENS
from pipeline.errors import UsageError
from pipeline.loading import model_from
from pipeline.measuring.timing.benchmarking import BenchSettings, EngineTiming, gpu_to_time
from pipeline.progress import silent
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.generation import Generation
from pipeline.runtime.host import default_threads
from pipeline.runtime.model import Model, generator_of
from pipeline.wording import counted

_LEAST_RUNS = 3
# Room for the tokens that precede an encoder-decoder's answer.
_MOST_START_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class GenerationTiming(EngineTiming):
    """A run is a whole answer, and an item is a new token. Each figure is a median.

    `first_token_ms` includes the prompt or the encoder. `tokens_per_second` is of the later tokens.
    """

    prompt_tokens: int
    new_tokens: int
    first_token_ms: float
    tokens_per_second: float


def time_generation(artifact: Artifact, settings: BenchSettings) -> GenerationTiming:
    """No run finds its prompt in the cache, and none ends early."""
    if settings.reference or settings.report:
        raise UsageError(
            "a model that generates is timed alone, and has no report.\n"
            "Leave out --reference and --report."
        )
    gpu_index = gpu_to_time(artifact, settings.choice)
    threads, generation = settings.choice.threads or default_threads(), artifact.manifest.generation
    assert generation
    model = model_from(artifact, settings.device, threads)
    length, count = _lengths(generation, generator_of(model).reads_tokens, settings)
    random = np.random.default_rng(settings.seed)
    source = None if length else _encoder_input(model, generation, settings.inputs, random)
    (settings.progress or silent)(f"timing on {counted(threads, 'thread')}")
    runs: list[tuple[float, float]] = []
    for number in itertools.count():
        if length:
            later = random.integers(generation.vocabulary_size, size=length - 1).tolist()
            source = [number % generation.vocabulary_size, *later]
        seconds = _time_answer(model, source, count)
        runs += [seconds] if number else []  # The first one warms up.
        if len(runs) >= _LEAST_RUNS and np.sum(runs) >= settings.seconds:
            break
    first, rest = map(float, np.median(runs, axis=0))
    median, p90 = map(float, np.percentile(np.sum(runs, axis=1), [50, 90]))
    return GenerationTiming(
        "tvm-pipeline", model.device, threads if gpu_index is None else None, len(runs),
        median * 1e3, p90 * 1e3, count / median, prompt_tokens=length, new_tokens=count,
        first_token_ms=first * 1e3, tokens_per_second=(count - 1) / rest,
    )  # fmt: skip


def _lengths(
    generation: Generation, reads_tokens: bool, settings: BenchSettings
) -> tuple[int, int]:
    """Of the prompt and of the answer. The defaults shrink to fit a small context."""
    if settings.inputs is not None and reads_tokens:
        raise UsageError("the model is timed on random tokens.\nUse --prompt-tokens, not --inputs.")
    if settings.prompt_tokens is not None and not reads_tokens:
        raise UsageError("the model reads no text.\nLeave out --prompt-tokens.")
    context, length, count = generation.context_length, settings.prompt_tokens, settings.new_tokens
    if length is None:
        most = generation.encoder_length or context // 2
        length = min(BENCH_PROMPT_TOKENS, most) if reads_tokens else 0
    room = context - (_MOST_START_TOKENS if generation.start_tokens else length)
    count = min(BENCH_NEW_TOKENS, room) if count is None else count
    if length < reads_tokens or not 2 <= count <= room:
        raise UsageError(
            f"cannot time {count} new tokens after {length}.\n"
            f"Give a prompt, and 2 or more new tokens, within the context of {context}."
        )
    return length, count


def _encoder_input(
    model: Model, generation: Generation, given: Any, random: np.random.Generator
) -> Any:
    """A window of noise costs what speech does. Of a given sound, the first window is timed."""
    given = given.entries[0] if isinstance(given, InputFiles) else given
    if speech := generation.speech:
        if given is None:
            return random.normal(0, 0.1, speech.window_samples).astype(np.float32)
        from pipeline.runtime.processing.sound_files import sound_blocks

        samples = np.empty(0, np.float32)
        for block in sound_blocks(given, speech.sampling_rate):
            if len(samples := np.concatenate([samples, block])) >= speech.window_samples:
                break
        return samples[: speech.window_samples]
    if given is None:
        takes = ", ".join(map(str, model.entries["encode"].inputs))
        raise UsageError(f"the model's encoder takes {takes}.\nGive an example with --inputs.")
    return given


def _time_answer(model: Model, source: Any, count: int) -> tuple[float, float]:
    """The seconds to the first token, and from there to the last."""
    start = time.perf_counter()
    options = {"max_new_tokens": count, "min_new_tokens": count, "stop": ()}
    times = [time.perf_counter() for _ in generator_of(model).pieces(source, options)]
    return times[0] - start, times[-1] - times[0]
