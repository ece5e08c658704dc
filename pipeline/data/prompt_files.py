"""Read a conversation, a text or token ids, as the command line names them."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from pipeline.errors import InputError

STANDARD_INPUT = "-"
_FORM = 'Write JSON such as [{"role": "user", "content": "Hello"}].'


def read_messages(name: str) -> list[Any]:
    """A list of messages, one on each line, or an object with `messages` as chat APIs take it."""
    text, decoder = _read_text(name), json.JSONDecoder()
    values, position = [], 0
    try:
        while start := re.compile(r"\S").search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.\n{_FORM}") from error
    match values:
        case [{"messages": list(messages)}] | [list(messages)]:
            values = messages
    if not values or not all(isinstance(each, dict) and "role" in each for each in values):
        raise InputError(f"{name} does not hold the messages of one conversation.\n{_FORM}")
    return values


def read_prompt(given: str) -> str:
    return _read_text(given).removesuffix("\n") if given == STANDARD_INPUT else given


def parse_tokens(text: str) -> list[int]:
    try:
        return [int(each) for each in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InputError(f'cannot read --tokens "{text:.60}".\nWrite ids, as in 1,72,9.') from None


def _read_text(name: str) -> str:
    try:
        content = sys.stdin.buffer.read() if name == STANDARD_INPUT else Path(name).read_bytes()
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise InputError(f"cannot read {name:.200}: {error.strerror}.\nCheck the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text: {error}.\nSave it as UTF-8.") from error
