"""Render a chat template as transformers does. It is the model's code, so it runs in a sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from pipeline.errors import InputError, ModelError
from pipeline.runtime.format.generation import Generation


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def render_chat(
    generation: Generation, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]
) -> str:
    """The text up to where the assistant's answer begins."""
    assert generation.chat_template is not None
    template = _compiled(generation.chat_template)
    # Clients write every field, where templates ask `"tool_calls" in message`. But they also ask
    # whether the content `is none`.
    stated = [
        {key: value for key, value in each.items() if value is not None or key == "content"}
        for each in messages
    ]
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    try:
        # Through JSON, so that the template can reach no object of the caller's.
        variables = json.loads(json.dumps({**arguments, "messages": stated}))
        return template.render({**generation.special_tokens, **defaults, **variables})
    except (sandbox.SecurityError, RecursionError, MemoryError) as error:
        raise ModelError(
            f"the model's chat template does something unsafe ({error!r}).\n"
            "Give the prompt as raw text or as token ids."
        ) from error
    except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the model's chat template refuses the messages: {error}\n"
            "Check their roles and their order. Each content is usually a str."
        ) from error


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    # Jinja's own filter escapes for HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(
            f"the model's chat template cannot be read: line {error.lineno}: {error}\n"
            "Give the prompt as raw text or as token ids."
        ) from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
