"""Run the model in this folder: python run.py --inputs cat.png, or --inputs in.npz -o out.npz"""

import argparse
from pathlib import Path

import pipeline
from pipeline.cli import console
from pipeline.cli.numbers import parse_normalization
from pipeline.cli.running import RunRequest, run_and_report
from pipeline.data.input_files import InputFiles
from pipeline.defaults import TOP_LABELS
from pipeline.runtime.format.processing import Normalization


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run the model in this folder.")
    add = parser.add_argument
    add("--inputs", nargs="+", action="extend", default=[], metavar="[NAME=]FILE",
        help="a .npz, a .npy, pictures or a folder")  # fmt: skip
    add("--text", action="append", default=[], help="for a model with a tokenizer; repeatable")
    add("--text-pair", action="append", default=[], help="the second part of a --text")
    add("--truncate", action="store_true", help="cut a text that is too long")
    add("--scale", help="multiplies a picture's pixels; by default the model's own")
    add("--mean", help="subtracted from a scaled picture; by default the model's own")
    add("--std", help="divides it, after the mean; by default the model's own")
    add("--labels", type=Path, help="a file with the classes' names")
    add("--top", type=int, default=TOP_LABELS, help="how many labels to show")
    add("--batch-size", type=int, help="how many of several inputs run at a time")
    add("-o", "--output", type=Path, help="a .npz, a .npy or a picture; {} is each input's name")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=int, help="CPU threads; by default one for each core")
    add("--seed", type=int, default=0, help="for random operators")
    add("--json", action="store_true", help="print one JSON object")
    return parser.parse_args()


def run(given: argparse.Namespace) -> int:
    path = Path(__file__).resolve().with_name("model.tvmp")
    normalization = Normalization(**parse_normalization(given.scale, given.mean, given.std))
    request = RunRequest(
        path, InputFiles(given.inputs, normalization), given.text, given.text_pair, given.truncate,
        given.labels, given.top, given.batch_size, given.output, given.json,
    )  # fmt: skip
    model = pipeline.load(path, device=given.device, threads=given.threads, seed=given.seed)
    return run_and_report(model, request)


if __name__ == "__main__":
    console.run_script(run, parse_arguments())
