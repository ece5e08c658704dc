"""The flags. Each is defined once, so that it means one thing in every command."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline.errors import UsageError

ModelFile = Annotated[Path, Argument(help="An ONNX file.")]
ArtifactFile = Annotated[Path, Argument(help="A .tvmp file.")]

Target = Annotated[
    str,
    Option(
        metavar="TARGET",
        help="cuda, cuda:sm_90, cuda:a100, cuda:sm_80,sm_90, cpu or cpu:x86-64-v3. "
        "auto is the GPU if there is one, else the CPU.",
    ),
]
InputShapes = Annotated[
    list[str] | None,
    Option(metavar="NAME:SHAPE", help="Such as x:1x3x224x224 or x:[batch,3,224,224]. Repeatable."),
]
Inputs = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]FILE", help="A .npz, a .npy or a picture. Repeatable."),
]
Scale = Annotated[
    str | None,
    Option(
        "--scale",
        metavar="NUMBER",
        help="Multiplies a picture's 0-255 pixels. 1/255 for a float input.",
    ),
]
Mean = Annotated[str, Option(metavar="A[,B,C]", help="Subtracted from a scaled picture.")]
Std = Annotated[str, Option(metavar="A[,B,C]", help="Divides a scaled picture, after the mean.")]
Precision = Annotated[str, Option(metavar="fp32", help="fp32 keeps the model's own types.")]
OptLevel = Annotated[
    int,
    Option(
        metavar="0..3",
        help="0: TVM's generic code. 1: fused and threaded. 2: our kernels. 3: Winograd too.",
    ),
]
NoWinograd = Annotated[bool, Option("--no-winograd", help="Use only direct convolution.")]
NoVerify = Annotated[bool, Option("--no-verify", help="Do not compare with onnxruntime.")]
Emit = Annotated[Path | None, Option(metavar="DIR", help="Write each stage's form here.")]
Device = Annotated[
    str,
    Option(
        "--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:N, emulator or emulator:checked."
    ),
]
Threads = Annotated[
    int | None, Option(metavar="N", help="CPU threads. Default: one for each core.")
]
Atol = Annotated[float | None, Option(help="Absolute tolerance. Default: from the output's scale.")]
Rtol = Annotated[float | None, Option(help="Relative tolerance. Default: from the dtype.")]
Seed = Annotated[int, Option(help="For random inputs.")]
EmulationLimit = Annotated[
    float,
    Option(metavar="SECONDS", help="Skip a verification that takes longer to emulate. 0: never."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Debug = Annotated[bool, Option("--debug", help="Show a failure's traceback.")]

# A name may hold colons itself, as TensorFlow's "x:0" does; the shape is what follows the last.
_SHAPE_ENTRY = re.compile(
    r"(.+?):(?:\[([^\]]*)\]|\(([^)]*)\)|([\w-]+(?:,-?\d+(?![\w]*:))*))(?:[,;\s]+|$)"
)


def parse_input_shapes(entries: list[str] | None) -> dict[str, list[int | str]]:
    shapes: dict[str, list[int | str]] = {}
    for entry in entries or ():
        position = 0
        while position < len(entry):
            if not (found := _SHAPE_ENTRY.match(entry, position)):
                raise UsageError(
                    f'cannot read --input-shapes "{entry}".\n'
                    "Write NAME:1x3x224x224 or NAME:[batch,3,224,224]."
                )
            if found[4]:  # An x separates sizes only beside a digit, so "max_length" stays whole.
                sizes = re.split(r",|(?<=\d)x|x(?=\d)", found[4])
            else:
                sizes = (found[2] or found[3] or "").replace(",", " ").split()
            shapes[found[1]] = [_size(size) for size in sizes]
            position = found.end()
    return shapes


def _size(text: str) -> int | str:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if not text.isidentifier():
        raise UsageError(
            f'"{text}" is not a size in --input-shapes.\n'
            "Give a whole number, or a name for a dynamic axis."
        )
    return text


def parse_numbers(flag: str, text: str) -> tuple[float, ...]:
    """A list such as `0.485,0.456,0.406`. A number may be a fraction, such as `1/255`."""
    try:
        parts = [part.partition("/") for part in text.strip("[]() ").split(",")]
        return tuple(float(top) / float(bottom or 1) for top, _, bottom in parts)
    except (ValueError, ZeroDivisionError):
        raise UsageError(
            f'cannot read {flag} "{text}".\nGive numbers, separated by commas.'
        ) from None
