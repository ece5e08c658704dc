"""A prompt of text, chat messages or token ids, as the tokens that the model reads."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from pipeline.errors import InputError, MachineError
from pipeline.runtime.format.generation import Generation
from pipeline.runtime.generation.options import Options
from pipeline.runtime.generation.text import Vocabulary

# No tokenizer averages this many, so a longer text is refused before it is tokenized.
_MOST_CHARACTERS_PER_TOKEN = 256
_KINDS = 'Give a str, a list of token ids, or messages like [{"role": "user", "content": "Hi"}].'


def as_batch(prompt: Any) -> list[Any] | None:
    """The prompts, if these are several."""
    prompt = _listed(prompt)
    if not isinstance(prompt, list) or not prompt:
        return None
    first = _listed(prompt[0])
    return prompt if isinstance(first, str | list) else None


def prompt_tokens(
    prompt: Any, generation: Generation, vocabulary: Vocabulary, options: Options
) -> list[int]:
    prompt = _listed(prompt)
    if isinstance(prompt, str):
        tokens = _from_text(prompt, generation, vocabulary, options)
    elif not isinstance(prompt, list):
        raise InputError(f"a {type(prompt).__name__} is not a prompt.\n{_KINDS}")
    elif prompt and isinstance(prompt[0], Mapping):
        tokens = _from_messages(prompt, generation, vocabulary, options)
    else:
        tokens = [*map(_listed, prompt)]
    if not tokens:
        raise InputError("the prompt is empty.\nGive at least one token.")
    if len(tokens) > _most_tokens(generation):
        raise _too_long(f"{len(tokens)} tokens", generation)
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise InputError(f"the prompt holds {token!r:.60}, which is no token id.\n{_KINDS}")
        if not 0 <= token < generation.vocabulary_size:
            raise InputError(
                f"the prompt holds the token {token}, but the model's are 0 to "
                f"{generation.vocabulary_size - 1}.\nUse the model's own tokenizer."
            )
    return tokens


def _listed(value: Any) -> Any:
    """Arrays, tensors and tuples as Python's own lists and numbers."""
    if isinstance(value, tuple | range):
        return [*value]
    return value.tolist() if hasattr(value, "tolist") else value


def _from_text(
    text: str, generation: Generation, vocabulary: Vocabulary, options: Options
) -> list[int]:
    template = generation.chat_template
    if template is None or options.raw:
        return _encoded(text, generation, vocabulary, adds_special_tokens=True)
    start = generation.special_tokens.get("bos_token")
    openers = (each for each in vocabulary.special_tokens if text.startswith(each))
    if any(each == start or each in template for each in openers):  # It is rendered already.
        return _encoded(text, generation, vocabulary, adds_special_tokens=False)
    message = {"role": "user", "content": text}
    return _from_messages([message], generation, vocabulary, options) if text else []


def _from_messages(
    messages: Sequence[Any], generation: Generation, vocabulary: Vocabulary, options: Options
) -> list[int]:
    vocabulary.require_tokenizer("a prompt of messages")
    if generation.chat_template is None:
        raise InputError(
            "the model has no chat template, so it cannot take messages.\n"
            "Give the prompt as text, or compile the model's chat or instruct version."
        )
    for number, message in enumerate(messages, 1):
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not has_role or (message.get("content") is None and not message.get("tool_calls")):
            raise InputError(f'message {number} needs a "role" and a "content".\n{_KINDS}')
    try:
        from pipeline.runtime.generation.templates import render_chat
    except ModuleNotFoundError as error:
        raise MachineError("chat needs the package jinja2.\nRun `pip install jinja2`.") from error
    text = render_chat(generation, [*map(_with_plain_content, messages)], options.template_args)
    return _encoded(text, generation, vocabulary, adds_special_tokens=False)


def _with_plain_content(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Chat APIs also write text as a list of parts, which many templates would print as a list."""
    if not isinstance(parts := message.get("content"), list):
        return message
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError("a message has a part that is not text.\nGive its content as a str.")
    return {**message, "content": "".join(map(str, texts))}


def _encoded(
    text: str, generation: Generation, vocabulary: Vocabulary, adds_special_tokens: bool
) -> list[int]:
    if len(text) > _MOST_CHARACTERS_PER_TOKEN * _most_tokens(generation):
        raise _too_long(f"{len(text)} characters", generation)
    return vocabulary.encode(text, adds_special_tokens)


def _most_tokens(generation: Generation) -> int:
    return generation.encoder_length or generation.context_length - 1


def _too_long(size: str, generation: Generation) -> InputError:
    if generation.encoder_length:
        limit = f"the context of the model's encoder is {generation.encoder_length} tokens"
    else:
        limit = f"the model's context is {generation.context_length} tokens, the answer included"
    return InputError(f"the prompt has {size}, but {limit}.\nShorten it; it is never cut for you.")
