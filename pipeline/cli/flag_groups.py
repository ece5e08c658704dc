"""The flags that several commands share, in groups that mirror those of `pipeline.settings`.

A command takes a group as one parameter, and `with_groups_spread` shows Typer each of its flags.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.cli import flags
from pipeline.cli.numbers import parse_normalization
from pipeline.defaults import EMULATION_LIMIT_SECONDS

if TYPE_CHECKING:
    from pipeline.data.input_files import InputFiles

# The flags whose text the API takes in another form.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "input_shapes": flags.parse_input_shapes,
    "optimize_for": flags.parse_optimize_for,
    "input_names": flags.parse_names,
    "output_names": flags.parse_names,
    "states": flags.parse_states,
    "model_args": flags.parse_model_args,
}


@dataclass(frozen=True)
class FlagGroup:
    def given(self) -> dict[str, Any]:
        """The flags that differ from their defaults, as they were typed."""
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }

    def keywords(self) -> dict[str, Any]:
        """The same, as the API takes them. `--no-winograd` becomes `winograd=False`."""
        keywords = {}
        for name, value in self.given().items():
            if name.startswith("no_"):
                keywords[name.removeprefix("no_")] = False
            else:
                keywords[name] = _PARSERS[name](value) if name in _PARSERS else value
        return keywords


@dataclass(frozen=True)
class LoadingFlags(FlagGroup):
    """How to load a framework's saved model, whether as the source or as a reference."""

    model: flags.ModelCode = None
    model_args: flags.ModelArgs = None
    trust_pickle: flags.TrustPickle = False
    signature: flags.Signature = None


@dataclass(frozen=True)
class SourceFlags(LoadingFlags):
    task: flags.Task = None
    input_shapes: flags.InputShapes = None
    frontend: flags.Frontend = None
    input_names: flags.InputNames = None
    output_names: flags.OutputNames = None
    states: flags.States = None
    custom_ops: flags.CustomOps = None
    opset: flags.Opset = None
    no_constant_folding: flags.NoConstantFolding = False
    labels: flags.Labels = None


@dataclass(frozen=True)
class ReferenceFlags(LoadingFlags):
    reference: flags.Reference = None

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        return {"model_code": keywords.pop("model", None), **keywords}


@dataclass(frozen=True)
class BuildFlags(FlagGroup):
    importer: flags.Importer = None
    precision: flags.Precision = "fp32"
    keep_fp32: flags.KeepFp32 = None
    opt_level: flags.OptLevel = 3
    no_winograd: flags.NoWinograd = False
    optimize_for: flags.OptimizeFor = None
    records: flags.Records = None


@dataclass(frozen=True)
class RebuildFlags(BuildFlags):
    """For a command that starts from what an artifact records, so that no default may be sent."""

    precision: flags.OwnPrecision = None  # type: ignore[assignment]
    opt_level: flags.OwnOptLevel = None  # type: ignore[assignment]


@dataclass(frozen=True)
class QuantizeFlags(FlagGroup):
    calibration: flags.Calibration = None
    max_error: flags.MaxError = None


@dataclass(frozen=True)
class InputFlags(FlagGroup):
    inputs: flags.Inputs = None
    scale: flags.Scale = None
    mean: flags.Mean = None
    std: flags.Std = None

    @property
    def normalization(self) -> dict[str, Any]:
        return parse_normalization(self.scale, self.mean, self.std)

    def files(self) -> "InputFiles | None":
        from pipeline.data.input_files import InputFiles
        from pipeline.runtime.format.processing import Normalization

        normalization = Normalization(**self.normalization)
        return InputFiles(self.inputs, normalization) if self.inputs else None

    def keywords(self) -> dict[str, Any]:
        return {"example_inputs": self.files(), **self.normalization}


@dataclass(frozen=True)
class RunFlags(FlagGroup):
    seed: flags.Seed = 0
    device: flags.Device = "auto"
    threads: flags.Threads = None


@dataclass(frozen=True)
class ToleranceFlags(FlagGroup):
    atol: flags.Atol = None
    rtol: flags.Rtol = None
    seed: flags.Seed = 0


@dataclass(frozen=True)
class CheckFlags(RunFlags, ToleranceFlags):
    emulation_limit: flags.EmulationLimit = EMULATION_LIMIT_SECONDS


def keywords_from(*groups: FlagGroup, **others: Any) -> dict[str, Any]:
    return others | {name: value for group in groups for name, value in group.keywords().items()}


def flags_given(*groups: FlagGroup, **others: Any) -> dict[str, Any]:
    return others | {name: value for group in groups for name, value in group.given().items()}


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer takes it: with a parameter for each flag of its groups, and --debug."""
    groups: dict[str, type[FlagGroup]] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation  # type: ignore[assignment]
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters.append(inspect.Parameter("debug", keyword, default=False, annotation=flags.Debug))

    @functools.wraps(command)
    def spread(debug: bool, **values: Any) -> None:  # `main` reads --debug from the arguments.
        gathered = {
            name: group(**{each.name: values.pop(each.name) for each in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **gathered)

    vars(spread)["__signature__"] = inspect.Signature([p.replace(kind=keyword) for p in parameters])
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread
