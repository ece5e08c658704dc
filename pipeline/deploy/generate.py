"""Generate with the model in this folder: python run.py --prompt "Hello", or --inputs speech.wav"""

import argparse
from pathlib import Path

import pipeline
from pipeline.cli import console
from pipeline.cli.generating import GenerateRequest, generate_and_report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Generate with the model in this folder.")
    add = parser.add_argument
    add("--prompt", action="append", default=[], help="text, or - for standard input; repeatable")
    add("--messages", metavar="FILE", help="a conversation, as JSON")
    add("--system", help="a system message")
    add("--tokens", metavar="A,B,C", help="a prompt of token ids")
    add("--inputs", nargs="+", action="extend", default=[], metavar="FILE", help="sound files")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-new-tokens", type=int, help="the longest answer")
    add("--min-new-tokens", type=int, help="the model may not end before this many")
    add("--temperature", type=float, help="0 takes the likeliest token")
    add("--top-k", type=int, help="sample among this many likeliest tokens")
    add("--top-p", type=float, help="sample among the likeliest with this total chance")
    add("--min-p", type=float, help="drop tokens below this share of the best one's chance")
    add("--repetition-penalty", type=float, help="above 1, discourages tokens that were used")
    add("--no-repeat-ngram-size", type=int, help="no run of this many tokens occurs twice")
    add("--stop", action="append", help="end before this text; repeatable")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--language", help="of the speech, such as fr; by default it is detected")
    add("--translate", action="store_true", default=None, help="translate speech into English")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=int, help="CPU threads; by default one for each core")
    add("--json", action="store_true", help="print one JSON object")
    return parser.parse_args()


def run(given: argparse.Namespace) -> int:
    path, options = Path(__file__).resolve().with_name("model.tvmp"), dict(vars(given))
    model = pipeline.load(path, device=options.pop("device"), threads=options.pop("threads"))
    asked = [*map(options.pop, ("prompt", "messages", "system", "tokens", "inputs", "json"))]
    return generate_and_report(model, GenerateRequest(path, options, *asked))


if __name__ == "__main__":
    console.run_script(run, parse_arguments())
