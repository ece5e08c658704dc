"""The keywords of the API, in groups. Each is declared here once, with its type and default.

A function's own settings class inherits the groups that it takes, and `keywords_of` makes that
class its signature. Settings are as the user gave them: each stage checks those that it reads.
"""

import dataclasses
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from frontends.custom.definitions import CustomOps
from frontends.normalize.shapes import Shape
from pipeline.defaults import EMULATION_LIMIT_SECONDS
from pipeline.progress import Progress
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.manifest import Manifest

PathLike = str | os.PathLike[str]
Names = str | Sequence[str] | None
# Files to use in place of the cache's. None means the cache's.
RecordFiles = PathLike | Sequence[PathLike] | None
Shapes = Mapping[str, Sequence[int]]

# The precisions that are a mix of others, which a stage before the build chooses.
MIXED_PRECISIONS = ("int8", "int4", "auto")

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")


@dataclass(frozen=True)
class PlannedSizes:
    """The sizes that a dynamic build is planned for. Each set has a size for each axis, by name.

    They `are_requested` if they come from `optimize_for`, and not from examples or the defaults.
    """

    sets: tuple[dict[str, int], ...] = ()
    are_requested: bool = False

    def to_options(self) -> dict[str, Any]:
        """What the options in a manifest keep of them."""
        key = "optimized_for" if self.are_requested else "planned_for"
        return {key: list(self.sets)} if self.sets else {}

    @staticmethod
    def of(manifest: Manifest) -> "PlannedSizes":
        requested = manifest.options.get("optimized_for")
        sets = requested or manifest.options.get("planned_for", ())
        return PlannedSizes(tuple(sets), bool(requested))


# Sets of shapes by input name, or the sizes that an earlier build was planned for.
OptimizeFor = Sequence[Shapes] | Shapes | PlannedSizes | None


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    """How to read a model and turn it into ONNX."""

    task: str | None = None
    input_shapes: Mapping[str, Shape] | None = None
    example_inputs: Any = None
    frontend: str | None = None
    model: Any = None
    model_args: Any = None
    trust_pickle: bool = False
    signature: str | None = None
    input_names: Names = None
    output_names: Names = None
    # For each input that is kept between calls, the output that is its next value.
    states: Mapping[str, str] | None = None
    custom_ops: CustomOps | None = None
    opset: int | None = None
    constant_folding: bool = True
    # These take the place of what the model declares, and are kept with it.
    labels: PathLike | Sequence[str] | Mapping[Any, Any] | None = None
    scale: float | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None


@dataclass(frozen=True, kw_only=True)
class BuildSettings:
    """How to compile it. `rebuild` and `bisect` start from those that an artifact records."""

    importer: str = "builtin"
    precision: str = "fp32"
    keep_fp32: Sequence[str] = ()
    opt_level: int = 3
    winograd: bool = True
    optimize_for: OptimizeFor = None
    records: RecordFiles = None


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings:
    """The real samples that a lower precision is fitted to, and the error that it may have."""

    calibration: Any = None
    max_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Where it runs, and the seed of its random inputs and operators."""

    device: str = "auto"
    threads: int | None = None
    seed: int = 0

    @property
    def choice(self) -> DeviceChoice:
        return DeviceChoice.parse(self.device, self.threads)


@dataclass(frozen=True, kw_only=True)
class CheckSettings(RunSettings):
    """How its outputs are compared with the reference's."""

    atol: float | None = None
    rtol: float | None = None
    emulation_limit: float = EMULATION_LIMIT_SECONDS


@dataclass(frozen=True, kw_only=True)
class ReferenceSettings:
    """What to compare a build with, and how to load it if it is a framework's saved model."""

    reference: Any = None
    model_code: Any = None
    model_args: Any = None
    signature: str | None = None
    trust_pickle: bool = False


@dataclass(frozen=True, kw_only=True)
class ProgressSettings:
    progress: Progress | None = None


RECORDED_KEYWORDS = ("target", *(field.name for field in dataclasses.fields(BuildSettings)))


def values_of(group: type, settings: object) -> dict[str, Any]:
    """The keywords that `settings` has from one of its groups."""
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(group)}


def changed_values(group: type, settings: object) -> dict[str, Any]:
    """The group's keywords that are not at their defaults. An empty list counts as None."""
    defaults = values_of(group, group())
    return {
        name: value
        for name, value in values_of(group, settings).items()
        if not (_is_unset(value) or (isinstance(value, str | int) and value == defaults[name]))
    }


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def keywords_of(
    settings: Callable[Keywords, object], recorded: Collection[str] = ()
) -> Callable[[Callable[..., Result]], Callable[Concatenate[Any, Keywords], Result]]:
    """Show `help` and type checkers the fields of `settings` in place of a function's `**keywords`.

    The `recorded` ones are shown with a default of None, which stands for an artifact's own value.
    """

    def declare(function: Callable[..., Result]) -> Callable[..., Result]:
        own = inspect.signature(function)
        first, _keywords = own.parameters.values()
        fields = [
            field.replace(default=None) if name in recorded else field
            for name, field in inspect.signature(settings).parameters.items()
            if name != first.name
        ]
        vars(function)["__signature__"] = own.replace(parameters=[first, *fields])
        return function

    return declare
