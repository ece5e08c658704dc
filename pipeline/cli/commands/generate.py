"""The command that writes text or transcribes speech."""

from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Exit, Option

import pipeline
from pipeline.cli import flags
from pipeline.cli.flag_groups import FlagGroup
from pipeline.defaults import NEW_TOKENS


@dataclass(frozen=True)
class DecodingFlags(FlagGroup):
    raw: Annotated[
        bool, Option("--raw", help="Continue the text as it is, without the chat template.")
    ] = False
    max_new_tokens: Annotated[
        int | None,
        Option(
            metavar="N", help=f"Default: the model's own, or {NEW_TOKENS}. Speech has no limit."
        ),
    ] = None
    min_new_tokens: Annotated[
        int | None, Option(metavar="N", help="The model may not end before this many.")
    ] = None
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 takes the likeliest token. Above 0, it samples.")
    ] = None
    top_k: Annotated[
        int | None, Option(metavar="K", help="Sample among this many likeliest tokens. 0: all.")
    ] = None
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample among the likeliest with this total chance.")
    ] = None
    min_p: Annotated[
        float | None,
        Option(metavar="P", help="Drop tokens below this share of the likeliest one's chance."),
    ] = None
    repetition_penalty: Annotated[
        float | None, Option(metavar="R", help="Above 1, it discourages tokens that were used.")
    ] = None
    no_repeat_ngram_size: Annotated[
        int | None, Option(metavar="N", help="No run of this many tokens occurs twice.")
    ] = None
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None
    language: Annotated[
        str | None, Option(metavar="CODE", help="Of the speech, such as fr. Default: detected.")
    ] = None
    translate: Annotated[bool, Option("--translate", help="Translate the speech into English.")] = (
        False
    )


def generate_command(
    artifact: flags.ArtifactFile,
    files: Annotated[
        list[str] | None, Argument(help="More files, as for --inputs.", show_default=False)
    ] = None,
    *,
    prompt: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT",
            help="A user's message, or text to continue. - reads standard "
            "input. Repeat it for a batch.",
        ),
    ] = None,
    messages: Annotated[
        str | None, Option(metavar="FILE.json", help="A conversation. A --prompt is its next turn.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    tokens: Annotated[str | None, Option(metavar="A,B,C", help="A prompt of token ids.")] = None,
    inputs: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="A wav, flac, mp3 or ogg file, or a .npz for the encoder. Repeatable.",
        ),
    ] = None,
    decoding: DecodingFlags,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Write text or transcribe speech, with an artifact built with --task generate."""
    from pipeline.cli.generating import GenerateRequest, generate_and_report

    given = [*(inputs or ()), *(files or ())]
    request = GenerateRequest(
        artifact, decoding.given(), prompt or (), messages, system, tokens, given, as_json
    )
    model = pipeline.load(artifact, device=device, threads=threads)
    if code := generate_and_report(model, request):
        raise Exit(code)
