"""What `generate` does. A bundle's run.py does the same, so nothing here needs the compiler."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.cli import console
from pipeline.data.input_files import InputFiles
from pipeline.data.prompt_files import STANDARD_INPUT, parse_tokens, read_messages, read_prompt
from pipeline.errors import InputError, UsageError
from pipeline.runtime.generation.answers import Answer
from pipeline.runtime.model import Model, artifact_of, generator_of

# A model's text must not steer the terminal.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class GenerateRequest:
    """The command's flags. `options` are those that `Model.generate` takes as they are."""

    artifact: Path
    options: dict[str, Any]
    prompts: Sequence[str]
    messages: str | None
    system: str | None
    tokens: str | None
    inputs: Sequence[str]
    as_json: bool


def generate_and_report(model: Model, request: GenerateRequest) -> int:
    """Returns the exit code, which is not 0 if any of several files failed."""
    prompts, generator = _prompts(request), generator_of(model)
    if prompts and not generator.reads_tokens:
        raise UsageError("the model reads no text.\nGive it a file (--inputs), and no prompt.")
    generator.check_source(prompts or None, request.inputs or None)
    if len(prompts) > 1:
        answers = model.generate(prompts, **request.options)
        _report_each(model, request, [*zip(request.prompts, answers, strict=True)])
        return 0
    if len(request.inputs) > 1:
        return _generate_each(model, request)
    source = prompts[0] if prompts else _encoder_input(model, request.inputs[0])
    if request.as_json:
        answer = dataclasses.asdict(model.generate(source, **request.options))
        console.print_json({"artifact": request.artifact, "device": model.device, **answer})
    else:
        _print_as_written(model, source, request)
    return 0


def _prompts(request: GenerateRequest) -> list[Any]:
    texts = [*map(read_prompt, request.prompts)]
    is_chat = request.messages is not None or request.system is not None
    if request.tokens is not None:
        if texts or is_chat:
            raise UsageError("--tokens is the whole prompt.\nLeave the others out.")
        return [parse_tokens(request.tokens)]
    if not is_chat:
        return texts
    if request.options.get("raw"):
        raise UsageError("--raw leaves out the chat template, which messages need.\nLeave it out.")
    earlier = [] if request.system is None else [{"role": "system", "content": request.system}]
    if request.messages is not None:
        earlier += read_messages(request.messages)
    turns = [[*earlier, {"role": "user", "content": text}] for text in texts]
    return turns or ([] if request.messages is None else [earlier])


def _encoder_input(model: Model, name: str) -> Any:
    if Path(name).suffix.lower() == ".npz":
        processing = artifact_of(model).manifest.processing
        return InputFiles([name]).sample(model.entries["encode"].inputs, processing).inputs
    return sys.stdin.buffer.read() if name == STANDARD_INPUT else Path(name)


def _generate_each(model: Model, request: GenerateRequest) -> int:
    results: list[tuple[str, Answer | InputError]] = []
    for name in request.inputs:
        try:
            results.append((name, model.generate(_encoder_input(model, name), **request.options)))
        except InputError as error:
            console.print_error(str(error))
            results.append((name, error))
        if not request.as_json:
            _report_each(model, request, results[-1:])
    if request.as_json:
        _report_each(model, request, results)
    return InputError.exit_code if any(isinstance(r, InputError) for _, r in results) else 0


def _report_each(
    model: Model, request: GenerateRequest, results: Sequence[tuple[str, Answer | InputError]]
) -> None:
    if request.as_json:
        objects = [
            {"input": name}
            | (vars(each) if isinstance(each, Answer) else {"error": console.error_object(each)})
            for name, each in results
        ]
        summary = {"artifact": request.artifact, "device": model.device}
        console.print_json({**summary, "results": objects})
        return
    for name, answer in results:
        if isinstance(answer, Answer):
            _write(f"==> {' '.join(name.split())} <==\n{answer.text.strip()}\n")
            _note_if_cut(answer, request)


def _print_as_written(model: Model, source: Any, request: GenerateRequest) -> None:
    manifest = artifact_of(model).manifest
    if manifest.processing.tokenizer is None:
        answer = model.generate(source, **request.options)
        _write(",".join(map(str, answer.tokens)))
    else:
        stream = model.stream(source, **request.options)
        if not generator_of(model).reads_tokens:  # A transcript's first word has a space before it.
            _write(next(stream, "").lstrip())
        for piece in stream:
            _write(piece)
        answer = stream.answer
    _write("\n")
    _note_if_cut(answer, request)


def _note_if_cut(answer: Answer, request: GenerateRequest) -> None:
    if answer.stop_reason == "context":
        print("note: the answer stops here because the model's context is full.", file=sys.stderr)
    elif answer.stop_reason == "length" and request.options.get("max_new_tokens") is None:
        count = len(answer.tokens)
        print(f"note: stopped after {count} tokens; --max-new-tokens allows more.", file=sys.stderr)


def _write(text: str) -> None:
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)
    print(console.encodable(text), end="", flush=True)
