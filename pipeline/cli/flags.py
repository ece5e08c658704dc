"""The flags. Each is defined once, so that it means one thing in every command."""

import ast
import contextlib
import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pipeline.defaults import MAX_ERROR, MAX_ERROR_OF_SCORES
from pipeline.errors import UsageError

_MODEL_HELP = "An ONNX, PyTorch or TensorFlow file or folder, or a Hugging Face folder or id."
Source = Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
Sources = Annotated[list[str], Argument(metavar="MODEL...", help=_MODEL_HELP)]
ArtifactFile = Annotated[Path, Argument(help="A .tvmp file.")]

_TARGET_HELP = (
    "cuda, cuda:sm_90, cuda:a100, cuda:sm_80,sm_90, cpu, cpu:x86-64-v3, cpu:arm64, "
    "raspberry-pi-5 or jetson-orin. "
    "auto is the GPU if there is one, else the CPU."
)
Target = Annotated[str, Option(metavar="TARGET", help=_TARGET_HELP)]
Targets = Annotated[
    list[str] | None, Option("--target", metavar="TARGET", help=f"{_TARGET_HELP} Repeatable.")
]
Records = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE",
        help="Tuning records, in place of the cache's. Repeatable; tune adds to the first.",
    ),
]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Do the work on this Ray cluster: HOST:PORT or auto."),
]
InputShapes = Annotated[
    list[str] | None,
    Option(metavar="NAME:SHAPE", help="Such as x:1x3x224x224 or x:[batch,3,224,224]. Repeatable."),
]
Task = Annotated[
    str | None,
    Option(metavar="generate", help="Build a decoder with a cache, for the generate command."),
]
Frontend = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="onnx, pytorch, tensorflow, huggingface or a plug-in. Default: from the content.",
    ),
]
ModelCode = Annotated[
    str | None,
    Option(
        "--model",
        metavar="FILE.py:CLASS",
        help="What builds the module for a state dict. Also package.module:factory.",
    ),
]
ModelArgs = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="An argument for --model, or all as JSON. Repeatable."),
]
TrustPickle = Annotated[
    bool, Option("--trust-pickle", help="Load a file that holds Python code, and so run that code.")
]
Signature = Annotated[
    str | None, Option(metavar="NAME", help="Which signature of a SavedModel to take.")
]
InputNames = Annotated[
    list[str] | None,
    Option(metavar="A[,B]", help="Names for the inputs. In a graph, the tensors to start from."),
]
OutputNames = Annotated[
    list[str] | None,
    Option(metavar="A[,B]", help="Names for the outputs, or those to keep."),
]
States = Annotated[
    list[str] | None,
    Option(
        "--state",
        metavar="INPUT=OUTPUT",
        help="An input that the model keeps between calls, and the output that is its next value.",
    ),
]
Entry = Annotated[
    str | None,
    Option(metavar="NAME", help="The entry point, if there are several. Default: the first."),
]
CustomOps = Annotated[
    Path | None, Option(metavar="FILE.py", help="A file that defines the dict custom_ops.")
]
Opset = Annotated[int | None, Option(metavar="N", help="The ONNX opset to export at.")]
NoConstantFolding = Annotated[
    bool, Option("--no-constant-folding", help="Do not fold constants in the exported ONNX.")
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
        help="Multiplies a picture's pixels. Default: the model's own, or 1/255 for a float input.",
    ),
]
Mean = Annotated[
    str | None,
    Option(metavar="A[,B,C]", help="Subtracted from a scaled picture. Default: the model's own."),
]
Std = Annotated[
    str | None,
    Option(metavar="A[,B,C]", help="Divides it, after the mean. Default: the model's own."),
]
Labels = Annotated[
    Path | None,
    Option(metavar="FILE", help="The classes' names: one on each line, or CSV, JSON or YAML."),
]
NoSource = Annotated[
    bool, Option("--no-source", help="Leave the ONNX out. verify, bench and rebuild need it.")
]
Precision = Annotated[
    str,
    Option(
        metavar="NAME",
        help="fp32 keeps the model's own types. tf32, fp16 and bf16 use a GPU's tensor cores. "
        "int8 and int4 quantize. auto is the fastest mix within --max-error.",
    ),
]
ExportPrecision = Annotated[
    str, Option(metavar="fp32|int8|int4", help="int8 and int4 write standard QDQ ONNX.")
]
Calibration = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="Real samples for a lower precision: a folder or a file of pictures, texts or .npz.",
    ),
]
MaxError = Annotated[
    float | None,
    Option(
        metavar="NUMBER",
        help=f"The relative L2 error that a lower precision may have. "
        f"Default: {MAX_ERROR}, and {MAX_ERROR_OF_SCORES} for a classifier.",
    ),
]
KeepFp32 = Annotated[
    list[str] | None,
    Option("--keep-fp32", metavar="NODE", help="A node that stays in fp32. Repeat it for more."),
]
OptLevel = Annotated[
    int,
    Option(
        metavar="0..3",
        help="0: TVM's generic code. 1: fused and threaded. 2: our kernels. 3: Winograd too.",
    ),
]
OwnPrecision = Annotated[
    str | None, Option(metavar="NAME", help="As for compile. Default: an artifact's own, or fp32.")
]
OwnOptLevel = Annotated[
    int | None, Option(metavar="0..3", help="Default: an artifact's own, or 3.")
]
Importer = Annotated[
    str | None,
    Option(
        metavar="builtin|from_onnx",
        help="from_onnx is TVM's own ONNX importer. Default: an artifact's own, or builtin.",
    ),
]
OptimizeFor = Annotated[
    list[str] | None,
    Option(
        metavar="NAME:SHAPE",
        help="Plan dynamic axes for this shape, such as x:32x128. Repeatable. "
        "Default: the shapes of --inputs, or a batch of 1.",
    ),
]
NoWinograd = Annotated[bool, Option("--no-winograd", help="Use only direct convolution.")]
NoVerify = Annotated[bool, Option("--no-verify", help="Do not compare any outputs.")]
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
Seed = Annotated[int, Option(help="For random inputs and random operators.")]
EmulationLimit = Annotated[
    float,
    Option(metavar="SECONDS", help="Emulate only a sample of a longer run. 0: never."),
]
Reference = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="onnxruntime (the default), onnxruntime-gpu, the framework's model, OUTPUTS.npz, or "
        "an ONNX back end as MODULE[@PYTHON]. Repeatable.",
    ),
]
Report = Annotated[
    Path | None,
    Option(metavar="FILE.html", help="Also write a page on errors, latency and kernels."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Debug = Annotated[bool, Option("--debug", help="Show a failure's traceback.")]

# A name may hold colons itself, as TensorFlow's "x:0" does; the shape is what follows the last.
_PLAIN_NAME = re.compile(r"[a-z?]|[A-Z]\w*|batch|channels|height|width|seq|sequence|length|time")
_SHAPE_FORMS = "NAME:1x3x224x224 or NAME:[batch,3,224,224]"
_SHAPE_ENTRY = re.compile(
    r"(.+?):(?:\[([^\]]*)\]|\(([^)]*)\)|([\w?-]+(?:,-?\d+(?![\w]*:))*))(?:[,;\s]+|$)"
)


def parse_input_shapes(
    entries: list[str] | None, flag: str = "--input-shapes", forms: str = _SHAPE_FORMS
) -> dict[str, list[int | str | None]]:
    shapes: dict[str, list[int | str | None]] = {}
    for entry in entries or ():
        position = 0
        while position < len(entry):
            if not (found := _SHAPE_ENTRY.match(entry, position)):
                raise UsageError(f'cannot read {flag} "{entry}".\nWrite {forms}.')
            if found[4]:
                pieces = re.split(r",|(?<=\d)x|x(?=\d)", found[4])
                sizes = [name for piece in pieces for name in _names_in(piece)]
            else:
                sizes = (found[2] or found[3] or "").replace(",", " ").split()
            shapes[found[1]] = [_size(size, flag) for size in sizes]
            position = found.end()
    return shapes


def parse_optimize_for(entries: list[str] | None) -> list[dict[str, list[int | str | None]]]:
    """The entries fill one set of shapes, until one names an input that the set already has."""
    sets: list[dict[str, list[int | str | None]]] = [{}]
    for entry in entries or ():
        shapes = parse_input_shapes([entry], "--optimize-for", "NAME:32x128")
        if shapes.keys() & sets[-1].keys():
            sets.append({})
        sets[-1] |= shapes
    return sets


def _names_in(text: str) -> list[str]:
    """An x separates names only if each is plainly one, so that "max_length" stays whole."""
    names = text.split("x")
    return names if all(map(_PLAIN_NAME.fullmatch, names)) else [text]


def _size(text: str, flag: str) -> int | str | None:
    if text in ("None", "?"):
        return None
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if not text.isidentifier():
        raise UsageError(
            f'"{text}" is not a size in {flag}.\nGive a whole number, or a name for a dynamic axis.'
        )
    return text


def parse_names(entries: list[str] | None) -> list[str]:
    return [name.strip() for entry in entries or () for name in entry.split(",")]


def parse_states(entries: list[str] | None) -> dict[str, str]:
    states: dict[str, str] = {}
    for entry in entries or ():
        parts = [part.strip() for part in entry.split("=")]
        if len(parts) != 2 or not all(parts) or parts[0] in states:
            raise UsageError(
                f'cannot read --state "{entry}".\n'
                "Give each input once, with its output, such as --state h=next_h --state c=next_c."
            )
        states[parts[0]] = parts[1]
    return states


def parse_model_args(entries: list[str] | None) -> dict[str, Any] | list[Any] | None:
    """Each entry is `name=value`, several of those, or a JSON object. A lone list goes in order."""
    arguments: dict[str, Any] = {}
    for entry in entries or ():
        if re.match(r"\s*\w+=", entry):
            pairs = (part.partition("=") for part in re.split(r"[,\s]+(?=\w+=)", entry.strip()))
            arguments |= {name: _literal(value) for name, _, value in pairs}
        elif isinstance(value := _literal(entry), dict):
            arguments |= value
        elif isinstance(value, list | tuple) and entries == [entry]:
            return list(value)
        else:
            raise UsageError(
                f'cannot read --model-args "{entry}".\n'
                "Write NAME=VALUE, or JSON such as '{\"num_classes\": 10}'."
            )
    return arguments or None


def _literal(text: str) -> Any:
    """A JSON or Python value, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text
