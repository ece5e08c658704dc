"""The keywords of `Model.generate` and `Model.stream`, and their check."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

from pipeline.errors import UsageError
from pipeline.runtime.format.generation import Decoding


class Keywords(TypedDict, total=False):
    """One that is left out, or None, takes the model's own value."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    raw: bool | None
    template_args: Mapping[str, Any] | None
    language: str | None
    translate: bool | None
    sampling_rate: int | None


_WHOLE = (Integral, 0, math.inf, "a whole number, 0 or more")
_POSITIVE_WHOLE = (Integral, 1, math.inf, "a whole number, 1 or more")
_SHARE = (Real, 0, 1, "a number from 0 to 1")
_RANGES: dict[str, tuple[Any, float, float, str]] = {
    "max_new_tokens": _WHOLE,
    "min_new_tokens": _WHOLE,
    "temperature": (Real, 0, 1e30, "0 for the likeliest token, or a positive number"),
    "top_k": _WHOLE,
    "top_p": _SHARE,
    "min_p": _SHARE,
    "repetition_penalty": (Real, 1e-30, 1e30, "a positive number; 1 is no penalty"),
    "no_repeat_ngram_size": _WHOLE,
    "seed": _WHOLE,
    "sampling_rate": _POSITIVE_WHOLE,
}
_REMEDIES = {
    "do_sample": "Use temperature=0 for greedy decoding, or a higher one to sample.",
    "max_length": "Use max_new_tokens.",
    "max_tokens": "Use max_new_tokens.",
    "num_beams": "There is no beam search. Leave it out.",
    "stop_strings": "Use stop.",
    "task": "Use translate=True to translate speech.",
}


@dataclass(frozen=True)
class Options:
    decoding: Decoding
    seed: int | None = None
    raw: bool = False
    template_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    language: str | None = None
    translate: bool | None = None
    sampling_rate: int | None = None


def options_from(keywords: Mapping[str, Any], defaults: Decoding) -> Options:
    for name in keywords.keys() - Keywords.__annotations__.keys():
        remedy = _REMEDIES.get(name, f"The keywords are {', '.join(Keywords.__annotations__)}.")
        raise UsageError(f'generation has no keyword "{name}".\n{remedy}')
    given = {name: value for name, value in keywords.items() if value is not None}
    for name in given.keys() & _RANGES.keys():
        (kind, least, most, allowed), value = _RANGES[name], given[name]
        if isinstance(value, bool) or not (isinstance(value, kind) and least <= value <= most):
            raise UsageError(f"{name} cannot be {value!r}.\nUse {allowed}.")
        given[name] = int(value) if kind is Integral else float(value)  # numpy's may overflow.
    for name in given.keys() & {"raw", "translate"}:
        if given[name] not in (True, False):
            raise UsageError(f"{name} cannot be {given[name]!r}.\nUse True or False.")
    if given.get("min_new_tokens", 0) > given.get("max_new_tokens", math.inf):
        raise UsageError("min_new_tokens is above max_new_tokens.\nLower it, or raise the other.")
    if "stop" in given:
        given["stop"] = _stop_strings(given["stop"])
    # These mean nothing to greedy decoding, so whoever gives one wants to sample.
    if not defaults.temperature and given.keys() & {"top_k", "top_p", "min_p"}:
        given.setdefault("temperature", 1.0)
    decoding = {name: given.pop(name) for name in vars(defaults) if name in given}
    return Options(dataclasses.replace(defaults, **decoding), **given)


def _stop_strings(given: Any) -> tuple[str, ...]:
    strings = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not all(isinstance(each, str) and each for each in strings):
        raise UsageError(
            f"stop cannot be {given!r}.\nGive one or more strings, none of them empty."
        )
    return strings
